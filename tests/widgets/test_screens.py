"""What goes wrong on real work, in a laptop's window: chats, forks, long texts and slips of the hand."""

import re

import pytest
from playwright.sync_api import expect

from tests.widgets.page import enter, press, wait_for_points

pytestmark = pytest.mark.browser
WINDOW = {"width": 1280, "height": 720}

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "The movie?"},
    {"role": "assistant", "content": "It was good."},
    {"role": "user", "content": "And the music?"},
]
CHAT_RUN = f"session = tiny.session(dataset=[{CHAT}], eval_dataset=[{CHAT}], eval_steps=1)\n_ = session.run(1)\n"
SPY = """
asked = []
compare = session.compare
session.compare = lambda prompts, **options: asked.append(prompts[0]["prompt"]) or compare(prompts, **options)
"""


def panel_of(board, key):
    return board.locator(f"[data-panel={key}]")


def open_tab(board, title):
    board.get_by_role("tab", name=title).click()
    return board.get_by_role("region", name=title)


def click_slowly_twice(page, button):
    """Two clicks too far apart for the browser to call them one, the second on whatever has come to be there."""
    button.hover()
    expect(button).to_be_enabled()
    action, value = button.get_attribute("data-action"), button.get_attribute("value")
    box = button.bounding_box()
    button.evaluate(
        """(button, [x, y, before]) => new Promise((resolve) => {
          const meaning = (element) => `${element.dataset.action} ${element.getAttribute("value")}`;
          new MutationObserver((_, watcher) => {
            if (meaning(document.elementFromPoint(x, y)) === before) return;
            watcher.disconnect();
            setTimeout(() => resolve(document.elementFromPoint(x, y).click()), 400);
          }).observe(button.closest("section"), {subtree: true, attributes: true, childList: true});
          button.click();
        })""",
        [box["x"] + 9, box["y"] + 9, f"{action} {value or 'null'}"],
    )


# Chats


@pytest.mark.parametrize(("tab", "verb"), [("Policy against reference", "Compare"), ("Mix", "Sample")])
def test_an_edited_chat_reaches_the_model_as_messages(lab, tab, verb):
    panel = open_tab(lab.show(CHAT_RUN + SPY + "session.dashboard()"), tab)
    expect(panel.locator(".odpo-prompt")).to_have_text("And the music?")
    panel.get_by_text("3 earlier turns").first.click()
    panel.get_by_label("Message 3", exact=True).fill("It was bad.")
    press(panel, "Add a message")
    panel.get_by_label("Role of message 5").select_option("user")
    box = panel.get_by_label("Message 5", exact=True)
    box.fill("Why")
    box.press("Shift+Enter")
    box.press_sequentially("so?")
    press(panel, "Remove message 4")
    expect(panel.get_by_label("Message 4", exact=True)).to_have_value("Why\nso?")
    press(panel, verb)

    expect(panel.locator(".odpo-prompt")).to_have_text("Why\nso?")
    edited = [*CHAT[:2], {"role": "assistant", "content": "It was bad."}, {"role": "user", "content": "Why\nso?"}]
    assert lab.python(value="asked") == [CHAT, edited]


def test_every_panel_shows_the_last_question_and_folds_the_turns_before_it(lab):
    board = lab.show(CHAT_RUN + "session.dashboard()")
    for tab in ("Pairs", "Policy against reference", "One prompt over the run", "Mix"):
        chat = open_tab(board, tab).locator(".odpo-chat").first
        expect(chat.get_by_text("And the music?")).to_be_visible()
        expect(chat.get_by_text("It was good.")).to_be_hidden()
        chat.get_by_text("3 earlier turns").click()
        expect(chat.locator(".odpo-role:visible")).to_have_text(["system", "user", "assistant", "user"])


