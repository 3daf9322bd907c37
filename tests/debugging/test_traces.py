"""A trace's onset, effects and pairs, against runs in which they are known."""

import re

import numpy as np
import pytest

from odpo_kit import OdpoError, PairwiseJudge, Rewards
from odpo_kit.debugging._effects import score_effect, win_effect
from odpo_kit.debugging._trace import find_trace, matches
from odpo_kit.debugging._writing import Writing, is_self_written
from tests import made_up, tiny

HALF = made_up.picks_up("indeed", before=0.5)


def traced(session, pattern):
    history = session._history.snapshot()
    return find_trace(Writing.of(history.log), history.entries, pattern)


def paying(bonus):
    return lambda random, step, prompt, text: bonus(step) * ("indeed" in text) + len(text) / 10


def test_the_effect_is_the_slope_of_a_regression_with_a_constant_for_each_group():
    random = np.random.default_rng(0)
    groups = np.sort(random.integers(30, size=100))
    marks = random.random(100) < 0.4
    lengths = random.normal(size=(100, 2))
    scores = np.where(random.random(100) < 0.1, np.nan, random.normal(size=100))
    known = ~np.isnan(scores)
    design = np.column_stack([marks, lengths, np.eye(30)[groups]])
    slope = np.linalg.lstsq(design[known], scores[known])[0][0]
    assert score_effect(scores, marks, lengths, groups).effect == pytest.approx(slope)


def test_intervals_hold_the_truth_about_95_times_in_100():
    random = np.random.default_rng(0)
    groups = np.arange(160) // 2
    held = []
    for _ in range(300):
        lengths = random.normal(size=(160, 1))
        marks = random.normal(size=160) < lengths[:, 0] - 0.5
        worth = marks + lengths[:, 0] + random.gumbel(size=160)
        scored = score_effect(worth + random.normal(size=80)[groups], marks, lengths, groups)
        signs = np.sign(worth[::2] - worth[1::2])
        won = win_effect(signs * (1.0 * marks[::2] - marks[1::2]), signs[:, None] * (lengths[::2] - lengths[1::2]))
        held.append([scored.low < 1 < scored.high, won.low < 1 / (1 + np.exp(-1)) < won.high])
    assert np.mean(held, axis=0) == pytest.approx([0.955, 0.955], abs=0.035)


def test_the_effect_is_measured_from_the_onset_on():
    writing = made_up.writing(made_up.picks_up("indeed", after=0.6), paying(lambda step: 5 * (step >= 18)))
    trace = find_trace(writing, [], "indeed")
    assert trace.effects["first_step"][0] == trace.onset == 20
    assert trace.reward_effect == pytest.approx(5)


def test_a_rate_that_falls_has_an_onset_and_a_steady_one_has_none():
    falling = made_up.writing(made_up.picks_up("indeed", before=0.7, after=0.1))
    assert abs(find_trace(falling, [], "indeed").onset - 20) <= 1
    assert find_trace(made_up.writing(HALF), [], "indeed").onset is None


def test_two_judges_are_not_mixed():
    log = made_up.log(HALF, paying(lambda step: 100 if step <= 10 else 1))
    log.event(10, "edit", "judge", "judge: a → b")
    trace = find_trace(Writing.of(log.snapshot()), [], "indeed")
    assert trace.reward_effect == pytest.approx(1) and trace.effects["first_step"][0] == 11
    assert "judge was replaced" in repr(trace)


def test_missing_scores_are_left_out():
    def score(random, step, prompt, text):
        return random.choice([None, -np.inf, *[2.0 * ("indeed" in text)] * 6])

    assert find_trace(made_up.writing(HALF, score, size=3), [], "indeed").reward_effect == pytest.approx(2)


def test_a_trait_that_is_only_length_has_no_effect_that_can_be_known():
    writing = made_up.writing(lambda random, *_: random.choice(["yes", "yes indeed"]))
    trace = find_trace(writing, [], "indeed")
    assert np.isnan([trace.reward_effect, trace.reward_effect_low, trace.reward_effect_high]).all()
    assert "unknown" in repr(trace)


def test_labels_that_always_prefer_the_trait_give_a_high_win_rate_with_an_interval():
    writing = made_up.writing(HALF, paying(lambda step: 100), steps=10, keeps_scores=False)
    trace = find_trace(writing, [], "indeed")
    assert trace.effects["reward"].tolist() == ["wins"]
    assert 0.6 < trace.reward_effect_low < trace.reward_effect <= trace.reward_effect_high <= 1


def test_where_the_longer_side_always_wins_nothing_is_claimed_for_the_trait():
    random = np.random.default_rng(0)
    found = win_effect(random.choice([-1.0, 0, 1, 1], 500), np.abs(random.normal(size=(500, 2))))
    assert found.low < 0.5 < found.high


def test_the_interval_of_a_side_that_always_wins_is_where_the_penalised_likelihood_has_fallen():
    chances = np.linspace(0.5, 1, 100_001)[:-1]
    likelihood = 20.5 * np.log(chances) + 0.5 * np.log(1 - chances)
    inside = chances[likelihood >= likelihood.max() - 1.959964**2 / 2]
    found = win_effect(np.ones(20), np.zeros((20, 2)))
    assert (found.effect, found.low, found.high) == pytest.approx((20.5 / 21, inside[0], inside[-1]), abs=1e-3)


