"""One side of one comparison, in a process of its own. Prints its measurements as JSON.

python -m tests.benchmarks.sides '{"side": "kit", "workload": "reviews", "steps": 5}'
"""

import json
import math
import os
import resource
import sys
import tempfile
import time
import warnings
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    TrainerCallback,
)

HERE = Path(__file__).parent / "workloads"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARED = dict(temperature=0.9, top_k=50, beta=0.1, max_grad_norm=1.0, lr_scheduler_type="constant")


def positive():
    """The same function for both sides, so that neither gains by its own way of calling a reward model."""
    model = AutoModelForSequenceClassification.from_pretrained(CLASSIFIER)
    tokenizer = AutoTokenizer.from_pretrained(CLASSIFIER)

    @torch.no_grad()
    def reward(prompts, completions, **_):
        texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        logits = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits
        return (logits[:, 1] - logits[:, 0]).tolist()

    return reward


def shortness(completions, **_):
    return [-float(len(completion[0]["content"])) for completion in completions]


def chats(system):
    desk = json.loads((HERE / "help_desk.json").read_text())
    opening = [{"role": "system", "content": desk["system"]}] * system
    return [[*opening, {"role": "user", "content": question}] for question in desk["questions"]]


def chat_pairs():
    """Stored pairs with the help desk's prompts. Only their lengths matter here: some 20 to 70 tokens an answer."""
    lines = (HERE / "reviews.txt").read_text().splitlines()

    def answer(start, count):
        return [{"role": "assistant", "content": " fine. ".join(lines[start : start + count]) + " fine."}]

    return [
        {"prompt": prompt, "chosen": answer(n, 2 + n % 3), "rejected": answer(n + 7, 3 + n % 4)}
        for n, prompt in enumerate(chats(system=True))
    ]


def random_qwen():
    """A Qwen3.5 of 100M weights with SmolLM2's vocabulary. Three layers in four have linear attention."""
    shape = dict(hidden_size=512, intermediate_size=1792, num_hidden_layers=12, vocab_size=49152, eos_token_id=2)
    shape |= dict(num_attention_heads=8, num_key_value_heads=2, head_dim=64)
    shape |= dict(linear_num_key_heads=8, linear_num_value_heads=16, linear_key_head_dim=64, linear_value_head_dim=64)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **shape))


def workload(name):
    """The model or its id, the rows, the reward and the options."""
    if name == "reviews":
        rows = [{"prompt": line} for line in (HERE / "reviews.txt").read_text().splitlines()]
        return "distilbert/distilgpt2", rows, positive(), dict(max_new_tokens=24, learning_rate=2e-5)
    if name in ("dpo", "orpo"):
        return CHAT_MODEL, chat_pairs(), None, dict(learning_rate=5e-6)
    rows = [{"prompt": prompt} for prompt in chats(system=name in ("chat", "padded"))]
    options = dict(max_new_tokens=256 if name == "long answers" else 64, learning_rate=5e-6)
    if name == "padded":
        return random_qwen(), rows, shortness, options | dict(tokenizer=CHAT_MODEL)
    if name == "groups":
        options |= dict(num_generations=8, temperature=1.0, top_k=0, beta=0.0)
    return CHAT_MODEL, rows, shortness, options


def sleeping(reward, seconds):
    """`reward` after a wait for a network. With None, a reward that costs nothing here."""

    def slow(prompts, completions, **_):
        time.sleep(seconds)
        return reward(prompts, completions) if reward else [-float(len(text)) for text in completions]

    return slow


def stop_the_clock_with_the_process():
    """Leave out of every timing, the kit's own too, the time in which another side has its turn."""
    if file := os.environ.get("STOPPED_FOR"):
        stopped_for = np.memmap(file, float, "r")
        clock = time.perf_counter
        time.perf_counter = lambda: clock() - float(stopped_for[0])


def wait_for_the_others():
    """All sides begin each step together."""
    if os.environ.get("STOPPED_FOR"):
        print("\nready", flush=True)
        sys.stdin.readline()


def reached(rewards, target):
    return target is not None and len(rewards) >= 5 and fmean(rewards[-5:]) >= target


def kit(name, steps, seed, precision, target, batch_size, at_least=0, sleep=None, compile=False, **more):
    from odpo_kit import Session
    from odpo_kit.sampling import TorchSampler

    model, rows, reward, options = workload(name)
    options = SHARED | options | more | dict(seed=seed, precision=precision, batch_size=batch_size, device="cpu")
    if compile:
        warnings.filterwarnings("error", "The compiled|compile=True")  # or the plain step would be timed
        options["sampler"] = TorchSampler(compile=True)
    if sleep is not None:
        reward = sleeping(None if options.pop("remote") else reward, sleep)
    loss_type = {"orpo": "orpo", "groups": "grpo"}.get(name, "sigmoid")
    session = Session(model, rows, reward, loss_type=loss_type, **options)
    log, hit = [], False
    while len(log) < steps and not (hit and len(log) >= at_least):
        wait_for_the_others()
        began = time.perf_counter()
        log.append(session.step().metrics | {"seconds": time.perf_counter() - began})
        hit = hit or reached([row.get("objective/scores") for row in log], target)
    models = [model for model in (session.model, session.ref_model) if model is not None]
    return log, {"models": len(models), "package": sys.modules["odpo_kit"].__file__, "flops": flops(session)}