def test_text_keeps_its_direction_and_its_lines(lab):
    arabic = "أحب لغة Python كثيرا"
    board = lab.show(
        f"rows = [dict(prompt={arabic!r}, chosen={arabic!r}, rejected='one\\r\\ntwo')]\n"
        "session = tiny.session(dataset=rows, judge=None)\n_ = session.run(1)\nwidgets.pairs(session)"
    )
    ends = """(element) => {
      const nodes = [];
      const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
      while (walker.nextNode()) nodes.push(walker.currentNode);
      return ["أ", "ث", "o", "w"].map((letter) => {
        const node = nodes.find(({data}) => data.includes(letter));
        if (!node) return null;
        const range = document.createRange();
        range.setStart(node, node.data.indexOf(letter));
        range.setEnd(node, node.data.indexOf(letter) + 1);
        return range.getBoundingClientRect().toJSON();
      });
    }"""
    for element in (board.locator(".odpo-prompt"), board.locator(".odpo-text").first):
        first_word, last_word, _, _ = element.evaluate(ends)
        assert first_word["x"] > last_word["x"]
    _, _, one, two = board.locator(".odpo-text").last.evaluate(ends)
    assert 15 < two["y"] - one["y"] < 30


def test_a_cut_answer_is_whole_and_marked_and_a_batch_of_64_has_pages(lab):
    board = lab.show(
        "rows = [dict(prompt=f'Row {n}:', chosen=' good' * 400 + ' THE END', rejected=' bad') for n in range(64)]\n"
        "with __import__('warnings').catch_warnings(action='ignore'):\n"
        "    session = tiny.session(dataset=rows, judge=None, batch_size=64, max_length=40, shuffle=False)\n"
        "    session.step()\n"
        "widgets.pairs(session)"
    )
    chosen, rejected = board.locator(".odpo-card").nth(0), board.locator(".odpo-card").nth(1)
    text = chosen.locator(".odpo-text")
    assert text.text_content() == " good" * 400 + " THE END"
    assert text.evaluate("element => element.scrollHeight <= element.clientHeight")
    expect(chosen.locator(".odpo-cut")).to_be_visible()
    expect(chosen.locator(".odpo-unread")).to_contain_text("THE END")
    expect(rejected.locator(".odpo-cut")).to_have_count(0)

    seen = []
    for first in (1, 17, 33, 49):
        expect(board).to_contain_text(f"{first}–{first + 15} of 64 prompts at step 1")
        assert board.locator(".odpo-list").evaluate("list => list.scrollTop") == 0
        seen += board.locator(".odpo-prompt").all_text_contents()
        board.locator(".odpo-list").evaluate("list => { list.scrollTop = 500; }")
        if first < 49:
            press(board, "Next page")
    assert seen == [f"Row {n}:" for n in range(64)]


def test_tables_are_flush_left_also_without_their_style_sheet(lab):
    lab.python("session = tiny.session()\nstep = session.step()")
    for source in ("step.pairs", "step.pairs.to_frame()"):
        table = lab.show(source, ".jp-OutputArea table")
        lab.page.locator(".jp-OutputArea style").evaluate_all("sheets => sheets.forEach(sheet => sheet.remove())")
        expect(table.locator("td", has_text="The").first).to_have_css("text-align", "left")


# Many runs

TWO_RUNS = """
session = tiny.session()
session.run(2)
fork = session.fork(seed=7, judge=lambda completions: [100 + score for score in tiny.letters(completions)])
session.run(3), fork.run(3)
session.dashboard(fork)
"""


def written(lab, run, step):
    return lab.python(value=f"{run}.monitor.log.completions({step}).score.max().item()")


def test_a_click_on_a_forks_curve_opens_the_forks_pairs_and_every_panel_names_it(lab):
    board = lab.show(TWO_RUNS)
    reward = board.locator("[data-plot='objective/scores by step']")
    wait_for_points(lab.page, reward, 5)
    pairs = panel_of(board, "pairs")
    for trace, name, run in [(1, "fork 1 (seed=7", "fork"), (3, "● run", "session")]:  # each has a faint line too
        reward.scroll_into_view_if_needed()
        box = reward.locator(".scatterlayer .trace").nth(trace).locator(".point").nth(3).bounding_box()
        lab.page.mouse.move(box["x"], box["y"])
        lab.page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        expect(reward.locator(".hoverlayer")).not_to_be_empty()
        lab.page.mouse.down()
        lab.page.mouse.up()
        expect(pairs.locator(".odpo-whose").first).to_contain_text(name)
        expect(pairs).to_contain_text("prompts at step 4")
        own = pairs.locator(".odpo-group > .odpo-cards, .odpo-sides > :first-child")
        scores = [float(score) for score in own.locator(".odpo-card-head b").all_text_contents()]
        assert max(scores) == pytest.approx(written(lab, run, 4), rel=0.01)
        for tab in ("Why", "Policy against reference", "One prompt over the run", "Mix", "Events"):
            expect(open_tab(board, tab).locator(".odpo-whose").first).to_contain_text(name)


