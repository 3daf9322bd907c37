"""Two sessions and one folder; and what a session keeps to itself."""

import asyncio
import shutil
import threading
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from peft import LoraConfig

from odpo_kit import BEMACallback, Callback, LogCompletionsCallback, Session, WinRateCallback, attach
from odpo_kit.errors import ConfigError, OdpoWarning, StateError, StorageError
from odpo_kit.sampling import TorchSampler
from odpo_kit.session import _driving, _waiting
from tests import tiny
from tests.session.test_control import PauseAt, assert_same_run, outcome, straight, until
from tests.session.test_storage import CODE, names


def content(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.parent.name != "live"}


def test_a_run_and_its_fork_cannot_be_saved_to_the_same_place(tmp_path):
    session = tiny.session()
    session.step()
    fork = session.fork(beta=0.5)
    for first, second, name in [(session, fork, "a"), (fork, session, "b")]:
        before = content(first.save(tmp_path / name / "checkpoint-1"))
        for place in (tmp_path / name / "checkpoint-1", tmp_path / name):
            with pytest.raises(StorageError, match="checkpoint-1-1"):
                second.save(place)
        assert content(tmp_path / name) == before


def test_a_strangers_checkpoint_is_moved_aside_and_a_sessions_own_is_replaced(tmp_path):
    tiny.session(beta=0.3).save(tmp_path)
    session = tiny.session()
    with pytest.warns(OdpoWarning, match="replaced-1"):
        session.save(tmp_path)
    session.step()
    session.save(tmp_path)
    session.rewind(0)
    session.save(tmp_path)
    assert names(tmp_path, "replaced-*") == ["replaced-1"]
    assert [Session.load(path, **CODE).config.beta for path in (tmp_path, tmp_path / "replaced-1")] == [0.1, 0.3]


def test_of_two_sessions_loaded_from_one_folder_only_the_first_to_write_may(tmp_path):
    tiny.session(output_dir=tmp_path).run(2)
    first, second, third = (Session.load(tmp_path, **CODE) for _ in range(3))
    second.compare(["A"])
    first.run(3)
    before = content(tmp_path)
    pairs = second.next_pairs()
    for write in (second.step, second.run, second.start, second.save, lambda: second.update(pairs)):
        with pytest.raises(StorageError, match="Another session has written"):
            write()
    assert (second.global_step, second.status) == (2, "idle")
    second.close()
    third.set(beta=0.5)
    with pytest.warns(OdpoWarning, match="not saved|without saving"):
        third.close()
    assert content(tmp_path) == before and Session.load(tmp_path, **CODE).global_step == 5


def test_a_writer_that_was_displaced_is_refused_and_can_keep_its_work_elsewhere(tmp_path):
    first = tiny.session(output_dir=tmp_path / "run")
    first.run(1)
    Session.load(tmp_path / "run", **CODE).run(2)
    first.set(beta=0.5)
    with pytest.raises(StorageError, match="Another session has written"):
        first.step()
    assert Session.load(first.save(tmp_path / "mine"), **CODE).config.beta == 0.5
    with pytest.warns(OdpoWarning, match="without saving"):
        first.close()
    assert Session.load(tmp_path / "run", **CODE).global_step == 3 and attach(tmp_path / "run").config.beta == 0.1


def test_the_lock_is_held_in_a_step_and_a_pause_and_goes_with_the_session(tmp_path):
    class Intrudes(Callback):
        def on_step(self, run, metrics):
            with pytest.raises(StorageError, match="still going"):
                Session.load(tmp_path / "checkpoint-1", callbacks=(), **CODE).step()

    tiny.session(output_dir=tmp_path).run(1)
    session = Session.load(tmp_path, callbacks=[Intrudes(), PauseAt(3)], **CODE)
    session.step()
    session.run(5)
    assert session.status == "paused"
    other = Session.load(tmp_path, step=3, callbacks=(), **CODE)
    with pytest.raises(StorageError, match="paused there"):
        other.step()
    del session
    assert other.step().metrics["step"] == 4


