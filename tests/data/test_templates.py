"""Every chat template that TRL ships, against each kind of answer."""

import re
from contextlib import suppress

import pytest

from odpo_kit import Config
from odpo_kit.data._chats import encode_chat
from odpo_kit.data._encoding import TextEncoder
from odpo_kit.data._pairs import encode_pairs
from odpo_kit.data._reading import pair_row
from odpo_kit.data._shown import Notices
from odpo_kit.data._templates import ChatTemplate
from odpo_kit.errors import DataError
from odpo_kit.records._groups import own
from tests.data import templates
from tests.data.chats import CALL, TOOLS, assistant, calling, tool, user

QUESTION = [user("QUESTION")]
# An answer, the words that must be trained on, and those that must only be read.
CASES = {
    "plain": ([assistant("ANSWER")], ["ANSWER"], []),
    "turns": ([assistant("FIRST"), user("AGAIN"), assistant("ANSWER")], ["FIRST", "ANSWER"], ["AGAIN"]),
    "thought in tags": ([assistant("<think>\nTHOUGHT\n</think>\n\nANSWER")], ["THOUGHT", "ANSWER"], []),
    "thought apart": ([assistant("ANSWER", reasoning_content="THOUGHT")], ["THOUGHT", "ANSWER"], []),
    "call": ([calling()], ["OSLO"], []),
    "call and result": ([calling(), tool("RESULT"), assistant("ANSWER")], ["OSLO", "ANSWER"], ["RESULT"]),
}
CAUSES = "leaves out the|refuses this chat|No stop token of the model follows a tool call"


def encoded(encoder, answer):
    tools = {"tools": TOOLS} if "tool_calls" in answer[0] else {}
    row = pair_row({"prompt": QUESTION, "chosen": answer, "rejected": "OTHER", **tools}, "row 0")
    batch, _ = encode_pairs(encoder, [(0, row)], Config(max_length=10**5), Notices(silent=True))
    return batch.groups[0], tools


def renders(tokenizer, chat, tools):
    """What transformers makes of the chat, in each form in which a template may want it."""
    as_parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in chat]
    found = []
    for form in (chat, as_parts):
        for arguments in (CALL["function"]["arguments"], '{"city": "OSLO"}'):
            calls = [CALL | {"function": CALL["function"] | {"arguments": arguments}}]
            for changes in ({"tool_calls": calls}, {"tool_calls": calls, "content": None}):
                messages = [message | changes if "tool_calls" in message else message for message in form]
                with suppress(Exception):  # that is not its form
                    found.append(tokenizer.apply_chat_template(messages, tokenize=False, **tools))
    return found


def thought_forms(answer):
    if "THOUGHT" not in str(answer):
        return [answer]
    return [CASES["thought in tags"][0], [assistant("ANSWER", reasoning_content="THOUGHT", thinking="THOUGHT")]]


def check_case(encoder, case):
    """Whether the answer is taken. If it is, its ids and its mask are checked."""
    answer, trained_words, read_words = CASES[case]
    try:
        pair, tools = encoded(encoder, answer)
    except DataError as error:
        assert case not in ("plain", "turns"), error
        assert re.match(f"Row 0: .*({CAUSES})", str(error))
        if "No stop token" in str(error):  # R1's leaves it out after a single call
            return False
        forms = [answer] if case == "thought apart" else thought_forms(answer)
        for text in [text for form in forms for text in renders(encoder.tokenizer, QUESTION + form, {"tools": TOOLS})]:
            assert not all(word in text for word in trained_words + read_words), f"{case} could have been taken"
        return False
    chosen = pair.completions[0]
    text = encoder.decode(pair.prompt.ids + chosen.ids)
    trained = encoder.decode(own(chosen.ids, chosen.mask))
    assert all(trained.count(word) == 1 for word in trained_words), (case, trained)
    assert all(word in text and word not in trained for word in ["QUESTION", *read_words]), (case, text)
    assert chosen.finished and own(chosen.ids, chosen.mask)[-1] == chosen.ids[-1]
    written = [found for form in thought_forms(answer) for found in renders(encoder.tokenizer, QUESTION + form, tools)]
    with_no_stop = encoder.decode(pair.prompt.ids + chosen.ids[:-1])  # which a template may leave to the next turn
    if not any(found.startswith(text) or found.rstrip() == with_no_stop.rstrip() for found in written):
        assert "THOUGHT" in trained_words and not any("THOUGHT" in found for found in written), (case, text, written)
        opening = encoder.tokenizer.apply_chat_template(QUESTION, tokenize=False, add_generation_prompt=True)
        assert text.startswith(opening) and text[text.index("QUESTION") :].count("<think>") == 1
    return True


def encoder_of(name):
    tokenizer, stops = templates.tokenizer_and_stops(name)
    return TextEncoder(tokenizer, frozenset(stops))


@pytest.mark.slow
@pytest.mark.parametrize("name", templates.NAMES)
def test_each_answer_is_spelled_and_masked_or_refused_with_its_cause(name):
    encoder = encoder_of(name)
    taken = [case for case in CASES if check_case(encoder, case)]
    assert taken[:2] == ["plain", "turns"]


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "glm4moe", "nemotron_3_nano"])
def test_templates_that_can_write_every_kind_of_answer_refuse_none(name):
    encoder = encoder_of(name)
    assert [case for case in CASES if not check_case(encoder, case)] == []


@pytest.mark.slow
def test_the_mask_lies_within_what_a_template_itself_marks_as_generated():
    checked = 0
    for name in templates.NAMES:
        if not re.search(r"\{%-? *generation", (templates.FOLDER / f"{name}.jinja").read_text(encoding="utf-8")):
            continue
        encoder = encoder_of(name)
        template = ChatTemplate(encoder.tokenizer)
        answer = CASES["turns"][0]
        ours = encode_chat(encoder, template, QUESTION, answer)
        chat = QUESTION + answer
        if template._needs_parts:
            chat = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in chat]
        theirs = encoder.tokenizer.apply_chat_template(chat, return_assistant_tokens_mask=True)
        assert ours.ids == theirs["input_ids"], name
        extra = [
            token for token, *both in zip(ours.ids, ours.mask, theirs["assistant_masks"], strict=True) if both == [1, 0]
        ]
        others = [encoder.decode([token]).strip() for token in extra if token not in encoder.stop_ids]
        assert set(others) <= {"", "</think>"}, name  # a model that is given <think> has to close it
        checked += 1
    assert checked > 20
