"""A user's subclass of Sampler, and `generate` called directly."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch

from odpo_kit.errors import ConfigError, DataError, StateError
from odpo_kit.sampling import Sampler, SamplingParams, TorchSampler
from tests import tiny
from tests.models.test_logps import with_lora
from tests.processes.test_two_processes import free_port, launch
from tests.sampling.samplers import Plain, Wrapping


class Returning(Sampler):
    def __init__(self, answer):
        self.answer = answer

    def generate(self, model, prompt_ids, params, seeds):
        return self.answer


def completion_ids(session, **options):
    return list(session.sample(**options).to_frame().completion_ids)


def test_a_session_trains_on_what_its_sampler_returns():
    session = tiny.session(dataset=["It is"], batch_size=1, sampler=Returning([[50, 51, tiny.EOS], [60]]))
    before = tiny.weights(session.model)
    step = session.step()
    samples, pair = step.samples.to_frame(), step.pairs.to_frame().iloc[0]
    assert list(samples.finished) == [True, False]
    assert sorted([pair.chosen_ids, pair.rejected_ids]) == [[50, 51, tiny.EOS], [60]]
    assert not tiny.same_weights(before, tiny.weights(session.model))


def test_a_plain_loop_sees_no_dropout_and_the_model_is_left_as_it_was():
    session = tiny.session(tiny.model("gpt2", resid_pdrop=0.5), temperature=1.0)
    expected = completion_ids(session, temperature=0)
    session.model.train().transformer.h[0].eval()
    modes = [module.training for module in session.model.modules()]
    session.set(sampler=Plain())
    assert completion_ids(session, temperature=0) == expected
    assert [module.training for module in session.model.modules()] == modes


def test_generate_gets_the_sessions_options_and_a_seed_for_each_completion():
    class Watching(Sampler):
        def generate(self, model, prompt_ids, params, seeds):
            self.seen = [list(ids) for ids in prompt_ids], params, seeds
            self.state = torch.is_grad_enabled(), model(torch.tensor([[5]])).logits.dtype
            for ids in prompt_ids:
                ids.append(7)
            return [[5] for _ in prompt_ids]

    sampler = Watching()
    session = tiny.session(sampler=sampler, temperature=0.7, top_k=9, top_p=0.8, precision="bfloat16")
    frame = session.sample().to_frame()
    prompt_ids, params, seeds = sampler.seen
    assert prompt_ids == list(frame.prompt_ids) and len(set(seeds)) == len(frame) == 8
    assert params == SamplingParams(max_new_tokens=6, temperature=0.7, top_k=9, top_p=0.8, stop_ids={tiny.EOS})
    assert sampler.state == (False, torch.bfloat16)


@pytest.mark.parametrize(
    "answer",
    [
        torch.tensor([[5, 6], [7, 1]]),
        np.array([[5, 6], [7, 1]], dtype=np.int32),
        [torch.tensor([5, 6]), np.array([7, 1])],
        ([torch.tensor(5), np.int64(6)], (7, 1)),
    ],
)
def test_tensors_and_arrays_become_lists_of_ints(answer):
    drawn = completion_ids(tiny.session(dataset=["It is"], batch_size=1, sampler=Returning(answer)))
    assert drawn == [[5, 6], [7, 1]] and {type(token) for ids in drawn for token in ids} == {int}


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (None, "returned None"),
        ([[5]], "one completion for each prompt.*2, not 1"),
        ([[5], [5], [5]], "2, not 3"),
        ([[5], []], "Completion 1 .* is empty"),
        (["good", "bad"], "not a list of ints: 'good'"),
        ([5, 6], "not a list of ints"),
        (torch.ones(2, 2), "not a list of ints"),
        ([[5], [True]], "not a list of ints"),
        ([[5], [tiny.VOCABULARY]], "id 320, outside the model's vocabulary of 320"),
        ([[5], [-100]], "id -100, outside"),
        ([[5] * 7, [5]], "7 tokens, and max_new_tokens is 6"),
        ([[5, tiny.EOS, tiny.PAD], [5]], "after the stop token 1"),
    ],
)
def test_a_wrong_answer_is_named_and_the_session_goes_on(answer, words):
    session = tiny.session(dataset=["It is"], batch_size=1, sampler=Returning(answer))
    with pytest.raises(StateError, match=words) as caught:
        session.step()
    assert "Returning.generate" in str(caught.value) and session.global_step == 0
    session.set(sampler=TorchSampler())
    session.step()
    assert session.global_step == 1


def test_an_error_in_generate_reaches_the_user_and_leaves_no_trace():
    class Failing(Sampler):
        def generate(self, model, prompt_ids, params, seeds):
            raise KeyError("mine")

    model, params = tiny.model(initializer_range=1.0), SamplingParams(max_new_tokens=40, temperature=0)
    expected = TorchSampler().generate(model, [[5, 6], [7]], params, [0, 1])
    session = tiny.session(sampler=Failing(), precision="bfloat16")
    session.model.train()
    with pytest.raises(KeyError, match="mine"):
        session.sample()
    assert session.model.training and torch.is_grad_enabled()
    assert TorchSampler().generate(model, [[5, 6], [7]], params, [0, 1]) == expected


@pytest.mark.parametrize(("sampler", "words"), [(Sampler(), "must define generate"), (Plain, "sampler must be")])
def test_what_cannot_generate_is_refused_at_once(sampler, words):
    with pytest.raises(ConfigError, match=words):
        tiny.session(sampler=sampler)


def test_check_can_refuse_and_close_is_called_on_replacing_and_closing():
    calls = []

    class Careful(Plain):
        def check(self, model, tokenizer):
            calls.append(("check", len(tokenizer)))
            if model.config.model_type != "llama":
                raise ValueError("only Llama")

        def close(self):
            calls.append("close")

    session = tiny.session(sampler=Careful())
    session.set(sampler=Careful())
    session.close()
    assert calls == [("check", 320), ("check", 320), "close", "close"]
    other = tiny.session(tiny.model("gpt2"))
    with pytest.raises(ValueError, match="only Llama"):
        other.set(sampler=Careful())
    assert completion_ids(other) == completion_ids(tiny.session(tiny.model("gpt2")))


@pytest.mark.parametrize("kind", ["llama", "bloom", "t5"])
@pytest.mark.parametrize("lora", [False, True])
def test_a_subclass_that_wraps_torch_sampler_keeps_the_sessions_precision(kind, lora):
    model = with_lora(tiny.model(kind)) if lora else tiny.model(kind)

    def drawn(precision, sampler):
        options = dict(precision=precision, sampler=sampler, batch_size=10, max_new_tokens=30)
        return completion_ids(tiny.session(deepcopy(model), **options))

    sampler = Wrapping()
    assert drawn("bfloat16", sampler) == drawn("bfloat16", TorchSampler()) != drawn("float32", TorchSampler())
    assert sampler.counts == [20]


def test_a_subclass_of_torch_sampler_can_change_the_params():
    class Short(TorchSampler):
        def generate(self, model, prompt_ids, params, seeds):
            return super().generate(model, prompt_ids, replace(params, max_new_tokens=2), seeds)

    assert completion_ids(tiny.session(sampler=Short())) == [ids[:2] for ids in completion_ids(tiny.session())]
    assert repr(Short()) == "Short()"


def test_generate_needs_no_session():
    model, params = tiny.model().eval(), SamplingParams(max_new_tokens=5)
    generate = TorchSampler().generate
    first, second = generate(model, torch.tensor([[5, 6], [5, 6]]), params, np.array([1, 2]))
    assert first != second and generate(model, [[5, 6]], params, [2]) == [second]
    assert generate(model, [[5, 6]], replace(params, stop_ids={second[1]}), [2]) == [second[:2]]
    greedy = replace(params, temperature=0)
    assert generate(model, [[5, 6]], greedy, [0]) == Plain().generate(model, [[5, 6]], greedy, [0])
    assert generate(model, [], params, []) == []


@pytest.mark.parametrize(
    ("prompt_ids", "seeds", "error", "words"),
    [
        (["It is"], [0], DataError, "list of token ids"),
        ([5, 6], [0, 1], DataError, "list of token ids"),
        ([[]], [0], DataError, "empty prompt"),
        ([[999]], [0], DataError, "outside the model's vocabulary"),
        ([[5] * 255], [0], DataError, "the model reads 256"),
        ([[5], [6]], [0], ConfigError, "one int for each prompt"),
        ([[5]], 0, ConfigError, "one int for each prompt"),
        ([[5]], [2**63], ConfigError, "from 0 to"),
    ],
)
def test_generate_refuses_bad_arguments(prompt_ids, seeds, error, words):
    with pytest.raises(error, match=words):
        TorchSampler().generate(tiny.model("gpt2"), prompt_ids, SamplingParams(max_new_tokens=2), seeds)


@pytest.mark.parametrize(
    "wrong", [{"max_new_tokens": 0}, {"temperature": -1}, {"top_k": 1.5}, {"top_p": 0}, {"stop_ids": 1}]
)
def test_sampling_params_refuse_values_out_of_range(wrong):
    with pytest.raises(ConfigError, match=next(iter(wrong))):
        SamplingParams(**({"max_new_tokens": 4} | wrong))


def test_sampling_params_are_keyword_only():
    with pytest.raises(TypeError, match="positional"):
        SamplingParams(4)


@pytest.mark.slow
def test_own_samplers_on_two_processes_with_whole_and_sharded_weights():
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    launch(*torchrun, "--master-port", free_port(), "-m", "tests.sampling.two_processes")
