import numpy as np
import pytest
import torch

from odpo_kit.averaging import EMA, sync_reference
from odpo_kit.errors import DataError
from odpo_kit.evaluation import win_rate
from odpo_kit.evaluation._intervals import rate_of
from odpo_kit.sampling._generator import CompletionGenerator
from tests import tiny
from tests.judging.test_rewards import Fixed


def rate(verdicts, **options):
    count = len(verdicts)
    return win_rate(Fixed(verdicts), ["p"] * count, ["a"] * count, ["b"] * count, **options)


def test_failed_verdicts_are_left_out_and_ties_count_half():
    metrics = rate([0, -1, 1, -1]).metrics
    assert (metrics["eval_win_rate"], metrics["eval_failed"], metrics["eval_judged"]) == (0.5, 2, 2)
    assert rate([1, 0.5, None, 1]).metrics["eval_win_rate"] == 2.5 / 3
    assert "eval_win_rate" not in rate([-1]).metrics and "failed" in rate([-1]).notes[0]


def test_soft_scores_are_the_chance_that_the_reference_wins():
    metrics = rate([0.3, 0.9], soft=True).metrics
    assert (metrics["eval_win_rate"], metrics["eval_avg_win_prob"]) == pytest.approx((0.5, 0.4))


@pytest.mark.parametrize(
    ("count", "chances"), [(50, [0.5, 0, 0.5]), (64, [0.1, 0, 0.9]), (200, [0.2, 0.3, 0.5]), (100, [0.1, 0.7, 0.2])]
)
def test_the_interval_covers_the_truth_about_95_times_in_100(count, chances):
    random, truth = np.random.default_rng(0), chances[1] / 2 + chances[2]
    intervals = [rate_of(random.choice([0, 0.5, 1], count, p=chances)) for _ in range(3000)]
    assert 0.925 < np.mean([low <= truth <= high for _, low, high in intervals]) < 0.98


@pytest.mark.parametrize(("merit", "expected"), [(0, 0.5), (1, 0.73)])
def test_length_control_takes_out_a_noisy_judges_taste_for_length(merit, expected):
    random = np.random.default_rng(0)
    theirs, ours = (["x" * length for length in random.integers(1, top, 2000)] for top in (100, 170))

    class LikesLength:
        def judge(self, prompts, completions):
            return [int((len(b) - len(a)) / 40 + merit + random.logistic() > 0) for a, b in completions]

    metrics = win_rate(LikesLength(), ["p"] * 2000, theirs, ours).metrics
    assert metrics["eval_win_rate"] > expected + 0.05 and metrics["eval_lc_win_rate"] == pytest.approx(
        expected, abs=0.04
    )


def test_length_control_needs_ten_prompts_on_each_side():
    result = win_rate(Fixed([1] * 30), ["p"] * 30, ["ab"] * 30, ["abc"] * 21 + ["a"] * 9)
    assert "eval_lc_win_rate" not in result.metrics and "shorter in 9" in result.notes[0]


def test_lists_of_different_lengths_are_refused():
    with pytest.raises(DataError, match="2 prompts, 2 reference and 1 policy"):
        win_rate(tiny.letters, ["p", "q"], ["a", "b"], ["c"])


def test_a_session_evaluates_named_sets_with_any_judge():
    session = tiny.session(
        learning_rate=1e-2, eval_dataset={"a": tiny.PROMPTS[:4], "b": tiny.PROMPTS[4:]}, eval_steps=2
    )
    start = session.evaluate().metrics
    assert (start["eval_a_win_rate"], start["eval_b_kl"]) == (0.5, 0)
    history = session.run(4)
    assert list(history.eval_a_kl.notna()) == [False, True, False, True] and history.eval_a_kl[3] > 0
    assert history.eval_b_win_rate[3] == session.evaluate().metrics["eval_b_win_rate"]
    frame = session.compare(tiny.PROMPTS).to_frame()
    wins = np.sign(frame.policy.map(len) - frame.reference.map(len)) / 2 + 0.5
    assert (
        session.evaluate(tiny.PROMPTS, lambda completions: list(map(len, completions))).metrics["eval_win_rate"]
        == wins.mean()
    )


def test_a_set_whose_verdicts_all_failed_leaves_the_columns_numeric():
    def reward(prompts, completions):
        return [None if prompt == "A" else 1.0 for prompt in prompts]

    frame = tiny.session().evaluate({"judged": ["The"], "failed": ["A"]}, reward).to_frame()
    assert frame.win.dtype == frame.policy_score.dtype == float
    assert frame.win.isna().tolist() == [False, True]


def test_eval_kl_is_an_unbiased_estimate_of_the_kl_between_the_models():
    policy, reference = tiny.model().eval(), tiny.model(seed=1).eval()
    prompt = tiny.tokenizer().encode("A")
    ids = torch.tensor([[*prompt, token] for token in range(tiny.VOCABULARY)])
    ours, theirs = (model(ids).logits.log_softmax(-1).detach() for model in (policy, reference))
    each = (ours.exp() * (ours - theirs)).sum(-1)  # (first token, position)
    second = ours[0, -2].exp() * each[:, -1]
    exact = each[0, -2] + second.sum() - second[tiny.EOS]
    session = tiny.session(policy, ref_model=reference)
    assert session.evaluate(["A"] * 400, temperature=1, top_k=0, max_new_tokens=2).metrics["eval_kl"] == pytest.approx(
        exact.item(), rel=0.02
    )


def test_the_references_completions_are_kept_until_it_changes(monkeypatch):
    session, real, drawn = tiny.session(eval_dataset=tiny.PROMPTS, learning_rate=3e-2), CompletionGenerator.samples, []
    monkeypatch.setattr(
        CompletionGenerator,
        "samples",
        lambda self, model, *rest: drawn.append(model is session.ref_model) or real(self, model, *rest),
    )
    for _ in range(2):
        session.step()
        session.evaluate()
    assert sum(drawn) == 1
    sync_reference(session.model, session.ref_model, 1.0)
    assert session.evaluate().metrics["eval_win_rate"] == 0.5 and sum(drawn) == 2


def test_a_typed_prompt_without_the_judges_column_is_shown_unscored():
    session = tiny.session(dataset=[{"prompt": "A", "answer": 1}], judge=lambda completions, answer: answer)
    assert "policy_score" not in session.compare(["B"]).to_frame()
    assert session.compare([{"prompt": "B", "answer": 3}]).to_frame().policy_score[0] == 3


def test_other_weights_are_compared_evaluated_and_exported_without_disturbing_the_run(tmp_path):
    session = tiny.session(learning_rate=3e-2)
    start = EMA(session.model, decay=0.5).weights()
    session.run(2)
    before = tiny.weights(session.model)
    frame = session.compare(tiny.PROMPTS, weights=start).to_frame()
    assert (
        list(frame.policy) == list(frame.reference)
        and session.evaluate(tiny.PROMPTS, weights=start).metrics["eval_kl"] == 0
    )
    exported = type(session.model).from_pretrained(session.save_pretrained(tmp_path, weights=start))
    assert tiny.same_weights(tiny.weights(exported), tiny.weights(tiny.model())) and tiny.same_weights(
        before, tiny.weights(session.model)
    )
