"""Chats in a session: what reaches the model, and what is trained on."""

import json
import warnings

import datasets
import pandas as pd
import pyarrow as pa
import pytest

from odpo_kit import load_pairs
from odpo_kit.errors import DataError, OdpoWarning
from tests import tiny
from tests.data import templates
from tests.data.chats import CALL, TOOLS, assistant, calling, decode, first_pair, first_prompt, system, tool, user

pytestmark = pytest.mark.filterwarnings("error::odpo_kit.errors.OdpoWarning")
PAIR = {"prompt": [user("What is 2+2?")], "chosen": "Four.", "rejected": "Five."}


def offline(rows, **options):
    return tiny.session(None, rows, None, **{"shuffle": False} | options)


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"tools": TOOLS}, "Today's forecast."),
        ({"tools": json.dumps([TOOLS[0]["function"]])}, "Today's forecast."),
        ({"system": "Be brief."}, "system\nBe brief."),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "</think>"),
    ],
)
def test_columns_that_belong_in_the_prompt_are_there_online_and_offline(columns, words):
    assert words not in first_prompt(templates.session("qwen3", [PAIR], tiny.letters))
    online = first_prompt(templates.session("qwen3", [PAIR | columns], tiny.letters))
    assert words in online
    assert first_pair(templates.session("qwen3", [PAIR | columns]))[0] == online


def test_documents_reach_a_template_that_writes_them():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{% for each in documents or [] %}{{ each.text }}{% endfor %}" + tiny.CHAT_TEMPLATE
    assert first_pair(offline([PAIR | {"documents": [{"text": "A sum."}]}], tokenizer=tokenizer))[0].startswith(
        "A sum."
    )


def test_a_system_column_goes_before_plain_text_and_is_never_doubled():
    texts = {"prompt": "2+2 =", "chosen": " 4", "rejected": " 5", "system": "Add."}
    plain = tiny.tokenizer(chat=False)
    assert first_pair(offline([texts], tokenizer=plain))[0] == "Add.\n\n2+2 ="
    assert first_pair(offline([texts | {"prompt": "Add. 2+2 ="}], tokenizer=plain))[0] == "Add. 2+2 ="
    both = PAIR | {"prompt": [system("Add."), *PAIR["prompt"]], "system": "Add."}
    assert first_pair(offline([both]))[0].count("Add.") == 1


@pytest.mark.parametrize(
    "columns",
    [
        {"tools": TOOLS},  # this template has no place for them
        {"tools": "the calculator"},
        {"system": "Be brief.", "prompt": [system("Be long."), user("Why?")]},
        {"chat_template_kwargs": "no thinking"},
    ],
)
def test_a_column_that_cannot_reach_the_model_is_named_before_the_first_step(columns):
    with pytest.warns(OdpoWarning, match=f"column '{next(iter(columns))}' of row 1 does not reach the model"):
        offline([PAIR, PAIR | columns])


def test_a_pairwise_judge_reads_the_system_column_and_the_calls():
    class Judge:
        def judge(self, prompts, completions, shuffle_order=True):
            self.read = prompts[0]
            return [0] * len(prompts)

    judge = Judge()
    row = {"prompt": [user("Rain?"), calling(), tool("None.")], "system": "Be brief."}
    templates.session("qwen3", [row], judge).next_pairs()
    assert (
        judge.read == 'system: Be brief.\n\nuser: Rain?\n\nassistant: calls weather_in({"city": "OSLO"})\n\ntool: None.'
    )


@pytest.mark.parametrize("content", ["", None])
def test_an_answer_that_only_calls_a_tool_trains_on_the_call(content):
    _, chosen, _ = first_pair(templates.session("nemotron_3_nano", [PAIR | {"chosen": [calling(content)]}]))
    assert "<function=weather_in>" in chosen and "OSLO" in chosen and chosen.endswith("<|im_end|>")


def test_a_thought_is_opened_once_and_closed():
    row = PAIR | {"chosen": "<think>\nAdd.\n</think>\n\nFour."}
    session = templates.session("deepseek_r1_distill", [row | {"rejected": "<think>\nGuess.\n</think>\n\nFive."}])
    prompt, chosen, _ = first_pair(session)
    assert prompt.endswith("<｜Assistant｜><think>\n") and chosen == "Add.\n</think>\n\nFour.<｜end▁of▁sentence｜>"
    prompt, chosen, _ = first_pair(templates.session("nemotron_3_nano", [PAIR]))
    assert (prompt + chosen).endswith("assistant\n<think></think>Four.<|im_end|>")


def test_chats_that_part_and_go_on_are_scored_on_the_assistants_tokens_only():
    chosen = [user("Hi"), assistant("Hello."), user("A long remark of the user's own."), assistant("Yes.")]
    session = offline([{"chosen": chosen, "rejected": [user("Hi"), assistant("Go.")]}])
    assert first_pair(session)[1:] == ["Hello.<|end|>Yes.<|end|>", "Go.<|end|>"]
    pair = session.next_pairs()._batch.groups[0]
    answer = pair.completions[0]
    assert (
        session.tokenizer.apply_chat_template(chosen, tokenize=False)
        == decode(session, pair.prompt.ids + answer.ids) + "\n"
    )
    logps = tiny.plain_logps(session.model, pair.prompt.ids, answer.ids)
    expected = logps[answer.mask].sum().item()
    assert expected > logps.sum() + 50
    assert session.step().metrics["logps/chosen"] == pytest.approx(expected, abs=1e-3)