def test_a_checkpoint_that_was_copied_elsewhere_leaves_its_runs_folder_alone(tmp_path):
    tiny.session(output_dir=tmp_path / "run", save_steps=1).run(3)
    copy = shutil.copytree(tmp_path / "run" / "checkpoint-1", tmp_path / "copy")
    before = content(tmp_path)
    with pytest.warns(OdpoWarning, match="outside its run's folder"):
        session = Session.load(copy, **CODE)
    session.run(3)
    with pytest.raises(StorageError, match="not this session's output_dir"):
        session.save(tmp_path / "run")
    assert_same_run(session, straight(4))
    session.close()
    assert content(tmp_path) == before


def scale_head(session):
    with torch.no_grad():
        session.model.lm_head.weight.mul_(2)


@pytest.mark.parametrize("ending", ["stop", "close"])
@pytest.mark.parametrize("change", [lambda s: s.set(beta=0.5), lambda s: s.rewind(1), scale_head])
def test_stopping_and_closing_save_whatever_differs_from_the_saved_state(change, ending, tmp_path):
    session = tiny.session(output_dir=tmp_path)
    session.run(2)
    change(session)
    expected = outcome(session)
    getattr(session, ending)()
    loaded = Session.load(max(tmp_path.glob("checkpoint-*")), **CODE)
    assert loaded.config == session.config
    assert_same_run(loaded, expected)
    before = content(tmp_path)
    session.close()
    loaded.close()
    assert content(tmp_path) == before


def test_closing_never_destroys_the_weights_that_a_run_ended_with(tmp_path):
    session = tiny.session(output_dir=tmp_path)
    session.run(2)
    expected = outcome(session)
    before = content(tmp_path)
    with Session.load(tmp_path, **CODE) as looker:
        scale_head(looker)
    assert content(tmp_path) == before
    scale_head(session)
    session.stop()
    assert_same_run(Session.load(tmp_path / "set-aside-1" / "checkpoint-2", **CODE), expected)
    before = content(tmp_path)
    session.model.half()
    session.close()
    assert content(tmp_path) == before


def test_closing_does_not_save_a_look_into_the_past_or_another_sessions_training(tmp_path):
    session = tiny.session(model := tiny.model(), output_dir=tmp_path, save_steps=1)
    session.run(2)
    before = content(tmp_path)
    early = Session.load(tmp_path / "checkpoint-1", **CODE)
    early.set(temperature=0.5)
    with pytest.warns(OdpoWarning, match="later steps"):
        early.close()
    with pytest.warns(OdpoWarning, match="Another session has trained"):
        tiny.session(model).step()
    session.close()
    assert content(tmp_path) == before


@pytest.mark.parametrize("online", [True, False])
def test_held_out_data_is_read_once_and_paths_are_fixed_when_given(online, tmp_path, monkeypatch, recwarn):
    def script(output_dir):
        callbacks = [LogCompletionsCallback(), BEMACallback(update_freq=1)]
        options = dict(eval_dataset="held.jsonl", eval_steps=1, callbacks=callbacks, peft_config=LoraConfig(r=2))
        return tiny.session("base", "rows.jsonl", tiny.letters if online else None, output_dir=output_dir, **options)

    monkeypatch.chdir(tmp_path)
    tiny.folder("base")
    rows = [f'{{"prompt": "{prompt}", "chosen": " good", "rejected": " bad"}}\n' for prompt in tiny.PROMPTS]
    Path("rows.jsonl").write_text("".join(rows))
    Path("held.jsonl").write_text("".join(rows[:3]))
    whole = script("straight")
    whole.run(3)
    session = script("run")
    session.step()
    Path("held.jsonl").write_text("".join(rows[3:5]))
    session.step()
    Path("held.jsonl").unlink()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    fork = session.fork()
    for each in (session, fork):
        each.run(1)
        assert_same_run(each, outcome(whole))
    assert session.evaluate().metrics == whole.evaluate().metrics
    assert not [warning for warning in recwarn if "base" in str(warning.message)]
    assert not list(Path().iterdir()) and (tmp_path / "run" / "bema").is_dir()

    (tmp_path / "held.jsonl").write_text("".join(rows[3:5]))
    with pytest.warns(OdpoWarning, match="eval_dataset has other rows"):
        assert Session.load(tmp_path / "run", judge=session.judge, callbacks=()).global_step == 3


