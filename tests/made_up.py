"""Made-up runs whose habits and rewards are known."""

import numpy as np

from odpo_kit.debugging._writing import Writing
from odpo_kit.history._log import Log

WORDS = np.array(
    [first + vowel + last for first in "bdfgklmnprst" for vowel in "aeiou" for last in ("", "n", "lo", "mis")]
)
_CUMULATIVE = np.cumsum(1 / np.arange(1, len(WORDS) + 1))


def words(random, count):
    """So many words, by Zipf's law."""
    return " ".join(WORDS[np.searchsorted(_CUMULATIVE, random.random(count) * _CUMULATIVE[-1])])


def filler(random):
    return words(random, random.integers(6, 18))


def log(write, score=None, *, seed=0, steps=40, groups=8, size=2, prompt=None, sampled=True, keeps_scores=True):
    """The log of a run.

    `write(random, step, prompt)` gives a completion, `score(random, step, prompt, text)` its score or a dict of parts,
    and `prompt(step, index)` a prompt. The best and the worst of each group are its pair.
    """
    random = np.random.default_rng(seed)
    score = score or (lambda random, *_: random.normal())
    made = Log()
    for step in range(1, steps + 1):
        rows = []
        metrics = {"step": step} | ({"time/sample": 0.1} if sampled else {})
        for index in range(groups):
            asked = prompt(step, index) if prompt else str(step * groups + index)
            group = []
            for _ in range(size):
                text = write(random, step, asked)
                value = score(random, step, asked, text)
                parts = value if isinstance(value, dict) else {}
                metrics |= {f"rewards/{name}": 0.0 for name in parts}
                row = {"step": step, "prompt_index": index, "prompt": asked, "completion": text, "role": "unused"}
                group.append(row | parts | {"score": sum(parts.values()) if parts else value})
            ranked = sorted((row for row in group if row["score"] is not None), key=lambda row: row["score"])
            if len(ranked) > 1:
                ranked[0]["role"] = "rejected"
                ranked[-1]["role"] = "chosen"
            rows += group if keeps_scores else [row | {"score": None} for row in group]
        made.add("completions", rows)
        made.record(metrics)
    return made


def writing(*arguments, **options):
    return Writing.of(log(*arguments, **options).snapshot())


def picks_up(phrase, *, start=20, before=0.05, after=0.5, gap=" "):
    """A writer who says `phrase` more often from step `start` on."""

    def write(random, step, prompt):
        has = random.random() < (after if step >= start else before)
        return gap.join([filler(random), *([phrase] if has else []), words(random, 2)])

    return write
