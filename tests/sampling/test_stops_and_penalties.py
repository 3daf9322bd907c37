import pytest
import torch
from transformers import MinPLogitsWarper

from odpo_kit import Config
from odpo_kit.errors import ConfigError
from odpo_kit.sampling import Sampler, SamplingParams, TorchSampler, sample
from odpo_kit.sampling._drawing import draw
from tests import tiny

KINDS = ["llama", "bloom", "t5"]  # the tree, the padded path, and an encoder-decoder


def sampled(kind, **options):
    return sample(tiny.model(kind), tiny.tokenizer(), tiny.PROMPTS[:4], max_new_tokens=12, **options).to_frame()


@pytest.mark.parametrize("kind", KINDS)
def test_a_stop_string_ends_a_completion_at_the_token_that_completes_it(kind):
    whole = sampled(kind, top_k=5, temperature=3)
    pieces = [text[start : start + 3] for text in whole.completion for start in (1, 4)]
    stops = [piece for piece in pieces if piece.isascii() and len(piece) == 3][:3]
    cut = sampled(kind, top_k=5, temperature=3, stop_strings=stops)
    assert cut.finished.sum() > whole.finished.sum()
    for before, after in zip(whole.itertuples(), cut.itertuples(), strict=True):
        texts = [tiny.tokenizer().decode(before.completion_ids[:end]) for end in range(1, 13)]
        end = next((end for end, text in enumerate(texts, 1) if any(stop in text for stop in stops)), None)
        assert after.completion_ids == before.completion_ids[:end] and after.finished == bool(end or before.finished)
        assert before.completion.startswith(after.completion) and not any(stop in after.completion for stop in stops)


class Writes(Sampler):
    def generate(self, model, prompt_ids, params, seeds):
        texts = [" good é\n\nThe end", " bad é\n and on"]
        return [tiny.tokenizer().encode(texts[place % 2]) for place in range(len(seeds))]


def test_a_sampler_that_knows_nothing_of_stop_strings_is_cut_and_the_judge_reads_what_comes_before():
    options = dict(sampler=Writes(), stop_strings="é\n\n", max_new_tokens=20, missing_eos_penalty=100, batch_size=1)
    session = tiny.session(judge=lambda texts: [len(text) for text in texts], **options)
    pairs = session.next_pairs().to_frame()
    assert (pairs.chosen[0], pairs.chosen_score[0]) == (" good ", 6) and pairs.rejected_score[0] < 0
    assert tiny.tokenizer().decode(pairs.chosen_ids[0]) == " good é\n\n"
    assert session.make_pairs(pairs).to_frame().chosen_ids[0] == pairs.chosen_ids[0]


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_the_repetition_penalty_is_that_of_generate(kind):
    policy = tiny.model(kind).eval()
    ours = sampled(kind, temperature=0, repetition_penalty=3, num_generations=1)
    assert list(ours.completion_ids) != list(sampled(kind, temperature=0, num_generations=1).completion_ids)
    for row in ours.itertuples():
        theirs = policy.generate(torch.tensor([row.prompt_ids]), max_new_tokens=12, repetition_penalty=3.0)
        assert row.completion_ids == theirs[0, len(row.prompt_ids) :].tolist()


def test_min_p_draws_from_what_transformers_keeps_and_comes_before_top_p():
    logits = torch.tensor([0.4, 0.3, 0.15, 0.1, 0.05]).log().expand(4000, 5)

    def shares(**options):
        return (
            draw(logits, torch.arange(4000) * 7919, 0, SamplingParams(max_new_tokens=1, **options)).bincount(
                minlength=5
            )
            / 4000
        )

    expected = MinPLogitsWarper(0.3)(None, logits[:1] / 1.2).softmax(1)[0]
    assert torch.allclose(shares(min_p=0.3, temperature=1.2), expected, atol=0.025) and expected[-1] == 0
    assert (shares(min_p=0.3, top_p=0.8) > 0).sum() == 2


def test_a_large_vocabulary_is_drawn_from_in_pieces_with_the_same_tokens():
    logits, seeds, params = torch.randn(7, 2**17), torch.arange(7), SamplingParams(max_new_tokens=1)
    alone = [draw(logits[row, None], seeds[row, None], 3, params).item() for row in range(7)]
    assert draw(logits, seeds, 3, params).tolist() == alone


def test_bad_values_are_refused():
    for options in [{"stop_strings": [""]}, {"stop_strings": [7]}, {"min_p": 1.5}, {"repetition_penalty": 0}]:
        with pytest.raises(ConfigError, match=next(iter(options))):
            Config(**options)
    with pytest.raises(ConfigError, match="tokenizer"):
        TorchSampler().generate(tiny.model(), [[5]], SamplingParams(max_new_tokens=2, stop_strings=["a"]), [0])
