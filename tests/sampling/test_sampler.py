import math
from collections import Counter

import pytest
import torch
from peft import LoraConfig, get_peft_model

from odpo_kit.errors import DataError, OdpoWarning
from odpo_kit.models import _linear
from odpo_kit.sampling import _sampler, sample
from odpo_kit.sampling._products import few_row_product
from tests import tiny
from tests.models.test_logps import FAST, PLAIN, with_lora


def draw(model, prompts=tiny.PROMPTS, tokenizer=None, **options):
    return sample(model, tokenizer or tiny.tokenizer(), prompts, **({"max_new_tokens": 8} | options)).to_frame()


@torch.no_grad()
def next_logits(model, prompt, so_far):
    if model.config.is_encoder_decoder:
        return model.eval()(
            input_ids=torch.tensor([prompt]), decoder_input_ids=torch.tensor([[tiny.PAD, *so_far]])
        ).logits[0, -1]
    return model.eval()(input_ids=torch.tensor([prompt + so_far])).logits[0, -1]


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(("kind", "config"), FAST + PLAIN)
def test_greedy_completions_equal_the_row_by_row_ones(kind, config, lora):
    model, stops = tiny.model(kind, **config), list(range(1, 60))  # many stop ids, so that rows leave at all times
    model.generation_config.eos_token_id = stops
    model = with_lora(model) if lora else model
    for row in draw(model, tiny.PROMPTS[:7], temperature=0, num_generations=1, max_new_tokens=6).itertuples():
        expected = []
        while len(expected) < 6 and not set(expected) & set(stops):
            expected.append(int(next_logits(model, row.prompt_ids, expected).argmax()))
        assert row.completion_ids == expected and row.finished == (expected[-1] in stops)


@pytest.mark.parametrize("kind", ["qwen2", "gpt2"])
def test_fast_plain_and_split_decoding_draw_the_same_tokens(kind, cpu_kernels, monkeypatch):
    model = tiny.model(kind, vocab_size=tiny.VOCABULARY + 1)  # a head that panels do not divide
    for name, weight in model.named_parameters():
        weight.data += 0.1 * name.endswith("bias") * torch.arange(weight.shape[-1]).sin()
    model.generation_config.eos_token_id = list(range(1, 40))
    fast = draw(model, max_new_tokens=16)
    assert fast.completion_ids.map(len).nunique() > 5
    monkeypatch.setattr(_sampler, "most_rows", lambda *_: 3)
    assert draw(model, max_new_tokens=16).equals(fast)
    monkeypatch.setattr(_sampler, "tree_serves", lambda *_: False)
    monkeypatch.setattr(_linear, "_SMALLEST", math.inf)
    assert draw(model, max_new_tokens=16).equals(fast)


@pytest.mark.parametrize("outputs", [64, 65])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_a_prepared_matrix_gives_the_plain_product(dtype, tolerance, outputs, cpu_kernels):
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, 5, 48), (outputs, 48), (outputs,)]
    rows, matrix, bias = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)
    exact = rows.double() @ matrix.double().T + bias.double()
    assert (few_row_product(matrix, bias)(rows) - exact).norm() < tolerance * exact.norm()


def stated(logits, temperature, top_k, top_p):
    ranked = sorted(enumerate((logits / temperature).softmax(0).tolist()), key=lambda item: -item[1])[: top_k or None]
    total, kept = sum(p for _, p in ranked), {}
    for token, p in ranked:
        if sum(kept.values()) < top_p:
            kept[token] = p / total
    return {token: p / sum(kept.values()) for token, p in kept.items()}


@pytest.mark.parametrize("options", [(1.0, 0, 1.0), (0.7, 5, 1.0), (1.3, 20, 0.6), (0.5, 0, 0.8)])
def test_two_tokens_follow_the_stated_distribution(options):
    model, count = tiny.model(initializer_range=0.5), 3000
    names = dict(zip(["temperature", "top_k", "top_p"], options, strict=True))
    frame = draw(model, ["It is"], num_generations=count, max_new_tokens=2, **names)
    prompt, seen, expected = frame.prompt_ids[0], Counter(map(tuple, frame.completion_ids)), {}
    for first, p in stated(next_logits(model, prompt, []), *options).items():
        seconds = (
            {(): 1}
            if first == tiny.EOS
            else {(t,): q for t, q in stated(next_logits(model, prompt, [first]), *options).items()}
        )
        expected |= {(first, *second): count * p * q for second, q in seconds.items()}
    assert seen.keys() <= expected.keys()
    cells = [(seen[key], mean) for key, mean in expected.items() if mean >= 5]
    cells.append((count - sum(n for n, _ in cells), count - sum(mean for _, mean in cells) + 1e-9))
    chi_square = sum((n - mean) ** 2 / mean for n, mean in cells)
    assert len(cells) > 5 and chi_square < len(cells) + 4 * math.sqrt(2 * len(cells))


@pytest.mark.parametrize("kind", ["llama", "bloom"])
@pytest.mark.parametrize("pad", [None, "<|end|>"])
def test_the_first_stop_token_ends_a_completion_and_the_tokenizer_is_left_alone(kind, pad):
    tokenizer, model = tiny.tokenizer(pad=pad), tiny.model(kind)
    model.generation_config.eos_token_id = stops = [tiny.EOS, *range(50, 70)]
    session = tiny.session(model, tokenizer=tokenizer, max_new_tokens=20, batch_size=10, top_k=0)
    step = session.step()
    frame = step.samples.to_frame()
    assert len({ids[-1] for ids in frame.completion_ids[frame.finished]}) > 1 and not frame.finished.all()
    assert all(not set(ids[:-1]) & set(stops) for ids in frame.completion_ids)
    assert list(frame.finished) == [ids[-1] in stops for ids in frame.completion_ids]
    scored = step.scores.tokens().query("role == 'chosen'").groupby("pair").token_id.agg(list)
    assert list(scored) == list(step.pairs.to_frame().chosen_ids)
    assert (tokenizer.pad_token, tokenizer.padding_side, len(tokenizer)) == (pad, "right", tiny.VOCABULARY)


