import warnings

import numpy as np
import pytest

from odpo_kit.errors import OdpoWarning
from odpo_kit.history._health import CHECKS
from odpo_kit.history._log import Log
from tests import tiny

STEPS = np.arange(1, 41)
HEALTHY = {  # name: (level at each step, noise), shaped like a sentiment run
    "objective/scores": (8 * (1 - np.exp(-STEPS / 12)), 1.0),
    "objective/kl": (STEPS * 0.4, 1.5),
    "completions/mean_length": (np.full(40, 23), 0.7),
    "logps/chosen": (-62 + STEPS * 0.3, 4),
    "logps/rejected": (-62 + STEPS * 0.2, 4),
    "pairs/used": (np.full(40, 8), 0),
}


def raised(seed, changes):
    log, noise, names = Log(), np.random.default_rng(seed), set()
    for step in STEPS:
        log.record(
            {"step": step}
            | {name: level[step - 1] + noise.normal(0, spread) for name, (level, spread) in (HEALTHY | changes).items()}
        )
        names |= {name for name, check in CHECKS.items() if check(log)}
    return names


def test_healthy_runs_raise_nothing():
    assert [raised(seed, {}) for seed in range(30)] == [set()] * 30


def longer(factor):
    scale = np.linspace(1, factor, 40)
    return {
        name: (HEALTHY[name][0] * scale, HEALTHY[name][1] * min(1, factor))
        for name in ("completions/mean_length", "logps/chosen", "logps/rejected")
    }


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("length drift", longer(2.5)),
        ("length drift", longer(0.2)),
        ("log-probs fall", {"logps/chosen": (-62 - STEPS * 2, 4), "logps/rejected": (-62 - STEPS * 3, 4)}),
        ("KL without gain", {"objective/scores": (np.full(40, 2), 1.0)}),
        ("sampler gap", {"sampler/logp_gap": (np.full(40, 0.3), 0), "time/sample": (np.ones(40), 0)}),
    ],
)
def test_each_known_failure_raises_its_own_warning(name, changes):
    assert raised(0, changes) == {name}


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (dict(judge=lambda completions: [1] * len(completions)), "harder prompts"),
        (dict(judge=lambda completions: [0] * len(completions)), "easier prompts"),
        (dict(judge=lambda completions: [None] * len(completions)), "verdicts failed"),
        (dict(temperature=1e-4), "identical"),
        (dict(dataset=[{"prompt": "A", "chosen": " b", "rejected": " b"}], judge=None), "equal"),
    ],
)
def test_a_run_without_pairs_is_told_why_once(arguments, advice):
    session = tiny.session(**arguments)
    with pytest.warns(OdpoWarning, match=advice) as caught:
        session.run(8)
    assert len(caught) == 1 and advice in session.events.query("kind == 'warning'").message.item()


def test_a_tiny_run_that_learns_raises_nothing():
    with warnings.catch_warnings(action="error", category=OdpoWarning):
        assert len(tiny.session(batch_size=10, tokenizer=tiny.tokenizer(chat=False)).run(12)) == 12
