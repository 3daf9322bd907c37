"""Files as other tools write them. The rows are those that the data page shows."""

import json
import re
from pathlib import Path

import datasets
import pandas as pd
import pytest

from odpo_kit import Session, load_pairs, load_prompts
from odpo_kit.data import _feed
from odpo_kit.data._layouts import LAYOUTS, layout_of
from odpo_kit.errors import DataError, OdpoWarning
from tests import tiny
from tests.data.chats import assistant, calling, first_pair, system, user

PAGE = (Path(__file__).parents[2] / "nbs" / "reference" / "data.qmd").read_text(encoding="utf-8")
SHOWN = {name: json.loads(row) for name, row in re.findall(r"^\| ([^|]+) \| `(\{.*\})` \|", PAGE, re.MULTILINE)}
VOTES = {"prompt": "input", "winner": "label", "answers": {1: "output_1", 2: "output_2"}}


def parts(row):
    return [row[name] for name in ("prompt", "chosen", "rejected")]


def test_the_page_shows_a_row_of_every_layout():
    assert {layout_of(row) for row in SHOWN.values()} >= set(LAYOUTS.values())


@pytest.mark.parametrize("name", SHOWN)
def test_each_layout_is_read_as_meant_from_any_source(name, tmp_path):
    rows = [SHOWN[name]] * 2
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pd.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    dataset = datasets.Dataset.from_list(rows)
    for source in (rows, tmp_path / "a.jsonl", tmp_path / "a.parquet", dataset, dataset.to_iterable_dataset()):
        prompt, *answers = parts(next(iter(load_pairs(source, chat=True))))
        assert prompt[-1] == user("Capital of\nNorway?" if name == "Alpaca" else "Capital of Norway?")
        assert answers == [[assistant("It is Oslo.")], [assistant("It is Rome.")]]
    prompt, *answers = first_pair(tiny.session(None, rows, None))
    assert "Norway?" in prompt and [answer.strip() for answer in answers] == [
        "It is Oslo.<|end|>",
        "It is Rome.<|end|>",
    ]
    assert ("Be brief." in prompt) == ("Be brief." in str(rows))
    assert "Norway?" in str(load_prompts(rows)[0]["prompt"]) and "Oslo" not in str(load_prompts(rows)[0]["prompt"])


def test_sharegpt_calls_results_and_tools():
    call = {"from": "function_call", "value": '{"name": "weather_in", "arguments": {"city": "OSLO"}}'}
    row = {
        "conversations": [{"from": "system", "value": "Hi."}, {"from": "human", "value": "Rain?"}],
        "chosen": call,
        "rejected": {"from": "gpt", "value": "No."},
        "tools": '[{"name": "weather_in"}]',
    }
    (pair,) = load_pairs([row])
    assert pair["prompt"] == [system("Hi."), user("Rain?")]
    assert pair["chosen"][0]["tool_calls"][0]["function"] == calling()["tool_calls"][0]["function"]
    assert pair["tools"] == [{"type": "function", "function": {"name": "weather_in"}}]


def test_label_studio_follows_the_majority_and_counts_tasks_with_no_verdict():
    def task(*votes):
        annotations = [
            {"result": [{"value": {"selected": vote.lower()}}], "was_cancelled": vote.isupper()} for vote in votes
        ]
        return {"data": {"prompt": "Which?", "answer1": "One", "answer2": "Two"}, "annotations": annotations}

    tasks = [task("left", "RIGHT", "RIGHT"), task(), task("left", "right"), task("left", "right", "right")]
    with pytest.warns(OdpoWarning, match="2 of 4 rows have no verdict"):
        assert list(load_pairs(tasks)["chosen"]) == ["One", "Two"]


