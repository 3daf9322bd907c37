"""What the vLLM samplers send and refuse. tests/vllm_engine has the tests that need an engine."""

import json
import socket
import sys
import threading
import weakref
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from odpo_kit.errors import ConfigError, MissingExtraError, ModelError, StateError
from odpo_kit.sampling import VLLMSampler, VLLMServerSampler
from odpo_kit.sampling._drawing import SampledTokens
from odpo_kit.sampling._engine_weights import checkpoint_weights, plain_config
from odpo_kit.sampling._vllm_client import Client
from odpo_kit.sampling._vllm_server import _write
from tests import tiny
from tests.vllm_engine.engines import draw, free_port
from tests.vllm_engine.policies import ADAPTERS, nudge, policy

IDS = torch.tensor([[5, 6, 7, 200, 9]])


def reloaded(model, folder):
    """A plain model made from nothing but what an engine is sent."""
    _write(checkpoint_weights(model), folder, torch.float32, most_bytes=200_000)
    parts = {name: path.name for path in folder.iterdir() for name in load_file(path)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": parts}))
    plain_config(model).save_pretrained(folder)
    plain, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return plain


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", ["full", "add_adapter", *ADAPTERS])
def test_what_is_sent_computes_what_the_policy_does(kind, tied, tmp_path):
    model = policy(kind, tie_word_embeddings=tied).eval()
    before = tiny.weights(model)
    assert torch.allclose(reloaded(model, tmp_path)(IDS).logits, model(IDS).logits, atol=1e-4)
    assert tiny.same_weights(before, tiny.weights(model))


def test_adapters_on_stacked_experts_are_all_merged(tmp_path):
    lora = LoraConfig(r=2, target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    model = nudge(get_peft_model(tiny.model("mixtral"), lora)).eval()
    assert torch.allclose(reloaded(model, tmp_path)(IDS).logits, model(IDS).logits, atol=1e-4)


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "mixtral", "qwen3_moe"])
def test_names_and_values_are_those_of_a_saved_checkpoint(kind, tmp_path):
    model = tiny.model(kind)
    model.save_pretrained(tmp_path)
    assert tiny.same_weights(dict(checkpoint_weights(model)), load_file(tmp_path / "model.safetensors"))


def test_reading_a_lora_policy_100_times_leaves_it_bit_for_bit():
    model = policy("lora").to(torch.bfloat16)
    before = tiny.weights(model)
    for _ in range(100):
        dict(checkpoint_weights(model))
    assert tiny.same_weights(before, tiny.weights(model))


def test_merged_matrices_are_freed_as_they_are_sent():
    merged = []
    for name, value in checkpoint_weights(policy("lora", num_hidden_layers=12)):
        if name.endswith("q_proj.weight"):
            merged.append(weakref.ref(value))
            assert sum(each() is not None for each in merged) <= 2
    assert len(merged) == 12


def test_without_vllm_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    session = tiny.session()
    with pytest.raises(MissingExtraError, match="'vllm' extra"):
        session.set(sampler=VLLMSampler())
    session.step()


