import pandas as pd
import pytest
import torch
from peft import LoraConfig

from odpo_kit.data._encoding import TextEncoder
from odpo_kit.debugging._shifts import find_shifts, quoted_token
from odpo_kit.errors import ModelError, OdpoError
from odpo_kit.models import _predictions
from tests import tiny

PROMPT = "The movie was"
TEXT = " far too thin"


@torch.no_grad()
def plain_probabilities(model, prompt_ids, text_ids):
    """One pass for each position."""
    model.eval()
    rows = []
    for end in range(len(text_ids) + 1):
        inputs = {"input_ids": torch.tensor([prompt_ids + text_ids[:end]])}
        if model.config.is_encoder_decoder:
            decoder_ids = torch.tensor([[tiny.PAD, *text_ids[:end]]])
            inputs = {"input_ids": torch.tensor([prompt_ids]), "decoder_input_ids": decoder_ids}
        rows.append(model(**inputs).logits[0, -1].softmax(-1))
    return torch.stack(rows)


def assert_plain(shifts, policy, start, prompt_ids, text_ids):
    ours = plain_probabilities(policy, prompt_ids, text_ids)
    theirs = plain_probabilities(start, prompt_ids, text_ids)
    assert list(shifts.position.unique()) == list(range(len(text_ids) + 1))
    for position, rows in shifts.groupby("position"):
        change = ours[position] - theirs[position]
        order = change.argsort(descending=True).tolist()
        tokens = [token for token in order[:5] if change[token] > 0] + [each for each in order[-5:] if change[each] < 0]
        assert list(rows.token_id) == tokens
        assert list(rows.probability) == pytest.approx(ours[position, tokens].tolist(), abs=1e-5)
        assert list(rows.ref_probability) == pytest.approx(theirs[position, tokens].tolist(), abs=1e-5)
        assert list(rows.change) == pytest.approx(change[tokens].tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", {}),
        ("gemma2", {}),
        ("t5", {}),
        ("llama", {"peft_config": LoraConfig(r=2, target_modules=["q_proj", "lm_head"])}),
        ("llama", {"loss_type": "simpo"}),
    ],
)
def test_shifts_are_those_of_one_pass_for_each_position(kind, options, monkeypatch, tmp_path):
    monkeypatch.setattr(_predictions, "_LOGITS_AT_ONCE", 2 * tiny.VOCABULARY)
    session = tiny.session(tiny.folder(tmp_path, kind), learning_rate=1e-2, **options)
    session.step()
    text_ids = session.tokenizer.encode(TEXT, add_special_tokens=False)
    shifts = find_shifts(session._loop, PROMPT, TEXT)
    assert_plain(shifts, session.model, tiny.model(kind), session.tokenizer.encode(PROMPT), text_ids)
    written = [repr(session.tokenizer.decode(token)) for token in text_ids]
    assert list(shifts.groupby("position").written.first()) == [*written, ""]


def test_a_chat_with_no_text_gives_the_first_token_of_the_answer():
    chat = [{"role": "user", "content": PROMPT}]
    session = tiny.session(dataset=[{"prompt": chat}])
    session.step()
    prompt_ids = session.tokenizer.encode(f"<|start|><|turn|>user\n{PROMPT}<|end|>\n<|turn|>assistant\n")
    assert_plain(find_shifts(session._loop, chat, ""), session.model, tiny.model(), prompt_ids, [])


def test_half_precision_weights_are_compared_in_float32():
    session = tiny.session(tiny.model().bfloat16(), precision="bfloat16", learning_rate=1e-4)
    session.step()
    start = tiny.model().bfloat16().float()
    assert_plain(find_shifts(session._loop, PROMPT, ""), session.model, start, session.tokenizer.encode(PROMPT), [])


def test_an_untrained_model_has_no_shifts_and_says_so():
    shifts = find_shifts(tiny.session()._loop, PROMPT, TEXT)
    assert shifts.empty and "change" in shifts and "does not differ from the reference" in repr(shifts)


def test_looking_changes_nothing():
    looked = tiny.session(tiny.model("gpt2").train())
    plain = tiny.session(tiny.model("gpt2").train())
    for _ in range(2):
        looked.step()
        plain.step()
        find_shifts(looked._loop, PROMPT, TEXT)
    assert tiny.same_weights(tiny.weights(looked.model), tiny.weights(plain.model))
    assert looked.model.training == plain.model.training and not looked.model.lm_head._forward_pre_hooks
    pd.testing.assert_frame_equal(looked.events[["step", "message"]], plain.events[["step", "message"]])


def test_every_token_is_visible_and_stays_text():
    tokenizer = tiny.tokenizer()
    encoder = TextEncoder(tokenizer, frozenset())
    shown = [quoted_token(encoder, token) for token in range(len(tokenizer) + 1)]
    assert len(set(shown)) == len(shown) and all(each.isprintable() for each in shown)
    assert {"' was'", r"'\n'", "'<|end|>'", f"<id {len(tokenizer)}>"} <= set(shown)
    session = tiny.session()
    session.step()
    assert "'&lt;'" in find_shifts(session._loop, PROMPT, "<")._repr_html_()


def test_what_cannot_be_shown_is_refused():
    session = tiny.session(tiny.model("gpt2"))
    with pytest.raises(OdpoError, match="256"):
        find_shifts(session._loop, PROMPT, "~" * 300)
    with torch.no_grad():
        session.model.transformer.ln_f.weight.fill_(torch.nan)
    with pytest.raises(ModelError, match="not finite"):
        find_shifts(session._loop, PROMPT, "")
