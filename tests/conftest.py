import gc
import os
import shutil

import pytest

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("COMET_ERROR_TRACKING_ENABLE", "false")  # importing a Trainer imports comet_ml
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")


def pytest_collection_finish():
    """`Session.close` collects garbage. Spare it the imported libraries, which take longer to walk than a test."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    """What a test draws depends neither on the day nor on the tests before it."""
    from transformers import set_seed

    set_seed(0)


def program(name):
    """The path of a program that pip cannot install. Its absence skips the test, except in CI."""
    path = shutil.which(name)
    if path is None:
        (pytest.fail if os.environ.get("ODPO_KIT_NO_SKIPS") else pytest.skip)(f"{name} is not on PATH")
    return path


@pytest.fixture(scope="session")
def chromium():
    return program("chromium")


@pytest.fixture(scope="session")
def quarto():
    return program("quarto")


@pytest.fixture(params=["avx2", "avx512"])
def cpu_kernels(request, monkeypatch):
    """Tiny matrices take the products that large ones take on each kind of processor. Any x86 can run both."""
    import torch

    from odpo_kit.models import _linear
    from odpo_kit.sampling import _products

    if "avx2" not in torch.cpu.get_capabilities():
        pytest.skip("these products are for x86 processors")
    for module in (_linear, _products):  # and not torch's own list, which its compiler would believe
        monkeypatch.setattr(module, "has_wide_vectors", lambda: request.param == "avx512")
    monkeypatch.setattr(_linear, "_SMALLEST", 0)
    return request.param


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    from tests.hub import serving

    with serving(monkeypatch, tmp_path_factory.mktemp("caches")) as running:
        yield running