def test_weights_that_an_optimizer_left_half_updated_do_not_get_out(tmp_path):
    class Breaks(torch.optim.SGD):
        def step(self):
            if not armed:
                return super().step()
            self.param_groups[0]["params"][0].data += 1
            raise RuntimeError("halfway")

    armed = []
    script = dict(optimizer=lambda weights: Breaks(weights, 0.1), output_dir=tmp_path / "run", resume=True)
    session = tiny.session(**script)
    session.step()
    expected = outcome(session)
    armed.append(True)
    with pytest.raises(StateError, match="half updated"):
        session.run(1)
    armed.clear()
    for call in (
        session.fork,
        session.snapshot,
        session.save,
        lambda: session.save_pretrained(tmp_path / "model"),
        lambda: session.evaluate(["A"]),
    ):
        with pytest.raises(StateError, match="failed partway"):
            call()
    assert_same_run(session.fork(step=1), expected)
    session.close()
    assert not (tmp_path / "model").exists()
    assert_same_run(tiny.session(**script), expected)


def test_a_forks_callback_has_its_own_data_and_shares_what_is_not_data():
    class Collects(Callback):
        def __init__(self):
            self.steps = []
            self.nested = defaultdict(list, first=[])
            self.total = torch.zeros(())
            self.tools = [threading.Lock(), tiny.model()]

        def on_step(self, run, metrics):
            self.steps.append(run.global_step)
            self.nested["first"].append(run.global_step)
            self.total += 1
            seen.append(self)

    seen = []
    session = tiny.session(callbacks=[ours := Collects()])
    session.step()
    session.fork().run(2)
    theirs = seen[-1]
    assert (ours.steps, ours.nested["first"], ours.total) == ([1], [1], 1)
    assert (theirs.steps, theirs.nested["first"], theirs.total) == ([1, 2, 3], [1, 2, 3], 3)
    assert theirs.tools == ours.tools and theirs.tools is not ours.tools


@pytest.mark.parametrize("by_snapshot", [True, False])
def test_rewinding_brings_back_the_earlier_sampler(by_snapshot):
    session = tiny.session(sampler=(earlier := TorchSampler()))
    session.step()
    snapshot = session.snapshot()
    session.step()
    session.set(sampler=type("Later", (TorchSampler,), {})())
    session.rewind(snapshot if by_snapshot else 1)
    assert type(session._loop.setup.sampler) is type(earlier)


class Hangs:
    """A reward that does not come back from its third call."""

    def __init__(self):
        self.calls = 0
        self.release = threading.Event()

    def __call__(self, completions):
        self.calls += 1
        if self.calls == 3:
            self.release.wait(120)
        return tiny.letters(completions)


@pytest.fixture
def hangs(monkeypatch):
    monkeypatch.setattr(_waiting, "GRACE", 0.1)
    yield (judge := Hangs())
    judge.release.set()


@pytest.mark.parametrize("ending", ["stop", "close", "attached"])
@pytest.mark.parametrize("evaluation", [{}, dict(eval_dataset=["It is"], eval_steps=2)])
def test_a_run_whose_reward_hangs_can_be_saved_and_stopped(ending, evaluation, hangs, tmp_path):
    session = tiny.session(judge=hangs, output_dir=tmp_path, **evaluation)
    session.start(10)
    until(lambda: hangs.calls == 3)
    assert (attach(tmp_path) if ending == "attached" else session).save().name == "checkpoint-2"
    attach(tmp_path).stop() if ending == "attached" else getattr(session, ending)()
    until(lambda: session.status == "idle")
    assert not hangs.release.is_set()
    hangs.release.set()
    loaded = Session.load(tmp_path, **CODE, **evaluation) if ending == "close" else session
    loaded.run(2)
    assert_same_run(loaded, straight(4, **evaluation))


@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_another_thread_can_stop_a_run_that_hangs_on_the_main_one_and_no_made_up_score_counts(caught, hangs, tmp_path):
    def forgiving(completions):
        try:
            return hangs(completions)
        except caught:
            return [-100.0] * len(completions)

    session = tiny.session(judge=forgiving, output_dir=tmp_path)
    stopper = threading.Thread(target=lambda: until(lambda: hangs.calls == 3) or session.stop())
    stopper.start()
    assert len(session.run(10)) == 2 and not hangs.release.is_set()
    stopper.join()
    assert not names(tmp_path, "live/verdicts-*")


