import gc
import html
import re
import threading
import weakref

import pytest
import torch

from odpo_kit import attach, widgets
from odpo_kit.debugging._phrases import phrase_pattern
from odpo_kit.debugging._progress import progress
from odpo_kit.widgets import _why
from odpo_kit.widgets._report import _habits
from odpo_kit.widgets._widget import _POLLER
from tests import tiny
from tests.widgets.driving import click, settle, text, until, with_a_habit

PAIRS = [{"prompt": prompt, "chosen": " good <b>$x$", "rejected": " bad"} for prompt in tiny.PROMPTS]


def do(board, action, value=""):
    click(board, "why", action, value)
    settle(board)
    return text(board, "why")


def curves(board, key):
    drawn = board._why["figures"][key]["data"]
    return {
        trace["name"]: dict(zip(trace["x"], trace["y"], strict=True)) for trace in drawn if "hovertemplate" in trace
    }


def by_step(frame, column="value"):
    return dict(zip(frame["step"], frame[column], strict=True))


def is_freed(reference):
    gc.collect()
    return reference() is None


@pytest.fixture(scope="module")
def habitual():
    with with_a_habit() as session:
        yield session


def brief_run(**options):
    """Two steps, and a word that won a pair in them."""
    session = with_a_habit(2, judge=tiny.letters, num_generations=2, batch_size=4, **options)
    chosen = " ".join(session.completions.query("role == 'chosen'").completion)
    return session, max(re.findall(r"\w+", chosen, re.ASCII), key=lambda word: len(word) * (f" {word} " in chosen))


@pytest.mark.slow
def test_a_habit_leads_to_the_numbers_that_the_session_gives_and_leaves_no_mark_on_it(habitual):
    session = habitual.fork()
    board = session.dashboard()
    before = (session.monitor.log.version, tiny.weights(session.model))
    assert "was" not in text(board, "why")
    do(board, "open")
    pattern = session.habits().set_index("phrase").pattern["was"]
    assert f'value="{html.escape(pattern)}"' in board._why["html"]

    do(board, "habit", pattern)
    trace = session.trace(pattern)
    blame = session.blame(trace)
    top = blame.top(round(0.06 * len(blame)))
    assert curves(board, "rate") == {"run": by_step(trace.by_step, "rate")}
    assert re.findall(r"step (\d+) · row (\d+) · share", text(board, "why")) == [
        (str(step), str(row)) for step, row in zip(top["step"], top["row"], strict=True)
    ]
    assert session.monitor.log.version == before[0] and tiny.same_weights(before[1], tiny.weights(session.model))

    session.step()  # so the replay goes further than the blame did
    shown = do(board, "replay")
    wanted = session.replay(without=top).follow(trace).iloc[:-1]
    assert curves(board, "log-prob") == {"run": by_step(blame.curve), "replay": by_step(wanted)}
    undone = 1 - (wanted["value"].iloc[-1] - wanted["value"].iloc[0]) / blame.change
    assert f"{undone:.0%} of the change is undone" in shown and "up to step 12," in shown
    assert len([trace for trace in board._curves["figures"]["loss by step"]["data"] if "hovertemplate" in trace]) == 2

    do(board, "fork")
    _, _, forked = session.dashboard().sessions
    assert forked.global_step == trace.onset - 2
    click(board, "controls", "focus", "2")
    click(board, "controls", "beta", "0.5")
    settle(board)
    assert (forked.config.beta, session.config.beta) == (0.5, 0.1)
    click(board, "controls", "focus", "0")
    assert "of the change is undone" in text(board, "why")
    forked.close()
    session.close()


def test_redraws_do_not_look_for_habits_again(habitual, monkeypatch):
    searches = []
    monkeypatch.setattr(_why, "habits_at_hand", lambda session: searches.append(session.global_step))
    with habitual.fork() as session:
        board = widgets.why(session)
        settle(board)
        assert searches == []
        do(board, "open")
        for _ in range(3):
            settle(board)
        assert searches == [12]
        do(board, "leave")
        session.step()
        board._slots["why"].panel._book(session)._rest_until = 0
        settle(board)
        assert searches == [12]
        do(board, "open")
        assert searches == [12, 13]


