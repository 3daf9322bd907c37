import math
import random

import numpy as np
import pandas as pd
import pytest
import torch
from peft import LoraConfig
from torch.nn.functional import logsigmoid

from odpo_kit import Config, OdpoError, Rewards
from odpo_kit.errors import ConfigError, DataError, JudgeError, OdpoWarning, StateError
from odpo_kit.training import _scoring
from tests import tiny


def sgd(weights):
    return torch.optim.SGD(weights, lr=1.0)


def flat(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().clone()


def gradient_of_a_step(**options):
    """With plain SGD at rate 1 and no clipping, the move is the gradient."""

    def one_tie(prompts, completions):
        return [0 if p == tiny.PROMPTS[1] else s for p, s in zip(prompts, tiny.letters(completions), strict=True)]

    options = dict(batch_size=6, optimizer=sgd, learning_rate=None, max_grad_norm=None) | options
    session = tiny.session(dataset=tiny.PROMPTS[:6], judge=one_tie, ref_model=tiny.model(seed=1), **options)
    before = flat(session.model)
    step = session.step()
    return before - flat(session.model), step


def test_the_gradient_is_that_of_the_mean_loss_however_it_is_split():
    gradient, step = gradient_of_a_step()
    assert (step.metrics["pairs/used"], step.metrics["pairs/tied"]) == (5, 1)
    policy, reference, losses = tiny.model(), tiny.model(seed=1), []
    for row in step.pairs.to_frame().itertuples():
        chosen, rejected = (
            tiny.plain_logps(policy, row.prompt_ids, ids).sum() - tiny.plain_logps(reference, row.prompt_ids, ids).sum()
            for ids in (row.chosen_ids, row.rejected_ids)
        )
        losses.append(-logsigmoid(0.1 * (chosen - rejected)))
    expected = torch.cat([grad.flatten() for grad in torch.autograd.grad(sum(losses) / 5, list(policy.parameters()))])
    assert step.metrics["grad_norm"] == pytest.approx(expected.norm().item(), rel=1e-4)
    for split in (gradient, *(gradient_of_a_step(micro_batch_size=size)[0] for size in (1, 2, 3, 4))):
        assert (split - expected).norm() < 1e-4 * expected.norm()


def test_clipping_bounds_the_move_and_the_norm_is_reported_before_it():
    gradient, _ = gradient_of_a_step()
    clipped, step = gradient_of_a_step(max_grad_norm=0.01)
    assert clipped.norm().item() == pytest.approx(0.01, rel=1e-2)
    assert step.metrics["grad_norm"] == pytest.approx(gradient.norm().item(), rel=1e-4)


def test_float16_gradients_are_scaled_back():
    exact, _ = gradient_of_a_step()
    half, _ = gradient_of_a_step(precision="float16")
    assert (half - exact).norm() < 0.05 * exact.norm()


def test_running_out_of_memory_halves_the_pass_and_gives_the_same_gradient(monkeypatch):
    expected, _ = gradient_of_a_step()
    real, sizes = _scoring.batch_logps, []

    def small_device(model, prompts, completions, compute):
        sizes.append(len(prompts) // 2)
        if len(prompts) > 4 or len(sizes) == 20:
            raise torch.OutOfMemoryError
        return real(model, prompts, completions, compute)

    monkeypatch.setattr(_scoring, "batch_logps", small_device)
    gradient, _ = gradient_of_a_step()
    assert sizes[0] == 5 and (gradient - expected).norm() < 1e-4 * expected.norm()


def test_metrics_equal_the_row_by_row_values_when_lengths_differ():
    policy, reference = tiny.model(), tiny.model(seed=1)
    policy.generation_config.eos_token_id = list(range(4, 40))
    session = tiny.session(
        policy, ref_model=reference, batch_size=8, max_new_tokens=40, beta=0.3, missing_eos_penalty=2
    )
    samples = session.sample()
    pairs, drawn = session.rank(samples), samples.to_frame()
    frame, lengths = pairs.to_frame(), drawn.completion_ids.map(len)
    assert lengths.max() > 5 * lengths.min()

    def sums(model, column):
        return np.array(
            [tiny.plain_logps(model, p, c).sum().item() for p, c in zip(frame.prompt_ids, frame[column], strict=True)]
        )

    w, lo = sums(policy, "chosen_ids"), sums(policy, "rejected_ids")
    rw, rl = w - sums(reference, "chosen_ids"), lo - sums(reference, "rejected_ids")
    kl = np.mean([rw, rl])
    expected = {
        "loss": np.log1p(np.exp(-0.3 * (rw - rl))).mean(),
        "objective/kl": kl,
        "objective/entropy": -np.mean([w, lo]),
        "objective/non_score_reward": -0.3 * kl,
        "objective/rlhf_reward": np.mean([frame.chosen_score, frame.rejected_score]) - 0.3 * kl,
        "objective/scores": np.mean(tiny.letters(drawn.completion) - 2 * ~drawn.finished.to_numpy()),
        "objective/scores_margin": (frame.chosen_score - frame.rejected_score).mean(),
        "rewards/chosen": 0.3 * rw.mean(),
        "rewards/rejected": 0.3 * rl.mean(),
        "rewards/margins": 0.3 * (rw - rl).mean(),
        "rewards/accuracies": (rw > rl).mean(),
        "logps/chosen": w.mean(),
        "logps/rejected": lo.mean(),
        "val/contain_eos_token": drawn.finished.mean(),
        "completions/mean_length": lengths.mean(),
    }
    metrics = session.update(pairs).metrics
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-3)
    assert session.history.iloc[0].to_dict() == metrics


def test_a_beta_list_follows_whole_epochs_and_its_last_value_holds():
    history = tiny.session(beta=[0.2, 0.05], batch_size=1, max_new_tokens=1).run(74).set_index("epoch").beta
    assert [history[0.5], history[1.0], history.iloc[73]] == [0.2, 0.05, 0.05] and history.index[73] == pytest.approx(
        7.3
    )


def test_the_schedule_warms_up_decays_and_ends():
    session = tiny.session(lr_scheduler_type="linear", warmup_steps=2, max_steps=6, learning_rate=0.004)
    assert list(session.run().learning_rate * 1000) == pytest.approx([2, 4, 4, 3, 2, 1])
    with pytest.raises(ConfigError, match="max_steps"):
        session.step()


def run(*, between=lambda session: None, **options):
    session = tiny.session(peft_config=LoraConfig(r=2), **options)
    for _ in range(3):
        between(session)
        session.step()
    return tiny.weights(session.model)


def test_a_run_depends_on_its_seed_alone():
    def disturb(session):
        torch.manual_seed(random.randrange(10**6))
        torch.rand(3)

    def rerun_the_cell(session):
        assert len({session.sample().to_frame().to_json() for _ in range(3)}) == 1

    straight = run()
    assert tiny.same_weights(straight, run(between=disturb))
    assert tiny.same_weights(straight, run(between=rerun_the_cell))
    assert not tiny.same_weights(straight, run(seed=1))


def test_a_session_leaves_the_global_generators_alone():
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    before = states()
    run(between=lambda session: session.compare(["A"]))
    assert states() == before


@pytest.mark.parametrize("spoil", [lambda loss: loss * math.nan, lambda loss: (loss - loss.detach()).sqrt()])
def test_a_loss_or_gradient_that_is_not_finite_is_skipped_and_reported(spoil):
    session = tiny.session()
    session.step()
    before = session.snapshot()
    session.set(loss_type=lambda batch: spoil(batch.chosen_logps.sum(1)))
    with pytest.warns(OdpoWarning, match="not finite"):
        session.step()
    after = session.snapshot()
    assert tiny.same_weights(before._state.training.weights, after._state.training.weights)
    torch.testing.assert_close(
        before._state.training.learner["optimizer"]["state"],
        after._state.training.learner["optimizer"]["state"],
        atol=0,
        rtol=0,
    )
    assert "not finite" in set(session.events.name)


def test_pairs_edited_by_hand_are_what_trains_and_are_noted():
    session = tiny.session()
    pairs = session.next_pairs()
    step = session.update(pairs.swap(0).drop(1))
    assert len(step.scores) == 3 and step.scores.to_frame().chosen[0] == pairs.to_frame().rejected[0]
    log = session.completions
    assert list(log.query("prompt_index == 1").role) == ["unused"] * 2
    assert log.query("prompt_index == 0 and role == 'chosen'").completion.item() == pairs.to_frame().rejected[0]
    assert session.epoch == 0.4 and "swapped [0]; dropped [1]" in session.events.message[0]


def test_hand_made_and_reused_pairs_count_as_steps_but_leave_the_data_position():
    session = tiny.session()
    pairs = session.step().pairs
    upcoming = list(session.sample().to_frame().prompt)
    session.update(pairs)
    made = session.update(session.make_pairs([{"prompt": "It is", "chosen": " good", "rejected": " bad"}]))
    assert session.global_step == 3 and list(session.sample().to_frame().prompt) == upcoming
    assert list(session.events.name) == ["reused", "hand-made"] and "objective/kl" not in made.metrics


def test_steps_without_pairs_leave_the_weights_and_warn_with_the_cause():
    session = tiny.session(judge=lambda completions: [0] * len(completions))
    before = tiny.weights(session.model)
    with pytest.warns(OdpoWarning, match="constant from the start: 0 for all 20"):
        history = session.run(3)
    assert tiny.same_weights(before, tiny.weights(session.model))
    assert "loss" not in history and list(history["pairs/tied"]) == [4, 4, 2]


@pytest.mark.parametrize("rows", [1, 3, 7])
def test_each_completion_keeps_its_prompt_and_columns(rows):
    data = pd.DataFrame({"prompt": ["A", "It is", "A", "A", "The music is", "It is", "I"], "number": range(7)})[:rows]
    seen = []

    def reward(prompts, completions, number):
        seen.extend(zip(number, prompts, completions, strict=True))
        return tiny.letters(completions)

    session = tiny.session(dataset=data, judge=reward)
    session.run(epochs=1)
    assert sorted(number for number, _, _ in seen) == sorted([*range(rows)] * 2)
    assert all(prompt == data.prompt[number] for number, prompt, _ in seen)
    assert [(p, c) for _, p, c in seen] == list(
        zip(session.completions.prompt, session.completions.completion, strict=True)
    )
    assert len({completion for _, _, completion in seen}) == 2 * rows  # a repeated prompt gets other samples


def broken(completions):
    raise ZeroDivisionError("oops")


def too_few(completions):
    return [1.0]


@pytest.mark.parametrize("reward", [broken, too_few])
def test_a_reward_that_misbehaves_is_named_and_the_session_goes_on(reward):
    session = tiny.session(judge=reward)
    with pytest.raises(JudgeError, match=reward.__name__):
        session.step()
    session.set(judge=tiny.letters)
    assert session.step().metrics["loss"] == tiny.session().step().metrics["loss"] and session.epoch == 0.4


def test_each_part_of_rewards_has_its_curve_and_column():
    judge = Rewards(
        {"letters": tiny.letters, "short": lambda completions: [-len(c) for c in completions]}, {"short": 2}
    )
    session = tiny.session(judge=judge, num_generations=3)
    metrics, log = session.step().metrics, session.completions
    assert list(log.score) == pytest.approx(list(log.letters + 2 * log.short))
    assert metrics["rewards/short"] == pytest.approx(-log.completion.map(len).mean())
    assert log.role.value_counts().to_dict() == {"chosen": 4, "rejected": 4, "unused": 4}


def test_an_own_optimizer_keeps_its_rate_and_an_error_inside_it_asks_for_a_rewind():
    class Fragile(torch.optim.SGD):
        def step(self):
            if breaking:
                raise RuntimeError("no")
            super().step()

    breaking, session = True, tiny.session(optimizer=lambda p: Fragile(p, lr=0.25), learning_rate=None)
    start = session.snapshot()
    for _ in range(2):
        with pytest.raises(StateError, match="rewind"):
            session.step()
        breaking = False
    session.rewind(start)
    assert session.step().metrics["learning_rate"] == 0.25


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        (dict(learning_rat=1), ConfigError, "Did you mean 'learning_rate'"),
        (dict(loss_type="sigmod"), ConfigError, "Did you mean 'sigmoid'"),
        (dict(max_new_tokens=600), ConfigError, r"\(600\).*\(512\)"),
        (dict(temperature=0), ConfigError, "Greedy"),
        (dict(num_generations=1), ConfigError, "two completions"),
        (dict(eval_steps=2), ConfigError, "eval_dataset"),
        (dict(device="cuda:99"), ConfigError, "no device"),
        (dict(config={"beta": 1}), ConfigError, "must be a Config"),
        (dict(dataset=[]), DataError, "empty"),
        (dict(dataset=[{"question": "Why?"}]), DataError, "'question'"),
        (dict(dataset=iter(["A"])), DataError, "read twice"),
        (dict(dataset={"train": ["A"]}), DataError, "one split"),
        (dict(judge=None), DataError, "judge"),
        (dict(judge="a/model"), JudgeError, "RewardModel"),
        (dict(judge=lambda completions, answer: []), JudgeError, "'answer'"),
        (dict(callbacks=[print]), ConfigError, "Callback"),
    ],
)
def test_bad_arguments_are_refused_before_the_model_is_changed(arguments, error, cause):
    model = tiny.model()
    with pytest.raises(error, match=cause) as raised:
        tiny.session(model, peft_config=LoraConfig(r=2), **arguments)
    assert isinstance(raised.value, OdpoError) and not any("lora" in name for name in model.state_dict())


def test_keywords_override_a_config():
    assert tiny.session(config=Config(beta=0.3, top_k=7), top_k=9).config.beta == 0.3


def test_a_tiny_model_learns_its_reward():
    history = tiny.session(learning_rate=1e-2, batch_size=10).run(25)["objective/scores"]
    assert history[-5:].mean() > history[:5].mean() + 1


def test_every_record_shows_hostile_text_as_text():
    hostile = "<script>alert(1)</script> $x$ <img onerror=x>\x1b[2J"
    session = tiny.session(dataset=[hostile], eval_dataset=[hostile])
    step = session.step()
    for shown in (step, step.samples, step.pairs, step.scores, session.compare([hostile]), session.evaluate(), session):
        html = shown._repr_html_()
        assert "<script" not in html and "<img" not in html and "$x$" not in html and "\x1b" not in repr(shown)
    assert "&lt;script&gt;" in step.pairs._repr_html_()
    assert "<script" not in session.completions._repr_html_() and "$x$" not in session.completions._repr_html_()
