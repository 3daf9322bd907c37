"""vLLM brings mistral_common, and transformers then gives Mistral's models another kind of tokenizer."""

import shutil
from importlib.resources import files

import pytest
from transformers import AutoTokenizer

from tests import tiny
from tests.data.chats import first_pair, user

pytestmark = pytest.mark.vllm


def test_a_tokenizer_of_mistral_common_trains(tmp_path):
    tiny.model("mistral", vocab_size=131072, eos_token_id=2, bos_token_id=1).save_pretrained(tmp_path)
    shutil.copy(files("mistral_common") / "data" / "tekken_240911.json", tmp_path / "tekken.json")
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert type(theirs).__name__ == "MistralCommonBackend"
    chat = [user("What is 2+2?")]
    session = tiny.session(str(tmp_path), [{"prompt": chat, "chosen": "Four.", "rejected": "Five."}], None)
    assert session.next_pairs().to_frame().prompt_ids[0] == theirs.apply_chat_template(chat)["input_ids"]
    assert first_pair(session)[1] == "Four.</s>"
    assert session.step().metrics["pairs/used"] == 1
    assert session._loop.loader.encoder.text_ids("It was") == theirs.encode("It was")
