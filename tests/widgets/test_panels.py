import gc
import html
import json
import re
import threading
import weakref

import ipywidgets
import pandas as pd
import pytest

from odpo_kit import HumanJudge, Rewards, widgets
from odpo_kit.errors import ConfigError, StorageError
from odpo_kit.widgets._widget import Dashboard
from tests import tiny
from tests.widgets.driving import Gate, click, listed, settle, text, until

HELD_OUT = ["It is", "The music is", "I found it"]


def prompts(board):
    return [html.unescape(found) for found in re.findall('"odpo-prompt">(.*?)</div>', board._pairs["html"])]


def lines(board, column, part="curves"):
    return [trace for trace in getattr(board, f"_{part}")["figures"][column]["data"] if "hovertemplate" in trace]


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name in ("odpo-panels", "odpo-task")]


def test_running_the_cell_ten_times_and_closing_leaves_nothing_behind():
    session = tiny.session()
    session.run(2)
    boards = [session.dashboard() for _ in range(10)]
    assert len(set(boards)) == 1 and len(our_threads()) == 1
    model = weakref.ref(session.model)
    session.close()
    until(lambda: not our_threads())
    assert "closed" in text(boards[0], "controls")
    del session
    gc.collect()
    assert model() is None


def test_old_dashboards_do_not_keep_the_models_of_replaced_sessions():
    models = []
    for _ in range(4):
        session = tiny.session()
        models.append(weakref.ref(session.model))
        board = session.dashboard()
    del session
    until(lambda: gc.collect() is not None and [model() is None for model in models] == [True] * 3 + [False])
    board._view().session.close()
    assert isinstance(board, ipywidgets.Widget)


def test_a_cleared_output_is_not_kept_up_to_date_until_it_is_shown_again(make):
    session = make()
    board = widgets.controls(session)
    click(board, "", "shown")
    click(board, "", "gone")
    until(lambda: not our_threads())
    session.step()
    click(board, "", "shown")
    until(lambda: "Step 1" in text(board, "controls"))


def test_clicks_answer_at_once_in_the_middle_of_a_step_and_the_pause_holds_after_it(make, tmp_path):
    gate = Gate()
    session = make(judge=gate, output_dir=tmp_path / "run")
    board = session.dashboard()
    click(board, "controls", "run")
    gate.reached.wait(60)
    click(board, "controls", "learning_rate", "5e-4")
    click(board, "controls", "save")
    click(board, "controls", "pause")
    assert "pausing…" in text(board, "controls") and "Setting Learning rate to 5e-4" in text(board, "controls")
    gate.open.set()
    until(lambda: session.status == "paused")
    settle(board)
    assert (session.global_step, session.config.learning_rate) == (1, 5e-4)
    assert "checkpoint-1" in text(board, "controls") and "pausing" not in text(board, "controls")


@pytest.mark.parametrize(
    ("act", "value", "words"),
    [
        ("beta", "0,1", "must be a number"),
        ("beta", "nan", "at least 0"),
        ("beta", "0", "above 0"),
        ("learning_rate", "1, 2", "learning_rate must be"),
        ("temperature", "", "must be a number"),
        ("steps", "2.5", "whole number"),
        ("save", "", "output_dir"),
    ],
)
def test_a_bad_request_is_refused_in_place_and_changes_nothing(make, act, value, words):
    session = make()
    board, before = widgets.controls(session), session.config
    click(board, "controls", act, value)
    settle(board)
    assert words in text(board, "controls") and session.config == before


def test_a_beta_list_is_shown_and_edited_as_a_list(make):
    session = make(beta=[0.2, 0.05])
    board = widgets.controls(session)
    assert 'value="0.2, 0.05"' in board._controls["html"]
    click(board, "controls", "beta", "0.2, 0.01")
    settle(board)
    assert session.config.beta == (0.2, 0.01)


def test_a_failure_in_the_background_shows_its_traceback_and_the_run_can_go_on(make):
    session = make(judge=lambda completions: 1 / 0)
    board = widgets.controls(session)
    click(board, "controls", "run")
    until(lambda: "ZeroDivisionError" in text(board, "controls") and "Traceback" in text(board, "controls"))
    session.set(judge=tiny.letters)
    click(board, "controls", "step")
    until(lambda: "Step 1" in text(board, "controls") and "Traceback" not in text(board, "controls"))


