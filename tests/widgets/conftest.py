import re

import pytest

from tests import tiny
from tests.widgets.lab import browser, notebook

SETUP = """
import threading, time
import ipywidgets
from odpo_kit import HumanJudge, widgets
from tests import tiny
from tests.widgets.driving import with_a_habit

def unhurried(completions):
    time.sleep(0.1)
    return tiny.letters(completions)
"""


@pytest.fixture(scope="module")
def launched(chromium):
    with browser(chromium) as made:
        yield made


@pytest.fixture(scope="module")
def shared_lab(launched, tmp_path_factory, request):
    with notebook(launched, tmp_path_factory.mktemp("lab"), **getattr(request.module, "WINDOW", {})) as made:
        made.python(SETUP)
        yield made


@pytest.fixture
def lab(shared_lab):
    yield shared_lab
    shared_lab.python("session.close()")
    shared_lab.clear()
    # A reloaded page fetches every open widget of the kernel, and JupyterLab waits only seconds for them.
    shared_lab.python("ipywidgets.Widget.close_all()")
    errors, shared_lab.errors[:] = list(shared_lab.errors), []
    assert errors == []
    assert [url for url in shared_lab.requests if not re.match(r"(blob:)?http://127\.0\.0\.1:|data:", url)] == []


@pytest.fixture
def make():
    made = []
    yield lambda **options: made.append(tiny.session(**options)) or made[-1]
    for session in made:
        session.close()
