"""Short seeded runs, made by whichever odpo_kit is first on the path: `runs.py FOLDER [EARLIER_FOLDER]`.

Each run saves a checkpoint midway. With a second folder, the checkpoints in it are loaded and finished too.
Only the release's public names are used.
"""

import pickle
import sys
from pathlib import Path

import torch
from peft import LoraConfig

from odpo_kit import Rewards, Session, SyncRefModelCallback
from tests import tiny

ROWS = [{"prompt": prompt, "target": 3 + index} for index, prompt in enumerate(tiny.PROMPTS)]
CHATS = [{"prompt": [{"role": "user", "content": prompt}]} for prompt in tiny.PROMPTS]
ENDINGS = [" good", " bad, far too thin", " the final scene", "?", " music and the cast was good"]
PAIRS = [
    {"prompt": prompt, "chosen": ENDINGS[index % 5], "rejected": ENDINGS[(index + 2) % 5], "source": f"set {index % 2}"}
    for index, prompt in enumerate(tiny.PROMPTS)
]
HELD_OUT = ["The cast", "It was far", "My film"]
CODE = ("dataset", "judge", "eval_dataset", "callbacks")  # what a checkpoint cannot hold, besides a loss function


def near_target(completions, target):
    return [-abs(len(text) - length) for text, length in zip(completions, target, strict=True)]


class ByLetters:
    """A pairwise judge."""

    def judge(self, prompts, completions, shuffle_order=True, return_scores=False):
        scores = [tiny.letters(pair) for pair in completions]
        if return_scores:
            return [torch.tensor(first - second).sigmoid().item() for first, second in scores]
        return [int(second > first) for first, second in scores]


def own_loss(batch):
    chosen = (batch.chosen_logps - batch.ref_chosen_logps).sum(1) / batch.chosen_mask.sum(1)
    rejected = (batch.rejected_logps - batch.ref_rejected_logps).sum(1) / batch.rejected_mask.sum(1)
    gap = batch.chosen_scores - batch.rejected_scores
    return (batch.beta * (chosen - rejected) - gap) ** 2, {"gap": gap}


def scenarios():
    """The arguments of each run, made anew, since callbacks have state. `edit` is set before the checkpoint."""
    online = dict(dataset=tiny.PROMPTS, judge=tiny.letters)
    offline = dict(dataset=PAIRS)
    lora = dict(peft_config=LoraConfig(r=4, target_modules="all-linear"), learning_rate=1e-2)
    rewards = Rewards({"letters": tiny.letters, "near": near_target}, weights={"near": 0.1})
    sync = SyncRefModelCallback(ref_model_sync_steps=2)
    return {
        "online": dict(online, eval_dataset=HELD_OUT, eval_steps=2, edit=dict(beta=0.3, temperature=1.2)),
        "online_lora": dict(online, **lora, dataset=CHATS, missing_eos_penalty=0.5, edit=dict(batch_size=3)),
        "offline": dict(offline, eval_dataset=PAIRS[:3], eval_steps=2, label_smoothing=0.1, beta=[0.1, 0.3]),
        "offline_lora": dict(offline, **lora, sft_weight=0.5, micro_batch_size=3, edit=dict(loss_type="ipo")),
        "three_generations": dict(dataset=ROWS, judge=rewards, num_generations=3, top_p=0.9, loss_type="hinge"),
        "pairwise_judge": dict(online, judge=ByLetters(), eval_dataset=HELD_OUT, eval_steps=3),
        "orpo": dict(offline, loss_type="orpo", lr_scheduler_type="cosine", warmup_steps=2, max_steps=8),
        "simpo": dict(online, architecture="gpt2", loss_type="simpo", weight_decay=0.1, max_prompt_length=4),
        "own_loss": dict(online, loss_type=own_loss),
        "reference_sync": dict(online, callbacks=[sync]),
        "bfloat16": dict(online, precision="bfloat16"),
        "bfloat16_offline": dict(offline, precision="bfloat16"),
        "t5": dict(online, architecture="t5"),
    }


def first_half(folder, architecture="llama", edit=None, **arguments):
    defaults = dict(batch_size=4, max_new_tokens=6, learning_rate=1e-3, device="cpu", precision="float32", seed=7)
    session = Session(tiny.folder(folder / "base", architecture), **(defaults | arguments))
    session.run(2)
    if edit:
        session.set(**edit)
    session.step()
    return session


def second_half(session):
    """Three more steps, one of them stage by stage, and all that the session then shows."""
    before = tiny.weights(session.model)
    records = {}
    if session.judge is None:
        pairs = session.next_pairs()
    else:
        records["samples"] = session.sample()
        pairs = session.rank(records["samples"])
    records["pairs"] = pairs
    records["scores"] = session.score(pairs)
    records["step"] = session.update(pairs.swap(0))
    session.run(2)
    if session.ref_model is not None:
        records["comparison"] = session.compare(ROWS[:2])
    figures = {}
    if session.eval_dataset is not None:
        records["evaluation"] = session.evaluate()
        figures = dict(records["evaluation"].metrics)

    frames = {name: record.to_frame() for name, record in records.items()}
    frames |= {f"{name}.tokens": record.tokens() for name, record in records.items() if hasattr(record, "tokens")}
    frames["history"] = session.history
    frames["completions"] = session.completions
    weights = tiny.weights(session.model)
    return {
        "frames": frames,
        "figures": figures,
        "weights": weights,
        "reference": {} if session.ref_model is None else tiny.weights(session.ref_model),
        "moved": max((weights[name] - before[name]).abs().max().item() for name in weights),
    }


def resumed(checkpoint, arguments):
    code = {name: value for name, value in arguments.items() if name in CODE or callable(value)}
    with Session.load(checkpoint, **code) as session:
        return second_half(session)


def main(folder, earlier=None):
    results = {"straight": {}, "resumed": {}}
    for name, arguments in scenarios().items():
        with first_half(folder / name, **arguments) as session:
            session.save(folder / name / "midway")
            results["straight"][name] = second_half(session)
    if earlier:
        for name, arguments in scenarios().items():
            results["resumed"][name] = resumed(earlier / name / "midway", arguments)
    results["files"] = [module.__file__ for name, module in sys.modules.items() if name.split(".")[0] == "odpo_kit"]
    (folder / "results.pickle").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
