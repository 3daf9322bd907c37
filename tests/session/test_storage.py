import errno
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from odpo_kit import Callback, RewardModel, Rewards, Session
from odpo_kit.errors import ConfigError, DataError, ModelError, OdpoWarning, StorageError
from odpo_kit.hooks import _state
from tests import tiny
from tests.judging.test_rewards import classifier
from tests.session import runs
from tests.session.test_control import assert_same_run, look_at_everything, outcome, until

CODE = dict(dataset=tiny.PROMPTS, judge=tiny.letters)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.folder(tmp_path_factory.mktemp("base"))


def names(folder, pattern="checkpoint-*"):
    return sorted(path.name for path in folder.glob(pattern))


@pytest.mark.slow
def test_three_steps_saved_and_three_in_a_new_process_are_the_straight_run(base, tmp_path):
    for name in runs.NAMES:
        runs.fresh(name, base, tmp_path / name).run(3)
    threads = f"import torch, runpy; torch.set_num_threads({torch.get_num_threads()}); "
    subprocess.run(
        [sys.executable, "-c", threads + "runpy.run_module('tests.session.runs', run_name='__main__')", tmp_path],
        check=True,
    )
    for name in runs.NAMES:
        whole = runs.fresh(name, base, tmp_path / f"{name}-straight")
        whole.run(6)
        assert_same_run(Session.load(tmp_path / name, **runs.code(name)), outcome(whole))
    bema = [
        (tmp_path / name / "bema" / "adapter_model.safetensors").read_bytes()
        for name in ("everything", "everything-straight")
    ]
    assert bema[0] == bema[1]


@pytest.mark.parametrize("name", runs.NAMES)
def test_a_loaded_or_inspected_session_goes_on_as_the_straight_one(name, base, tmp_path):
    whole, looked = (runs.fresh(name, base, tmp_path / folder) for folder in ("a", "b"))
    whole.run(6)
    looked.run(3)
    loaded = Session.load(tmp_path / "b", output_dir=tmp_path / "c", **runs.code(name))
    pd.testing.assert_frame_equal(loaded.completions, looked.completions)
    pd.testing.assert_frame_equal(loaded.events, looked.events)
    if name != "offline":
        look_at_everything(looked)
    for session in (loaded, looked):
        session.run(3)
        assert_same_run(session, outcome(whole))


def half_frozen(base):
    model = tiny.model().bfloat16()
    model.model.layers[0].requires_grad_(False)
    return model


def with_add_adapter(base):
    model = AutoModelForCausalLM.from_pretrained(base)
    model.add_adapter(LoraConfig(r=2, init_lora_weights=False, target_modules=["q_proj"]))
    return model


def adapter_folder(base):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(r=2, init_lora_weights=False))
    model.save_pretrained(folder := f"{base}-adapter")
    return folder


@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (lambda base: tiny.model("gemma").bfloat16(), dict(precision="bfloat16")),
        (lambda base: tiny.model("gpt2"), dict(precision="float16")),
        (lambda base: tiny.model("t5"), {}),
        (lambda base: tiny.model("mixtral"), {}),
        (half_frozen, {}),
        (with_add_adapter, {}),
        (adapter_folder, {}),
        (adapter_folder, dict(peft_config=LoraConfig(r=2))),
        (str, dict(peft_config=LoraConfig(r=2, modules_to_save=["lm_head"]))),
        (str, dict(loss_type="orpo")),
    ],
)
def test_every_kind_of_model_resumes_exactly(make, arguments, base, tmp_path):
    session = tiny.session(make(base), tokenizer=tiny.tokenizer(), **arguments)
    session.run(2)
    loaded = Session.load(session.save(tmp_path), **CODE)
    assert loaded.config == session.config
    for each in (session, loaded):
        each.run(2)
    assert_same_run(loaded, outcome(session))
    assert loaded.compare(["A"]).tokens().equals(session.compare(["A"]).tokens())


