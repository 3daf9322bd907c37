import re
import warnings

import numpy as np
import pytest
import torch
from peft import LoraConfig

from odpo_kit.debugging import _displacement
from odpo_kit.errors import OdpoWarning
from odpo_kit.history import _health
from odpo_kit.history._health import CHECKS
from odpo_kit.history._log import Log
from tests import tiny
from tests.debugging.test_shifts import plain_probabilities

STEPS = np.arange(1, 41)
HEALTHY = {  # name: (level at each step, noise), shaped like a sentiment run
    "objective/scores": (8 * (1 - np.exp(-STEPS / 12)), 1.0),
    "objective/kl": (STEPS * 0.4, 1.5),
    "completions/mean_length": (np.full(40, 23), 0.7),
    "logps/chosen": (-62 + STEPS * 0.3, 4),
    "logps/rejected": (-62 + STEPS * 0.2, 4),
    "pairs/used": (np.full(40, 8), 0),
}


def raised(seed, changes):
    log, noise, names = Log(), np.random.default_rng(seed), set()
    for step in STEPS:
        log.record(
            {"step": step}
            | {name: level[step - 1] + noise.normal(0, spread) for name, (level, spread) in (HEALTHY | changes).items()}
        )
        names |= {name for name, check in CHECKS.items() if check(log)}
    return names


def test_healthy_runs_raise_nothing():
    assert [raised(seed, {}) for seed in range(30)] == [set()] * 30


def longer(factor):
    scale = np.linspace(1, factor, 40)
    return {
        name: (HEALTHY[name][0] * scale, HEALTHY[name][1] * min(1, factor))
        for name in ("completions/mean_length", "logps/chosen", "logps/rejected")
    }


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("length drift", longer(2.5)),
        ("length drift", longer(0.2)),
        ("log-probs fall", {"logps/chosen": (-62 - STEPS * 2, 4), "logps/rejected": (-62 - STEPS * 3, 4)}),
        ("KL without gain", {"objective/scores": (np.full(40, 2), 1.0)}),
        ("sampler gap", {"sampler/logp_gap": (np.full(40, 0.3), 0), "time/sample": (np.ones(40), 0)}),
    ],
)
def test_each_known_failure_raises_its_own_warning(name, changes):
    assert raised(0, changes) == {name}


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (dict(judge=lambda completions: [1] * len(completions)), "harder prompts"),
        (dict(judge=lambda completions: [0] * len(completions)), "easier prompts"),
        (dict(judge=lambda completions: [None] * len(completions)), "verdicts failed"),
        (dict(temperature=1e-4), "identical"),
        (dict(dataset=[{"prompt": "A", "chosen": " b", "rejected": " b"}], judge=None), "equal"),
    ],
)
def test_a_run_without_pairs_is_told_why_once(arguments, advice):
    session = tiny.session(**arguments)
    with pytest.warns(OdpoWarning, match=advice) as caught:
        session.run(8)
    assert len(caught) == 1 and advice in session.events.query("kind == 'warning'").message.item()


def test_a_tiny_run_that_learns_raises_nothing():
    with warnings.catch_warnings(action="error", category=OdpoWarning):
        assert len(tiny.session(batch_size=10, tokenizer=tiny.tokenizer(chat=False)).run(12)) == 12


PAIRS = [
    {"prompt": prompt, "chosen": " far too" + " good" * (row % 3), "rejected": " far too" + " bad" * (1 + row % 2)}
    for row, prompt in enumerate(tiny.PROMPTS[:6])
]


@pytest.fixture
def falls_at_step_2(monkeypatch):
    monkeypatch.setattr(_health, "_both_fall", lambda log: "They fall." if len(log.rows) >= 2 else None)
    monkeypatch.setitem(CHECKS, "log-probs fall", _health._both_fall)


def fall_warning(session, steps=2):
    with pytest.warns(OdpoWarning, match="They fall") as caught:
        session.run(steps)
    message = session.events.query("name == 'log-probs fall'").message.item()
    assert message in [str(each.message) for each in caught]
    return message


def trained_groups(session):
    """The journal's groups by step and index."""
    updates = [entry for entry in session._history.journal.entries if entry.kind == "update"]
    return {(entry.step, index): group for entry in updates for index, group in enumerate(entry.body["groups"])}


def own_positions(completion):
    return torch.tensor(completion["mask"] or [True] * len(completion["ids"]))


@torch.no_grad()
def plain_ches(model, group):
    sums = []
    for completion in group["completions"]:
        if model.config.is_encoder_decoder:
            labels = torch.tensor([completion["ids"]])
            output = model.eval()(torch.tensor([group["ids"]]), labels=labels, output_hidden_states=True)
            states = output.decoder_hidden_states[-1][0]
        else:
            output = model.eval()(torch.tensor([group["ids"] + completion["ids"]]), output_hidden_states=True)
            states = output.hidden_states[-1][0, len(group["ids"]) - 1 : -1]
        sums.append(states[own_positions(completion)].sum(0))
    chosen, rejected = sums
    return float(chosen @ rejected - chosen.norm() ** 2)


def plain_log_ratio(model, start, group):
    chosen = group["completions"][0]
    ratios = tiny.plain_logps(model, group["ids"], chosen["ids"]) - tiny.plain_logps(start, group["ids"], chosen["ids"])
    return ratios[own_positions(chosen)].sum()


