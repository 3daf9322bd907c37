"""The how-to pages: their code runs as printed, and does what they say. A tiny model has the real one's name."""

import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from odpo_kit import Session, load_prompts
from odpo_kit.errors import DataError, ModelError, OdpoError, OdpoWarning
from tests import tiny

pytestmark = pytest.mark.slow

PAGES = Path(__file__).parents[2] / "nbs" / "howto"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CODE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
FILE = re.compile(r'^```\{\.default filename="(.+?)"\}\n(.*?)^```', re.MULTILINE | re.DOTALL)


@pytest.fixture(autouse=True)
def an_empty_folder_and_the_model(hub, tmp_path, monkeypatch):
    hub.put(MODEL, tiny.folder(tmp_path / "uploaded", hidden_size=64, intermediate_size=128))  # as 4 bits need
    monkeypatch.chdir(tmp_path)


def run(page, edits=None, blocks=None):
    """Write a page's files, run its code or the first `blocks` of it, and return the variables."""
    text = (PAGES / f"{page}.qmd").read_text(encoding="utf-8")
    for old, new in (edits or {}).items():
        assert old in text
        text = text.replace(old, new)
    for name, content in FILE.findall(text):
        Path(name).write_text(content, encoding="utf-8")
    names = {}
    for code in CODE.findall(text)[:blocks]:
        exec(compile(code, f"{page}.qmd", "exec"), names)
    return names


def test_every_page_has_a_test_and_a_place_in_the_sidebar_and_the_navbar():
    pages = {path.stem for path in PAGES.glob("*.qmd")}
    assert set(re.findall(r'run\("(\w+)"', Path(__file__).read_text())) == pages
    for menu in ("sidebar.yml", "_quarto.yml"):
        assert set(re.findall(r"howto/(\w+)\.qmd", (PAGES.parent / menu).read_text())) == pages


def test_a_run_that_was_cut_short_ends_as_the_straight_one():
    straight = run("resume", {"runs/brief": "runs/straight"}, blocks=1)["session"]
    run("resume", {", resume=True)\nsession.run()": ")\nsession.step()\nsession.step()"}, blocks=1)
    assert not list(Path("runs/brief").glob("checkpoint-*"))

    names = run("resume")
    assert tiny.same_weights(tiny.weights(names["session"].model), tiny.weights(straight.model))
    assert names["branch"].global_step == 5
    assert run("resume", blocks=1)["session"].global_step == 6

    longer = run("resume", {"max_steps=6": "max_steps=7, learning_rate=1e-6"}, blocks=1)["session"]
    assert list(longer.history.learning_rate) == [1e-5] * 6 + [1e-6]
    with pytest.raises(OdpoError, match="dataset"):
        run("resume", {"What is a prime?": "What is a square?"}, blocks=1)


def test_both_csv_files_train():
    names = run("csv")
    assert list(names["prompts"]["answer"]) == ["4", "8", "7"]
    assert names["online"].history["pairs/used"].sum() > 0
    assert names["offline"].history.loss.is_monotonic_decreasing
    assert names["offline"].global_step == 2
    assert "⟦It is Oslo." in str(Session(MODEL, names["pairs"]))


@pytest.mark.parametrize("row", ["What is 2 + 2?,4,5", ",4"])
def test_a_bad_row_of_the_csv_is_named(row):
    with pytest.raises(DataError, match="line 2"):
        run("csv", {"What is 2 + 2?,4": row})


def test_small_passes_and_checkpointing_leave_the_update_the_same():
    saving = run("out_of_memory")["session"].history
    defaults = {"checkpointing=True,  #": "checkpointing=False,  #", "size=1,  #": "size=None,  #"}
    plain = run("out_of_memory", defaults)["session"].history
    assert saving.grad_norm[0] == pytest.approx(plain.grad_norm[0], rel=0.05)  # it may compute in bfloat16


@pytest.mark.parametrize(
    "function, work",
    [("training._scoring.Scorer.one_pass", "scoring"), ("sampling._sampler.decode_tree", "sampling")],
)
def test_the_errors_end_with_the_words_that_the_page_quotes(function, work, monkeypatch):
    def refuse(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(f"odpo_kit.{function}", refuse)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        run("out_of_memory", blocks=1)
    [quoted] = re.findall(f"`(ran out while {work}.*?)`", (PAGES / "out_of_memory.qmd").read_text())
    assert quoted in caught.value.__notes__[-1]


def test_the_sweep_has_a_row_for_each_beta():
    names = run("beta", {"steps=12": "steps=4"})
    assert not names["runs"].failed
    assert [each.history.beta.max() for each in names["runs"].values()] == [0.02, 0.1, 0.5]
    assert list(names["session"].history.beta) == [0.1, 0.1, 0.5, 0.5]


def test_lora_trains_only_the_adapter_on_either_base():
    names = run("lora")
    for session in (names["session"], names["quantized"]):
        trained = [name for name, weight in session.model.named_parameters() if weight.requires_grad]
        assert all("lora_" in name for name in trained)
        assert session.history.grad_norm.min() > 0
    with pytest.raises(ModelError, match="quantized"):
        names["quantized"].save_pretrained("merged", merge_adapter=True)
    with pytest.warns(OdpoWarning, match="The prompts are strings"):
        Session(MODEL, load_prompts(names["questions"]), names["brief"])


def test_the_adapter_the_merged_model_and_the_upload_are_the_trained_model(hub):
    session = run("export")["session"]

    def logps(source):
        return tiny.plain_logps(AutoModelForCausalLM.from_pretrained(source), [5, 6, 7], [8, 9, 10])

    trained = tiny.plain_logps(session.model, [5, 6, 7], [8, 9, 10])
    moved = (trained - logps(MODEL)).abs().max()
    for source in ("my-adapter", "my-model", "your-name/my-model"):
        assert (logps(source) - trained).abs().max() < moved / 4, source
    assert hub.repositories["your-name/my-model"].private
    for folder in ("my-adapter", "my-model", session.fork(step=2).save_pretrained("step-2")):
        assert {"README.md", "tokenizer.json"} <= {path.name for path in Path(folder).iterdir()}
    assert session.step().metrics["loss"] < session.history.loss[2]
