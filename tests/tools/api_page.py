"""Write nbs/reference/api.qmd from the docstrings of the odpo_kit in the working directory."""

import argparse
import inspect
import re
import sys
import textwrap
from pathlib import Path

# The export check runs this in a copy of the project. That copy's package must win over the installed one.
sys.path.insert(0, str(Path(__file__).parents[2]))
sys.path.insert(0, str(Path.cwd()))

import odpo_kit
from odpo_kit.cli import _parser
from tests.tools import manual

PAGE = Path("nbs/reference/api.qmd")
HEAD = """\
---
title: API
---

<!-- Written by `make sync` from the docstrings in nbs/. Edit those. -->"""
# The order of the page, and where each module is explained at length. Any other module comes last.
GUIDES = {
    "session": "[checkpoints](checkpoints.qmd) and [metrics](metrics.qmd#training-metrics)",
    "debugging": "[asking why](debugging.qmd) and [habits and traces](habits.qmd)",
    "config": "[which options can change during a run](options.qmd)",
    "records": "",
    "data": "[sources and layouts](data.qmd)",
    "models": "",
    "sampling": "[sampling with vLLM](vllm.qmd)",
    "judging": "[models as judges](model_judges.qmd) and [judging by hand](dashboard.qmd#judging-by-hand)",
    "losses": "[the formulas](losses.qmd) and [your own loss](losses.qmd#your-own-loss)",
    "averaging": "[the methods](callbacks.qmd#averaging)",
    "evaluation": "[the held-out figures](metrics.qmd#evaluation) and [their statistics](evidence.qmd)",
    "experiments": "[sweeps](evidence.qmd#sweeps) and [training a reward model](rewards.qmd#training-one)",
    "hooks": "[your own callback](callbacks.qmd#your-own-callback)",
    "callbacks": "[callbacks in detail](callbacks.qmd)",
    "plots": "[figures for a paper](dashboard.qmd#figures-for-a-paper)",
    "widgets": "[the panels](dashboard.qmd#panels)",
    "recipes": "",
    "errors": "[the warnings](metrics.qmd#warnings)",
}
ANCHORS = {
    value: f"{module.__name__}.{name}"
    for module in manual.modules()
    for name, value in manual.public_names(module).items()
    if inspect.isclass(value)
}


def inline(text):
    """Plain text with `code` in it, as one line of Markdown."""
    pieces = re.split(r"(`[^`]+`)", " ".join(text.split()))
    pieces[::2] = [re.sub(r"([\\*<>\[\]|$@~^])", r"\\\1", piece) for piece in pieces[::2]]
    return "".join(pieces)


def python_block(code):
    return f"```python\n{code}\n```"


def paragraphs(prose):
    """An indented paragraph is code, and one whose lines begin with a dash is a list."""
    for paragraph in re.split(r"\n\n+(?=\S)|(?<=\S)\n\n(?= )", prose):
        if paragraph.startswith(" "):
            yield python_block(textwrap.dedent(paragraph))
            continue
        lead, *items = re.split(r"^ *- ", paragraph, flags=re.MULTILINE)
        yield inline(lead)
        yield "\n".join(f"- {inline(item)}" for item in items)


def table(headings, rows):
    if not rows:
        return ""
    lines = ["| " + " | ".join(row) + " |" for row in [headings, *rows]]
    lines.insert(1, "|---" * len(headings) + "|")
    return "\n".join(["::: {.entries}", *lines, ":::"])


def link(cls):
    return f"[`{cls.__name__}`](#{ANCHORS[cls]})"


def spelled(name, parameters):
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return name + str(inspect.Signature(bare)).replace("'", '"')


def signature_block(signature):
    return f"::: {{.signature}}\n`{signature}`\n:::"


def call_entry(name, value, docstring):
    """Signature, prose and arguments. Options are described once, under Config."""
    parameters = manual.parameters(value)
    options = manual.named_options(value)
    yield signature_block(spelled(name, [parameter for parameter in parameters if parameter.name not in options]))
    yield from paragraphs(docstring.prose)
    rows = [[f"`{argument}`", inline(text)] for argument, text in docstring.args if argument not in options]
    yield table(["argument", "is"], rows)
    if options:
        summary = f"The {len(options)} keywords behind `**{parameters[-1].name}`"
        yield f"<details><summary>{summary}. {link(odpo_kit.Config)} describes the options.</summary>"
        yield f"`{spelled(name, parameters)}`"
        yield "</details>"


def result_and_example(docstring):
    if docstring.returns:
        yield f"**Returns:** {inline(docstring.returns)}"
    if docstring.example:
        yield python_block(docstring.example)


