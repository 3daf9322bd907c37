"""Tiny runs to ask questions of, and the answers worked out the slow way."""

import torch
from peft import LoraConfig

from odpo_kit import Probe
from tests import tiny

PAIRS = [
    {"prompt": prompt, "chosen": chosen, "rejected": rejected, "source": 2**60 + index}
    for index, (prompt, chosen, rejected) in enumerate(
        [
            ("The movie was", " good", " bad"),
            ("The plot was", " thin", " good and far too thin"),
            ("I found it", " far too good", " early"),
            ("The music is", " the ending", " the cast"),
            ("It is", " bad", " good"),
            ("We left early because", " the plot was thin", " it was"),
        ]
    )
]
PROBE = Probe("The cast was", " good", against=" far too bad")


def lora():
    return LoraConfig(r=2, target_modules="all-linear")


def stepped(session, steps):
    for _ in range(steps):
        session.step()
    return session


def stored(steps=0, policy=None, **options):
    """A run on `PAIRS`, three to a step."""
    return stepped(tiny.session(policy, PAIRS, None, **({"batch_size": 3, "learning_rate": 2e-4} | options)), steps)


def plain_probe(session):
    """`PROBE`, through the model's own forward."""
    encode = session.tokenizer.encode
    prompt = encode("The cast was")
    good = tiny.plain_logps(session.model, prompt, encode(" good"))
    return good.sum() - tiny.plain_logps(session.model, prompt, encode(" far too bad")).sum()


def record_of(session):
    """All that a question must leave as it was."""
    session._assembly.recorder.catch_up()
    weights = torch.cat([weight.flatten() for weight in session.model.parameters()]).tolist()
    return weights, session.history.to_json(), session.events.to_json(), list(session._history.journal.entries)
