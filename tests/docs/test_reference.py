"""The reference pages against the code that they describe."""

import ast
import importlib
import inspect
import json
import pkgutil
import re
from dataclasses import fields, is_dataclass
from pathlib import Path

import pytest

import odpo_kit
from odpo_kit import Callback, Config, OdpoError
from odpo_kit.history._health import CHECKS
from tests import tiny

NBS = Path(__file__).parents[2] / "nbs"
MODULES = [f"odpo_kit.{module.name}" for module in pkgutil.iter_modules(odpo_kit.__path__) if module.name[0] != "_"]


def page(name):
    return (NBS / "reference" / f"{name}.qmd").read_text(encoding="utf-8")


def code_in(text):
    return set(re.findall(r"`([^`\n]+)`", text))


def spelled(name, value):
    """A name as the API page writes it: with its parameters, if users call it."""
    made_for_you = inspect.isclass(value) and (
        issubclass(value, Exception) or getattr(value, "_is_protocol", False) or is_dataclass(value)
    )
    if not callable(value) or (made_for_you and value is not Config):
        return name
    kept = [p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values() if p.name != "self"]
    return name + str(inspect.Signature(kept)).replace("'", '"')


def members(kind):
    """A ready-made callback's hooks are described once, under Callback, and Config's fields on a page of their own."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("odpo_kit")] if kind is not Config else []
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base)) if name[0] != "_"}
    return names - set(dir(Callback)) if Callback in kind.__mro__[1:] else names


@pytest.mark.parametrize("name", MODULES)
def test_the_api_page_has_every_public_name_with_its_signature(name):
    module, wanted = importlib.import_module(name), set()
    for public in module.__all__:
        value = getattr(module, public)
        wanted.add(spelled(public, value))
        if inspect.isclass(value):
            wanted |= {spelled(member, getattr(value, member, None)) for member in members(value)}
    section = page("api").partition(f"\n## {name}\n")[2].partition("\n## ")[0]
    assert wanted - code_in(section) == set()


def option_rows():
    return re.findall(r"^\| `(\w+)` \| `(.+?)` \| (yes|no) \|", page("options"), re.MULTILINE)


def test_the_options_page_has_every_field_with_its_default():
    listed = {name: ast.literal_eval(default) for name, default, _ in option_rows()}
    assert listed == {field.name: field.default for field in fields(Config)}


def test_the_options_page_says_which_options_set_takes():
    with tiny.session() as session:

        def taken(name):
            try:
                session.set(**{name: getattr(session.config, name)})
            except OdpoError:
                return "no"
            return "yes"

        assert [name for name, _, live in option_rows() if taken(name) != live] == []


@pytest.mark.parametrize("loss_type", ["sigmoid", "orpo", "grpo", "kto"])
def test_the_metrics_page_has_every_column_of_a_run(loss_type):
    with tiny.session(loss_type=loss_type, ref_model=tiny.model()) as session:
        names = {*session.step().metrics, *session.evaluate(["one", "two"]).metrics, *CHECKS}
    means = {re.sub("_(low|high)$", "", name) for name in names}
    assert means - code_in(page("metrics")) == set()


def test_the_checkpoints_page_has_every_file_and_key(tmp_path):
    with tiny.session(output_dir=tmp_path) as session:
        session.run(1)
    checkpoint = tmp_path / "checkpoint-1"
    files = [*tmp_path.iterdir(), *checkpoint.iterdir()]
    names = {file.name + "/" * file.is_dir() for file in files if not file.name.startswith(("tokenizer", "chat_t"))}
    names = {*names - {"checkpoint-1/"}, *json.loads((checkpoint / "state.json").read_text())}
    assert names - code_in(page("checkpoints")) == set()


def test_the_sidebar_has_every_reference_page():
    listed = re.findall(r"reference/(\S+)", (NBS / "sidebar.yml").read_text())
    assert sorted(listed) == sorted(path.name for path in (NBS / "reference").iterdir())


def test_a_title_cell_holds_no_prose_since_the_site_would_drop_it():
    titles = {path: json.loads(path.read_bytes())["cells"][0]["source"] for path in NBS.rglob("[!.]*.ipynb")}
    long = [path.name for path, lines in titles.items() if len(lines) > 3 and ".ipynb_checkpoints" not in path.parts]
    assert titles and long == []
