"""What the panels say, where no browser is needed to see it."""

import html
import logging
import re
import warnings

import pytest

from odpo_kit import HumanJudge, Session, attach, load_runs, sweep, widgets
from odpo_kit.debugging._blame import shaded
from odpo_kit.errors import OdpoWarning
from odpo_kit.records._results import compared
from tests import tiny
from tests.losses import baselines
from tests.widgets.driving import click, settle, text, until

pytestmark = pytest.mark.slow

CHAT = [
    {"role": "user", "content": "The movie?"},
    {"role": "assistant", "content": "It was good."},
    {"role": "user", "content": "And the music?"},
]
LONG = "The movie was long. " * 40


def test_a_report_on_chats_with_no_held_out_set_asks_with_the_messages(make, tmp_path, monkeypatch):
    session = make(dataset=[{"prompt": CHAT, "system": "Be brief."}])
    session.step()
    results = []
    compare = session.compare
    monkeypatch.setattr(session, "compare", lambda rows: results.append(compare(rows)) or results[-1])
    page = session.report(tmp_path / "run.html").read_text()

    ((prompt, _, _),) = compared(results[0])
    whole = [{"role": "system", "content": "Be brief."}, *CHAT]
    assert prompt.ids == session.tokenizer.apply_chat_template(whole, add_generation_prompt=True)["input_ids"]
    assert page.count("2 earlier turns") == 2 and "assistant: It was" not in page


def test_chats_and_cuts_outlast_a_checkpoint_and_a_replay_and_stay_out_of_the_users_frames(make, tmp_path):
    chat = [{"role": "user", "content": LONG}, *CHAT[1:]]
    options = dict(dataset=[chat], eval_dataset=[CHAT], judge=tiny.letters)
    with warnings.catch_warnings(action="ignore"):
        session = make(**options, eval_steps=1, max_length=60, output_dir=tmp_path)
        session.run(2)
        replayed = session.replay(without=session.trace(".").pairs.head(0))
        runs = [session, attach(tmp_path), Session.load(session.save(), **options), replayed]
    for run in runs:
        board = run.dashboard()
        earlier, _, read = text(board, "pairs").partition("What the model read")
        assert "2 earlier turns" in earlier and "And the music?" in read and "was long" not in read
        assert not {"prompt_messages", "prompt_read"} & {*run.completions, *run.evaluations}
        board.close()
    assert "2 earlier turns" in text(widgets.over_time(session), "over_time")


def test_an_attached_run_compares_a_chat_as_a_chat_and_as_its_evaluation_did(make, tmp_path):
    held_out = [{"prompt": CHAT[:1], "system": "So."}, {"prompt": CHAT, "system": "Be brief."}]
    session = make(dataset=[CHAT], eval_dataset=held_out, output_dir=tmp_path)
    session.step()
    run = attach(tmp_path)
    result = run.compare([run.monitor.held_out()[1]]).to_frame()
    assert result.prompt[0] == CHAT and result.policy[0] == session.evaluate().to_frame().policy[1]


def test_a_held_out_prompt_gets_the_same_sample_in_compare_as_in_the_evaluation(make):
    session = make(eval_dataset={"near": ["It is", "I found it"], "far": ["A", "So", "We"]}, eval_steps=1)
    session.step()
    evaluated = session.evaluations.query("step == 1")
    alone = [session.compare(prompt).to_frame().iloc[0] for prompt in evaluated.prompt]
    for side in ("policy", "reference"):
        assert [each[side] for each in alone] == list(evaluated[side])
    assert session.compare(["We"] * 3).to_frame().policy.nunique() == 3

    board = widgets.comparison(session)
    click(board, "comparison", "move", 1)
    settle(board)
    assert evaluated.policy.iloc[1] in text(board, "comparison")


@pytest.mark.parametrize("panel", ["comparison", "mix"])
def test_looking_at_a_long_prompt_leaves_no_trace_and_hides_no_later_warning(make, panel):
    session = make(dataset=["It is", LONG], shuffle=False, batch_size=1, max_length=60, eval_dataset=[LONG])
    board = session.dashboard()
    with warnings.catch_warnings(action="error", category=OdpoWarning):
        click(board, panel, "type", LONG + "So")
        click(board, panel, "ask")
        settle(board)
    assert "Cut to fit" in text(board, panel) and "max_length" in text(board, panel)
    with pytest.warns(OdpoWarning, match="max_length"):
        session.compare(LONG)
    assert session.events.empty

    with pytest.warns(OdpoWarning, match="max_length"):
        session.run(2)
    assert list(session.events.name) == ["truncated"]