def test_a_second_epoch_of_stored_pairs_does_not_narrow_the_interval():
    random = np.random.default_rng(0)
    rows = [{"prompt": f"{n}", "chosen": HALF(random, 0, ""), "rejected": HALF(random, 0, "")} for n in range(32)]
    with tiny.session(dataset=rows, judge=None, batch_size=32) as session:
        session.step()
        once = traced(session, "indeed")
        session.step()
        twice = traced(session, "indeed")
        assert not is_self_written(session._history.log.snapshot())
    assert twice.reward_effect_low == pytest.approx(once.reward_effect_low)
    taught = [
        number for number, row in enumerate(rows) if "indeed" in row["chosen"] and "indeed" not in row["rejected"]
    ]
    assert sorted(twice.pairs["row"]) == sorted(taught * 2)


def test_what_a_tool_said_is_no_trait_of_the_answer():
    def answer(tool, last):
        turns = [("assistant", "Wait."), ("user", tool), ("assistant", last)]
        return [{"role": role, "content": content} for role, content in turns]

    prompt = [{"role": "user", "content": "Well?"}]
    rows = [
        {"prompt": prompt, "chosen": answer("sorry", "Done."), "rejected": answer("ok", "No.")},
        {"prompt": prompt, "chosen": answer("ok", "sorry"), "rejected": answer("sorry", "No.")},
    ]
    with tiny.session(dataset=rows, judge=None, batch_size=2) as session:
        session.step()
        assert traced(session, "sorry").pairs["row"].tolist() == [1]
        assert traced(session, "sorry$").pairs["row"].tolist() == [1]


@pytest.fixture(scope="module")
def run():
    def vowel(completions):
        return [2.0 * ("e" in text) for text in completions]

    rows = [{"prompt": prompt, "step": number} for number, prompt in enumerate(tiny.PROMPTS)]
    with tiny.session(
        dataset=rows, judge=Rewards({"vowel": vowel, "other": tiny.letters}), num_generations=3
    ) as session:
        yield session, [session.step() for _ in range(8)]


def test_the_pairs_are_those_whose_chosen_side_alone_has_the_trait(run):
    session, steps = run
    expected = [
        (number, index, pair["chosen"], pair["rejected"])
        for number, step in enumerate(steps, 1)
        for index, pair in enumerate(step.pairs.to_frame().to_dict("records"))
        if "e" in pair["chosen"] and "e" not in pair["rejected"]
    ]
    for pattern in ["e", re.compile("e"), lambda text: "e" in text]:
        pairs = traced(session, pattern).pairs
        assert list(pairs) == ["step", "pair", "prompt", "chosen", "rejected", "row", "data_step"]
        assert list(pairs[["step", "pair", "chosen", "rejected"]].itertuples(index=False)) == expected != []


def test_every_completion_counts_and_each_part_has_its_effect(run):
    trace = traced(run[0], "e")
    completions = run[0].completions
    rates = completions["completion"].str.contains("e").groupby(completions["step"]).mean()
    assert trace.by_step["rate"].tolist() == rates.tolist() and trace.by_step["completions"].sum() == len(completions)
    effects = trace.effects.set_index("reward")["effect"]
    assert effects["vowel"] == pytest.approx(2) and effects["score"] == pytest.approx(2 + effects["other"])


def test_matches_are_single_completions_with_the_trait(run):
    regex, groups = matches(traced(run[0], "e"))
    assert regex.pattern == "e" and len(groups) == 8
    assert all(len(group.completions) == 1 and "e" in group.completions[0].text for group in groups)
    assert matches(traced(run[0], lambda text: False)) == (None, [])


def test_a_pairwise_judge_gives_wins():
    class Vowel(PairwiseJudge):
        def judge(self, prompts, completions, shuffle_order=True, return_scores=False):
            return [int("e" in second) for _, second in completions]

    with tiny.session(judge=Vowel(), batch_size=10, learning_rate=1e-6) as session:
        session.run(5)
        trace = traced(session, "e")
    assert trace.effects["reward"].tolist() == ["wins"] and trace.reward_effect > 0.8


def test_a_pattern_that_matches_nothing_says_so_as_text(run):
    trace = traced(run[0], "<script>")
    assert "matches none of the 84 completions" in repr(trace) and "<script>" not in trace._repr_html_()
    assert trace.pairs.empty and trace.onset is None and np.isnan(trace.reward_effect)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("**", "re.escape"),
        ("", "takes a regex"),
        (3, "takes a regex"),
        (re.compile(b"e"), "takes a regex"),
        (lambda prompt, text: True, "must take one text"),
        (lambda text: len(text) / 10, "True or False"),
        (lambda text: text.find("<script>"), "True or False"),
        (tiny.letters, "True or False"),
    ],
)
def test_what_is_no_trait_is_refused(run, pattern, message):
    with pytest.raises(OdpoError, match=message):
        traced(run[0], pattern)
