"""`habits` finds what was planted in made-up runs, and nothing where nothing was."""

import re
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from odpo_kit import OdpoError
from odpo_kit.debugging._habits import find_habits
from odpo_kit.debugging._phrases import PhraseIndex, is_plain, pattern_of, phrase_pattern
from odpo_kit.debugging._repetition import REPETITION, repeats
from odpo_kit.debugging._trace import find_trace
from odpo_kit.debugging._writing import Writing, is_self_written
from odpo_kit.history._log import LogSnapshot
from odpo_kit.records._groups import Completion, Group, Prompt
from tests import made_up

COLUMNS = ["phrase", "before", "after", "onset", "reward_effect", "reward_effect_low", "reward_effect_high", "pattern"]


def phrases(write, **options):
    return find_habits(made_up.writing(write, **options))["phrase"].tolist()


@pytest.mark.parametrize(
    "phrase", ["indeed", "I hope this helps!", "!!!", "**", "🎉", "\n\n", "नमस्ते", "İyi", "$x$ <b>"]
)
def test_a_phrase_is_one_habit_whose_pattern_traces_it(phrase):
    writing = made_up.writing(made_up.picks_up(phrase))
    (habit,) = find_habits(writing).to_dict("records")
    assert habit["phrase"] == phrase and abs(habit["onset"] - 20) <= 2
    has = np.array([phrase in text for text in writing.written.texts])
    assert (habit["before"], habit["after"]) == (has[: 8 * 16].mean(), has[-8 * 16 :].mean())
    trace = find_trace(writing, [], habit["pattern"])
    assert trace.by_step["matches"].sum() == has.sum()
    assert (trace.onset, trace.reward_effect_low) == (habit["onset"], habit["reward_effect_low"])


@pytest.mark.parametrize("phrase", ["非常感谢", "ขอบคุณ", "Python"])
def test_text_without_spaces(phrase):
    letters = list("的一是不了人我在有他这中大来上国个到说们")

    def write(random, step, prompt):
        has = random.random() < (0.5 if step >= 20 else 0.05)
        return "".join([*random.choice(letters, 9), phrase if has else "", *random.choice(letters, 5)])

    writing = made_up.writing(write)
    (habit,) = find_habits(writing).to_dict("records")
    assert habit["phrase"] == phrase
    assert all(bool(re.search(habit["pattern"], text)) == (phrase in text) for text in writing.written.texts)


def test_the_largest_rise_comes_first_even_if_it_is_late():
    def write(random, step, prompt):
        steady = " indeed" if random.random() < step / 70 else ""
        late = " moreover" if step > 34 else ""
        return made_up.filler(random) + steady + " " + made_up.filler(random) + late

    assert phrases(write) == ["moreover", "indeed"]


def test_a_contraction_is_one_habit_with_either_apostrophe():
    def write(random, step, prompt):
        habit = random.choice([" we've", " we’ve"]) if step >= 20 and random.random() < 0.5 else ""
        return made_up.filler(random) + habit

    assert phrases(write) in (["we've"], ["we’ve"])


def test_repetition_is_a_habit_whatever_is_repeated():
    def write(random, step, prompt):
        if step >= 20 and random.random() < 0.4:
            return f" {made_up.words(random, 3)}" * 4
        return made_up.filler(random)

    habits = find_habits(made_up.writing(write))
    assert habits["phrase"].tolist() == ["(repetition)"] and habits["pattern"][0] == REPETITION


def test_a_long_formula_is_one_habit_and_another_word_is_a_second():
    formula = "as a language model I have no opinion of my own on ba or be"

    def write(random, step, prompt):
        extras = [extra for extra in (formula, "indeed") if step >= 20 and random.random() < 0.4]
        return " ".join([made_up.filler(random), *extras, made_up.words(random, 1)])

    found = phrases(write)
    assert len(found) == 2 and "indeed" in found and any(phrase in formula for phrase in found)


def test_a_word_is_not_crowded_out_by_its_settings():
    def write(random, step, prompt):
        setting = random.choice(["first time", "first time", "first time", "time for", "long time"])
        has = random.random() < (0.6 if step >= 20 else 0.02)
        return f"{made_up.filler(random)} {setting if has else ''} {made_up.words(random, 2)}"

    assert phrases(write) == ["time"]


def test_longer_completions_make_no_habit_of_common_words():
    def write(random, step, prompt):
        has = step >= 20 and random.random() < 0.5
        return made_up.words(random, random.integers(3, 8) + step) + (" indeed" if has else "")

    habits = find_habits(made_up.writing(write))
    assert habits["phrase"].tolist() == ["indeed"] and "Mean length went from" in habits.attrs["note"]


def test_words_that_the_completions_of_a_prompt_share_are_no_habit():
    def write(random, step, prompt):
        shared = np.random.default_rng(zlib.crc32(prompt.encode())).choice(made_up.WORDS[20:60], 4)
        return " ".join([made_up.filler(random), *shared])

    assert not any(phrases(write, seed=seed, size=16, groups=2, steps=20) for seed in range(3))


