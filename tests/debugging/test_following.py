"""Probes, and the calls that measure them along a run."""

import numpy as np
import pytest
import torch

from odpo_kit import Callback, Probe, Session, SyncRefModelCallback
from odpo_kit.errors import ConfigError, DataError, OdpoWarning, StateError
from tests import tiny
from tests.debugging.runs import PAIRS, PROBE, lora, plain_probe, record_of, stepped, stored

pytestmark = pytest.mark.filterwarnings("error:From step")


def now(session, probe):
    return session.follow(probe).value.iloc[-1]


def logp(session, prompt, text):
    encode = session.tokenizer.encode
    return tiny.plain_logps(session.model, encode(prompt), encode(text)).sum().item()


def test_lists_give_the_mean():
    session = stored()
    good, bad, thin = (logp(session, "It is", text) for text in (" good", " bad", " thin"))
    other = logp(session, "A", " bad")
    assert now(session, Probe("It is", [" good", " bad"], " thin")) == pytest.approx((good + bad) / 2 - thin, abs=1e-4)
    assert now(session, Probe(["It is", "A"], (" good", " bad"))) == pytest.approx((good + other) / 2, abs=1e-4)
    assert now(session, Probe(["It is", "A"], " bad")) == pytest.approx((bad + other) / 2, abs=1e-4)


def test_a_prompt_that_ends_inside_a_token_is_read_as_training_reads_it():
    session = stored()
    assert now(session, Probe("The movie ", "was")) == pytest.approx(logp(session, "The movie", " was"), abs=1e-4)


def test_in_a_run_on_chats_a_string_is_the_users_message_and_no_stop_token_is_added():
    asked = [{"role": "user", "content": "Why?"}]
    session = tiny.session(dataset=[asked])
    opening = session.tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
    expected = logp(session, opening, "The plot")
    assert now(session, Probe("Why?", "The plot")) == now(session, Probe(asked, "The plot"))
    assert now(session, Probe(asked, "The plot")) == pytest.approx(expected, abs=1e-4)
    begun = [*asked, {"role": "assistant", "content": "The"}]
    assert now(session, Probe(begun, " plot")) == pytest.approx(logp(session, opening + "The", " plot"), abs=1e-4)
    stopped = logp(session, opening, "The plot<|end|>")
    assert now(session, Probe(asked, "The plot<|end|>")) == pytest.approx(stopped, abs=1e-4)


def test_a_probe_that_makes_no_sense_is_refused():
    for arguments in (("A", ""), ("A", []), ("A", None), ("A", [" x", 3]), ("A", " x", ""), (["A", "B"], list("xyz"))):
        with pytest.raises(ConfigError, match="probe"):
            Probe(*arguments)
    session = stored(policy=tiny.model("gpt2"))
    with pytest.raises(DataError, match="the model reads 256"):
        session.follow(Probe("A", " good" * 300))
    with pytest.raises(ConfigError, match="takes a Probe"):
        session.follow(" good")


def test_a_trace_stands_for_its_phrase_where_it_was_written():
    session = stored(2)
    trace = session.trace("far too good")
    assert now(session, trace) == pytest.approx(logp(session, "I found it", " far too good"), abs=1e-4)
    later = logp(session, "We left early because the", " plot")
    assert now(session, session.trace(" plot")) == pytest.approx(later, abs=1e-4)
    with pytest.raises(ConfigError, match="Write a Probe"):
        session.blame(session.trace(str.islower))


@pytest.mark.parametrize("adapter", [False, True])
def test_follow_gives_what_a_watch_saw_and_what_the_model_said_at_each_step(adapter, tmp_path):
    options = {"peft_config": lora()} if adapter else {}
    session = tiny.session(
        tiny.folder(tmp_path / "model"), callbacks=[SyncRefModelCallback(ref_model_sync_steps=2)], **options
    )
    session.watch("probe", PROBE)
    seen = [plain_probe(session).item()]
    for step in range(4):
        session.set(learning_rate=1e-3 * (step + 1))
        assert "probe" in session.step().metrics
        seen.append(plain_probe(session).item())
    before = record_of(session)
    followed = session.follow(PROBE)
    assert followed.step.tolist() == [0, 1, 2, 3, 4] and followed.value.tolist() == pytest.approx(seen, abs=1e-4)
    assert followed.value[1:].tolist() == session.history.probe.tolist()
    assert session.follow(plain_probe).value.tolist() == seen
    assert "not what caused it" in repr(followed) and record_of(session) == before

    def unreachable(completions):
        raise AssertionError

    saved = session.save(tmp_path / "saved")
    with pytest.warns(OdpoWarning):  # of the judge's new name
        loaded = Session.load(
            saved, dataset=tiny.PROMPTS, judge=unreachable, callbacks=[SyncRefModelCallback(ref_model_sync_steps=2)]
        )
    assert loaded.follow(PROBE).equals(followed)


