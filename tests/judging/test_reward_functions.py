"""What a reward function may take and return, and what a run says of one that tells nothing apart."""

import asyncio
import sys
import threading
import warnings

import pytest
import torch

from odpo_kit import Rewards, WinRateCallback
from odpo_kit.errors import JudgeError, OdpoWarning
from odpo_kit.evaluation import win_rate
from tests import tiny

CHATS = [{"prompt": [{"role": "user", "content": text}], "answer": "e"} for text in tiny.PROMPTS]
STRINGS = [{"prompt": text, "answer": "e"} for text in tiny.PROMPTS]


def warnings_of(session, steps):
    with warnings.catch_warnings(action="ignore"):
        session.run(steps)
    found = session.events.query("kind == 'warning'")
    return dict(zip(found["name"], found["message"], strict=True))


def always(value):
    return lambda texts: [value] * len(texts)


@pytest.mark.parametrize("dataset", [CHATS, STRINGS])
def test_texts_are_the_completions_as_strings(dataset):
    session = tiny.session(dataset=dataset, judge=lambda texts: [len(text) for text in texts])
    session.step()
    assert list(session.completions.score) == [len(text) for text in session.completions.completion]


def test_a_sum_that_is_called_by_hand_offers_texts_too():
    judge = Rewards({"right": lambda texts, answer: [word in text for text, word in zip(texts, answer, strict=True)]})
    replies = [[{"role": "assistant", "content": text}] for text in ("It is 4.", "It is 5.")]
    assert judge(["2 + 2?"] * 2, replies, answer=["4", "4"]) == [1, 0]


@pytest.mark.parametrize("name", ["texts", "trainer_state"])
def test_a_column_keeps_its_name(name):
    seen = []

    def reward(completions, **columns):
        seen.extend(columns[name])
        return tiny.letters(completions)

    tiny.session(dataset=[{"prompt": "A", name: "mine"}], judge=Rewards({"part": reward})).step()
    assert seen == ["mine", "mine"]


def test_a_column_that_hides_the_completions_from_a_reward_is_named():
    with pytest.warns(OdpoWarning, match="column 'texts'.*never sees a completion"):
        tiny.session(dataset=[{"prompt": "A", "texts": "mine"}], judge=always(0))


def test_trainer_state_follows_the_run_through_training_evaluation_and_callbacks():
    seen = []

    def reward(texts, trainer_state):
        seen.append((trainer_state.global_step, trainer_state.max_steps, trainer_state.epoch))
        return tiny.letters(texts)

    session = tiny.session(judge=reward, max_steps=7, eval_dataset=["A"])
    session.run(2)
    session.evaluate()
    session.compare("A")
    session.set(judge=tiny.letters)
    WinRateCallback(reward).on_evaluate(session, {})
    assert seen == [(0, 7, 0), (1, 7, 0.4), *[(2, 7, 0.8)] * 3]
    with pytest.raises(JudgeError, match="no run here"):
        win_rate(reward, ["A"], ["a"], ["b"])


def test_kwargs_hold_the_state_and_can_still_be_read_row_by_row():
    def reward(completions, **kwargs):
        rows = [{name: values[index] for name, values in kwargs.items()} for index in range(len(completions))]
        return [len(row["texts"]) + kwargs["trainer_state"].global_step + 100 for row in rows]

    session = tiny.session(judge=reward)
    session.run(2)
    log = session.completions
    assert list(log.score) == list(log.completion.map(len) + log.step + 99)


async def letters_later(texts):
    await asyncio.sleep(0)
    return tiny.letters(texts)


class LettersLater:
    async def __call__(self, texts):
        return await letters_later(texts)


@pytest.mark.parametrize("reward", [letters_later, LettersLater(), lambda texts: letters_later(texts)])
@pytest.mark.parametrize("in_a_running_loop", [False, True])
def test_an_async_reward_scores_as_the_plain_one_does(reward, in_a_running_loop):
    session = tiny.session(judge=reward)

    async def cell():
        session.step()

    asyncio.run(cell()) if in_a_running_loop else session.step()
    assert list(session.completions.score) == tiny.letters(session.completions.completion)


def test_async_parts_run_together_and_on_the_same_loop_at_every_call():
    barrier = asyncio.Barrier(2)  # it belongs to the first loop that waits on it

    async def part(texts):
        await asyncio.wait_for(barrier.wait(), 20)
        return [1]

    judge = Rewards({"one": part, "two": part})
    assert [judge(["A"], ["b"]), judge(["A"], ["b"])] == [[2], [2]]


