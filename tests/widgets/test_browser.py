import json
import re

import pytest
from playwright.sync_api import expect

from tests import tiny
from tests.widgets.conftest import SETUP
from tests.widgets.lab import notebook
from tests.widgets.page import enter, hover_text, press, wait_for_points

pytestmark = pytest.mark.browser

HOSTILE = '</script></textarea><script>window.hacked=1</script><img src=x onerror="window.hacked=1"> $x$ =1+1'


def test_a_run_is_started_watched_paused_edited_compared_and_resumed(lab):
    watch_and_steer(lab)


def test_the_same_in_notebook_7(launched, tmp_path):
    with notebook(launched, tmp_path, app="notebook") as lab:
        assert lab.page.evaluate("jupyterapp.name") == "Jupyter Notebook"
        lab.python(SETUP)
        lab.errors.clear()  # Notebook logs one of its own as it starts
        watch_and_steer(lab)
        assert lab.errors == []


def watch_and_steer(lab):
    board = lab.show("session = tiny.session(judge=unhurried, eval_dataset=['It is'])\nsession.dashboard()")
    status, reward = board.get_by_role("status"), board.locator("[data-plot='objective/scores by step']")
    enter(board, "Steps", "5000")
    press(board, "Run")
    wait_for_points(lab.page, reward, wait_for_points(lab.page, reward, 1) + 1)

    press(board, "Pause")
    expect(status).to_have_text("paused")
    step = lab.python(value="session.global_step")
    assert wait_for_points(lab.page, reward, step) == step

    enter(board, "β", "-1")
    expect(board.get_by_role("alert")).to_contain_text("beta must be a number of at least 0")
    expect(board.get_by_label("β")).to_have_value("-1")
    enter(board, "β", "0.02")
    expect(board).to_contain_text("β set to 0.02")

    board.get_by_role("tab", name="Policy against reference").click()
    enter(board.locator("[data-panel=comparison]"), "Prompt", "The music is")
    panel = board.locator("[data-panel=comparison]")
    expect(panel.locator(".odpo-prompt")).to_have_text("The music is")
    wanted = lab.python(value="session.compare(['The music is']).to_frame().iloc[0][['reference', 'policy']].tolist()")
    for shown, text in zip(panel.locator(".odpo-text").all_text_contents(), wanted, strict=True):
        assert re.findall(r"[!-~]", shown.removesuffix("<|end|>")) == re.findall(r"[!-~]", text)
    panel.locator(".odpo-token:visible").first.hover()
    expect(board.locator(".odpo-tip")).to_contain_text(re.compile(r"policy \S+, reference \S+"))

    press(board, "One step")
    expect(board.locator(".odpo-step").first).to_contain_text(f"Step {step + 1} ")
    expect(status).to_have_text("paused")
    press(board, "Resume")
    wait_for_points(lab.page, reward, step + 3)
    press(board, "Stop")
    expect(status).to_have_text("idle")
    betas = lab.python(value="session.history.dropna(subset='loss').beta.tolist()")
    assert set(betas[:step]) == {0.1} and set(betas[step:]) == {0.02}


def test_a_person_labels_a_batch_by_mouse_and_keys_and_the_step_finishes(lab):
    board = lab.show("session = tiny.session(judge=HumanJudge(), output_dir='labelled')\nsession.dashboard()")
    panel = board.locator("[data-panel=labelling]")
    press(board, "One step")
    expect(board.get_by_role("status")).to_have_text("waiting for you")
    expect(panel).to_contain_text("4 to go")
    press(panel, "Right →")
    for key, left in [("u", 3), ("ArrowLeft", 4), ("ArrowRight", 3), ("t", 2), ("s", 1)]:
        expect(panel).to_contain_text(f"{left} to go")
        expect(panel.get_by_role("button", name="Left")).to_be_enabled()
        lab.page.keyboard.press(key)
    expect(board.locator(".odpo-step").first).to_have_text("Step 1")

    labels = lab.python(value="session.judge.to_frame().to_dict('records')")
    assert [label["choice"] for label in labels] == ["left", "right", "tie", "skip"]
    chosen = lab.python(value="session.completions.query('role == \"chosen\"').completion.tolist()")
    assert chosen == [labels[0]["left"], labels[1]["right"]]
    counts = lab.python(value="session.history.iloc[-1][['pairs/used', 'pairs/tied', 'pairs/failed']].tolist()")
    assert counts == [2, 1, 1]
    stored = lab.python(value="open('labelled/labels.jsonl').readlines()")
    assert [json.loads(line)["choice"] for line in stored] == ["right", None, "left", "right", "tie", "skip"]


