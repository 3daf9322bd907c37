"""From sampled pairs to a reward model and a run against it: python -m tests.benchmarks.reward_model

It also turns a tenth of the labels, to see whether `audit` finds them.
"""

import numpy as np
import pandas as pd

from odpo_kit import Session, load_prompts, recipes, train_reward_model


def sampled_pairs():
    """The best and the worst of four reviews by distilgpt2, for training and held out."""
    with recipes.sentiment(num_generations=4, max_new_tokens=12) as writer:
        training = writer.rank(writer.sample(load_prompts(recipes._prompts("reviews"))))
        held_out = writer.rank(writer.sample(list(load_prompts(writer.eval_dataset)) * 2))
        return training.to_frame(), held_out.to_frame(), writer.judge


def reward_model(training, held_out, classifier):
    judge = train_reward_model("distilbert/distilbert-base-uncased", training, eval_dataset=held_out, disable_tqdm=True)
    print(len(training), len(held_out), {name: round(value, 3) for name, value in judge.metrics.items()}, flush=True)
    with recipes.sentiment(judge=judge, max_new_tokens=12) as session:
        session.run(20)
        print("By SST-2:", session.evaluate(judge=classifier), flush=True)


def turned_labels(training):
    pairs = pd.DataFrame(training[["prompt", "chosen", "rejected"]])
    pairs["turned"] = np.random.default_rng(0).permutation(len(pairs)) < len(pairs) // 10
    pairs.loc[pairs.turned, ["chosen", "rejected"]] = pairs.loc[pairs.turned, ["rejected", "chosen"]].to_numpy()
    with Session("distilbert/distilgpt2", pairs, batch_size=16, learning_rate=2e-5) as session:
        for epochs in (0, 1):
            if epochs:
                session.run(epochs=epochs)
            found = session.audit()
            ranks = np.greater.outer(found.doubt[found.turned].to_numpy(), found.doubt[~found.turned].to_numpy())
            print(f"After {epochs} epochs: AUC {ranks.mean():.3f}.", found.attrs["note"], flush=True)


if __name__ == "__main__":
    training, held_out, classifier = sampled_pairs()
    reward_model(training, held_out, classifier)
    turned_labels(training)
