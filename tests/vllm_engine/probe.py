"""Samples with vLLM alone, so that a CPU which lacks an instruction of its kernels shows before any test runs."""

import os
import tempfile

from tests.vllm_engine import engines, policies

if __name__ == "__main__":
    os.environ.update(engines.VARIABLES, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR")
    import vllm

    with tempfile.TemporaryDirectory() as folder:
        policies.policy().save_pretrained(folder)
        options = dict(dtype="float32", enforce_eager=True, max_model_len=engines.LONGEST, skip_tokenizer_init=True)
        llm = vllm.LLM(folder, distributed_executor_backend="uni", **options)
        llm.generate([{"prompt_token_ids": [5, 6, 7]}], vllm.SamplingParams(detokenize=False), use_tqdm=False)
