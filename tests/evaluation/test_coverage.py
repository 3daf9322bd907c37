"""On simulated data, each interval holds the truth about 95 times in 100."""

import numpy as np
import pandas as pd
import pytest

from odpo_kit.evaluation._figures import _gain, _pass_at, by_prompt
from odpo_kit.evaluation._intervals import mean_of, rate_of, t_mean
from odpo_kit.evaluation._length import length_controlled
from odpo_kit.experiments._runs import _p_value

PROMPTS = 64
OF_EIGHT = np.repeat(np.arange(PROMPTS), 8)


def passes(random, chances):
    return pd.Series(random.random(len(OF_EIGHT)) < chances[OF_EIGHT], OF_EIGHT, dtype=float)


def gain_in_accuracy(random):
    chances = random.beta(1, 3, PROMPTS)
    return _gain(passes(random, chances**0.5), passes(random, chances))


def gain_in_single_outcomes(random):
    ours, theirs = (pd.Series(random.random(PROMPTS) < chance, dtype=float) for chance in (0.4, 0.3))
    return _gain(ours, theirs)


def at_equal_length(random, count=120, samples=1, soft=False):
    prompts = np.repeat(np.arange(count), samples)
    gaps = random.normal(30, 60, count)[prompts]
    chances = 1 / (1 + np.exp(-0.4 - 1.5 * np.tanh(gaps / gaps.std())))
    wins = random.random(count)[prompts] < chances  # the samples of a prompt all come out alike
    return length_controlled(random.beta(4 * chances, 4 - 4 * chances) if soft else wins, gaps, prompts)


def loss_per_token(random):
    sizes = random.integers(1, 60, PROMPTS)
    losses = sizes * random.gamma(8, 0.25, PROMPTS)
    mean = losses.sum() / sizes.sum()
    return mean_of(mean + (losses - mean * sizes) / sizes.mean())


AT_EQUAL_LENGTH = 1 / (1 + np.exp(-0.4))
CASES = {
    "score": (lambda random: mean_of(random.normal(2, 5, PROMPTS)), 2),
    "score of a classifier": (
        lambda random: mean_of(random.choice([-8, 8], PROMPTS, p=[0.1, 0.9]) + random.normal(size=PROMPTS)),
        6.4,
    ),
    "KL": (lambda random: mean_of(random.gamma(0.8, 3, PROMPTS)), 2.4),
    "length": (lambda random: mean_of(random.geometric(0.05, PROMPTS)), 20),
    "accuracy": (lambda random: rate_of(random.random(PROMPTS) < 0.15), 0.15),
    "accuracy of eight samples": (lambda random: rate_of(by_prompt(passes(random, random.beta(1, 3, PROMPTS)))), 0.25),
    "pass@4": (lambda random: rate_of(_pass_at(passes(random, random.beta(1, 3, PROMPTS)), 4)), 4 / 7),
    "win probability": (lambda random: rate_of(random.beta(0.6, 0.2, PROMPTS)), 0.75),
    "gain in accuracy": (gain_in_accuracy, 16 / 35 - 0.25),
    "gain in single outcomes": (gain_in_single_outcomes, 0.1),
    "length-controlled rate": (at_equal_length, AT_EQUAL_LENGTH),
    "the same of four samples": (lambda random: at_equal_length(random, samples=4), AT_EQUAL_LENGTH),
    "the same of probabilities": (lambda random: at_equal_length(random, soft=True), AT_EQUAL_LENGTH),
    "loss per token": (loss_per_token, 2),
    "mean of three seeds": (lambda random: t_mean(random.normal(1, 2, 3)), 1),
}


def coverage(case, trials):
    draw, truth = CASES[case]
    random = np.random.default_rng(0)
    return np.mean([mean.low <= truth <= mean.high for mean in (draw(random) for _ in range(trials))])


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_an_interval_covers_the_truth(case):
    assert 0.925 <= coverage(case, 1000) <= 0.985


def test_the_paired_test_errs_one_time_in_twenty_and_agrees_with_the_tables():
    random = np.random.default_rng(0)
    assert 0.035 < np.mean([_p_value(list(random.normal(size=5))) < 0.05 for _ in range(1500)]) < 0.065
    assert _p_value([1, 2, 3]) == 0.0742  # 1 - t / sqrt(2 + t²), at two degrees of freedom
