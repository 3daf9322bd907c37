"""Working a dashboard with no browser."""

import html
import re
import threading
import time
from types import SimpleNamespace

from odpo_kit.widgets._margins import find
from odpo_kit.widgets._reader import listing
from odpo_kit.widgets._view import View
from tests import tiny


def until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def click(board, panel, action, value=""):
    board._receive({"panel": panel, "action": action, "value": value})


def settle(board):
    until(lambda: not any(slot.panel._tasks.pending() for slot in board._slots.values()))
    board._refresh(force=True)


def text(board, panel):
    return html.unescape(re.sub("<[^>]*>", "", getattr(board, f"_{panel}")["html"]))


def listed(frame):
    """What the Pairs tab makes of the completions of one step."""
    log = SimpleNamespace(stored=lambda name, step: frame)
    return listing(View([SimpleNamespace(monitor=SimpleNamespace(log=log))]), find(frame), slice(None))


class Gate:
    """A reward that holds each step until it is let through."""

    def __init__(self):
        self.reached, self.open = threading.Event(), threading.Event()

    def __call__(self, completions):
        self.reached.set()
        self.open.wait(60)
        return tiny.letters(completions)


def says_was(texts):
    return [text.count(" was") for text in texts]


def with_a_habit(steps=12, **options):
    """A run that has taken to writing "was"."""
    defaults = dict(judge=says_was, learning_rate=1e-2, num_generations=8, batch_size=8, max_new_tokens=12)
    session = tiny.session(**(defaults | options))
    for _ in range(steps):
        session.step()
    return session
