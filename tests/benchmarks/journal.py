"""What the journal costs on the reviews workload, and what a replay costs: python -m tests.benchmarks.journal

All that a step does only for the journal is timed inside the same steps as the whole.
"""

import tempfile
import time
from collections import Counter
from functools import wraps
from pathlib import Path
from statistics import median

import torch

from odpo_kit import Session
from odpo_kit.history import _history
from odpo_kit.history._journal import Journal
from odpo_kit.session._recorder import Recorder
from odpo_kit.storage._store import RunStore
from odpo_kit.storage._verdicts import Verdicts
from odpo_kit.training import _loop
from odpo_kit.training._watcher import WeightWatcher
from tests.benchmarks.sides import SHARED, workload

STEPS = 11
WORK = {
    "the checksum after the update": [(_loop, "checksum")],
    "the looks for changes before and after it": [(Recorder, "catch_up"), (WeightWatcher, "accept")],
    "the entry": [(_history, "update_body"), (Journal, "append")],
    "the folder, with its other logs": [(RunStore, "flush"), (Verdicts, "keep"), (Session, "_announce")],
}
spent = Counter()


def timed(label, function):
    @wraps(function)
    def wrapper(*arguments, **options):
        began = time.perf_counter()
        result = function(*arguments, **options)
        spent[label] += time.perf_counter() - began
        return result

    return wrapper


def seconds(work):
    began = time.perf_counter()
    result = work()
    return time.perf_counter() - began, result


def main():
    for label, places in WORK.items():
        for owner, name in places:
            setattr(owner, name, timed(label, getattr(owner, name)))
    model, rows, reward, options = workload("reviews")
    with tempfile.TemporaryDirectory() as folder:
        session = Session(
            model, rows, reward, device="cpu", precision="float32", output_dir=folder, **SHARED, **options
        )
        measured = []
        for _ in range(STEPS):
            spent.clear()
            measured.append((seconds(session.step)[0], dict(spent)))
        weights = torch.nn.utils.parameters_to_vector(session.model.parameters()).detach()
        session.step()
        kilobytes = Path(folder, "journal.jsonl").stat().st_size / session.global_step / 1000
        replay, fork = seconds(lambda: session.fork(step=STEPS))
    exact = torch.equal(weights, torch.nn.utils.parameters_to_vector(fork.model.parameters()))
    later = measured[1:]
    step = median(whole for whole, _ in later)
    for label in WORK:
        print(f"{label}: {median(parts[label] for _, parts in later) * 1000:.1f} ms")
    share = median(sum(parts.values()) / whole for whole, parts in later)
    print(f"The journal: {share:.2%} of a step of {step:.2f} s, and {kilobytes:.1f} kB a step.")
    print(f"fork(step={STEPS}): {replay:.1f} s, {replay / STEPS / step:.2f} of the steps' time; bit for bit: {exact}")


if __name__ == "__main__":
    main()
