"""The decoding step: equal to the model's own forward, of fixed shapes, blind to values, and one graph."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from odpo_kit.errors import ConfigError, OdpoWarning, StateError
from odpo_kit.models._compute import Compute
from odpo_kit.sampling import SamplingParams, TorchSampler, _compiling, _decoding, _products
from odpo_kit.sampling._blocks import ShortBody
from odpo_kit.sampling._drawing import Request
from odpo_kit.sampling._step import Decoder, Rows, step
from tests import tiny
from tests.models.test_logps import WINDOWED, with_lora
from tests.sampling.test_sampler import next_logits

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [5, 6, 7, 8, 9, 10, 11], [5, 6, 20], [30]]
EVERY_OPTION = SamplingParams(max_new_tokens=9, temperature=0.8, top_k=40, top_p=0.9, min_p=0.01, repetition_penalty=2)
SHORT = [("llama", {"attention_bias": True, "mlp_bias": True}), ("qwen2", {}), ("gemma", {}), *WINDOWED]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def trained_looking(kind, **config):
    """Norms start as ones and biases as zeros, which would hide a mistake with either."""
    model = tiny.model(kind, **config)
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.ndim == 1:
            weight += torch.randn(weight.shape, generator=generator) / 4
    return model


def begun(model, dtype=torch.float32, params=EVERY_OPTION, prompts=PROMPTS, shared=True):
    """The arguments of `step`, after the first token."""
    requests = [Request(ids, seed) for seed, ids in enumerate(prompts)]
    decoder = Decoder(model, Compute(dtype), params)
    cache, logits = decoder.read_prompts(requests, params.max_new_tokens, shared=shared)
    rows = Rows(requests, params, decoder.device)
    rows.write(logits, params)
    return decoder, cache, rows, params


def completions(sampler, model, prompts=PROMPTS, params=EVERY_OPTION):
    return sampler.generate(model, prompts, params, seeds=list(range(len(prompts))))


@pytest.mark.parametrize(("kind", "config"), SHORT)
@pytest.mark.parametrize(
    ("dtype", "lora", "tolerance"),
    [
        (torch.float32, False, 1e-5),
        (torch.bfloat16, False, 0.05),
        (torch.bfloat16, True, 0.05),
        (torch.half, True, 0.01),
    ],
)
def test_the_short_blocks_give_the_models_own_logits(kind, config, dtype, lora, tolerance):
    model = trained_looking(kind, **config)
    model = with_lora(model, lora_alpha=3) if lora else model
    decoder, cache, rows, params = begun(model, dtype, shared=lora)
    assert isinstance(decoder.body, ShortBody)
    for _ in range(8):  # past the window, in the prompt and in the slots
        logits = step(decoder, cache, rows, params)
    written = rows.tokens[:, :8].tolist()
    expected = torch.stack([next_logits(model, *row) for row in zip(PROMPTS, written, strict=True)])
    assert (logits - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("copied", [0, 2**21])
def test_rows_that_leave_and_a_cache_that_grows_or_is_shared_change_no_token(copied, monkeypatch):
    model = tiny.model("mistral", sliding_window=5)
    params = SamplingParams(max_new_tokens=24, repetition_penalty=2, stop_ids=frozenset(range(20)))
    alone = [TorchSampler().generate(model, [ids], params, [seed])[0] for seed, ids in enumerate(PROMPTS * 2)]
    assert len(set(map(len, alone))) > 4 and max(map(len, alone)) > 12
    monkeypatch.setattr(_decoding, "_FIRST_ROOM", 3)
    monkeypatch.setattr(_decoding, "_COPIED_BYTES", copied)
    assert completions(TorchSampler(), model, PROMPTS * 2, params) == alone


def test_a_host_that_looks_seldom_finds_the_same_ends():
    params = SamplingParams(max_new_tokens=19, stop_ids=frozenset(range(30)))
    model = tiny.model()
    arguments = begun(model, params=params, prompts=PROMPTS * 2)
    reader = _decoding._Reader(8, params, torch.device("cuda"))
    written = 1
    while reader.look(arguments[2], written):
        step(*arguments)
        written += 1
    assert [result.ids for result in reader.results] == completions(TorchSampler(), model, PROMPTS * 2, params)


def test_a_head_in_pieces_is_the_whole_head(monkeypatch):
    model = tiny.model(vocab_size=600)
    model.lm_head = torch.nn.Linear(32, 600)
    whole = step(*begun(model))
    monkeypatch.setattr(_products, "_WEIGHTS_AT_ONCE", 1)
    torch.testing.assert_close(step(*begun(model)), whole)


def test_the_repetition_penalty_sees_the_true_logits_in_half_precision():
    model = tiny.model()
    model.model.embed_tokens.weight[:, 0] = 20
    model.lm_head.weight[:, 0] = -2  # every logit is far below 0, as GPT-2's are
    exact = step(*begun(model))
    assert exact.max() < -5
    assert (step(*begun(model, torch.bfloat16)) - exact).abs().max() < 1


@pytest.mark.parametrize("temperature", [0, 1])
def test_an_overflow_after_the_first_token_is_an_error(temperature):
    model = tiny.model()
    params = SamplingParams(max_new_tokens=4, temperature=temperature)
    first = completions(TorchSampler(), model, [[5]], params)[0][0]
    model.model.embed_tokens.weight[first] = torch.nan
    with pytest.raises(StateError, match="not finite"):
        completions(TorchSampler(), model, [[5]], params)


class Reads(TorchFunctionMode):
    """Notes each call that hands a tensor's values to Python."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"):
            self.found.append(func.__name__)
        return func(*args, **(kwargs or {}))


