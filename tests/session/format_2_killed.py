"""The runs in stored/format-2/killed-*, which every later version must resume. They are never written again.

One died before its first checkpoint, with the verdicts of its next step. The other died after one, with an edit and
with the reference's log-probs in pieces. Run it in a copy of stored/format-2.
"""

import json
from pathlib import Path

from odpo_kit.storage import _segments
from tests import tiny
from tests.session import runs
from tests.session.format_1 import probe

RUNS = {"killed-early": {}, "killed-late": dict(dataset=runs.PAIRS, judge=None, save_steps=2)}


def script(folder, name):
    options = dict(output_dir=folder / name, batch_size=2, learning_rate=0.03, resume=True)
    return tiny.session(str(folder / "base"), **options, **RUNS[name])


if __name__ == "__main__":
    _segments._PAIRS = 3
    for name in RUNS:
        session = script(Path(), name)
        for _ in range(3):
            session.step()
        session.set(beta=0.2)
        session.next_pairs()
        expected = {"losses": list(session.history.loss), "probe": probe(session.fork())}
        Path(f"{name}.json").write_text(json.dumps(expected))
