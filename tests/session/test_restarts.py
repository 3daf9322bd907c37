"""Runs that die and go on. A copy of a run's folder is what a kill at that moment would leave."""

import json
import os
import re
import shutil
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from odpo_kit import BEMACallback, Callback, HumanJudge, RewardModel, Session, SyncRefModelCallback, WinRateCallback
from odpo_kit.errors import ConfigError, DataError, JudgeError, ModelError, OdpoWarning, StorageError
from odpo_kit.judging._human import label_queue
from tests import tiny
from tests.judging.test_human import label_all, until
from tests.judging.test_rewards import classifier
from tests.session import runs
from tests.session.test_control import assert_same_run, outcome, straight
from tests.session.test_storage import CODE, names

EVALUATED = dict(eval_dataset=tiny.PROMPTS[:3], eval_steps=2)
OWN_NAMES = re.compile(
    r"run\.json|resolved\.yaml|(history|completions|evaluations|events|journal|labels)\.jsonl|bema(/\w[^/]*)?"
    r"|checkpoint-\d+(/\w[^/]*)?|live(/(lock|status\.json|requests|replies))?"
)


def debris(folder):
    """Whatever the folder of a finished run should not hold."""
    found = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
    cut_off = [path.name for path in folder.glob("checkpoint-*") if not (path / "state.json").exists()]
    return [name for name in found if not OWN_NAMES.fullmatch(name) or "replaced-" in name] + cut_off


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.folder(tmp_path_factory.mktemp("base"))


class Paid:
    """A reward that notes what it has been asked."""

    def __init__(self):
        self.asked = []

    def __call__(self, prompts, completions, trainer_state):
        self.asked.append((trainer_state.global_step, *prompts, *completions))
        return tiny.letters(completions)


def die_after(steps, *arguments, **options):
    """Steps by hand write no checkpoint unless one is due, and a session that is dropped writes nothing."""
    session = tiny.session(*arguments, **options)
    for _ in range(steps):
        session.step()


@pytest.mark.parametrize("name", runs.NAMES)
@pytest.mark.parametrize("save_steps", [100, 2])
def test_resuming_goes_on_from_the_last_whole_step_as_the_straight_run(name, save_steps, base, tmp_path):
    def script(folder):
        adapter = LoraConfig(r=2) if name in ("lora", "everything") else None
        options = dict(output_dir=tmp_path / folder, peft_config=adapter, save_steps=save_steps, max_steps=5)
        return tiny.session(base, resume=True, **options, **runs.code(name), **EVALUATED if name != "offline" else {})

    whole = script("straight")
    whole.run()
    first = script("broken")
    for _ in range(3):
        first.step()
    del first
    session = script("broken")
    assert session.global_step == 3
    session.run()
    assert_same_run(session, outcome(whole))
    pd.testing.assert_frame_equal(session.completions, whole.completions)
    pd.testing.assert_frame_equal(session.evaluations, whole.evaluations)
    assert list(session.events.name) == list(whole.events.name) and not debris(tmp_path / "broken")


@pytest.mark.parametrize("kind", ["named", "in memory", "adapter in memory", "no reference"])
def test_a_run_that_died_before_its_first_checkpoint_loads_and_resumes(kind, base, tmp_path):
    def model(seed):
        if kind == "adapter in memory":  # whose first weights are not the same twice
            return get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(r=2))
        return tiny.model(seed=seed) if kind == "in memory" else base

    options = dict(output_dir=tmp_path, loss_type="orpo" if kind == "no reference" else "sigmoid")
    first = tiny.session(model(0), **options)
    states = [tiny.weights(first.model)]
    for _ in range(2):
        first.step()
        states.append(tiny.weights(first.model))
    assert not names(tmp_path)
    assert bool(names(tmp_path, "restart-point/*model.safetensors")) == ("memory" in kind)

    with pytest.warns(OdpoWarning, match="step=2, or by resume=True"):
        loaded = Session.load(tmp_path, **CODE)
    assert loaded.global_step == 0 and tiny.same_weights(tiny.weights(loaded.model), states[0])
    assert tiny.same_weights(tiny.weights(Session.load(tmp_path, step=1, **CODE).model), states[1])
    resumed = tiny.session(model(1), resume=True, **options)
    assert_same_run(resumed, outcome(first))
    assert tiny.same_weights(tiny.weights(resumed.fork(step=0).model), states[0])