def test_a_character_of_several_tokens_has_their_figures_together(make):
    session = make(dataset=[dict(prompt="It is", chosen="龍", rejected=" bad")], judge=None, learning_rate=0.01)
    session.step()
    tokens = session.step().scores.tokens().query("role == 'chosen'").iloc[:3]
    assert list(tokens.token) == ["", "", "龍"]
    assert f'log ratio {tokens.log_ratio.sum():+.2f} (3 tokens)">龍<' in widgets.pairs(session)._pairs["html"]
    assert 'share -2 (2 tokens)">龍<' in shaded(["", "龍"], [-3.0, 1.0], 3)


def test_a_person_sees_which_answers_were_cut_off(make):
    session = make(judge=HumanJudge(), dataset=["It is"], stop_strings=["e"], max_new_tokens=8, seed=4)
    finished = session.sample().to_frame().finished
    assert sorted(finished) == [False, True]
    session.start(1)
    until(lambda: session.status == "waiting")
    assert widgets.labelling(session)._labelling["html"].count('"odpo-cut"') == 1


def test_a_title_says_when_its_number_is_from_an_earlier_step(make):
    session = make()
    loss = session.step().metrics["loss"]
    board = widgets.curves(session)
    assert f"Loss{loss:.3g}" in text(board, "curves") and "at step" not in text(board, "curves")
    session.set(judge=lambda completions: [1.0] * len(completions))
    session.step()
    settle(board)
    assert f"Loss{loss:.3g} at step 1" in text(board, "curves") and "Reward1KL" in text(board, "curves")


def test_two_close_scores_read_differently(make):
    session = make(dataset=["It is"], judge=lambda completions: [22.04, 21.96])
    session.step()
    assert re.findall("score <b>(.*?)<", widgets.pairs(session)._pairs["html"]) == ["22.04", "21.96"]


def test_a_search_with_hits_in_one_step_names_it_and_opens_the_fold_that_has_them(make):
    session = make(dataset=[CHAT[2:], CHAT, CHAT[2:]], shuffle=False, batch_size=1)
    session.run(3)
    board = widgets.pairs(session)
    click(board, "pairs", "search", "it was GOOD")
    click(board, "pairs", "everywhere", "on")
    until(lambda: "1 prompt in steps 1 to 3" in text(board, "pairs"))
    assert "step 2 · row 1" in text(board, "pairs") and re.search("<details[^>]* open=", board._pairs["html"])


def test_an_answer_from_an_abandoned_line_is_taken_off_the_screen(make):
    session = make(eval_dataset=["It is"])
    session.run(2)
    board = session.dashboard()
    for panel in ("comparison", "mix"):
        click(board, panel, "ask")
    settle(board)
    assert "at step 2" in text(board, "comparison") and board._mix["figures"]
    session.rewind(1)
    settle(board)
    assert "at step 2" not in text(board, "comparison") + text(board, "mix") and not board._mix["figures"]


@pytest.mark.parametrize(
    ("options", "words", "given"),
    [
        (dict(judge=None, dataset=baselines.PAIRS, eval_dataset=baselines.PAIRS, eval_steps=1), "a judge", "eval_"),
        (dict(eval_dataset=["It is"]), "eval_steps", "eval_dataset"),
        (dict(eval_dataset=["It is"], eval_steps=5), "at step 5", "eval_"),
        (dict(judge=HumanJudge()), "A person cannot", "eval_"),
    ],
)
def test_a_win_rate_panel_asks_only_for_what_is_missing(make, options, words, given):
    session = make(**options)
    for name in ("win_rate", "over_time"):
        shown = text(getattr(widgets, name)(session), name)
        assert words in shown and given not in shown


