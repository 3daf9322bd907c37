"""Uploads, and bases that live on a Hub."""

import json

import pytest
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from odpo_kit import Session
from odpo_kit.errors import OdpoWarning, StorageError
from tests import tiny


def test_a_private_upload_to_a_public_repository_is_refused(hub):
    hub.put("me/open", {"README.md": b"Mine"})
    session = tiny.session()
    with pytest.raises(StorageError, match="exists and is public, so nothing was uploaded"):
        session.push_to_hub("me/open", private=True)
    assert hub.repositories["me/open"].files == {"README.md": b"Mine"}
    session.push_to_hub("me/new", private=True)
    assert hub.repositories["me/new"].private and "model.safetensors" in hub.repositories["me/new"].files
    with pytest.warns(OdpoWarning, match="is private, and stays so"):
        session.push_to_hub("me/new", private=False)


def test_a_merged_model_replaces_an_adapter_and_a_readme_that_was_edited_stays(hub, tmp_path):
    session = tiny.session(tiny.folder(tmp_path), peft_config=LoraConfig(r=2), learning_rate=0.05)
    session.push_to_hub("me/model")
    session.step()
    session.push_to_hub("me/model")
    files = hub.repositories["me/model"].files
    assert "adapter_model.safetensors" in files and "MODEL_CARD.md" not in files
    edited = b"Read this first.\n" + files["README.md"]
    hub.put("me/model", files | {"README.md": edited, "LICENSE": b"MIT"})
    session.push_to_hub("me/model", merge_adapter=True)
    files = hub.repositories["me/model"].files
    assert not [name for name in files if name.startswith("adapter")]
    assert (files["README.md"], files["LICENSE"]) == (edited, b"MIT") and "MODEL_CARD.md" in files
    logps = [
        tiny.plain_logps(model, [5], [6, 7])
        for model in (session.model, AutoModelForCausalLM.from_pretrained("me/model"))
    ]
    assert logps[1].tolist() == pytest.approx(logps[0].tolist(), abs=1e-4)


def test_a_failed_upload_says_where_the_model_is(hub, monkeypatch, tmp_path):
    hub.refuses_commits = True
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    session = tiny.session()
    with pytest.raises(StorageError, match="No room left") as raised:
        session.push_to_hub("me/model")
    (folder,) = tmp_path.glob("odpo-kit-*")
    assert str(folder) in str(raised.value)
    assert tiny.same_weights(tiny.weights(AutoModelForCausalLM.from_pretrained(folder)), tiny.weights(session.model))


def test_a_lora_run_keeps_to_the_commit_of_its_base_when_the_branch_moves(hub, tmp_path):
    commit = hub.put("me/base", tiny.folder(tmp_path / "first"))
    session = tiny.session("me/base", peft_config=LoraConfig(r=2))
    session.step()
    hub.put("me/base", tiny.folder(tmp_path / "second", seed=1))
    AutoModelForCausalLM.from_pretrained("me/base")  # which moves the cache's branch too
    checkpoint = session.save(tmp_path / "checkpoint")
    export = session.save_pretrained(tmp_path / "export")
    assert json.loads((export / "adapter_config.json").read_text())["revision"] == commit
    for again in (Session.load(checkpoint, dataset=tiny.PROMPTS, judge=tiny.letters), tiny.session(str(export))):
        assert tiny.same_weights(tiny.weights(again.model), tiny.weights(session.model))
