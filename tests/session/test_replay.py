"""Going back to any step by replay: `fork(step=n)` and `rewind(n)`."""

import copy
import gc
import json
import random
import shutil
import warnings
import weakref
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from peft import LoraConfig

from odpo_kit import BEMACallback, Callback, Session, SyncRefModelCallback
from odpo_kit.averaging import sync_reference
from odpo_kit.errors import ConfigError, OdpoWarning, StateError
from odpo_kit.sampling import TorchSampler
from odpo_kit.storage import _archive
from odpo_kit.training import _scoring
from odpo_kit.training._loop import Loop
from tests import tiny
from tests.session import format_1

pytestmark = pytest.mark.filterwarnings("error:.*(replay|bit for bit):odpo_kit.errors.OdpoWarning")
PAIRS = [{"prompt": prompt, "chosen": " good", "rejected": " bad film"} for prompt in tiny.PROMPTS]
CODE = dict(dataset=tiny.PROMPTS, judge=tiny.letters)


def state_of(session):
    """All that decides the next update, read without a snapshot, which a replay could start from."""
    learner = session._loop.learner
    reference = None if session.ref_model is None else tiny.weights(session.ref_model)
    optimizer = copy.deepcopy(learner.optimizer.state_dict()["state"])
    options = {name: value for name, value in vars(session.config).items() if name != "output_dir"}
    plain = {"options": options, "epoch": session.epoch, "step": session.global_step, "scale": learner.scale.value}
    return {"weights": tiny.weights(session.model), "reference": reference, "optimizer": optimizer}, plain


def assert_state(session, expected):
    tensors, plain = state_of(session)
    assert plain == expected[1]
    torch.testing.assert_close(tensors, expected[0], atol=0, rtol=0)


def run_and_note(session, steps):
    """The state at each step, from the present one on."""
    states = {session.global_step: state_of(session)}
    for _ in range(steps):
        session.step()
        states[session.global_step] = state_of(session)
    return states


def meddle(session):
    weight = next(weight for weight in session.model.parameters() if weight.requires_grad)
    weight.data += 0.01


@pytest.fixture
def updates(monkeypatch):
    """The steps from which updates are made."""
    made, real = [], Loop.update
    monkeypatch.setattr(Loop, "update", lambda loop, *a, **k: made.append(loop.step) or real(loop, *a, **k))
    return made


class Spies:
    """A judge and a sampler that count their calls. The judge never answers alike twice."""

    def __init__(self, seed):
        self.calls = 0
        dice = random.Random(seed)

        def judge(completions):
            self.calls += 1
            return [dice.choice([0, 1, dice.random()]) for _ in completions]

        spies = self

        class Sampler(TorchSampler):
            def _complete(self, *arguments):
                spies.calls += 1
                return super()._complete(*arguments)

        self.judge, self.sampler = judge, Sampler()


def own_loss(batch):
    return (batch.rejected_logps.sum(1) - batch.chosen_logps.sum(1)).tanh() * batch.beta


EDITS = [
    {"beta": 0.3},
    {"beta": [0.05, 0.4]},
    {"learning_rate": 2e-2},
    {"micro_batch_size": 1},
    {"micro_batch_size": None},
    {"batch_size": 3},
    {"max_grad_norm": 0.01},
    {"sft_weight": 0.5},
    {"loss_type": "simpo"},
    {"loss_type": "orpo"},
    {"temperature": 1.3},
]
WITH_REFERENCE = [{"loss_type": "ipo"}, {"loss_type": "sigmoid"}, {"loss_type": own_loss}]