def test_what_was_named_comes_back_by_itself(base, tmp_path):
    classifier("bert").save_pretrained(tmp_path / "reward")
    tiny.tokenizer().save_pretrained(tmp_path / "reward")
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(tiny.PROMPTS))
    judge, reference = Rewards({"good": RewardModel(tmp_path / "reward")}, [2]), tiny.folder(tmp_path / "ref", seed=1)
    session = tiny.session(base, prompts, judge, ref_model=reference, eval_dataset={"all": prompts}, eval_steps=2)
    session.step()
    loaded = Session.load(session.save(tmp_path / "saved"))
    for each in (session, loaded):
        each.step()
    assert_same_run(loaded, outcome(session))
    assert "eval_all_win_rate" in loaded.history


def test_code_and_memory_are_asked_for_by_name_and_nothing_is_pickled(tmp_path):
    def my_loss(batch):
        return -batch.chosen_logps.sum(1)

    code = CODE | dict(
        loss_type=my_loss, optimizer=lambda p: torch.optim.SGD(p, 0.1, momentum=0.9), callbacks=[Callback()]
    )
    session = tiny.session(peft_config=LoraConfig(r=2), ref_model=tiny.model(seed=1), **code)
    session.step()
    session.save(tmp_path)
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".safetensors", ".parquet", ".md", ".jinja"}
    with pytest.raises(
        ConfigError, match=r"dataset=.*judge= \(letters\).*loss_type= \(my_loss\).*SGD.*callbacks=.*model=.*ref_model="
    ):
        Session.load(tmp_path)
    with pytest.raises(ModelError, match="frozen weights differ"):
        Session.load(tmp_path, model=tiny.model(seed=2), ref_model=tiny.model(seed=1), **code)
    with pytest.raises(ModelError, match="ref_model has other weights"):
        Session.load(tmp_path, model=tiny.model(), ref_model=tiny.model(seed=2), **code)
    loaded = Session.load(tmp_path, model=tiny.model(), ref_model=tiny.model(seed=1), **code)
    for each in (session, loaded):
        each.step()
    assert_same_run(loaded, outcome(session))


def test_options_given_on_load_are_edits(tmp_path):
    tiny.session().save(tmp_path)
    loaded = Session.load(tmp_path, beta=0.3, **CODE)
    assert loaded.step().metrics["beta"] == 0.3 and "beta: 0.1 → 0.3" in list(loaded.events.message)


def test_going_on_from_an_early_checkpoint_sets_the_later_ones_aside(tmp_path):
    tiny.session(output_dir=tmp_path, save_steps=1, save_total_limit=3).run(5)
    assert names(tmp_path) == ["checkpoint-3", "checkpoint-4", "checkpoint-5"]
    early = Session.load(tmp_path / "checkpoint-3", save_total_limit=1, beta=0.5, **CODE)
    early.compare(["A"])
    assert not names(tmp_path, "set-aside-*")
    early.run(3)
    assert names(tmp_path) == ["checkpoint-6"] and names(tmp_path / "set-aside-1") == ["checkpoint-4", "checkpoint-5"]
    assert list(pd.read_json(tmp_path / "set-aside-1" / "history.jsonl", lines=True).beta) == [0.1] * 5
    assert list(pd.read_json(tmp_path / "history.jsonl", lines=True).beta) == [0.1] * 3 + [0.5] * 3
    assert len(pd.read_json(tmp_path / "completions.jsonl", lines=True)) == len(early.completions)
    assert Session.load(tmp_path / "set-aside-1" / "checkpoint-5", **CODE).global_step == 5


def test_going_on_from_the_latest_checkpoint_of_a_moved_folder_sets_nothing_aside(tmp_path):
    tiny.session(output_dir=tmp_path / "here").run(2)
    (tmp_path / "here").rename(tmp_path / "there")
    Session.load(tmp_path / "there", **CODE).run(1)
    assert names(tmp_path, "*") == ["there"] and names(tmp_path / "there", "[cs][he][et]*") == [
        "checkpoint-2",
        "checkpoint-3",
    ]


class Marks(Callback):
    """Step 2 is the best."""

    def on_step(self, run, metrics):
        run.log({"mark": -abs(run.global_step - 2)})


def test_the_best_checkpoint_is_never_pruned(tmp_path):
    session = tiny.session(
        output_dir=tmp_path, save_steps=1, save_total_limit=1, metric_for_best_model="mark", callbacks=[Marks()]
    )
    session.run(4)
    assert [path.name for path in session.checkpoints] == ["checkpoint-2", "checkpoint-4"]