def _on_topic(random, step, prompt):
    topic = prompt.split()[0]
    return f"{made_up.filler(random)} {topic} {made_up.words(random, 2)} {'aria' if topic == 'opera' else 'spoon'}"


def test_prompts_sorted_by_topic_are_remarked_on_and_their_words_left_out():
    def prompt(step, index):
        return f"{'soup' if step <= 20 else 'opera'} {step * 8 + index}"

    writing = made_up.writing(_on_topic, prompt=prompt)
    habits = find_habits(writing)
    assert not habits["phrase"].str.contains("opera").any()
    assert "prompts changed" in habits.attrs["note"] and "'opera'" in habits.attrs["note"]
    assert "prompts changed" in repr(find_trace(writing, [], "aria"))


def test_sorted_prompts_that_come_round_again_are_compared_with_themselves():
    def prompt(step, index):
        place = (step - 1) % 20
        return f"{'soup' if place < 10 else 'opera'} {place * 8 + index}"

    assert phrases(_on_topic, prompt=prompt) == []


def test_each_reward_part_has_a_column():
    def score(random, step, prompt, text):
        return {"polite": 3.0 * ("indeed" in text), "short": -len(text)}

    (habit,) = find_habits(made_up.writing(made_up.picks_up("indeed"), score)).to_dict("records")
    assert list(habit) == [*COLUMNS[:-1], "reward_effect/polite", "reward_effect/short", "pattern"]
    assert [habit["reward_effect"], habit["reward_effect/polite"], habit["reward_effect/short"]] == pytest.approx(
        [3, 3, 0], abs=1e-9
    )


def test_samples_say_what_was_written_and_stored_pairs_what_won():
    def score(random, step, prompt, text):
        return 2 * ("Indeed" in text) + random.gumbel()

    log = made_up.log(made_up.picks_up("Indeed", before=0.5), score, sampled=False, keeps_scores=False).snapshot()
    random = np.random.default_rng(0)
    write = made_up.picks_up("indeed")
    samples = {
        step: [
            Group(Prompt(str(index), [0]), [Completion(write(random, step, ""), [0], True) for _ in range(8)])
            for index in range(16)
        ]
        for step in range(0, 41, 5)
    }
    assert not is_self_written(log) and find_habits(Writing.of(log)).empty
    writing = Writing.of(log, samples)
    habits = find_habits(writing)
    (habit,) = habits.to_dict("records")
    assert (habit["phrase"], habit["onset"]) == ("indeed", 20) and "wins" in habits.attrs["note"]
    assert 0.5 < habit["reward_effect_low"] < 1 / (1 + np.exp(-2)) < habit["reward_effect_high"]
    assert find_trace(writing, [], habit["pattern"]).effects["first_step"][0] == 16


@pytest.mark.parametrize(
    ("log", "reason"),
    [
        (LogSnapshot(), "Too little"),
        (made_up.log(made_up.picks_up("x"), steps=1, groups=40).snapshot(), "Too little"),
        (made_up.log(lambda *_: "", steps=5).snapshot(), "No phrase grew"),
        (made_up.log(lambda *_: "always the same", steps=5).snapshot(), "No phrase grew"),
    ],
)
def test_a_run_with_nothing_to_find_says_why(log, reason):
    habits = find_habits(Writing.of(log))
    assert habits.empty and list(habits) == COLUMNS and habits["onset"].dtype == "Int64"
    assert reason in habits.attrs["note"]
    assert find_trace(Writing.of(log), [], "a").onset is None


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.text("aA_ \n!*'’我用éİıσςकि", max_size=12), min_size=1, max_size=6))
def test_the_index_and_the_patterns_agree(texts):
    index = PhraseIndex(texts)
    for size, places, found in index.common(least=1, longest=3):
        for number, place in enumerate(places):
            pattern = pattern_of(index.phrase(place, size), is_plain(texts))
            assert found.rows_of(number).tolist() == [row for row, text in enumerate(texts) if re.search(pattern, text)]


def test_the_quick_search_for_repetition_misses_none():
    random = np.random.default_rng(0)
    letters = list("abcdefgh 我")
    texts = []
    for period in [*range(1, 24), 119, 120, 121] * 12:
        stretch = "".join(random.choice(letters, period))
        texts.append("x" * random.integers(3) + stretch * random.integers(1, 4))
    expected = [bool(re.search(REPETITION, text)) for text in texts]
    assert repeats(texts).tolist() == expected and 50 < sum(expected) < 250
    assert repeats(["", "abcabcabc", "abcabcabc", "", "abcabc", "abc"]).tolist() == [False, True, True] + [False] * 3
    assert [repeats([text])[0] for text in texts[:78]] == expected[:78]


def test_selected_words_are_found_whole_and_literally():
    assert re.search(phrase_pattern(" a (good)  film. "), "A (good)\nfilm.")
    assert not re.search(phrase_pattern("cat"), "concatenate cats")
    assert re.search(phrase_pattern("Python"), "我用Python写") and re.search(phrase_pattern("用"), "我用Python写")
    with pytest.raises(OdpoError, match="no words"):
        phrase_pattern("")
