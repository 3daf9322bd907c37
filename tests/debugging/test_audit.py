import random

import numpy as np
import pytest

from odpo_kit.errors import DataError
from tests import tiny

GOOD = [" good", " the music", " found", " early"]
BAD = [" bad", " too thin", " left", " half"]


def pairs_with_a_tenth_turned(count=120):
    draw = random.Random(0)
    rows = []
    for index in range(count):
        sides = ["".join(draw.choices(words, k=3)) for words in (GOOD, BAD)]
        chosen, rejected = sides[::-1] if index % 10 == 0 else sides
        rows.append(
            {"prompt": draw.choice(tiny.PROMPTS), "chosen": chosen, "rejected": rejected, "turned": index % 10 == 0}
        )
    return rows


def auc(frame):
    return np.greater.outer(frame.doubt[frame.turned].to_numpy(), frame.doubt[~frame.turned].to_numpy()).mean()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "loss_type"), [("llama", "sigmoid"), ("bloom", "simpo")])
def test_turned_labels_come_first_before_training_and_after(kind, loss_type):
    session = tiny.session(tiny.model(kind), pairs_with_a_tenth_turned(), None, batch_size=40, loss_type=loss_type)
    before = session.audit()
    session.run(3)
    after = session.audit()
    assert auc(before) >= 0.85 and auc(after) >= 0.85 and after.doubt.is_monotonic_decreasing
    assert before.trained_margin.isna().all() and after.trained_margin.notna().all()
    assert "may be wrong" in after.reason[0] and "Doubt is a lead" in repr(after)
    assert session.replay(swap=after.head(2)).global_step == 3


def test_repeats_overlap_and_length_bias_are_named():
    rows = [{"prompt": prompt, "chosen": " good and good", "rejected": " bad"} for prompt in tiny.PROMPTS * 2]
    rows[10:] = [row | {"prompt": f"So {row['prompt']}"} for row in rows[10:]]
    rows += [
        rows[0],
        rows[1] | {"chosen": " bad", "rejected": " good and good"},
        rows[2] | {"rejected": " good and good"},
    ]
    frame = tiny.session(None, rows, None, eval_dataset=["the music  is"]).audit()
    reasons = frame.set_index("row").reason
    assert (
        reasons[20] == "duplicate of row 0"
        and reasons[1] == "contradicts row 21"
        and "contradicts row 1" in reasons[21]
    )
    assert "held-out" in reasons[4] and "the answers are the same" in reasons[22] and reasons[5] == ""
    assert frame.row[0] == 21 and "length bias" in frame.attrs["note"]


def test_an_online_session_must_be_given_the_pairs():
    with pytest.raises(DataError, match="data are prompts"):
        tiny.session().audit()