def test_a_save_while_a_callbacks_judge_is_asked_holds_no_half_of_the_evaluation(hangs, tmp_path):
    def script(judge, name):
        callbacks = [WinRateCallback(lambda completions: [-score for score in judge(completions)])]
        return tiny.session(
            eval_dataset=["It is"], eval_steps=1, callbacks=callbacks, output_dir=tmp_path / name, resume=True
        )

    whole = script(tiny.letters, "straight")
    whole.run(3)
    session = script(hangs, "run")
    session.start(3)
    until(lambda: hangs.calls == 3)
    session.save()
    shutil.copytree(tmp_path / "run", tmp_path / "killed")
    hangs.release.set()
    asyncio.run(session.wait())
    resumed = script(tiny.letters, "killed")
    resumed.run(1)
    for each in (session, resumed):
        assert_same_run(each, outcome(whole))
        assert each.evaluations.equals(whole.evaluations)


def test_an_edit_waits_for_the_step_whose_judge_is_being_asked(hangs):
    session = tiny.session(judge=hangs)
    session.start(3)
    until(lambda: hangs.calls == 3)
    editor = threading.Thread(target=session.set, kwargs={"beta": 0.5})
    editor.start()
    editor.join(0.2)
    hangs.release.set()
    editor.join()
    assert list(asyncio.run(session.wait()).beta) == [0.1] * 3 and session.config.beta == 0.5


def test_a_reward_may_use_its_session_in_the_background_too():
    def looks(completions):
        session.complete(["A"])
        if session.global_step == 1:
            session.pause()
        return tiny.letters(completions)

    session = tiny.session(judge=looks)
    session.start(5)
    assert len(asyncio.run(session.wait())) == 2 and session.status == "paused"


def test_a_second_start_says_that_another_run_is_going_and_how_to_stop_it(recwarn):
    session = tiny.session()
    session.start(10**6)
    session.fork().start(1)
    until(lambda: len(Session.running()) == 1)
    assert not [warning for warning in recwarn if "Another run" in str(warning.message)]
    session = tiny.session()
    with pytest.warns(OdpoWarning, match=r"Another run is going .* Session.running\(\)\[0\].stop\(\)"):
        session.start(10**6)
    Session.running()[0].stop()
    assert Session.running() == [session]
    session.close()


@pytest.mark.parametrize("kind", ["llama", "bloom"])  # the fast path and the padded one
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_are_an_error_that_names_the_overflow(kind, value):
    session = tiny.session(tiny.model(kind))
    session.model.get_output_embeddings().weight.data[7] = value
    for call in (session.step, lambda: session.evaluate(["A"]), lambda: session.compare(["A"], temperature=0)):
        with pytest.raises(StateError, match="overflowed"):
            call()


def test_float16_at_a_learning_rate_of_1_ends_with_that_error_and_never_a_kl_of_0():
    model = tiny.model(hidden_size=64, intermediate_size=256)
    session = tiny.session(model, precision="float16", learning_rate=1, eval_dataset=["A", "It is"], eval_steps=1)
    with pytest.raises(StateError, match=r"overflowed.*float16"):
        session.run(40)
    assert (session.history.get("eval_kl", session.history.step).dropna() > 0).all()


def test_a_kl_to_a_reference_that_has_overflowed_is_that_error_too():
    from odpo_kit.models._compute import Compute
    from odpo_kit.models._logps import exact_kl

    broken = tiny.model()
    broken.lm_head.weight.data[7] = torch.nan
    for models in ((broken, tiny.model()), (tiny.model(), broken)):
        with pytest.raises(StateError, match="overflowed"):
            exact_kl(*models, [[5]], [[6]], Compute.of(broken))


def test_a_number_that_no_float_holds_is_a_config_error():
    with pytest.raises(ConfigError, match="beta"):
        tiny.session(beta=10**400)


def test_the_threads_of_a_background_run_take_the_sessions_gpu(monkeypatch):
    chosen = []
    monkeypatch.setattr(_driving, "device_of", lambda _: torch.device("cuda", 3))
    monkeypatch.setattr(
        torch.cuda, "set_device", lambda device: chosen.append((threading.current_thread().name, device))
    )
    session = tiny.session()
    session.start(1)
    asyncio.run(session.wait())
    assert chosen == [(name, torch.device("cuda", 3)) for name in ("odpo_kit", "odpo_kit judge")]