class RandomLife:
    """Does things to a run at random, and notes its state at the last moment of each step."""

    def __init__(self, seed, folder):
        self.dice = dice = random.Random(seed)
        self.spies, self.folder, self.saved = Spies(seed), folder, []
        online, adapter, by_name = (seed % 2 == 0), (seed // 2 % 2 == 0), dice.random() < 0.5
        self.base = tiny.folder(folder / "base")
        self.code = dict(dataset=tiny.PROMPTS if online else PAIRS, judge=self.spies.judge if online else None)
        self.code["sampler"] = self.spies.sampler
        if dice.random() < 0.3:
            self.code["optimizer"] = lambda weights: torch.optim.SGD(weights, lr=0.01, momentum=0.9)
        self.session = tiny.session(
            self.base if by_name or adapter else None,
            peft_config=LoraConfig(r=2) if adapter else None,
            loss_type=dice.choice(["sigmoid", "sigmoid", "orpo"]),
            precision=dice.choice(["float32", "float32", "bfloat16", "float16"]),
            warmup_steps=dice.choice([0, 3]),
            **self.code,
        )
        self.states = {0: state_of(self.session)}

    def live(self, actions):
        kinds = [self.step] * 5 + [self.edit, self.edit, self.by_hand, self.edited_pairs, self.sync, self.sync]
        kinds += [self.save, self.load, self.load, self.fork, self.fork_earlier, self.rewind, self.meddle]
        for _ in range(actions):
            self.dice.choice(kinds)()
            step = self.session.global_step
            self.states = {n: state for n, state in self.states.items() if n < step} | {step: state_of(self.session)}

    def step(self):
        self.session.step()

    def edit(self):
        self.session.set(**self.dice.choice(EDITS + WITH_REFERENCE * (self.session.ref_model is not None)))

    def by_hand(self):
        self.session.update(self.session.make_pairs(self.dice.sample(PAIRS, 2)))

    def edited_pairs(self):
        pairs = self.session.next_pairs()
        self.session.update(pairs.swap(0)[::2] if len(pairs) else pairs)
        self.states[self.session.global_step] = state_of(self.session)
        self.session.update(pairs)  # stale by now

    def sync(self):
        if self.session.ref_model is not None:
            sync_reference(self.session.model, self.session.ref_model, self.dice.random())

    def meddle(self):
        meddle(self.session)

    def save(self):
        path = self.session.save(self.folder / f"saved-{self.dice.random()}")
        self.saved.append((path, dict(self.states), self.session.config.loss_type))

    def load(self):
        if not self.saved or self.dice.random() < 0.6:
            self.save()
        path, self.states, loss = self.dice.choice(self.saved[-2:])
        journal = pd.concat(map(pd.read_parquet, path.glob("journal-*.parquet")))
        past = {"own_loss": own_loss} if journal.body.str.contains("own_loss").any() else {}
        self.session = Session.load(path, loss_type=loss, past_losses=past, **self.code)
        if self.dice.random() < 0.5:
            shutil.rmtree(path)  # so that a replay cannot start from it
            self.saved = [each for each in self.saved if each[0] != path]

    def fork(self):
        self.session = self.session.fork(seed=self.dice.randrange(100))

    def fork_earlier(self):
        self.session = self.session.fork(step=self.dice.randint(0, self.session.global_step), beta=0.2)

    def rewind(self):
        self.session.rewind(self.dice.randint(self.session.global_step // 2, self.session.global_step))


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 16))])
@pytest.mark.filterwarnings("ignore:(?!.*(replay|bit for bit)):odpo_kit.errors.OdpoWarning")
def test_after_any_mix_of_actions_a_fork_at_step_n_has_the_state_of_step_n(seed, tmp_path):
    life = RandomLife(seed, tmp_path)
    life.step()
    life.states[1] = state_of(life.session)
    life.live(24)
    while life.session.global_step < 4:
        life.live(1)
    before, calls = state_of(life.session), life.spies.calls
    assert list(life.states) == list(range(life.session.global_step + 1))
    for step, state in life.states.items():
        fork = life.session.fork(step=step)
        assert_state(fork, state)
        pd.testing.assert_frame_equal(
            fork.history, life.session.history[:step][fork.history.columns], check_dtype=False
        )
    assert life.spies.calls == calls and (calls > 0) == (life.session.judge is not None)
    assert_state(life.session, before)


def test_a_fork_at_an_earlier_step_goes_on_as_the_run_did():
    session = tiny.session(callbacks=[SyncRefModelCallback(ref_model_sync_steps=2)])
    states = run_and_note(session, 6)
    fork = session.fork(step=3)
    assert fork.completions.step.max() == 3 and fork.monitor.label == "fork 1 (step=3)"
    fork.run(3)
    assert_state(fork, states[6])
    assert tiny.figures(fork.history).equals(tiny.figures(session.history))