@pytest.mark.parametrize("kind", ["llama", "bloom", "t5"])
@pytest.mark.parametrize("lora", [False, True])
def test_the_checkpoints_generation_config_is_ignored(kind, lora):
    model = get_peft_model(tiny.model(kind), LoraConfig(r=2)) if lora else tiny.model(kind)
    expected = draw(model)
    vars(model.generation_config).update(
        repetition_penalty=9.0, top_p=0.1, do_sample=False, num_beams=3, no_repeat_ngram_size=1
    )
    assert draw(model).equals(expected) and model.generation_config.num_beams == 3


@pytest.mark.parametrize("prompt", ["It is", "<|start|>It is", [{"role": "user", "content": "Hi"}], ""])
def test_a_prompt_has_exactly_one_bos(prompt):
    ids = draw(tiny.model(), [prompt], tiny.tokenizer(adds="bos")).prompt_ids[0]
    assert ids[0] == tiny.BOS and ids.count(tiny.BOS) == 1


def test_an_empty_prompt_is_bos_alone_or_an_error_naming_the_row():
    tokenizer = tiny.tokenizer()
    assert draw(tiny.model(), [""], tokenizer).prompt_ids[0] == [tiny.BOS]
    tokenizer.bos_token = None
    with pytest.raises(DataError, match="Row 1"):
        tiny.session(dataset=["A", ""], tokenizer=tokenizer)


@pytest.mark.parametrize("mode", ["keep_end", "keep_start"])
def test_a_prompt_past_the_context_is_cut_before_sampling_with_one_warning(mode):
    text, tokenizer = "The start " + "x " * 300 + "the end", tiny.tokenizer(adds="bos")
    session = tiny.session(tiny.model("gpt2"), [text], tokenizer=tokenizer, truncation_mode=mode)
    with pytest.warns(OdpoWarning, match="cut to fit.* reads only 256") as caught:
        steps = [session.step() for _ in range(2)]
    ids, whole = steps[0].pairs.to_frame().prompt_ids[0], tokenizer.encode(text)
    assert len(caught) == 1 and ids == (whole[:250] if mode == "keep_start" else [tiny.BOS, *whole[-249:]])


def test_in_a_session_of_chats_a_typed_string_becomes_a_user_message():
    seen = []
    session = tiny.session(
        dataset=[[{"role": "user", "content": "Hi"}]], judge=lambda p, c: seen.append((p, c)) or tiny.letters(c)
    )
    session.rank(session.sample("Why?"))
    ((prompts, completions),) = seen
    assert prompts[0] == [{"role": "user", "content": "Why?"}] and completions[0][0]["role"] == "assistant"


def test_tags_that_are_special_tokens_reach_the_reward_but_stop_and_pad_do_not():
    tokenizer, model = tiny.tokenizer(), tiny.model(vocab_size=tiny.VOCABULARY + 1)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<think>"]})
    model.lm_head = torch.nn.Linear(32, tiny.VOCABULARY + 1)
    with torch.no_grad():
        model.lm_head.bias[[tiny.VOCABULARY, tiny.PAD, tiny.EOS]] = torch.tensor([12.0, 11.0, 10.0])
    seen = []
    session = tiny.session(
        model, tokenizer=tokenizer, judge=lambda completions: seen.extend(completions) or tiny.letters(completions)
    )
    drawn = {token for ids in session.step().samples.to_frame().completion_ids for token in ids}
    assert drawn >= {tiny.PAD, tiny.EOS} and "<think>" in "".join(seen) and "<|" not in "".join(seen)


def test_prompts_sampled_in_separate_calls_do_not_share_their_random_numbers():
    model = tiny.model(initializer_range=0.001)  # nearly uniform, so the random numbers decide
    first, second = (draw(model, [prompt], top_k=0).completion_ids[0] for prompt in ("It is", "A"))
    assert not any(a == b for a, b in zip(first, second, strict=False))


@pytest.mark.parametrize("options", [{"use_dora": True}, {"use_rslora": True, "lora_alpha": 3}, {"lora_bias": True}])
def test_variants_of_lora_are_sampled_as_they_compute(options, monkeypatch):
    model = with_lora(tiny.model("gpt2"), **options)
    fast = draw(model)
    monkeypatch.setattr(_sampler, "tree_serves", lambda *_: False)
    assert draw(model).equals(fast) and not draw(tiny.model("gpt2")).equals(fast)


@pytest.mark.parametrize("config", [{}, {"attention_bias": True, "mlp_bias": True}, {"hidden_act": "gelu"}])
@pytest.mark.parametrize("hooked", [False, True])
def test_biases_norms_activations_and_hooks_of_a_llama_block_all_count(config, hooked, monkeypatch):
    model, prompts = tiny.model(**config), ["It is " * 40, *tiny.PROMPTS[:3]]
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)) / 3
    if hooked:
        model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output * 3)
    fast = draw(model, prompts)
    monkeypatch.setattr(_sampler, "tree_serves", lambda *_: False)
    assert draw(model, prompts).equals(fast)
