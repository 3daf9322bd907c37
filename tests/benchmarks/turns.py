"""Sides of a comparison, each in a fresh process, of which one runs at a time.

A shared machine's speed changes from one second to the next. So the sides take short turns within each step, and
all meet the same changes. A side's clock stands still while it is stopped.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from statistics import fmean

import numpy as np

RELEASE = "561c79ccf03d42d691f756e502907e990d89d1ef"
ROOT = Path(__file__).parents[2]
TURNS_A_STEP = 20


@cache
def release_folder():
    folder = tempfile.TemporaryDirectory()
    archive = subprocess.check_output(["git", "archive", RELEASE, "odpo_kit"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder.name, check=True)
    return folder


class Side:
    """Owns one process of `sides`, the time that it has been stopped for, and in the end its measurements."""

    def __init__(self, spec, folder, take_turns):
        self.home = Path(release_folder().name) if spec["side"] == "release" else ROOT
        self.result = None
        self.turn = 0.5
        self.worked = 0.0  # in this step
        self.stopped_at = None
        self.stopped_for = np.memmap(folder / "clock", float, "w+", shape=1)
        self.is_waiting = threading.Event()
        self.errors = folder / "errors"
        clock = str(folder / "clock") if take_turns else ""
        with self.errors.open("w") as errors:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tests.benchmarks.sides", json.dumps(spec)],
                env=os.environ | {"PYTHONPATH": f"{self.home}{os.pathsep}{ROOT}", "STOPPED_FOR": clock},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )
        threading.Thread(target=self.listen, daemon=True).start()

    def listen(self):
        line = ""
        for line in self.process.stdout:
            if line == "ready\n":
                self.is_waiting.set()
        self.result = {} if self.process.wait() else json.loads(line)
        self.is_waiting.set()

    def check(self):
        if self.result == {}:
            sys.exit(f"{self.errors.read_text()[-3000:]}\n{self.process.args[-1]} ended with {self.process.returncode}")
        package = (self.result or {}).get("package", self.home)
        assert Path(package).is_relative_to(self.home), "the wrong odpo_kit was imported"

    def begin_step(self):
        self.turn = self.worked / TURNS_A_STEP or self.turn
        self.worked = 0.0
        self.is_waiting.clear()
        self.stop()
        print(file=self.process.stdin, flush=True)

    def stop(self):
        self.process.send_signal(signal.SIGSTOP)
        self.stopped_at = time.perf_counter()

    def take_turn(self):
        """Work for a while, and say whether the step is done."""
        began = time.perf_counter()
        self.stopped_for += began - self.stopped_at
        self.process.send_signal(signal.SIGCONT)
        is_done = self.is_waiting.wait(self.turn)
        self.worked += time.perf_counter() - began
        if not is_done:
            self.stop()
        return is_done


def in_turns(*specs):
    """The measurements of each side."""
    with ExitStack() as cleanup:
        sides = []
        for spec in specs:
            sides.append(Side(spec, Path(cleanup.enter_context(tempfile.TemporaryDirectory())), len(specs) > 1))
            cleanup.callback(sides[-1].process.kill)
        while True:
            for side in sides:
                side.is_waiting.wait()
                side.check()
            working = [side for side in sides if side.result is None]
            if not working:
                return [side.result for side in sides]
            for side in working:
                side.begin_step()
            while working:
                working = [side for side in working if not side.take_turn()]


def typical(result, name="seconds"):
    """The mean over the steps after the first two, in which memory is still being fetched from the system."""
    return fmean(row[name] for row in result["log"][2:])
