"""A randomly initialised Llama of 1.2B weights on one GPU, beside the release and TRL. Nothing is downloaded."""

import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from statistics import median

import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, LlamaConfig

from tests import tiny
from tests.benchmarks.sides import SHARED, Stopwatch, chats
from tests.benchmarks.turns import ROOT, release_folder

STEPS, BATCH, NEW_TOKENS = 4, 32, 64
SHAPE = dict(
    hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, num_attention_heads=32, num_key_value_heads=8
)


def measure(side, lora):
    settings = LlamaConfig(
        vocab_size=128256, tie_word_embeddings=True, bos_token_id=0, eos_token_id=1, pad_token_id=2, **SHAPE
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16 if lora else torch.float32)
    tokenizer = tiny.tokenizer()
    rows = [{"prompt": prompt} for prompt in chats(system=True)]
    adapter = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM") if lora else None
    options = SHARED | dict(max_new_tokens=NEW_TOKENS, max_length=1024, learning_rate=1e-6)

    def reward(completion_ids, **_):
        return [float(sum(ids) % 1000) for ids in completion_ids]

    if side != "trl":
        from odpo_kit import Session
        from odpo_kit.sampling import TorchSampler

        if side == "compiled":
            warnings.filterwarnings("error", "The compiled")  # or the plain step would be timed
            options["sampler"] = TorchSampler(compile=True)
        session = Session(model, rows, reward, tokenizer=tokenizer, peft_config=adapter, batch_size=BATCH, **options)
        log = []
        for _ in range(STEPS):
            began = time.perf_counter()
            metrics = session.step().metrics
            torch.cuda.synchronize()
            log.append(metrics | {"seconds": time.perf_counter() - began})
    else:
        from datasets import Dataset
        from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer

        tokenizer.padding_side = "left"
        passes = 2 if lora else 4  # the fewest with which TRL fits in 80 GB
        options |= dict(
            per_device_train_batch_size=BATCH // passes,
            gradient_accumulation_steps=passes,
            bf16=True,
            gradient_checkpointing=False,
        )
        with tempfile.TemporaryDirectory() as folder:
            arguments = OnlineDPOConfig(
                folder, max_steps=STEPS, logging_steps=1, save_strategy="no", report_to=[], **options
            )
            given = dict(train_dataset=Dataset.from_list(rows), processing_class=tokenizer, peft_config=adapter)
            OnlineDPOTrainer(
                model, reward_funcs=reward, args=arguments, callbacks=[watch := Stopwatch(None)], **given
            ).train()
        log = watch.log
    figures = {
        name: round(median(row[name] for row in log[1:]), 2) for name in log[0] if name.startswith(("seconds", "time/"))
    }
    figures["first step"] = round(log[0]["seconds"], 1)
    return figures | {"first loss": round(log[0]["loss"], 6), "GB": round(torch.cuda.max_memory_allocated() / 1e9, 1)}


if __name__ == "__main__" and sys.argv[1:]:
    print("\n" + json.dumps(measure(sys.argv[1], sys.argv[2] == "lora")))
elif __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, bfloat16; {BATCH} × 2 × {NEW_TOKENS} tokens")
    for kind in ("full", "lora"):
        for side in ("kit", "compiled", "release", "trl"):
            home = release_folder().name if side == "release" else ROOT
            command = [sys.executable, "-P", "-m", "tests.benchmarks.gpu", side, kind]
            environment = os.environ | {"PYTHONPATH": f"{home}{os.pathsep}{ROOT}"}
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
            print(kind, side, done.stdout.splitlines()[-1] if done.returncode == 0 else done.stderr[-1500:], flush=True)
