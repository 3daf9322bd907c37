import copy
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model

from odpo_kit.models._copies import WeightsVersion, replace_parameters, trained
from tests import tiny


def test_versions_are_equal_until_a_weight_is_written():
    model = tiny.model()
    before = WeightsVersion(model)
    model(torch.tensor([[3, 4]])).logits.sum().backward()
    assert before == WeightsVersion(model) and before.matches(model)
    with torch.no_grad():
        model.lm_head.weight.add_(1)
    assert before != WeightsVersion(model) and not before.matches(model)


def test_equal_values_in_other_parameters_are_another_version():
    model = tiny.model()
    first = copy.deepcopy(model)
    second = copy.deepcopy(model)
    assert WeightsVersion(first) != WeightsVersion(second)
    before = WeightsVersion(model)
    replace_parameters(model, {"lm_head.weight": model.lm_head.weight})
    assert not before.matches(model)


def test_versions_of_weights_that_are_gone_are_not_equal():
    layer = torch.nn.Linear(2, 2)
    first = WeightsVersion(layer)
    second = WeightsVersion(layer)
    del layer
    assert first != second


def test_frozen_only_ignores_training_and_sees_a_write_to_the_base():
    model = get_peft_model(tiny.model(), LoraConfig(r=2))
    before = WeightsVersion(model, frozen_only=True)
    with torch.no_grad():
        for weight in trained(model).values():
            weight.add_(1)
        assert before.matches(model) and before == WeightsVersion(model, frozen_only=True)
        model.get_input_embeddings().weight.add_(1)
    assert not before.matches(model)


@pytest.mark.slow
def test_importing_models_leaves_peft_unloaded():
    code = "import sys, odpo_kit.models; assert 'peft' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
