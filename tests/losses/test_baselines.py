import statistics
import warnings

import pytest
import torch

from odpo_kit import Config, Probe, Session
from odpo_kit.errors import ConfigError, DataError, OdpoWarning, StateError
from odpo_kit.losses import GroupLoss
from odpo_kit.objectives._table import OBJECTIVES
from odpo_kit.records import Groups
from tests import tiny
from tests.losses import baselines
from tests.losses.baselines import CASES, EXAMPLES, PAIRS, assert_close


def plain_groups(batch):
    """Each group as a list of (prompt ids, completion ids, score or label)."""
    frame = batch.to_frame()
    if not isinstance(batch, Groups):
        return [[(r.prompt_ids, r.chosen_ids, True), (r.prompt_ids, r.rejected_ids, False)] for r in frame.itertuples()]
    columns = ["prompt_ids", "completion_ids", "score" if "score" in frame else "label"]
    return [rows[columns].values.tolist() for _, rows in frame.groupby("group")]


def formula(config, groups, policy, reference):
    """The step's loss as the papers write it. Where the ratio is 1, `ratio` has the log-prob's gradient."""
    beta, kind = config.beta, config.loss_type
    terms = []

    def gain(prompt, ids):
        return (tiny.plain_logps(policy, prompt, ids) - tiny.plain_logps(reference, prompt, ids).detach()).sum()

    if kind == "kto":
        moved = [
            gain(groups[(n + 1) % len(groups)][0][0], ids) for n, group in enumerate(groups) for _, ids, _ in group
        ]
        baseline = max(0, torch.stack(moved).mean().item())
        assert baseline > 0
    for group in groups:
        scores = [score for _, _, score in group]
        logps = [tiny.plain_logps(policy, prompt, ids) for prompt, ids, _ in group]
        gains = [gain(prompt, ids) for prompt, ids, _ in group]
        if kind == "best_of_n":
            best = [-own.mean() for own, score in zip(logps, scores, strict=True) if score == max(scores)]
            terms.append(sum(best) / len(best))
        if isinstance(kind, GroupLoss):
            terms.append(-(torch.tensor(scores).softmax(0) * (beta * torch.stack(gains)).log_softmax(0)).sum())
        for n, ((prompt, ids, score), own) in enumerate(zip(group, logps, strict=True)):
            if kind == "grpo":
                scale = statistics.stdev(scores) + 1e-4 if config.scale_rewards == "group" else 1
                gap = tiny.plain_logps(reference, prompt, ids).detach() - own
                ratio = (own - own.detach()).exp()
                terms += -ratio * (score - statistics.mean(scores)) / scale + beta * (gap.exp() - gap - 1)
            elif kind == "rloo":
                rewards = [each - beta * paid.item() for each, paid in zip(scores, gains, strict=True)]
                advantage = rewards[n] - statistics.mean(rewards[:n] + rewards[n + 1 :])
                terms.append(-advantage * (own.sum() - own.sum().detach()).exp())
            elif kind == "sft" and score:
                terms += -own
            elif kind == "kto" and score:
                terms.append(config.desirable_weight * (1 - torch.sigmoid(beta * (gains[n] - baseline))))
            elif kind == "kto":
                terms.append(config.undesirable_weight * (1 - torch.sigmoid(beta * (baseline - gains[n]))))
    return sum(terms) / len(terms)


def test_every_loss_that_is_not_on_pairs_has_a_case():
    assert {name for name, row in OBJECTIVES.items() if not row.on_pairs} <= CASES.keys()


@pytest.mark.parametrize("micro_batch_size", [None, 2])
@pytest.mark.parametrize("case", CASES)
def test_value_and_gradient_are_the_formulas_however_the_step_is_divided(case, micro_batch_size):
    reference = baselines.unlikely_reference()
    session = baselines.session(case, ref_model=reference, max_grad_norm=None, micro_batch_size=micro_batch_size)
    batch = session.next_batch()
    policy = tiny.model()
    expected = formula(session.config, plain_groups(batch), policy, reference)
    expected.backward()
    assert f"mean loss {expected.item():.2f}"[:-1] in repr(session.score(batch)) or abs(expected) < 0.01
    assert session.update(batch).metrics["loss"] == pytest.approx(expected.item(), rel=1e-4, abs=1e-5)
    assert_close(baselines.first_gradient(session), baselines.gradient_of(policy))


