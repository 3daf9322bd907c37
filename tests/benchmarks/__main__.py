"""This kit beside its release and TRL, on the CPU: python -m tests.benchmarks [PART ...]

The parts are named at the end of this file. nbs/reference/performance.qmd has the workloads and the method.
"""

import sys
import time
from statistics import fmean

import torch

from odpo_kit.models._hardware import dtype_name, pick_dtype
from odpo_kit.models._linear import product
from tests.benchmarks.sides import reached
from tests.benchmarks.turns import in_turns, typical

PATIENCE = 3.3  # TRL is stopped after this many times the mean time that the kit took to the target
AUTO = dtype_name(pick_dtype("auto", torch.device("cpu")))
TRL_STEPS = 3
AUTO_STEPS = {"reviews": 12, "short chat": 7, "chat": 6, "long answers": 4}


def spec(side, workload, steps, **options):
    return dict(side=side, workload=workload, steps=steps, **options)


def measure(side, workload, steps, **options):
    return in_turns(spec(side, workload, steps, **options))[0]


def peak_rate(precision):
    """Operations a second in the fastest of some large matrix products, by either of torch's libraries."""
    square = torch.randn(2048, 2048).to(getattr(torch, precision))
    best = float("inf")
    for multiply in [torch.mm, product] * 12:
        began = time.perf_counter()
        multiply(square, square)
        best = min(best, time.perf_counter() - began)
    return 2 * 2048**3 / best


def stages(result):
    names = [name for name in ("time/sample", "time/judge", "time/update") if name in result["log"][-1]]
    return "".join(f", {name[5:]} {typical(result, name):.2f}" for name in names)


def side_by_side(workload, steps, precision, others=("release", "trl")):
    specs = [spec(side, workload, TRL_STEPS if side == "trl" else steps, precision=precision) for side in others]
    ours, *theirs = in_turns(spec("kit", workload, steps, precision=precision), *specs)
    print(f"{workload}, {precision}: {typical(ours):.2f} s{stages(ours)}; {ours['gigabytes']:.2f} GB")
    if ours["flops"] and workload != "padded":
        print(f"  the update does {ours['flops'] / typical(ours, 'time/update') / 1e9:.0f} GFLOPS")
    for side, other in zip(others, theirs, strict=True):
        same_steps = ours | {"log": ours["log"][: len(other["log"])]}
        speed = typical(other) / typical(same_steps)
        print(f"  {side}: {typical(other):.2f} s{stages(other)}; {other['gigabytes']:.2f} GB")
        print(f"  the kit is {speed:.2f}× as fast, in {ours['gigabytes'] / other['gigabytes']:.2f} of the memory")
        if side == "release":
            print(f"  sampling: {typical(other, 'time/sample') / typical(ours, 'time/sample'):.2f}× as fast")
    sys.stdout.flush()


def best():
    for workload, count in AUTO_STEPS.items():
        side_by_side(workload, count, AUTO)


def steps():
    for workload, count in (("reviews", 6), ("short chat", 4), ("chat", 4)):
        side_by_side(workload, count, "float32")


def padded():
    side_by_side("padded", 4, AUTO)


def groups():
    side_by_side("groups", 4, AUTO, others=["trl"])


def offline():
    for loss in ("dpo", "orpo"):
        side_by_side(loss, 4, "float32", others=["trl"])


def judge_that_sleeps(remote):
    """Not in turns: a judge that looks ahead would go on while the other side works."""
    options = dict(precision=AUTO, remote=remote)
    sleep = typical(measure("kit", "reviews", 7, sleep=0, **options))
    waiting, ahead = (measure("kit", "reviews", 12, sleep=sleep, lookahead=lag, **options) for lag in (0, 1))
    print(
        f"a judge that sleeps {sleep:.2f} s: a step takes {typical(waiting):.2f} s, and {typical(ahead):.2f} s with "
        f"lookahead=1, which is {typical(ahead) / typical(waiting):.2f} of it",
        flush=True,
    )


def slow_judge():
    judge_that_sleeps(remote=True)


def slow_classifier():
    judge_that_sleeps(remote=False)


