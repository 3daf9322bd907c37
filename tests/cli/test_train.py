import json
import shutil
import sys
from pathlib import Path

import pytest
from peft import LoraConfig

import odpo_kit
from odpo_kit import BEMACallback, RewardModel, Rewards, Session, WinRateCallback, attach, load_prompts, recipes
from odpo_kit.cli import _main, _run_file
from odpo_kit.experiments._objects import session_keywords
from odpo_kit.experiments._settings import read_settings
from tests import tiny
from tests.judging.test_rewards import classifier
from tests.session.test_control import outcome, straight

RUN = """\
model: base
dataset: prompts.txt
judge: tests.tiny:letters
batch_size: 4
max_new_tokens: 6
learning_rate: 1e-3
device: cpu
precision: float32
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tiny.folder(folder / "base")
    classifier("bert").save_pretrained(folder / "reward")
    tiny.tokenizer().save_pretrained(folder / "reward")
    return folder


@pytest.fixture(autouse=True)
def home(models, tmp_path, monkeypatch):
    shutil.copytree(models, tmp_path, dirs_exist_ok=True)
    (tmp_path / "prompts.txt").write_text("\n".join(tiny.PROMPTS))
    (tmp_path / "run.yaml").write_text(RUN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def assert_trained(folder, expected):
    run = attach(folder)
    model = type(tiny.model()).from_pretrained(Path(folder, f"checkpoint-{run.global_step}"))
    assert tiny.same_weights(tiny.weights(model), expected[0]) and tiny.figures(run.history).equals(expected[1])


@pytest.mark.parametrize(
    "rows", [[{"q": "It is", "completion": " good"}], [{"q": "It", "chosen": " is", "rejected": "A"}]]
)
def test_sft_from_a_file_takes_examples_or_pairs(rows):
    Path("rows.json").write_text(json.dumps(rows))
    Path("sft.yaml").write_text("model: base\nloss_type: sft\ndataset: {path: rows.json, columns: {prompt: q}}\n")
    assert _main(["train", "sft.yaml"]) == 0
    assert list(attach("runs/sft").completions.role) == ["chosen"]


def test_a_file_gives_the_run_of_the_same_session_and_the_same_command_goes_on(capsys):
    assert _main(["train", "run.yaml"]) == 0
    assert_trained("runs/run", straight(3))
    printed = capsys.readouterr()
    assert "3/3" in printed.err and "Ended at step 3" in printed.out and "checkpoint-3" in printed.out
    for _ in range(2):
        assert _main(["train", "run.yaml", "--max-steps=5"]) == 0
    assert_trained("runs/run", straight(5))
    printed = capsys.readouterr()
    assert "Going on from step 3" in printed.out and "5/5" in printed.err


def test_a_start_prints_what_has_changed_and_a_finished_run_is_not_taken_for_another(capsys):
    assert _main(["train", "run.yaml", "--max_steps", "1"]) == 0
    before = {path: path.read_bytes() for path in Path("runs").rglob("*.*")}
    assert _main(["train", "run.yaml", "--max_steps", "1", "--beta", "0.5"]) == 1
    assert "has ended, with another beta" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path("runs").rglob("*.*")} == before
    with Session.load("runs/run", judge=tiny.letters) as session:
        session.set(temperature=1.2)
    Path("runs/run").rename("moved")
    assert _main(["train", "moved/resolved.yaml", "--max_steps", "2", "--beta", "0.5"]) == 0
    printed = capsys.readouterr().out
    assert all(line in printed for line in ("from step 1", "beta: 0.1 → 0.5", "temperature stays 1.2"))


def test_variables_in_paths_are_filled_in(tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", str(tmp_path))
    settings = read_settings(tmp_path / "run.yaml", ["--output_dir", "$SCRATCH/out", "--model", "${SCRATCH}/base"])
    assert (settings["output_dir"], settings["model"]) == (str(tmp_path / "out"), str(tmp_path / "base"))


@pytest.mark.parametrize(
    ("words", "status", "said"), [(["run.yaml", "--help"], 0, "RUN.yaml"), (["--beta", "1", "run.yaml"], 2, "first")]
)
def test_help_and_options_in_the_wrong_place(words, status, said, capsys):
    with pytest.raises(SystemExit) as left:
        _main(["train", *words])
    assert left.value.code == status and said in "".join(capsys.readouterr())


def test_the_resolved_file_has_every_option_and_gives_the_same_run_from_anywhere(monkeypatch, tmp_path):
    Path("mine_for_resolving.py").write_text("from tests.tiny import letters")
    assert (
        _main(["train", "run.yaml", "--judge", "mine_for_resolving:letters", "--beta", "[0.2, 0.3]", "--epochs", "1.5"])
        == 0
    )
    resolved = tmp_path / "runs" / "run" / "resolved.yaml"
    before = resolved.read_text()
    assert "learning_rate: 0.001\n" in before and "top_k: 50\n" in before
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert _main(["train", str(resolved)]) == 0
    assert resolved.read_text() == before and not list(Path().iterdir())
    assert _main(["train", str(resolved), "--output_dir", "again"]) == 0
    for folder in (resolved.parent, "again"):
        assert_trained(folder, straight(5, beta=[0.2, 0.3]))
        assert "edit" not in set(attach(folder).events.kind)


def test_paths_in_the_file_are_beside_it_and_those_on_the_command_line_are_here(tmp_path):
    Path("configs").mkdir()
    Path("configs/run.yaml").write_text(RUN + "eval_dataset: {few: prompts.txt, typed: [base]}\n")
    Path("configs/prompts.txt").write_text("A")
    settings = read_settings(tmp_path / "configs" / "run.yaml")
    assert (settings["model"], settings["dataset"]) == (str(tmp_path / "base"), str(tmp_path / "configs/prompts.txt"))
    assert settings["eval_dataset"] == {"few": settings["dataset"], "typed": ["base"]}
    overridden = read_settings(tmp_path / "configs" / "run.yaml", ["--dataset", "prompts.txt"])
    assert overridden["dataset"] == str(tmp_path / "prompts.txt")


def test_sections_make_the_judge_the_adapter_the_data_and_the_callbacks():
    Path("code").mkdir()
    Path("code/mine_for_sections.py").write_text("def short(texts):\n    return [-len(text) for text in texts]")
    sections = """
