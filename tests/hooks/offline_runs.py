"""Log through the real wandb and comet_ml clients. test_offline_clients.py runs this and reads what they wrote."""

import json
import socket
import sys
import warnings
from pathlib import Path


def stay_offline(event, arguments):
    connects = event == "socket.connect" and arguments[0].family != socket.AF_UNIX
    if connects and arguments[1][0] not in ("127.0.0.1", "::1", "localhost"):
        raise ConnectionRefusedError("These tests are offline.")


sys.addaudithook(stay_offline)

import pandas as pd  # noqa: E402

from odpo_kit import Session  # noqa: E402
from odpo_kit.callbacks import LogCompletionsCallback, WinRateCallback  # noqa: E402
from odpo_kit.errors import OdpoWarning  # noqa: E402
from odpo_kit.hooks._trackers import Trackers  # noqa: E402
from tests import tiny, trainers  # noqa: E402

BOTH = ["wandb", "comet_ml"]


def side_by_side():
    first, second = (Trackers(BOTH, output_dir=None, config={"beta": beta}) for beta in (0.1, 0.2))
    for step in (1, 2):
        first.log({"loss": step / 4}, step)
        second.log({"loss": -step / 4}, step)
    first.log({"loss": 8.0}, 1)  # as after a rewind
    chat = [{"role": "user", "content": "=1+1"}]
    first.log_table("notes", pd.DataFrame({"prompt": [chat, "<b>"], "score": [0.5, None]}), 1)
    first.close()
    second.log({"loss": -0.75}, 3)
    second.close()
    again = Trackers(BOTH, output_dir=None, config={}, run_ids=json.loads(json.dumps(second.run_ids())))
    again.log({"loss": -1.0}, 4)
    again.close()
    assert first.urls() == {}
    return {"first": first.run_ids(), "second": second.run_ids()}


def session(folder):
    def arguments():
        callbacks = [WinRateCallback(trainers.Fixed()), LogCompletionsCallback()]
        return dict(dataset=tiny.PROMPTS, judge=tiny.letters, eval_dataset=trainers.HELD_OUT, callbacks=callbacks)

    with tiny.session(**arguments(), eval_steps=2, output_dir=folder / "session", report_to=BOTH) as first:
        first.run(2)
    with Session.load(folder / "session", **(given := arguments())) as loaded:
        loaded.run(2)
    ids = json.loads((folder / "session" / "checkpoint-2" / "state.json").read_text())["trackers"]
    return {"session": ids, "session tables": [callback.table.to_dict("records") for callback in given["callbacks"]]}


def trainer(folder):
    import comet_ml
    import wandb

    callbacks = [WinRateCallback(trainers.Fixed(), None, trainers.SHORT), LogCompletionsCallback(None, trainers.SHORT)]
    trainers.plain(folder / "trainer", callbacks=callbacks, report_to=BOTH).train()
    ids = {"wandb": {"id": wandb.run.id}, "comet_ml": {"id": comet_ml.get_running_experiment().get_key()}}
    wandb.finish()
    comet_ml.end()
    return {"trainer": ids, "trainer tables": [callback.table.to_dict("records") for callback in callbacks]}


if __name__ == "__main__":
    warnings.simplefilter("error", OdpoWarning)
    warnings.filterwarnings("ignore", "The prompts are strings")  # the tiny tokenizer has a chat template
    root = Path(sys.argv[1])
    (root / "runs.json").write_text(json.dumps(side_by_side() | session(root) | trainer(root)))