@pytest.mark.parametrize("loss", ["orpo", "kto", "sft"])
def test_pairs_with_no_reference_and_examples_are_sorted(make, loss):
    rows = baselines.PAIRS if loss == "orpo" else baselines.CASES[loss]["dataset"]
    session = make(judge=None, dataset=rows, loss_type=loss, batch_size=len(rows), learning_rate=0.01)
    session.step()
    tokens = session.step().scores.tokens()
    by_side = tokens.groupby(["pair", "role"])
    values = (by_side.log_ratio.sum() if loss == "kto" else by_side.logp.mean()).unstack(fill_value=0)
    wanted = (values["chosen"] - values.get("rejected", 0)).sort_values().index
    prompts = session.completions.query("step == 2").groupby("prompt_index").prompt.first()

    board = widgets.pairs(session)
    click(board, "pairs", "order", "smallest")
    shown = [html.unescape(found) for found in re.findall('"odpo-prompt">(.*?)</div>', board._pairs["html"])]
    assert shown == list(prompts[wanted]) != list(prompts)


def test_an_edit_that_the_session_itself_refuses_holds_back_the_run(make, monkeypatch):
    session = make()
    board = widgets.controls(session)
    monkeypatch.setattr(session, "set", lambda **options: 1 / 0)
    click(board, "controls", "beta", "0.5")
    click(board, "controls", "run")
    settle(board)
    assert (session.status, session.global_step, board._controls["refused"]) == ("idle", 0, {"beta": "0.5"})
    click(board, "controls", "revert")
    click(board, "controls", "step")
    until(lambda: session.global_step == 1)


@pytest.mark.parametrize("is_on_screen", [True, False])
def test_a_failure_is_printed_only_if_no_controls_show_it(make, capsys, monkeypatch, is_on_screen):
    monkeypatch.setattr(logging.getLogger("odpo_kit"), "propagate", False)  # as in a notebook, there is no handler
    monkeypatch.setattr(logging.getLogger("odpo_kit"), "handlers", [])
    session = make(judge=lambda completions: 1 / 0)
    board = widgets.controls(session)
    if is_on_screen:
        click(board, "", "shown")
    click(board, "controls", "run")
    until(lambda: session.status == "failed")
    assert ("ZeroDivisionError" in capsys.readouterr().err) != is_on_screen


def test_a_fork_outlives_the_discarded_fork_that_it_came_from(make):
    session = make()
    session.run(2)
    board = session.dashboard()
    for step in (2, 1):
        click(board, "step", "fork", step)
        settle(board)
    click(board, "", "focus", 1)
    click(board, "step", "discard")
    settle(board)
    assert [each.monitor.label for each in board.sessions] == ["run", "fork 1.1 (step=1)"]


def test_compare_shows_the_parents_completion_beside_the_forks(make):
    session = make(learning_rate=0.05)
    session.run(2)
    fork = session.fork(step=1)
    board = widgets.dashboard(fork, session)
    click(board, "comparison", "type", "It is")
    click(board, "comparison", "ask")
    settle(board)
    ours, _, theirs = text(board, "comparison").partition("run, at step 2")
    assert (
        fork.compare("It is").to_frame().policy[0] in ours and session.compare("It is").to_frame().policy[0] in theirs
    )


def test_a_sweep_opens_as_one_dashboard(tmp_path):
    def make(**options):
        return tiny.session(eval_dataset=["It is"], eval_steps=1, **options)

    runs = sweep(make, tmp_path, steps=2, beta=[0.1, 0.5], seed=[0, 1, 2, 3])
    for each in (runs, load_runs(tmp_path)):
        board = each.dashboard()
        assert board is each.dashboard()
        click(board, "curves", "smooth", 0)
        lines = [trace for trace in board._curves["figures"]["loss by step"]["data"] if "hovertemplate" in trace]
        assert [trace["y"] for trace in reversed(lines)] == [list(run.history.loss.dropna()) for run in runs.values()]
        assert len({trace["line"]["color"] for trace in lines}) == 2

        name = list(runs)[5]
        click(board, "", "focus", "5 1")
        for panel in board._slots:
            click(board, panel, "open")
        settle(board)
        written = attach(tmp_path / name).completions.query("step == 1").completion
        assert name in text(board, "pairs") and all(completion in text(board, "pairs") for completion in written)
        assert "step 2" in text(board, "over_time") and "ended" in text(board, "controls")
        assert "odpo-error" not in "".join(getattr(board, f"_{panel}")["html"] for panel in board._slots)
