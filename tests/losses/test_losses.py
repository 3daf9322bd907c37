import math

import pytest
import torch

from odpo_kit.errors import ConfigError
from odpo_kit.losses import orpo_loss
from odpo_kit.objectives._table import OBJECTIVES
from tests import tiny

ROWS = [
    {"prompt": "It is", "chosen": " good", "rejected": " far too thin"},
    {"prompt": tiny.PROMPTS[3], "chosen": " the music of the movie", "rejected": " bad"},
]


def log_sigmoid(x):
    return -math.log1p(math.exp(-x))


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def formula(options, w, lo, ref_w, ref_lo):
    """Each loss from lists of token log-probs, in plain Python."""
    beta, kind, smoothing = options["beta"], options["loss_type"], options.get("label_smoothing", 0)
    m_w, m_l = sum(w) / len(w), sum(lo) / len(lo)
    n_w, n_l = (len(w), len(lo)) if options.get("length_normalize") else (1, 1)
    r_w, r_l = (sum(w) - sum(ref_w)) / n_w, (sum(lo) - sum(ref_lo)) / n_l
    h = r_w - r_l
    q, exo_smoothing, blend = sigmoid(beta * h), smoothing or 1e-3, sigmoid(beta * h / 0.05)
    odds = (m_w - math.log(1 - math.exp(m_w))) - (m_l - math.log(1 - math.exp(m_l)))
    loss = {
        "sigmoid": -(1 - smoothing) * log_sigmoid(beta * h) - smoothing * log_sigmoid(-beta * h),
        "ipo": (h - 1 / (2 * beta)) ** 2,
        "hinge": max(0, 1 - beta * h),
        "simpo": -log_sigmoid(beta * (m_w - m_l) - options.get("simpo_gamma", 0.5)),
        "orpo": -m_w - beta * log_sigmoid(odds),
        "robust": (-(1 - smoothing) * log_sigmoid(beta * h) + smoothing * log_sigmoid(-beta * h)) / (1 - 2 * smoothing),
        "exo_pair": q * math.log(q / (1 - exo_smoothing)) + (1 - q) * math.log((1 - q) / exo_smoothing),
        "nca_pair": -log_sigmoid(beta * r_w) - log_sigmoid(-beta * r_w) / 2 - log_sigmoid(-beta * r_l) / 2,
        "sppo_hard": (r_w - 1 / (2 * beta)) ** 2 + (r_l + 1 / (2 * beta)) ** 2,
        "apo_zero": 1 - sigmoid(beta * r_w) + sigmoid(beta * r_l),
        "apo_down": sigmoid(beta * r_w) + 1 - sigmoid(beta * h),
        "discopop": -(1 - blend) * log_sigmoid(beta * h) + blend * math.exp(-beta * h),
    }[kind]
    return loss - options.get("sft_weight", 0) * m_w


@pytest.mark.parametrize("online", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        *({"loss_type": kind} for kind, row in OBJECTIVES.items() if row.on_pairs),
        *({"loss_type": kind, "length_normalize": True} for kind in ("sigmoid", "ipo", "hinge")),
        {"loss_type": "sigmoid", "label_smoothing": 0.2, "sft_weight": 0.5},
        *({"loss_type": kind, "label_smoothing": 0.2} for kind in ("robust", "exo_pair")),
        {"loss_type": "simpo", "simpo_gamma": 1.5, "sft_weight": 0.1},
    ],
)
def test_each_loss_matches_its_formula(options, online):
    options = options | {"beta": 0.3}
    data = {} if online else {"dataset": ROWS, "judge": None}
    step = tiny.session(ref_model=tiny.model(seed=1), **data, **options).step()
    expected = [
        formula(
            options,
            *(
                tiny.plain_logps(tiny.model(seed=seed), row.prompt_ids, ids).tolist()
                for seed in (0, 1)
                for ids in (row.chosen_ids, row.rejected_ids)
            ),
        )
        for row in step.pairs.to_frame().itertuples()
    ]
    assert list(step.scores.to_frame().loss) == pytest.approx(expected, rel=1e-4, abs=1e-4)
    assert step.metrics["loss"] == pytest.approx(sum(expected) / len(expected), rel=1e-4)


def test_orpo_is_finite_at_the_extremes():
    means = torch.cartesian_prod(*[torch.tensor([0, -1e-9, -200])] * 2).requires_grad_()
    loss = orpo_loss(means[:, 0], means[:, 1], 0.1)
    loss.sum().backward()
    assert loss.isfinite().all() and means.grad.isfinite().all()


def test_orpos_likelihood_term_covers_the_chosen_answer_only():
    step = tiny.session(dataset=ROWS, judge=None, loss_type="orpo").step()
    means = [
        tiny.plain_logps(tiny.model(), row.prompt_ids, row.chosen_ids).mean().item()
        for row in step.pairs.to_frame().itertuples()
    ]
    assert step.metrics["nll_loss"] == pytest.approx(-sum(means) / 2, abs=1e-4)
    assert step.metrics["rewards/chosen"] == pytest.approx(0.1 * sum(means) / 2, abs=1e-4)
    assert "log_odds_ratio" in step.metrics


def test_an_own_loss_trains_like_the_named_one_and_logs_its_metrics():
    def own(batch):
        margin = (batch.chosen_logps - batch.ref_chosen_logps).sum(1) - (
            batch.rejected_logps - batch.ref_rejected_logps
        ).sum(1)
        return -torch.nn.functional.logsigmoid(batch.beta * margin), {
            "gap": batch.chosen_scores - batch.rejected_scores
        }

    ours, named = tiny.session(loss_type=own).run(3), tiny.session().run(3)
    assert list(ours.loss) == pytest.approx(list(named.loss), abs=1e-4)
    assert list(ours.gap) == pytest.approx(list(named["objective/scores_margin"]), abs=1e-5)


def test_an_own_loss_gets_ids_and_columns_also_in_a_replay():
    seen = []

    def own(batch):
        seen.append((batch.chosen_ids[0][batch.chosen_mask[0]].tolist(), batch.columns))
        return -batch.chosen_logps.sum(1) * torch.tensor(batch.columns["weight"])

    rows = [row | {"weight": weight} for row, weight in zip(ROWS, (1, 3), strict=True)]
    session = tiny.session(dataset=rows, judge=None, loss_type=own, shuffle=False)
    ids = session.step().pairs.to_frame().chosen_ids[0]
    session.replay()
    assert seen == [(ids, {"weight": [1, 3]})] * 2


def test_an_own_loss_must_give_one_number_a_pair():
    with pytest.raises(ConfigError, match="one value per pair"):
        tiny.session(loss_type=lambda batch: batch.chosen_logps.sum()).step()
