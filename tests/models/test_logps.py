import random

import pytest
import torch
from peft import LoraConfig, get_peft_model

from odpo_kit.errors import DataError
from odpo_kit.models import _head, _tree, token_logps
from odpo_kit.models._compute import Compute
from odpo_kit.models._logps import all_logps, batch_logps, exact_kl, passes
from tests import tiny

WINDOWED = [
    ("mistral", {"sliding_window": 5}),
    ("gemma3_text", {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}),
    ("qwen3", {"sliding_window": 5, "use_sliding_window": True, "max_window_layers": 1}),
]
FAST = [(kind, {}) for kind in sorted(_tree._TESTED)] + [("gpt2", {"scale_attn_by_inverse_layer_idx": True})] + WINDOWED
PLAIN = [("gemma2", {}), ("bloom", {}), ("t5", {})]


def rows(seed=0):
    """Prompts with a long shared start, repeats, one that is a prefix of another, and very different lengths."""
    draw = random.Random(seed)

    def ids(count):
        return [draw.randrange(tiny.VOCABULARY) for _ in range(count)]

    system, answer = ids(70), ids(9)
    first, second = system + ids(5), system + ids(11)
    prompts = [first, first, second, second, ids(1), system, first]
    return prompts, [answer, answer[:4] + ids(40), ids(1), ids(30), ids(3), first[70:] + ids(2), answer]


def with_lora(model, **options):
    options = dict(r=2, target_modules="all-linear", init_lora_weights=False, lora_dropout=0.5) | options
    if model.config.model_type in ("mixtral", "qwen3_moe"):
        options["target_modules"] = ["q_proj", "v_proj"]
        options["lora_dropout"] = 0
    torch.manual_seed(0)  # or the adapter, and with it the rounding, would depend on the tests before
    return get_peft_model(model, LoraConfig(fan_in_fan_out=model.config.model_type == "gpt2", **options))


def gradient(model, logps):
    loss = sum((index - 2.5) * each.sum() for index, each in enumerate(logps))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, weights, materialize_grads=True)])


