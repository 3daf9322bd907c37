"""How a run's folder and the time of a save grow with the steps: python -m tests.benchmarks.growth

The model is tiny, so that the logs are nearly all of it. Each run is 2,000 steps with a checkpoint every 100, and none
is removed. A file with several links counts once. A save's time is the median of five.
"""

import tempfile
import time
import warnings
from pathlib import Path
from statistics import median

from tests import tiny

MARKS = (200, 500, 1000, 2000)
PAIRS = [
    {"prompt": f"{tiny.PROMPTS[number % 10]} {number}", "chosen": " good" * 12, "rejected": " far too bad" * 4}
    for number in range(16_000)
]
RUNS = {"online": dict(max_new_tokens=24), "offline": dict(dataset=PAIRS, judge=None)}


def megabytes(folder):
    files = [path.stat() for path in folder.rglob("*") if path.is_file()]
    return sum({file.st_ino: file.st_size for file in files}.values()) / 1e6


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def main():
    warnings.simplefilter("ignore")
    print("| run | steps | MB | kB a step | ms a save | s to resume from 99 steps after a checkpoint |")
    for name, options in RUNS.items():
        with tempfile.TemporaryDirectory() as home:
            folder = Path(home, "run")
            script = dict(batch_size=8, learning_rate=1e-5, output_dir=folder, resume=True, **options)
            session = tiny.session(**script)
            for mark in MARKS:
                while session.global_step < mark - 1:
                    session.step()
                del session
                began = time.perf_counter()
                session = tiny.session(**script)
                resuming = time.perf_counter() - began
                session.step()
                size = megabytes(folder)
                save = median(seconds(session.save) for _ in range(5))
                figures = [f"{size:.1f}", f"{size * 1000 / mark:.1f}", f"{save * 1000:.0f}", f"{resuming:.1f}"]
                print(f"| {name} | {mark:,} | {' | '.join(figures)} |")
            session.close()


if __name__ == "__main__":
    main()