def test_looking_at_everything_does_not_change_the_run(make):
    straight, watched = make(eval_dataset=HELD_OUT), make(eval_dataset=HELD_OUT)
    straight.run(4)
    watched.run(2)
    board = watched.dashboard()
    for part, act, value in [("comparison", "move", 1), ("mix", "alpha", 0.3), ("mix", "sweep", "")]:
        click(board, part, act, value)
    settle(board)
    watched.run(2)
    assert tiny.same_weights(tiny.weights(straight.model), tiny.weights(watched.model))
    assert tiny.figures(straight.history).equals(tiny.figures(watched.history))


def test_forks_are_overlaid_with_their_own_values_and_edits(make):
    session = make()
    session.run(2)
    with session.fork(beta=0.5) as fork:
        fork.run(2)
        session.run(1)
        board = session.dashboard(fork)
        click(board, "curves", "smooth", 0)
        assert [trace["y"] for trace in lines(board, "loss by step")] == [list(s.history.loss) for s in (fork, session)]
        (mark,) = [trace for trace in board._curves["figures"]["loss by step"]["data"] if "hovertext" in trace]
        assert mark["x"] == [2] and "0.5" in mark["hovertext"][0]
        click(board, "controls", "focus", 1)
        click(board, "controls", "step")
        until(lambda: fork.global_step == 5)
        assert session.global_step == 3


class Longer:
    def judge(self, prompts, completions, shuffle_order=True, return_scores=False):
        return [int(len(second) > len(first)) for first, second in completions]


