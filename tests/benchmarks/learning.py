"""Whether real models learn: python -m tests.benchmarks.learning [chat] [copying] [offline] [t5]"""

import sys
import time
from pathlib import Path

import pandas as pd

from odpo_kit import Session, recipes

PROMPTS = (Path(__file__).parent / "workloads" / "reviews.txt").read_text().splitlines()


def show(name, session, metrics, *keys):
    warnings = list(session.events.query("kind == 'warning'").name)
    print(name, {key: round(metrics[f"eval_{key}"], 2) for key in keys}, "warnings:", warnings, flush=True)


def chat():
    session = recipes.concise_chat()
    print(session.run(16)[["rewards/relevance", "completions/mean_length", "objective/kl"]].round(1))
    result = session.evaluate()
    show("concise_chat, 16 steps", session, result.metrics, "ref_length", "length", "win_rate", "kl")
    for row in result.to_frame().itertuples():
        print(f"{row.prompt[-1]['content']}\n    {row.policy!r}", flush=True)


def offline():
    """Pairs that the kit sampled and ranked: the best and the worst of four."""
    writer = recipes.sentiment(num_generations=4, max_new_tokens=10)
    pairs = writer.rank(writer.sample(PROMPTS[:160])).to_frame()
    writer.close()
    for loss, options in {"sigmoid": {}, "orpo": {"beta": 1.0}}.items():
        with Session(
            "distilbert/distilgpt2", pairs[:96], eval_dataset=pairs[96:], loss_type=loss, learning_rate=5e-5, **options
        ) as session:
            before = session.evaluate()
            session.run(epochs=1)
            after = session.evaluate()
            # DPO's accuracy starts at 0 by construction, so also count how often chosen is simply the likelier.
            table = {
                name: result.metrics | {"likelier": (frame.chosen_logp > frame.rejected_logp).mean()}
                for name, result in {"before": before, "after": after}.items()
                for frame in [result.to_frame()]
            }
            print(
                loss,
                pd.DataFrame(table).loc[["eval_rewards/accuracies", "likelier", "eval_pairs/used"]].round(2),
                flush=True,
            )


def t5():
    prompts = [f"Finish this film review: {line}" for line in PROMPTS]
    session = recipes.sentiment(
        model="google/flan-t5-small", dataset=prompts[64:], max_new_tokens=12, learning_rate=2e-4
    )
    session.run(10)
    show(
        "flan-t5-small, 10 steps",
        session,
        session.evaluate(prompts[:64]).metrics,
        "ref_score",
        "score",
        "win_rate",
        "win_rate_low",
        "kl",
    )


def copying():
    for loss in ("sigmoid", "grpo"):
        began = time.perf_counter()
        with recipes.copy_field(loss_type=loss) as session:
            session.run(20)
            print(loss, session.evaluate(pass_at=[1, 4]), f"{time.perf_counter() - began:.0f} s", flush=True)


PARTS = {"chat": chat, "copying": copying, "offline": offline, "t5": t5}
for part in sys.argv[1:] or PARTS:
    PARTS[part]()