HOSTILE_RUN = f"""
session = tiny.session(dataset=[{HOSTILE!r}], eval_dataset=[{HOSTILE!r}], eval_steps=1)
session.step()
session._log.event(1, "edit", "judge", {HOSTILE!r})
session._log.event(1, "warning", "odd", {HOSTILE!r})
session.update(session.make_pairs([dict(prompt={HOSTILE!r}, chosen={HOSTILE!r}, rejected="$y$ <b>no</b>")]))
"""


def assert_only_text(page, root):
    assert page.evaluate("window.hacked") is None
    assert root.locator("img, script, mjx-container, .MathJax").count() == 0
    plot = root.locator("[data-plot='loss by step']")
    wait_for_points(page, plot, 2)
    expect(hover_text(page, plot, ".subplot.xy2 .point, .overplot .xy2 .point")).to_contain_text(HOSTILE)


def test_hostile_text_stays_text_in_every_panel_and_hover_label(lab):
    board = lab.show(HOSTILE_RUN + "session.dashboard()")
    expect(board.locator("[data-panel=warnings]")).to_contain_text(HOSTILE)
    expect(board.locator("[data-panel=pairs] .odpo-text").first).to_contain_text(HOSTILE)
    for tab in ("Policy against reference", "One prompt over the run", "Mix", "Events"):
        board.get_by_role("tab", name=tab).click()
        expect(board.locator(f"section[aria-label='{tab}'] :is(.odpo-prompt, .odpo-lines)").first).to_contain_text(
            HOSTILE
        )
    expect(board.locator("[data-panel=comparison] textarea")).to_have_value(HOSTILE)
    assert_only_text(lab.page, board)


OWN_PANEL = f"""
import plotly.express as px

class Mine(widgets.Panel):
    def draw(self, session):
        frame = session.monitor.log.completions(session.global_step)
        chart = px.line(session.history, x="step", y="loss", title={HOSTILE!r})
        buttons = [self.button("Cool down", lambda session: session.set(temperature=0.5)), self.button("Fail", abs)]
        return [frame.prompt[0], [frame[["role", "completion"]], chart], buttons]

widgets.dashboard(session, panels=[Mine])
"""


def test_a_panel_of_ones_own_draws_text_a_table_and_a_live_chart_and_its_buttons_work(lab):
    board = lab.show(HOSTILE_RUN + OWN_PANEL)
    panel = board.get_by_role("region", name="Mine")
    expect(panel.locator(".odpo-text")).to_have_text(HOSTILE)
    expect(panel.locator("table")).to_contain_text("$y$ <b>no</b>")
    panel.scroll_into_view_if_needed()
    expect(panel.locator(".gtitle")).to_contain_text("<img src=x")
    press(panel, "Cool down")
    expect(board.get_by_label("Temperature")).to_have_value("0.5")
    press(panel, "Fail")
    expect(panel.get_by_role("alert")).to_contain_text("TypeError")
    press(board, "One step")
    expect(panel.locator(".scatterlayer .js-line")).to_have_attribute("d", re.compile("M[^L]*L[^L]*L"))
    assert lab.page.evaluate("window.hacked") is None
    assert board.locator("img, script, mjx-container, .MathJax").count() == 0


def test_curves_grow_under_a_blocking_run_and_survive_a_reload(lab):
    board = lab.show("session = tiny.session(judge=unhurried)\ndisplay(session.dashboard())\n_ = session.run(5)")
    reward = board.locator("[data-plot='objective/scores by step']")
    wait_for_points(lab.page, reward, 5)
    lab.ready()
    lab.page.evaluate("jupyterapp.commands.execute('docmanager:save')")
    lab.page.reload()
    assert wait_for_points(lab.page, reward, 5) == 5
    press(board, "One step")
    wait_for_points(lab.page, reward, 6)

    hover_text(lab.page, reward, ".point >> nth=1")
    lab.page.mouse.down()
    lab.page.mouse.up()
    expect(board.locator("[data-panel=pairs]")).to_contain_text(re.compile("prompts at step [1-5]"))


