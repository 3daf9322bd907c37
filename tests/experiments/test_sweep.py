import gc
import shutil
import weakref

import numpy as np
import pytest

from odpo_kit import Callback, load_runs, plots, sweep
from odpo_kit.errors import ConfigError, DataError, OdpoWarning, StorageError
from odpo_kit.experiments import Runs
from odpo_kit.experiments._records import RunRecord
from tests import tiny

pytestmark = pytest.mark.slow
GRID = {"loss_type": ["sigmoid", "grpo"], "seed": [0, 1, 2]}


def make(**options):
    return tiny.session(eval_dataset=tiny.PROMPTS[:3], eval_seed=0, learning_rate=1e-2, **options)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    models = []

    def counted(loss_type, seed):
        assert not any(model() for model in models), "an earlier run is still in memory"
        session = make(loss_type=loss_type, seed=seed)
        models.append(weakref.ref(session.model))
        return session

    return folder, sweep(counted, folder, steps=2, **GRID)


def test_the_table_and_the_test_are_those_of_the_runs_made_by_hand(study):
    _, runs = study
    by_hand = make(loss_type="grpo", seed=1)
    by_hand.run(2)
    scores = {
        loss: [runs[f"loss_type={loss},seed={seed}"].history.eval_score.iloc[-1] for seed in range(3)]
        for loss in GRID["loss_type"]
    }
    assert not runs.failed and scores["grpo"][1] == by_hand.evaluate().metrics["eval_score"]
    table = runs.table().to_frame()
    assert list(table.loss_type) == GRID["loss_type"] and table.eval_score[1] == pytest.approx(np.mean(scores["grpo"]))
    gaps = np.subtract(scores["grpo"], scores["sigmoid"])
    (test,) = runs.compare("grpo", {"loss_type": "sigmoid"}, "eval_score").to_frame().itertuples()
    assert test.difference_high == pytest.approx(gaps.mean() + 4.302653 * gaps.std(ddof=1) / 3**0.5)
    assert (test.seeds, test.higher) == (3, (gaps > 0).sum()) and 0 < test.p < 1


def test_records_load_and_plot_and_are_not_made_again(study):
    folder, runs = study
    again = sweep(lambda **options: pytest.fail("made again"), folder, steps=2, **GRID)
    assert again.table().to_latex() == load_runs(folder).table().to_latex() == runs.table().to_latex()
    assert list(load_runs(folder)) == list(runs)
    for figure in (plots.curves(runs, "objective/scores"), plots.reward_vs_kl(runs, "loss_type")):
        assert [trace.name for trace in figure.data if trace.showlegend] == [
            "loss_type=sigmoid (n=3)",
            "loss_type=grpo (n=3)",
        ]
    with pytest.raises(ConfigError, match=r"table\(step=1\)"):
        sweep(make, folder, steps=1, **GRID)


class Fails(Callback):
    error = None

    def on_step(self, run, metrics):
        if run.global_step == 2 and run.config.seed == 0 and self.error:
            raise self.error


@pytest.mark.parametrize("error", [RuntimeError("out of memory"), KeyboardInterrupt()])
def test_a_run_that_failed_or_was_interrupted_goes_on_from_its_last_step(error, tmp_path, monkeypatch):
    def start():
        return sweep(lambda **options: make(callbacks=[Fails()], **options), tmp_path, steps=3, seed=[0, 1])

    monkeypatch.setattr(Fails, "error", error)
    if isinstance(error, Exception):
        with pytest.warns(OdpoWarning, match="seed=0 failed, and the sweep goes on"):
            runs = start()
        assert (
            list(runs) == ["seed=1"]
            and "out of memory" in runs.failed["seed=0"]
            and "1 run that failed" in runs.table().note
        )
    else:
        with pytest.raises(KeyboardInterrupt):
            start()
    gc.collect()
    history = start()["seed=0"].history  # which would fail again if it had to take step 2 again
    assert list(history.loss) == list(make(seed=0).run(3).loss)


def test_a_model_that_make_shares_between_runs_is_refused(tmp_path):
    policy = tiny.model()
    for _ in range(2):  # the second call has no run before it
        with pytest.warns(OdpoWarning):
            runs = sweep(lambda seed: tiny.session(policy, seed=seed), tmp_path, steps=1, seed=[0, 1])
        assert "earlier run has trained" in runs.failed["seed=1"]


def test_two_sweeps_of_one_grid_keep_their_seeds_together(study, tmp_path):
    for name in ("films", "food"):
        shutil.copytree(study[0], tmp_path / name)
    table = load_runs([tmp_path / "films", tmp_path / "food"]).table().to_frame()
    assert list(table.run) == ["films", "films", "food", "food"] and set(table.seeds) == {3}


def test_folders_of_sessions_are_grouped_by_the_options_in_which_they_differ(tmp_path):
    for name, beta, seed in [("a", 0.1, 0), ("b", 0.1, 1), ("c", 0.5, 0)]:
        with tiny.session(output_dir=tmp_path / name, beta=beta, seed=seed) as session:
            session.step()
    runs = load_runs(tmp_path)
    assert runs.table().to_frame()[["beta", "seeds"]].values.tolist() == [[0.1, 2], [0.5, 1]]
    assert runs["c"].history.loss[0] == session.history.loss[0]
    assert "No test is possible" in runs.compare(0.1, 0.5).note and runs.compare(0.1, 0.5).to_frame().p.isna().all()
    shutil.copytree(tmp_path / "c", tmp_path / "d")
    assert list(load_runs([tmp_path / "c", tmp_path / "d"]).table().to_frame().run) == ["c", "d"]


def test_labels_stay_text_and_figures_of_different_steps_are_named():
    nasty = r"<b>a|b</b> $x_1$ 5% & \input{x}"
    records = {
        str(step): RunRecord({"judge": nasty, "seed": step}, rows=[{"step": step, "loss": 1.0}]) for step in (1, 2)
    }
    table = Runs(records).table()
    assert (
        r"\textless{}b\textgreater{}a\textbar{}b" in table.to_latex()
        and r"5\% \& \textbackslash{}input\{x\}" in table.to_latex()
    )
    assert r"\<b\>a\|b" in table.to_markdown() and "<b>" not in table._repr_html_()
    assert "different steps, [1, 2]" in table.note


def test_what_cannot_work_is_refused_before_any_run(study, tmp_path):
    for grid, words in [
        ({"beta": []}, "at least one"),
        ({"judge": [lambda texts: texts]}, "labels"),
        ({"seed": [1, 1]}, "one name"),
        ({"steps": 0}, "steps"),
    ]:
        with pytest.raises(ConfigError, match=words):
            sweep(lambda **options: pytest.fail("made"), tmp_path, **grid)
    with pytest.raises(ConfigError, match=r"make\(\*\*options\)"):
        sweep(lambda seed: None, tmp_path, beta=[0.1])
    with pytest.raises(StorageError, match="holds no run"):
        load_runs(tmp_path)
    with pytest.raises(DataError, match="Did you mean 'eval_score'"):
        study[1].table("eval_scor")
    with pytest.raises(ConfigError, match="fits 0 settings"):
        study[1].compare("grpo", "rloo")


@pytest.mark.browser
def test_a_figure_is_saved_in_each_format(study, chromium, tmp_path):
    figure = plots.curves(study[1], "objective/scores")
    for name, start in [("figure.pdf", b"%PDF"), ("figure.svg", b"<svg"), ("new/figure.PNG", b"\x89PNG")]:
        assert plots.save(figure, tmp_path / name).read_bytes().startswith(start)
    assert "loss_type=grpo" in (tmp_path / "figure.svg").read_text()
