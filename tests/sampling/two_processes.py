"""Run by torchrun: users' samplers on two processes."""

import os

import pytest
import torch

from odpo_kit.errors import ConfigError, StateError
from odpo_kit.sampling import Sampler, SamplingParams, TorchSampler, VLLMSampler
from tests import tiny
from tests.sampling.samplers import Plain, Wrapping

RANK = int(os.environ["RANK"])


class WrongOnOne(Plain):
    def generate(self, model, prompt_ids, params, seeds):
        return [[] if RANK == 1 else [5] for _ in prompt_ids]


class RefusingOnOne(Plain):
    def check(self, model, tokenizer):
        if RANK == 1:
            raise ConfigError("not here")


class Nesting(Sampler):
    def generate(self, model, prompt_ids, params, seeds):
        return VLLMSampler().generate(model, prompt_ids, params, seeds)


def completion_ids(session, sampler, *prompts, **options):
    session.set(sampler=sampler)
    return list(session.sample(*prompts, **options).to_frame().completion_ids)


for sharding in ("none", "fsdp"):
    session = tiny.session(sampler=Plain(), sharding=sharding, learning_rate=3e-2)
    session.run(2)

    greedy = completion_ids(session, TorchSampler(), tiny.PROMPTS, temperature=0, num_generations=1)
    assert completion_ids(session, Plain(), tiny.PROMPTS, temperature=0, num_generations=1) == greedy
    prompt_ids = tiny.tokenizer()(tiny.PROMPTS).input_ids
    params = SamplingParams(max_new_tokens=6, temperature=0, stop_ids=frozenset({tiny.EOS}))
    untrained = Plain().generate(tiny.model(), prompt_ids, params, range(len(prompt_ids)))
    assert untrained != greedy

    wrapping = Wrapping()
    four = tiny.PROMPTS[:4]
    assert completion_ids(session, wrapping, four) == completion_ids(session, TorchSampler(), four)
    completion_ids(session, wrapping, ["It is"], num_generations=1)
    assert wrapping.counts == ([4] if RANK == 0 else [4, 1])

    with pytest.raises(StateError, match="is empty"):
        completion_ids(session, WrongOnOne())
    with pytest.raises(ConfigError, match="not here"):
        session.set(sampler=RefusingOnOne())
    with pytest.raises(ConfigError, match="subclass of VLLMSampler"):
        completion_ids(session, Nesting())
    session.set(sampler=Plain())
    assert len(session.run(1)) == 3
    session.close()

torch.distributed.destroy_process_group()
