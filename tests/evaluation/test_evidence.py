import itertools
import math

import numpy as np
import pytest

from odpo_kit import Rewards, Session
from odpo_kit.errors import ConfigError, DataError, ModelError
from odpo_kit.evaluation import audit, win_rate_from
from odpo_kit.judging._pairwise import Answers, ModelJudge, Question
from tests import tiny
from tests.losses.baselines import PAIRS
from tests.losses.test_baselines import Shorter

HELD_OUT = tiny.PROMPTS[:5]


def odd(completion_ids):
    return [ids[0] % 2 for ids in completion_ids]


def test_several_samples_give_pass_at_k_and_each_part_with_intervals():
    session = tiny.session(judge=Rewards({"odd": odd, "letters": tiny.letters}))
    session.step()
    result = session.evaluate(HELD_OUT, num_generations=4, pass_at=[1, 3], pass_by="odd")
    frame, metrics = result.to_frame(), result.metrics
    assert list(frame["sample"]) == [0, 1, 2, 3] * 5 and frame.policy.nunique() > 5
    for side, prefix in [("policy", "eval_"), ("reference", "eval_ref_")]:
        passed = frame[f"{side}_rewards/odd"].to_numpy().reshape(5, 4)
        of_three = np.mean([max(tries) for row in passed for tries in itertools.combinations(row, 3)])
        assert metrics[f"{prefix}pass@3"] == pytest.approx(of_three)
        assert metrics[f"{prefix}pass@1"] == metrics[f"{prefix}rewards/odd"] == pytest.approx(passed.mean())
    assert metrics["eval_score_gain"] == pytest.approx(metrics["eval_score"] - metrics["eval_ref_score"])
    for name in metrics.keys() - {"eval_judged", "eval_failed"}:
        assert name.endswith(("_low", "_high")) or metrics[f"{name}_low"] <= metrics[name] <= metrics[f"{name}_high"]


def test_more_samples_of_the_same_prompts_do_not_narrow_an_interval_that_the_prompts_decide():
    session = tiny.session(judge=lambda prompts, completions: [len(prompt) for prompt in prompts])
    one, many = (session.evaluate(HELD_OUT, num_generations=count).metrics for count in (1, 3))
    assert one["eval_score_low"] == pytest.approx(many["eval_score_low"]) and many["eval_judged"] == 15


def test_held_out_pairs_have_intervals():
    session = tiny.session(None, PAIRS, None, ref_model=tiny.model(seed=1))
    metrics = session.evaluate(PAIRS).metrics
    for name in ("loss", "rewards/accuracies", "rewards/margins", "logps/chosen"):
        assert metrics[f"eval_{name}_low"] < metrics[f"eval_{name}"] < metrics[f"eval_{name}_high"]


def test_one_run_against_another():
    first = tiny.session(learning_rate=1e-2)
    second = first.fork(seed=1)
    first.run(2)
    second.run(2)
    result = first.evaluate(HELD_OUT, against=second, seed=0)
    assert list(result.to_frame().reference) == list(second.evaluate(HELD_OUT, seed=0).to_frame().policy)
    assert (
        result.metrics["eval_score_gain"]
        == -second.evaluate(HELD_OUT, against=first.model, seed=0).metrics["eval_score_gain"]
        != 0
    )
    assert first.evaluate(HELD_OUT, against=tiny.model()).metrics == first.evaluate(HELD_OUT).metrics
    with pytest.raises(ModelError, match="against has a vocabulary"):
        first.evaluate(HELD_OUT, against=tiny.model(vocab_size=400))


def test_eval_seed_gives_every_seed_the_same_row_at_step_0_once(tmp_path):
    def start(seed, **more):
        return tiny.session(eval_dataset=HELD_OUT, eval_on_start=True, eval_seed=7, seed=seed, **more)

    first, second = start(0).run(1), start(1, output_dir=tmp_path, resume=True).run(1)
    assert list(first.step) == [0, 1] and first.eval_score[0] == second.eval_score[0] and first.eval_kl[0] == 0
    again = start(1, output_dir=tmp_path, resume=True)
    again.rewind(0)
    assert list(again.run(1).step) == [0, 1] and list(again.evaluations.step) == [0] * 5
    with pytest.raises(ConfigError, match="eval_dataset"):
        Session.load(tmp_path, dataset=tiny.PROMPTS, judge=tiny.letters)
    with pytest.raises(ConfigError, match="eval_on_start is set"):
        tiny.session(eval_on_start=True)


def test_an_evaluation_that_cannot_be_made_is_refused():
    for options, words in [
        ({"pass_at": [4], "num_generations": 2}, "Raise num_generations"),
        ({"pass_at": [0]}, "whole number"),
        ({"pass_at": 1, "pass_by": "odd"}, "Only Rewards has parts"),
        ({"pass_at": 1, "judge": Shorter()}, "pairwise judge"),
    ]:
        with pytest.raises(ConfigError, match=words):
            tiny.session().evaluate(HELD_OUT, **options)
    with pytest.raises(ConfigError, match="Pass judge="):
        tiny.session(None, PAIRS, None).evaluate(PAIRS, pass_at=1)


def test_the_rate_at_equal_length_is_left_out_when_few_answers_are_the_longer():
    random = np.random.default_rng(0)
    wins = random.random(805) < 0.1
    gaps = np.where(np.arange(805) < 16, 50, -random.integers(100, 2000, 805))
    result = win_rate_from(wins, 3000 + gaps, [3000] * 805)
    assert "eval_lc_win_rate" not in result.metrics and "outside the bulk" in result.notes[0]
    assert "eval_lc_win_rate_low" in win_rate_from(wins, 4000 + gaps, [3000] * 805).metrics


def test_stored_verdicts():
    metrics = win_rate_from([0.9, 0.6, 0.5, 0.2, None, math.nan]).metrics
    assert (metrics["eval_win_rate"], metrics["eval_failed"]) == (2.5 / 4, 2)
    assert metrics["eval_avg_win_prob"] == pytest.approx(0.55)
    for arguments, words in [
        ([[1, 2]], "subtract 1"),
        ([[1, "0"]], "from 0 to 1"),
        ([[1, 0], [5], [5]], "each verdict"),
        ([[1], [5]], "ref_lengths"),
    ]:
        with pytest.raises(DataError, match=words):
            win_rate_from(*arguments)


class LikesTheFirst(ModelJudge):
    """Right on average, and for the first position in either order."""

    _question = Question("Which is better?")

    def _answer(self, question, cases):
        both = [*cases, *(case.swapped() for case in cases)]
        return Answers([None if case.prompt == "A" else 0.9 if case.first == " good" else 0.6 for case in both])


def test_an_audit_shows_the_position_bias_that_averaging_hides():
    metrics = audit(
        LikesTheFirst(), [{"prompt": p, "chosen": " good", "rejected": " bad"} for p in tiny.PROMPTS]
    ).metrics
    wanted = {"agreement": 1, "agreement_chosen_first": 1, "agreement_chosen_second": 0, "consistency": 0, "failed": 1}
    assert wanted.items() <= metrics.items()


def test_an_audit_lists_the_disagreements_first():
    result = audit(Shorter(), PAIRS)
    longer = [index for index, row in enumerate(PAIRS) if len(row["chosen"]) > len(row["rejected"])]
    assert list(result.to_frame().query("agrees == 0").row) == list(result.to_frame().row[: len(longer)]) == longer
    assert (result.metrics["agreement_chosen_longer"], result.metrics["consistency"]) == (0, 1)
