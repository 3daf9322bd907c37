"""Samplers as a user would write them."""

import torch

from odpo_kit.sampling import Sampler, TorchSampler


class Plain(Sampler):
    """One row and one token at a time, through the model's own forward."""

    def generate(self, model, prompt_ids, params, seeds):
        return [self.complete(model, ids, params, seed) for ids, seed in zip(prompt_ids, seeds, strict=True)]

    def complete(self, model, prompt, params, seed):
        generator = torch.Generator().manual_seed(seed)
        ids = []
        while len(ids) < params.max_new_tokens and params.stop_ids.isdisjoint(ids):
            logits = model(input_ids=torch.tensor([prompt + ids])).logits[0, -1].float()
            if params.temperature == 0:
                ids.append(int(logits.argmax()))
            else:
                ids.append(int((logits / params.temperature).softmax(0).multinomial(1, generator=generator)))
        return ids


class Wrapping(TorchSampler):
    """Changes nothing, and notes how many prompts each call had."""

    def __init__(self):
        self.counts = []

    def generate(self, model, prompt_ids, params, seeds):
        self.counts.append(len(prompt_ids))
        return super().generate(model, prompt_ids, params, seeds)
