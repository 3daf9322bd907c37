"""The README's commands, against the project that they are typed at."""

import re
import shlex
import subprocess
import sys
import tomllib
from http.client import HTTPConnection
from pathlib import Path

import pytest

from odpo_kit.cli import _parser, _run_file

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text(encoding="utf-8")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))


def commands(program):
    """The words of each command for `program`, in the README's shell blocks and then in its prose."""
    blocks = re.findall(r"^``` sh\n(.*?)^```", README, re.DOTALL | re.MULTILINE)
    lines = "".join(blocks).splitlines() + re.findall(r"`([^`\n]+)`", README)
    return [shlex.split(line, comments=True) for line in lines if line.startswith(f"{program} ")]


def test_its_make_targets_exist():
    named = {target for _, target in commands("make")}
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert {"demo", "test", "lab", "docs"} <= named <= set(targets)


def test_make_lab_opens_a_copy_since_jupyterlab_serves_nothing_above_the_notebooks_folder():
    recipe = re.search(r"odpo-kit tutorials (\S+)\n.*jupyter lab (\S+)", (ROOT / "Makefile").read_text())
    folder, opened = recipe.groups()
    assert opened == f"{folder}/01_one_step.ipynb"


def test_it_installs_the_extra_that_brings_jupyterlab():
    (extra,) = re.findall(r"\[(\w+)\]", commands("pip")[0][-1])
    requirements = PROJECT["project"]["optional-dependencies"][extra]
    assert any(requirement.startswith("jupyterlab") for requirement in requirements)


def test_its_commands_parse_and_fit_together():
    demo, tutorials, train, *_ = (_parser().parse_args(words[1:]) for words in commands("odpo-kit"))
    assert demo.command == "demo"
    assert commands("jupyter") == [["jupyter", "lab", str(tutorials.folder)]]
    assert _run_file(train.file).is_relative_to(ROOT / "odpo_kit")


@pytest.mark.slow
def test_its_server_shows_the_folder_that_the_site_is_built_in(tmp_path):
    site = tmp_path / PROJECT["tool"]["nbdev"]["doc_path"]
    site.mkdir()
    (site / "index.html").write_text("the first page")
    (words,) = commands("python3")
    command = [sys.executable, "-u", *words[1:], "0"]  # on a free port, since the usual one may be taken
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            host, port = re.search(r"http://(.+):(\d+)", server.stdout.readline()).groups()
            assert f"http://{host}:8000" in README
            connection = HTTPConnection(host, int(port))
            connection.request("GET", "/")
            assert connection.getresponse().read() == b"the first page"
        finally:
            server.terminate()