OFFLINE = [dict(prompt="It is", chosen=" good", rejected=" bad")] * 2
KINDS = {
    "pairwise": (dict(judge=Longer(), eval_dataset=HELD_OUT), "Held-out win rate", "objective/scores by step"),
    "offline": (dict(judge=None, dataset=OFFLINE, eval_dataset=OFFLINE), "Held-out loss", "objective/kl by step"),
    "orpo": (dict(judge=None, dataset=OFFLINE, loss_type="orpo"), "Accuracy", "objective/kl by step"),
    "parts": (dict(judge=Rewards({"letters": tiny.letters}), num_generations=3), "Reward: letters", ""),
    "sets": (dict(eval_dataset={"near": HELD_OUT, "far": ["A"]}), "Held-out win rate, far", "eval_win_rate by step"),
    "chats": (
        dict(dataset=[[dict(role="user", content="Hi")]], eval_dataset=[[dict(role="user", content="A")]]),
        "",
        "",
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_run_shows_what_applies_and_has_a_report(make, tmp_path, kind):
    options, shown, absent = KINDS[kind]
    session = make(**options, eval_steps=1 if "eval_dataset" in options else None)
    board = session.dashboard()
    assert "could not be drawn" not in "".join(text(board, part) for part in board._slots)
    session.run(2)
    for part in board._slots:
        click(board, part, "open")
    settle(board)
    assert shown in text(board, "curves") and absent not in board._curves["figures"]
    assert "chosen" in text(board, "pairs")
    content = json.dumps([getattr(board, f"_{part}") for part in board._slots], allow_nan=False)
    assert "Traceback" not in content and "could not be drawn" not in content
    assert shown in session.report(tmp_path / "report.html").read_text()


def test_pairs_are_sorted_by_margin_and_searched_over_the_whole_run(make):
    session = make()
    ranked = session.step().pairs.to_frame().eval("margin = chosen_score - rejected_score")
    session.run(4)
    board = widgets.pairs(session)
    click(board, "step", "step", 1)
    for order, ascending in (("largest", False), ("smallest", True)):
        click(board, "pairs", "order", order)
        assert prompts(board)[: len(ranked)] == list(ranked.sort_values("margin", ascending=ascending).prompt)
    click(board, "pairs", "search", "THE MOVIE")
    click(board, "pairs", "everywhere", "on")
    until(lambda: "in steps 1 to 5" in text(board, "pairs"))
    asked = session.completions.drop_duplicates(["step", "prompt_index"]).prompt
    assert sorted(prompts(board)) == sorted(prompt for prompt in asked if "The movie" in prompt) != []
    click(board, "pairs", "search", "(.*")
    until(lambda: "No text matches" in text(board, "pairs"))


@pytest.mark.parametrize("has_reference", [True, False])
def test_pairs_name_their_row_and_leave_masked_tokens_out(has_reference):
    frame = pd.DataFrame(
        {
            "step": 1,
            "prompt_index": [0, 0, 1, 1],
            "row": pd.array([17, 17, None, None], dtype="Int64"),
            "prompt": "It is",
            "finished": True,
            "completion": "a<b>",
            "role": ["chosen", "rejected"] * 2,
            "token_texts": [["a", "<b>"]] * 4,
            "token_logps": [[-1.0, -9.0], *[[-2.0, -3.0]] * 3],
            "token_ref_logps": [[-2.0, -3.0] if has_reference else None] * 4,
            "token_mask": [[True, False], None, None, None],
        }
    )
    shown = listed(frame)
    assert re.findall(r"row \d+", shown) == ["row 17"]
    assert re.findall("odpo-masked[^>]*>(.*?)<", shown) == ["&lt;b&gt;"]
    assert ("row 17 · log-ratio margin 1<" if has_reference else "row 17 · margin in mean log-prob 1.5<") in shown


def test_the_mix_runs_from_the_reference_to_the_policy_and_never_joins_two_policies(make):
    session = make(eval_dataset=HELD_OUT, learning_rate=1e-2)
    session.run(3)
    board = widgets.mix(session)
    click(board, "mix", "sweep")
    settle(board)
    (curve,), live = lines(board, "mix", "mix"), session.evaluate().metrics
    assert curve["text"] == ["α 0", "α 0.25", "α 0.5", "α 0.75", "α 1"]
    assert [curve["x"][0], curve["y"][0]] == pytest.approx([0, live["eval_ref_score"]], abs=1e-5)
    assert [curve["x"][-1], curve["y"][-1]] == pytest.approx([live["eval_kl"], live["eval_score"]], abs=1e-4)
    session.step()
    click(board, "mix", "alpha", 0.5)
    settle(board)
    assert lines(board, "mix", "mix")[0]["text"] == ["α 0.5"] and "at step 4" in text(board, "mix")


def test_a_warning_is_shown_until_it_is_dismissed_and_stays_in_the_events(make):
    session = make(judge=lambda completions: [1.0] * len(completions), max_new_tokens=1)
    session.run(12)
    board, warning = widgets.events(session), session.events.query("kind == 'warning'").iloc[-1]
    assert warning.message in text(board, "warnings")
    click(board, "warnings", "dismiss", f"{warning.step} {warning['name']}")
    assert warning.message not in text(board, "warnings") and warning.message in text(board, "events")


def test_the_labelling_panel_appears_when_the_judge_becomes_a_person(make):
    session = make()
    board = session.dashboard()
    assert text(board, "labelling") == ""
    with pytest.raises(ConfigError, match="HumanJudge"):
        widgets.labelling(session)
    session.set(judge=HumanJudge("Which is kinder?"))
    until(lambda: "Which is kinder?" in text(board, "labelling"))


def test_a_panel_refuses_what_is_no_session(make):
    with pytest.raises(ConfigError, match="one per argument"):
        make().dashboard([make()])
    assert isinstance(widgets.curves(make()), Dashboard)


def test_a_report_replaces_only_a_report(make, tmp_path):
    session, theirs = make(), tmp_path / "index.html"
    theirs.write_text("<p>mine</p>")
    for path in (theirs, tmp_path, theirs / "report.html"):
        with pytest.raises(StorageError):
            session.report(path)
    session.report(tmp_path / "report.html")
    session.step()
    assert "at step 1" in session.report(tmp_path / "report.html").read_text()
    assert theirs.read_text() == "<p>mine</p>" and len(list(tmp_path.iterdir())) == 2


def test_save_asks_for_a_folder_when_the_run_has_none(make, tmp_path):
    session = make()
    session.step()
    board = widgets.controls(session)
    for act, value in [("save", ""), ("folder", tmp_path / "kept"), ("save", "")]:
        click(board, "controls", act, value)
    settle(board)
    assert "Saved to" in text(board, "controls") and list((tmp_path / "kept").glob("**/*.safetensors"))


def test_a_closed_session_can_still_be_read(make, tmp_path):
    session = make(eval_dataset=HELD_OUT, eval_steps=1)
    session.run(2)
    session.close()
    board = session.dashboard()
    click(board, "step", "step", 1)
    assert "4 prompts at step 1" in text(board, "pairs")
    assert "odpo-error" not in "".join(getattr(board, f"_{part}")["html"] for part in board._slots)
    assert "No comparison: This session is closed" in session.report(tmp_path / "report.html").read_text()