model: base
dataset: {path: prompts.txt, chat: true}
eval_dataset: prompts.txt
judge:
  rewards: {good: reward, short: "code/mine_for_sections.py:short"}
  weights: {short: 1e-2}
lora: {r: 8}
callbacks:
  - BEMACallback: {update_freq: 1}
  - WinRateCallback: {judge: "tests.tiny:letters", num_prompts: 2}
eval_steps: 2
max_steps: 2e0
"""
    Path("run.yaml").write_text(RUN.split("letters\n")[1] + sections)
    assert _main(["train", "run.yaml", "--lora.r", "2"]) == 0
    judge = Rewards({"good": RewardModel("reward"), "short": sys.modules["mine_for_sections"].short}, {"short": 0.01})
    callbacks = [BEMACallback(update_freq=1), WinRateCallback(tiny.letters, num_prompts=2)]
    options = dict(peft_config=LoraConfig(r=2), eval_dataset="prompts.txt", eval_steps=2, callbacks=callbacks)
    session = tiny.session("base", load_prompts("prompts.txt", chat=True), judge, **options)
    session.run(2)
    assert tiny.figures(attach("runs/run").history).equals(outcome(session)[1])
    assert json.loads(Path("runs/run/bema/adapter_config.json").read_text())["r"] == 2


def test_with_no_judge_a_file_trains_on_pairs():
    Path("pairs.jsonl").write_text('{"prompt": "It was", "chosen": " good", "rejected": " bad"}\n')
    assert _main(["train", "run.yaml", "--judge", "null", "--dataset", "pairs.jsonl", "--loss_type", "orpo"]) == 0
    assert Session.load("runs/run").history.shape[0] == 1


@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        ("beta: 1e-5", "beta", 1e-5),
        ("beta: 5E-2  # a remark", "beta", 0.05),
        ("beta: .5", "beta", 0.5),
        ("beta: '1e-5'", "beta", 1e-5),
        ("metric_for_best_model: 柴伙苞皑柴伙苞皑", "metric_for_best_model", "柴伙苞皑柴伙苞皑"),
        ("max_steps: 1e3", "max_steps", 1000),
        ("max_steps: 10_000", "max_steps", 10_000),
        ("seed: 010", "seed", 10),
        ("save_steps: None", "save_steps", None),
        ("shuffle: no", "shuffle", False),
        ("sharding: none", "sharding", "none"),
        ("metric_for_best_model: 2026-12-30", "metric_for_best_model", "2026-12-30"),
        (
            "chat_template_kwargs: {mode: off, thinking: false}",
            "chat_template_kwargs",
            {"mode": "off", "thinking": False},
        ),
    ],
)
def test_values_mean_what_they_look_like(line, key, value):
    Path("run.yaml").write_text(RUN + line)
    found = read_settings(Path("run.yaml").absolute())[key]
    assert found == value and type(found) is type(value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_reads_like_a_clean_one(encoding):
    clean = read_settings(Path("run.yaml").absolute())
    Path("run.yaml").write_text(f"# the café run, déjà vu\n{RUN}", encoding=encoding, newline="\r\n")
    assert read_settings(Path("run.yaml").absolute()) == clean


def test_a_file_in_another_encoding_is_refused_and_not_guessed_at(capsys):
    Path("run.yaml").write_text(f"# the café run\n{RUN}", encoding="cp1252")
    assert _main(["train", "run.yaml"]) == 1 and "Save it as UTF-8" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("more", "words", "cause"),
    [
        ("warmup_step: 3", [], "Did you mean 'warmup_steps'"),
        ("", ["--learnig_rate", "1"], "Did you mean 'learning_rate'"),
        ("num_train_epochs: 3", [], "Did you mean 'epochs'"),
        ("batch_size: 2", [], "line 9: 'batch_size' is given twice"),
        ("lora:\n\tr: 2", [], "line 10"),
        ("beta: !!python/object/apply:os.getcwd []", [], "line 9"),
        ("lora: {rank: 2}", [], "'rank' is not a key of lora"),
        ("lora: 8", [], "lora must hold"),
        ("beta: high", [], "beta must be a number"),
        ("epochs: 0", [], "epochs must be a number above 0"),
        ("callbacks: [BemaCallback]", [], "Did you mean 'BEMACallback'"),
        ("callbacks: [WinRateCallback]", [], "'judge'"),
        ("callbacks: {BEMACallback: false}", [], "BEMACallback must hold lines"),
        ("sampler: false", [], "names no Sampler"),
        ("", ["--judge", "tests.tiny:leters"], "Did you mean 'letters'"),
        ("", ["--judge", "nowhere.at_all:reward"], "no module"),
        ("", ["--judge", "{llm: base}"], "'criterion'"),
        ("", ["--judge", "{model: reward}"], "one of the keys reward_model"),
        ("", ["--judge", "{openai: m, criterion: c, api_key: secret}"], "OPENAI_API_KEY"),
        ("", ["--dataset.colum", "text"], "Did you mean 'column'"),
        ("", ["--beta", "0.1", "0.2"], "'0.2' follows no key"),
        ("", ["--beta.x", "1", "--batch_size.x", "1"], "has no keys"),
        ("", ["--model", "null"], "names no model"),
        ("", ["--model", "./bse"], "no such folder"),
        ("", ["--output_dir", ""], "Name a folder"),
        ("output_dir: $NOT_SET_ANYWHERE/run", [], "any variable in it is set"),
        ("output_dir: base", [], "holds a model"),
        ("optimizer: adamw", [], "torch.optim:SGD"),
        ("lora: {lora_dropout: 5%}", [], "must be a number"),
        ("", ["--judge", "tests.tiny:letters()"], "write module:function"),
        ("#" * 1_000_000, [], "over 1 MB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_slip_is_refused_with_its_cure_before_anything_is_written(more, words, cause, capsys):
    Path("run.yaml").write_text(RUN + more)
    assert _main(["train", "run.yaml", *words]) == 1
    assert cause in capsys.readouterr().err and not Path("runs").exists()


def test_a_missing_file_names_the_recipes_and_a_rewards_bug_keeps_its_traceback(capsys):
    assert _main(["train", "runn.yaml"]) == 1 and "concise_chat, sentiment" in capsys.readouterr().err
    Path("mine_with_a_bug.py").write_text("def broken(texts):\n    return 1 / 0")
    assert _main(["train", "run.yaml", "--judge", "mine_with_a_bug:broken"]) == 1
    assert "return 1 / 0" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sentiment", "concise_chat"])
def test_a_recipes_file_takes_the_recipes_own_first_step(name):
    file = _run_file(Path(name))
    assert file.is_relative_to(Path(odpo_kit.__file__).parent)
    small = dict(batch_size=2, max_new_tokens=8)
    keywords = session_keywords(read_settings(file))
    with getattr(recipes, name)() as recipe, Session(**keywords) as session:
        assert {
            option for option, value in vars(session.config).items() if value != getattr(recipe.config, option)
        } == {
            "output_dir",
            "max_steps",
            "eval_steps",
        }
        for each in (recipe, session):
            each.set(**small)
            each.step()
        assert tiny.figures(session.history).equals(tiny.figures(recipe.history))
        assert tiny.same_weights(tiny.weights(session.model), tiny.weights(recipe.model))
        assert session.monitor.held_out() == recipe.monitor.held_out()


def test_a_run_file_has_the_defaults_of_its_loss(tmp_path):
    file = tmp_path / "run.yaml"
    file.write_text("model: m\ndataset: d\nloss_type: grpo\ntemperature: 0.7\n")
    settings = read_settings(file)
    assert (settings["beta"], settings["top_k"], settings["temperature"]) == (0.0, 0, 0.7)
    assert read_settings(file, ["--loss_type", "sigmoid"])["beta"] == 0.1
