"""Callbacks written as a user writes them, with public names only."""

import copy
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from datasets import Dataset
from transformers import AutoModelForCausalLM

import odpo_kit.callbacks
from odpo_kit import BEMACallback, Callback, WinRateCallback
from odpo_kit.errors import StateError
from tests import tiny, trainers
from tests.trainers import HELD_OUT, SHORT, logged

PAGE = Path(__file__).parents[2] / "nbs" / "reference" / "callbacks.qmd"


def documented_win_rate(judge):
    """The callback that the reference page shows."""
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    [source] = [block for block in blocks if "class MyWinRate" in block]
    assert not re.search(r"\b_[a-z]", source)
    names = {}
    exec(source, names)
    return names["MyWinRate"](judge)


def train_session(folder, callbacks):
    options = dict(eval_dataset=tiny.PROMPTS, eval_steps=2, learning_rate=1e-2, output_dir=folder)
    with tiny.session(callbacks=callbacks, **options) as session:
        history = session.run(4).set_index("step")
    return lambda name: history[name].dropna().to_dict()


def train_trainer(folder, callbacks):
    trainer = trainers.plain(folder, callbacks=callbacks, eval_dataset=trainers.texts(tiny.PROMPTS))
    trainer.train()
    return lambda name: logged(trainer, name)


on_both = pytest.mark.parametrize("train", [train_session, train_trainer], ids=["session", "trainer"])


@on_both
def test_a_users_win_rate_equals_the_ready_made_one(tmp_path, train):
    def shortest_words(completions):  # not the training judge, whose rate a session logs under the same name
        return [text.count(" ") - len(text) / 100 for text in completions]

    figures = train(tmp_path, [documented_win_rate(shortest_words), WinRateCallback(shortest_words)])
    rates = figures("my_win_rate")
    assert rates == figures("eval_win_rate")
    assert list(rates) == [0, 2, 4]
    assert set(rates.values()) != {0.5}


@on_both
def test_on_setup_refuses_a_run_before_it_starts(tmp_path, train):
    class Picky(Callback):
        def on_setup(self, run):
            raise ValueError(f"every {run.eval_steps} steps is too often, at step {run.global_step}")

        def on_start(self, run):
            pytest.fail("the run started")

    with pytest.raises(ValueError, match="every 2 steps is too often, at step 0"):
        train(tmp_path, [Picky()])


@on_both
def test_on_progress_counts_steps_and_ends_each_evaluation_at_its_total(tmp_path, train):
    heard = []

    class Bar(Callback):
        def on_progress(self, run, task, done, total):
            heard.append((task, done, total))

    train(tmp_path, [Bar()])
    assert [(done, total) for task, done, total in heard if task == "train" and done] == [(n, 4) for n in (1, 2, 3, 4)]
    assert sum(task == "evaluate" and done == total for task, done, total in heard) == 2


@on_both
def test_a_callback_saves_the_starting_model_at_the_end(tmp_path, train):
    class KeepStart(Callback):
        def on_start(self, run):
            run.starting_model()

        def on_end(self, run):
            model, _ = run.for_export(run.starting_model())
            model.save_pretrained(tmp_path / "start")

    train(tmp_path / "run", [KeepStart()])
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "start")
    assert tiny.same_weights(tiny.weights(saved), tiny.weights(tiny.model()))


@on_both
def test_the_reference_completes_the_prompts_it_is_given_in_any_form(tmp_path, train):
    completed = []

    class Asks(Callback):
        def on_start(self, run):
            look_alikes = [Dataset.from_dict({"prompt": [prompt]}) for prompt in HELD_OUT]  # their reprs are equal
            for prompts in (*look_alikes, "A", HELD_OUT):
                completed.append(run.complete(prompts, reference=True, **SHORT).to_frame().prompt.tolist())

    train(tmp_path, [Asks()])
    assert completed == [HELD_OUT[:1], HELD_OUT[1:], ["A"], HELD_OUT]


def test_a_trainer_says_when_it_is_too_late_to_ask_for_the_starting_model(tmp_path):
    class Late(Callback):
        def on_step(self, run, metrics):
            run.starting_model()

    with pytest.raises(StateError, match="by step 1 they are gone"):
        train_trainer(tmp_path, [Late()])


def test_only_a_callback_that_says_so_is_replayed():
    ready_made = {name: getattr(odpo_kit.callbacks, name) for name in odpo_kit.callbacks.__all__}
    assert [name for name, kind in ready_made.items() if kind.replayable] == ["BEMACallback"]
    assert not Callback.replayable


def test_bema_replayed_from_a_saved_state_has_the_average_of_the_straight_run():
    """What a replay relies on: the weights and the step are all that BEMA reads of a run."""
    straight = BEMACallback(update_freq=1)
    with tiny.session(callbacks=[straight], learning_rate=1e-2) as session:
        session.step()
        saved = copy.deepcopy(straight.state_dict())
        later = []
        for _ in range(2):
            session.step()
            later.append(SimpleNamespace(model=copy.deepcopy(session.model), global_step=session.global_step))

    replayed = BEMACallback(update_freq=1)
    replayed.load_state_dict(saved)
    for run in later:
        replayed.on_step(run, {})
    assert replayed.update_steps == straight.update_steps == [1, 2, 3]
    assert tiny.same_weights(replayed.weights(), straight.weights())
