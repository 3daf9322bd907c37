import itertools

import pytest
from datasets import Dataset, IterableDataset

from odpo_kit.averaging import sync_reference
from odpo_kit.errors import DataError, OdpoWarning, StateError
from odpo_kit.training import _scoring
from tests import tiny

ROWS = [{"prompt": prompt, "chosen": " good", "rejected": " bad"} for prompt in tiny.PROMPTS]
QUESTION = [
    {"role": "user", "content": "A"},
    {"role": "assistant", "content": "<think>x</think>B"},
    {"role": "user", "content": "C"},
]
REWRITING = tiny.CHAT_TEMPLATE.replace("assistant\n{% endif", "assistant\n<think>{% endif").replace(
    "message.content", "message.content.split('</think>')[-1]"
)


def offline(rows=ROWS, **arguments):
    return tiny.session(dataset=rows, judge=None, shuffle=False, **arguments)


def texts(pairs, tokenizer=None):
    decode = (tokenizer or tiny.tokenizer()).decode
    return [
        [decode(ids) for ids in row] for row in pairs.to_frame()[["prompt_ids", "chosen_ids", "rejected_ids"]].values
    ]


@pytest.mark.parametrize("prompt", ["It was ", "It wa", "It was", "T", ""])
@pytest.mark.parametrize("adds", [None, "bos", "eos"])
def test_no_character_is_lost_or_doubled_at_the_seam(prompt, adds):
    row = {"prompt": prompt, "chosen": "he movie", "rejected": "the end"}
    ((start, chosen, rejected),) = texts(offline([row], tokenizer=tiny.tokenizer(adds=adds)).next_pairs())
    assert [(start + answer).removeprefix("<|start|>") for answer in (chosen, rejected)] == [
        prompt + "he movie<|end|>",
        prompt + "the end<|end|>",
    ]


@pytest.mark.parametrize(
    "template",
    [tiny.CHAT_TEMPLATE, REWRITING, tiny.CHAT_TEMPLATE + "{% if not add_generation_prompt %}<|end|>{% endif %}"],
)
def test_a_chat_answer_has_one_end_of_turn_and_the_prompt_ids_of_sampling(template):
    tokenizer = tiny.tokenizer(adds="bos")
    tokenizer.chat_template = template
    row = {
        "prompt": QUESTION,
        "chosen": [{"role": "assistant", "content": "good"}],
        "rejected": [{"role": "assistant", "content": "bad"}],
    }
    session = offline([row], tokenizer=tokenizer)
    pairs = session.next_pairs()
    assert texts(pairs)[0][1:] == ["good<|end|>", "bad<|end|>"]
    sampled_from = tokenizer.decode(session.sample([QUESTION]).to_frame().prompt_ids[0])
    assert texts(pairs)[0][0] == sampled_from.removesuffix("<think>")  # a thought that the answer would never close


def test_without_a_prompt_column_the_shared_start_is_the_prompt():
    rows = [("It is a good one", "It is a bad one"), ("It is good", "It is good enough"), ("It is same", "It is same")]
    session = offline([{"chosen": chosen, "rejected": rejected} for chosen, rejected in rows])
    step = session.step()
    assert texts(step.pairs) == [
        ["It is a", " good one<|end|>", " bad one<|end|>"],
        ["It is", " good<|end|>", " good enough<|end|>"],
    ]
    assert (
        step.metrics["pairs/skipped"] == 1 and not {"objective/kl", "pairs/tied", "time/sample"} & step.metrics.keys()
    )


def test_truncation_cuts_the_prompt_first_and_skips_pairs_left_equal():
    rows = [
        {"prompt": "1234567890" * 3, "chosen": "@@@", "rejected": "#"},
        {"prompt": "1234567890", "chosen": "@" * 20 + "1", "rejected": "@" * 20 + "2"},
        {"prompt": "12", "chosen": "@", "rejected": "#"},
    ]
    with pytest.warns(OdpoWarning, match="cut to fit"):
        step = offline(rows, max_length=8).step()
    assert texts(step.pairs) == [["7890", "@@@<|end|>", "#<|end|>"], ["12", "@<|end|>", "#<|end|>"]]
    assert (step.metrics["pairs/truncated"], step.metrics["pairs/skipped"]) == (2, 1)
    with pytest.warns(OdpoWarning):
        pairs = offline(
            rows[:1], max_prompt_length=3, max_completion_length=2, truncation_mode="keep_start"
        ).next_pairs()
    assert texts(pairs) == [["123", "@@", "#<|end|>"]]


