"""Real signals, to this process where a handler makes that safe, and else to a script."""

import asyncio
import multiprocessing
import signal
import subprocess
import sys

import pytest

from odpo_kit import Callback, Session, attach
from odpo_kit.hooks import _state
from odpo_kit.sampling import _step
from tests import tiny
from tests.processes.test_two_processes import environment, free_port
from tests.session.test_control import PauseAt, assert_same_run, straight, until
from tests.session.test_storage import CODE, names

BOTH = [signal.SIGTERM, signal.SIGINT]


@pytest.fixture(autouse=True)
def handlers():
    before = {number: signal.getsignal(number) for number in BOTH}
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("number", BOTH)
@pytest.mark.parametrize(("where", "whole"), [("sampling", 1), ("judging", 1), ("optimizer", 2), ("saving", 2)])
def test_a_signal_saves_the_last_whole_step_and_then_the_users_handler_runs(
    number, where, whole, tmp_path, monkeypatch
):
    def send(place):
        if place == where and session.global_step >= 1 and not sent:
            sent.append(place)
            signal.raise_signal(number)

    def mine(number, frame):
        heard.append((number, session.status, names(tmp_path)))

    sent, heard = [], []
    draw, save_file = _step.draw, _state.save_file
    monkeypatch.setattr(_step, "draw", lambda *arguments: send("sampling") or draw(*arguments))
    monkeypatch.setattr(_state, "save_file", lambda *arguments: send("saving") or save_file(*arguments))
    judge = lambda completions: send("judging") or tiny.letters(completions)  # noqa: E731
    session = tiny.session(judge=judge, output_dir=tmp_path, save_steps=2)
    session._loop.learner.optimizer.register_step_pre_hook(lambda *_: send("optimizer"))
    signal.signal(number, mine)
    session.run(5)
    assert heard == [(number, "idle", [f"checkpoint-{whole}"])] and signal.getsignal(number) is mine
    assert_same_run(Session.load(tmp_path, **CODE), straight(whole))


class Sends(Callback):
    def __init__(self, *numbers):
        self.numbers = numbers

    def on_step(self, run, metrics):
        if run.global_step == 2:
            signal.raise_signal(self.numbers[0])

    def on_save(self, run, path):
        for number in self.numbers[1:]:
            signal.raise_signal(number)


@pytest.mark.parametrize(
    ("numbers", "resume", "leaving", "ends"),
    [
        ([signal.SIGTERM, signal.SIGTERM], False, SystemExit(143), 0),
        ([signal.SIGINT], False, KeyboardInterrupt(), 1),
        ([signal.SIGINT], True, KeyboardInterrupt(), 0),
    ],
)
def test_with_no_handler_the_script_leaves_and_only_a_run_that_is_over_calls_on_end(
    numbers, resume, leaving, ends, tmp_path
):
    session = tiny.session(output_dir=tmp_path, resume=resume, callbacks=[Sends(*numbers), counter := PauseAt(None)])
    with pytest.raises(type(leaving)) as left:
        session.run(5)
    assert (left.value.args, counter.ends, names(tmp_path)) == (leaving.args, ends, ["checkpoint-2"])
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_a_signal_that_is_ignored_stays_so():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    assert len(tiny.session(callbacks=[Sends(signal.SIGTERM)]).run(3)) == 3


def test_a_process_that_a_reward_or_a_callback_has_forked_ends_on_sigterm_and_saves_nothing(tmp_path):
    def sandbox():
        context = multiprocessing.get_context("fork")
        ready = context.Event()
        child = context.Process(target=lambda: ready.set() or sum(range(10**12)))  # no Python handler gets a turn
        child.start()
        ready.wait(60)
        child.terminate()
        child.join(60)
        statuses.append(child.exitcode)
        child.kill()

    class Forks(Callback):
        def on_step(self, run, metrics):
            sandbox()

    statuses = []
    judge = lambda completions: sandbox() or tiny.letters(completions)  # noqa: E731
    tiny.session(judge=judge, callbacks=[Forks()], output_dir=tmp_path).run(2)
    assert statuses == [-signal.SIGTERM] * 4 and names(tmp_path) == ["checkpoint-2"]


def test_sigterm_stops_and_saves_a_background_run_and_the_users_handler_runs(tmp_path):
    heard = []
    signal.signal(signal.SIGTERM, mine := lambda *_: heard.append(True))
    session = tiny.session(output_dir=tmp_path)
    session.start(10**6)
    until(lambda: session.global_step)
    signal.raise_signal(signal.SIGTERM)
    asyncio.run(session.wait())
    assert heard and names(tmp_path) == [f"checkpoint-{session.global_step}"]
    assert signal.getsignal(signal.SIGTERM) is mine


SCRIPT = """
import os, signal, sys, time
from tests import tiny

def reward(completions, trainer_state):
    if trainer_state.global_step == 2 and os.environ.get("RANK", "1") == "1":
        open(f"{folder}.reached", "w").close()
        1 / 0 if trouble == "raises" else time.sleep(600)
    return tiny.letters(completions)

folder, drive, trouble = sys.argv[1:]
signal.signal(signal.SIGINT, signal.default_int_handler)
session = tiny.session(judge=reward, output_dir=folder)
getattr(session, drive)(10**6)
time.sleep(600)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("drive", "number", "status"),
    [("run", signal.SIGTERM, 143), ("start", signal.SIGTERM, 143), ("start", signal.SIGINT, -signal.SIGINT)],
)
def test_a_script_whose_reward_hangs_saves_and_leaves_on_a_signal(drive, number, status, tmp_path):
    process = subprocess.Popen([sys.executable, "-c", SCRIPT, tmp_path / "run", drive, "hangs"], env=environment())
    try:
        until((tmp_path / "run.reached").exists)
        process.send_signal(number)
        assert process.wait(120) == status
    finally:
        process.kill()
    assert names(tmp_path / "run") == ["checkpoint-2"] and attach(tmp_path / "run").status == "ended"


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["raises", "hangs"])
def test_two_processes_save_when_the_reward_of_one_raises_or_hangs_until_sigterm(trouble, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--no-python"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    with (tmp_path / "printed.txt").open("w") as printed:
        command = [*torchrun, sys.executable, "-c", SCRIPT, tmp_path / "run", "run", trouble]
        process = subprocess.Popen(command, env=environment(), stderr=printed)
    try:
        until((tmp_path / "run.reached").exists)
        if trouble == "hangs":
            process.terminate()
        assert process.wait(120) != 0
    finally:
        process.terminate()
    assert names(tmp_path / "run") == ["checkpoint-2"], (tmp_path / "printed.txt").read_text()[-6000:]
    assert attach(tmp_path / "run").status == ("failed" if trouble == "raises" else "ended")


def test_objects_go_over_gloo_with_a_long_timeout_and_an_error_is_logged_before_that(monkeypatch, caplog):
    from odpo_kit.models import _processes

    def gather(values, value, group):
        exchanges.append((group, "Process 1 failed with ZeroDivisionError" in caplog.text))

    exchanges = []
    monkeypatch.setattr(_processes, "_object_group", _processes._object_group.__wrapped__)
    monkeypatch.setattr(_processes.dist, "new_group", lambda backend, timeout: (backend, timeout.days))
    monkeypatch.setattr(_processes.dist, "all_gather_object", gather)
    with pytest.raises(ZeroDivisionError):
        _processes.Processes(rank=1, count=2).each(lambda: 1 / 0)
    assert exchanges == [(("gloo", 1), True)]
