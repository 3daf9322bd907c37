import asyncio
import gc
import signal
import threading
import time
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig

from odpo_kit import Callback, Session, SyncRefModelCallback
from odpo_kit.errors import ConfigError, JudgeError, StateError
from odpo_kit.sampling import _step
from tests import tiny


def outcome(session):
    return tiny.weights(session.model), tiny.figures(session.history)


def assert_same_run(session, expected):
    weights, history = outcome(session)
    assert tiny.same_weights(weights, expected[0]) and history.equals(expected[1])


def straight(steps, **arguments):
    session = tiny.session(**arguments)
    session.run(steps)
    return outcome(session)


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class PauseAt(Callback):
    def __init__(self, step):
        self.step, self.ends = step, 0

    def on_step(self, run, metrics):
        if run.global_step == self.step:
            run.pause()

    def on_end(self, run):
        self.ends += 1


def look_at_everything(session):
    session.score(session.rank(session.sample(seed=3, temperature=1.3)))
    session.compare(["It is"])
    session.evaluate(tiny.PROMPTS[:2])
    session.snapshot()
    session.fork().step()
    return session.history, session.completions, session.events, repr(session)


def test_pausing_looking_and_resuming_is_the_straight_run():
    session = tiny.session(callbacks=[pauser := PauseAt(3)])
    session.start(6)
    asyncio.run(session.wait())
    assert (session.status, session.global_step, pauser.ends) == ("paused", 3, 0)
    look_at_everything(session)
    session.resume()
    asyncio.run(session.wait())
    assert (session.status, pauser.ends) == ("idle", 1)
    assert_same_run(session, straight(6))


def test_while_running_moves_are_refused_and_looks_wait_for_a_safe_point():
    with tiny.session() as session:
        pairs, snapshot = session.next_pairs(), session.snapshot()
        session.start(10**6)
        for call in (
            session.start,
            session.step,
            session.run,
            lambda: session.update(pairs),
            lambda: session.rewind(snapshot),
        ):
            with pytest.raises(StateError, match="while the session is running"):
                call()
        until(lambda: session.global_step >= 1)
        assert len(session.compare(["It is"])) == 1 and session.status == "running"
        asked_at = session.global_step
        session.pause()
        steps = session.global_step
        assert session.status == "paused" and steps <= asked_at + 2
        assert_same_run(session, straight(steps))
        session.stop()
        assert session.status == "idle"


def test_an_edit_applies_from_the_next_step_and_is_recorded():
    session = tiny.session()
    session.step()
    with pytest.raises(ConfigError):
        session.set(beta=0.5, temperature=-1)
    with pytest.raises(ConfigError, match="cannot be changed"):
        session.set(precision="bfloat16")
    session.set(beta=0.02, learning_rate=0.5)
    history = session.run(1)
    assert list(history.beta) == [0.1, 0.02] and list(history.learning_rate) == [0.001, 0.5]
    assert session.events.values.tolist()[0] == [1, "edit", "beta", "beta: 0.1 → 0.02"]


def test_until_is_a_breakpoint_and_epochs_are_counted():
    session = tiny.session()
    assert len(session.run(100, until=lambda step: step.metrics["step"] == 2)) == 2
    assert len(session.run(epochs=2)) == 8 and session.epoch == pytest.approx(2.8)
    assert len(tiny.session().run()) == 3 and len(tiny.session(max_steps=5).run()) == 5


def test_an_error_in_the_background_is_shown_and_the_run_goes_on(caplog):
    def flaky(completions):
        calls.append(1)
        return 1 / 0 if len(calls) == 2 else tiny.letters(completions)

    calls, session = [], tiny.session(judge=flaky)
    session.start(4)
    with pytest.raises(JudgeError):
        asyncio.run(session.wait())
    assert session.status == "failed" and isinstance(session.error, JudgeError)
    assert all(
        "Traceback" in text and "ZeroDivisionError" in text
        for text in (caplog.text, repr(session), session._repr_html_())
    )
    session.resume()
    asyncio.run(session.wait())
    assert (session.status, session.error) == ("idle", None)
    assert_same_run(session, straight(4))


def test_a_callbacks_error_leaves_the_step_standing():
    class Broken(Callback):
        def on_step(self, run, metrics):
            if run.global_step == 1:
                raise KeyError("mine")

    session = tiny.session(callbacks=[Broken()])
    with pytest.raises(KeyError):
        session.run(3)
    session.run(2)
    assert_same_run(session, straight(3))


@pytest.mark.parametrize(("where", "steps_done"), [("sampling", 1), ("judging", 1), ("backward", 1), ("optimizer", 2)])
def test_a_real_sigint_leaves_the_last_whole_step(where, steps_done, monkeypatch):
    def interrupt(place):
        if place == where and armed:
            armed.clear()
            signal.raise_signal(signal.SIGINT)

    armed, draw = [], _step.draw
    monkeypatch.setattr(_step, "draw", lambda *arguments: interrupt("sampling") or draw(*arguments))
    session = tiny.session(judge=lambda completions: interrupt("judging") or tiny.letters(completions))
    session.model.model.layers[0].mlp.up_proj.weight.register_hook(lambda _: interrupt("backward"))
    session._loop.learner.optimizer.register_step_pre_hook(lambda *_: interrupt("optimizer"))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        session.step()
        armed.append(True)
        with pytest.raises(KeyboardInterrupt):
            session.run(3)
    finally:
        signal.signal(signal.SIGINT, before)
    assert (session.global_step, len(session.history), session.status) == (steps_done, steps_done, "idle")
    session.run(4 - steps_done)
    assert_same_run(session, straight(4))