def test_loading_picks_any_step_with_the_options_that_it_had(tmp_path):
    session = tiny.session(output_dir=tmp_path, save_steps=2, save_total_limit=1, callbacks=[BEMACallback(1)])
    outcomes = [outcome(session)]
    for step in range(1, 6):
        session.step()
        session.set(beta=step / 10)
        outcomes.append(outcome(session))
    assert names(tmp_path) == ["checkpoint-4"]
    for step, expected in enumerate(outcomes):
        loaded = Session.load(tmp_path, step=step, callbacks=[bema := BEMACallback(1)], **CODE)
        assert_same_run(loaded, expected)
        assert loaded.config.beta == (step or 1) / 10 and bema.update_steps == list(range(1, step + 1))
    assert Session.load(tmp_path / "checkpoint-4", step=5, callbacks=[BEMACallback(1)], **CODE).global_step == 5
    for wrong in (6, -1, 2.5, True, "3"):
        with pytest.raises(ConfigError, match="from 0 to 5"):
            Session.load(tmp_path, step=wrong, callbacks=(), **CODE)
    assert not names(tmp_path, "set-aside-*")


def test_live_edits_survive_and_only_a_changed_argument_is_an_edit(tmp_path):
    script = dict(output_dir=tmp_path, resume=True, beta=0.2, temperature=0.8)
    session = tiny.session(**script)
    session.step()
    session.set(beta=0.5, temperature=1.1)
    del session
    for _ in range(2):
        config = tiny.session(**script | {"temperature": 0.7}).config
        assert (config.beta, config.temperature) == (0.5, 0.7)
    session = tiny.session(**script | {"temperature": 0.7})
    session.set(temperature=1.3)
    assert tiny.session(**script | {"temperature": 0.7}).config.temperature == 1.3
    del script["beta"]  # which asks for the default
    edits = tiny.session(**script | {"temperature": 0.7}).events.query("kind == 'edit'").message
    assert [edit.partition(": ")[2] for edit in edits] == [
        "0.2 → 0.5",
        "0.8 → 1.1",
        "1.1 → 0.7",
        "0.7 → 1.3",
        "0.5 → 0.1",
    ]


@pytest.mark.parametrize(("beta", "kept"), [(0.1, ["beta=0.3"]), (0.3, []), (0.5, [])])
def test_a_default_that_a_forks_folder_does_not_take_is_named_in_a_warning(beta, kept, tmp_path, recwarn):
    tiny.session(beta=0.3, learning_rate=None).fork(output_dir=tmp_path).run(1)
    session = tiny.session(beta=beta, learning_rate=None, output_dir=tmp_path, resume=True)
    said = " ".join(str(warning.message) for warning in recwarn)
    assert re.findall("keeps its own (.*), where", said) == kept
    assert session.config.beta == (0.3 if kept else beta)


def test_a_bare_run_ends_at_the_same_place_at_every_start_and_a_count_is_that_many_more(tmp_path):
    script = dict(output_dir=tmp_path, resume=True)
    die_after(1, **script)
    assert len(tiny.session(**script).run()) == 3
    with pytest.warns(OdpoWarning, match="already done its first epoch"):
        assert len(tiny.session(**script).run()) == 3
    assert len(tiny.session(**script).run(2)) == 5
    assert len(tiny.session(**script, max_steps=6).run()) == 6


@pytest.mark.parametrize("edited", [2, 6])
def test_a_bare_run_follows_an_edit_of_max_steps(edited):
    class Edits(Callback):
        def on_step(self, run, metrics):
            run.set(max_steps=edited)

    assert len(tiny.session(max_steps=4, callbacks=[Edits()]).run()) == edited


