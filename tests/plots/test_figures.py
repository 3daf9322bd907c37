import numpy as np
import pandas as pd
import pytest

from odpo_kit.errors import ConfigError, DataError
from odpo_kit.plots import curves, reward_vs_kl
from odpo_kit.plots._lines import outline
from tests import tiny


def history(loss, **columns):
    return pd.DataFrame({"step": range(1, len(loss) + 1), "loss": loss, **columns})


def test_smoothing_is_the_weighted_mean_of_the_steps_so_far():
    loss = [3.0, 1.0, 4.0, 1.0, 5.0]
    raw, smoothed = curves(history(loss), "loss", smoothing=0.7).data
    wanted = [np.average(loss[: n + 1], weights=[0.7 ** (n - i) for i in range(n + 1)]) for n in range(5)]
    assert list(raw.y) == loss and smoothed.y == pytest.approx(wanted)


def test_absent_values_are_left_out_and_never_drawn_as_zero():
    (trace,) = curves(history([1.0, np.nan, np.inf, 2.0]), "loss").data
    assert (trace.x, trace.y) == ((1, 4), (1, 2))


def test_a_group_is_its_mean_and_deviation_on_the_steps_that_all_its_runs_have():
    runs = [history([1.0, 2, 100], beta=0.1), history([3.0, 6], beta=0.1), history([7.0], beta=0.5)]
    figure = curves(runs, "loss", group="beta")
    band, mean, alone = figure.data
    assert (mean.name, mean.x, mean.y, alone.y) == ("beta=0.1 (n=2)", (1, 2), (2, 4), (7,))
    assert band.y == pytest.approx([2 + 2**0.5, 4 + 8**0.5, 4 - 8**0.5, 2 - 2**0.5])
    assert "standard deviation" in figure.layout.title.text


def test_stacked_listed_and_labelled_runs_give_the_same_groups():
    runs = [history([seed, beta], beta=beta, seed=seed) for beta in (0.1, 0.5) for seed in (0, 1)]
    figures = [
        curves(runs, "loss", group="beta"),
        curves(pd.concat(runs), "loss", group="beta"),
        curves(runs, "loss", group=["a", "a", "b", "b"]),
        curves(dict(zip("wxyz", runs, strict=True)), "loss", group={"w": 1, "x": 1, "y": 2, "z": 2}),
    ]
    assert len({tuple(trace.y for trace in figure.data) for figure in figures}) == 1


def test_the_win_rate_has_its_interval_and_is_never_smoothed():
    run = history([0.0] * 2, eval_win_rate=[0.5, 0.9], eval_win_rate_low=[0.3, 0.7], eval_win_rate_high=[0.7, 1.0])
    band, rate = curves(run, "eval_win_rate", smoothing=0.9).data
    assert rate.y == (0.5, 0.9) and band.y == (0.7, 1.0, 0.7, 0.3)


def test_reward_against_kl_is_held_out_only_if_every_run_was_evaluated():
    trained = history([0.0] * 2, **{"objective/kl": [0.0, 2], "objective/scores": [1.0, 3]})
    evaluated = trained.assign(eval_kl=[0.0, 5], eval_score=[1.0, 2])
    assert reward_vs_kl(evaluated).data[0].x == (0, 5)
    mixed = reward_vs_kl([evaluated, trained], smoothing=0)
    assert [trace.x for trace in mixed.data] == [(0, 2)] * 2 and "training" in mixed.layout.xaxis.title.text
    with pytest.raises(DataError, match="online"):
        reward_vs_kl(history([1.0]))


def test_a_session_and_its_fork_are_named_in_the_legend():
    session = tiny.session()
    session.step()
    figure = curves([session, session.fork()], "loss")
    assert [trace.name for trace in figure.data] == ["run", "fork 1"]


def test_names_stay_text():
    figure = curves({"<a href='x'>$x$": history([1.0], **{"<b>%{y}": [1.0]})}, "<b>%{y}")
    assert not set("<$%") & set(figure.data[0].name + figure.layout.yaxis.title.text)


def test_thinning_keeps_both_ends_and_every_extreme():
    for length in (301, 599, 10_000):
        values = np.random.default_rng(length).normal(size=length)
        kept = outline(values, 300)
        assert len(kept) <= 302 and {0, length - 1, values.argmin(), values.argmax()} <= set(kept)


@pytest.mark.parametrize(
    ("runs", "arguments", "error", "words"),
    [
        (history([1.0]), dict(y="los"), DataError, "Did you mean 'loss'"),
        ([], dict(y="loss"), DataError, "no runs"),
        ("run.csv", dict(y="loss"), DataError, "session or its history"),
        (pd.concat([history([1.0])] * 2), dict(y="loss"), DataError, "Steps repeat"),
        (history([1.0], note=["a"]), dict(y="note"), DataError, "numbers"),
        (history([1.0]), dict(y="loss", smoothing=1), ConfigError, "below 1"),
        (history([1.0, 2], beta=[0.1, 0.2]), dict(y="loss", group="beta"), ConfigError, "2 values"),
        ([history([1.0])] * 2, dict(y="loss", group=["a"]), ConfigError, "label for each"),
    ],
)
def test_bad_input_is_refused_with_the_cause(runs, arguments, error, words):
    with pytest.raises(error, match=words):
        curves(runs, **arguments)