@pytest.mark.parametrize("make", [VLLMSampler, lambda: VLLMServerSampler(f"http://127.0.0.1:{free_port()}")])
def test_models_that_vllm_cannot_run_are_refused(make):
    quantized = tiny.model()
    quantized.config.quantization_config = {"quant_method": "bitsandbytes"}
    prompted = get_peft_model(tiny.model(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    for model, words in [(tiny.model("t5"), "encoder-decoder"), (quantized, "quantized"), (prompted, "merged")]:
        with pytest.raises(ModelError, match=words):
            make().check(model, None)


@pytest.mark.parametrize(
    "make",
    [
        lambda: VLLMSampler(55),
        lambda: VLLMSampler("distilgpt2"),
        lambda: VLLMSampler(model="distilgpt2"),
        lambda: VLLMSampler(logprobs_mode="processed_logprobs"),
        lambda: VLLMServerSampler("127.0.0.1:8000"),
        lambda: VLLMServerSampler("http://127.0.0.1:port"),
        lambda: VLLMServerSampler(8000),
        lambda: VLLMServerSampler("http://:word@127.0.0.1:8000"),
        lambda: VLLMServerSampler("http://127.0.0.1:8000", timeout=0),
        lambda: VLLMServerSampler("http://127.0.0.1:8000", weights_dir=3),
    ],
)
def test_bad_arguments_are_refused_at_once(make):
    with pytest.raises(ConfigError):
        make()


def test_a_server_that_is_down_is_named():
    url = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(StateError, match=f"{url} is down"):
        tiny.session(sampler=VLLMServerSampler(url))


@contextmanager
def answering(status, body, headers=(), seen=None):
    """A server with one answer. It adds the headers of each request to `seen`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if seen is not None:
                seen.append(self.headers)
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("status", "body", "words"),
    [
        (404, b'{"detail": "Not Found"}', "VLLM_SERVER_DEV_MODE=1"),
        (401, b"", "VLLM_API_KEY"),
        (503, b"busy", "status 503: busy"),
        (200, b"<html>", "status 200: <html>"),
        (200, b"[]", "does not answer as vLLM does"),
    ],
)
def test_a_server_that_cannot_take_weights_is_refused(status, body, words):
    with answering(status, body) as url, pytest.raises(StateError, match=words):
        tiny.session(sampler=VLLMServerSampler(url))


def test_the_server_is_reached_directly_with_its_key(monkeypatch):
    at_server, at_proxy = [], []
    with answering(200, b'{"weight_version": "a"}', seen=at_server) as url, answering(200, b"", seen=at_proxy) as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("VLLM_API_KEY", "made-up")
        assert Client(url, 5).label() == "a"
    assert [headers["Authorization"] for headers in at_server] == ["Bearer made-up"] and not at_proxy


def test_a_redirect_is_not_followed():
    seen = []
    with (
        answering(200, b"{}", seen=seen) as elsewhere,
        answering(307, b"", [("Location", elsewhere)]) as url,
        pytest.raises(StateError, match="status 307"),
    ):
        Client(url, 5).label()
    assert not seen


def test_an_answer_that_breaks_off_is_named():
    with answering(200, b"{", [("Content-Length", "99")]) as url, pytest.raises(StateError, match="was cut off"):
        Client(url, 5).label()


def test_a_server_that_says_nothing_is_given_up_after_the_timeout():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        sampler = VLLMServerSampler(f"http://127.0.0.1:{silent.getsockname()[1]}", timeout=0.2)
        with pytest.raises(StateError, match=r"did not answer within 0\.2 s"):
            tiny.session(sampler=sampler)


def stand_in(monkeypatch, folder, reload):
    """Answer a client as a server of the model in `folder` would, with `reload` for taking weights."""
    model = {"model": str(folder), "logprobs_mode": "raw_logprobs", "dtype": "torch.float32", "max_model_len": 99}
    settings = {"model_config": model, "load_config": {"load_format": "auto"}, "device_config": {"device": "cuda"}}
    answers = {"/server_info?config_format=json": {"vllm_config": settings}, "/weight_info": {}}

    def call(_, route, body=None, quick=False):
        if route == "/collective_rpc":
            reload(Path(body["kwargs"]["weights_path"]))
        if route == "/update_weight_version":
            answers["/weight_info"] = {"weight_version": body["new_version"]}
        return answers.get(route)

    monkeypatch.setattr(Client, "call", call)
    monkeypatch.setattr(Client, "draw", lambda _, requests, *__: [SampledTokens([7], [0.0]) for _ in requests])
    return VLLMServerSampler(f"http://127.0.0.1:{free_port()}")


@pytest.mark.parametrize("exported", [False, True])
def test_the_text_part_of_qwen3_5_is_sent_under_the_names_of_the_served_checkpoint(exported, monkeypatch, tmp_path):
    AutoModelForImageTextToText.from_config(tiny.multimodal_config("qwen3_5")).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert model.config.model_type == "qwen3_5_text"
    if exported:  # it then no longer knows the names that it was loaded under
        model._weight_conversions = None
    sent = {}
    sampler = stand_in(monkeypatch, tmp_path, lambda folder: sent.update(*map(load_file, folder.iterdir())))
    draw(sampler, model)
    served = {name: value for name, value in load_file(tmp_path / "model.safetensors").items() if "visual" not in name}
    assert tiny.same_weights(sent, served)
    model.config.rms_norm_eps = 0.1
    with pytest.raises(ModelError, match="its rms_norm_eps is"):
        sampler.check(model, None)


def test_a_server_with_no_memory_for_a_reload_is_told_to_leave_some(monkeypatch, tmp_path):
    def reload(_):
        raise StateError("Call to collective_rpc method failed: CUDA out of memory.")

    with pytest.raises(StateError, match="--gpu-memory-utilization") as raised:
        draw(stand_in(monkeypatch, tiny.folder(tmp_path), reload), tiny.model())
    assert "weights_dir" not in str(raised.value)
