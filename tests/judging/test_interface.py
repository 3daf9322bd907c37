import json

import pytest
import torch

from odpo_kit import HumanJudge, RewardModel, Rewards
from odpo_kit.errors import StateError, StorageError
from odpo_kit.judging._human import label_queue
from odpo_kit.judging._interface import place_judge
from odpo_kit.judging._recipes import judge_from_recipe, judge_recipe
from tests import tiny
from tests.judging.test_rewards import classifier


def length(completions):
    return [len(text) for text in completions]


@pytest.fixture
def folder(tmp_path):
    classifier("bert").save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    return tmp_path


def test_only_a_reward_model_that_was_loaded_by_name_is_moved(folder):
    handed_over = classifier("bert")
    named = RewardModel(folder, label=0)
    judge = Rewards({"named": named, "given": RewardModel(handed_over, tiny.tokenizer(), label=0), "length": length})
    place_judge(judge, torch.device("meta"))
    assert (named._model.device.type, handed_over.device.type) == ("meta", "cpu")


def test_a_recipe_makes_a_judge_that_gives_the_same_scores(folder):
    judge = Rewards({"model": RewardModel(folder, label=0)}, weights=[-2])
    again = judge_from_recipe(json.loads(json.dumps(judge_recipe(judge))))
    assert again(["Hi"] * 2, [" you", " there"]) == judge(["Hi"] * 2, [" you", " there"])


def test_a_judge_with_code_or_an_object_of_the_users_has_no_recipe(folder):
    class Mine(RewardModel):
        pass

    assert judge_recipe(Mine(folder, label=0)) is None
    assert judge_recipe(RewardModel(folder, tiny.tokenizer(), label=0)) is None
    assert judge_recipe(Rewards({"model": RewardModel(folder, label=0), "length": length})) is None


def test_a_recipe_of_an_unknown_kind_is_refused_inside_a_sum_too():
    with pytest.raises(StorageError, match="unknown kind 'HumanJudge'"):
        judge_from_recipe({"kind": "Rewards", "parts": {"me": {"kind": "HumanJudge", "arguments": {}}}, "weights": {}})


def test_only_a_person_has_a_label_queue():
    assert label_queue(HumanJudge("Which is kinder?")).criterion == "Which is kinder?"
    assert label_queue(length) is None and label_queue(None) is None


def test_an_undone_card_is_shown_next_and_every_change_has_a_new_version():
    judge = HumanJudge()
    queue = label_queue(judge)
    versions = [queue.version]
    with pytest.raises(StateError):
        judge.judge(["Hi", "Yo"], [("a", "b")] * 2)
    versions.append(queue.version)
    before = queue.progress()
    queue.label(before.card.key, "tie")
    versions.append(queue.version)
    assert (queue.progress().card.prompt, queue.progress().done) == ("Yo", 1)
    queue.undo()
    versions.append(queue.version)
    assert queue.progress() == before
    queue.withdraw()
    assert queue.ready() and len({*versions, queue.version}) == 5