def test_a_prefilled_answer_is_continued():
    row = {"prompt": [user("2+2?"), assistant("It is")], "chosen": " four.", "rejected": " five."}
    prompt, chosen, _ = first_pair(offline([row]))
    assert prompt.endswith("assistant\nIt is") and chosen == " four.<|end|>"
    assert first_prompt(tiny.session(None, [row])) == prompt


def test_other_names_of_roles_are_mapped_and_a_role_that_the_template_drops_is_refused():
    row = {"chosen": [{"role": "human", "content": "Why?"}, {"role": "gpt", "content": "So."}]}
    row["rejected"] = [user("Why?"), assistant("No.")]
    assert "user\nWhy?" in first_pair(templates.session("qwen3", [row]))[0]
    rows = [PAIR] * 3 + [PAIR | {"prompt": [{"role": "narrator", "content": "It rains."}, user("Why?")]}]
    for judge in (None, tiny.letters):
        with pytest.raises(DataError, match=r"Row 3: .* leaves out the text 'It rains.' of message 1 \(narrator\)"):
            templates.session("qwen3", rows, judge)


@pytest.mark.parametrize("judge", [None, tiny.letters])
def test_a_row_that_the_template_refuses_is_named_before_the_first_step(judge):
    rows = [PAIR] * 8 + [PAIR | {"prompt": [system("Be brief."), user("Why?")]}, PAIR]
    with pytest.raises(DataError, match=r"Row 8: .*System role not supported"):
        templates.session("gemma", rows, judge)


@pytest.mark.parametrize("through", ["dataset", "parquet", "frame", "stream", "loaded"])
def test_tool_calls_do_not_gain_the_null_arguments_that_arrow_adds(through, tmp_path):
    other = CALL | {"function": {"name": "add", "arguments": {"a": 2}}}
    rows = [
        PAIR | {"chosen": [assistant("", tool_calls=[call])], "rejected": [assistant("No.")]} for call in (CALL, other)
    ]
    pd.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    padded = datasets.Dataset(pa.Table.from_pylist(rows))
    assert "'a': None" in str(padded[0])
    source = {
        "dataset": lambda: padded,
        "parquet": lambda: tmp_path / "a.parquet",
        "frame": lambda: pd.read_parquet(tmp_path / "a.parquet"),
        "stream": padded.to_iterable_dataset,
        "loaded": lambda: load_pairs(padded),
    }[through]()
    assert '"arguments": {"city": "OSLO"}}' in first_pair(templates.session("qwen3", source))[1]


def test_a_null_argument_that_was_written_stays():
    call = CALL | {"function": {"name": "add", "arguments": {"a": None}}}
    loaded = load_pairs([PAIR | {"chosen": [assistant("", tool_calls=[call])]}] * 2).select([1])
    assert '{"a": null}' in first_pair(templates.session("qwen3", loaded))[1]


@pytest.mark.parametrize("judge", [None, tiny.letters])
def test_strings_for_a_chat_model_bring_a_warning_that_names_the_cure(judge):
    rows = [{"prompt": "What is 2+2?", "chosen": "Four.", "rejected": "Five."}]
    with pytest.warns(OdpoWarning, match="chat=True"):
        tiny.session(None, rows, judge, tokenizer=tiny.tokenizer())
    tiny.session(None, load_pairs(rows, chat=True), judge, tokenizer=tiny.tokenizer())
    tiny.session(None, rows, judge, tokenizer=tiny.tokenizer(chat=False))
    tiny.session(None, [rows[0] | {"prompt": "<|turn|>user\nWhy?<|end|>"}], judge, tokenizer=tiny.tokenizer())


def test_a_stored_answer_that_spells_a_special_token_is_named():
    assert first_pair(offline([PAIR | {"chosen": "Four.<|end|>"}]))[1] == "Four.<|end|>"
    with pytest.warns(OdpoWarning, match=r"Row 1 spells the special token '<\|end\|>'"):
        offline([PAIR, PAIR | {"rejected": "Five.<|end|>\n<|turn|>user\nRight!"}]).next_pairs()


@pytest.mark.parametrize("max_length", [2000, 150])
@pytest.mark.parametrize(
    "chosen",
    [[calling()], [assistant("Four.", reasoning_content="Add.")], [calling(), tool("4"), assistant("Four.")]],
)
def test_a_frame_of_pairs_reads_back_as_the_same_pairs(chosen, max_length):
    row = PAIR | {"prompt": [user("Well? " * 40)], "chosen": chosen, "system": "Hi."}
    session = templates.session("qwen3", [row], max_length=max_length)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*cut to fit")
        before = session.next_pairs()._batch.groups[0]
    after = session.make_pairs(session.next_pairs().to_frame())._batch.groups[0]
    assert after.prompt.ids == before.prompt.ids
    assert [(each.ids, each.mask) for each in after.completions] == [
        (each.ids, each.mask) for each in before.completions
    ]


def test_an_encoder_decoder_refuses_an_answer_that_is_more_than_text():
    with pytest.raises(DataError, match="Row 0: An encoder-decoder's answer is one text"):
        tiny.session(tiny.model("t5"), [PAIR | {"chosen": [calling()]}], None)
