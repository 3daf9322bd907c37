"""The sweep behind the Results page: `python -m tests.benchmarks.results`.

Each finished run has a record in nbs/results_runs, and is not made again. Delete that folder to start over.
"""

import copy
import random
import time
from functools import cache
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from odpo_kit import Callback, RewardModel, Session, load_prompts, sweep
from odpo_kit.evaluation import win_rate

NBS = Path(__file__).parents[2] / "nbs"
POLICY = "distilbert/distilgpt2"
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SECOND_JUDGE = "google/flan-t5-base"
STEPS = 48
EVAL_STEPS = 8
SHARED = {
    "batch_size": 8,
    "num_generations": 4,
    "max_new_tokens": 12,
    "temperature": 1.0,
    "top_k": 0,
    "learning_rate": 2e-5,
    "precision": "bfloat16",
    "shuffle": False,
    "eval_seed": 0,
}
METHODS = {
    "online DPO": {"loss_type": "sigmoid", "beta": 0.1},
    "offline DPO": {"loss_type": "sigmoid", "beta": 0.1},
    "GRPO": {"loss_type": "grpo", "beta": 0.04},
    "best-of-n": {"loss_type": "best_of_n"},
}


def prompts_in(name):
    return list(load_prompts(NBS / "recipes" / "prompts" / f"{name}.txt")["prompt"])


def remembered(reward):
    """`reward`, asked once about each text. The starting model's completions come back in every evaluation."""
    known = {}

    def scores(prompts, completions):
        asked = list(zip(prompts, completions, strict=True))
        if new := [texts for texts in dict.fromkeys(asked) if texts not in known]:
            known.update(zip(new, reward([p for p, _ in new], [c for _, c in new]), strict=True))
        return [known[texts] for texts in asked]

    return scores


@cache
def judge():
    return remembered(RewardModel(JUDGE, label="POSITIVE"))


@cache
def second_judge():
    """A reward: the log-odds that an instruction-tuned T5 calls the review positive rather than negative."""
    model = AutoModelForSeq2SeqLM.from_pretrained(SECOND_JUDGE)
    tokenizer = AutoTokenizer.from_pretrained(SECOND_JUDGE)
    (positive,), (negative,) = tokenizer(["positive", "negative"], add_special_tokens=False).input_ids

    @torch.no_grad()
    def log_odds(prompts, completions):
        questions = [f"Review: {p}{c}\nPositive or negative?" for p, c in zip(prompts, completions, strict=True)]
        start = torch.full((len(questions), 1), model.config.decoder_start_token_id)
        logits = model(**tokenizer(questions, padding=True, return_tensors="pt"), decoder_input_ids=start).logits
        return (logits[:, 0, positive] - logits[:, 0, negative]).tolist()

    return remembered(log_odds)


@cache
def start():
    model = AutoModelForCausalLM.from_pretrained(POLICY)
    model.get_input_embeddings().requires_grad_(False)  # nearly half of the weights, and of the cost
    return model


def session(dataset, reward, **options):
    return Session(copy.deepcopy(start()), dataset, reward, **SHARED, **options)


class HeldOut(Callback):
    """Measures every method alike: the judge's score and the KL along the run, and more at its end."""

    def __init__(self, began):
        self.began = began
        self.prompts = prompts_in("reviews_held_out")
        self.curve = []

    def measure(self, run):
        result = run.evaluate(self.prompts, judge(), num_generations=2)
        self.curve.append((result.metrics["eval_kl"], result.metrics["eval_score_gain"]))
        run.log({name: result.metrics[name] for name in ("eval_score", "eval_score_gain", "eval_kl", "eval_win_rate")})
        return result.to_frame()

    def on_start(self, run):
        self.measure(run)

    def on_step(self, run, metrics):
        if run.global_step % EVAL_STEPS:
            return
        texts = self.measure(run)
        if run.global_step < STEPS:
            return
        second = win_rate(second_judge(), list(texts.prompt), list(texts.reference), list(texts.policy))
        words = [word for text in texts.policy for word in text.lower().split()]
        run.log({"second_judge_gain": second.metrics["eval_score_gain"], "distinct_words": len(set(words))})
        kl, gain = np.transpose(sorted(self.curve))
        run.log({f"gain_at_kl_{at}": np.interp(at, kl, gain) for at in (1, 2, 4, 8) if at <= kl[-1]})
        run.log({"cpu_seconds": time.process_time() - self.began})
        print(run.config.loss_type, run.config.seed, list(texts.prompt + texts.policy)[:6:2], flush=True)


def make(method, seed):
    """Every method gets the same prompts in the same order, and the judge scores four completions of each."""
    held_out = HeldOut(time.process_time())
    dataset = random.Random(seed).sample(prompts_in("reviews"), STEPS * SHARED["batch_size"])
    reward = judge()
    if method == "offline DPO":
        with session(dataset, reward, seed=seed) as writer:
            dataset = writer.rank(writer.sample(dataset)).to_frame()
        reward = None
    return session(dataset, reward, seed=seed, callbacks=[held_out], **METHODS[method])


if __name__ == "__main__":
    runs = sweep(make, NBS / "results_runs", steps=STEPS, method=list(METHODS), seed=range(5))
    print(runs.table())
    raise SystemExit(bool(runs.failed))
