import math

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from odpo_kit import Probe, Session
from odpo_kit.errors import ModelError
from tests import tiny


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*an autograd kernel was not registered")
def test_lora_trains_and_resumes_on_a_four_bit_base(tmp_path):
    folder = tiny.folder(tmp_path / "base", hidden_size=64, intermediate_size=128)

    def quantized():
        settings = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32
        )
        return AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings, device_map="cpu")

    with pytest.raises(ModelError, match="peft_config"):
        tiny.session(quantized())
    repacked = quantized()
    repacked.model.layers[0].mlp.up_proj.weight.quant_state.packing_format_for_cpu = True
    with pytest.raises(ModelError, match="no gradient"):
        tiny.session(repacked, peft_config=LoraConfig(r=4, target_modules="all-linear"))
    session = tiny.session(quantized(), peft_config=LoraConfig(r=4, target_modules="all-linear"), learning_rate=1e-2)
    start = list(session.compare(tiny.PROMPTS).to_frame().policy)
    history = session.run(3)
    assert history.loss[0] == pytest.approx(math.log(2), abs=1e-5)
    assert any(weight.dtype == torch.uint8 for weight in session.model.parameters())
    frame = session.compare(tiny.PROMPTS).to_frame()
    assert list(frame.reference) == start != list(frame.policy)
    blame = session.blame(Probe("The cast was", " good", against=" bad"), points=4)
    assert abs(blame.residual) < 0.01 * blame.to_frame().share.abs().sum()

    loaded = Session.load(session.save(tmp_path / "saved"), model=quantized(), dataset=tiny.PROMPTS, judge=tiny.letters)
    assert loaded.step().metrics["loss"] == pytest.approx(session.step().metrics["loss"], abs=1e-5)
    with pytest.raises(ModelError, match="quantized"):
        session.save_pretrained(tmp_path / "merged", merge_adapter=True)