def test_a_function_sees_the_session_of_each_step_and_may_fork_it(tmp_path):
    session = stored(3, output_dir=str(tmp_path))
    files = sorted(tmp_path.rglob("*"))
    assert session.follow(lambda past: len(past.history)).value.tolist() == [0, 1, 2, 3]
    losses = session.follow(lambda past: np.float32(past.fork().step().metrics["loss"])).value
    assert losses[:3].tolist() == pytest.approx(session.history.loss.tolist())
    assert sorted(tmp_path.rglob("*")) == files
    with pytest.raises(ConfigError, match="one number"):
        session.follow(lambda past: past.history.loss)
    session.close()


def test_a_function_that_changes_its_session_is_refused():
    session = stored(2)
    for change in (lambda past: len(past.step()), lambda past: past.model.lm_head.weight.data.mul_(2).sum()):
        with pytest.raises(StateError, match=r"change a fork\(\)"):
            session.follow(change)


def test_follow_passes_a_change_from_outside_and_begins_after_one_that_cannot_be_passed():
    session = stored(1, peft_config=lora())
    next(weight for weight in session.model.parameters() if weight.requires_grad).data.add_(0.5)
    edited = plain_probe(session).item()
    assert stepped(session, 1).follow(PROBE).value[1] == pytest.approx(edited, abs=1e-4)
    with torch.no_grad():
        session.model.lm_head.weight.mul_(2)
    with pytest.warns(OdpoWarning, match="from step 2 on"):
        assert stepped(session, 1).follow(PROBE).step.tolist() == [2, 3]


def test_a_replay_that_is_not_the_run_is_warned_of():
    def unsteady(batch):
        return -batch.chosen_logps.sum(1) * torch.rand(len(batch.chosen_logps))

    with pytest.warns(OdpoWarning, match="From step 1 on"):
        stored(2, loss_type=unsteady).follow(PROBE)


def test_a_watch_ends_a_run_goes_along_to_forks_and_can_be_ended():
    session = stored()
    session.watch("steps", lambda session: session.global_step)
    session.run(9, until=lambda step: step.metrics["steps"] == 2)
    fork = session.fork()
    session.watch("steps", None)
    assert fork.step().metrics["steps"] == 3 and "steps" not in session.step().metrics
    for name in ("loss", "rewards/chosen", "", PROBE):
        with pytest.raises(ConfigError, match=r"name|own figures"):
            session.watch(name, PROBE)
    with pytest.raises(ConfigError, match="no watch called 'steps'"):
        session.watch("steps", None)


@pytest.mark.parametrize("hook", ["on_step", "on_evaluate"])
def test_a_watch_keeps_its_column_from_a_callback_that_logs_before_or_after_it(hook):
    callback = Callback()
    setattr(callback, hook, lambda run, metrics: run.log({"steps": -1, "other": 7}))
    session = stored(callbacks=[callback], eval_dataset=PAIRS, eval_steps=1)
    session.watch("steps", lambda session: session.global_step)
    with pytest.warns(OdpoWarning, match="'steps' is a watch's"):
        stepped(session, 2)
    assert session.history[["steps", "other"]].to_numpy().tolist() == [[1, 7], [2, 7]]


def test_bisect_finds_each_step_with_few_tests_and_that_steps_weights():
    session = stored(4)
    snapshot = session.snapshot()  # which is a shortcut, for as long as it is held
    values = stepped(session, 5).follow(plain_probe).value
    asked = []

    def reached(step, past):
        asked.append(past.global_step)
        assert plain_probe(past).item() == values[past.global_step]
        return past.global_step >= step

    for step in (0, 1, 4, 6, 9):
        asked.clear()
        found = session.bisect(lambda past: reached(step, past))  # noqa: B023
        assert found == step and len(asked) <= 6
    assert session.fork(step=found).global_step == 9 and "follow(test)" in found._repr_html_() and snapshot.step == 4
    with pytest.raises(StateError, match="false now"):
        session.bisect(lambda past: False)
    with pytest.raises(ConfigError, match="threshold"):
        session.bisect(plain_probe)


def test_a_run_in_the_background_can_be_asked():
    session = tiny.session(None, PAIRS, None, batch_size=3)
    session.step()
    session.start(10_000)
    try:
        followed = session.follow(PROBE)
    finally:
        session.stop()
    last = followed.step.iloc[-1]
    assert followed.value.iloc[-1] == pytest.approx(plain_probe(session.fork(step=last)).item(), abs=1e-4)