@pytest.mark.slow
def test_what_a_button_made_goes_when_it_is_replaced_or_discarded_or_its_parent_is_deleted():
    session, word = brief_run()
    board = widgets.why(session)
    do(board, "trace", word)
    do(board, "replay")
    first = weakref.ref(board.sessions[1].model)
    do(board, "replay")
    until(lambda: is_freed(first))

    board.sessions[1].step()  # no replay would bring this back
    do(board, "replay")
    do(board, "fork")
    assert [each.global_step for each in board.sessions] == [2, 3, 2, 0]

    discarded = weakref.ref(board.sessions[3].model)
    click(board, "", "focus", "3")
    do(board, "discard", re.findall(r'data-action="discard" value="(\d+)"', board._why["html"])[-1])
    until(lambda: is_freed(discarded))
    assert f"Why “{word}”?" in text(board, "why")

    models = [weakref.ref(each.model) for each in board.sessions]
    _POLLER.newest = ()
    del session
    until(lambda: all(map(is_freed, models)))
    assert board.sessions == []


def test_long_work_shows_its_progress_and_can_be_cancelled(monkeypatch):
    session, word = brief_run()
    reached, go_on = threading.Event(), threading.Event()

    def slow_blame(probe):
        with progress("Sharing out", 4) as advance:
            advance()
            reached.set()
            go_on.wait(60)
            advance()
        pytest.fail("It was not cancelled.")

    board = widgets.why(session)
    with monkeypatch.context() as patch:
        patch.setattr(session, "blame", slow_blame)
        click(board, "why", "trace", word)
        reached.wait(60)
        board._refresh(force=True)
        assert "Sharing out…1 of 4" in text(board, "why") and list(board._why["figures"]) == ["rate"]
        click(board, "why", "cancel")
        go_on.set()
        settle(board)
    assert "Find the pairs to blame" in text(board, "why") and "alert" not in board._why["html"]
    assert "Replay without them" in do(board, "blame")

    session.rewind(1)
    session.step()
    assert "Replay without them" not in do(board, "replay") and board.sessions == [session]
    session.close()


def test_where_blame_is_refused_the_pairs_that_the_words_won_are_replayed_without():
    session, word = brief_run(optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1))
    board = widgets.why(session)
    assert re.search("No shares.*Adam", do(board, "trace", word))
    do(board, "replay")
    trace = session.trace(phrase_pattern(word))
    assert curves(board, "log-prob")["replay"] == by_step(session.replay(without=trace.pairs).follow(trace))
    assert "must be a whole number" in do(board, "count", "0.5")
    assert "None of 16 completions has these words" in do(board, "trace", "<img src=x> (")
    assert "<img" not in board._why["html"]
    session.close()


@pytest.mark.slow
def test_a_run_without_its_models_has_habits_and_curves_and_says_how_to_get_the_rest(tmp_path):
    session = with_a_habit(output_dir=tmp_path / "run")
    trace = session.trace(phrase_pattern("was"))
    session.close()
    for run in (session, attach(tmp_path / "run")):
        board = widgets.why(run)
        assert f"step {trace.onset}" in do(board, "open") and "<b>was</b>" in _habits(run)
        assert "Session.load" in do(board, "trace", "was") and "Replay" not in text(board, "why")
        assert curves(board, "rate") == {"run": by_step(trace.by_step, "rate")}
        board.close()


def test_stored_pairs_are_sampled_for_habits_only_when_asked(tmp_path):
    with tiny.session(dataset=PAIRS, judge=None) as session:
        session.step()
        board = widgets.why(session)
        assert "Find habits" in do(board, "open")
        assert "call session.habits()" in session.report(tmp_path / "run.html").read_text()
        assert session.monitor.writing() is None

        shown = do(board, "seek")
        note = session.habits().attrs["note"]
        assert note in shown and note in html.unescape(_habits(session))