def test_a_replay_begins_at_the_nearest_state_that_still_exists(updates, tmp_path):
    session = tiny.session(output_dir=tmp_path, save_steps=3)
    states = run_and_note(session, 5)
    snapshot = session.snapshot()
    states |= run_and_note(session, 1)
    session.set(save_steps=None)
    states |= run_and_note(session, 2)

    def replayed(step):
        updates.clear()
        assert_state(session.fork(step=step), states[step])
        return list(updates)

    assert (replayed(2), replayed(4), replayed(5), replayed(7), replayed(8)) == ([0, 1], [3], [], [6], [])
    del snapshot
    gc.collect()
    assert replayed(5) == [3, 4]
    shutil.rmtree(tmp_path / "checkpoint-3")
    assert replayed(4) == [0, 1, 2, 3]


def test_a_loaded_run_replays_from_its_other_checkpoints_but_not_from_another_line(updates, tmp_path):
    with tiny.session(output_dir=tmp_path / "run", save_steps=2) as session:
        states = run_and_note(session, 6)
        other = session.fork(step=2, beta=0.9)
        other.run(2)
    loaded = Session.load(tmp_path / "run", **CODE)
    updates.clear()
    assert_state(loaded.fork(step=5), states[5])
    shutil.rmtree(tmp_path / "run" / "checkpoint-4")
    shutil.copytree(other.save(tmp_path / "other"), tmp_path / "run" / "checkpoint-4")
    assert_state(loaded.fork(step=5), states[5])
    assert updates == [4, 2, 3, 4]


def test_a_replay_divides_the_step_as_the_run_had_to(monkeypatch):
    real, sizes, limit = _scoring.batch_logps, [], [4]

    def small_device(model, prompts, *rest):
        if len(prompts) > limit[0]:
            raise torch.OutOfMemoryError
        sizes.append(len(prompts))
        return real(model, prompts, *rest)

    monkeypatch.setattr(_scoring, "batch_logps", small_device)
    session = tiny.session(dataset=PAIRS, judge=None, batch_size=8, micro_batch_size=8)
    states = run_and_note(session, 2)
    session._loop._micro_batcher.halvings, limit[0] = 0, 100
    sizes.clear()
    assert_state(session.fork(step=1), states[1])
    assert sizes == [4] * 4  # and none of them for the reference


def test_a_skipped_step_and_one_without_pairs_are_replayed_too():
    session = tiny.session()
    states = run_and_note(session, 1)
    session.set(loss_type=lambda batch: batch.chosen_logps.sum(1) * torch.nan)
    with pytest.warns(OdpoWarning, match="not finite"):
        states |= run_and_note(session, 1)
    session.set(loss_type="sigmoid", judge=lambda completions: [0] * len(completions))
    states |= run_and_note(session, 1)
    session.set(judge=tiny.letters)
    states |= run_and_note(session, 2)
    for step, state in states.items():
        assert_state(session.fork(step=step), state)


def test_weight_decay_that_was_changed_on_loading_is_replayed_as_it_was(tmp_path):
    session = tiny.session(weight_decay=0.5)
    states = run_and_note(session, 2)
    loaded = Session.load(session.save(tmp_path), weight_decay=0.0, **CODE)
    loaded.step()
    assert_state(loaded.fork(step=1), states[1])