def staleness():
    """What learning from the samples of one step ago costs."""
    for seed in range(2):
        for lag in (0, 1):
            log = measure("kit", "reviews", 15, precision=AUTO, seed=seed, lookahead=lag)["log"]
            means = [fmean(row["objective/scores"] for row in log[start : start + 5]) for start in range(0, 15, 5)]
            print(f"seed {seed}, lookahead={lag}: reward by five steps", *(f"{mean:.1f}" for mean in means), flush=True)


def long_prompts():
    for side, tokens, is_padded in [
        ("kit", 16, False),
        ("kit", 8192, False),
        ("kit", 8192, True),
        ("release", 8192, False),
        ("kit", 32000, False),
    ]:
        result = measure(side, "long prompt", 1, tokens=tokens, padded=is_padded)
        name = f"{side}, one prompt of {tokens:,} tokens{', padded' if is_padded else ''}"
        print(f"{name}: {result['log'][0]['seconds']:.1f} s, {result['gigabytes']:.3f} GB", flush=True)


def compiled():
    plain, fast = in_turns(*(spec("kit", "short chat", 6, precision=AUTO, compile=on) for on in (False, True)))
    print(
        f"sampling on short chat: {typical(plain, 'time/sample'):.2f} s, and {typical(fast, 'time/sample'):.2f} s "
        f"compiled, after {fast['log'][0]['time/sample']:.0f} s for the first batch",
        flush=True,
    )


def to_target(side, seed, **options):
    """Seconds until the mean reward of five steps is 6, and whether it got there."""
    log = measure(side, "reviews", 100, seed=seed, target=6, **options)["log"]
    rewards = [row["objective/scores"] for row in log]
    hit = next((count for count in range(len(log) + 1) if reached(rewards[:count], 6)), None)
    seconds, kl = sum(row["seconds"] for row in log[:hit]), fmean(row["objective/kl"] for row in log[:hit][-5:])
    outcome = f"reward 6 at step {hit}" if hit else f"stopped at step {len(log)}, reward {fmean(rewards[-5:]):.1f}"
    late = f"; reward of steps 26 to 30: {fmean(rewards[25:30]):.2f}" if side == "kit" else ""
    print(f"seed {seed}, {side}: {outcome}, {seconds:.0f} s, KL {kl:.1f}{late}", flush=True)
    return seconds, hit is not None


def target():
    ours = [to_target("kit", seed, at_least=30) for seed in range(3)]
    total = sum(seconds for seconds, _ in ours)
    theirs = [to_target("trl", seed, give_up=PATIENCE * total / 3) for seed in range(3)]
    bound = "" if all(there for _, there in theirs) else "less than "
    ratio = f"{bound}{total / sum(seconds for seconds, _ in theirs):.2f} of TRL's"
    print("time to a reward of 6:", ratio if all(there for _, there in ours) else "not reached")


def scale():
    small, large = (measure("kit", "reviews", count, batch_size=size) for count, size in ((5, 8), (3, 80)))
    print(
        f"ten times the batch: {typical(large) / typical(small):.1f}× the time, "
        f"{large['gigabytes']:.2f} GB against {small['gigabytes']:.2f} GB",
        flush=True,
    )
    from datasets import Dataset

    from odpo_kit import Session
    from tests.benchmarks.sides import workload

    model, rows, reward, options = workload("reviews")
    prompts = [row["prompt"] for row in rows]
    million = (prompts * 2000)[: 10**6]
    datasets = {
        "warm-up": prompts,
        "512": prompts,
        "a list of 1,000,000": million,
        "a Dataset of 1,000,000": Dataset.from_dict({"prompt": million}),
    }
    for name, data in datasets.items():
        began = time.perf_counter()
        Session(model, data, reward, precision="float32", device="cpu", **options).step()
        print(f"from Session(...) to the first step, {name}: {time.perf_counter() - began:.1f} s", flush=True)


print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, precision='auto' is {AUTO}")
print(f"a large product in {AUTO} does up to {peak_rate(AUTO) / 1e9:.0f} GFLOPS", flush=True)
PARTS = [best, padded, groups, slow_judge, slow_classifier, staleness, long_prompts, compiled]
PARTS += [steps, offline, scale, target]
BY_NAME = {part.__name__: part for part in PARTS}
for name in sys.argv[1:] or BY_NAME:
    if name in AUTO_STEPS:
        side_by_side(name, AUTO_STEPS[name], AUTO)
    else:
        BY_NAME[name]()
