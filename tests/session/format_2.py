"""The runs in stored/format-2, which every later version must open. They are never written again.

Between them they hold every kind of journal entry, a past loss, a spilled state and a sealed segment.
"""

import json
import sys
from pathlib import Path

from peft import LoraConfig

from odpo_kit.storage import _segments
from tests import tiny
from tests.session import format_1
from tests.session.format_1 import probe


def first_loss(batch):
    return (batch.rejected_logps.sum(1) - batch.chosen_logps.sum(1)).tanh()


def code(folder, name):
    return format_1.code(folder, name) | {"past_losses": {"first_loss": first_loss}}


if __name__ == "__main__":
    _segments._STEPS = 3
    folder = Path(sys.argv[1])
    base = tiny.folder(folder / "base", hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    for name, adapter in (("full", None), ("adapter", LoraConfig(r=2))):
        arguments = {key: value for key, value in format_1.code(folder, name).items() if key != "model"}
        options = dict(output_dir=folder / name, batch_size=2, learning_rate=0.03, beta=0.2, loss_type=first_loss)
        session = tiny.session(base, peft_config=adapter, **options, **arguments)
        probes = {}
        for step in range(1, 5):
            session.step()
            if step == 1:
                session.set(loss_type="sigmoid")
            if step == 3:
                next(weight for weight in session.model.parameters() if weight.requires_grad).data += 0.05
            if step == 2:
                session.rewind(session.snapshot())
            probes[step] = probe(session.fork())
        session.save()
        expected = {"losses": list(session.history.loss), "completions": len(session.completions), "probes": probes}
        (folder / f"{name}.json").write_text(json.dumps(expected))
