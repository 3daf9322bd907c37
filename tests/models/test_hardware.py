"""Devices that this machine lacks, with torch's answers about them stood in for."""

import threading

import pytest
import torch
from transformers import AutoModelForCausalLM

from odpo_kit.errors import OdpoWarning
from odpo_kit.models import _hardware, _turns
from odpo_kit.models._memory import is_out_of_memory
from odpo_kit.sampling import _sampler
from odpo_kit.training._scoring import Scorer
from tests import tiny

MPS_FULL = "MPS backend out of memory (MPS allocated: 17.9 GiB, other allocations: 384 KiB, max allowed: 18.1 GiB)."


@pytest.mark.parametrize(
    ("model_type", "dtype"),
    [*((name, torch.float32) for name in ("gemma2", "gemma3_text", "glm4")), ("llama", torch.float16)],
)
def test_auto_on_a_t4_is_float16_only_for_models_that_bear_it(model_type, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert _hardware.pick_dtype("auto", torch.device("cuda"), [model_type]) == dtype
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    assert _hardware.pick_dtype("auto", torch.device("cuda"), [model_type]) == torch.bfloat16


def test_a_session_goes_by_the_text_part_of_its_model(monkeypatch):
    monkeypatch.setattr(_hardware, "_fastest", lambda _: "float16")
    model = AutoModelForCausalLM.from_config(tiny.multimodal_config("gemma3"))
    assert tiny.session(model, precision="auto").config.precision == "float32"
    with pytest.warns(OdpoWarning, match="overflow in float16"):
        tiny.session(model, precision="float16")


def test_a_pass_and_a_batch_of_samples_that_fill_mps_are_made_smaller(monkeypatch):
    expected = tiny.session().step().metrics["grad_norm"]
    one_pass, decode_tree = Scorer.one_pass, _sampler.decode_tree
    refused = set()

    def within(stage, size, call):
        if size > 2:
            refused.add(stage)
            raise RuntimeError(MPS_FULL)
        return call()

    monkeypatch.setattr(Scorer, "one_pass", lambda *given: within("update", len(given[1]), lambda: one_pass(*given)))
    monkeypatch.setattr(
        _sampler, "decode_tree", lambda *given: within("sample", given[-1], lambda: decode_tree(*given))
    )
    assert tiny.session().step().metrics["grad_norm"] == pytest.approx(expected, rel=1e-4)
    assert refused == {"update", "sample"}
    assert not is_out_of_memory(RuntimeError("shapes cannot be multiplied"))


def test_sessions_on_mps_take_turns_on_the_device(monkeypatch):
    monkeypatch.setattr("odpo_kit.session._session.device_of", lambda _: torch.device("mps"))
    inside, leave = threading.Event(), threading.Event()

    def slow(completions):
        inside.set()
        leave.wait(30)
        return tiny.letters(completions)

    first, second = tiny.session(judge=slow), tiny.session()
    threads = [threading.Thread(target=session.step) for session in (first, second)]
    threads[0].start()
    assert inside.wait(30)
    threads[1].start()
    while not _turns._MPS_TURNS._queue and threads[1].is_alive():
        threads[1].join(0.01)
    waited = second.global_step == 0 and threads[1].is_alive()
    leave.set()
    for thread in threads:
        thread.join(30)
    assert waited and (first.global_step, second.global_step) == (1, 1)