@pytest.mark.parametrize("adapter", [None, LoraConfig(r=2)])
def test_a_fork_in_the_background_and_its_parent_do_not_touch_each_other(adapter):
    def arguments():
        return dict(peft_config=adapter, callbacks=[SyncRefModelCallback(ref_model_sync_steps=3)])

    parent, alone = tiny.session(**arguments()), tiny.session(**arguments())
    parent.run(2)
    fork = parent.fork(beta=0.5)
    assert fork.ref_model.get_output_embeddings().weight is parent.ref_model.get_output_embeddings().weight
    fork.start(4)
    parent.compare(["It is"])
    parent.run(3)
    asyncio.run(fork.wait())
    alone.run(2)
    alone.set(beta=0.5)
    alone.run(4)
    assert_same_run(parent, straight(5, **arguments()))
    assert_same_run(fork, outcome(alone))


def test_sessions_of_different_precision_run_side_by_side():
    sessions = {precision: tiny.session(precision=precision) for precision in ("float32", "bfloat16")}
    for session in sessions.values():
        session.start(3)
    for precision, session in sessions.items():
        asyncio.run(session.wait())
        assert_same_run(session, straight(3, precision=precision))
    assert not tiny.same_weights(*(tiny.weights(session.model) for session in sessions.values()))


def test_a_snapshot_can_be_returned_to_again_and_again_and_belongs_to_its_session():
    session = tiny.session()
    session.step()
    snapshot = session.snapshot()
    for _ in range(2):
        session.set(beta=0.9)
        session.run(2)
        session.rewind(snapshot)
    session.run(2)
    assert_same_run(session, straight(3))
    with pytest.raises(StateError, match="another session"):
        tiny.session().rewind(snapshot)


def test_closing_frees_the_models_and_threads_and_keeps_the_history():
    session = tiny.session()
    weights = [weakref.ref(model.lm_head.weight) for model in (session.model, session.ref_model)]
    session.start(10**6)
    until(lambda: session.global_step)
    session.close()
    assert [weight() for weight in weights] == [None, None] and len(session.history) == session.global_step > 0
    assert not [thread for thread in threading.enumerate() if thread.name == "odpo_kit"]
    with pytest.raises(StateError, match="closed"):
        session.step()


def test_a_session_that_is_dropped_is_freed_without_the_garbage_collector():
    tiny.session().run(1)  # whatever the first use imports keeps its frames
    gc.disable()
    try:
        session = tiny.session()
        session.run(1)
        weight = weakref.ref(session.ref_model.lm_head.weight)
        del session
        assert weight() is None
    finally:
        gc.enable()


@pytest.fixture(scope="module")
def five_straight_steps():
    return straight(5, batch_size=3, max_new_tokens=3, callbacks=[SyncRefModelCallback(ref_model_sync_steps=2)])


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.sampled_from(["step", "pause", "look", "save", "load", "snapshot", "rewind", "fork"]),
        min_size=6,
        max_size=10,
    )
)
def test_any_order_of_actions_ends_with_the_straight_runs_weights(five_straight_steps, tmp_path_factory, actions):
    def callbacks():
        return [SyncRefModelCallback(ref_model_sync_steps=2)]

    session, folder = (
        tiny.session(batch_size=3, max_new_tokens=3, callbacks=callbacks()),
        tmp_path_factory.mktemp("run"),
    )
    snapshot, saved = session.snapshot(), None
    for action in ["step", *actions]:
        if action == "step" and session.global_step < 5:
            session.update(session.next_pairs())
        elif action == "pause":
            session.start(min(2, 5 - session.global_step))
            session.pause()
        elif action == "look":
            session.score(session.next_pairs())
            session.compare(["A"])
        elif action == "save":
            saved = session.save(folder)
        elif action == "load" and saved:
            session = Session.load(saved, dataset=tiny.PROMPTS, judge=tiny.letters, callbacks=callbacks())
            snapshot = session.snapshot()
        elif action == "snapshot":
            snapshot = session.snapshot()
        elif action == "rewind":
            session.rewind(snapshot)
        elif action == "fork":
            session = session.fork()
        torch.rand(1)
    session.run(5 - session.global_step)
    assert_same_run(session, five_straight_steps)


def test_a_step_is_counted_only_once_its_rows_can_be_read(monkeypatch):
    session, counts = tiny.session(), []
    for name in ("add", "record"):
        write = getattr(session._log, name)
        monkeypatch.setattr(session._log, name, lambda *a, write=write: (counts.append(session.global_step), write(*a)))
    session.step()
    assert counts == [0, 0] and session.global_step == len(session.history) == 1