def test_a_run_that_failed_before_its_first_step_can_begin_again_with_other_data(base, tmp_path):
    with pytest.raises(JudgeError):
        tiny.session(base, ["A"], lambda texts: 1 / 0, output_dir=tmp_path, resume=True).run()
    with pytest.warns(OdpoWarning, match="begins again"):
        session = tiny.session(base, output_dir=tmp_path, resume=True)
    session.step()
    assert_same_run(tiny.session(base, output_dir=tmp_path, resume=True), straight(1))


def test_a_judge_that_was_set_live_comes_back_or_is_named_in_a_warning(tmp_path):
    classifier("bert").save_pretrained(tmp_path / "reward")
    tiny.tokenizer().save_pretrained(tmp_path / "reward")
    script = dict(output_dir=tmp_path / "run", resume=True)
    session = tiny.session(**script)
    session.step()
    session.set(judge=RewardModel(tmp_path / "reward"))
    del session
    session = tiny.session(**script)
    assert isinstance(session.judge, RewardModel)
    session.set(judge=Paid())
    with pytest.warns(OdpoWarning, match="judge was Paid, which this script does not give"):
        session = tiny.session(**script)
    assert session.judge is tiny.letters and list(session.events.query("name == 'judge'").step) == [1, 1, 1]


def test_a_scripts_own_loss_replays_its_steps_after_a_live_change(tmp_path):
    def my_loss(batch):
        return -batch.chosen_logps.sum(1)

    script = dict(output_dir=tmp_path, resume=True, loss_type=my_loss)
    first = tiny.session(**script)
    first.step()
    shutil.copytree(tmp_path, early := tmp_path.with_name(f"{tmp_path.name}-early"))
    assert tiny.session(**script | {"output_dir": early}).config.loss_type is my_loss
    first.set(loss_type="ipo")
    first.step()
    shutil.copytree(tmp_path, late := tmp_path.with_name(f"{tmp_path.name}-late"))
    session = tiny.session(**script | {"output_dir": late})
    assert session.config.loss_type == "ipo"
    assert_same_run(session, outcome(first))