def assert_equals_plain(model, checkpointing=(False, True)):
    prompts, completions = rows()
    plain = [tiny.plain_logps(model, *row) for row in zip(prompts, completions, strict=True)]
    expected = gradient(model, plain)
    for blocks in checkpointing:
        ours = batch_logps(model, prompts, completions, Compute(torch.float32, blocks))
        torch.testing.assert_close(torch.cat(ours), torch.cat(plain), atol=1e-4, rtol=0)
        assert (gradient(model, ours) - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(("kind", "config"), FAST + PLAIN)
def test_logps_and_gradients_equal_the_row_by_row_ones(kind, config, lora):
    model = tiny.model(kind, **config)
    model = with_lora(model) if lora else model
    assert _tree.tree_serves(model, 130) == ((kind, config) in FAST)
    assert_equals_plain(model.train())
    assert model.training


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", ["gpt2", "qwen2", "opt", "bloom", "t5"])
def test_each_processors_products_give_the_same(kind, lora, cpu_kernels):
    assert_equals_plain(with_lora(tiny.model(kind), bias="all") if lora else tiny.model(kind))


@pytest.mark.parametrize("cpu_kernels", ["avx512"], indirect=True)
def test_the_backward_pass_repeats_no_product_of_a_gated_layer(cpu_kernels):
    def products(work):
        with torch.profiler.profile() as profile:
            result = work()
        return result, sum(event.name in ("aten::mm", "mkldnn::_linear_pointwise") for event in profile.events())

    model = tiny.model()
    logps, forward = products(lambda: batch_logps(model, *rows(), Compute(torch.float32)))
    assert products(lambda: gradient(model, logps))[1] == 2 * forward > 0


@pytest.mark.parametrize("options", [{"modules_to_save": ["lm_head"]}, {"target_modules": ["lm_head", "embed_tokens"]}])
def test_an_adapter_on_the_head_is_applied(options):
    assert_equals_plain(with_lora(tiny.model(), **options))


def test_a_subclass_with_its_own_forward_takes_the_plain_path():
    base = tiny.model()

    class Tempered(type(base)):
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            output.logits = output.logits / 3
            return output

    assert_equals_plain(Tempered(base.config), checkpointing=[False])


def test_the_head_is_right_across_slices_kept_or_recomputed(monkeypatch):
    monkeypatch.setattr(_head, "_KEPT_LOGITS", 2**21)
    assert_equals_plain(tiny.model("gpt2", vocab_size=50_000), checkpointing=[False])


def test_checkpointing_keeps_less_for_the_backward_pass():
    def kept(checkpointing):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            batch_logps(tiny.model(), *rows(), Compute(torch.float32, checkpointing))
        return sum(sizes)

    assert kept(True) < kept(False) / 3


def test_frozen_bfloat16_weights_compute_in_float32_without_being_stored_so():
    stored = tiny.model().bfloat16()
    prompts, completions = rows()
    ours = all_logps(stored, prompts, completions, Compute(torch.float32))
    assert {weight.dtype for weight in stored.parameters()} == {torch.bfloat16}
    plain = [tiny.plain_logps(stored.float(), *row) for row in zip(prompts, completions, strict=True)]
    torch.testing.assert_close(torch.cat(ours), torch.cat(plain), atol=1e-4, rtol=0)


def test_500_bfloat16_logps_of_minus_3_sum_to_minus_1500():
    model = tiny.model(vocab_size=20, max_position_embeddings=600).bfloat16()
    torch.nn.init.zeros_(model.lm_head.weight)  # uniform over 20 tokens: −2.9957 each
    (logps,) = token_logps(model, [[3]], [[4] * 500])
    assert logps.dtype == torch.float32
    assert logps.sum().item() == pytest.approx(-500 * torch.tensor(20.0).log().item(), abs=0.01)


@pytest.mark.parametrize("kind", ["llama", "bloom", "t5"])
def test_exact_kl_is_the_sum_over_the_whole_vocabulary(kind):
    policy, reference = tiny.model(kind).eval(), tiny.model(kind, seed=1).eval()
    prompts, completions = rows()

    def distribution(model, prompt, completion):
        if kind == "t5":
            return model(torch.tensor([prompt]), labels=torch.tensor([completion])).logits[0].log_softmax(-1)
        return model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)

    expected = []
    for row in zip(prompts, completions, strict=True):
        ours, theirs = distribution(policy, *row), distribution(reference, *row)
        expected.append((ours.exp() * (ours - theirs)).sum().item())
    assert exact_kl(policy, reference, prompts, completions, Compute(torch.float32)) == pytest.approx(
        expected, rel=1e-4
    )


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_passes_cover_every_row_once_within_the_budget(kind):
    prompts, completions = rows()
    parts = list(passes(tiny.model(kind), prompts, [[ids] for ids in completions], 150))
    assert [index for part in parts for index in range(7)[part]] == list(range(7))
    for part in parts:
        sequences = [p + c for p, c in zip(prompts[part], completions[part], strict=True)]
        size = len(_tree.Tree.of(sequences).tokens) if kind == "llama" else len(sequences) * max(map(len, sequences))
        assert size <= 150


@pytest.mark.parametrize(
    ("prompts", "completions", "cause"),
    [
        ([[]], [[1]], "empty"),
        ([[1]], [[999]], "vocabulary"),
        ([[1] * 300], [[1]], "301 tokens and the model reads 256"),
        ([[1]], [], "1 prompts and 0"),
        (["text"], ["more"], "id lists"),
    ],
)
def test_bad_ids_are_refused_with_the_cause(prompts, completions, cause):
    with pytest.raises(DataError, match=cause):
        token_logps(tiny.model("gpt2"), prompts, completions)


@pytest.mark.slow
def test_distilgpt2_scores_the_same_alone_and_beside_a_longer_prompt():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    encode = AutoTokenizer.from_pretrained("distilbert/distilgpt2").encode
    prompt, answer = encode("The movie was"), encode(" a joy from start to finish.")
    (alone,) = token_logps(model, [prompt], [answer])
    _, beside = token_logps(model, [encode("We waited for years and years. " * 12), prompt], [answer, answer])
    assert [alone.sum().item(), beside.sum().item()] == pytest.approx([-23.09, -23.09], abs=0.01)
