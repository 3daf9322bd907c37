"""Deep trees, windows, the padded path's memory, and running out of it."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from odpo_kit.errors import OdpoWarning
from odpo_kit.models import _chains, _half, _logps, _memory, _tree, token_logps
from odpo_kit.models._compute import Compute
from odpo_kit.models._logps import batch_logps
from odpo_kit.models._tail import can_tap
from odpo_kit.sampling import SamplingParams, TorchSampler, _sampler
from odpo_kit.training._scoring import Scorer
from tests import tiny
from tests.models.test_logps import assert_equals_plain, gradient, rows, with_lora
from tests.sampling.test_sampler import next_logits

FLOAT32 = Compute(torch.float32)


class Largest(TorchDispatchMode):
    """Notes the most numbers in any tensor that is made."""

    numbers = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        sizes = [each.numel() for each in torch.utils._pytree.tree_leaves(result) if isinstance(each, torch.Tensor)]
        self.numbers = max([self.numbers, *sizes])
        return result


@pytest.mark.parametrize("window", [None, 1, 5, 78])
def test_chains_give_the_row_by_row_logps_and_gradients(window, monkeypatch):
    monkeypatch.setattr(_tree, "_DEEP", 0)
    monkeypatch.setattr(_chains, "_QUERIES_AT_ONCE", 16)
    assert_equals_plain(tiny.model("mistral", sliding_window=window))


@pytest.mark.parametrize("kind", sorted(_tree._WINDOWED - {"mistral", "gemma3_text", "qwen3"}))
def test_every_family_with_a_window_states_it(kind):
    more = {"use_sliding_window": True, "max_window_layers": 1} if kind.startswith("qwen") else {}
    model = tiny.model(kind, sliding_window=5, **more)
    assert _tree.tree_serves(model, 130)
    assert_equals_plain(model, checkpointing=[False])


@pytest.mark.parametrize("window", [None, 300])
def test_twice_the_prompt_takes_twice_the_memory(window):
    model = tiny.model("mistral", sliding_window=window, num_hidden_layers=1)

    def memory(length):
        kept = []
        prompts = [[7] * length, [7] * (length // 2) + [8] * (length // 2), [7] * (length - 400) + [9] * 400]
        saving = torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.nbytes) or t, lambda t: t)
        with Largest() as largest, saving:
            gradient(model, batch_logps(model, prompts, [[3, 4]] * 3, FLOAT32))
        return largest.numbers, sum(kept)

    for short, long in zip(memory(1100), memory(2200), strict=True):
        assert long < 2.3 * short  # a mask of the whole would give 4


@pytest.mark.parametrize(("kind", "lora"), [("llama", False), ("qwen2", True)])
def test_the_bfloat16_gradient_is_as_near_the_exact_one_as_autocasts(kind, lora, monkeypatch):
    monkeypatch.setattr(_half, "_SCORES_AT_ONCE", 2**15)
    model = with_lora(tiny.model(kind)) if lora else tiny.model(kind)
    exact = gradient(model, batch_logps(model, *rows(), FLOAT32))
    ours = gradient(model, batch_logps(model, *rows(), Compute(torch.bfloat16)))
    with torch.autocast("cpu", torch.bfloat16):
        plain = [tiny.plain_logps(model, *row) for row in zip(*rows(), strict=True)]
    assert (ours - exact).norm() < 1.3 * (gradient(model, plain) - exact).norm() < 0.2 * exact.norm()


@pytest.mark.parametrize("kind", ["qwen3_5_text", "lfm2", "gpt_oss", "cohere", "granite", "gemma3"])
def test_todays_models_are_scored_without_their_head_and_sampled_as_they_compute(kind):
    model = AutoModelForCausalLM.from_config(tiny.multimodal_config(kind)) if kind == "gemma3" else tiny.model(kind)
    assert can_tap(model, FLOAT32)
    assert_equals_plain(model, checkpointing=[False])
    prompts = [[5, 6], [5, 6, 7, 8, 9, 10, 11], [9]]
    drawn = TorchSampler().generate(model, prompts, SamplingParams(max_new_tokens=3, temperature=0), [0] * 3)
    for prompt, ids in zip(prompts, drawn, strict=True):
        assert ids == [next_logits(model, prompt, ids[:count]).argmax() for count in range(3)]


@pytest.mark.parametrize("kind", ["bloom", "gemma2", "t5"])
def test_the_padded_path_makes_no_whole_table_of_logits(kind):
    model = tiny.model(kind, vocab_size=8000)
    with Largest() as largest:
        gradient(model, batch_logps(model, [[5]] * 16, [[6] * 64] * 16, FLOAT32))
    assert largest.numbers < 16 * 64 * 8000 / 3


def test_a_tail_that_the_config_does_not_state_keeps_the_whole_logits():
    model = tiny.model("gemma2", logit_scale=0.5)  # which Gemma 2 does not read
    assert not can_tap(model, FLOAT32)
    assert_equals_plain(model, checkpointing=[False])


def test_padded_rows_of_like_length_go_together_and_come_back_in_order(monkeypatch):
    model = tiny.model("bloom")
    prompts = [[5] * length for length in (100, 2, 101, 3, 4, 5)]
    alone = [token_logps(model, [prompt], [[6, 7]])[0] for prompt in prompts]
    batches = []
    padded = _logps.padded
    monkeypatch.setattr(_logps, "token_budget", lambda *_: 210)
    monkeypatch.setattr(_logps, "padded", lambda ids, *more: batches.append(len(ids)) or padded(ids, *more))
    torch.testing.assert_close(token_logps(model, prompts, [[6, 7]] * 6), alone)
    assert batches == [2, 4]


def test_an_update_on_the_padded_path_sorts_its_groups_and_keeps_their_scores():
    def step(size):
        return tiny.session(tiny.model("bloom"), micro_batch_size=size, batch_size=6, learning_rate=0.01).run(2)

    for column in ("loss", "grad_norm", "logps/chosen"):
        assert list(step(2)[column]) == pytest.approx(list(step(6)[column]), rel=1e-3)


def allocate_too_much(*_):
    torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("owner", "name", "work"), [(Scorer, "one_pass", "scoring texts"), (_sampler, "decode_tree", "sampling one text")]
)
def test_running_out_of_main_memory_is_explained_and_loses_nothing(owner, name, work, monkeypatch):
    session = tiny.session()
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, allocate_too_much)
        with pytest.raises(RuntimeError, match=rf"Main memory ran out while {work} of up to \d+ tokens. Try"):
            session.step()
    assert session.step().metrics["loss"] == tiny.session().step().metrics["loss"]


def test_an_update_larger_than_the_machine_is_announced(monkeypatch):
    monkeypatch.setattr(_memory.psutil, "virtual_memory", lambda: SimpleNamespace(total=10**6))
    tiny.session(max_new_tokens=2).step()
    with pytest.warns(OdpoWarning, match="main memory are needed for an update on texts of up to 202 tokens"):
        tiny.session(dataset=["~" * 200], max_new_tokens=2).step()