def flops(session):
    """Arithmetic of the linear layers in an online update, with shared starts counted once."""
    from odpo_kit.models._tree import Tree

    if session.judge is None:
        return None
    frame = session.sample(max_new_tokens=1).to_frame()
    shared = len(Tree.of(list(frame.prompt_ids)).tokens)
    written = len(frame) * session.history["completions/mean_length"].mean()
    head = session.model.get_output_embeddings().weight.numel()
    body = sum(weight.numel() for weight in session.model.parameters() if weight.ndim == 2) - head
    passes = 3 + (session.ref_model is not None)  # forward, and backward twice that
    return 2 * passes * (body * (shared + written) + head * written)


def long_prompt(tokens, padded=False):
    """One step on one prompt of that many tokens, with a Llama of width 32."""
    from tests import tiny

    model = tiny.model(max_position_embeddings=2**16)
    if padded:  # a subclass may compute anything, so it is given to its own forward
        model = type("OwnLlama", (type(model),), {})(model.config)
    session = tiny.session(model, ["~" * tokens], batch_size=1, max_length=2**16, precision="auto")
    began = time.perf_counter()
    step = session.step()
    assert len(step.samples.to_frame().prompt_ids[0]) == tokens and step.metrics["grad_norm"] > 0
    return [{"seconds": time.perf_counter() - began}], {"package": sys.modules["odpo_kit"].__file__}


class Stopwatch(TrainerCallback):
    def __init__(self, target=None, give_up=math.inf):
        self.log, self.target, self.give_up = [], target, give_up

    def on_step_begin(self, args, state, control, **_):
        wait_for_the_others()
        self.began = time.perf_counter()

    def on_step_end(self, args, state, control, **_):
        self.log.append({"seconds": time.perf_counter() - self.began})

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            self.log[-1] |= logs
            control.should_training_stop |= reached([row.get("objective/scores") for row in self.log], self.target)
            control.should_training_stop |= sum(row["seconds"] for row in self.log) > self.give_up


def trl(name, steps, seed, precision, target, batch_size, give_up=math.inf):
    from datasets import Dataset

    model_id, rows, reward, options = workload(name)
    model = model_id if name == "padded" else AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(
        options.pop("tokenizer", model_id), padding_side="left" if reward else "right"
    )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    options |= dict(
        use_cpu=True, bf16=precision == "bfloat16", gradient_checkpointing=False, seed=seed, max_steps=steps
    )
    options |= dict(per_device_train_batch_size=batch_size, logging_steps=1, save_strategy="no", report_to=[])
    offline = {key: SHARED[key] for key in ("beta", "max_grad_norm", "lr_scheduler_type")}
    options = (SHARED if reward else offline) | options
    watch = Stopwatch(target, give_up)
    shared = dict(train_dataset=Dataset.from_list(rows), processing_class=tokenizer, callbacks=[watch])
    with tempfile.TemporaryDirectory() as folder:
        if name == "dpo":
            from trl import DPOConfig, DPOTrainer

            reference = AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
            trainer = DPOTrainer(model, reference, args=DPOConfig(folder, **options), **shared)
        elif name == "orpo":
            from trl.experimental.orpo import ORPOConfig, ORPOTrainer

            trainer = ORPOTrainer(model, args=ORPOConfig(folder, **options), **shared)
        elif name == "groups":
            from trl import GRPOConfig, GRPOTrainer

            options["per_device_train_batch_size"] *= options["num_generations"]  # it counts completions
            options["max_completion_length"] = options.pop("max_new_tokens")
            trainer = GRPOTrainer(model, reward_funcs=reward, args=GRPOConfig(folder, **options), **shared)
        else:
            from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer

            trainer = OnlineDPOTrainer(model, reward_funcs=reward, args=OnlineDPOConfig(folder, **options), **shared)
        trainer.train()
    return watch.log, {}


def main(side, workload, steps, seed=0, precision="float32", target=None, batch_size=None, **options):
    if workload == "long prompt":
        log, more = long_prompt(**options)
    else:
        run = trl if side == "trl" else kit
        batch_size = batch_size or {"long answers": 4, "groups": 2}.get(workload, 8)
        log, more = run(workload, steps, seed, precision, target, batch_size, **options)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print("\n" + json.dumps({"log": log, "gigabytes": peak / 1e9} | more))


if __name__ == "__main__":
    stop_the_clock_with_the_process()
    main(**json.loads(sys.argv[1]))
