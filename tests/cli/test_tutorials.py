import json
import os
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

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


def test_every_picture_and_local_link_is_inside_the_folder(copies):
    prose = "\n".join(text for path in copies.glob("*.ipynb") for text in cells(path, "markdown"))
    targets = {target for target in re.findall(r"\]\(([^()\s]+)\)", prose) if not target.startswith("https://")}
    assert {Path(target).suffix for target in targets} == {".png", ".ipynb"}
    assert [target for target in targets if ".." in target or not (copies / target).is_file()] == []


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
