"""The chat templates that TRL ships, each on a small tokenizer that has its special tokens."""

import re
from importlib.util import find_spec
from pathlib import Path

from tests import tiny

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
# What these families list as eos_token_id, beside the tokenizer's own.
STOPS = [
    *[
        "<|im_end|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<end_of_turn>",
        "<turn|>",
        "<|tool_response>",
        "<|END_OF_TURN_TOKEN|>",
    ],
    *["<｜end▁of▁sentence｜>", "<|return|>", "<|call|>", "<end_of_utterance>", "<|content_model_end_sampling|>"],
    *["</assistant>", "<|eot|>"],
]
FAMILY_STOPS = {"glm": ["<|user|>", "<|observation|>"], "phi": ["<|end|>"]}
TAG = re.compile(r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|</assistant>")


def tokenizer_and_stops(name):
    source = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = source
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.add_tokens(sorted(set(TAG.findall(source))), special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    stops = ["</s>", *STOPS, *FAMILY_STOPS.get(name[:3], [])]
    vocabulary = tokenizer.get_vocab()
    return tokenizer, [vocabulary[token] for token in stops if token in vocabulary]


def session(name, rows, judge=None, **options):
    tokenizer, stops = tokenizer_and_stops(name)
    policy = tiny.model(vocab_size=len(tokenizer))
    policy.generation_config.eos_token_id = stops
    return tiny.session(policy, rows, judge, **{"tokenizer": tokenizer, "shuffle": False, "max_length": 2000} | options)
