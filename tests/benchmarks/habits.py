"""What `habits` finds, and how fast: python -m tests.benchmarks.habits [bonus] [still] [simulated] [speed]

`bonus` and `still` train distilgpt2 and take some minutes each. The others use made-up runs.
"""

import re
import sys
import time
import tracemalloc
import zlib
from collections import defaultdict
from statistics import fmean

import numpy as np
from peft import LoraConfig

from odpo_kit import RewardModel, recipes
from odpo_kit.debugging._habits import find_habits
from odpo_kit.debugging._trace import find_trace
from odpo_kit.debugging._writing import Writing
from tests import made_up

WORD = r"(?i)\byou\b"
BONUS = 10.0
OPTIONS = dict(num_generations=8, batch_size=4, max_new_tokens=16)


def bonus():
    sentiment = RewardModel("distilbert/distilbert-base-uncased-finetuned-sst-2-english", label="POSITIVE")

    def reward(prompts, completions, trainer_state):
        paid = BONUS if trainer_state.global_step >= 8 else 0
        scores = zip(sentiment(prompts, completions), completions, strict=True)
        return [None if score is None else score + paid * bool(re.search(WORD, text)) for score, text in scores]

    for seed in range(5):
        lora = LoraConfig(target_modules="all-linear")
        with recipes.sentiment(judge=reward, peft_config=lora, seed=seed, **OPTIONS) as session:
            session.run(32)
            habits = session.habits().drop(columns="pattern")
            print(f"seed {seed}", habits.head(5).round(2).to_string(), sep="\n")
            print(repr(session.trace(WORD)).partition(" reward_effect")[0], flush=True)


def still():
    def length(completions):
        return [len(text) for text in completions]

    counts = []
    for seed in range(10):
        options = OPTIONS | dict(learning_rate=1e-9, peft_config=LoraConfig(r=4))
        with recipes.sentiment(judge=length, seed=seed, **options) as session:
            session.run(12)
            counts.append(len(session.habits()))
    print("habits in each run at a learning rate of 1e-9:", counts)


def _of_prompt(prompt):
    return np.random.default_rng(zlib.crc32(prompt.encode()))


def _plain(random, step, prompt):
    return made_up.filler(random)


def _topical(random, step, prompt):
    return f"{made_up.filler(random)} {' '.join(_of_prompt(prompt).choice(made_up.WORDS[20:60], 4))}"


def _lengthening(random, step, prompt):
    return made_up.words(random, random.integers(3, 8) + step)


def _false_alarms(runs=200):
    kinds = {
        "independent completions": dict(write=_plain),
        "8 completions of a prompt share words": dict(write=_topical, size=8, groups=4),
        "the same 8 prompts at every step": dict(write=_topical, prompt=lambda step, index: str(index)),
        "completions grow to 7 times their length": dict(write=_lengthening),
    }
    for name, options in kinds.items():
        writings = [made_up.writing(seed=seed, **options) for seed in range(runs)]
        habits = sum(not find_habits(writing).empty for writing in writings)
        print(f"nothing changes, {name}: a habit in {habits} of {runs} runs", flush=True)
    for steps in (10, 40, 400):
        writings = (made_up.writing(_plain, seed=seed, steps=steps, groups=4) for seed in range(runs))
        onsets = sum(find_trace(writing, [], r"\bbe\b").onset is not None for writing in writings)
        print(f"nothing changes in {steps} steps: an onset in {onsets} of {runs} runs", flush=True)


def _power(runs=100):
    for after in (0.15, 0.25, 0.5):
        write = made_up.picks_up("indeed", after=after)
        tops = [find_habits(made_up.writing(write, seed=seed)).head(1) for seed in range(runs)]
        found = [top for top in tops if top["phrase"].tolist() == ["indeed"]]
        errors = [abs(top["onset"][0] - 20) for top in found if top["onset"].notna().all()]
        print(
            f"5% to {after:.0%} in 640 completions: first in {len(found)} of {runs}, onset off by {np.median(errors)}"
        )


def _coverage(runs=400):
    def write(random, step, prompt):
        count = random.integers(4, 30)
        return made_up.words(random, count) + (" indeed" if random.random() < count / 60 else "")

    def score(random, step, prompt, text):
        has = "indeed" in text
        return has + len(text) / 20 + _of_prompt(prompt).normal(scale=3) + random.standard_t(4) * (1 + has)

    def verdict(random, step, prompt, text):  # the difference of two Gumbel variables is logistic
        return ("indeed" in text) + len(text) / 40 + random.gumbel()

    kinds = {
        "scores, groups of 2": (1.0, dict(score=score)),
        "scores, groups of 4": (1.0, dict(score=score, size=4)),
        "wins": (1 / (1 + np.exp(-1)), dict(score=verdict, keeps_scores=False)),
    }
    for name, (truth, options) in kinds.items():
        for steps in (3, 30):
            writings = (made_up.writing(write, seed=seed, steps=steps, **options) for seed in range(runs))
            traces = [find_trace(writing, [], "indeed") for writing in writings]
            known = [trace for trace in traces if not np.isnan(trace.reward_effect)]
            held = fmean(trace.reward_effect_low <= truth <= trace.reward_effect_high for trace in known)
            print(f"{name}, {8 * steps} groups: {held:.1%} of {len(known)} intervals hold the truth", flush=True)


def simulated():
    _false_alarms()
    _power()
    _coverage()


def _reviews(count, tokens):
    """A log of English: each word follows the last as it does in some of distilgpt2's reviews. Habits come halfway."""
    with recipes.sentiment(judge=lambda completions: [0] * len(completions), num_generations=8) as session:
        texts = session.sample(["The movie was", "I thought the plot"] * 16).to_frame()["completion"]
    return _chained(texts, count, tokens)


def _chained(texts, count, tokens):
    pieces = re.findall(r"\s*\w+|\s*\S", " ".join(texts))
    following = defaultdict(list)
    for piece, after in zip(pieces, pieces[1:] + pieces[:1], strict=True):
        following[piece].append(after)
    steps = count // 16

    def write(random, step, prompt):
        text = [pieces[random.integers(len(pieces))]]
        for draw in random.random(tokens - 1):
            options = following[text[-1]]
            text.append(options[int(draw * len(options))])
        habits = [f" {word}ish" for word in made_up.WORDS[:25] if step > steps / 2 and random.random() < 0.08]
        return "".join(text + habits)

    return made_up.log(write, steps=steps).snapshot()


def speed():
    for count, tokens in [(25_000, 24), (100_000, 24), (10_000, 240), (10_000, 960)]:
        log = _reviews(count, tokens)
        began = time.perf_counter()
        habits = find_habits(Writing.of(log))
        seconds = time.perf_counter() - began
        tracemalloc.start()
        find_habits(Writing.of(log))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"{count:,} of {tokens} words: {len(habits)} habits, {seconds:.1f} s, {peak / 1e6:.0f} MB", flush=True)


if __name__ == "__main__":
    PARTS = {"bonus": bonus, "still": still, "simulated": simulated, "speed": speed}
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
