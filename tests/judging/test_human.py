import time

import pytest

from odpo_kit import HumanJudge, Session
from odpo_kit.errors import JudgeError, OdpoWarning, StateError, StorageError
from odpo_kit.judging._human import label_queue
from tests import tiny

PROMPTS = [f"prompt {n}" for n in range(4)]
PAIRS = [["a", "bbb"], ["cccc", "d"], ["e", "ff"], ["ggg", "h"]]


def longer(card):
    return "left" if (len(card.left), card.left) > (len(card.right), card.right) else "right"


def label_all(judge, choose=longer):
    for card in list(label_queue(judge)._waiting.values()):
        label_queue(judge).label(card.key, choose(card))


def labelled(judge, prompts=PROMPTS, pairs=PAIRS, choose=longer):
    with pytest.raises(StateError, match="wait for your label"):
        judge.judge(prompts, pairs)
    label_all(judge, choose)
    return judge


def until(holds, meanwhile=lambda: None):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        meanwhile()
        time.sleep(0.01)


def test_verdicts_follow_the_text_whichever_side_it_was_shown_on():
    prompts, pairs = [f"prompt {n}" for n in range(200)], [["short", "far longer"]] * 200
    judge = labelled(HumanJudge(), prompts, pairs)
    assert 70 < (judge.to_frame().left == "short").sum() < 130
    assert judge.judge(prompts, pairs) == [1] * 200
    assert judge.judge(prompts, [pair[::-1] for pair in pairs], return_scores=True) == [1.0] * 200


def test_a_tie_is_a_half_a_skip_is_a_failure_and_equal_texts_are_not_asked():
    choices = iter(["tie", "skip"])
    judge = labelled(HumanJudge(), PROMPTS[:3], [*PAIRS[:2], ["x", "x"]], lambda card: next(choices))
    for scores in (False, True):
        assert judge.judge(PROMPTS[:3], [*PAIRS[:2], ["x", "x"]], return_scores=scores) == [0.5, -1, 0.5]
    with pytest.raises(JudgeError, match="No pair has a winner"):
        judge.to_dataset()


def test_a_second_click_on_the_same_card_labels_nothing():
    judge = HumanJudge()
    with pytest.raises(StateError):
        judge.judge(PROMPTS, PAIRS)
    key = label_queue(judge).progress().card.key
    label_queue(judge).label(key, "left")
    label_queue(judge).label(key, "right")
    assert list(judge.to_frame().choice) == ["left"] and label_queue(judge).progress().waiting == 3


def test_labels_and_undos_come_back_from_disk_past_a_cut_off_line(tmp_path):
    judge = labelled(HumanJudge(), PROMPTS[:2], PAIRS[:2])
    label_queue(judge).use_folder(tmp_path)
    with (tmp_path / "labels.jsonl").open("a") as stream:
        stream.write('{"prompt": "cut')
    label_queue(labelled(judge)).undo()
    again = HumanJudge()
    with pytest.warns(OdpoWarning, match="Line 3"):
        label_queue(again).use_folder(tmp_path)
    assert again.to_frame().equals(judge.to_frame()) and again.judge(PROMPTS[:3], PAIRS[:3]) == [1, 0, 1]


def test_a_label_that_cannot_be_written_does_not_count(tmp_path):
    judge = HumanJudge()
    label_queue(judge).use_folder(tmp_path)
    (tmp_path / "labels.jsonl").mkdir()
    with pytest.raises(StorageError, match="label again"):
        labelled(judge)
    assert label_queue(judge).progress().waiting == 4 and judge.to_frame().empty


class First:
    def judge(self, prompts, completions, shuffle_order=True, return_scores=False):
        return [0] * len(prompts)


def test_agreement_counts_ties_as_half_and_leaves_failures_out():
    scores = {"a": 0, "bbb": 1, "cccc": 0, "d": 1, "e": 2, "ff": 2, "ggg": None, "h": 0}
    judge = labelled(HumanJudge())
    result = judge.agreement(lambda completions: [scores[text] for text in completions])
    assert result.metrics == {"agreement": (1 + 0 + 0.5) / 3, "judged": 3, "tied": 1, "failed": 1}
    assert judge.agreement(lambda completions: list(map(len, completions))).metrics["agreement"] == 1


def test_a_judge_that_only_likes_the_first_place_agrees_by_chance():
    judge = labelled(HumanJudge(), [f"prompt {n}" for n in range(200)], [["far longer", "short"]] * 200)
    assert 0.35 < judge.agreement(First()).metrics["agreement"] < 0.65


def test_a_knockout_of_four_finds_the_persons_best_and_worst():
    judge = HumanJudge()
    with tiny.session(judge=judge, num_generations=4, batch_size=2) as session:
        session.start(1)
        until(lambda: session.global_step == 1, lambda: label_all(judge))
        for _, group in session.completions.groupby("prompt_index"):
            roles = dict(zip(group.completion, group.role, strict=True))
            ordered = sorted(roles, key=lambda text: (len(text), text))
            assert (roles[ordered[0]], roles[ordered[-1]]) == ("rejected", "chosen")


def test_a_waiting_session_can_be_paused_stopped_and_loaded_without_losing_a_label(tmp_path):
    judge = HumanJudge()
    with tiny.session(tiny.folder(tmp_path / "model"), judge=judge, output_dir=tmp_path / "run") as session:
        session.start(1)
        until(lambda: session.status == "waiting")
        label_queue(judge).label(label_queue(judge).progress().card.key, "left")
        session.pause()
        assert session.status == "paused"
        session.save()
        session.stop()
        assert (session.status, session.global_step, label_queue(judge).ready()) == ("idle", 0, True)
    again = HumanJudge()
    with Session.load(tmp_path / "run", dataset=tiny.PROMPTS, judge=again) as loaded:
        loaded.start(1)
        until(lambda: loaded.status == "waiting")
        assert label_queue(again).progress().waiting == 3 and again.to_frame().equals(judge.to_frame())


def test_labels_on_chats_export_as_chats_and_train_offline():
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    judge = HumanJudge()
    with tiny.session(dataset=[chat], judge=judge) as session:
        session.start(1)
        until(lambda: session.global_step == 1, lambda: label_all(judge))
        chosen = session.completions.query("role == 'chosen'").completion.item()
    (row,) = judge.to_dataset()
    assert row["prompt"] == chat and row["chosen"] == [{"role": "assistant", "content": chosen}]
    with tiny.session(dataset=judge.to_dataset(), judge=None) as offline:
        assert offline.step().metrics["pairs/used"] == 1
