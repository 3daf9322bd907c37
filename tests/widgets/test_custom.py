"""Panels that a user writes."""

import gc
import json
import re
import weakref

import pandas as pd
import plotly.express as px
import pytest
from IPython.display import HTML

from odpo_kit import widgets
from odpo_kit.errors import ConfigError
from tests import tiny
from tests.widgets.driving import Gate, click, settle, text, until
from tests.widgets.lab import ROOT

OWN = "panel_5"  # after the five that are always in view
HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture
def session():
    with tiny.session() as made:
        yield made


def drawing(draw):
    return type("Mine", (widgets.Panel,), {"draw": draw})


def documented_panel(session):
    page = (ROOT / "nbs/reference/dashboard.qmd").read_text()
    names = {"session": session}
    exec(re.search(r"## A panel of your own\s+```python(.*?)```", page, re.S)[1], names)
    return names["Longest"]


def test_the_documented_panel_follows_the_run_and_its_button_steers_it(session):
    panel = documented_panel(session)
    board = widgets.dashboard(session, panels=[panel])
    assert board is widgets.dashboard(session, panels=[panel]) is not session.dashboard()
    assert "Nothing yet." in text(board, OWN)
    assert board._frame.index("Longest completion") < board._frame.index("Pairs")
    session.step()
    until(lambda: max(session.completions.completion, key=len) in text(board, OWN))
    click(board, OWN, "press", "Cool down")
    until(lambda: session.config.temperature == 0.5)


def test_it_works_on_an_attached_run(tmp_path):
    with tiny.session(output_dir=tmp_path) as session:
        session.step()
        longest = max(session.completions.completion, key=len)
    run = widgets.attach(tmp_path)
    board = widgets.dashboard(run, panels=[documented_panel(run)])
    assert longest in text(board, OWN)
    click(board, OWN, "press", "Cool down")
    settle(board)
    click(board, "", "gone")  # an attached run is followed for as long as it is on show
    assert "not listening" in text(board, OWN)


def test_only_what_says_that_it_is_markup_is_shown_as_markup(session):
    def draw(self, session):
        texts = pd.DataFrame({HOSTILE: [HOSTILE]})
        chart = px.bar(x=[HOSTILE], y=[float("nan")], title=HOSTILE)
        return [HOSTILE, [texts, texts[HOSTILE], {1: HOSTILE}], self.button(HOSTILE, print), chart, HTML("<i>x</i>"), 0]

    panel = drawing(draw)
    panel.title = HOSTILE
    board = widgets.dashboard(session, panels=[panel])
    content = getattr(board, f"_{OWN}")
    assert "<img" not in content["html"] + board._frame
    assert "<i>x</i>" in content["html"] and "<table" in content["html"] and text(board, OWN).endswith("0")
    assert list(json.loads(json.dumps(content["figures"], allow_nan=False))) == ["figure 1"]


@pytest.mark.parametrize(
    ("panel", "words"),
    [
        (drawing(lambda self, session: 1 / 0), "ZeroDivisionError"),
        (drawing(lambda self, session: [self.button("Go", print), self.button("Go", print)]), "Two buttons"),
        (drawing(lambda self, session: self.button("Go", None)), "Pass it uncalled"),
        (widgets.Panel, "Give it a method draw"),
    ],
)
def test_a_mistake_is_shown_in_its_panel_and_the_rest_go_on(session, panel, words):
    board = widgets.dashboard(session, panels=[panel])
    session.step()
    until(lambda: "Step 1" in text(board, "controls"))
    assert words in text(board, OWN)


@pytest.mark.parametrize(
    ("panels", "words"),
    [(widgets.Panel, "list of classes"), ([widgets.Panel()], "without the"), ([widgets.curves], "subclasses of")],
)
def test_what_is_no_list_of_panel_classes_is_refused(session, panels, words):
    with pytest.raises(ConfigError, match=words):
        widgets.dashboard(session, panels=panels)


class Asker(widgets.Panel):
    def __init__(self):
        self.answer = None

    def draw(self, session):
        return [self.answer, self.button("Ask", self.ask)]

    def ask(self, session):
        self.answer = session.compare(["It is"])


def test_a_button_may_wait_for_the_step_to_end(session):
    gate = Gate()
    session.set(judge=gate)
    board = widgets.dashboard(session, panels=[Asker])
    session.start(1)
    gate.reached.wait(60)
    click(board, OWN, "press", "Ask")
    assert "Ask…" in text(board, OWN)
    gate.open.set()
    until(lambda: "It is" in text(board, OWN) and "Ask…" not in text(board, OWN))


def test_the_panel_is_made_anew_for_another_session_and_keeps_neither_alive():
    session = tiny.session()
    fork = session.fork()
    board = widgets.dashboard(session, fork, panels=[Asker])
    click(board, OWN, "press", "Ask")
    until(lambda: "It is" in text(board, OWN))
    click(board, "controls", "focus", 1)
    assert text(board, OWN) == "■ fork 1Ask"
    held = [weakref.ref(session), weakref.ref(fork)]
    session.close()
    fork.close()
    del session, fork
    until(lambda: gc.collect() is not None and all(reference() is None for reference in held))