def test_another_model_adapter_or_dataset_is_refused_and_nothing_is_written(base, tmp_path):
    full, adapted = (dict(output_dir=tmp_path / name, resume=True) for name in ("full", "adapted"))
    tiny.session(base, **full).run(1)
    tiny.session(base, peft_config=LoraConfig(r=2), **adapted).run(1)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.json*")}
    other = tiny.folder(tmp_path / "other", seed=1)
    for error, words, call in [
        (ModelError, "began with", lambda: tiny.session(other, **full)),
        (ModelError, "frozen weights differ", lambda: tiny.session(other, peft_config=LoraConfig(r=2), **adapted)),
        (ConfigError, "began without", lambda: tiny.session(base, peft_config=LoraConfig(r=2), **full)),
        (ConfigError, "began with a new adapter", lambda: tiny.session(base, **adapted)),
        (ConfigError, "r=2, not 4", lambda: tiny.session(base, peft_config=LoraConfig(r=4), **adapted)),
        (DataError, "another dataset", lambda: tiny.session(base, tiny.PROMPTS[1:], **full)),
        (ConfigError, "output_dir", lambda: tiny.session(base, resume=True)),
        (ConfigError, "True or False", lambda: tiny.session(base, resume="checkpoint-1", output_dir=tmp_path)),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert all(path.read_bytes() == content for path, content in before.items())
    assert tiny.session(str(shutil.copytree(base, tmp_path / "moved")), **full).global_step == 1


@pytest.mark.parametrize("adapter", [None, LoraConfig(r=2)])
def test_running_the_cell_again_takes_over_from_the_session_that_it_made(adapter, tmp_path, recwarn):
    model = tiny.model()  # loaded in an earlier cell, and trained in place
    first = tiny.session(model, peft_config=adapter, output_dir=tmp_path, resume=True)
    first.start(10**6)
    until(lambda: first.global_step > 1)
    second = tiny.session(model, peft_config=adapter, output_dir=tmp_path, resume=True)
    assert first.status == "idle" and second.global_step == first.global_step
    second.run(2)
    expected = straight(second.global_step, peft_config=adapter)
    assert tiny.figures(second.history).equals(expected[1]) and not [w for w in recwarn if "nother" in str(w.message)]
    with pytest.raises(StorageError, match="Another session has written"):
        first.step()
    assert Session.load(tmp_path, model=tiny.model(), **CODE).global_step == second.global_step


class Pushes(Callback):
    """Changes the weights in a way that no replay makes again."""

    def on_step(self, run, metrics):
        if run.global_step == 2:
            with torch.no_grad():
                run.model.lm_head.weight.mul_(1.5)


def test_a_change_from_outside_a_rewind_and_a_fork_are_not_lost_either(tmp_path):
    def resumed(session, name, **arguments):
        image = shutil.copytree(session.output_dir, tmp_path / name)
        return tiny.session(output_dir=image, resume=True, save_steps=3, **arguments)

    session = tiny.session(output_dir=tmp_path / "run", save_steps=3, callbacks=[Pushes()])
    for step in range(1, 5):
        session.step()
        assert_same_run(resumed(session, f"at {step}", callbacks=[Pushes()]), outcome(session))
    session.rewind(0)
    session.set(beta=0.4)
    session.step()
    assert_same_run(resumed(session, "rewound"), outcome(session))
    fork = session.fork(beta=0.7, output_dir=tmp_path / "fork")
    fork.step()
    again = resumed(fork, "forked")
    assert again.config.beta == 0.7
    assert_same_run(again, outcome(fork))


def test_a_step_after_a_change_from_outside_loads_from_the_checkpoint_after_it(tmp_path):
    session = tiny.session(output_dir=tmp_path, save_steps=1, callbacks=[Pushes()])
    session.step()
    session.set(save_steps=4)
    session.step()
    session.step()
    expected = outcome(session)
    session.step()
    assert_same_run(Session.load(tmp_path, step=3, callbacks=(), **CODE), expected)


@pytest.mark.parametrize("act", [lambda run: run.set(top_k=40 + run.global_step), lambda run: run.save()])
def test_a_callback_that_edits_or_saves_does_not_make_its_step_whole_before_the_later_ones_ran(act, tmp_path):
    class Acts(Callback):
        def on_step(self, run, metrics):
            act(run)

        def on_progress(self, run, task, done, total):
            if task == "evaluate" and not (tmp_path / "killed").exists():
                shutil.copytree(run.output_dir, tmp_path / "killed")

    def script(name):
        callbacks = [Acts(), SyncRefModelCallback(ref_model_sync_steps=2)]
        session = tiny.session(callbacks=callbacks, output_dir=tmp_path / name, resume=True, max_steps=4, **EVALUATED)
        session.run()
        return session

    whole = script("run")
    assert_same_run(script("killed"), outcome(whole))


def test_a_callback_counts_an_evaluation_once_though_a_later_one_was_interrupted_in_it():
    class Counts(Callback):
        def __init__(self, interrupts=0):
            self.steps = []
            self.interrupts = interrupts

        def on_evaluate(self, run, metrics):
            self.steps.append(run.global_step)
            if self.interrupts:
                self.interrupts -= 1
                raise KeyboardInterrupt

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = state["steps"]

    session = tiny.session(callbacks=(callbacks := [Counts(), Counts(interrupts=1)]), **EVALUATED)
    with pytest.raises(KeyboardInterrupt):
        session.run(4)
    session.run(2)
    assert [callback.steps for callback in callbacks] == [[2, 4], [2, 4]]


def test_a_journal_with_a_line_missing_is_replayed_as_far_as_it_goes_with_a_warning(tmp_path):
    die_after(3, output_dir=tmp_path)
    lines = (tmp_path / "journal.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "journal.jsonl").write_text("".join(line for line in lines if json.loads(line)["step"] != 2))
    with pytest.warns(OdpoWarning, match="got to step 3, but .* only to step 1"):
        session = tiny.session(output_dir=tmp_path, resume=True)
    assert_same_run(session, straight(1))
    assert len((tmp_path / "set-aside-1" / "history.jsonl").read_text().splitlines()) == 3


def test_runs_of_format_1_resume_whether_or_not_they_had_a_checkpoint(tmp_path):
    from tests.session import format_1

    folder = shutil.copytree(Path(__file__).parent / "stored" / "format-1", tmp_path / "copy")
    bare = shutil.copytree(folder / "full", tmp_path / "bare", ignore=shutil.ignore_patterns("checkpoint-*"))

    def script(output_dir):
        arguments = format_1.code(folder, "full") | {"model": str(folder / "base")}
        return Session(**arguments, output_dir=output_dir, resume=True)

    session = script(folder / "full")
    assert (session.global_step, session.config.beta) == (3, 0.2)
    session.step()
    assert_same_run(script(shutil.copytree(folder / "full", tmp_path / "killed")), outcome(session))

    with pytest.raises(StorageError, match="resume=True"):
        Session.load(bare)
    with pytest.warns(OdpoWarning, match="begins again"):
        session = script(bare)
    session.step()
    assert (bare / "set-aside-1" / "history.jsonl").exists()


@pytest.mark.parametrize("name", ["killed-early", "killed-late"])
@pytest.mark.filterwarnings("ignore:.*bit for bit")  # another CPU rounds in another way
def test_a_killed_run_that_was_stored_in_format_2_resumes(name, tmp_path):
    from tests.session import format_2_killed

    folder = shutil.copytree(Path(__file__).parent / "stored" / "format-2", tmp_path / "copy")
    session = format_2_killed.script(folder, name)
    expected = json.loads((folder / f"{name}.json").read_text())
    assert (session.config.beta, list(session.history.loss)) == (0.2, expected["losses"])
    assert format_2_killed.probe(session) == pytest.approx(expected["probe"], abs=1e-3)


def test_a_reward_that_raises_leaves_a_checkpoint_of_the_last_whole_step(tmp_path):
    def flaky(completions, trainer_state):
        return 1 / 0 if trainer_state.global_step == 2 else tiny.letters(completions)

    with pytest.raises(JudgeError):
        tiny.session(judge=flaky, output_dir=tmp_path).run(5)
    assert names(tmp_path) == ["checkpoint-2"]
    assert_same_run(Session.load(tmp_path, **CODE), straight(2))


@pytest.mark.parametrize("calls_before", [3, 4])  # in the run's own evaluation, and in the callback's
def test_an_interrupted_evaluation_is_made_up_for_after_loading(calls_before, tmp_path):
    def judge(completions):
        calls.append(1)
        if len(calls) == calls_before + 1:
            raise KeyboardInterrupt
        return tiny.letters(completions)

    def negated(completions):
        return [-score for score in judge(completions)]

    calls = []
    with pytest.raises(KeyboardInterrupt):
        tiny.session(judge=judge, callbacks=[WinRateCallback(negated)], output_dir=tmp_path, **EVALUATED).run(4)
    arguments = dict(judge=judge, callbacks=[WinRateCallback(negated)], **EVALUATED)
    loaded = Session.load(tmp_path, dataset=tiny.PROMPTS, **arguments)
    assert loaded.global_step == 2 and loaded.evaluations.empty
    loaded.run(2)
    whole = tiny.session(**arguments | {"callbacks": [WinRateCallback(negated)]})
    whole.run(4)
    assert_same_run(loaded, outcome(whole))
    assert loaded.evaluations.equals(whole.evaluations) and set(whole.evaluations.step) == {2, 4}


def test_a_schedule_of_evaluations_that_is_set_later_does_not_reach_back():
    session = tiny.session(eval_dataset=tiny.PROMPTS[:3])
    session.run(2)
    session.set(eval_steps=2)
    session.run(2)
    assert set(session.evaluations.step) == {4}


def test_a_pairwise_judge_is_not_asked_again_about_a_step_that_was_not_finished(tmp_path):
    class Longer:
        def judge(self, prompts, completions, shuffle_order=True, return_scores=False):
            asked.extend(zip(prompts, map(tuple, completions), strict=True))
            return [int(second > first) for first, second in completions]

    asked = []
    script = dict(judge=Longer(), num_generations=4, output_dir=tmp_path, resume=True)
    session = tiny.session(**script)
    session.step()
    session.next_pairs()
    del session
    before = len(asked)
    session = tiny.session(**script)
    session.step()
    assert len(asked) == before
    assert_same_run(session, straight(2, judge=Longer(), num_generations=4))


def images_at_every_write(script, folder, monkeypatch):
    """Run `script` with a paid judge. Gives a copy of its folder before each change, with what had been asked."""
    images = []
    busy = []
    judge = Paid()

    def noting(function):
        def call(*arguments, **options):
            if not busy and folder.exists():
                busy.append(True)
                images.append((shutil.copytree(folder, folder.with_name(f"image-{len(images)}")), list(judge.asked)))
                busy.clear()
            return function(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir", "fsync"):
            patch.setattr(os, name, noting(getattr(os, name)))
        session = script(folder, judge)
        session.run()
    return session, images


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:WinRateCallback is not replayable")
def test_a_kill_at_any_write_loses_no_step_asks_nothing_twice_and_leaves_no_debris(base, tmp_path, monkeypatch):
    def script(folder, judge):
        callbacks = [SyncRefModelCallback(ref_model_sync_steps=3), BEMACallback(update_freq=1), WinRateCallback(judge)]
        options = dict(save_steps=2, save_total_limit=1, max_steps=5, batch_size=2, max_new_tokens=3, **EVALUATED)
        return tiny.session(base, judge=judge, callbacks=callbacks, output_dir=folder, resume=True, **options)

    whole, images = images_at_every_write(script, tmp_path / "run", monkeypatch)
    assert len(images) > 100
    for image, asked in images[:: int(os.environ.get("ODPO_KIT_EVERY", 3))]:
        logged = (image / "history.jsonl").read_text().splitlines() if (image / "history.jsonl").exists() else []
        session = script(image, judge := Paid())
        assert session.global_step >= max([0, *(json.loads(line)["step"] for line in logged)]), image
        session.run(5 - session.global_step)
        assert_same_run(session, outcome(whole))
        assert session.evaluations.equals(whole.evaluations) and session.completions.equals(whole.completions)
        assert Counter(asked + judge.asked) == Counter(whole.judge.asked), image
        assert (debris(image), names(image)) == ([], ["checkpoint-5"]), image
        session.close()


def label_two_batches_and_one_pair(session):
    session.start(5)
    for step in (1, 2):
        until(lambda: session.status == "waiting" and not label_queue(session.judge).ready())
        label_all(session.judge)
        until(lambda step=step: session.global_step == step)
    until(lambda: not label_queue(session.judge).ready())
    label_queue(session.judge).label(label_queue(session.judge).progress().card.key, "tie")
    session.pause()
    return session.judge.to_frame()


def test_labels_come_back_after_a_restart_in_a_checkpoint_and_in_another_folder(tmp_path):
    session = tiny.session(judge=HumanJudge(), output_dir=tmp_path / "run")
    labels = label_two_batches_and_one_pair(session)
    assert len(labels) == 9
    killed = shutil.copytree(tmp_path / "run", tmp_path / "killed")
    moved = Session.load(killed, step=2, dataset=tiny.PROMPTS, judge=HumanJudge(), output_dir=tmp_path / "other")
    resumed = tiny.session(judge=HumanJudge(), output_dir=killed, resume=True)
    for each in (moved, resumed):
        assert each.judge.to_frame().equals(labels)
        assert_same_run(each, outcome(session))
    assert len((tmp_path / "other" / "labels.jsonl").read_text().splitlines()) == 9

    session = tiny.session(judge=HumanJudge())
    labels = label_two_batches_and_one_pair(session)
    session.set(judge=tiny.letters)
    between = Session.load(session.save(tmp_path / "saved"), **CODE)
    loaded = Session.load(between.save(tmp_path / "again"), dataset=tiny.PROMPTS, judge=HumanJudge())
    assert loaded.judge.to_frame().equals(labels)


def test_a_label_that_was_taken_back_after_the_checkpoint_stays_so(tmp_path):
    session = tiny.session(judge=HumanJudge(), output_dir=tmp_path)
    label_two_batches_and_one_pair(session)
    session.stop()
    label_queue(session.judge).undo()
    assert len(Session.load(tmp_path, dataset=tiny.PROMPTS, judge=HumanJudge()).judge.to_frame()) == 8
