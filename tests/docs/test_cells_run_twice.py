import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

RUNNER = Path(__file__).parents[1] / "tools" / "run_notebooks.py"


@pytest.mark.slow
def test_a_cell_that_fails_the_second_time_fails_a_tutorial_and_no_other_notebook(tmp_path):
    cells = [nbformat.v4.new_code_cell(source) for source in ("model = 1", "del model")]
    for folder in ("source", "tutorials"):
        (tmp_path / folder).mkdir()
        nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / folder / "frees.ipynb")
    done = subprocess.run([sys.executable, RUNNER, "."], cwd=tmp_path, capture_output=True, text=True)
    assert "source/frees.ipynb: ran" in done.stdout
    assert "FAILED tutorials/frees.ipynb" in done.stderr
    assert "NameError" in done.stderr
