"""Tiny random models and a small real tokenizer, built here so that most tests download nothing."""

import copy
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, PreTrainedTokenizerFast

PROMPTS = [
    "The movie was",
    "The plot was thin and the cast was",
    "I found it",
    "Honestly, the final scene of the second half felt",
    "The music is",
    "A",
    "The movie was far too",
    "We left early because",
    "My sister said the ending was",
    "It is",
]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
VOCABULARY = 320
BOS, EOS, PAD = 0, 1, 2


@cache
def _trained():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|start|>", "<|end|>", "<|pad|>", "<|turn|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([*PROMPTS, "user assistant system good bad"], trainer)
    return backend


def tokenizer(*, adds=None, pad="<|pad|>", chat=True):
    """A byte-level BPE tokenizer. `adds` is "bos", as Llama's does, "eos", as T5's does, or None."""
    backend = copy.deepcopy(_trained())
    if adds:
        template = {"bos": "<|start|> $A", "eos": "$A <|end|>"}[adds]
        specials = [("<|start|>", BOS), ("<|end|>", EOS)]
        backend.post_processor = processors.TemplateProcessing(single=template, special_tokens=specials)
    made = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<|start|>", eos_token="<|end|>", pad_token=pad)
    made.chat_template = CHAT_TEMPLATE if chat else None
    return made


_LLAMA = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
_GROUPED = _LLAMA | dict(head_dim=8)
SHAPES = {
    "gpt2": dict(n_embd=32, n_layer=2, n_head=4, n_positions=256),
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _GROUPED,
    "gemma": _GROUPED,
    "gemma2": _GROUPED | dict(attn_logit_softcapping=2.0, final_logit_softcapping=3.0),
    "gemma3_text": _GROUPED,
    "mistral": _GROUPED,
    "mixtral": _GROUPED | dict(num_local_experts=4, num_experts_per_tok=2),
    "qwen3_moe": _GROUPED | dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16),
    "olmo2": _LLAMA,
    "phi3": _LLAMA,
    "smollm3": _LLAMA,
    "gpt_neox": dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4),
    "opt": dict(hidden_size=32, ffn_dim=48, num_hidden_layers=2, num_attention_heads=4, word_embed_proj_dim=16),
    "cohere": _LLAMA,
    "granite": _LLAMA | dict(logits_scaling=4.0),
    "lfm2": _LLAMA | dict(layer_types=["conv", "full_attention"]),
    "gpt_oss": _GROUPED | dict(num_local_experts=4, num_experts_per_tok=2, sliding_window=5),
    "qwen3_5_text": _GROUPED
    | dict(layer_types=["linear_attention", "full_attention"], linear_key_head_dim=8, linear_value_head_dim=8)
    | dict(linear_num_key_heads=2, linear_num_value_heads=4),
    "bloom": dict(hidden_size=32, n_layer=2, n_head=4),
    "t5": dict(d_model=32, d_ff=48, d_kv=8, num_layers=2, num_heads=4, decoder_start_token_id=PAD),
}


def model(kind="llama", *, seed=0, **config):
    """A random model of that architecture, with weights large enough that context and position matter."""
    ids = dict(vocab_size=VOCABULARY, bos_token_id=BOS, eos_token_id=EOS, pad_token_id=PAD)
    spread = {"t5": {}, "opt": {"init_std": 0.2}}.get(kind, {"initializer_range": 0.2})
    settings = AutoConfig.for_model(kind, **(ids | spread | SHAPES[kind] | config))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return (AutoModelForSeq2SeqLM if kind == "t5" else AutoModelForCausalLM).from_config(settings)


def multimodal_config(kind, **text):
    """The config of a model that also reads images: "gemma3", "mistral3" or "qwen3_5"."""
    ids = dict(vocab_size=VOCABULARY, bos_token_id=BOS, eos_token_id=EOS, pad_token_id=PAD, initializer_range=0.2)
    vision = dict(hidden_size=8, intermediate_size=8, patch_size=4)
    if kind == "qwen3_5":
        vision |= dict(depth=1, num_heads=2, out_hidden_size=32, num_position_embeddings=4)
        ids |= dict(layer_types=["linear_attention", "full_attention"], linear_key_head_dim=8, linear_value_head_dim=8)
    else:
        vision |= dict(num_hidden_layers=1, num_attention_heads=2, image_size=8, head_dim=4)
    if kind == "mistral3":
        ids["model_type"] = "ministral3"
    more = dict(mm_tokens_per_image=4) if kind == "gemma3" else {}
    return AutoConfig.for_model(kind, text_config=_GROUPED | ids | text, vision_config=vision, **more)


def folder(path, kind="llama", **config):
    """The same, saved with a tokenizer, for what takes a Hub id or a folder."""
    model(kind, **config).save_pretrained(path)
    tokenizer(adds="eos" if kind == "t5" else None).save_pretrained(path)
    return str(path)


def letters(completions):
    """A reward that seldom ties: the mean code of the first few characters."""
    texts = [text if isinstance(text, str) else text[-1]["content"] for text in completions]
    return [sum(ord(letter) % 101 for letter in text[:12]) / 100 for text in texts]


def session(policy=None, dataset=PROMPTS, judge=letters, **arguments):
    """A session that takes a few milliseconds a step."""
    from odpo_kit import Session

    defaults = dict(batch_size=4, max_new_tokens=6, learning_rate=1e-3, device="cpu", precision="float32")
    if not isinstance(policy, str):
        defaults["tokenizer"] = tokenizer()
    return Session(model() if policy is None else policy, dataset, judge, **(defaults | arguments))


def plain_logps(policy, prompt_ids, completion_ids):
    """Token log-probs the slow way: one unpadded row, through the model's own forward."""
    was_training, device = policy.training, next(policy.parameters()).device
    policy.eval()
    targets = torch.tensor(completion_ids, device=device)
    if policy.config.is_encoder_decoder:
        logits = policy(input_ids=torch.tensor([prompt_ids], device=device), labels=targets[None]).logits[0]
    else:
        ids = torch.tensor([[*prompt_ids, *completion_ids]], device=device)
        logits = policy(input_ids=ids).logits[0, len(prompt_ids) - 1 : -1]
    policy.train(was_training)
    return logits.float().log_softmax(-1).gather(1, targets[:, None])[:, 0]


def weights(policy):
    return {name: value.detach().clone() for name, value in policy.named_parameters()}


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def figures(history):
    """A history without its timings."""
    return history.loc[:, ~history.columns.str.startswith("time/")]