class Operations(TorchDispatchMode):
    """Notes each operation with its arguments' shapes and Python values, and those that need a value on the host."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self.waits = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append((func, torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.shape, args)))
        by_number = func is torch.ops.aten.index.Tensor and torch.bool not in [getattr(t, "dtype", 0) for t in args[1]]
        if not by_number and {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
            self.waits.append(func)
        return func(*args, **(kwargs or {}))


def watched(work):
    with Reads() as reads, Operations() as operations:
        work()
    return operations.calls, reads.found + operations.waits


@pytest.mark.parametrize(("kind", "config"), [("llama", {}), *WINDOWED[1:]])
def test_the_step_reads_no_value_and_does_the_same_for_every_token(kind, config):
    arguments = begun(with_lora(tiny.model(kind, **config)), torch.bfloat16)
    first, waits = watched(lambda: step(*arguments))
    second, _ = watched(lambda: step(*arguments))
    assert waits == [] and first == second
    tokens = arguments[2].tokens
    assert all(watched(read)[1] for read in (tokens.tolist, tokens.nonzero, lambda: bool(tokens[0, 0])))


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that torch traces for `compile=True`. They are run as they are, with no C++ compiler."""
    traced = []
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend=lambda graph, _: traced.append(graph) or graph.forward)
    monkeypatch.setattr(_compiling, "_compiled", lambda: compiled)
    return traced


@pytest.mark.slow
@pytest.mark.filterwarnings("error:The compiled")
@pytest.mark.parametrize(("kind", "config"), [("llama", {}), *WINDOWED[1:]])
def test_one_graph_serves_every_token_batch_and_update(kind, config, graphs, monkeypatch):
    monkeypatch.setattr(_decoding, "_COPIED_BYTES", 0)  # so that the plain step rounds alike
    sampler = TorchSampler(compile=True)
    for seed, prompts in enumerate([PROMPTS, [[3] * 20, [4] * 17, [4, 5]]]):
        model = with_lora(tiny.model(kind, seed=seed, **config).bfloat16())
        assert completions(sampler, model, prompts) == completions(TorchSampler(), model, prompts)
    assert len(graphs) == 1
    assert not [node for node in graphs[0].graph.nodes if "item" in str(node.target).removesuffix("getitem>")]


@pytest.mark.slow
@pytest.mark.filterwarnings("error:The compiled")
@pytest.mark.parametrize("cpu_kernels", ["avx512"], indirect=True)
def test_a_run_with_the_real_compiler_is_the_plain_run(cpu_kernels):
    torch.compiler.reset()
    with torch.enable_grad():
        plain = tiny.session(tiny.model(num_hidden_layers=1)).run(3)
        compiled = tiny.session(tiny.model(num_hidden_layers=1), sampler=TorchSampler(compile=True)).run(3)
    assert tiny.figures(compiled).equals(tiny.figures(plain))


def without_a_compiler(*arguments):
    raise RuntimeError("No working C++ compiler found")


def with_wrong_logits(decoder, cache, rows, params):
    logits = decoder.next_logits(decoder.body, cache, rows).roll(1, 1)
    rows.write(logits, params)
    return logits


def with_a_wrong_draw(decoder, cache, rows, params):
    return step(decoder, cache, rows, SamplingParams(max_new_tokens=9, temperature=0))


@pytest.mark.parametrize(
    ("faulty", "reason"),
    [(without_a_compiler, "No working C"), (with_wrong_logits, "away from"), (with_a_wrong_draw, "other tokens")],
)
def test_a_faulty_compiled_step_is_dropped_with_one_warning(faulty, reason, monkeypatch):
    monkeypatch.setattr(_compiling, "_compiled", lambda: faulty)
    model = tiny.model()
    sampler = TorchSampler(compile=True)
    with pytest.warns(OdpoWarning, match=reason) as caught:
        results = [completions(sampler, model) for _ in range(2)]
    assert len(caught) == 1 and results == [completions(TorchSampler(), model)] * 2


def test_compile_is_refused_or_named_where_it_cannot_apply():
    with pytest.raises(ConfigError, match="True or False"):
        TorchSampler(compile="max-autotune")
    for kind in ("bloom", "gpt2"):
        with pytest.warns(OdpoWarning, match="no effect on this model"):
            completions(TorchSampler(compile=True), tiny.model(kind))
