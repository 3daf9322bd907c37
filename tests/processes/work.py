"""What the processes of a launch do: python -m tests.processes.work JOB FOLDER [SHARDING ...]"""

import sys
import warnings
from pathlib import Path

import torch
from peft import LoraConfig
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from odpo_kit import BEMACallback, Callback, Probe, Session, SyncRefModelCallback
from odpo_kit.errors import JudgeError, StateError
from odpo_kit.models._shards import whole
from odpo_kit.objectives._table import OBJECTIVES
from tests import tiny
from tests.losses import baselines

ADAPTERS = {"full": None, "lora": LoraConfig(r=2, init_lora_weights=False)}


class Stream:
    """Eleven rows in batches of five: the last batch has one, so a process is left without."""

    def __iter__(self):
        return iter([*tiny.PROMPTS, "The end"])


def with_ties(prompts, completions):
    """The first batch gives three pairs, and the second a single one."""
    tied = tiny.PROMPTS[:2] + tiny.PROMPTS[5:9]
    return [0 if prompt in tied else score for prompt, score in zip(prompts, tiny.letters(completions), strict=True)]


def code():
    callbacks = [SyncRefModelCallback(ref_model_sync_steps=2), BEMACallback(update_freq=1)]
    return dict(dataset=Stream(), judge=with_ties, eval_dataset=tiny.PROMPTS[:3], callbacks=callbacks)


def moments(session):
    """Adam's first moment. After one unclipped step it is a tenth of the gradient."""
    state = session.snapshot()._state.training.learner["optimizer"]["state"]
    return torch.cat([state[index]["exp_avg"].flatten() for index in sorted(state)])


def train(folder, sharding, adapter):
    options = dict(
        batch_size=5, micro_batch_size=1, max_grad_norm=None, eval_steps=2, gradient_checkpointing=adapter == "lora"
    )
    output_dir = folder / f"{sharding}-{adapter}"
    session = tiny.session(
        str(folder / "base"),
        peft_config=ADAPTERS[adapter],
        sharding=sharding,
        output_dir=output_dir,
        **options,
        **code(),
    )
    start = session.snapshot()
    session.step()
    gradient = moments(session) * 10
    session.set(loss_type=lambda batch: batch.chosen_logps.sum(1) * torch.nan)
    session.step()  # skipped, and its gradient must not linger
    session.rewind(start)
    session.set(max_grad_norm=0.5)
    session.run(3)
    session.save_pretrained(output_dir / "export", merge_adapter=True)
    return {"gradient": gradient} | results(session)


def results(session):
    history = tiny.figures(session.history).to_dict("list")
    return {"history": history, "completions": list(session.completions.completion), "moments": moments(session)}


def resume(folder, source, sharding):
    session = Session.load(folder / source, sharding=sharding, output_dir=None, **code())
    session.run(2)
    refused = []
    for call in (session.fork, lambda: session.start(1)) if session._loop.learner.lockstep else ():
        try:
            call()
        except StateError as error:
            refused.append(str(error))
    return results(session) | {"refused": refused, "learner": type(session._loop.learner).__name__}


def go_back(folder, sharding, adapter):
    """Step 3 as it was, and as it is after replays from the start and from a checkpoint."""
    session = tiny.session(
        str(folder / "base"), peft_config=ADAPTERS[adapter], sharding=sharding, batch_size=5, **code()
    )

    def state():
        training = session.snapshot()._state.training
        return {"weights": training.weights, "reference": training.reference, "moments": moments(session)}

    session.run(3)
    states = [state()]
    for from_checkpoint in (False, True):
        if from_checkpoint:
            session.rewind(1)
            session.save(folder / f"back-{sharding}-{adapter}")
            session.run(2)
        session.run(1)
        session.rewind(3)
        states.append(state())
    return {"states": states, "events": list(session.events.name)}


def ask_why(folder, sharding):
    """What the debugging calls answer, or how they refuse."""
    session = tiny.session(str(folder / "base"), sharding=sharding, batch_size=5, learning_rate=2e-4)
    probe = Probe("The cast was", " good", against=" bad")
    session.watch("probe", probe)
    session.run(2)
    calls = {
        "follow": lambda: session.follow(probe).value,
        "blame": lambda: session.blame(probe).to_frame().share,
        "replay": lambda: session.replay(without=session.trace("e").pairs.head(1)).history.probe.dropna(),
    }
    answers = {"watch": session.history.probe.tolist(), "shifts": session.shifts("It was").change.tolist()}
    for name, call in calls.items():
        try:
            answers[name] = call().tolist()
        except StateError as error:
            answers[name] = str(error)
    return answers