def test_columns_name_any_other_layout_and_a_label_is_never_guessed(tmp_path):
    rows = [{"input": "Which?", "output_1": "One", "output_2": "Two", "label": label} for label in (1, 2)]
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv", index=False)
    for source in (rows, tmp_path / "a.csv", datasets.Dataset.from_list(rows)):
        assert [parts(row) for row in load_pairs(source, columns=VOTES)] == [
            ["Which?", "One", "Two"],
            ["Which?", "Two", "One"],
        ]
        with pytest.raises(DataError):
            load_pairs(source)
    with pytest.raises(DataError, match="row 0: 'label' is 0"):
        load_pairs([rows[0] | {"label": 0}], columns=VOTES)
    named = {"prompt": "input", "chosen": "output_2", "rejected": "output_1"}
    assert parts(load_pairs(rows, columns=named, system="Hi.")[0]) == [
        [system("Hi."), user("Which?")],
        [assistant("Two")],
        [assistant("One")],
    ]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [user("Why?"), assistant("So.")], "label": True}, "KTO"),
        (
            {"context": "Oslo is cold.", "question": "Is it?", "chosen": "Yes", "rejected": "No"},
            "does not hold 'context'",
        ),
        ({"query": "Is it?", "chosen": "Yes", "rejected": "No"}, "does not hold 'query'"),
        (SHOWN.get("ShareGPT", {}) | {"images": ["a.png"]}, "only text"),
    ],
)
def test_a_row_that_would_lose_something_is_refused(row, cause):
    with pytest.raises(DataError, match=f"row 0: .*{cause}"):
        load_pairs([row])


@pytest.mark.parametrize("lost", [{}, {"prompt": None}, {"prompt": ""}, {"prompt": " "}])
@pytest.mark.parametrize("place", [0, 2])
def test_a_pair_without_a_prompt_among_pairs_with_one_is_an_error_naming_the_line(lost, place, tmp_path):
    rows = [{"prompt": "The capital?", "chosen": "Paris", "rejected": "Lyon"} for _ in range(3)]
    rows[place] = {"chosen": "Paris", "rejected": "Lyon"} | lost
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv", index=False)
    pd.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    for name, where in [
        ("a.jsonl", f"line {place + 1}"),
        ("a.csv", f"line {place + 2}"),
        ("a.parquet", f"row {place}"),
    ]:
        with pytest.raises(DataError, match=f"{name}, {where}: 'prompt' is empty or missing"):
            load_pairs(tmp_path / name)
    with pytest.raises(DataError, match=f"row {place}: 'prompt' is empty or missing"):
        tiny.session(None, rows, None)


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_a_hub_dataset_goes_through_the_cache_of_datasets_and_opens_offline(hub, suffix, monkeypatch):
    frame = pd.DataFrame({"prompt": ["NA", "Bond is", "Bauer is"], "answer": ["007", "7", "024"]})
    text = frame.to_csv(index=False) if suffix == "csv" else frame.to_json(orient="records", lines=True)
    hub.put("me/quiz", {f"train.{suffix}": text.encode()})
    first = load_prompts("me/quiz", split="train[:1]")
    assert list(first) == [{"prompt": "NA", "answer": "007"}] and first.cache_files
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert list(load_prompts("me/quiz")) == frame.to_dict("records") and not hub.requests


STORED = json.loads(Path(__file__).with_name("released_fingerprints.json").read_text())


@pytest.mark.parametrize("name", STORED)
def test_a_stored_run_still_knows_rows_that_are_now_read_in_another_way(name, hub, tmp_path):
    """The fingerprints are those that release 561c79c gave, for a list, a file and a Hub dataset."""
    rows, pairs, fingerprints = (STORED[name][key] for key in ("rows", "pairs", "fingerprints"))
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    hub.put("me/rows", {"train.jsonl": (tmp_path / "a.jsonl").read_bytes()})
    for source, fingerprint in zip(
        [rows, tmp_path / "a.jsonl", "me/rows"], [*fingerprints, fingerprints[1]], strict=True
    ):
        feed = _feed.Feed(source, "pairs" if pairs else "prompts")
        assert feed.is_known_by(fingerprint, _feed.Position(), None)
        assert not _feed.Feed(rows[:1], feed.kind).is_known_by(fingerprint, _feed.Position(), None)


def test_a_chat_with_an_empty_question_is_a_pair_without_a_prompt():
    rows = [{"prompt": [system("Hi."), user(text)], "chosen": "Yes", "rejected": "No"} for text in ("Well?", "")]
    with pytest.raises(DataError, match="row 1: 'prompt' is empty"):
        load_pairs(rows)
    with pytest.warns(OdpoWarning, match="empty prompt"):
        next(iter(load_pairs(datasets.Dataset.from_list(rows[1:]).to_iterable_dataset())))


def test_a_run_on_a_converted_file_loads_again(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([SHOWN["OpenAI"]] * 3))
    session = tiny.session(None, tmp_path / "a.json", None, batch_size=1)
    session.step()
    assert Session.load(session.save(tmp_path / "run")).step().metrics["loss"] == session.step().metrics["loss"]