def test_a_run_is_forked_and_rewound_at_the_step_in_view_and_read_beside_its_parent(lab):
    board = lab.show("session = tiny.session(learning_rate=0.05)\n_ = session.run(4)\nsession.dashboard()")
    pairs = panel_of(board, "pairs")
    enter(board, "Step", "nan")
    expect(board.get_by_role("alert")).to_have_text("Step must be a whole number of at least 0; got 'nan'.")
    enter(board, "Step", "1")
    press(board, "Fork at step 1")
    expect(board.locator(".odpo-step").first).to_have_text("Step 1")
    enter(board, "Learning rate", "1e-5")
    enter(board, "Steps", "2")
    press(board, "Run")
    expect(pairs).to_contain_text("prompts at step 3")
    expect(pairs.locator(".odpo-sides").first.locator(".odpo-whose")).to_have_text(["■ fork 1 (step=1)", "● run"])
    assert lab.python(value="session.dashboard().sessions[1].history.learning_rate.tolist()") == [0.05, 1e-5, 1e-5]

    board.get_by_label("Selected run").select_option("0")
    pairs.get_by_label("All steps").check()
    expect(pairs).to_contain_text("14 prompts in steps 1 to 4")
    enter(board, "Step", "2")
    expect(pairs.get_by_label("All steps")).not_to_be_checked()
    pairs.get_by_label("All steps").check()
    press(board, "Rewind to step 2")
    expect(board.get_by_role("alertdialog")).to_contain_text("Rewind run from step 4 to step 2?")
    assert lab.python(value="session.global_step") == 4
    press(board, "Rewind")
    expect(pairs).to_contain_text("8 prompts in steps 1 to 2")
    expect(panel_of(board, "step")).to_contain_text("Rewound from step 4 to step 2.")
    assert lab.python(value="[each.global_step for each in session.dashboard().sessions]") == [2, 3]


# Honest state


def test_a_refused_beta_stays_refused_and_nothing_runs(lab):
    board = lab.show(
        "session = tiny.session(judge=unhurried)\nsession.start(999)\nsession.pause()\nsession.dashboard()"
    )
    step = lab.python(value="session.global_step")
    board.get_by_label("β").fill("0,05")
    press(board, "Resume")
    press(board, "One step")
    enter(board, "Temperature", "0.5")
    expect(board).to_contain_text("Temperature set to 0.5")
    expect(board.get_by_role("alert")).to_contain_text("β must be a number")
    expect(board.get_by_label("β")).to_have_value("0,05")
    assert lab.python(value="session.status, session.global_step") == ("paused", step)

    board.get_by_label("β").fill("0.05")
    press(board, "Resume")
    expect(board.get_by_role("alert")).to_have_count(0)
    lab.page.wait_for_function(
        f"counter => parseInt(counter.textContent.slice(5)) > {step}", arg=board.locator(".odpo-step").element_handle()
    )
    assert set(lab.python(value=f"session.history.beta[{step}:].tolist()")) == {0.05}


BRITTLE = """
def brittle(completions, trainer_state):
    return 1 / 0 if trainer_state.global_step == 4 and broken else tiny.letters(completions)

broken = True
session = tiny.session(judge=brittle)
session.dashboard()
"""


def test_a_failed_run_shows_its_error_once_and_resumes_to_its_own_end(lab):
    board = lab.show(BRITTLE)
    enter(board, "Steps", "10")
    press(board, "Run")
    expect(board.get_by_role("alert")).to_contain_text("ZeroDivisionError")
    assert board.locator(".odpo-alert", has_text="ZeroDivisionError").count() == 1
    lab.python("broken = False\nimport sys; sys.stderr.flush()")
    expect(board.get_by_role("button", name="Run", exact=True)).to_have_count(0)
    press(board, "Resume")
    expect(board.get_by_role("status")).to_have_text("idle")
    expect(lab.page.locator(".jp-Notebook .jp-OutputArea")).not_to_contain_text("ZeroDivisionError")
    assert lab.python(value="session.global_step") == 10


DEAF = """
from odpo_kit.widgets._widget import Dashboard
session = tiny.session(judge=unhurried)
board = session.dashboard()
send = board._send
board._send = lambda *given, **named: threading.current_thread().name.startswith("odpo") or send(*given, **named)
board
"""


