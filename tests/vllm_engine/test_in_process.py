import asyncio
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from odpo_kit.errors import ConfigError, ModelError, StateError
from odpo_kit.sampling import TorchSampler, VLLMSampler, _engine_weights
from odpo_kit.sampling._vllm_sampler import _SLOT
from tests import tiny
from tests.vllm_engine.engines import draw, free_port, gap, in_process
from tests.vllm_engine.policies import policy

pytestmark = pytest.mark.vllm


def test_starting_sampling_and_closing_leave_the_process_as_it_was():
    def state():
        variables = {name: value for name, value in os.environ.items() if not name.startswith("VLLM_")}
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return variables, generators, torch.set_num_threads, torch.get_default_dtype(), torch.is_grad_enabled()

    sampler, model = in_process(), policy()
    sampler.check(model, None)
    _SLOT.empty()
    torch.manual_seed(123), random.seed(123), np.random.seed(123)
    before = state()
    first = draw(sampler, model)
    assert state() == before
    sampler.close()
    assert not torch.distributed.is_initialized()
    assert draw(sampler, model) == first


@pytest.mark.vllm_long
@pytest.mark.parametrize(("kind", "shape"), [("gpt2", dict(n_embd=128, n_positions=512)), ("qwen3", dict(head_dim=32))])
def test_other_architectures(kind, shape):
    model = tiny.model(kind, **shape)
    assert gap(model, draw(in_process(), model)) < 1e-3


def test_an_engine_that_would_patch_the_policys_class_is_refused():
    with pytest.raises(ModelError, match="patching its class"):
        tiny.session(tiny.model("gpt_neox"), sampler=in_process())


def test_an_interrupt_leaves_no_requests_for_the_next_batch(monkeypatch):
    def interrupted():
        raise KeyboardInterrupt

    sampler, model = in_process(), policy()
    expected = draw(sampler, model)
    monkeypatch.setattr(_SLOT._engine._llm.llm_engine, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        draw(sampler, model, [[8, 8]] * 5)
    assert draw(sampler, model) == expected


def test_a_session_goes_on_when_its_engine_cannot_start():
    session = tiny.session(policy(), sampler=VLLMSampler(max_model_len=10**6))
    with pytest.raises(StateError, match="failed to start"):
        session.step()
    session.set(sampler=TorchSampler())
    session.step()
    session.set(sampler=in_process())
    assert session.step().metrics["sampler/logp_gap"] < 1e-3
    assert session.global_step == 2


def test_an_engine_started_in_the_background_serves_the_main_thread_too():
    _SLOT.empty()
    session = tiny.session(policy(), sampler=in_process())
    session.start(2)
    asyncio.run(session.wait())
    assert session.run(1)["sampler/logp_gap"].lt(1e-3).tolist() == [True] * 3


def test_a_misspelt_option_fails_when_the_session_is_made():
    with pytest.raises(ConfigError, match="Did you mean 'enforce_eager'"):
        tiny.session(policy(), sampler=VLLMSampler(enforce_eagre=True))


@pytest.mark.vllm_long
def test_two_processes_with_whole_and_sharded_weights(server):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += [
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        str(free_port()),
        "-m",
        "tests.vllm_engine.two_processes",
        server.url,
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    assert done.stdout.count("agreed") == 2


@pytest.mark.vllm_long
def test_a_multimodal_gemma_3_needs_no_tokenizer():
    pytest.importorskip("torchvision")  # vLLM's code for this model imports it
    config = tiny.multimodal_config("gemma3", hidden_size=128, head_dim=32, initializer_range=0.1)
    model = AutoModelForCausalLM.from_config(config)
    assert gap(model, draw(in_process(), model)) < 1e-3


def test_a_weight_that_does_not_reach_the_engine_is_an_error(monkeypatch):
    whole = _engine_weights.checkpoint_weights
    monkeypatch.setattr(
        _engine_weights,
        "checkpoint_weights",
        lambda *given: (each for each in whole(*given) if each[0] != "model.norm.weight"),
    )
    with pytest.raises(ModelError, match=r"weights that the policy lacks.*model\.norm\.weight"):
        draw(in_process(), policy())