def test_rewinding_to_a_step_takes_back_options_judge_sampler_and_logs(tmp_path):
    sampler = Spies(0).sampler
    session = tiny.session(output_dir=tmp_path, sampler=sampler, eval_dataset=tiny.PROMPTS[:2], eval_steps=1)
    states = run_and_note(session, 2)
    snapshot = session.snapshot()
    for target in (1, 0):
        session.set(beta=0.7, judge=lambda completions: [len(text) for text in completions], sampler=None)
        session.run(1)
        session.rewind(snapshot)
        assert session._loop.setup.sampler is sampler
        session.rewind(target)
        assert_state(session, states[target])
        assert session.judge is tiny.letters and session._loop.setup.sampler is sampler
        assert len(session.history) == target and set(session.monitor.log.evaluations().step) <= {1}
    session.run(2)
    lines = [json.loads(line) for line in (tmp_path / "journal.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines if line["kind"] == "update"] == [1, 2]
    assert list(tmp_path.glob("set-aside-*/journal.jsonl"))


def test_the_journal_holds_what_was_trained_on(tmp_path):
    rows = [{"prompt": prompt, "topic": f"topic {index}"} for index, prompt in enumerate(tiny.PROMPTS)]
    step = tiny.session(dataset=rows, output_dir=tmp_path).step()
    begin, update = map(json.loads, (tmp_path / "journal.jsonl").read_text().splitlines())
    assert begin["body"]["options"]["beta"] == 0.1 and begin["body"]["code"] == {"judge": "letters"}
    frame = step.pairs.to_frame()
    assert len(update["body"]["groups"]) == len(frame) > 0
    for group, pair in zip(update["body"]["groups"], frame.itertuples(), strict=True):
        chosen, rejected = group["completions"]
        assert rows[group["row"]] == {"prompt": group["prompt"], **group["columns"]} and group["row"] == pair.row
        assert (group["ids"], chosen["ids"], rejected["ids"]) == (pair.prompt_ids, pair.chosen_ids, pair.rejected_ids)
        assert (chosen["score"], rejected["score"]) == (pair.chosen_score, pair.rejected_score)


@pytest.mark.parametrize("step", [-1, 3, 1.0, "1", True])
def test_a_step_that_the_run_has_not_had_is_refused(step):
    session = tiny.session()
    states = run_and_note(session, 2)
    for call in (lambda: session.fork(step=step), lambda: session.rewind(step)):
        with pytest.raises(ConfigError, match=r"from 0 to 2|a step's number"):
            call()
    assert_state(session, states[2])


def test_a_bad_option_is_refused_before_any_replay(updates):
    session = tiny.session()
    session.run(2)
    updates.clear()
    with pytest.raises(ConfigError, match="beta"):
        session.fork(step=1, beta=-1)
    assert updates == []


def test_a_replay_that_is_not_exact_says_so_in_the_fork_alone():
    session = tiny.session(loss_type=lambda batch: own_loss(batch) * torch.rand(len(batch.chosen_logps)))
    session.run(3)
    with pytest.warns(OdpoWarning, match="From step 1 on.*not bit for bit"):
        fork = session.fork(step=2)
    assert "replay" in set(fork.events.name) and "replay" not in set(session.events.name)


def interrupt(*_):
    raise KeyboardInterrupt


def test_an_interrupted_rewind_leaves_the_session_as_it_was(monkeypatch):
    session = tiny.session(callbacks=[count := Count(replayable=True)])
    states = run_and_note(session, 2)
    session.set(beta=0.7)
    states |= run_and_note(session, 1)
    with monkeypatch.context() as patch:
        patch.setattr(_scoring, "batch_logps", interrupt)
        with pytest.raises(KeyboardInterrupt):
            session.rewind(1)
    assert_state(session, states[3])
    session.step()
    assert list(session.history.step) == [step for step, _ in count.steps] == [1, 2, 3, 4]
    assert_state(session.fork(step=3), states[3])


def test_a_session_that_was_left_half_restored_can_only_go_back(monkeypatch, tmp_path):
    session = tiny.session()
    states = run_and_note(session, 3)
    with monkeypatch.context() as patch:
        patch.setattr(session._loop.learner, "_load_optimizer", interrupt)
        with pytest.raises(KeyboardInterrupt):
            session.rewind(2)
    for call in (session.step, session.snapshot, lambda: session.set(beta=0.5), lambda: session.save(tmp_path)):
        with pytest.raises(StateError, match="failed partway"):
            call()
    with pytest.raises(StateError, match="failed partway"):
        session.save_pretrained(tmp_path)
    session.rewind(3)
    assert_state(session, states[3])
    session.step()


def test_the_state_of_an_inexact_fork_is_not_taken_for_its_parents(tmp_path):
    session = tiny.session(loss_type=lambda batch: own_loss(batch) * torch.rand(len(batch.chosen_logps)))
    session.run(3)
    with pytest.warns(OdpoWarning, match="not bit for bit"):
        fork = session.fork(step=2)
    kept = fork.snapshot(), fork.save(tmp_path)
    with pytest.warns(OdpoWarning, match="not bit for bit"):
        session.rewind(kept[0].step)


def test_a_write_to_one_number_that_torch_does_not_count_is_kept():
    session = tiny.session()
    session.run(2)
    session.model.get_input_embeddings().weight.data[7, 1] = 0.5
    states = run_and_note(session, 2)
    for step, state in states.items():
        assert_state(session.fork(step=step), state)


def test_a_run_with_no_reference_loads_its_start_again_or_says_that_it_cannot(tmp_path):
    session = tiny.session(tiny.folder(tmp_path / "base"), loss_type="orpo")
    states = run_and_note(session, 2)
    assert not list(session.save(tmp_path / "saved").glob("kept-*"))
    assert_state(session.fork(step=1), states[1])
    tiny.folder(tmp_path / "base", seed=1)
    with pytest.raises(StateError, match=r"starting model.*has changed"):
        session.rewind(1)
    assert_state(session, states[2])


def test_a_start_that_cannot_be_loaded_again_is_spilled_and_goes_with_checkpoints(tmp_path):
    session = tiny.session(loss_type="orpo", output_dir=tmp_path, save_steps=2)
    states = run_and_note(session, 4)
    first, second = (next(path.glob("kept-*.safetensors")) for path in session.checkpoints)
    assert first.samefile(second)
    spilled = session._assembly.parts.archive._folder
    session.close()
    assert not spilled.exists()
    loaded = Session.load(tmp_path, output_dir=None, **CODE)
    shutil.rmtree(tmp_path)
    assert_state(loaded.fork(step=1), states[1])


@pytest.mark.parametrize("limit", ["_BUDGET", "_MOST_STATES"])
def test_states_after_outside_changes_have_a_budget(limit, monkeypatch):
    monkeypatch.setattr(_archive, limit, 1)
    session = tiny.session()
    states = run_and_note(session, 1)
    for _ in range(3):
        session.step()
        meddle(session)
        states[session.global_step] = state_of(session)
    states |= run_and_note(session, 2)
    for step in (1, 4, 5):
        assert_state(session.fork(step=step), states[step])
    with pytest.raises(StateError, match=r"state at step 3.*dropped"):
        session.fork(step=3)


@pytest.mark.parametrize("what", ["base", "reference"])
def test_overwriting_shared_tensors_is_a_barrier(what):
    session = tiny.session(peft_config=LoraConfig(r=2) if what == "base" else None)
    session.run(2)
    with torch.no_grad():
        (session.model if what == "base" else session.ref_model).get_input_embeddings().weight.mul_(1.1)
    states = run_and_note(session, 2)
    with pytest.raises(StateError, match="At step 2, frozen weights or the reference were overwritten"):
        session.fork(step=1)
    assert_state(session.fork(step=3), states[3])


def test_a_fork_that_is_changed_at_step_0_does_not_displace_its_parents_start(monkeypatch):
    monkeypatch.setattr(_archive, "_BUDGET", 1)
    session = tiny.session(loss_type="orpo")
    states = run_and_note(session, 2)
    fork = session.fork(step=0)
    for _ in range(2):
        meddle(fork)
        fork.step()
    assert_state(session.fork(step=1), states[1])


class Clamp(Callback):
    def __init__(self, bound):
        self.bound = bound

    def on_step(self, run, metrics):
        with torch.no_grad():
            for weight in run.model.parameters():
                weight.clamp_(-self.bound, self.bound)


def test_a_write_that_changes_nothing_keeps_no_state_and_many_real_ones_are_warned_of(tmp_path):
    session = tiny.session(dataset=PAIRS, judge=None, callbacks=[clamp := Clamp(100)])
    session.run(2)
    assert not list(session.save(tmp_path).glob("kept-*"))
    clamp.bound = 0.01
    with pytest.warns(OdpoWarning, match="changed from outside 10 times"):
        session.run(11)


def overwrite(reference):
    reference.load_state_dict(tiny.model(seed=5).state_dict())


@pytest.mark.parametrize("how", ["then a sync", "in a fork", "then a rewind"])
def test_an_overwritten_first_reference_is_never_given_out_as_the_old_one(how, tmp_path):
    session = tiny.session(output_dir=tmp_path, save_steps=1)
    session.run(2)
    snapshot = session.snapshot()
    if how == "in a fork":
        sync_reference(session.model, session.ref_model, 0.5)
        overwrite(session.fork(step=1).ref_model)
    else:
        overwrite(session.ref_model)
    if how == "then a sync":
        sync_reference(session.model, session.ref_model, 0.5)
    if how == "then a rewind":
        with pytest.warns(OdpoWarning, match="changed in place since this snapshot"):
            session.rewind(snapshot)
    with pytest.raises(StateError, match="overwritten in place"):
        session.fork(step=1)


def test_a_snapshot_whose_synced_reference_was_overwritten_is_passed_over():
    session = tiny.session()
    session.step()
    sync_reference(session.model, session.ref_model, 0.5)
    states = run_and_note(session, 1)
    snapshot = session.snapshot()
    session.step()
    overwrite(session.ref_model)
    assert_state(session.fork(step=snapshot.step), states[2])


def test_a_judge_that_only_a_fork_had_goes_with_that_fork():
    session = tiny.session()
    judge = Spies(0).judge
    fork = session.fork(judge=judge)
    fork.step()
    alive = weakref.ref(judge)
    fork.close()
    del judge
    gc.collect()
    assert alive() is None and session.step()


def test_a_forks_snapshot_brings_its_own_judge_of_the_same_name():
    session = tiny.session()
    theirs, ours = Spies(0).judge, Spies(1).judge
    fork = session.fork(judge=theirs)
    fork.run(2)
    session.set(judge=ours)
    session.rewind(fork.snapshot())
    assert session.fork(step=1).judge is theirs


def test_numbers_that_json_lacks_are_written_as_json_and_replayed(tmp_path):
    rows = [pair | {"chosen_score": float("inf"), "rejected_score": 0, "size": np.longdouble(2)} for pair in PAIRS]

    def loss(batch):
        return own_loss(batch) * batch.chosen_scores.clamp(max=2)

    session = tiny.session(dataset=rows, judge=None, loss_type=loss, output_dir=tmp_path)
    states = run_and_note(session, 2)
    line = (tmp_path / "journal.jsonl").read_text().splitlines()[-1]
    group = json.loads(line, parse_constant=pytest.fail)["body"]["groups"][0]
    assert group["completions"][0]["score"] == "inf"
    assert_state(session.fork(step=1), states[1])


def test_a_past_loss_is_asked_for_by_name(tmp_path):
    session = tiny.session(loss_type=own_loss)
    states = run_and_note(session, 2)
    session.set(loss_type="sigmoid")
    session.step()
    folder = session.save(tmp_path)
    with pytest.raises(StateError, match=r"past_losses=\{'own_loss': \.\.\.\}"):
        Session.load(folder, **CODE).fork(step=1)
    with pytest.raises(ConfigError, match="Did you mean 'own_loss'"):
        Session.load(folder, past_losses={"own_los": own_loss}, **CODE)
    assert_state(Session.load(folder, past_losses={"own_loss": own_loss}, **CODE).fork(step=1), states[1])


def test_a_past_judge_that_is_gone_is_named_in_a_warning(tmp_path):
    def first_judge(completions):
        return [len(text) for text in completions]

    session = tiny.session(judge=first_judge)
    states = run_and_note(session, 2)
    session.set(judge=tiny.letters)
    loaded = Session.load(session.save(tmp_path), **CODE)
    with pytest.warns(OdpoWarning, match="the judge was first_judge"):
        fork = loaded.fork(step=1)
    assert fork.judge is tiny.letters
    assert_state(fork, states[1])


class Count(Callback):
    def __init__(self, replayable):
        self.replayable, self.steps = replayable, []

    def on_step(self, run, metrics):
        self.steps = [*self.steps, (run.global_step, metrics["step"])]

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = list(state["steps"])


def callbacks_of(session):
    return session._assembly.callbacks.callbacks


def test_replayable_callbacks_are_brought_along():
    session = tiny.session(callbacks=[bema := BEMACallback(update_freq=1), Count(replayable=True)])
    session.run(2)
    average = copy.deepcopy(bema.weights())
    session.run(2)
    forked_bema, count = callbacks_of(session.fork(step=2))
    assert tiny.same_weights(forked_bema.weights(), average) and count.steps == [(1, 1), (2, 2)]
    assert not tiny.same_weights(bema.weights(), average)


def test_other_callbacks_keep_their_last_saved_state_with_a_warning():
    session = tiny.session(callbacks=[Count(replayable=False)])
    session.run(1)
    snapshot = session.snapshot()
    session.run(2)
    with pytest.warns(OdpoWarning, match="Count is not replayable, so at step 2 it has its state of step 1"):
        assert callbacks_of(session.fork(step=2))[0].steps == [(1, 1)]
    with warnings.catch_warnings(action="error"):
        assert callbacks_of(session.fork(step=snapshot.step))[0].steps == [(1, 1)]


class SlowStart(Count):
    def on_start(self, run):
        run.set(learning_rate=run.config.learning_rate / 10)


def test_with_nothing_saved_a_callback_has_the_state_that_its_start_left(tmp_path):
    session = tiny.session(callbacks=[count := SlowStart(replayable=False)])
    session.run(3)
    rate = session.config.learning_rate
    loaded = Session.load(session.save(tmp_path), callbacks=[again := SlowStart(replayable=False)], **CODE)
    with pytest.warns(OdpoWarning, match="at step 2 it has its state of step 0"):
        session.rewind(2)
    session.step()
    assert count.steps == [(3, 3)] and session.config.learning_rate == rate
    with pytest.warns(OdpoWarning, match="at step 2 it is started again"):
        loaded.rewind(2)
    assert again.steps == []


def test_a_callback_need_not_have_a_state_before_its_first_step():
    class Last(Callback):
        def on_step(self, run, metrics):
            self.loss = metrics["loss"]

        def state_dict(self):
            return {"loss": self.loss}

    session = tiny.session(loss_type="orpo", callbacks=[last := Last()])
    assert session.step().metrics["loss"] == last.loss


class Shrink(Callback):
    replayable = True
    factor = 0.99

    def on_step(self, run, metrics):
        for weight in run.model.parameters():
            weight.data *= self.factor


def test_a_replayable_callback_that_moves_the_weights_costs_no_kept_state_and_must_be_there(tmp_path):
    session = tiny.session(callbacks=[Shrink(), SyncRefModelCallback(ref_model_sync_steps=1)])
    states = run_and_note(session, 3)
    assert_state(session.fork(step=2), states[2])
    assert not list(session.save(tmp_path).glob("kept-*"))
    with pytest.raises(StateError, match="a Shrink changed the weights"):
        Session.load(tmp_path, callbacks=(), **CODE).fork(step=2)
    other = Shrink()
    other.factor = 0.9
    with pytest.warns(OdpoWarning, match="From step 1 on"):
        Session.load(tmp_path, callbacks=[other], **CODE).fork(step=1)


@pytest.mark.parametrize("name", ["full", "adapter"])
def test_the_journal_of_a_format_1_run_begins_where_it_is_loaded(name, tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "stored" / "format-1", tmp_path / "copy")
    session = Session.load(folder / name, **format_1.code(folder, name))
    states = run_and_note(session, 3)
    session.close()
    again = Session.load(folder / name, **format_1.code(folder, name))
    assert list(again.history.step) == [1, 2, 3, 4, 5, 6] and list(again.completions.step.unique()) == list(range(1, 7))
    for step in (3, 5):
        assert_state(again.fork(step=step), states[step])
    with pytest.raises(StateError, match=r"journal begins at step 3.*format 1"):
        again.fork(step=2)
