import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from odpo_kit.data._reading import pair_row, prompt_row
from odpo_kit.data._rows import MAX_ROW_SIZE
from odpo_kit.errors import DataError


def said(role, content):
    return {"role": role, "content": content}


RULES, ASK, AGAIN = said("system", "Be brief."), said("user", "Ok?"), said("user", "Sure?")
YES, NO = said("assistant", "Yes"), said("assistant", "No")


def test_arrays_become_lists_and_padding_leaves_messages():
    chat = np.array([ASK | {"name": None}], dtype=object)
    row = prompt_row({"prompt": chat, "n": np.int64(3), "grid": np.eye(2, dtype=int), "note": None}, "row 0")
    assert row == {"prompt": [ASK], "n": 3, "grid": [[1, 0], [0, 1]], "note": None}
    assert type(row["n"]) is int and chat[0] == ASK | {"name": None}


def test_tool_calls_need_no_content_and_text_parts_are_joined():
    call = {"role": "assistant", "tool_calls": [{"name": "add"}]}
    parts = said("user", [{"type": "text", "text": "O"}, {"type": "text", "text": "k?"}])
    read = said("assistant", "") | {"tool_calls": [{"type": "function", "function": {"name": "add", "arguments": {}}}]}
    assert prompt_row([parts, call | {"content": None}], "row 0") == {"prompt": [ASK, read]}


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        (None, "has no value"),
        (float("nan"), "has no value"),
        (7, r"is 7 \(int\)"),
        ([], "empty list"),
        (["a", "b"], "a message is a dict"),
        ([{"content": "Ok?"}], "has no 'role'"),
        ([{"role": "user"}], "has no 'content'"),
        ([ASK, said("assistant", None)], "has no 'content'"),
        ([said("human.", "Ok?")], "the role 'human.'"),
        ([said("user", [{"type": "image"}])], "text is needed"),
        ("cut \ud83d", "surrogate"),
    ],
)
def test_a_bad_prompt_names_its_place_cause_and_columns(prompt, cause):
    with pytest.raises(DataError, match=f"row 3: .*{cause}.*Columns found: 'prompt', 'id'"):
        prompt_row({"prompt": prompt, "id": 1}, "row 3")


def test_the_limit_counts_every_column():
    half = "x" * (MAX_ROW_SIZE // 2)
    assert prompt_row({"prompt": half, "note": half}, "row 0")["note"] == half
    with pytest.raises(DataError, match="row 0 is larger than the limit of 2,000,000"):
        prompt_row({"prompt": half, "notes": [{"text": half}]}, "row 0")


@pytest.mark.parametrize(
    ("chosen", "rejected", "expected"),
    [
        ("The sky is blue", "The sky is black", ("The sky is", " blue", " black")),
        ("It is good", "It is good indeed", ("It is", " good", " good indeed")),
        ("A:\nyes", "A:\nyet", ("A:\n", "yes", "yet")),
        ("Go on then", "Go\non then", ("Go", " on then", "\non then")),
        ("apple", "apricot", ("", "apple", "apricot")),
        ("It is good", "It is good", ("It is", " good", " good")),
    ],
)
def test_the_shared_start_of_two_texts_is_the_prompt(chosen, rejected, expected):
    assert tuple(pair_row({"chosen": chosen, "rejected": rejected}, "row 0").values()) == expected


@settings(deadline=None, database=None)
@given(*[st.text("ab \n天", min_size=size, max_size=6) for size in (0, 1, 0)])
def test_splitting_loses_nothing_and_leaves_each_answer_something(start, middle, end):
    row = pair_row({"chosen": start + middle, "rejected": start + middle[:1] + end}, "row 0")
    assert row["chosen"] and row["prompt"] + row["chosen"] == start + middle
    assert row["rejected"] and row["prompt"] + row["rejected"] == start + middle[:1] + end


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected", "expected"),
    [
        ("Ok?", [RULES, ASK, YES], [RULES, ASK, NO], ([RULES, ASK], [YES], [NO])),
        (None, [ASK, YES, AGAIN, YES], [ASK, YES, AGAIN, NO], ([ASK, YES, AGAIN], [YES], [NO])),
        (None, [ASK, YES], [ASK, YES, AGAIN, NO], ([ASK], [YES], [YES, AGAIN, NO])),
        (None, [ASK, YES], [ASK, YES], ([ASK], [YES], [YES])),
        ([ASK], [ASK, YES], "No", ([ASK], [YES], [NO])),
        ("Ok?", [YES], "No", ([ASK], [YES], [NO])),
    ],
)
def test_chats_are_split_before_the_assistant_speaks(prompt, chosen, rejected, expected):
    row = pair_row({"prompt": prompt, "chosen": chosen, "rejected": rejected}, "row 0")
    assert tuple(row.values()) == expected


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"chosen": [RULES, ASK, YES], "rejected": [RULES, AGAIN, YES]}, "do not share a start"),
        ({"chosen": [YES], "rejected": [NO]}, "do not share a start"),
        ({"prompt": "Ok?", "chosen": "Yes"}, "no 'rejected' column"),
        ({"prompt": "Ok?", "chosen": "Yes", "rejected": None}, "'rejected' has no value"),
        ("Ok?", "give the session a judge"),
    ],
)
def test_a_row_that_is_no_pair_is_refused(row, cause):
    with pytest.raises(DataError, match=cause):
        pair_row(row, "row 0")


def test_tokenized_rows_need_no_text():
    row = {"chosen_input_ids": np.array([1, 2]), "rejected_input_ids": [1, 3], "chosen": None}
    assert pair_row(row, "row 0") == {"chosen_input_ids": [1, 2], "rejected_input_ids": [1, 3]}
