"""Describe the public names of whichever odpo_kit is first on the path. This wrote surface.json from the release:

mkdir release && git archive 561c79c odpo_kit | tar -x -C release
PYTHONPATH=release:. python tests/release/surface.py
"""

import argparse
import dataclasses
import importlib
import inspect
import json
import pkgutil
import tempfile
from pathlib import Path

import odpo_kit
from odpo_kit.cli import _parser
from tests import tiny

OPERATORS = ("__call__", "__len__", "__getitem__", "__enter__", "__exit__")


def parameters(function):
    """Each as [name, kind, the repr of its default or None], in order."""
    return [
        [name, parameter.kind.name, None if parameter.default is parameter.empty else repr(parameter.default)]
        for name, parameter in inspect.signature(function).parameters.items()
        if name != "self"
    ]


def describe_function(function):
    return {"is": "coroutine" if inspect.iscoroutinefunction(function) else "function", "takes": parameters(function)}


def describe_member(cls, name):
    member = inspect.getattr_static(cls, name, None)
    if isinstance(member, classmethod):
        return describe_function(getattr(cls, name)) | {"is": "classmethod"}
    if inspect.isfunction(member):
        return describe_function(member)
    return {"is": "attribute", "read_only": isinstance(member, property) and member.fset is None}


def member_names(cls):
    names = set()
    for base in cls.__mro__:
        if base.__module__.startswith("odpo_kit"):
            names.update(vars(base), inspect.get_annotations(base))
    return sorted(name for name in names if not name.startswith("_") or name in OPERATORS)


def describe_class(cls, public):
    described = {"is": "class"}
    bases = [base for base in cls.__mro__[1:-1] if base in public or base.__module__ == "builtins"]
    described["bases"] = [base.__name__ for base in bases if not getattr(base, "_is_protocol", False)]
    described["abstract"] = sorted(getattr(cls, "__abstractmethods__", ()))
    if dataclasses.is_dataclass(cls):
        described["fields"] = [field.name for field in dataclasses.fields(cls) if not field.name.startswith("_")]
    made_by_a_session = cls.__module__.startswith("odpo_kit.records")
    if not (made_by_a_session or issubclass(cls, Exception) or getattr(cls, "_is_protocol", False)):
        described["takes"] = parameters(cls.__init__ if dataclasses.is_dataclass(cls) else cls)
    return described


def public_names():
    found = {}
    for info in pkgutil.iter_modules(odpo_kit.__path__):
        if not info.name.startswith("_"):
            module = importlib.import_module(f"odpo_kit.{info.name}")
            found |= {f"{info.name}.{name}": getattr(module, name) for name in module.__all__}
    return found


def describe_names():
    public = public_names()
    described = {}
    for path, value in public.items():
        if inspect.isclass(value):
            described[path] = describe_class(value, list(public.values()))
            described |= {f"{path}.{name}": describe_member(value, name) for name in member_names(value)}
        elif inspect.isfunction(value):
            described[path] = describe_function(value)
    for name in odpo_kit.__all__:
        home = next(path for path, value in public.items() if value is getattr(odpo_kit, name))
        described[name] = {"is": home}
    return described


def describe_instances():
    """Members that only an instance shows, since its class is private or sets them in its constructor."""
    described = {}
    with tempfile.TemporaryDirectory() as folder, tiny.session(output_dir=folder) as session:
        session.run(1)
        instances = {
            "attach()": odpo_kit.attach(folder),
            "Session.snapshot()": session.snapshot(),
            "BEMACallback()": odpo_kit.BEMACallback(),
        }
        for label, instance in instances.items():
            for name in dir(instance):
                if not name.startswith("_"):
                    described[f"{label}.{name}"] = describe_member(type(instance), name)
    return described


def describe_commands():
    [commands] = [action for action in _parser()._actions if isinstance(action, argparse._SubParsersAction)]
    described = {}
    for command, parser in commands.choices.items():
        takes = []
        for action in parser._actions:
            default = None if action.required else repr(action.default)
            takes += [[flag, "KEYWORD_ONLY", default] for flag in action.option_strings]
            if not action.option_strings:
                takes.append([action.dest, "POSITIONAL_ONLY", default])
        described[f"odpo-kit {command}"] = {"is": "command", "takes": takes}
    return described


def describe():
    return describe_names() | describe_instances() | describe_commands()


if __name__ == "__main__":
    lines = [f" {json.dumps(name)}: {json.dumps(entry)}" for name, entry in describe().items()]
    Path(__file__).with_name("surface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
