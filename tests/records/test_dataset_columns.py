"""A dataset's own columns come along in every frame, whatever they are called and whatever they hold."""

import datetime
import json

import numpy as np
import pandas as pd
import pytest

from odpo_kit import Session, attach
from tests import tiny
from tests.widgets.driving import listed

PROMPTS = tiny.PROMPTS[:4]
ANSWERS = {"chosen": " good", "rejected": " far too bad"}


def rows_with(*names, **fixed):
    return [{"prompt": prompt, **fixed} | {name: f"{name} of {prompt}" for name in names} for prompt in PROMPTS]


def assert_kept(frame, column, under=None):
    assert list(frame[under or column]) == [f"{column} of {prompt}" for prompt in frame.prompt] != []


@pytest.mark.parametrize("online", [True, False])
def test_scores_evaluations_and_completions_have_the_columns(online):
    rows = rows_with("topic", "loss", "score", **({} if online else ANSWERS))
    session = tiny.session(dataset=rows, judge=tiny.letters if online else None)
    scores = session.step().scores.to_frame()
    for frame in (scores, session.evaluate(rows).to_frame(), session.completions):
        assert_kept(frame, "topic")
    assert_kept(scores, "loss", under="data_loss")
    assert list(scores.loss) == pytest.approx([np.log(2)] * len(scores))
    assert_kept(session.completions, "score", under="data_score")
    assert session.completions.score.dtype == float


def test_columns_named_like_an_evaluations_own_are_kept_beside_them():
    rows = rows_with("kl", "data_kl", "set")
    session = tiny.session()
    session.step()
    evaluation = session.evaluate({"films": rows})
    frame = evaluation.to_frame()
    assert frame.kl.mean() == pytest.approx(evaluation.metrics["eval_films_kl"]) and set(frame["set"]) == {"films"}
    assert_kept(frame, "data_kl")
    assert_kept(frame, "kl", under="data_data_kl")
    assert_kept(frame, "set", under="data_set")


def test_the_datasets_columns_are_never_logged_or_shown_as_the_kits_figures():
    class First:
        def judge(self, prompts, completions, shuffle_order=True):
            return [0] * len(prompts)

    rows = rows_with("policy", "win", policy_score=9.75)
    online = tiny.session(dataset=rows, judge=First(), eval_dataset=rows, eval_steps=1)
    online.step()
    assert "policy_score" not in online.monitor.log.evaluations()
    assert "9.75" not in listed(online.monitor.log.stored("completions", 1))

    pairs = [row | ANSWERS for row in rows]
    offline = tiny.session(dataset=pairs, judge=None, eval_dataset=pairs, eval_steps=1)
    offline.step()
    assert offline.monitor.log.evaluations().empty


def test_odd_values_are_saved_loaded_and_followed(tmp_path):
    given = {
        "mixed": [4, "four", [4], {"n": 4}],
        "id": [2**62 + 1, None, 2**70, 3],
        "other": [datetime.date(2020, 1, 2), b"\xff", np.arange(2), float("nan")],
        "empty": [{}, {}, [], None],
        "broken": ["\ud83d", "a", "b", "c"],
    }
    logged = given | {"other": ["2020-01-02", r"b'\xff'", [0, 1], None]}
    rows = [{"prompt": prompt} | {name: given[name][index] for name in given} for index, prompt in enumerate(PROMPTS)]
    session = tiny.session(dataset=rows, batch_size=1, output_dir=tmp_path)
    session.run(4)
    loaded = Session.load(tmp_path, dataset=rows, judge=tiny.letters, output_dir=None)
    for frame in (session.completions, loaded.completions, attach(tmp_path).completions):
        assert {name: list(frame.drop_duplicates("row").sort_values("row")[name]) for name in given} == logged
    lines = pd.read_json(tmp_path / "completions.jsonl", lines=True)
    assert json.loads(lines[lines.row == 0].dataset_columns.iloc[0])["id"] == 2**62 + 1


def test_steps_that_were_logged_without_columns_have_gaps(tmp_path):
    session = tiny.session()
    session.step()
    session.update(session.make_pairs(rows_with("topic", **ANSWERS)))
    frame = Session.load(session.save(tmp_path / "saved"), dataset=tiny.PROMPTS, judge=tiny.letters).completions
    assert frame[frame.step == 1].topic.isna().all()
    assert_kept(frame[frame.step == 2], "topic")


def test_editing_a_frame_does_not_change_the_session_that_was_given_it():
    frame = pd.DataFrame({"prompt": PROMPTS})
    session = tiny.session(dataset=frame)
    frame.loc[:, "prompt"] = "Edited"
    assert set(session.sample().to_frame().prompt) == set(PROMPTS)
