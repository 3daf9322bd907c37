"""What Tab offers in a notebook, asked of IPython's own completer."""

import sys
from contextlib import contextmanager
from dataclasses import fields

import pandas as pd
import pytest
from IPython.core.completer import IPCompleter, provisionalcompleter
from IPython.core.interactiveshell import InteractiveShell
from torch import nn
from traitlets.config import Config as ShellConfig

import odpo_kit
from odpo_kit import Config, Session, recipes, sampling
from tests import tiny
from tests.tools import manual


@pytest.fixture(scope="module")
def session():
    with tiny.session() as session:
        session.step()
        yield session


@pytest.fixture(scope="module")
def shell(session, tmp_path_factory):
    names = dict(odpo_kit=odpo_kit, Session=Session, Config=Config, recipes=recipes, sampling=sampling)
    names |= dict(session=session, model=session.model, tokenizer=session.tokenizer, data=tiny.PROMPTS)
    settings = ShellConfig({"HistoryManager": {"enabled": False}})
    folder = tmp_path_factory.mktemp("ipython")
    shell = InteractiveShell(user_ns=names, config=settings, ipython_dir=str(folder))
    shell.restore_sys_module_state()  # or it stays this process's __main__ and exception hook
    return shell


@pytest.fixture(params=["jedi", "no jedi"])
def offered(request, shell):
    """A function from what is typed to what Tab then offers."""
    completer: IPCompleter = shell.Completer
    completer.use_jedi = request.param == "jedi"

    def complete(typed):
        with provisionalcompleter():
            return {completion.text.rpartition(".")[2] for completion in completer.completions(typed, len(typed))}

    return complete


@pytest.mark.parametrize(
    "typed, option",
    [
        ("Session(max_st", "max_steps="),
        ("Session(model, data, lear", "learning_rate="),
        ("Session(model, data, peft", "peft_config="),
        ("odpo_kit.Session(model, data, lear", "learning_rate="),
        ("Session.load('run', lear", "learning_rate="),
        ("Config(lear", "learning_rate="),
        ("recipes.sentiment(lear", "learning_rate="),
        ("recipes.concise_chat(max_new", "max_new_tokens="),
        ("session.set(be", "beta="),
        ("session.fork(see", "seed="),
        ("session.sample(num_gen", "num_generations="),
        ("session.compare(data, temp", "temperature="),
        ("session.evaluate(top_", "top_p="),
        ("sampling.sample(model, tokenizer, data, temp", "temperature="),
    ],
)
def test_options_complete_by_name(offered, typed, option):
    assert option in offered(typed)


@pytest.mark.parametrize(
    "typed, option",
    [
        ("session.set(pre", "precision="),
        ("session.set(see", "seed="),
        ("session.sample(lear", "learning_rate="),
        ("session.compare(data, num_gen", "num_generations="),
    ],
)
def test_an_option_that_the_call_refuses_is_not_offered(offered, typed, option):
    assert option not in offered(typed)


@pytest.mark.parametrize("name", ["Session", "Config"])
def test_a_question_mark_shows_every_option_with_its_meaning(shell, name):
    shown = " ".join(shell.object_inspect_text(name).split())
    meanings = dict(manual.parse(Config.__doc__).args)
    assert [field.name for field in fields(Config) if f"{field.name}: {meanings.get(field.name)}" not in shown] == []


def test_a_question_mark_describes_the_options_that_a_call_takes(shell):
    described = dict(manual.parse(shell.object_inspect("session.set")["docstring"]).args)
    assert described["beta"] == dict(manual.parse(Config.__doc__).args)["beta"]
    assert "precision" not in described


def test_the_package_offers_its_names_and_its_modules(offered):
    modules = {module.__name__.removeprefix("odpo_kit.") for module in manual.modules() if module.__all__}
    assert offered("odpo_kit.") >= {*odpo_kit.__all__, *modules}


@contextmanager
def heavy_calls():
    """Notes each table that is built and each pass through a model."""
    heavy = {pd.DataFrame.__init__.__code__: "table", nn.Module.__call__.__code__: "model"}
    seen = set()

    def note(frame, event, _):
        if event == "call" and frame.f_code in heavy:
            seen.add(heavy[frame.f_code])

    sys.setprofile(note)
    try:
        yield seen
    finally:
        sys.setprofile(None)


def test_listing_the_members_of_a_session_builds_no_table_and_runs_no_model(offered, session):
    offered("session.ru")  # jedi parses the sources now, and not under the profiler
    with heavy_calls() as seen:
        session.step().to_frame()  # a new step also leaves no table cached
    assert seen == {"table", "model"}
    with heavy_calls() as seen:
        members = offered("session.")
    assert {"run", "history", "completions"} <= members
    assert seen == set()
