"""A real vLLM server on the loopback address, and a short way to call a sampler."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import torch

from odpo_kit.errors import StateError
from odpo_kit.models._compute import Compute
from odpo_kit.models._processes import Processes
from odpo_kit.sampling import VLLMSampler, VLLMServerSampler
from odpo_kit.sampling._drawing import Request
from odpo_kit.sampling._params import SamplingParams
from odpo_kit.sampling._vllm_client import Client
from tests import tiny

VARIABLES = dict(
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_CPU_KVCACHE_SPACE="1",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    TORCHDYNAMO_DISABLE="1",  # or the engine compiles its sampling step, for longer than these tests take
)
LONGEST = 512
PROMPTS = [[5, 6, 7], [9], list(range(10, 50))]


def in_process(kind=VLLMSampler):
    return kind(enforce_eager=True, max_model_len=LONGEST)


def shortened(url=None):
    """A user's subclass that keeps two tokens of each completion: of the server's sampler if there is a `url`."""

    class Shortened(VLLMServerSampler if url else VLLMSampler):
        def generate(self, model, prompt_ids, params, seeds):
            return [ids[:2] for ids in super().generate(model, prompt_ids, params, seeds)]

    return Shortened(url) if url else in_process(Shortened)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


class Server:
    def __init__(self, model, log):
        self.port = free_port()
        self.model, self.log, self.url, self.process = model, log, f"http://127.0.0.1:{self.port}", None

    def start(self):
        if self.process is not None and self.process.poll() is None:
            return self
        command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", self.model]
        command += f"--host 127.0.0.1 --port {self.port} --dtype float32 --enforce-eager".split()
        command += ["--max-model-len", str(LONGEST), "--hf-overrides", '{"tie_word_embeddings": false}']
        variables = dict(VLLM_SERVER_DEV_MODE="1", VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="INFO")
        with open(self.log, "a") as log:
            self.process = subprocess.Popen(
                command, env=os.environ | variables, stdout=log, stderr=log, start_new_session=True
            )
        deadline = time.monotonic() + 600
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(StateError):
                Client(self.url, 5).call("/health")
                return self
            time.sleep(0.5)
        self.kill()
        raise AssertionError(f"The server did not start:\n{self.log.read_text()[-3000:]}")

    def signal(self, number):
        os.killpg(self.process.pid, number)

    def kill(self):
        if self.process is not None:
            with suppress(ProcessLookupError):
                self.signal(signal.SIGKILL)
            self.process.wait()
            self.process = None


def draw(sampler, model, prompts=PROMPTS, *, seeds=None, processes=None, **options):
    drawing = SamplingParams(
        **(dict(temperature=0.9, top_k=50, top_p=1, max_new_tokens=6, stop_ids=frozenset()) | options)
    )
    requests = [Request(ids, seed) for ids, seed in zip(prompts, seeds or range(len(prompts)), strict=True)]
    return sampler._complete(model, requests, drawing, Compute(torch.float32), processes or Processes())


@torch.no_grad()
def gap(model, drawn, prompts=PROMPTS):
    """The largest difference between the engine's log-probs and those of the model's own forward pass."""
    return max(
        (tiny.plain_logps(model, prompt, ids) - torch.tensor(logps)).abs().max().item()
        for prompt, (ids, logps) in zip(prompts, drawn, strict=True)
    )
