"""The examples of the architecture page, run as they stand; and its order of imports."""

import ast
import math
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest

import odpo_kit
from odpo_kit import Session
from odpo_kit.objectives import _pair_losses, _table
from tests import tiny
from tests.docs.test_reference import page


def example(heading):
    section = page("architecture").partition(f"\n### {heading}\n")[2]
    return re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]


def test_a_function_and_a_row_are_all_that_a_loss_needs(monkeypatch, tmp_path):
    names = vars(_pair_losses) | vars(_table) | {"OBJECTIVES": {}}
    exec(example("A loss"), names)
    monkeypatch.setitem(_table.OBJECTIVES, "bco_pair", names["OBJECTIVES"]["bco_pair"])
    session = tiny.session(loss_type="bco_pair")
    assert session.step().metrics["loss"] == pytest.approx(2 * math.log(2))
    weights = tiny.weights(session.model)
    session.step()
    loaded = Session.load(session.save(tmp_path), dataset=tiny.PROMPTS, judge=tiny.letters)
    assert tiny.same_weights(tiny.weights(loaded.fork(step=1).model), weights)
    assert "the BCO loss" in (tmp_path / "README.md").read_text()


def test_the_judges_prefer_the_shorter():
    session = tiny.session()
    exec(example("A judge"), {"session": session})
    frame = session.step().pairs.to_frame()
    assert len(frame) and (frame.chosen.str.len() <= frame.rejected.str.len()).all()


def test_the_sampler_draws_one_token():
    session = tiny.session()
    exec(example("A sampler"), {"session": session})
    assert session.step().metrics["completions/mean_length"] == 1


def test_the_panel_draws():
    session = tiny.session(judge=lambda completions: [0] * len(completions))
    session.step()
    names = {"session": session}
    exec(example("A panel"), names)
    assert names["Ties"]().draw(session)[0] == "4 prompts have tied so far."
    session.close()


def imported_parts(file, root):
    package = ".".join(file.relative_to(root.parent).parts[:-1])
    for node in ast.parse(file.read_text()).body:
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
            yield from (name.split(".")[1].strip("_") for name in names if name.startswith("odpo_kit."))


def test_a_part_imports_only_from_those_above_it():
    table = page("architecture").partition("\n## Parts\n")[2].partition("\n## ")[0]
    level = {name: n for n, line in enumerate(table.splitlines()) for name in re.findall(r"\[(\w+)\]\(\.\./", line)}
    root = Path(odpo_kit.__file__).parent
    imports = []
    for file in root.rglob("*.py"):
        part = file.relative_to(root).parts[0].removesuffix(".py").strip("_")
        if part in level:
            imports += [(part, other) for other in imported_parts(file, root)]
    assert {("session", "training"), ("training", "objectives")} <= set(imports)
    assert [(part, other) for part, other in imports if level[other] > level[part]] == []