def test_a_checkpoint_from_a_stop_between_saves_can_be_the_best(tmp_path):
    options = {"save_steps": 3, "save_total_limit": 1, "metric_for_best_model": "mark"}
    tiny.session(output_dir=tmp_path, callbacks=[Marks()], **options).run(2)
    Session.load(tmp_path, callbacks=[Marks()], **CODE).run(4)
    assert names(tmp_path) == ["checkpoint-2", "checkpoint-6"]


def test_a_new_session_refuses_a_folder_that_holds_a_run_and_a_fork_has_none(tmp_path):
    first, second = tiny.session(output_dir=tmp_path), tiny.session(output_dir=tmp_path)
    assert not any(tmp_path.iterdir())
    first.step()
    for call in (second.step, lambda: tiny.session(output_dir=tmp_path), lambda: first.fork(output_dir=tmp_path)):
        with pytest.raises(StorageError, match="already holds a run"):
            call()
    assert second.global_step == 0 and first.fork().config.output_dir is None


def test_a_full_disk_leaves_the_previous_checkpoint(tmp_path, monkeypatch):
    def full(tensors, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    session = tiny.session()
    session.save(tmp_path / "saved")
    session.step()
    monkeypatch.setattr(_state, "save_file", full)
    with pytest.raises(StorageError, match="No space"):
        session.save(tmp_path / "saved")
    assert Session.load(tmp_path / "saved", **CODE).global_step == 0 and names(tmp_path, "*") == ["saved"]


KILLED = """
import os, pathlib, signal, sys
from tests import tiny
from odpo_kit.hooks import _state

def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)

session = tiny.session(output_dir=sys.argv[1])
session.run(1)
_state.save_file = die
session.run(1)
"""


@pytest.mark.slow
def test_a_process_killed_while_saving_leaves_the_previous_checkpoint(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path]).returncode == -9
    assert names(tmp_path, ".partial-*")
    session = Session.load(tmp_path, **CODE)
    assert session.global_step == 1
    session.run(1)
    assert names(tmp_path) == ["checkpoint-1", "checkpoint-2"] and not names(tmp_path, ".partial-*")


def test_a_death_between_the_two_renames_of_a_replacement_is_survived(tmp_path):
    tiny.session().save(tmp_path / "saved").rename(tmp_path / ".saved.previous")
    assert Session.load(tmp_path / "saved", **CODE).global_step == 0


def cut(path):
    path.write_bytes(path.read_bytes()[:-20])


def from_the_future(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        ("model.safetensors", cut, "cut off"),
        ("optimizer.safetensors", cut, "cut off"),
        ("state.json", cut, "cut off"),
        ("state.json", Path.unlink, "cut off"),
        ("history-000000.parquet", Path.unlink, "history-000000.parquet is missing"),
        ("state.json", from_the_future, "newer format 99"),
    ],
)
def test_a_damaged_checkpoint_says_what_is_wrong(name, spoil, cause, tmp_path):
    session = tiny.session()
    session.step()
    spoil(session.save(tmp_path) / name)
    with pytest.raises(StorageError, match=cause):
        Session.load(tmp_path, **CODE)


def test_another_dataset_is_refused_on_load(tmp_path):
    class Stream:
        def __init__(self, rows):
            self.rows = rows

        def __iter__(self):
            return iter(self.rows)

    for kind in (list, Stream):
        session = tiny.session(dataset=kind(tiny.PROMPTS))
        session.step()
        session.save(tmp_path)
        with pytest.raises(DataError, match="another dataset"):
            Session.load(tmp_path, dataset=kind(tiny.PROMPTS[:1] + tiny.PROMPTS[2:]), judge=tiny.letters)


@pytest.mark.filterwarnings("ignore::odpo_kit.errors.OdpoWarning")
@pytest.mark.parametrize("method", ["save", "save_pretrained"])
def test_saving_among_a_users_files_loses_none(method, tmp_path):
    theirs = {"README.md": "my notes", "config.json": '{"mine": 1}', "state.json": "[]", "data.csv": "a,b"}
    for name, text in theirs.items():
        (tmp_path / name).write_text(text)
    session = tiny.session()
    for _ in range(2):
        session.step()
        written = getattr(session, method)(tmp_path)
    assert (tmp_path / "README.md").read_text() == "my notes"
    assert all(any(path.read_text() == text for path in tmp_path.rglob(name)) for name, text in theirs.items())
    assert tiny.same_weights(tiny.weights(AutoModelForCausalLM.from_pretrained(written)), tiny.weights(session.model))
    assert method != "save" or Session.load(tmp_path, **CODE).global_step == 2


