import html
import re

import pytest

from odpo_kit.widgets._inquiry import find_suspects
from tests.losses import baselines
from tests.widgets.driving import settle, text


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("grpo", ["advantage", "neutral", "tied", "margin"]),
        ("best_of_n", ["chosen", "unused"]),
        ("kto", ["undesirable", "log-ratio"]),
    ],
)
def test_the_dashboard_and_the_report_show_groups_and_examples(case, words, tmp_path):
    with baselines.session(case) as session:
        session.step()
        board = session.dashboard()
        settle(board)
        shown = text(board, "pairs")
        assert all(word in shown for word in words) and "no pair" not in shown
        assert words[0] in session.report(tmp_path / "run.html").read_text()


def test_a_blamed_group_is_shaded_on_the_two_completions_that_stand_for_it():
    session = baselines.session("grpo")
    session.step()
    suspects = find_suspects(session, session.trace(r"[a-z]"))
    sides = suspects.pairs.set_index(["step", "pair"])
    assert suspects.shading
    for (step, pair, role), shaded in suspects.shading.items():
        spelled = html.unescape(re.sub("<[^>]*>", "", shaded))
        assert len(re.findall("odpo-token", shaded)) <= 6
        assert re.findall("[a-z]", spelled.replace("<|end|>", "")) == re.findall("[a-z]", sides.loc[(step, pair), role])
