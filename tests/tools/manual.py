"""The public names and their docstrings, read in one way for the API page and for the tests."""

import dataclasses
import functools
import importlib
import inspect
import pkgutil
import re
import textwrap
from dataclasses import dataclass

import odpo_kit

SECTION = re.compile(r"^(Args|Attributes|Returns|Example):\n((?:(?: .*)?\n)*)", re.MULTILINE)
ENTRY = re.compile(r"^(\S+): *(.*(?:\n+ .*)*)", re.MULTILINE)


@dataclass(frozen=True)
class Docstring:
    """A docstring in its parts. `args` and `attributes` are lists of (name, description)."""

    prose: str
    args: list[tuple[str, str]]
    attributes: list[tuple[str, str]]
    returns: str
    example: str


def entries(section):
    return [(name, " ".join(description.split())) for name, description in ENTRY.findall(section)]


def parse(text):
    text = inspect.cleandoc(text or "") + "\n"
    sections = {title: textwrap.dedent(body).strip("\n") for title, body in SECTION.findall(text)}
    return Docstring(
        prose=SECTION.sub("", text).strip(),
        args=entries(sections.get("Args", "")),
        attributes=entries(sections.get("Attributes", "")),
        returns=sections.get("Returns", ""),
        example=sections.get("Example", ""),
    )


def modules():
    names = [info.name for info in pkgutil.iter_modules(odpo_kit.__path__) if not info.name.startswith("_")]
    return [importlib.import_module(f"odpo_kit.{name}") for name in names]


def public_names(module):
    return {name: getattr(module, name) for name in module.__all__}


def is_protocol(cls):
    return getattr(cls, "_is_protocol", False)


def is_called_by_users(value):
    """False for errors, protocols and records, whose constructors are no part of the manual."""
    if not inspect.isclass(value):
        return callable(value)
    is_record = dataclasses.is_dataclass(value) and value is not odpo_kit.Config
    return not (is_record or is_protocol(value) or issubclass(value, Exception))


def parameters(value):
    return [parameter for parameter in inspect.signature(value).parameters.values() if parameter.name != "self"]


def named_options(value):
    """The options that the signature lists for tab completion, though the code takes them as `**options`."""
    function = inspect.unwrap(value.__init__ if inspect.isclass(value) else value)
    if not hasattr(function, "__code__"):
        return []
    written = inspect.getargs(function.__code__).args
    keywords = [parameter.name for parameter in parameters(value) if parameter.kind is parameter.KEYWORD_ONLY]
    return [name for name in keywords if name not in written]


def our_classes(cls):
    """`cls` and its bases in this package, nearest first."""
    return [base for base in cls.__mro__ if base.__module__.startswith("odpo_kit")]


def members(cls):
    """The public methods and attributes of `cls`, in the order of the source."""
    names = [name for base in our_classes(cls) for name in (*inspect.get_annotations(base), *vars(base))]
    return [name for name in dict.fromkeys(names) if not name.startswith("_")]


def is_method(cls, name):
    return inspect.isroutine(getattr(cls, name, None)) and not is_property(cls, name)


def is_property(cls, name):
    return isinstance(inspect.getattr_static(cls, name, None), property | functools.cached_property)


def definers(cls, name):
    """The classes that define the member, nearest first."""
    return [base for base in our_classes(cls) if name in vars(base)]


def member_docstring(cls, name):
    """A method's or property's own docstring, or else the nearest that it inherits."""
    texts = [getattr(base, name).__doc__ for base in definers(cls, name)]
    return parse(next(filter(None, texts), ""))
