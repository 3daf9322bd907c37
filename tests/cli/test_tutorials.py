import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from odpo_kit.cli import _main

SOURCES = Path(__file__).parents[2] / "nbs" / "tutorials"


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    home = tmp_path_factory.mktemp("elsewhere")
    subprocess.run([Path(sys.executable).with_name("odpo-kit"), "tutorials", "mine"], cwd=home, check=True)
    return home / "mine"


def cells(path, kind):
    notebook = json.loads(path.read_text(encoding="utf-8"))
    return ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == kind]


def test_the_copies_hold_the_code_of_all_the_tutorials(copies):
    sources = {path.name: cells(path, "code") for path in SOURCES.glob("*.ipynb")}
    assert len(sources) == 10
    assert {path.name: cells(path, "code") for path in copies.glob("*.ipynb")} == sources


def prose(path):
    return "\n".join(cells(path, "markdown")) if path.suffix == ".ipynb" else path.read_text(encoding="utf-8")


def addresses(path):
    """Those of the file's links and pictures that lead to no web site."""
    text = re.sub(r"```.*?```|`[^`\n]*`", "", prose(path), flags=re.DOTALL)
    found = re.findall(r'(?:\]\(|<img src=")([^()"\s]+)', text)
    return [address for address in found if not address.startswith("https://")]


def test_every_picture_and_local_link_is_inside_the_folder(copies):
    pages = [*copies.glob("*.ipynb"), *copies.rglob("*.md")]
    files = [(page, address.partition("#")[0]) for page in pages for address in addresses(page)]
    targets = {(page.parent / file).resolve() for page, file in files if file}
    assert {target.suffix for target in targets} == {".png", ".ipynb", ".md"}
    assert targets - set(copies.resolve().rglob("*")) == set()


def test_a_copy_keeps_every_link_to_the_manual_with_its_anchor(copies):
    for source in SOURCES.glob("*.ipynb"):
        wanted = [address[3:].replace(".qmd", ".md") for address in addresses(source) if ".qmd" in address]
        kept = [address.lower() for address in addresses(copies / source.name) if ".md" in address]
        assert kept == wanted


def test_the_copied_pages_have_a_heading_and_none_of_quartos_markup(copies):
    pages = {path.name: prose(path) for path in copies.rglob("*.md")}
    assert pages["data.md"].startswith("# Data\n")
    assert [name for name, text in pages.items() if re.search(r"\A---|^:::|\{fig-|\{#|\{\{<", text, re.MULTILINE)] == []


def test_every_picture_has_a_caption_that_says_it_is_one():
    text = "\n".join(prose(path) for path in SOURCES.glob("*.ipynb"))
    assert "![" not in text  # JupyterLab would show no caption
    assert text.count("<img") == text.count("<figcaption><b>Picture, not live:</b>") > 0


def test_no_assert_is_bare():
    """Most of them are off in the short form, so no run here shows what a reader would see."""
    trees = [ast.parse(code) for path in SOURCES.glob("*.ipynb") for code in cells(path, "code")]
    asserts = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Assert)]
    assert asserts
    assert [ast.unparse(node) for node in asserts if node.msg is None] == []


def test_a_second_copy_names_only_the_files_that_were_changed(tmp_path, capsys):
    _main(["tutorials", str(tmp_path)])
    (tmp_path / "04_judges.ipynb").write_text("mine")
    _main(["tutorials", str(tmp_path)])
    assert re.findall("Kept your (.*)", capsys.readouterr().out) == [str(tmp_path / "04_judges.ipynb")]


def test_the_command_says_when_jupyterlab_is_missing(tmp_path, capsys, monkeypatch):
    _main(["tutorials", str(tmp_path)])
    assert "pip install" not in capsys.readouterr().out
    monkeypatch.setitem(sys.modules, "jupyterlab", None)
    _main(["tutorials", str(tmp_path)])
    assert "pip install jupyterlab" in capsys.readouterr().out


@pytest.mark.slow
def test_a_copy_runs_in_a_kernel_outside_the_checkout_and_leaves_no_file(copies, tmp_path):
    notebook, before = nbformat.read(copies / "02_steering.ipynb", as_version=4), set(copies.rglob("*"))
    environment = os.environ | {
        "ODPO_KIT_QUICK": "1",
        "PLOTLY_RENDERER": "plotly_mimetype",
        "IPYTHONDIR": str(tmp_path),
    }
    NotebookClient(notebook, timeout=600).execute(cwd=str(copies), env=environment)

    shown = {kind for cell in notebook.cells for output in cell.get("outputs", []) for kind in output.get("data", {})}
    assert {"application/vnd.jupyter.widget-view+json", "application/vnd.plotly.v1+json", "text/html"} <= shown
    assert set(copies.rglob("*")) == before
