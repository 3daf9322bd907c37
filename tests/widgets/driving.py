"""Working a dashboard with no browser."""

import html
import re
import threading
import time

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
