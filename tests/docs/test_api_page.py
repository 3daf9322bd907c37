"""The tool that writes the API page, run on a copy of the package as the export check runs it."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
MODULE = '''
"""A module that only the copy has."""

import inspect

__all__ = ["shout"]


def shout(text, *, times=2, **options):
    """Write `text` to <folder>/*.txt.

    Args:
        text: Either `a | b`, or one that goes
            on in the next line.
        times: How often.
        beta: Said under Config.
        **options: The rest.

    Returns:
        Nothing much.

    Example:
        for text in prompts:
            shout(text)
    """


shout.__signature__ = inspect.signature(lambda text, *, times=2, beta=0.1, **options: None)
'''


@pytest.fixture(scope="module")
def section(tmp_path_factory):
    copy = tmp_path_factory.mktemp("copy")
    shutil.copytree(ROOT / "odpo_kit", copy / "odpo_kit")
    (copy / "odpo_kit" / "extra.py").write_text(MODULE)
    (copy / "nbs" / "reference").mkdir(parents=True)
    subprocess.run([sys.executable, ROOT / "tests" / "tools" / "api_page.py"], cwd=copy, check=True)
    page = (copy / "nbs" / "reference" / "api.qmd").read_text(encoding="utf-8")
    return page.partition("\n## odpo_kit.extra\n")[2].partition("\n## ")[0]


def test_an_entry_has_the_signature_prose_arguments_result_and_example_of_the_copy(section):
    parts = [
        "A module that only the copy has.",
        "`shout(text, *, times=2, **options)`",
        r"Write `text` to \<folder\>/\*.txt.",
        "| `text` | Either `a | b`, or one that goes on in the next line. |",
        "Nothing much.",
        "```python\nfor text in prompts:\n    shout(text)\n```",
    ]
    assert re.search(".*".join(map(re.escape, parts)), section, re.DOTALL), section


def test_options_are_named_but_described_only_under_config(section):
    assert "`shout(text, *, times=2, beta=0.1, **options)`" in section
    assert "(#odpo_kit.config.Config)" in section
    assert "Said under Config" not in section