PAIR_LOSSES = ["robust", "exo_pair", "nca_pair", "sppo_hard", "apo_zero", "apo_down", "discopop"]


@pytest.mark.slow
@pytest.mark.parametrize("case", [*CASES, *PAIR_LOSSES])
def test_replay_trace_and_blame_work_with_each_loss(case):
    options = {"learning_rate": 1e-4, "batch_size": 4}
    session = baselines.session(case, **options) if case in CASES else tiny.session(loss_type=case, **options)
    session.run(2)
    weights = tiny.weights(session.model)
    assert tiny.same_weights(tiny.weights(session.replay().model), weights)

    blame = session.blame(Probe("It is", " good", against=" bad"), points=3)
    assert abs(blame.residual) < 0.02 * blame.to_frame().share.abs().sum()
    assert blame.tokens().share.sum() == pytest.approx(blame.to_frame().share.sum(), abs=1e-4)
    assert "share" in blame._repr_html_()

    favoured = session.completions.query("role == 'chosen'").completion.iloc[-1]
    taught = session.trace(lambda text: text == favoured).pairs
    assert len(taught) and set(taught.chosen) == {favoured}
    for without in (taught, blame.top(2)):
        assert not tiny.same_weights(tiny.weights(session.replay(without=without).model), weights)


@pytest.mark.parametrize("case", ["grpo", "own", "kto"])
def test_a_checkpoint_goes_on_and_goes_back_exactly(case, tmp_path):
    session = baselines.session(case)
    session.step()
    first = tiny.weights(session.model)
    session.step()
    code = {"dataset": tiny.PROMPTS} | {name: CASES[case][name] for name in CASES[case] if name in ("dataset", "judge")}
    if case == "own":
        with pytest.raises(ConfigError, match=r"GroupLoss\(listwise\)"):
            Session.load(session.save(tmp_path), **code)
        code["loss_type"] = CASES[case]["loss_type"]
    loaded = Session.load(session.save(tmp_path), **code)
    assert tiny.same_weights(tiny.weights(loaded.fork(step=1).model), first)
    assert loaded.evaluate(code["dataset"][:3]).metrics == session.evaluate(code["dataset"][:3]).metrics
    assert loaded.step().metrics["loss"] == session.step().metrics["loss"]
    assert tiny.same_weights(tiny.weights(loaded.model), tiny.weights(session.model))
    assert "Online DPO" not in (tmp_path / "README.md").read_text()


def test_ties_count_in_the_average_and_an_unscored_completion_is_left_out():
    step = baselines.session("grpo").step()
    frame = step.pairs.to_frame()
    assert list(frame.groupby("group").size()) == [4, 3, 4, 4, 4] and not frame.advantage[:4].any()
    assert step.metrics["pairs/tied"] >= 1 and step.metrics["pairs/used"] + step.metrics["pairs/tied"] == 5


@pytest.mark.parametrize("case", ["grpo with KL", "best_of_n"])
def test_a_step_of_ties_alone_moves_nothing(case):
    session = baselines.session(case)
    session.step()
    before = tiny.weights(session.model)
    session.set(judge=lambda texts: [1] * len(texts))
    assert "loss" not in session.step().metrics and tiny.same_weights(tiny.weights(session.model), before)


def test_dropping_a_completion_weighs_the_others_again():
    session = baselines.session("rloo", judge=tiny.letters, beta=0)
    kept = session.next_batch().drop(0)
    scores = kept.to_frame().query("group == 0").score
    assert kept.to_frame().advantage[0] == pytest.approx(scores[0] - scores[1:].mean())
    assert session.update(kept).scores.to_frame().advantage[0] == kept.to_frame().advantage[0]
    assert session.completions.role[0] == "unused" and session.epoch == 0.5


def test_a_loss_has_its_own_defaults_only_at_construction_and_for_what_was_not_named():
    def chosen(config):
        return config.beta, config.temperature, config.top_k

    assert chosen(Config(loss_type="grpo")) == (0, 1, 0) and chosen(Config(loss_type="rloo", top_k=50)) == (0.1, 1, 50)
    assert chosen(tiny.session(config=Config(beta=0.1), loss_type="grpo").config) == (0.1, 1, 0)
    assert chosen(tiny.session().fork(loss_type="grpo").config) == (0.1, 0.9, 50)