def function_entry(name, function, docstring):
    yield from call_entry(name, function, docstring)
    yield table(["attribute", "is"], [[f"`{field}`", inline(text)] for field, text in docstring.attributes])
    yield from result_and_example(docstring)


def is_described_by(base, cls, name):
    """Whether the entry of `base` already says all there is to say of this member of `cls`."""
    if name not in manual.members(base):
        return False
    if manual.is_method(cls, name):
        spellings = {spelled(name, manual.parameters(getattr(owner, name))) for owner in (base, cls)}
        if len(spellings) > 1:
            return False
    return manual.member_docstring(cls, name) == manual.member_docstring(base, name)


def attribute_rows(cls, names, docstring):
    """What the class's docstring lists under `Attributes:`, then its other fields and properties."""
    described = dict(docstring.attributes)
    arguments = dict(docstring.args)
    for name in names:
        if manual.is_property(cls, name):
            described.setdefault(name, manual.member_docstring(cls, name).prose)
        elif name not in arguments or not manual.is_called_by_users(cls):
            described.setdefault(name, arguments.get(name, ""))
    return [[f"`{name}`", inline(text)] for name, text in described.items()]


def class_entry(name, cls):
    docstring = manual.parse(cls.__doc__)
    bases = [
        base
        for base in cls.__mro__[1:]
        if base in ANCHORS and (manual.is_protocol(cls) or not manual.is_protocol(base))
    ]
    own = [member for member in manual.members(cls) if not any(is_described_by(base, cls, member) for base in bases)]
    methods = [member for member in own if manual.is_method(cls, member)]
    attributes = [member for member in own if member not in methods]

    if manual.is_called_by_users(cls):
        yield from call_entry(name, cls, docstring)
    else:
        yield signature_block(name)
        yield from paragraphs(docstring.prose)
    if issubclass(cls, Exception):
        yield "**Also caught as:** " + ", ".join(f"`{base.__name__}`" for base in cls.__bases__)
    elif bases:
        yield f"It has the methods of {link(bases[0])}."
    yield from result_and_example(docstring)
    yield table(["attribute", "is"], attribute_rows(cls, attributes, docstring))
    if len(methods) > 5:
        yield "**Methods:** " + ", ".join(f"[`{method}`](#{ANCHORS[cls]}.{method})" for method in methods)
    for method in methods:
        yield f"#### {name}.{method} {{#{ANCHORS[cls]}.{method}}}"
        yield from function_entry(method, getattr(cls, method), manual.member_docstring(cls, method))


def module_section(module):
    yield f"## {module.__name__}"
    yield from paragraphs(manual.parse(module.__doc__).prose)
    guide = GUIDES.get(module.__name__.removeprefix("odpo_kit."))
    if guide:
        yield f"See also {guide}."
    for name, value in manual.public_names(module).items():
        yield f"### {name} {{#{module.__name__}.{name}}}"
        if inspect.isclass(value):
            yield from class_entry(name, value)
        else:
            yield from function_entry(name, value, manual.parse(value.__doc__))


def command_section():
    """From the parser's actions, since its own help text changes with the terminal and the version of Python."""
    yield "## The command"
    [commands] = [action for action in _parser()._actions if isinstance(action, argparse._SubParsersAction)]
    for parser in commands.choices.values():
        usage = [parser.prog]
        rows = []
        for action in parser._actions:
            if action.dest != "help":
                written = " ".join(filter(None, [*action.option_strings[-1:], action.metavar]))
                usage.append(written if action.required else f"[{written}]")
                rows.append([f"`{written}`", inline(action.help)])
        yield f"### {parser.prog}"
        yield signature_block(" ".join(usage))
        yield inline(parser.description)
        yield table(["argument", "is"], rows)


def introduction():
    yield HEAD
    yield (
        "Every public name is on this page. Any other is private, and may change. "
        "In a notebook, `Session?` or `session.run?` shows the same text, and Tab completes names and options."
    )
    yield "These also import from `odpo_kit` itself: " + ", ".join(f"`{name}`" for name in odpo_kit.__all__) + "."
    yield (
        "The examples take `torch` and the kit's names and modules as imported. `model` and `tokenizer` are a causal "
        "language model's, `prompts` is a list of strings, `reward` is a reward function, and `session` is an online "
        "session with an `eval_dataset` that has taken two steps."
    )


def page():
    modules = {module.__name__.removeprefix("odpo_kit."): module for module in manual.modules() if module.__all__}
    blocks = list(introduction())
    for name in dict.fromkeys([*GUIDES, *modules]):
        blocks += module_section(modules[name])
    blocks += command_section()
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
