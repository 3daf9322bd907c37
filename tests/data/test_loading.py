import contextlib
import csv
import gzip
import io
import itertools
import json
import os
import subprocess
import sys
import threading

import datasets
import pandas as pd
import pytest

from odpo_kit.data import _lines, load_pairs, load_prompts
from odpo_kit.data._rows import MAX_ROW_SIZE
from odpo_kit.errors import DataError, OdpoWarning

ROWS = [
    {"prompt": "NA", "answer": "007"},
    {"prompt": "null", "answer": "1.50"},
    {"prompt": "007", "answer": ""},
    {"prompt": 'Café, "two"; three\nlines\tand €', "answer": "NA"},
    {"prompt": " Colour: ", "answer": "True"},
]
ASK = {"role": "user", "content": "Ok?"}
YES, NO = {"role": "assistant", "content": "Yes"}, {"role": "assistant", "content": "No"}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.getbasetemp() / "datasets")


@pytest.fixture
def write(tmp_path):
    def written(name, content):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return written


def table(rows=ROWS, delimiter=",", **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter, lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def jsonl(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


TEXTS = {"a.csv": table(), "a.tsv": table(delimiter="\t"), "a.jsonl": jsonl(), "a.json": json.dumps(ROWS, indent=1)}


@pytest.mark.filterwarnings("ignore:.*so it is read as")
@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings_and_line_ends_change_nothing(write, name, ending, encoding):
    assert list(load_prompts(write(name, TEXTS[name].replace("\n", ending).encode(encoding)))) == ROWS


SAVED = {
    "semicolons.csv": table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "commas.TSV": table(),
    "excel_unicode.txt": table(delimiter="\t").encode("utf-16"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "title.csv": 'My "prompts, draft 2\n\nExported;today\n' + table(),
    "titled_prompt.csv": "Prompt,\n" + table(),
    "sep.csv": "sep=;\n" + table(delimiter=";"),
    "blank.csv": "\n" + table().replace("\nnull", "\n\n  \n,\nnull") + ",\n\n",
    "header.csv": table().replace("prompt,answer", "Prompt ,answer "),
    "trailing.csv": table([row | {"": ""} for row in ROWS]),
    "joined.csv": table(ROWS[:2]) + "\ufeff" + table(ROWS[2:]),
    "zipped.jsonl.gz": gzip.compress(jsonl().encode()),
    "blank.jsonl": "\n" + jsonl().replace("\n", "\n \n").rstrip(),
    "array.jsonl": json.dumps(ROWS),
    "indented.jsonl": "".join(json.dumps(row, indent=2) for row in ROWS),
    "lines.json": jsonl(),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "columns.json": json.dumps(pd.DataFrame(ROWS).to_dict("list")),
    **{f"{orient}.json": pd.DataFrame(ROWS).to_json(orient=orient) for orient in ["columns", "split", "index"]},
    "frame.parquet": pd.DataFrame(ROWS, index=[9, 3, 4, 1, 0]).to_parquet(),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_give_the_clean_rows(write, name):
    assert list(load_prompts(str(write(name, SAVED[name])))) == ROWS


def test_windows_1252_is_read_with_a_warning_that_shows_the_text(write):
    with pytest.warns(OdpoWarning, match="line 2 .*Windows-1252.*Café"):
        load_prompts(write("a.txt", "Tea\nCafé\n".encode("cp1252")))


def test_a_file_that_mixes_encodings_shows_the_garbled_part(write):
    mixed = "Thé\n".encode("cp1252") + b"Tea with milk and sugar\n" + "Café\n".encode()
    with pytest.warns(OdpoWarning, match="line 3 .*Windows-1252.*CafÃ©"):
        load_prompts(write("a.txt", mixed))


@pytest.mark.filterwarnings("ignore:.*so it is read as")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-32"])
def test_the_sample_may_end_inside_a_character(write, monkeypatch, encoding):
    prompts = ["The café was closed, said the parrot 🦜"] * 20
    path = write("a.txt", "\n".join(prompts).encode(encoding))
    for size in range(400, 570):
        monkeypatch.setattr(_lines, "SAMPLE_SIZE", size)
        assert "".join(_lines.File(path, "a.txt").lines()).split("\n") == prompts


def test_a_change_of_encoding_past_the_sample_is_an_error(write, monkeypatch):
    monkeypatch.setattr(_lines, "SAMPLE_SIZE", 100)
    with pytest.raises(DataError, match="line 51 is not in the encoding of the file's start"):
        load_prompts(write("a.txt", ("Tea\n" * 50 + "Café\n").encode("cp1252")))


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_gives_the_values_that_python_wrote(write, indent):
    answers = [float("nan"), -float("inf"), 0.1 + 0.2, 1e300, 10**30, "a NaN b", "cut \ud83d", "\\ud83d", "🦜\0"]
    rows = [{"prompt": "Is NaN a number?", "answer": answer} for answer in answers]
    text = json.dumps(rows, indent=indent)
    for saved in [text, text[:-1] + ",]"]:
        assert json.dumps(list(load_prompts(write("a.json", saved)))) == json.dumps(rows)


def test_text_has_one_prompt_a_line_to_the_letter(write):
    prompts = ["NA", "007", '"Quoted", he said ', "one\u2028prompt\x0cstill"]
    assert list(load_prompts(write("a.txt", "\r\n\r\n".join(prompts)))["prompt"]) == prompts


def test_a_single_column_keeps_its_commas(write):
    loaded = load_prompts(write("a.csv", 'prompt\nWell, it was; yes\n"Two\nlines"\n'))
    assert list(loaded["prompt"]) == ["Well, it was; yes", "Two\nlines"]


def test_spaces_typed_after_separators_are_not_text(write):
    assert load_prompts(write("a.csv", 'id, prompt\n1, "Well, yes"\n'))[0] == {"id": "1", "prompt": "Well, yes"}


def test_a_tsv_that_quotes_nothing_keeps_its_quotes(write):
    with pytest.warns(OdpoWarning, match="part of the text"):
        loaded = load_prompts(write("a.tsv", 'prompt\tid\n"Run"\t1\n"Go," she said\t2\n'))
    assert list(loaded["prompt"]) == ['"Run"', '"Go," she said']


BROKEN = {
    "brace.jsonl": ('{"prompt": "a", "id": 1}\n\n{"prompt": "b"\n{"prompt": "c"}\n', "line 3 is not valid.*'id'"),
    "column.jsonl": ('{"prompt": "a"}\n{"question": "b", "id": 2}\n', "line 2: .*no 'prompt'.*'question', 'id'"),
    "role.jsonl": ('"a"\n{"prompt": [{"content": "b"}], "id": 2}', "line 2: .*no 'role'.*'prompt', 'id'"),
    "number.json": ('[\n"a",\n7\n]', "line 3: 'prompt' is 7"),
    "cut.json": ('[\n{"prompt": "a"},\n', "ends before its list does"),
    "lists.jsonl": ('["a", "b"]\n["c", "d"]\n', "line 2 .*more follows"),
    "splits.json": (json.dumps({"train": ROWS, "test": ROWS}), "several lists"),
    "wrapped.json": (json.dumps({"data": [{"id": 1}, *ROWS]}), "row 0: there is no 'prompt'.*found: 'id'"),
    "inner.json": ('\n{"data": [\n{"prompt": "a"},\n{"prompt" "b"}\n]}', "line 2 is not valid.* on line 4"),
    "deep.jsonl": ('{"prompt": ' + "[" * 100_000, "nested too deeply"),
    "deep.json": ('[\n{"prompt": ' + "[" * 100_000, "line 2 .*nested too deeply"),
    "comma.json": ('[\n{"prompt": "a"}\n{"prompt": "b"}\n]', "line 3 is not valid JSON"),
    "column.csv": ("Title\nquestion;id\na;1\nb;2\n", "line 2: .*'question', 'id'"),
    "comma.csv": ('prompt,id\n"a\nb",1\nWell, yes,2\n', "line 4 has 3 cells"),
    "break.csv": ("prompt,id\nTwo\nlines,1\n", "line 2 has 1 cells"),
    "quote.csv": ('prompt,id\na,1\n"b,2\nc,3\n', "line 3: a quote is opened"),
    "twice.csv": ("prompt,id,id\na,1,2\n", "two columns have one name"),
    "cases.csv": ("Prompt,PROMPT\na,b\n", "could each be 'prompt'"),
    "cell.csv": ("prompt,id\na,1\n,2\n", "line 3: 'prompt' has no value"),
    "total.csv": ("prompt,n\na,1\nb,2\nTotal,3\n", "line 4 looks like a row of totals"),
    "header.csv": ("prompt,id\n", "has no rows"),
    "empty.jsonl": ("", "has no rows"),
    "mark.txt": ("\ufeff", "has no rows"),
    "fence.csv": ("```csv\nprompt\na\n```\n", "code fence"),
    "russian.txt": ("Hi\nПривет\n".encode("cp1251"), "is not recognised as UTF-8"),
    "japanese.txt": ("これは映画です\n".encode("shift_jis"), "is not recognised as UTF-8"),
    "workbook.csv": (b"PK\x03\x04\x14\x00", "Excel workbook"),
    "rows.pkl": (b"\x80\x04", "from its name"),
    "cut.parquet": (SAVED["frame.parquet"][:-20], "as Parquet"),
    "cut.jsonl.gz": (SAVED["zipped.jsonl.gz"][:-20], "whole and readable"),
    "null.parquet": (pd.DataFrame({"prompt": ["a", None]}).to_parquet(), "row 1: 'prompt' has no value"),
    "column.parquet": (pd.DataFrame({"text": ["a"]}).to_parquet(), "no 'prompt' column.*'text'"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_the_line_and_the_cause(write, name):
    content, cause = BROKEN[name]
    with pytest.raises(DataError, match=f"{name}.*{cause}"):
        load_prompts(write(name, content))


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("a.txt", "fine\n", "x"),
        ("a.csv", 'prompt,id\n"', "never closed\n"),
        ("a.jsonl", '"fine"\n{"prompt": "', "x"),
        ("a.jsonl", '"fine"\n{"prompt": "a", "ids": [', "1234567, "),
        ("a.json", '[\n{"prompt": "', "x"),
        ("a.json", '\n{"prompt": "', "x"),
    ],
)
def test_an_endless_row_is_refused_after_a_few_rows_worth(tmp_path, name, start, filler):
    os.mkfifo(tmp_path / name)
    written = []

    def pour():
        with contextlib.suppress(BrokenPipeError), open(tmp_path / name, "w") as pipe:
            pipe.write(start)
            while sum(written) < 20 * MAX_ROW_SIZE:
                written.append(pipe.write(filler * 10_000))

    writer = threading.Thread(target=pour, daemon=True)
    writer.start()
    with pytest.raises(DataError, match="line 2 is larger than the limit"):
        load_prompts(tmp_path / name)
    assert sum(written) < 5 * MAX_ROW_SIZE


def test_an_oversized_row_is_refused_from_any_source(write):
    rows = [{"prompt": "a", "note": "b"}, {"prompt": "a", "note": "x" * MAX_ROW_SIZE}]
    for source in [rows, datasets.Dataset.from_list(rows), write("a.parquet", pd.DataFrame(rows).to_parquet())]:
        with pytest.raises(DataError, match="row 1 is larger"):
            load_prompts(source)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.json", "wrapped.json"])
def test_rows_and_line_numbers_survive_the_edges_of_chunks(write, name):
    rows = [{"prompt": f"{n} é" + "x" * (n * 7919 % 50_000), "id": str(n)} for n in range(250)]
    text = {"a.csv": table, "a.jsonl": jsonl, "a.json": json.dumps}.get(name, lambda r: json.dumps({"data": r}))(rows)
    assert len(text) > 3 * MAX_ROW_SIZE
    assert list(load_prompts(write(name, text.replace("\n", "\r\n")))) == rows
    if name in ("a.csv", "a.jsonl"):
        with pytest.raises(DataError, match=f"line {text.count(chr(10)) + 1} "):
            load_prompts(write(name, text + "{,,}\n"))


def test_other_columns_keep_their_types_and_keys(write):
    answers = [18, 0.1 + 0.2, "12", "007", True, 10**30, [1, "a"], {"unit": "kg"}, {"exact": None}, None]
    rows = [{"prompt": [ASK | ({"name": "a"} if n % 2 else {})], "answer": answer} for n, answer in enumerate(answers)]
    for source in [rows, write("a.jsonl", jsonl(rows))]:
        loaded = load_prompts(source)
        assert json.dumps(list(loaded)) == json.dumps(rows)
        assert json.dumps(list(load_prompts(loaded.select([3, 1, 2])))) == json.dumps([rows[3], rows[1], rows[2]])


@pytest.mark.parametrize(
    "make", [list, tuple, pd.DataFrame, datasets.Dataset.from_list, lambda rows: pd.DataFrame(rows).to_dict("list")]
)
def test_rows_in_memory_load_alike(make):
    assert list(load_prompts(make(ROWS))) == ROWS
    assert load_prompts(make(ROWS), "answer")[0] == {"prompt": "007", "original_prompt": "NA"}
    assert load_prompts(make(ROWS), chat=True)[0] == {"prompt": [{"role": "user", "content": "NA"}], "answer": "007"}


def test_a_system_message_is_added_where_there_is_none(write):
    own, ours = {"role": "system", "content": "Mine"}, {"role": "system", "content": "Be brief."}
    loaded = load_prompts(write("a.jsonl", jsonl([[own, ASK], [ASK], "Ok?"])), system="Be brief.")
    assert list(loaded["prompt"]) == [[own, ASK], [ours, ASK], [ours, ASK]]


@pytest.mark.parametrize("column", ["question", "Question"])
def test_a_stream_is_read_only_as_far_as_it_is_used(column):
    def endless():
        for n in itertools.count():
            yield {"question": f"Is {n} odd?" if n < 2 else None, "answer": n % 2}

    stream = load_prompts(datasets.IterableDataset.from_generator(endless), column)
    assert [(row["prompt"], row["answer"]) for row in itertools.islice(stream, 2)] == [
        ("Is 0 odd?", 0),
        ("Is 1 odd?", 1),
    ]
    with pytest.raises(DataError, match="row 2: 'prompt' has no value"):
        list(stream)


def test_a_generator_is_refused_before_it_is_read():
    with pytest.raises(DataError, match="from_generator"):
        load_prompts(map(str, itertools.count()))


def test_a_folder_has_configurations_and_splits_as_on_the_hub(write, tmp_path):
    card = "---\nconfigs:\n- config_name: easy\n  data_dir: easy\n- config_name: hard\n  data_dir: hard\n---\n"
    write("README.md", card)
    write("easy/train-0.csv", table(ROWS[:2]))
    write("easy/train-1.csv", table(ROWS[2:]))
    write("easy/test.csv", table(ROWS[:1]))
    write("hard/train.csv", table(ROWS[3:]))
    assert list(load_prompts(tmp_path, name="easy")) == ROWS
    assert list(load_prompts(tmp_path, name="easy", split="test")) == ROWS[:1]
    assert list(load_prompts(tmp_path, name="easy", split="train[20%:-1]")) == ROWS[1:-1]
    assert list(load_prompts(tmp_path, name="hard")) == ROWS[3:]
    with pytest.raises(DataError, match=r"no split 'dev'.*'train', 'test'"):
        load_prompts(tmp_path, name="easy", split="dev")
    with pytest.raises(DataError, match=r"'easy', 'hard'"):
        load_prompts(tmp_path)


def test_parquet_folders_and_saved_datasets_load(write, tmp_path):
    write("shards/train.parquet", pd.DataFrame(ROWS).to_parquet())
    assert list(load_prompts(tmp_path / "shards")) == ROWS
    labelled = datasets.Dataset.from_list(ROWS).class_encode_column("answer")
    datasets.DatasetDict(train=labelled, test=labelled.select([1])).save_to_disk(tmp_path / "saved")
    loaded = load_prompts(tmp_path / "saved", split="test", chat=True)
    assert loaded.features["answer"].int2str(loaded[0]["answer"]) == "1.50"


def test_a_name_that_leads_nowhere_says_so(write, tmp_path):
    write("prompts.csv", table())
    with pytest.raises(DataError, match=r"Did you mean 'prompts\.csv'"):
        load_prompts(tmp_path / "promts.csv")
    with pytest.raises(DataError, match="a single prompt goes in a list"):
        load_prompts("The plot was")
    with pytest.raises(DataError, match="Hub dataset 'nobody/nothing'"):
        load_prompts("nobody/nothing")


def test_pairs_load_alike_from_every_format(write):
    whole = [{"prompt": "Ok?", "chosen": [ASK, YES], "rejected": [ASK, NO | {"name": "b"}], "id": "007"}]
    expected = [{"prompt": [ASK], "chosen": [YES], "rejected": [NO | {"name": "b"}], "id": "007"}]
    frame = pd.DataFrame(whole)
    files = [
        write("a.jsonl", jsonl(whole)),
        write("a.parquet", frame.to_parquet()),
        write("a.csv", frame.to_csv(index=False)),
    ]
    stream = datasets.Dataset.from_list(whole).to_iterable_dataset()
    for source in [whole, frame, pd.read_parquet(files[1]), stream, *files]:
        assert list(load_pairs(source)) == expected


def test_pairs_without_a_prompt_or_without_text(write):
    implicit = pd.DataFrame({"Chosen": ["It is good"], "Rejected": ["It is bad"]})
    ids = pd.DataFrame({"chosen_input_ids": [[1, 2]], "rejected_input_ids": [[1, 3]], "chosen_labels": [[-100, 2]]})
    split = [{"prompt": "It is", "chosen": " good", "rejected": " bad"}]
    for frame, expected in [(implicit, split), (ids, ids.to_dict("records"))]:
        assert list(load_pairs(write("a.csv", frame.to_csv(index=False)))) == expected
        assert list(load_pairs(write("a.parquet", frame.to_parquet()))) == expected


def test_pairs_whose_prompt_column_is_lost_are_not_loaded_in_silence():
    answers = {"chosen": "Paris", "rejected": "Lyon"}
    for make in (list, datasets.Dataset.from_list):
        with pytest.raises(DataError, match="does not hold 'query'"):
            load_pairs(make([answers | {"query": "The capital?"}]))
    with pytest.warns(OdpoWarning, match="empty prompt.*'frage'"):
        load_pairs([answers | {"frage": "Die Hauptstadt?"}])


def test_importing_the_loaders_loads_neither_torch_nor_datasets():
    check = "import sys, odpo_kit.data; assert not {'torch', 'datasets'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
