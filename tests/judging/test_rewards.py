import itertools
import math

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, BertConfig

from odpo_kit import Config, RewardModel, Rewards
from odpo_kit.errors import ConfigError, JudgeError, ModelError
from odpo_kit.judging._ranking import rank
from odpo_kit.models._processes import Processes
from odpo_kit.records._groups import Batch, Completion, Group, Prompt
from tests import tiny


def samples(*groups):
    prompts = [Prompt(f"prompt {n}", [5], {"answer": n}, seed_key=str(n)) for n in range(len(groups))]
    completions = [[Completion(text, list(text.encode()), text.endswith(".")) for text in g] for g in groups]
    return Batch(list(map(Group, prompts, completions)))


def ranked(judge, *groups, **options):
    pairs = rank(judge, samples(*groups), Config(**options), Processes())
    return [tuple(completion.text for completion in pair.completions) for pair in pairs.groups], dict(pairs.counts)


class Fixed:
    def __init__(self, verdicts):
        self.verdicts = verdicts

    def judge(self, prompts, completions, shuffle_order=True, return_scores=False):
        return self.verdicts


def test_no_opinion_ties_and_identical_completions_give_no_pair_and_are_counted():
    scores = [1, None, math.nan, 2, 3, 3, 1, 2, 1, 2]
    assert ranked(lambda completions: scores, "ab", "ab", "ab", "aa", "ab") == ([("b", "a")], {"tied": 2, "failed": 2})


def test_failed_verdicts_give_no_pair():
    assert ranked(Fixed([0, -1, 1, -1]), "ab", "cd", "ef", "gh") == ([("a", "b"), ("f", "e")], {"tied": 0, "failed": 2})


def test_among_equal_scores_a_seeded_draw_decides():
    pairs, _ = ranked(lambda completions: [text < "c" for text in completions], *["abcd"] * 60)
    assert set(pairs) == set(itertools.product("ab", "cd"))
    assert pairs == ranked(lambda completions: [text < "c" for text in completions], *["abcd"] * 60)[0]


@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_a_knockout_finds_the_best_and_the_worst_in_every_order(count):
    class Later:
        def judge(self, prompts, completions):
            return [int(second > first) for first, second in completions]

    letters = "abcde"[:count]
    assert set(ranked(Later(), *itertools.permutations(letters))[0]) == {(letters[-1], "a")}


def test_the_missing_eos_penalty_is_taken_from_unfinished_completions_only():
    assert ranked(lambda completions: [2, 1], ["long", "short."], missing_eos_penalty=1.5)[0] == [("short.", "long")]
    with pytest.raises(ConfigError, match="pairwise"):
        ranked(Fixed([0]), "ab", missing_eos_penalty=1.0)


@pytest.mark.parametrize(
    "reward",
    [
        lambda completions: [c == "b" for c in completions],
        lambda p, c: np.array([text == "b" for text in c]),
        lambda prompts, completions, /: torch.tensor([0.0, 1.0]),
        lambda completions, answer: [torch.tensor(answer[0]), 1],
        lambda *, completion_ids: [ids[0] for ids in completion_ids],
        lambda prompts, completions, **columns: [columns["answer"][0], 1],
    ],
)
def test_a_reward_gets_the_arguments_it_takes(reward):
    assert ranked(reward, "ab")[0] == [("b", "a")]


@pytest.mark.parametrize("answer", [1.0, ["1", "2"], [math.inf, 0], [[1, 2], [3, 4]], None])
def test_a_reward_of_the_wrong_shape_is_an_error(answer):
    with pytest.raises(JudgeError, match="<lambda> returned"):
        ranked(lambda completions: answer, "ab")


@pytest.mark.parametrize("verdicts", [[2], [0.9], [0, 1], ["A"]])
def test_a_verdict_that_is_no_index_is_an_error(verdicts):
    with pytest.raises(JudgeError, match="Fixed returned"):
        ranked(Fixed(verdicts), "ab")


def test_a_part_with_no_opinion_on_one_completion_is_left_out_for_that_prompt_only():
    judge = Rewards({"a": lambda completions: [1, 2, 1, 2], "b": lambda completions: [50, None, 50, 0]})
    assert ranked(judge, "ab", "ab")[0] == [("b", "a"), ("a", "b")]


def classifier(kind, labels=1, **config):
    torch.manual_seed(0)
    if kind == "bert":
        shape = dict(
            hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16, initializer_range=0.5
        )
        settings = BertConfig(vocab_size=400, max_position_embeddings=24, **shape)
    else:
        settings = tiny.model(kind, vocab_size=400, max_position_embeddings=24, **config).config
    settings.num_labels = labels
    return AutoModelForSequenceClassification.from_config(settings)


@pytest.mark.parametrize(("kind", "config"), [("bert", {}), ("llama", {}), ("llama", {"pad_token_id": None})])
def test_each_reward_model_score_equals_that_text_scored_alone(kind, config):
    model, tokenizer = classifier(kind, **config), tiny.tokenizer(adds="bos", pad=None)
    tokenizer.add_tokens(["movie was"])  # so its ids are not the policy's
    prompts = [*tiny.PROMPTS, "far too long " * 20]
    scores = RewardModel(model, tokenizer)(prompts, [" good"] * len(prompts))
    for prompt, score in zip(prompts, scores, strict=True):
        ids = [tiny.BOS, *tokenizer.encode(prompt + " good", add_special_tokens=False)[-23:]]
        assert score == pytest.approx(model.eval()(torch.tensor([ids])).logits.item(), abs=1e-4)
    assert tokenizer.truncation_side == "right" and tokenizer.pad_token is None


def test_a_reward_model_reads_chats_through_its_own_template():
    model, tokenizer = classifier("llama"), tiny.tokenizer(adds="bos")
    chat = [{"role": "user", "content": "A"}, {"role": "assistant", "content": "good"}]
    ids = tokenizer.encode(tokenizer.apply_chat_template(chat, tokenize=False), add_special_tokens=False)
    assert RewardModel(model, tokenizer)([chat[:1]], [chat[1:]]) == pytest.approx(
        [model(torch.tensor([ids])).logits.item()], abs=1e-4
    )


def test_a_label_gives_its_log_odds_and_is_needed_with_several():
    model, tokenizer = classifier("bert", labels=3).eval(), tiny.tokenizer()
    p = model(torch.tensor([tokenizer.encode("It is good")])).logits.softmax(-1)[0, 2].item()
    assert RewardModel(model, tokenizer, "LABEL_2")(["It is"], [" good"]) == pytest.approx(
        [math.log(p / (1 - p))], abs=1e-4
    )
    with pytest.raises(JudgeError, match=r"LABEL_0.*LABEL_2"):
        RewardModel(model, tokenizer)


def test_a_language_model_is_refused_as_a_reward_model(tmp_path):
    with pytest.raises(ModelError, match="not a sequence classifier"):
        RewardModel(tiny.folder(tmp_path))


@pytest.mark.parametrize("reward", [lambda completion_ids, gold: [0, 1], lambda gold, completions: [0, 1]])
def test_a_missing_column_is_never_filled_with_something_else(reward):
    with pytest.raises(JudgeError, match="takes 'gold'"):
        ranked(reward, "ab")
