"""Run with `make test-gpu`. Nothing is downloaded."""

import asyncio
import math

import pytest
import torch
from peft import LoraConfig

from odpo_kit import BEMACallback, RewardModel, Session, SyncRefModelCallback
from odpo_kit.models import _tree
from odpo_kit.models._compute import Compute
from odpo_kit.models._logps import batch_logps
from odpo_kit.sampling import SamplingParams, TorchSampler
from tests import tiny
from tests.judging.test_rewards import classifier
from tests.models.test_logps import FAST, PLAIN, assert_equals_plain, rows
from tests.session.test_update import gradient_of_a_step

pytestmark = pytest.mark.gpu


def session(policy=None, **arguments):
    return tiny.session(policy, **({"device": "auto", "precision": "auto"} | arguments))


@pytest.mark.parametrize(("kind", "config"), FAST + PLAIN)
def test_logps_and_gradients_equal_the_row_by_row_ones(kind, config):
    assert_equals_plain(tiny.model(kind, **config).cuda())


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma", "qwen3_moe", "bloom", "t5"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("lora", [False, True])
def test_the_first_loss_is_ln_2_and_the_weights_move(kind, precision, lora):
    adapter = LoraConfig(r=2, target_modules=["q_proj"] if kind == "qwen3_moe" else None) if lora else None
    run = session(tiny.model(kind).bfloat16(), precision=precision, peft_config=adapter, gradient_checkpointing=lora)
    history = run.run(3)
    assert next(run.model.parameters()).is_cuda and history.loss[0] == pytest.approx(math.log(2), abs=1e-5)
    assert history["objective/kl"][2] != 0 and history.grad_norm.map(math.isfinite).all()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.1), (torch.float16, 0.02)])
def test_half_precision_logps_are_near_the_float32_ones(dtype, tolerance):
    model = tiny.model().cuda()
    exact, half = (torch.cat(batch_logps(model, *rows(), Compute(each))) for each in (torch.float32, dtype))
    assert 0 < (exact - half).abs().max() < tolerance


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("float16", 0.03)])
def test_samples_and_gradient_are_those_of_the_cpu(precision, tolerance):
    expected, on_cpu = gradient_of_a_step()
    gradient, step = gradient_of_a_step(device="cuda", precision=precision)
    assert step.samples.to_frame().equals(on_cpu.samples.to_frame())
    assert (gradient.cpu() - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_it_learns_in_the_background_and_leaves_the_generator_alone(precision):
    before = torch.cuda.get_rng_state()
    run = session(precision=precision, learning_rate=1e-2, batch_size=10, eval_dataset=tiny.PROMPTS)
    run.start(25)
    asyncio.run(run.wait())
    assert run.evaluate().metrics["eval_win_rate"] > 0.75 and torch.equal(before, torch.cuda.get_rng_state())


@pytest.mark.parametrize("adapter", [None, LoraConfig(r=2)])
def test_a_run_moves_between_gpu_memory_disk_and_cpu(adapter, tmp_path):
    def code():
        callbacks = [SyncRefModelCallback(ref_model_sync_steps=1), BEMACallback(update_freq=1)]
        return dict(dataset=tiny.PROMPTS, judge=RewardModel(classifier("llama"), tiny.tokenizer()), callbacks=callbacks)

    run = session(
        tiny.folder(tmp_path / "base"), peft_config=adapter, precision="float32", output_dir=tmp_path / "run", **code()
    )
    run.run(2)
    held = torch.cuda.memory_allocated()
    snapshot = run.snapshot()
    assert torch.cuda.memory_allocated() <= held
    others = [
        run.fork(),
        *(Session.load(tmp_path / "run", device=device, output_dir=None, **code()) for device in ("cuda", "cpu")),
    ]
    run.step()
    run.rewind(snapshot)
    expected = list(run.run(2).loss)
    for other in others:
        assert list(other.run(2).loss) == pytest.approx(expected, abs=1e-4)


def test_really_running_out_of_memory_halves_the_pass():
    model = tiny.model(hidden_size=512, intermediate_size=8192, num_hidden_layers=4, initializer_range=0.02)
    pairs = [{"prompt": f"{n} " * 100, "chosen": " good" * 60, "rejected": " bad" * 60} for n in range(64)]
    run = session(model, dataset=pairs, judge=None, batch_size=64, micro_batch_size=64)
    torch.cuda.empty_cache()
    room = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 3e9) / room)
    try:
        metrics = run.step().metrics
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert metrics["pairs/used"] == 64 and run._loop._micro_batcher.halvings > 0


@pytest.mark.parametrize("window", [None, 5])
def test_chains_give_the_row_by_row_logps_and_gradients(window, monkeypatch):
    monkeypatch.setattr(_tree, "_DEEP", 0)
    assert_equals_plain(tiny.model("mistral", sliding_window=window).cuda())


@pytest.mark.filterwarnings("error:The compiled")
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma3_text"])
def test_a_cuda_graph_draws_the_tokens_of_the_cpu(kind):
    sampler = TorchSampler(compile=True)
    params = SamplingParams(max_new_tokens=20, top_k=10, stop_ids=frozenset(range(20)))
    for seed, prompts in enumerate([[[5, 6, 7], [5, 6], [9]], [[3] * 12, [4] * 7]]):
        model = tiny.model(kind, seed=seed)
        seeds = list(range(len(prompts)))
        expected = TorchSampler().generate(model, prompts, params, seeds)
        assert TorchSampler().generate(model.cuda(), prompts, params, seeds) == expected
        assert sampler.generate(model, prompts, params, seeds) == expected
