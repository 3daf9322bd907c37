"""Sessions with each loss that is not on pairs, and the gradient that a step leaves."""

import torch

from odpo_kit.losses import GroupLoss
from tests import tiny

ANSWERS = [" good", " far too thin and bad", " the music of the movie", " bad", " was it"]
EXAMPLES = [
    {"prompt": prompt, "completion": ANSWERS[n % 5], "label": n % 3 != 1} for n, prompt in enumerate(tiny.PROMPTS)
]
PAIRS = [
    {"prompt": prompt, "chosen": ANSWERS[n % 5], "rejected": ANSWERS[(n + 2) % 5]}
    for n, prompt in enumerate(tiny.PROMPTS)
]


def uneven(prompts, completions):
    """Ties the first prompt, has no opinion on a completion of the second, and rounds so that some share the best."""
    scores = [round(score) / 2 for score in tiny.letters(completions)]
    unscored = prompts.index(tiny.PROMPTS[1]) if tiny.PROMPTS[1] in prompts else None
    return [
        0.1 if prompt == tiny.PROMPTS[0] else None if place == unscored else score
        for place, (prompt, score) in enumerate(zip(prompts, scores, strict=True))
    ]


def listwise(group):
    gains = group.beta * (group.logps - group.ref_logps).sum(1)
    return -(group.scores.softmax(0) * gains.log_softmax(0)).sum(), {"spread": group.scores.std()}


ONLINE = {"judge": uneven, "num_generations": 4}
CASES = {
    "grpo": {"loss_type": "grpo", **ONLINE},
    "grpo with KL": {"loss_type": "grpo", "beta": 0.3, "scale_rewards": "none", **ONLINE},
    "rloo": {"loss_type": "rloo", "beta": 0.3, **ONLINE},
    "best_of_n": {"loss_type": "best_of_n", **ONLINE},
    "own": {"loss_type": GroupLoss(listwise), **ONLINE},
    "sft": {"loss_type": "sft", "dataset": [row | {"label": True} for row in EXAMPLES], "judge": None},
    "sft on pairs": {"loss_type": "sft", "dataset": PAIRS, "judge": None},
    "kto": {"loss_type": "kto", "dataset": EXAMPLES, "judge": None, "undesirable_weight": 1.5},
    "kto on pairs": {"loss_type": "kto", "dataset": PAIRS, "judge": None, "desirable_weight": 0.5},
}


def unlikely_reference():
    """So sure of other tokens that every answer has gained on it, and KTO's baseline is above 0."""
    return tiny.model(seed=1, initializer_range=0.4)


def session(case, policy=None, **options):
    return tiny.session(policy, **({"shuffle": False, "batch_size": 5} | CASES[case] | options))


def first_gradient(session):
    """After one unclipped step, Adam's first moment is a tenth of the gradient."""
    state = session.snapshot()._state.training.learner["optimizer"]["state"]
    return 10 * torch.cat([state[index]["exp_avg"].flatten() for index in sorted(state)])


def gradient_of(policy):
    """In the optimizer's order: the weights that may decay come first."""
    weights = sorted(policy.parameters(), key=lambda weight: weight.ndim < 2)
    return torch.cat([weight.grad.flatten() for weight in weights])


def assert_close(found, expected):
    assert expected.norm() > 0 and (found - expected).norm() <= 2e-4 * expected.norm()
