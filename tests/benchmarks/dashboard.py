"""What the dashboard costs and how fast it answers, in JupyterLab and Chromium on this machine.

python -m tests.benchmarks.dashboard [--steps N] [--rounds N]
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median

from tests.widgets.lab import browser, notebook

KERNEL = """
import time
import numpy as np
from odpo_kit import recipes
from tests import tiny

def timed(session, steps):
    began = time.perf_counter()
    session.start(steps)
    while session.status == "running":
        time.sleep(0.02)
    return time.perf_counter() - began

def with_history(steps):
    "A tiny session whose log holds its first step `steps` times over, with noise on the metrics."
    made = tiny.session(batch_size=8)
    metrics, noise = made.step().metrics, np.random.default_rng(0)
    entries = made._log.tables["completions"][0].to_pylist()
    for step in range(2, steps + 1):
        made._log.record({name: value * noise.uniform(0.5, 1.5) for name, value in metrics.items()} | {"step": step})
        made._log.add("completions", [entry | {"step": step} for entry in entries])
    made._history.step = steps
    assert made.global_step == steps
    return made

def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began

session = recipes.sentiment(eval_steps=None)
session.step()
start = session.snapshot()
"""
CLICK = """(board, name) => new Promise((resolve) => {
  const status = board.querySelector("[role=status]"), before = status.textContent, began = performance.now();
  const seen = () => requestAnimationFrame(() => resolve(performance.now() - began));
  new MutationObserver((_, watcher) => status.textContent !== before && (watcher.disconnect(), seen()))
    .observe(status, {subtree: true, characterData: true, childList: true});
  [...board.querySelectorAll("button")].find((button) => button.textContent === name).click();
})"""
REDRAW = """(board, smoothing) => new Promise((resolve) => {
  const slider = board.querySelector("[data-action=smooth]");
  new MutationObserver((_, watcher) => (watcher.disconnect(), resolve(Number(board.dataset.drawMs))))
    .observe(board, {attributeFilter: ["data-draw-ms"]});
  slider.value = smoothing;
  slider.dispatchEvent(new Event("input", {bubbles: true}));
})"""


def drawn(board):
    board.locator("[data-plot]:visible .main-svg").last.wait_for()
    time.sleep(1)
    return board


def slowdown(lab, steps, rounds):
    """The same steps from the same snapshot, with the dashboard on the screen and with its output cleared."""
    times = {True: [], False: []}
    for shown in ([False, True, True, False] * rounds)[: 2 * rounds]:
        lab.clear()
        lab.python("session.rewind(start)")
        if shown:
            drawn(lab.show("session.dashboard()"))
        time.sleep(1)  # neither side is charged for the page's change
        times[shown].append(lab.python(value=f"timed(session, {steps})"))
    listed = {shown: ", ".join(f"{seconds:.2f}" for seconds in values) for shown, values in times.items()}
    print(f"{steps} steps of the sentiment recipe, seconds: open {listed[True]}; closed {listed[False]}")
    print(f"slowdown with the dashboard open: {sum(times[True]) / sum(times[False]) - 1:+.1%} (target: under 5%)")


def clicks(lab):
    board, waits, overruns = drawn(lab.show("session.dashboard()")), [], []
    lab.python("ends, record = [], session._log.record")
    lab.python("session._log.record = lambda metrics: (ends.append(time.time()), record(metrics))")
    for name in ("Run", "Resume", "Resume"):
        waits.append(board.evaluate(CLICK, name))
        time.sleep(1)
        clicked = time.time()
        waits.append(board.evaluate(CLICK, "Pause"))
        board.get_by_role("button", name="Resume").wait_for()
        time.sleep(1)  # a button that has just changed ignores clicks
        overruns.append(lab.python(value=f"sum(end > {clicked} for end in ends)"))
    lab.python("session.close()")
    print(f"click to visible effect: median {median(waits):.0f} ms, worst {max(waits):.0f} ms")
    print(f"steps that finish after a click on Pause: at most {max(overruns)} (target: 1)")


def long_history(lab):
    lab.python("short, long = with_history(1), with_history(10_000)")
    costs = lab.python(value="[(seconds(short.step), seconds(long.step)) for _ in range(40)]")
    fresh, old = (1000 * median(side) for side in zip(*costs, strict=True))
    print(f"a tiny model's step: {fresh:.1f} ms at the start, {old:.1f} ms after 10,000 steps ({old / fresh:.2f}x)")
    board = drawn(lab.show("board = long.dashboard()\nboard"))
    kernel = 1000 * median(lab.python(value="[seconds(lambda: board._refresh(force=True)) for _ in range(7)]"))
    page = median(board.evaluate(REDRAW, 0.5 + turn / 20) for turn in range(7))
    print(f"refresh at 10,000 steps: {kernel:.0f} ms in the kernel + {page:.0f} ms to draw (target: under 200 in all)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        browser(shutil.which("chromium")) as launched,
        notebook(launched, Path(folder)) as lab,
    ):
        lab.python(KERNEL)
        slowdown(lab, options.steps, options.rounds)
        clicks(lab)
        long_history(lab)


if __name__ == "__main__":
    main()
