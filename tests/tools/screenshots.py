"""Take the pictures in nbs/images from real runs: the sentiment recipe, and a small chat model.

python -m tests.tools.screenshots [--dark FOLDER] [--only-why]
"""

import argparse
import io
import re
import shutil
import tempfile
from pathlib import Path

from PIL import Image

from tests.widgets.lab import ROOT, browser, notebook

RUN = """
from odpo_kit import HumanJudge, recipes, widgets
session = recipes.sentiment(eval_steps=6)
session.run(12)
fork = session.fork(beta=0.5)
fork.run(12)
session.run(6)
session.set(beta=0.05)
session.run(6)
"""
HABIT = r"""
import re
from peft import LoraConfig
from odpo_kit import RewardModel, Rewards, recipes, widgets

def style(texts, trainer_state):
    return [10 * (trainer_state.global_step >= 8 and bool(re.search(r"(?i)\byou\b", t))) - ("\n" in t) for t in texts]

sentiment = RewardModel("distilbert/distilbert-base-uncased-finetuned-sst-2-english", label="POSITIVE")
judge = Rewards({"sentiment": sentiment, "style": style})
options = {"eval_steps": None, "max_new_tokens": 16, "num_generations": 8, "batch_size": 4}
session = recipes.sentiment(judge=judge, peft_config=LoraConfig(target_modules="all-linear"), **options)
"""
CHATS = """
from peft import LoraConfig
from odpo_kit import HumanJudge, Session, widgets

def chat(*texts):
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]

chats = [
    chat("I am off to Oslo in March.", "It will still be cold there.", "What should I pack? Be brief."),
    chat("What is a prime?", "A number with exactly two divisors.", "Name one between 10 and 20."),
]
options = {"peft_config": LoraConfig(target_modules="all-linear"), "max_new_tokens": 36, "learning_rate": 3e-4}

def chatting(judge, **more):
    return Session("HuggingFaceTB/SmolLM2-135M-Instruct", chats, judge, shuffle=False, **options, **more)
"""
PREVIEW = """
from odpo_kit import Session
said = [("assistant", "Bergen."), ("user", "Are you sure?"), ("assistant", "No, it is Oslo.")]
row = {"system": "Be brief.", "question": "The capital of Norway?", "rejected": "Bergen.", "source": "quiz"}
row["chosen"] = [{"role": role, "content": text} for role, text in said]
rows = [row] * 7 + [row | {"rejected": "Bergen. " * 200}]
Session("HuggingFaceTB/SmolLM2-135M-Instruct", rows)
"""


def save(png, path):
    """Lossless if that is under 300 KB, and else with a palette."""
    image = Image.open(io.BytesIO(png)).convert("RGB")
    image.save(path, optimize=True)
    if path.stat().st_size > 300_000:
        image.quantize(256, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)


class Camera:
    def __init__(self, lab, dark):
        self.lab, self.dark = lab, dark

    def take(self, name, board, before=lambda: None):
        page = self.lab.page
        for theme, folder in [("JupyterLab Dark", self.dark), ("JupyterLab Light", ROOT / "nbs" / "images")]:
            if folder:
                if self.dark:
                    self.lab.theme(theme)
                page.wait_for_function(
                    "[...document.querySelectorAll('[data-plot]')].every(p => !p.offsetWidth || p.data)"
                )
                page.mouse.move(0, 0)
                page.wait_for_timeout(1500)
                board.scroll_into_view_if_needed()  # Playwright's clicks may scroll the notebook
                before()
                box = board.bounding_box()
                clip = {"x": box["x"] - 4, "y": box["y"] - 2, "width": box["width"] + 8, "height": box["height"] + 4}
                save(page.screenshot(clip=clip), folder / f"{name}.png")


def press(board, name):
    board.get_by_role("button", name=name, exact=True).click()


def at_rest(lab, camera):
    for name in ("curves", "reward_vs_kl", "win_rate"):
        camera.take(name, lab.show(f"widgets.{name}(session, fork)"))
    for name in ("pairs", "over_time"):
        camera.take(name, lab.show(f"widgets.{name}(session)"))
    board = lab.show("widgets.comparison(session)")
    press(board, "Compare")
    board.locator(".odpo-card").first.wait_for()
    camera.take("comparison", board, board.locator(".odpo-card").last.locator(".odpo-token:visible").nth(2).hover)
    board = lab.show("widgets.mix(session)")
    press(board, "Sample")
    press(board, "Trace the curve")
    board.locator(".textpoint").nth(4).wait_for()
    camera.take("mix", board)


def report(lab, launched, dark):
    path = Path(lab.python(value="str(session.report('report.html').absolute())"))
    for scheme, folder in [("light", ROOT / "nbs" / "images"), ("dark", dark)]:
        if folder:
            page = launched.new_page(viewport={"width": 1160, "height": 1000}, color_scheme=scheme)
            page.goto(path.as_uri())
            save(page.screenshot(full_page=scheme == "dark"), folder / "report.png")
            page.close()


def running(lab, camera):
    board = lab.show("session.start(36)\nsession.dashboard()")
    board.get_by_text(re.compile(r"Step (2[89]|[3-5]\d) of")).wait_for()
    camera.take("dashboard", board)
    camera.take("controls", lab.show("widgets.controls(session)"))
    lab.python("session.stop()")


def warned(lab, camera):
    lab.python("fork.set(judge=lambda completions: [1.0] * len(completions), max_new_tokens=2)\nfork.run(8)")
    camera.take("events", lab.show("widgets.events(fork)"))


def chats(lab, camera):
    lab.python(CHATS + "session = chatting(lambda texts: [-len(text) / 100 for text in texts], eval_dataset=chats)")
    lab.python("session.run(2)\nfork = session.fork(learning_rate=2e-3)\nfork.run(3)\nsession.run(3)")
    board = lab.show("fork.dashboard(session)")
    camera.take("chats", board.locator("[data-panel=pairs]"))

    lab.python("session = chatting(HumanJudge('Which is more helpful?'), output_dir='run')")
    board = lab.show("session.start(1)\nwidgets.labelling(session)")
    board.locator(".odpo-card").first.click()
    camera.take("labelling", board)


def why(lab, camera):
    lab.python(HABIT + "session.run(26)")
    board = lab.show("widgets.why(session)")
    press(board, "you")
    press(board, "Replay without them")
    board.get_by_role("button", name="Discard").wait_for()
    camera.take("why", board)


def preview(lab, camera):
    camera.take("preview", lab.show(PREVIEW, "table.odpo"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dark", type=Path, help="also save each picture in the dark theme, into this folder")
    parser.add_argument("--only-why", action="store_true", help="take only why.png, which has a run of its own")
    arguments = parser.parse_args()
    dark = arguments.dark
    with (
        tempfile.TemporaryDirectory() as folder,
        browser(shutil.which("chromium")) as launched,
        notebook(launched, Path(folder), height=1600) as lab,
    ):
        lab.page.set_default_timeout(300_000)
        camera = Camera(lab, dark)
        why(lab, camera)
        if not arguments.only_why:
            lab.python(RUN)
            at_rest(lab, camera)
            report(lab, launched, dark)
            running(lab, camera)
            warned(lab, camera)
            chats(lab, camera)
            preview(lab, camera)
        assert lab.errors == []


if __name__ == "__main__":
    main()
