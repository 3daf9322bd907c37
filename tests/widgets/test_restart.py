import pytest
from playwright.sync_api import expect

from tests.widgets.lab import browser, notebook

pytestmark = pytest.mark.browser
expect.set_options(timeout=60_000)

CELL = """
from odpo_kit import HumanJudge
from tests import tiny

prompts = [*tiny.PROMPTS, "We saw", "So"]
session = tiny.session(dataset=prompts, judge=HumanJudge(), output_dir="labelled", resume=True, max_steps=3)
session.start()
session.dashboard()
"""
FOUND = """(
    session.judge.to_frame().to_dict("records"),
    session.history.fillna(-1).to_dict("records"),
    sum(weight.sum().item() for weight in session.model.parameters()),
)"""


def label(board, choices, waiting=4):
    panel = board.locator("[data-panel=labelling]")
    for choice in choices:
        expect(panel).to_contain_text(f"{waiting} to go")
        panel.get_by_role("button", name=choice).click()
        waiting = waiting - 1 or 4
    return panel


def test_labels_and_steps_outlive_a_kernel_that_is_killed_with_no_save(chromium, tmp_path):
    with browser(chromium) as launched, notebook(launched, tmp_path) as lab:
        board = lab.show(CELL)
        panel = label(board, ["Left", "Right", "Tie", "Left", "Right", "Right", "Left", "Skip", "Left"])
        expect(panel).to_contain_text("3 to go · 9 done")
        expect(panel).to_contain_text("On disk in labelled/labels.jsonl")
        before = lab.python(value=FOUND)
        assert (len(before[0]), len(before[1])) == (9, 2)

        first_kernel = lab.python("import atexit, os; atexit._clear()", "os.getpid()")  # so that it saves nothing
        lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        expect(board.get_by_role("status")).to_have_text("disconnected")
        lab.ready()
        assert lab.python("import os", "os.getpid()") != first_kernel
        assert not list((tmp_path / "work" / "labelled").glob("checkpoint-*"))

        board = lab.show(CELL)
        expect(board.locator("[data-panel=labelling]")).to_contain_text("3 to go · 9 done")
        assert lab.python(value=FOUND) == before
        label(board, ["Right", "Left", "Left"], waiting=3)
        expect(board.get_by_role("status")).to_have_text("idle")
        assert lab.python(value="session.global_step, len(session.judge.to_frame())") == (3, 12)
