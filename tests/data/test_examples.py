import json

import datasets
import pandas as pd
import pytest

from odpo_kit import load_examples
from odpo_kit.errors import DataError
from tests import tiny

TURNS = [("user", "Was it"), ("assistant", "bad"), ("user", "The movie"), ("assistant", "good")]
CHAT = [{"role": role, "content": content} for role, content in TURNS]
FIRST = {"prompt": CHAT[:1], "completion": CHAT[1:2]}


@pytest.mark.parametrize("form", [list, datasets.Dataset.from_list, pd.DataFrame, "stream", "file"])
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"Prompt": "It", "completion": " is", "label": "FALSE"},
            {"prompt": "It", "completion": " is", "label": False},
        ),
        ({"prompt": CHAT[:1], "completion": "bad", "label": 1}, FIRST | {"label": True}),
        ({"prompt": "Was it", "messages": CHAT, "id": 7}, {"prompt": CHAT[:1], "completion": CHAT[1:], "id": 7}),
        ({"messages": CHAT, "label": True}, {"prompt": CHAT[:3], "completion": CHAT[3:], "label": True}),
        ({"messages": CHAT[:3]}, FIRST),
        ({"instruction": "Was it", "input": "", "output": "bad", "kto_tag": False}, FIRST | {"label": False}),
    ],
)
def test_each_layout_gives_one_shape_which_reads_again_as_it_is(row, expected, form, tmp_path):
    if form == "file":
        (source := tmp_path / "rows.jsonl").write_text(json.dumps(row))
    else:
        source = datasets.Dataset.from_list([row]).to_iterable_dataset() if form == "stream" else form([row])
    loaded = load_examples(source)
    assert list(loaded) == [expected] == list(load_examples(list(loaded)))


def test_a_turn_of_weight_0_is_not_trained_on():
    (row,) = load_examples([{"messages": [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]]}])
    assert row["completion"] == CHAT[3:]


def test_a_spreadsheets_labels_and_own_names(tmp_path):
    (tmp_path / "votes.csv").write_text("Question;Answer;Liked\r\nWas it;bad;no\r\n", encoding="utf-8-sig")
    columns = {"prompt": "question", "completion": "answer", "label": "liked"}
    assert list(load_examples(tmp_path / "votes.csv", columns=columns, chat=True)) == [FIRST | {"label": False}]
    topics = [{"prompt": "It", "completion": " is", "label": "sport"}]
    assert load_examples(topics, columns={"label": None})[0]["original_label"] == "sport"


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": "It", "completion": " is", "label": "sport"}, "row 0: 'label' is 'sport'.*'label': None"),
        ({"text": "It is"}, "no 'prompt' column"),
        ({"prompt": "It", "answer": " is"}, "no 'completion' column"),
        ({"messages": CHAT[:1]}, "no answer of the assistant"),
        ({"messages": [*CHAT[:3], CHAT[3] | {"weight": 0.5}]}, "weight of its own"),
        ({"prompt": "It", "chosen": " is", "rejected": " was"}, "load_pairs"),
    ],
)
def test_a_row_that_is_no_example_is_refused(row, words):
    with pytest.raises(DataError, match=words):
        load_examples([row])


def test_sft_on_a_chat_trains_on_the_assistants_turns_alone(tmp_path):
    (tmp_path / "chats.json").write_text(json.dumps([{"messages": CHAT}] * 2))
    session = tiny.session(None, tmp_path / "chats.json", None, loss_type="sft", eval_dataset=tmp_path / "chats.json")
    assert "2 examples" in repr(session) and "⟦bad<|end|>⟧" in repr(session)
    loss = session.evaluate().metrics["eval_loss"]
    step = session.step()
    tokens = step.scores.tokens().query("pair == 0")
    assert "".join(tokens.token) == "bad<|end|>good<|end|>"
    assert step.metrics["loss"] == pytest.approx(-tokens.logp.mean()) == loss
    assert session.evaluate(judge=tiny.letters).metrics["eval_judged"] == 2
