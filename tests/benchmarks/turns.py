"""Sides of a comparison, each in a fresh process. They take their steps in turn, so a busy minute slows all alike."""

import json
import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from statistics import fmean

RELEASE = "561c79ccf03d42d691f756e502907e990d89d1ef"
ROOT = Path(__file__).parents[2]


@cache
def release_folder():
    folder = tempfile.TemporaryDirectory()
    archive = subprocess.check_output(["git", "archive", RELEASE, "odpo_kit"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder.name, check=True)
    return folder


class Side:
    """Owns one process of `sides`, and in the end its measurements."""

    def __init__(self, spec, take_turns):
        self.home = Path(release_folder().name) if spec["side"] == "release" else ROOT
        self.result = None
        self.errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tests.benchmarks.sides", json.dumps(spec)],
            env=os.environ | {"PYTHONPATH": f"{self.home}{os.pathsep}{ROOT}", "TAKE_TURNS": "1" if take_turns else ""},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            text=True,
        )

    def wait(self):
        """Until it is ready for its next step, or has ended."""
        line = ""
        for line in self.process.stdout:
            if line == "ready\n":
                return
        if self.process.wait():
            self.errors.seek(0)
            sys.exit(self.errors.read()[-3000:])
        self.result = json.loads(line)
        assert Path(self.result.get("package", self.home)).is_relative_to(self.home), "the wrong odpo_kit was imported"

    def step(self):
        print(file=self.process.stdin, flush=True)
        self.wait()


def in_turns(*specs):
    """The measurements of each side."""
    sides = [Side(spec, take_turns=len(specs) > 1) for spec in specs]
    for side in sides:
        side.wait()
    while working := [side for side in sides if side.result is None]:
        for side in working:
            side.step()
    return [side.result for side in sides]


def typical(result, name="seconds"):
    """The mean over the steps after the first two, in which memory is still being fetched from the system."""
    return fmean(row[name] for row in result["log"][2:])