def baseline_steps(sharding, micro_batch_size=1):
    """The loss and the gradient of a first step with each loss. Sharding is tried on those that are not on pairs."""
    on_pairs = {name: {"loss_type": name} for name, row in OBJECTIVES.items() if row.on_pairs}
    found = {}
    for case, own in (baselines.CASES | (on_pairs if sharding in ("auto", "none") else {})).items():
        options = dict(sharding=sharding, micro_batch_size=micro_batch_size, max_grad_norm=None, shuffle=False)
        session = tiny.session(ref_model=baselines.unlikely_reference(), batch_size=5, **own, **options)
        found[case] = (session.step().metrics["loss"], moments(session) * 10)
    return found


def look_ahead(sharding):
    """Three steps of GRPO, whose judge fails once on the last process; and the third again, after a rewind."""

    def flaky(texts, trainer_state):
        is_last = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 1
        if is_last and trainer_state.global_step == 1 and not failures:
            raise ConnectionError
        return tiny.letters(texts)

    failures = []
    session = tiny.session(judge=flaky, lookahead=1, loss_type="grpo", batch_size=3, sharding=sharding)
    while session.global_step < 3:
        try:
            session.step()
        except JudgeError:
            failures.append(session.global_step)
    first = moments(session)
    session.rewind(2)
    session.step()
    return {"failures": failures, "loss": session.history.loss.tolist(), "moments": [first, moments(session)]}


def uneven_weights():
    """Rows that divide between two processes, that do not, and that leave one with none."""
    shapes = [(4, 3), (5, 3), (1, 4), (3,), (1,), (3, 2, 2)]
    return [torch.arange(1.0, torch.Size(shape).numel() + 1).view(shape) for shape in shapes]


def gather_uneven(folder):
    module = torch.nn.Module()
    for index, weight in enumerate(uneven_weights()):
        module.register_parameter(f"weight{index}", torch.nn.Parameter(weight))
    fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    torch.save([whole(shard) for shard in module.parameters()], folder / f"uneven-{torch.distributed.get_rank()}.pt")


def refuse_full_tensor(*arguments, **options):
    raise AssertionError("full_tensor() now and then crashes a process on gloo")


def compare_engines(folder, *shardings):
    DTensor.full_tensor = refuse_full_tensor
    for sharding in shardings:
        for adapter in ADAPTERS:
            found = {
                "trained": train(folder, sharding, adapter),
                "resumed": resume(folder, f"auto-{adapter}", sharding),
                "back": go_back(folder, sharding, adapter),
                "why": ask_why(folder, sharding) if adapter == "full" else None,
                "ahead": look_ahead(sharding) if adapter == "full" else None,
                "baselines": baseline_steps(sharding) if adapter == "full" else None,
            }
            if torch.distributed.get_rank() == 0:
                torch.save(
                    found | {"processes": torch.distributed.get_world_size()}, folder / f"{sharding}-{adapter}.pt"
                )
    gather_uneven(folder)
    differ_between_processes(folder)


class KeepsOnMain(Callback):
    def state_dict(self):
        return {"main": True} if torch.distributed.get_rank() == 0 else {}


def differ_between_processes(folder):
    """What only the main process does must not decide whether the two meet."""
    with tiny.session(output_dir=folder / "differing", callbacks=[KeepsOnMain()]) as session:
        session.run(1)
        if session.is_main_process:
            session.log({"mine": 1})
        session.stop()
        session.run(0)


def run_on(folder):
    tiny.session(output_dir=folder, save_steps=2, save_total_limit=2).run(10**6)


def one_step(folder):
    session = tiny.session()
    session.step()
    if session.is_main_process:
        Path(folder, "seen.txt").write_text(
            f"{torch.distributed.get_world_size()} {type(session._loop.learner).__name__}"
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    jobs = {"compare": compare_engines, "run_on": run_on, "one_step": one_step}
    jobs[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
    torch.distributed.destroy_process_group()
