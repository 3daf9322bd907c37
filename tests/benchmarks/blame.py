"""What `follow` and `blame` cost, and whether a blame holds up in a replay.

python -m tests.benchmarks.blame cost full|lora auto|float32 [steps]
python -m tests.benchmarks.blame planted|online full|lora [seed ...]
"""

import resource
import sys
import tempfile
from pathlib import Path

import pandas as pd
from peft import LoraConfig

from odpo_kit import Probe, Session, recipes
from tests.benchmarks.journal import seconds
from tests.benchmarks.sides import SHARED, workload

DRINKS = ["coffee", "tea", "juice", "milk", "beer", "soda", "cocoa", "cider"]
HARDWARE = ["nails", "screws", "bolts", "hinges", "pliers", "rivets", "washers", "clamps"]
ERRANDS = ["She asked for", "He paid for the", "We ran out of", "They brought us"]
# Other drinks and other hardware, with no word of the planted pairs.
THIRST = Probe("I would like some", [" wine", " lemonade", " water"], against=[" hammers", " wrenches", " drills"])
PRAISE = Probe("The plot was", " beautiful and wonderful", against=" bad and boring")


def adapter(weights):
    return (
        {"peft_config": LoraConfig(r=8, target_modules="all-linear"), "learning_rate": 1e-3}
        if weights == "lora"
        else {}
    )


def peak_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def cost(weights, precision, steps="25"):
    model, rows, reward, options = workload("reviews")
    session = Session(model, rows, reward, device="cpu", precision=precision, **SHARED, **(options | adapter(weights)))
    for _ in range(int(steps)):
        session.step()
    updates = session.history["time/update"].sum()
    training_peak = peak_gigabytes()
    following, _ = seconds(lambda: session.follow(PRAISE))
    blaming, blame = seconds(lambda: session.blame(PRAISE))
    print(
        f"{weights}, {precision}, {steps} steps: updates {updates:.1f} s; follow {following / updates:.2f}×, "
        f"blame {blaming / updates:.2f}×; peak {peak_gigabytes():.2f} GB against {training_peak:.2f}, "
        f"{peak_gigabytes() / training_peak:.2f}×; change {blame.change:+.2f}, residual {blame.residual:+.3f}"
    )


def review_pairs():
    """120 pairs of distilgpt2's own reviews, ranked by the sentiment classifier."""
    kept = Path(tempfile.gettempdir(), "odpo-benchmark-review-pairs.json")
    if not kept.exists():
        with recipes.sentiment(batch_size=128, max_new_tokens=12, loss_type="simpo") as session:
            session.next_pairs().to_frame()[["prompt", "chosen", "rejected"]].head(120).to_json(kept, orient="records")
    return pd.read_json(kept).to_dict("records")


def shopping_list(items, first):
    return " " + ", ".join((items * 2)[first : first + 5])


def planted_run(weights, seed):
    """128 stored pairs, of which the first eight prefer drinks to hardware."""
    pairs = [
        {"prompt": prompt, "chosen": shopping_list(DRINKS, index), "rejected": shopping_list(HARDWARE, index)}
        for index, prompt in enumerate(ERRANDS * 2)
    ]
    options = {"learning_rate": 2e-5} | adapter(weights)
    return Session("distilbert/distilgpt2", pairs + review_pairs(), batch_size=8, seed=seed, **options), THIRST


def online_run(weights, seed):
    return recipes.sentiment(batch_size=8, seed=seed, **adapter(weights)), PRAISE


def proof(make, weights, seed):
    session, probe = make(weights, seed)
    session.watch("probe", probe)  # which a replay goes on with
    for _ in range(16):
        session.step()
    blame = session.blame(probe)
    top = blame.top(round(0.06 * len(blame)))

    def undone(without):
        with session.replay(without=without) as replayed:
            value = replayed.history["probe"].iloc[-1]
        return (blame.curve.value.iloc[-1] - value) / blame.change

    by_chance = [undone(blame.top(len(blame)).sample(len(top), random_state=draw)) for draw in range(5)]
    planted = f", {(top.row < 8).sum()} planted" if make is planted_run else ""
    print(
        f"{make.__name__}, {weights}, seed {seed}: change {blame.change:+.2f}, "
        f"residual {blame.residual / blame.change:+.1%}; without the top {len(top)}{planted}: "
        f"{undone(top):.0%} undone, {top.share.sum() / blame.change:.0%} by shares; "
        f"without random ones: {min(by_chance):.0%} to {max(by_chance):.0%}",
        flush=True,
    )
    session.close()


def main(job, weights, *rest):
    if job == "cost":
        cost(weights, *rest)
        return
    for seed in rest or range(3):
        proof({"planted": planted_run, "online": online_run}[job], weights, int(seed))


if __name__ == "__main__":
    main(*sys.argv[1:])
