"""The docstrings are the manual: each lists its parameters and has an example that runs."""

import ast
import asyncio
import dataclasses
import inspect
import re

import pytest
import torch

import odpo_kit
from tests import tiny
from tests.tools import manual

STARS = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
MODULES = manual.modules()
NAMES = {}  # path: a function or a class
MEMBERS = {}  # path: (class, name of a method or property)
EXAMPLES = {}  # (module, code): the first path that shows it

for module in MODULES:
    for name, value in manual.public_names(module).items():
        path = f"{module.__name__.removeprefix('odpo_kit.')}.{name}"
        NAMES[path] = value
        EXAMPLES.setdefault((module, manual.parse(value.__doc__).example), path)
        for member in manual.members(value) if inspect.isclass(value) else ():
            if manual.is_method(value, member) or manual.is_property(value, member):
                MEMBERS[f"{path}.{member}"] = (value, member)
                EXAMPLES.setdefault((module, manual.member_docstring(value, member).example), f"{path}.{member}")


def lacks(value):
    """What keeps the docstring of a function or class from its full form."""
    docstring = manual.parse(value.__doc__)
    listed = [name for name, description in docstring.args if description]
    wanted = []
    if value is odpo_kit.Config:
        wanted = [field.name for field in dataclasses.fields(value)]
    elif manual.is_called_by_users(value):
        wanted = [STARS.get(parameter.kind, "") + parameter.name for parameter in manual.parameters(value)]
        listed += [name for name in manual.named_options(value) if name not in listed]  # `**options` speaks for them
    elif dataclasses.is_dataclass(value):  # a record may list its public fields as attributes
        wanted = [field.name for field in dataclasses.fields(value) if not field.name.startswith("_")]
        listed += [name for name, _ in docstring.attributes if name in wanted and name not in listed]
    faults = [f"no entry for {name}" for name in wanted if name not in listed]
    faults += [f"an entry for {name}, which is no parameter" for name in listed if name not in wanted]
    faults += [f"two entries for {name}" for name in wanted if listed.count(name) > 1]
    if not docstring.prose:
        faults.append("no summary")
    if not docstring.example:
        faults.append("no example")
    return faults


@pytest.mark.parametrize("path", NAMES)
def test_a_public_name_lists_its_parameters_and_has_an_example(path):
    assert lacks(NAMES[path]) == []


@pytest.mark.parametrize("path", MEMBERS)
def test_a_public_method_does_too_unless_its_base_or_protocol_speaks_for_it(path):
    cls, name = MEMBERS[path]
    assert manual.member_docstring(cls, name).prose
    definers = manual.definers(cls, name)
    if manual.is_property(cls, name) or any(map(manual.is_protocol, definers)):
        return
    if all(lacks(getattr(base, name)) for base in definers[1:]):
        assert lacks(getattr(cls, name)) == []


def trained_session():
    session = tiny.session(eval_dataset=tiny.PROMPTS[:4])
    session.step()
    session.step()
    return session


def given_names(module, code):
    """What an example may use without defining it. The costly ones are made only if it mentions them."""
    names = {part.__name__.removeprefix("odpo_kit."): part for part in MODULES}
    names |= manual.public_names(odpo_kit) | manual.public_names(module)
    names |= {"torch": torch, "prompts": list(tiny.PROMPTS), "reward": tiny.letters}
    for name, make in {"model": tiny.model, "tokenizer": tiny.tokenizer, "session": trained_session}.items():
        if re.search(rf"\b{name}\b", code):
            names[name] = make()
    return names


@pytest.mark.slow
@pytest.mark.parametrize("module, code", [pytest.param(*key, id=path) for key, path in EXAMPLES.items() if key[1]])
def test_an_example_runs(module, code, tmp_path, monkeypatch):
    compiled = compile(code, "<example>", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)  # as in a notebook
    if "# needs" in code.splitlines()[0]:  # a download, a server or a person
        return
    monkeypatch.chdir(tmp_path)
    names = given_names(module, code)
    given = list(names.values())
    try:
        awaitable = eval(compiled, names)
        if awaitable:
            asyncio.run(awaitable)
    finally:
        for value in [*given, *names.values()]:
            if isinstance(value, odpo_kit.Session):
                value.close()
