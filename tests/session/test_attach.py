"""What another process sees of a run and can ask of it. `attach` uses only the folder, so one process shows it."""

import asyncio
import json
import shutil
import threading
import time

import pytest

from odpo_kit import Session, attach
from odpo_kit.errors import ConfigError, JudgeError, StateError
from odpo_kit.session import _mailbox
from tests import tiny
from tests.session.test_control import PauseAt, assert_same_run, straight, until
from tests.session.test_storage import CODE, names
from tests.widgets.driving import Gate, click, settle, text


def test_a_run_that_is_paused_in_its_notebook_says_so_and_answers(tmp_path):
    with tiny.session(output_dir=tmp_path, beta=0.3, callbacks=[PauseAt(2)]) as session:
        session.start(4)
        asyncio.run(session.wait())
        run = attach(tmp_path)
        assert (run.status, run.config, run.monitor.progress()) == ("paused", session.config, (0, 4))
        session.set(temperature=1.1)
        assert run.config.temperature == 1.1
        run.set(beta=0.5)
        assert len(run.compare(["A"])) == 1 and run.save().name == "checkpoint-2"
        run.resume()
        until(lambda: run.status == "ended")
        assert list(run.history.beta) == [0.3, 0.3, 0.5, 0.5]


def test_a_paused_run_can_be_stopped_from_outside(tmp_path):
    session = tiny.session(output_dir=tmp_path, callbacks=[pauser := PauseAt(2)])
    session.run(4)
    attach(tmp_path).stop()
    assert (session.status, pauser.ends, names(tmp_path)) == ("idle", 1, ["checkpoint-2"])


def test_a_script_that_loops_on_step_is_seen_edited_paused_and_stopped(tmp_path):
    def my_loss(batch):
        return -batch.chosen_logps.sum(1) / 10

    def script():
        with pytest.raises(StateError, match="stopped through attach") as ending:
            while True:
                session.step()
        endings.append(ending)

    endings = []
    session = tiny.session(judge=(gate := Gate()), output_dir=tmp_path, temperature=0.8, loss_type=my_loss)
    (thread := threading.Thread(target=script, daemon=True)).start()
    gate.reached.wait(60)
    run = attach(tmp_path)
    assert (run.status, run.config.temperature, run.config.loss_type.__name__) == ("running", 0.8, "my_loss")
    gate.open.set()
    run.pause()
    step = run.global_step
    run.set(beta=0.5)
    time.sleep(0.2)
    assert (run.status, session.status, session.global_step, run.config.beta) == ("paused", "paused", step, 0.5)
    run.resume()
    until(lambda: run.global_step > step + 1)
    run.stop()
    thread.join(60)
    assert endings and run.status == "ended" and names(tmp_path) == [f"checkpoint-{session.global_step}"]


def test_between_steps_by_hand_a_session_is_idle_and_answers_until_it_is_gone(tmp_path):
    session = tiny.session(output_dir=tmp_path, beta=0.3)
    session.step()
    run = attach(tmp_path)
    run.set(temperature=1.2)
    assert (run.status, run.config.beta, session.config.temperature) == ("idle", 0.3, 1.2)
    del session
    until(lambda: run.status == "ended")
    shutil.rmtree(tmp_path / "live")
    assert (run.config.beta, run.config.temperature) == (0.3, 1.2)


def test_a_request_that_times_out_is_withdrawn(tmp_path, monkeypatch):
    with tiny.session(judge=(gate := Gate()), output_dir=tmp_path) as session:
        session.start(2)
        gate.reached.wait(60)
        with monkeypatch.context() as asleep:  # as a process that the scheduler has suspended
            asleep.setattr(_mailbox.Mailbox, "beat", lambda _: None)
            asleep.setattr(_mailbox, "SILENCE", time.time() - (tmp_path / "live/status.json").stat().st_mtime + 1)
            with pytest.raises(StateError, match="dead") as refusal:
                attach(tmp_path).set(beta=0.5)
        assert refusal.value.__notes__ == ["The request is withdrawn."]
        gate.open.set()
        asyncio.run(session.wait())
        assert session.config.beta == 0.1


@pytest.mark.parametrize("drive", ["run", "start", "step"])
def test_a_failure_shows_as_an_event_and_with_its_traceback(drive, tmp_path):
    def brittle(completions, trainer_state):
        return 1 / 0 if trainer_state.global_step else tiny.letters(completions)

    session = tiny.session(judge=brittle, output_dir=tmp_path)
    session.step()
    with pytest.raises(JudgeError):
        getattr(session, drive)()
        asyncio.run(session.wait())
    run = attach(tmp_path)
    assert run.status == "failed" and "ZeroDivisionError" in run.events.query("name == 'failed'").message.item()
    board = run.dashboard()
    settle(board)
    assert "in brittle" in text(board, "controls")
    board.close()
    assert Session.load(tmp_path, step=1, **CODE).step().metrics["step"] == 2 and run.status != "failed"


def test_any_bad_request_gets_an_error_and_the_run_goes_on(tmp_path):
    with tiny.session(output_dir=tmp_path, callbacks=[PauseAt(5)]) as session:
        session.step()
        session.start(10)
        attach(tmp_path).pause()
        with pytest.raises(ConfigError, match="beta"):
            attach(tmp_path).set(beta=10**400)
        wrong = [
            {},
            [],
            7,
            {"do": ["set"]},
            {"do": "set"},
            {"do": "set", "options": 1},
            {"do": "compare", "prompts": [7]},
        ]
        wrong += [{"do": "compare", "prompts": [None], "options": {}}, {"do": "set", "options": {"self": 1}}]
        for number, content in enumerate([b"\xff\x00", b"[" * 100_000, *(json.dumps(each).encode() for each in wrong)]):
            (tmp_path / "request").write_bytes(content)
            (tmp_path / "request").rename(tmp_path / "live" / "requests" / f"{number}.json")
            until((reply := tmp_path / "live" / "replies" / f"{number}.json").exists)
            assert json.loads(reply.read_bytes())["error"]
        attach(tmp_path).resume()
        until(lambda: session.global_step >= 5)
        session.pause()
        assert_same_run(session, straight(session.global_step))


def test_the_save_button_proposes_a_name_that_is_free(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    session = tiny.session()
    session.step()
    for each in (session, fork := session.fork(beta=0.5)):
        board = each.dashboard()
        for _ in range(2):
            click(board, "controls", "save")
        settle(board)
        board.close()
    assert [Session.load(name, **CODE).config.beta for name in names(tmp_path)] == [0.1, fork.config.beta]
