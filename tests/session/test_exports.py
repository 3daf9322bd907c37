"""What `save_pretrained` writes is the session's model, to a program that has only transformers and peft."""

import json
import random
import warnings

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from odpo_kit import Session
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ADAPTERS = [
    None,
    LoraConfig(r=2),
    LoraConfig(r=2, init_lora_weights="pissa_niter_4"),
    LoraConfig(r=2, init_lora_weights="olora", use_rslora=True),
    LoraConfig(r=2, use_dora=True, target_modules="all-linear"),
    LoraConfig(r=2, modules_to_save=["lm_head"]),
    LoraConfig(r=2, target_modules=["embed_tokens", "q_proj"]),
    LoraConfig(r=2, trainable_token_indices=[40, 41]),
    IA3Config(),
]


def drawn_session(seed, folder):
    """Each adapter in turn, with the ties, added tokens and stop tokens that the seed picks."""
    draw = random.Random(seed)
    base = tiny.folder(folder, tie_word_embeddings=draw.random() < 0.5)
    model = AutoModelForCausalLM.from_pretrained(base)
    tokenizer = AutoTokenizer.from_pretrained(base)
    if draw.random() < 0.6:
        tokenizer.add_tokens(["<new>", "<done>"])
        torch.manual_seed(seed)
        model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=draw.choice([None, 16]), mean_resizing=False)
    third = model.generate(torch.tensor([tokenizer.encode(tiny.PROMPTS[0])]), max_new_tokens=3)[0, -1].item()
    stop = draw.choice(["as it was", "the tokenizer's", "the model's"])
    if stop == "the tokenizer's":
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(third)
    elif stop == "the model's":
        model.generation_config.eos_token_id = [tiny.EOS, third]
    session = tiny.session(model, tokenizer=tokenizer, peft_config=ADAPTERS[seed % len(ADAPTERS)], seed=seed)
    session.run(2)
    return session, base


def loaded_alone(folder, base, said):
    """Load an export as its warnings say, and in no other way."""
    if not (folder / "adapter_config.json").exists():
        return AutoModelForCausalLM.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(base)
    if "resize_token_embeddings(" in said:
        model.resize_token_embeddings(int(said.partition("resize_token_embeddings(")[2].partition(")")[0]))
    model = PeftModel.from_pretrained(model, folder)
    if "eos_token_id = " in said:
        model.generation_config.eos_token_id = json.loads(said.partition("eos_token_id = ")[2].partition("`")[0])
    return model


def logps(model, vocabulary):
    return tiny.plain_logps(model, [5, vocabulary - 1, 40], [41, vocabulary - 2, 7]).tolist()


@pytest.mark.parametrize("seed", [*range(9), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(9, 33))])
def test_an_export_gives_the_sessions_log_probs_and_greedy_text(seed, tmp_path):
    session, base = drawn_session(seed, tmp_path / "base")
    vocabulary = len(session.tokenizer)
    expected = pytest.approx(logps(session.model, vocabulary), abs=2e-4)
    greedy = session.sample(tiny.PROMPTS[:2], temperature=0, num_generations=1).to_frame()
    for merge in (False, True):
        with warnings.catch_warnings(record=True, action="always") as caught:
            folder = session.save_pretrained(tmp_path / f"export-{merge}", merge_adapter=merge)
        model = loaded_alone(folder, base, " ".join(str(each.message) for each in caught))
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert len(tokenizer) == vocabulary and logps(model, vocabulary) == expected
        for prompt, ids, written in zip(tiny.PROMPTS, greedy.prompt_ids, greedy.completion_ids, strict=False):
            assert tokenizer.encode(prompt) == ids
            assert model.generate(torch.tensor([ids]), max_new_tokens=6)[0].tolist() == ids + written
    checkpoint = session.save(tmp_path / "checkpoint")
    from_export = tiny.session(str(tmp_path / "export-False"))
    for again in (from_export, Session.load(checkpoint, dataset=tiny.PROMPTS, judge=tiny.letters)):
        assert logps(again.model, vocabulary) == expected
        assert again._loop.loader.encoder.stop_ids == session._loop.loader.encoder.stop_ids


def test_an_export_stops_at_a_new_end_token(tmp_path):
    model = tiny.model()
    prompt = torch.tensor([[40, 41]])
    written = model.generate(prompt, max_new_tokens=6)[0].tolist()
    tokenizer = tiny.tokenizer()
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(written[3])
    folder = tiny.session(model, tokenizer=tokenizer).save_pretrained(tmp_path)
    stopped = AutoModelForCausalLM.from_pretrained(folder).generate(prompt, max_new_tokens=6)[0].tolist()
    assert len(written) == 8 and stopped == written[: written.index(written[3], 2) + 1]


@pytest.mark.parametrize("kind", ["mistral3", "gemma3"])
@pytest.mark.parametrize("adapter", [None, LoraConfig(r=2, target_modules=["q_proj"])])
def test_a_multimodal_model_trains_by_name_and_its_export_keeps_the_processor(kind, adapter, tmp_path):
    base = tmp_path / "base"
    AutoModelForImageTextToText.from_config(tiny.multimodal_config(kind)).save_pretrained(base)
    tiny.tokenizer().save_pretrained(base)
    (base / "processor_config.json").write_text('{"patch_size": 4}')
    session = tiny.session(str(base), peft_config=adapter)
    before = logps(session.model, 100)
    session.run(2)
    folder = session.save_pretrained(tmp_path / "export", merge_adapter=True)
    assert json.loads((folder / "processor_config.json").read_text()) == {"patch_size": 4}
    exported = logps(AutoModelForImageTextToText.from_pretrained(folder), 100)
    assert exported == pytest.approx(logps(session.model, 100), abs=1e-4) and exported != before
