"""What a session shows of its data before the first step."""

from odpo_kit import Rewards
from tests import tiny
from tests.data.chats import assistant, user

ROW = {
    "prompt": [user("<script>$2+2$?")],
    "chosen": [assistant("Five."), user("No."), assistant("Four.")],
    "rejected": "Six.",
    "system": "Add.",
    "source": "quiz",
    "answer": "4",
}
LONG = ROW | {"rejected": "x" * 300}


def session(rows, judge=None, **options):
    return tiny.session(None, rows, judge, **{"tokenizer": tiny.tokenizer(), "max_length": 200} | options)


def test_a_pair_is_shown_as_the_model_sees_it_until_the_first_step():
    run = session([ROW, ROW, ROW, LONG])
    shown = repr(run)
    assert r"<|turn|>system\nAdd.<|end|>" in shown
    assert r"⟦Five.<|end|>⟧\n<|turn|>user\nNo.<|end|>\n<|turn|>assistant\n⟦Four.<|end|>⟧" in shown
    assert "unused     'source', 'answer'\n" in shown
    assert "1 of 4 rows looked at (25%) is cut to fit" in shown
    assert "<script>" not in run._repr_html_() and run._repr_html_().count('title="trained on"') == 3
    run.set(max_length=400)
    assert "0 of 4 rows" in repr(run)
    run.step()
    assert "Five." not in repr(run)


def test_a_column_that_a_reward_takes_is_used():
    def right(texts, answer):
        return [float(each in text) for text, each in zip(texts, answer, strict=True)]

    shown = repr(session([ROW], Rewards({"right": right, "letters": tiny.letters})))
    assert "unused     'chosen', 'rejected', 'source'\n" in shown
    assert r"$2+2$?<|end|>\n<|turn|>assistant\n'" in shown


def test_rows_of_ids_are_shown_as_text():
    row = {"prompt_ids": [40], "chosen_ids": [41, 1], "rejected_ids": [42]}
    assert f"⟦{tiny.tokenizer().decode([41, 1])}⟧" in repr(session([row]))