def plain_gains(model, start, groups):
    rows = []
    for group in groups:
        chosen = group["completions"][0]
        change = plain_probabilities(model, group["ids"], chosen["ids"][:-1])
        change -= plain_probabilities(start, group["ids"], chosen["ids"][:-1])
        change[range(len(change)), chosen["ids"]] = 0
        rows.append(change[own_positions(chosen)])
    return torch.cat(rows).mean(0)


def two_turns(row, answer):
    turns = [("assistant", "It is"), ("user", "A" * (row + 1)), ("assistant", answer)]
    return [{"role": role, "content": content} for role, content in turns]


def lowers_chosen(batch):
    return batch.chosen_logps.sum(1)


CHATS = [
    {
        "prompt": [{"role": "user", "content": prompt}],
        "chosen": two_turns(row, "good"),
        "rejected": two_turns(3 - row, "bad"),
    }
    for row, prompt in enumerate(tiny.PROMPTS[:4])
]


@pytest.mark.usefixtures("falls_at_step_2")
@pytest.mark.parametrize(
    ("kind", "rows", "options"),
    [
        ("gemma2", PAIRS[:4], {"peft_config": LoraConfig(r=2)}),
        ("t5", PAIRS[:4], {"loss_type": "simpo"}),
        ("gpt2", CHATS, {"loss_type": lowers_chosen}),
    ],
)
def test_falling_log_probs_are_explained_as_a_plain_computation_would(kind, rows, options, tmp_path):
    session = tiny.session(tiny.folder(tmp_path, kind), rows, None, batch_size=2, learning_rate=0.1, **options)
    random_state = torch.get_rng_state()
    message = fall_warning(session)
    assert torch.equal(torch.get_rng_state(), random_state)
    groups = trained_groups(session)
    assert rows is not CHATS or not own_positions(groups[1, 0]["completions"][0]).all()
    start = tiny.model(kind)
    groups = {place: group for place, group in groups.items() if plain_log_ratio(session.model, start, group) < 0}
    assert groups and f"In {len(groups)} of the last 4 pairs" in message
    highest = sorted(groups, key=lambda place: -plain_ches(start, groups[place]))[:3]
    assert ", ".join(f"step {step} pair {pair} (row {groups[step, pair]['row']})" for step, pair in highest) in message
    assert str({"step": [step for step, _ in highest], "pair": [pair for _, pair in highest]}) in message
    gains = plain_gains(session.model, start, groups.values()).topk(3)
    encoder = session._loop.loader.encoder
    for gain, token in zip(gains.values.tolist(), gains.indices.tolist(), strict=True):
        assert f"{_displacement.quoted_token(encoder, token)} ({100 * gain:+.2g})" in message


def test_the_explanation_is_sought_once_and_leaves_the_run_as_it_was(request, monkeypatch):
    plain = tiny.session(tiny.model("gpt2"), loss_type=lowers_chosen)
    plain.run(4)
    request.getfixturevalue("falls_at_step_2")
    calls = []
    recent_pairs = _displacement.recent_pairs
    monkeypatch.setattr(_displacement, "recent_pairs", lambda entries: calls.append(1) or recent_pairs(entries))
    warned = tiny.session(tiny.model("gpt2"), loss_type=lowers_chosen)
    assert "CHES" in fall_warning(warned, 4) and len(calls) == 1
    assert tiny.same_weights(tiny.weights(warned.model), tiny.weights(plain.model))
    assert tiny.figures(warned.history).equals(tiny.figures(plain.history))


@pytest.mark.usefixtures("falls_at_step_2")
def test_the_warning_is_given_though_the_starting_weights_are_gone(monkeypatch):
    assert "under the starting model" in fall_warning(tiny.session(dataset=PAIRS, judge=None, loss_type="simpo"))
    monkeypatch.setattr("odpo_kit.storage._archive.Spilled.exists", lambda self: False)
    message = fall_warning(tiny.session(dataset=PAIRS, judge=None, loss_type="simpo"))
    assert re.search(r"could not be found.*starting weights", message)


@pytest.mark.usefixtures("falls_at_step_2")
def test_an_explanation_that_fails_ends_neither_the_run_nor_the_warning(monkeypatch):
    def no_room(*arguments):
        raise torch.OutOfMemoryError("No room.")

    monkeypatch.setattr(_displacement, "predict", no_room)
    session = tiny.session(loss_type=lowers_chosen)
    assert fall_warning(session, 3).endswith("could not be found. OutOfMemoryError: No room.")
    assert session.global_step == 3


def test_only_the_latest_distinct_pairs_are_looked_at(monkeypatch):
    session = tiny.session(dataset=PAIRS, judge=None, batch_size=3)
    session.run(3)
    entries = session._history.journal.entries
    assert sorted(pair.prompt.row for pair in _displacement.recent_pairs(entries)) == list(range(6))
    monkeypatch.setattr(_displacement, "_MOST_PAIRS", 3)
    assert [pair.step for pair in _displacement.recent_pairs(entries)] == [3, 3, 3]
    monkeypatch.setattr(_displacement, "_MOST_TOKENS", 1)
    assert len(_displacement.recent_pairs(entries)) == 1