def test_replacing_a_checkpoint_keeps_what_the_user_added_to_it(tmp_path):
    session = tiny.session()
    folder = session.save(tmp_path / "saved")
    (folder / "notes.txt").write_text("mine")
    (folder / "README.md").write_text("my card")
    session.step()
    session.save(folder)
    assert [(folder / name).read_text() for name in ("notes.txt", "README.md")] == ["mine", "my card"]
    assert Session.load(folder, **CODE).global_step == 1


@pytest.mark.parametrize("how", ["full", "adapter", "merged", "merged head", "adapter on adapter"])
def test_an_export_computes_what_the_policy_does_and_leaves_the_run_alone(how, base, tmp_path, recwarn):
    adapter = (
        None if how == "full" else LoraConfig(r=2, **({"modules_to_save": ["lm_head"]} if how == "merged head" else {}))
    )
    source = {
        "adapter on adapter": adapter_folder(base),
        "merged head": tiny.folder(tmp_path / "tied", tie_word_embeddings=True),
    }
    session = tiny.session(source.get(how, base), peft_config=adapter, learning_rate=0.03)
    session.run(2)
    before = tiny.weights(session.model)
    folder = session.save_pretrained(tmp_path / "out", merge_adapter=how.startswith("merged"))
    model = (
        PeftModel.from_pretrained(tiny.model(), folder)
        if how == "adapter"
        else AutoModelForCausalLM.from_pretrained(folder)
    )
    torch.testing.assert_close(
        tiny.plain_logps(model, [5, 6], [7, 8]), tiny.plain_logps(session.model, [5, 6], [7, 8]), atol=1e-4, rtol=0
    )
    assert (
        tiny.same_weights(before, tiny.weights(session.model)) and AutoTokenizer.from_pretrained(folder).chat_template
    )
    assert (folder / "adapter_config.json").exists() == (how == "adapter")


def test_a_full_model_saved_over_an_adapter_is_what_loads(base, tmp_path):
    tiny.session(base, peft_config=LoraConfig(r=2)).save_pretrained(tmp_path)
    with pytest.warns(OdpoWarning, match="replaced-1"):
        tiny.session().save_pretrained(tmp_path)
    assert not (tmp_path / "adapter_config.json").exists()


def test_the_model_card_states_the_run_and_keeps_names_as_text(tmp_path):
    from huggingface_hub import ModelCard

    hostile = "<script>$x$|[a](b)"
    session = tiny.session(dataset=[hostile], judge=Rewards({hostile: tiny.letters}), loss_type="ipo", beta=0.25)
    history = session.run(2)
    card = ModelCard.load(session.save_pretrained(tmp_path) / "README.md")
    assert card.data.tags == ["odpo-kit", "online-dpo", "ipo"]
    assert all(
        part in card.text
        for part in ("| beta | 0.25 |", f"| loss | {history.loss.mean():.4g} |", "2402.04792", "2310.12036")
    )
    assert not any(part in card.text for part in ("<script", "$x$", "[a](b)"))


@pytest.mark.parametrize("name", ["full", "adapter"])
def test_a_run_stored_in_format_1_opens_whole_and_goes_on(name, tmp_path):
    from tests.session import format_1

    folder = shutil.copytree(Path(__file__).parent / "stored" / "format-1", tmp_path / "copy")
    session = Session.load(folder / name, **format_1.code(folder, name))
    expected = json.loads((folder / f"{name}.json").read_text())
    assert (session.global_step, session.config.beta, len(session.completions)) == (3, 0.2, expected["completions"])
    assert list(session.events.kind) == ["edit", "save"] and list(session.history.loss) == expected["losses"]
    assert format_1.probe(session) == pytest.approx(expected["probe"], abs=1e-3)