def test_an_async_part_waits_while_a_plain_one_works_whichever_is_listed_first():
    began = threading.Event()

    def plain(texts):
        assert began.wait(20)
        return [1.0] * len(texts)

    async def remote(texts):
        began.set()
        return [2.0] * len(texts)

    assert Rewards({"plain": plain, "remote": remote}, weights=[1, 10])(["Hi"], [" there"]) == [21.0]


def test_an_async_reward_that_fails_or_exits_leaves_the_next_one_working():
    async def fails(texts):
        return 1 / 0

    async def exits(texts):
        sys.exit(3)

    async def nested(prompts, completions):
        return Rewards({"inner": lambda texts: asyncio.get_running_loop().create_future()})(prompts, completions)

    with pytest.raises(JudgeError, match="fails raised ZeroDivisionError"):
        Rewards({"part": fails})(["A"], ["b"])
    with pytest.raises(SystemExit):
        Rewards({"part": exits})(["A"], ["b"])
    with pytest.raises(JudgeError, match="Await those parts"):
        Rewards({"part": nested})(["A"], ["b"])
    assert Rewards({"part": letters_later})(["A"], ["b"]) == tiny.letters(["b"])


def test_a_pairwise_judge_may_be_async():
    class Second:
        async def judge(self, prompts, completions):
            return [1] * len(prompts)

    assert win_rate(Second(), ["A"], ["a"], ["b"]).metrics["eval_win_rate"] == 1


@pytest.mark.parametrize("form", [lambda column: column, torch.Tensor.numpy, list])
def test_a_column_of_scores_is_a_score_for_each_completion(form):
    judge = Rewards({"head": lambda texts: form(torch.tensor([[0.5], [-2.0]]))})
    assert judge(["A", "A"], ["b", "c"]) == [0.5, -2]


def test_a_key_error_in_a_reward_is_shown_as_it_is():
    session = tiny.session(dataset=STRINGS, judge=lambda completions, **kwargs: {}["colour"])
    for call in (session.step, lambda: session.compare("A")):
        with pytest.raises(JudgeError, match=r"raised KeyError\('colour'\)") as caught:
            call()
        assert type(caught.value) is JudgeError and isinstance(caught.value.__cause__, KeyError)


def test_a_typed_prompt_that_lacks_a_column_is_still_compared():
    session = tiny.session(dataset=STRINGS, judge=lambda **kwargs: [len(word) for word in kwargs["answer"]])
    assert len(session.compare("A").to_frame()) == 1


def for_strings(completions, answer):
    return [float(word in text) for text, word in zip(completions, answer, strict=True)]


def test_a_reward_for_strings_on_chats_is_reported_as_constant():
    [message] = warnings_of(tiny.session(dataset=CHATS, judge=for_strings), 10).values()
    assert "constant from the start: 0 for all 20 completions" in message and "`texts`" in message


def test_a_constant_part_is_named_although_the_others_give_pairs():
    judge = Rewards({"correct": for_strings, "letters": tiny.letters})
    found = warnings_of(tiny.session(dataset=CHATS, judge=judge), 4)
    assert list(found) == ["constant reward"]
    assert "'correct' has been constant" in found["constant reward"] and "letters" not in found["constant reward"]


def test_the_missing_eos_penalty_does_not_hide_a_constant_reward():
    policy = tiny.model()
    policy.generation_config.eos_token_id = list(range(40))  # so that about half of the completions finish
    found = warnings_of(tiny.session(policy, judge=always(0), missing_eos_penalty=1.0), 3)
    assert "scored 0, and every other -1" in found["constant reward"]


def test_right_format_and_wrong_answers_are_not_called_right():
    judge = Rewards({"format": always(1), "correct": always(0)})
    [message] = warnings_of(tiny.session(dataset=tiny.PROMPTS[:8], judge=judge, num_generations=4), 3).values()
    assert "'correct' has been constant from the start: 0 for all 48 completions" in message
    assert "'format' has been constant from the start: 1" in message
    assert "score of 'correct' is poor and deserved, use easier prompts" in message
    assert "all right" not in message and "harder" not in message


@pytest.mark.parametrize(
    ("later", "words"), [(99, "gave less. If that is full marks"), (-1, "gave more. If that score")]
)
def test_a_reward_that_settles_is_compared_with_what_it_gave_before(later, words):
    def reward(texts, trainer_state):
        return [later] * len(texts) if trainer_state.global_step else tiny.letters(texts)

    [message] = warnings_of(tiny.session(judge=reward), 4).values()
    assert words in message and "constant" not in message


def test_a_reward_of_the_prompt_alone_is_called_neither_high_nor_low():
    [message] = warnings_of(tiny.session(judge=lambda prompts: [len(text) for text in prompts]), 3).values()
    assert "apart on 0 of the last 10 prompts" in message and "harder" not in message and "easier" not in message
