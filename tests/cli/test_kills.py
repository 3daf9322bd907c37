"""A real `odpo-kit train`, ended at random moments and started again."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest

from odpo_kit import attach
from tests import tiny
from tests.processes.test_two_processes import accelerate_with_fsdp, environment
from tests.session.test_restarts import debris
from tests.session.test_storage import names

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
COMMAND = [str(Path(sys.executable).with_name("odpo-kit")), "train", "run.yaml"]
SEED = int(os.environ.get("ODPO_KIT_SEED", 0))
RUN = """
model: base
dataset: prompts.txt
eval_dataset: held_out.txt
judge: tests.cli.paid:reward
callbacks:
  - BEMACallback: {update_freq: 2}
  - SyncRefModelCallback: {ref_model_sync_steps: 5}
batch_size: 4
max_new_tokens: 6
learning_rate: 1e-3
lr_scheduler_type: cosine
device: cpu
precision: float32
eval_steps: 2
save_steps: 4
save_total_limit: 1
metric_for_best_model: eval_score
"""


class Job:
    """One command, which can be started again and again."""

    def __init__(self, home, name, steps, launcher=lambda: []):
        self.home = home
        self.folder = home / name
        self.calls = home / f"{name}.calls"
        self.calls.touch()
        self.launcher = launcher
        self.options = ["--output_dir", name, "--max_steps", str(steps)]
        self.left = set()  # the checkpoints that its endings left

    def start(self):
        self.left.update(names(self.folder))
        with (self.home / "printed.txt").open("w") as printed:
            return subprocess.Popen(
                [*self.launcher(), *COMMAND, *self.options],
                cwd=self.home,
                env=environment(PYTHONPATH=str(ROOT), ODPO_KIT_CALLS=str(self.calls)),
                stdout=printed,
                stderr=printed,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's `&` ignores it
            )

    def printed(self):
        return (self.home / "printed.txt").read_text()[-6000:]

    def finish(self):
        assert self.start().wait(600) == 0, self.printed()

    def noted(self):
        return self.calls.read_text().splitlines()

    def wait_for(self, process, lines):
        while len(self.noted()) < lines:
            assert process.poll() is None, self.printed()
            time.sleep(0.002)

    def step(self):
        """The last one that has its whole line in the history."""
        file = self.folder / "history.jsonl"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return json.loads(lines[-1])["step"] if lines else 0


@pytest.fixture
def home(tmp_path):
    tiny.folder(tmp_path / "base")
    (tmp_path / "prompts.txt").write_text("\n".join(tiny.PROMPTS))
    (tmp_path / "held_out.txt").write_text("The cast was\nWe stayed\n")
    (tmp_path / "run.yaml").write_text(RUN)
    return tmp_path


def last_and_best(job, whole):
    """The checkpoints that `job` should keep. One that an ending wrote can be the best, if its step was evaluated."""
    scores = attach(whole.folder).history.set_index("step").eval_score
    written = [step for step in scores.index if f"checkpoint-{step}" in job.left.union(names(whole.folder))]
    return sorted({f"checkpoint-{written[-1]}", f"checkpoint-{scores[written].idxmax()}"})


def assert_is_the_straight_run(job, whole, ends, processes=1):
    """`ends` has, for each time that the job was ended, its last whole step and how many calls had been noted."""
    assert (debris(job.folder), names(job.folder)) == ([], last_and_best(job, whole))
    files = [file for name in names(job.folder) for file in whole.folder.glob(f"{name}/*.safetensors")]
    for file in [*files, whole.folder / "bema" / "model.safetensors"]:
        assert (job.folder / file.relative_to(whole.folder)).read_bytes() == file.read_bytes(), file
    ours = attach(job.folder)
    theirs = attach(whole.folder)
    pd.testing.assert_frame_equal(tiny.figures(ours.history), tiny.figures(theirs.history), check_exact=True)
    assert ours.evaluations.equals(theirs.evaluations) and ours.completions.equals(theirs.completions)
    assert len(ours.evaluations) == len(ours.history) and "warning" not in set(
        ours.events.query("name == 'replay'").kind
    )

    noted = job.noted()
    asked = Counter(line for line in noted if "asked" in line)
    assert asked.keys() == {line for line in whole.noted() if "asked" in line}
    for step, calls in ends:
        later = [json.loads(line) for line in noted[calls:] if "asked" in line]
        assert all(trained >= step for _, trained, _, _ in later), f"step {step} was whole, and was judged again"
    in_flight = Counter(line for _, calls in ends for line in noted[max(0, calls - processes) : calls])
    assert not asked - Counter(asked.keys()) - in_flight  # only a call that had not returned is made again


def test_a_run_that_is_ended_at_33_random_moments_is_the_straight_run(home):
    whole = Job(home, "straight", steps=150)
    whole.finish()
    job = Job(home, "ended", steps=150)
    chance = random.Random(SEED)
    ends = []
    for number in [
        signal.SIGKILL,
        signal.SIGKILL,
        *chance.sample([signal.SIGKILL, signal.SIGTERM, signal.SIGINT] * 11, 31),
    ]:
        process = job.start()
        try:
            calls = chance.choice([0, 1, 1, 2, 2, 3, 4])  # with none, it is still loading or replaying
            job.wait_for(process, len(job.noted()) + 1 + calls)
            time.sleep(chance.uniform(0, 0.06 if calls else 0.3))
            process.send_signal(number)
            status = process.wait(60)
        finally:
            process.kill()
        assert status in (-number, 128 + number), job.printed()
        if number != signal.SIGKILL and calls:
            assert (job.folder / f"checkpoint-{job.step()}" / "state.json").exists() or not job.step(), job.printed()
        assert job.step() >= max([0, *(step for step, _ in ends)])
        ends.append((job.step(), len(job.noted())))
    assert len({step for step, _ in ends}) > 15
    job.finish()
    assert_is_the_straight_run(job, whole, ends)


def test_two_processes_under_accelerate_that_are_ended_by_each_signal_are_the_straight_run(home):
    def launcher():
        return [sys.executable, *accelerate_with_fsdp(), "--no_python"]

    whole = Job(home, "straight", 24, launcher)
    whole.finish()
    assert whole.noted().count('["started"]') == 2
    job = Job(home, "ended", 24, launcher)
    chance = random.Random(SEED)
    ends = []
    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGKILL):
        process = job.start()
        try:
            job.wait_for(process, len(job.noted()) + 2 + chance.randint(4, 9))
            time.sleep(chance.uniform(0, 0.1))
            main = json.loads((job.folder / "live" / "status.json").read_text())["pid"]
            os.kill(main if number == signal.SIGKILL else process.pid, number)  # the launcher passes the others on
            assert process.wait(120) != 0
        finally:
            process.terminate()
        if number != signal.SIGKILL:
            assert (job.folder / f"checkpoint-{job.step()}" / "state.json").exists(), job.printed()
        ends.append((job.step(), len(job.noted())))
    job.finish()
    assert_is_the_straight_run(job, whole, ends, processes=2)