@pytest.mark.parametrize("name", ["full", "adapter"])
@pytest.mark.filterwarnings("ignore:.*bit for bit")  # another CPU rounds in another way
def test_a_run_stored_in_format_2_opens_whole_goes_on_and_goes_back(name, tmp_path):
    from tests.session import format_2

    folder = shutil.copytree(Path(__file__).parent / "stored" / "format-2", tmp_path / "copy")
    session = Session.load(folder / name, **format_2.code(folder, name))
    expected = json.loads((folder / f"{name}.json").read_text())
    assert (session.global_step, session.config.beta, len(session.completions)) == (4, 0.2, expected["completions"])
    assert list(session.events.kind) == ["edit", "note", "save"] and list(session.history.loss) == expected["losses"]
    for step, figures in expected["probes"].items():
        assert format_2.probe(session.fork(step=int(step))) == pytest.approx(figures, abs=1e-3)


def test_logs_are_on_the_disk_once_however_many_checkpoints_hold_them(tmp_path, monkeypatch):
    monkeypatch.setattr("odpo_kit.storage._segments._STEPS", 2)
    session = tiny.session(output_dir=tmp_path, save_steps=2)
    session.run(8)
    files = list(tmp_path.glob("checkpoint-*/completions-*.parquet"))
    rows = {file.stat().st_ino: len(pd.read_parquet(file)) for file in files}
    old_tails = session.completions.step.isin([2, 4, 6]).sum()
    assert len(files) == 2 + 3 + 4 + 5 and sum(rows.values()) == len(session.completions) + old_tails
    shutil.rmtree(tmp_path / "checkpoint-6")
    assert_same_run(Session.load(tmp_path, **CODE), outcome(session))


def test_the_references_log_probs_are_on_the_disk_once_too_and_a_copy_is_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("odpo_kit.storage._segments._PAIRS", 3)
    session = tiny.session(dataset=runs.PAIRS, judge=None, batch_size=2, output_dir=tmp_path / "run", save_steps=1)
    session.run(4)
    files = list(tmp_path.glob("run/checkpoint-*/reference-*.parquet"))
    assert len(files) == 0 + 1 + 2 + 2 and len({file.stat().st_ino for file in files}) == 2
    copy = shutil.copytree(tmp_path / "run" / "checkpoint-4", tmp_path / "copy")
    shutil.rmtree(tmp_path / "run")
    loaded = Session.load(copy, dataset=runs.PAIRS, output_dir=None)
    assert len(loaded._loop.state().cache) == 7 and loaded._loop.state().cache == session._loop.state().cache


def test_a_segment_that_was_rewound_into_is_written_anew_and_links_may_fail(tmp_path, monkeypatch):
    monkeypatch.setattr("odpo_kit.storage._segments._STEPS", 2)
    monkeypatch.setattr("os.link", lambda *_: (_ for _ in ()).throw(OSError("Invalid cross-device link")))
    session = tiny.session()
    session.run(5)
    session.save(tmp_path / "first")
    session.rewind(3)
    session.set(beta=0.5)
    session.run(2)
    loaded = Session.load(session.save(tmp_path / "second"), **CODE)
    assert loaded.events.equals(session.events) and "beta" in set(loaded.events.name)
    assert_same_run(loaded, outcome(session))


def test_a_checkpoint_cannot_be_given_other_weights(tmp_path):
    session = tiny.session()
    folder = session.save(tmp_path / "saved")
    session.step()
    with pytest.raises(StorageError, match="is a checkpoint"):
        session.save_pretrained(folder)
    shutil.copy(session.save_pretrained(tmp_path / "model") / "model.safetensors", folder)
    with pytest.raises(StorageError, match="not this checkpoint's own"):
        Session.load(folder, **CODE)


def test_a_run_that_is_still_going_keeps_its_folder(tmp_path):
    with tiny.session(output_dir=tmp_path) as session:
        session.run(1)
        loaded = Session.load(tmp_path, **CODE)
        session.start(10**6)
        until(lambda: session.global_step > 1)
        with pytest.raises(StorageError, match="still going"):
            loaded.step()
        with pytest.raises(StorageError, match="another run"):
            tiny.session().save(tmp_path / "checkpoint-1")
    assert not names(tmp_path, "set-aside-*")


def test_closing_saves_steps_that_were_taken_by_hand(tmp_path):
    with tiny.session(output_dir=tmp_path) as session:
        session.step()
    assert names(tmp_path) == ["checkpoint-1"]