def test_a_click_on_a_point_counts_though_the_chart_is_redrawn_under_it(lab):
    board = lab.show("session = tiny.session()\n_ = session.run(5)\nsession.dashboard()")
    reward = board.locator("[data-plot='objective/scores by step']")
    wait_for_points(lab.page, reward, 5)
    label = hover_text(lab.page, reward, ".point >> nth=1")
    expect(label).not_to_be_empty()

    lab.page.mouse.down()
    reward.evaluate("async plot => { await (await odpoPlotly).redraw(plot); }")
    lab.page.mouse.up()
    expect(board.locator("[data-panel=pairs]")).to_contain_text("prompts at step 2")

    lab.page.mouse.move(0, 0)
    expect(label).to_be_empty()


def test_a_habit_leads_to_its_pairs_and_to_a_replay_that_is_drawn_over_the_run(lab):
    board = lab.show("session = with_a_habit()\nsession.dashboard()")
    board.get_by_role("tab", name="Why").click()
    panel = board.get_by_role("region", name="Why")
    panel.get_by_role("button", name="was", exact=True).press("Enter")
    expect(panel.locator(".odpo-group").first).to_contain_text(re.compile(r"share \+.*was", re.DOTALL))
    press(panel, "Replay without them")
    expect(panel.locator(".odpo-proof")).to_contain_text("of the change is undone")

    plot = panel.locator("[data-plot='log-prob']")
    plot.scroll_into_view_if_needed()
    ends = "plot => Object.fromEntries((plot.data ?? []).map(trace => [trace.name, trace.y.at(-1)]))"
    lab.page.wait_for_function(f"plot => 'replay' in ({ends})(plot)", arg=plot.element_handle())
    drawn = plot.evaluate(ends)
    lab.python("trace = session.trace(session.habits().set_index('phrase').pattern['was'])")
    wanted = lab.python(value="[each.follow(trace).value.tolist()[-1] for each in session.dashboard().sessions]")
    assert [drawn["run"], drawn["replay"]] == pytest.approx(wanted) and drawn["replay"] < drawn["run"]
    expect(board.locator("button[data-action=focus]")).to_have_count(2)


def test_selected_words_outlast_a_step_and_are_traced_only_on_request(lab):
    board = lab.show(HOSTILE_RUN + "session.dashboard()")
    pairs = board.locator("[data-panel=pairs]")
    ask = board.get_by_role("button", name="Why?")
    pairs.scroll_into_view_if_needed()
    box = pairs.locator(".odpo-text").first.locator(".odpo-token").nth(3).bounding_box()
    lab.page.mouse.move(box["x"] + 1, box["y"] + box["height"] / 2)
    lab.page.mouse.down()
    lab.page.mouse.move(box["x"] + 25, box["y"] + box["height"] / 2)
    lab.page.mouse.up()
    expect(ask).to_be_visible()
    selected = lab.page.evaluate("getSelection().toString()")
    assert selected in "script" and selected != "script"

    lab.python("session.step()")
    expect(board.locator(".odpo-step").first).to_have_text("Step 3")
    lab.python("session.dashboard()._refresh(force=True)")
    expect(pairs).to_contain_text("at step 2")
    assert lab.page.evaluate("getSelection().toString()") == selected

    ask.click()
    panel = board.get_by_role("region", name="Why")
    expect(panel).to_contain_text("Why “script”?")
    enter(panel, "Words", HOSTILE)
    expect(panel).to_contain_text(f"Why “{HOSTILE}”?")
    assert board.locator("img, script, mjx-container, .MathJax").count() == 0
    board.get_by_role("tab", name="Pairs").click()
    expect(pairs).to_contain_text("at step 3")


def test_the_report_opens_with_no_network_and_keeps_hostile_text_as_text(launched, tmp_path):
    made = {"tiny": tiny}
    exec(HOSTILE_RUN, made)
    path = made["session"].report(tmp_path / "report.html")
    page, problems = launched.new_page(offline=True), []
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))
    page.goto(path.as_uri())

    main = page.locator("main")
    for title in ("Policy against reference", "One prompt over the run", "Sample pairs", "Events"):
        expect(main.locator("section", has=page.get_by_role("heading", name=title))).to_contain_text(HOSTILE)
    expect(main.locator("section").last).to_contain_text("learning_rate0.001")
    wait_for_points(page, main.locator("[data-plot='eval_win_rate by step']"), 2)
    assert_only_text(page, main)
    assert problems == []
    page.close()