def test_the_page_lives_where_a_thread_cannot_push(lab):
    board = lab.show(DEAF)
    enter(board, "Steps", "5")
    press(board, "Run")
    assert wait_for_points(lab.page, board.locator("[data-plot='loss by step']"), 5) == 5
    expect(board.get_by_role("status")).to_have_text("idle")


COUNTED = """
session = tiny.session(judge=unhurried)
board = session.dashboard()
questions = []
board.on_msg(lambda widget, message, buffers: questions.append(message["action"] == "poll"))
board
"""


def test_the_page_stops_asking_while_pushes_arrive_and_asks_again_at_rest(lab):
    lab.show(COUNTED)
    lab.python("session.start(10_000)")
    lab.page.wait_for_timeout(3000)
    lab.python("questions.clear()")
    lab.page.wait_for_timeout(5000)
    assert lab.python(value="sum(questions)") <= 1
    lab.python("session.stop()\nquestions.clear()")
    for _ in range(120):
        assert "disconnected" not in lab.page.get_by_role("status").all_inner_texts()
        if lab.python(value="sum(questions)") >= 2:
            return
        lab.page.wait_for_timeout(250)
    pytest.fail("the page never asked again")


def test_a_silent_kernel_is_shown_as_disconnected_until_it_answers_again(lab):
    board = lab.show("session = tiny.session()\nboard = session.dashboard()\nboard")
    lab.python("board._send = lambda *given, **named: None")
    expect(board.get_by_role("status")).to_have_text("disconnected")
    lab.python("del board._send")
    expect(board.get_by_role("status")).to_have_text("idle")
    expect(board.get_by_role("alert")).to_have_count(0)


def test_a_double_click_on_run_does_not_pause(lab):
    board = lab.show("session = tiny.session(judge=unhurried)\nsession.dashboard()")
    enter(board, "Steps", "20")
    click_slowly_twice(lab.page, board.get_by_role("button", name="Run", exact=True))
    expect(board.locator(".odpo-step").first).to_have_text("Step 20")


# Labelling

LONG_CHATS = """
def chat(n):
    turns = [{"role": role, "content": "The movie was long. " * 60} for role in ("user", "assistant") * 5]
    return [*turns, {"role": "user", "content": "Read this.\\n" + "It goes on.\\n" * 80 + f"Question {n}?"}]

session = tiny.session(judge=HumanJudge())
me = session.judge
me._remember_chats([chat(n) for n in range(4)])
try:
    me.judge(list(me._chats), [[f"Start {side}.\\n" + "More.\\n" * 90 for side in "AB"]] * 4)
except Exception:
    pass
session.dashboard()
"""


def test_a_long_chat_fits_the_window_and_a_slip_labels_nothing(lab):
    board = lab.show(LONG_CHATS)
    panel = panel_of(board, "labelling")
    left = panel.get_by_role("button", name="Left")
    answers = panel.locator(".odpo-cards")
    click_slowly_twice(lab.page, left)
    expect(left).to_be_enabled()
    assert lab.python(value="me.to_frame().choice.tolist()") == ["left"]

    for _ in range(3):
        lab.page.keyboard.press("ArrowDown")
    assert answers.evaluate("element => element.scrollTop") > 0
    lab.page.keyboard.press("ArrowRight")
    expect(panel).to_contain_text("2 to go")
    assert lab.python(value="me.to_frame().choice.tolist()") == ["left", "right"]
    assert answers.evaluate("element => element.scrollTop") == 0
    assert answers.bounding_box()["height"] > 150
    expect(panel.locator(".odpo-prompt")).to_contain_text(re.compile(r"Question 2\?$"))
    for part in (panel, left, panel.locator(".odpo-prompt"), panel.locator(".odpo-card-head").first):
        expect(part).to_be_in_viewport(ratio=0.99)

    expect(panel).to_contain_text("Not on disk")
    enter(panel, "Folder", "kept")
    expect(panel).to_contain_text("On disk in kept/labels.jsonl")
    press(panel, "Tie (T)")
    expect(panel).to_contain_text("1 to go")
    again = "tiny.session(judge=HumanJudge(), output_dir='kept').judge.to_frame().choice.tolist()"
    assert lab.python(value=again) == ["left", "right", "tie"]
