"""Rows that are too long: what is cut, what is said, and `overlong`."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from odpo_kit import Config
from odpo_kit.data._encoding import TextEncoder
from odpo_kit.data._pairs import encode_pairs
from odpo_kit.data._shown import Notices
from odpo_kit.errors import DataError, OdpoWarning
from tests import tiny
from tests.data import templates
from tests.data.chats import TOOLS, assistant, calling, first_pair, first_prompt, system, tool, user

pytestmark = pytest.mark.filterwarnings("ignore:.*looked at")
ENCODER = TextEncoder(tiny.tokenizer(), frozenset([tiny.EOS]))
SHORT = {"prompt": [user("Why?")], "chosen": "So.", "rejected": "No."}
LONG = SHORT | {"prompt": [user("START " + "x" * 200 + " END")]}


def session(rows, judge=None, **options):
    return tiny.session(
        None, rows, judge, **{"tokenizer": tiny.tokenizer(), "shuffle": False, "max_length": 80} | options
    )


def turns(text):
    """The messages of a prompt, which must be whole turns and then the assistant's header."""
    assert re.fullmatch(r"<\|start\|>(<\|turn\|>\w+\n[^<]*<\|end\|>\n)+<\|turn\|>assistant\n", text), text
    return re.findall(r"<\|turn\|>(\w+)\n([^<]*)<\|end\|>", text)


def test_whole_old_turns_go_first_and_the_system_message_stays():
    chat = [system("Be brief."), user("1" * 30), assistant("2" * 30), user("Three"), assistant("Four"), user("Five?")]
    rows = [SHORT | {"prompt": chat}]
    for prompt in (first_pair(session(rows))[0], first_prompt(session(rows, tiny.letters))):
        assert [text for _, text in turns(prompt)] == ["Be brief.", "Three", "Four", "Five?"]


def test_old_calls_go_with_their_results_and_the_question_stays():
    chat = [user("Rain?"), calling(), tool("1" * 300), calling(), tool("Last.")]
    prompt = first_prompt(templates.session("qwen3", [chat], tiny.letters, max_length=200))
    assert "Rain?" in prompt and "Last." in prompt and prompt.count("OSLO") == 1 and "111" not in prompt


@pytest.mark.parametrize(("mode", "kept"), [("keep_end", "^x+ END$"), ("keep_start", "^START x+$")])
def test_a_long_question_keeps_one_end_beside_a_whole_short_system_message(mode, kept):
    prompt, chosen, _ = first_pair(session([LONG | {"system": "Be brief."}], truncation_mode=mode))
    (_, rules), (_, question) = turns(prompt)
    assert rules == "Be brief." and re.match(kept, question) and chosen == "So.<|end|>"


def test_a_long_answer_leaves_the_prompt_half_of_the_room():
    row = {"prompt": "x" * 60, "chosen": "y" * 79, "rejected": "z"}
    prompt, chosen, _ = first_pair(session([row], tokenizer=tiny.tokenizer(chat=False)))
    assert (prompt, chosen) == ("x" * 40, "y" * 40)


texts = st.text("ab é🦜\n", min_size=1, max_size=80).map(lambda text: f"[{text}]")


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(texts, min_size=2, max_size=6), texts, st.integers(40, 150))
def test_any_cut_chat_fits_keeps_its_frame_and_ends_with_the_end_of_its_question(said, answer, limit):
    rules, *said = said
    said = said if len(said) % 2 else said[1:]
    chat = [system(rules), *((assistant if index % 2 else user)(text) for index, text in enumerate(said))]
    row = {"prompt": chat, "chosen": [assistant(answer)], "rejected": [assistant("No.")]}
    (pair,) = encode_pairs(ENCODER, [(0, row)], Config(max_length=limit), Notices())[0].groups
    assert all(len(pair.prompt.ids) + len(each.ids) <= limit for each in pair.completions)
    (_, kept_rules), *kept = turns(ENCODER.decode(pair.prompt.ids))
    assert kept_rules and rules.startswith(kept_rules)
    assert kept[-1][1] and said[-1].endswith(kept[-1][1])
    assert [text for _, text in kept[:-1]] == said[len(said) - len(kept) : -1]


def test_tools_that_leave_no_room_are_refused_before_the_first_step():
    with pytest.raises(DataError, match=r"Row 1: The prompt may have 94 tokens, and its template, tools.* take \d+"):
        templates.session("qwen3", [SHORT, SHORT | {"tools": TOOLS}], tiny.letters, max_length=100)


@pytest.mark.parametrize("judge", [None, tiny.letters])
def test_the_warning_counts_the_whole_dataset_and_its_length_does_fit(judge):
    rows = [LONG, SHORT, SHORT, SHORT, SHORT, SHORT, LONG | {"system": "Be brief."}, SHORT]
    with pytest.warns(OdpoWarning, match=r"2 of 8 \w+ looked at \(25%\) are cut to fit") as caught:
        session(rows, judge, batch_size=1).next_pairs()
    enough = int(re.search(r"max_length=(\d+) would fit", str(caught[-1].message))[1])
    session(rows, judge, max_length=enough, overlong="error")
    with pytest.raises(DataError, match=f"Row 6: It is too long.* max_length={enough} would fit it"):
        session(rows, judge, max_length=enough - 1, overlong="error")


@pytest.mark.parametrize("judge", [None, tiny.letters])
def test_dropped_rows_are_counted_and_a_step_of_nothing_else_is_survived(judge, tmp_path):
    run = session([SHORT, LONG, LONG, LONG, SHORT], judge, overlong="drop", batch_size=2, output_dir=tmp_path)
    assert list(run.next_pairs().to_frame()["row"]) == [0]
    run.run(epochs=1)
    assert list(run.history["pairs/dropped"]) == [1, 2, 0] and list(run.history["pairs/used"]) == [1, 0, 1]
    assert run.events["message"].str.contains("3 of 5 .* left out as too long").sum() == 1
    assert tiny.same_weights(tiny.weights(run.fork(step=2).model), tiny.weights(run.fork(step=1).model))
    assert type(run).load(tmp_path, dataset=[SHORT, LONG, LONG, LONG, SHORT], judge=judge).config.overlong == "drop"


def test_drop_applies_to_held_out_prompts_too_and_can_be_set_in_a_run():
    run = session([SHORT], tiny.letters)
    assert len(run.compare([SHORT, LONG]).to_frame()) == 2
    run.set(overlong="drop")
    assert len(run.compare([SHORT, LONG]).to_frame()) == 1
    with pytest.raises(DataError, match="leaves none of these prompts"):
        run.compare([LONG])