@pytest.mark.parametrize("chat", [False, True])
def test_an_edited_row_is_encoded_again_and_the_others_keep_their_ids(chat):
    session = tiny.session(dataset=[[{"role": "user", "content": p}] if chat else p for p in tiny.PROMPTS])
    frame = session.next_pairs().to_frame()
    frame.loc[1, "chosen"] = " good"
    frame.at[2, "prompt"] = [{"role": "user", "content": "New"}] if chat else "New"
    again = session.make_pairs(frame)
    assert texts(again)[1][1] == " good<|end|>" and "New" in texts(again)[2][0]
    assert again.to_frame().iloc[[0, 3]].equals(frame.iloc[[0, 3]])


def test_a_pairs_frame_saved_as_parquet_trains_offline_with_its_ids(tmp_path):
    frame = tiny.session().next_pairs().to_frame()
    frame.to_parquet(tmp_path / "pairs.parquet")
    assert offline(tmp_path / "pairs.parquet").next_pairs().to_frame().equals(frame)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt_input_ids": [5, 6], "chosen_input_ids": [7, 1], "rejected_input_ids": [8]},
        {"chosen_input_ids": [5, 6, 7, 1], "rejected_input_ids": [5, 6, 8]},
        {
            "chosen_input_ids": [5, 6, 7, 1],
            "chosen_labels": [-100, -100, 7, 1],
            "rejected_input_ids": [5, 6, 8, 2],
            "rejected_labels": [-100, -100, 8, -100],
            "prompt_input_ids": [5, 6],
        },
    ],
)
def test_tokenized_rows_are_used_as_they_are(row):
    frame = offline(Dataset.from_list([row])).step().pairs.to_frame()
    assert frame[["prompt_ids", "chosen_ids", "rejected_ids"]].values.tolist() == [[[5, 6], [7, 1], [8]]]


def test_ids_outside_the_vocabulary_are_refused():
    with pytest.raises(DataError, match="vocabulary"):
        offline([{"prompt_input_ids": [5], "chosen_input_ids": [9999], "rejected_input_ids": [8]}]).step()


def test_a_fixed_reference_scores_each_pair_once_and_again_after_a_sync(monkeypatch):
    session, real, rows = offline(learning_rate=1e-2), _scoring.batch_logps, []
    monkeypatch.setattr(
        _scoring, "batch_logps", lambda model, *a: (model is session.ref_model and rows.extend(a[0])) or real(model, *a)
    )
    session.run(epochs=3)
    assert len(rows) == 2 * len(ROWS)
    step = session.step()
    row = step.pairs.to_frame().iloc[1]
    assert step.scores.to_frame().ref_rejected_logp[1] == pytest.approx(
        tiny.plain_logps(tiny.model(), row.prompt_ids, row.rejected_ids).sum().item(), abs=1e-4
    )
    sync_reference(session.model, session.ref_model, 1.0)
    assert session.step().metrics["loss"] == pytest.approx(0.693147, abs=1e-5)


@pytest.mark.parametrize("kind", ["llama", "t5"])
@pytest.mark.parametrize("loss", ["sigmoid", "orpo"])
def test_offline_training_raises_held_out_accuracy(kind, loss):
    tokenizer = tiny.tokenizer(adds="eos" if kind == "t5" else None)
    session = offline(
        ROWS[:6],
        policy=tiny.model(kind),
        tokenizer=tokenizer,
        eval_dataset=ROWS[6:],
        loss_type=loss,
        learning_rate=1e-2,
    )
    before = session.evaluate().metrics
    session.run(8)
    after = session.evaluate().metrics
    assert after["eval_rewards/accuracies"] == 1 and after["eval_loss"] < before["eval_loss"]
    with pytest.raises(StateError, match="no judge"):
        session.rank(session.sample())


def test_an_endless_stream_is_read_only_as_far_as_it_is_used():
    class Endless:
        read = 0

        def __iter__(self):
            for number in itertools.count():
                self.read += 1
                yield f"Number {number}"

    stream = Endless()
    session = tiny.session(dataset=stream)
    session.run(3)
    assert stream.read == 12 and list(session.completions.prompt[::2]) == [f"Number {n}" for n in range(12)]


@pytest.mark.parametrize("rows", [8, 10])
def test_a_stream_that_ends_begins_the_next_epoch(rows):
    stream = IterableDataset.from_generator(lambda: iter(ROWS[:rows]))
    session = offline(stream, beta=[0.2, 0.05])
    first = len(session.run(epochs=1))
    history = session.run(1)
    assert first == -(-rows // 4) and list(history.beta) == [0.2] * first + [0.05]
    assert list(session.completions.prompt[::2]) == tiny.PROMPTS[:rows] + tiny.PROMPTS[:4]


def test_a_large_dataset_is_not_read_through():
    class Million:
        read = 0

        def __len__(self):
            return 10**6

        def __getitem__(self, index):
            self.read += 1
            return f"Number {index}"

    tiny.session(dataset=(data := Million())).step()
    assert data.read < 3000