def test_a_fork_changes_to_a_loss_that_needs_the_reference_which_grpo_never_kept(tmp_path):
    lean, full = baselines.session("grpo"), baselines.session("grpo", ref_model=tiny.model())
    forks = []
    for session in (lean, full):
        session.run(2)
        forks.append(session.fork(step=1, loss_type="sigmoid", beta=0.1))
        forks[-1].step()
    assert lean.ref_model is None and tiny.same_weights(*(tiny.weights(fork.model) for fork in forks))
    assert lean.evaluate(tiny.PROMPTS[2:4]).metrics == full.evaluate(tiny.PROMPTS[2:4]).metrics
    loaded = Session.load(forks[0].save(tmp_path), dataset=tiny.PROMPTS, judge=baselines.uneven)
    assert loaded.step().metrics["loss"] == forks[1].step().metrics["loss"]
    for needs_reference in (lambda: lean.set(beta=0.04), lambda: lean.rewind(forks[0].snapshot())):
        with pytest.raises(ConfigError, match=r"fork\(\)"):
            needs_reference()
    forks[0].rewind(lean.snapshot())
    assert "replay" not in list(forks[0].events.name)


class Shorter:
    def judge(self, prompts, completions, shuffle_order=True, return_scores=False):
        return [0.5 if len(a) == len(b) else int(len(b) < len(a)) for a, b in completions]


def test_best_of_n_trains_on_the_winner_of_a_pairwise_judge():
    step = baselines.session("best_of_n", judge=Shorter()).step()
    shortest = step.samples.to_frame().groupby("prompt").completion.agg(lambda texts: texts.str.len().min())
    winners = step.scores.to_frame()
    assert len(winners) and list(winners.completion.str.len()) == list(shortest[winners.prompt])


@pytest.mark.parametrize(
    ("case", "options", "words"),
    [
        ("grpo", {"judge": Shorter()}, "pairwise judge gives none"),
        ("rloo", {"judge": None, "dataset": PAIRS}, "Give the session a judge"),
        ("rloo", {"scale_rewards": "none"}, "scale_rewards is defined for"),
        ("grpo", {"sft_weight": 0.1}, "sft_weight is defined for"),
        ("sft", {"length_normalize": True}, "for losses on pairs"),
        ("kto", {"batch_size": 1}, "2 or more"),
        ("kto", {"dataset": [{"prompt": "It", "completion": " is"}]}, "no true or false 'label'"),
        ("sft", {"loss_type": "sigmoid"}, "loss_type='sft' or 'kto'"),
    ],
)
def test_what_a_loss_cannot_use_is_refused(case, options, words):
    with pytest.raises((ConfigError, DataError), match=words):
        baselines.session(case, **options)


def test_a_batch_of_another_kind_is_refused():
    grpo = baselines.session("grpo")
    with pytest.raises(StateError, match="next_batch"):
        grpo.next_pairs()
    with pytest.raises(ConfigError, match="cannot train on pairs"):
        grpo.update(grpo.make_pairs(PAIRS))
    with pytest.raises(ConfigError, match="cannot train on sampled groups"):
        tiny.session().update(grpo.next_batch())
    with pytest.raises(ConfigError, match="stored examples"):
        baselines.session("kto", undesirable_weight=1).set(loss_type="sigmoid")
    grpo.step()
    with pytest.raises(DataError, match="without="):
        grpo.replay(swap=grpo.completions.tail(1))


def test_sft_leaves_out_undesirable_examples_and_says_so():
    with pytest.warns(OdpoWarning, match="label is false, such as row 1"):
        session = baselines.session("sft", dataset=EXAMPLES)
    assert list(session.step().scores.to_frame().row) == [0, 2, 3]


def test_a_replay_with_a_turned_label_is_the_run_on_that_label():
    session = baselines.session("kto")
    mended = baselines.session("kto", dataset=[EXAMPLES[0], EXAMPLES[1] | {"label": True}, *EXAMPLES[2:]])
    session.run(2)
    mended.run(2)
    replayed = session.replay(swap=session.completions.query("row == 1"))
    assert tiny.same_weights(tiny.weights(replayed.model), tiny.weights(mended.model))


def test_a_last_example_alone_takes_no_baseline_and_a_moved_answer_is_cut_to_fit():
    session = baselines.session("kto", batch_size=9, max_length=24, ref_model=baselines.unlikely_reference())
    with warnings.catch_warnings(action="ignore"):
        first, second = session.run(2)["logps/kl_baseline"]
    assert first > 0 == second and "no baseline" in list(session.events.name)
