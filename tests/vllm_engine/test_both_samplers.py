"""What holds for the engine in this process and for the server alike."""

import pytest
import torch

from odpo_kit.errors import ConfigError
from odpo_kit.sampling import SamplingParams, TorchSampler, VLLMServerSampler
from tests import tiny
from tests.vllm_engine.engines import LONGEST, PROMPTS, draw, gap, shortened
from tests.vllm_engine.policies import ADAPTERS, nudge, policy

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", ["full", "add_adapter", *ADAPTERS])
def test_logps_are_the_policys_before_and_after_an_update(sampler, kind, tied):
    model = policy(kind, tie_word_embeddings=tied)
    old = draw(sampler, model, top_p=0.8)
    assert gap(model, old) < 1e-3
    nudge(model, seed=2)
    assert gap(model, old) > 0.05
    assert gap(model, draw(sampler, model)) < 1e-3


def test_long_prompts_get_nothing_from_the_cache_of_older_weights(sampler):
    model, prompts = policy(), [[3 + (n * 7) % 300 for n in range(300)]] * 2
    draw(sampler, model, prompts)
    nudge(model)
    assert gap(model, draw(sampler, model, prompts), prompts) < 1e-3


def test_weights_are_sent_only_when_they_changed(sampler, sendings):
    model = policy("lora")
    draw(sampler, model)
    draw(sampler, model)
    assert len(sendings) == 1
    draw(sampler, nudge(model))
    assert len(sendings) == 2


def test_100_syncs_of_a_lora_policy_leave_the_base_bit_for_bit(sampler, sendings):
    model = policy("lora").to(torch.bfloat16)
    base = {name: value for name, value in tiny.weights(model).items() if "lora_" not in name}
    for seed in range(100):
        draw(sampler, nudge(model, seed), [[5]], max_new_tokens=1)
    assert len(sendings) == 100
    assert tiny.same_weights(base, {name: value for name, value in tiny.weights(model).items() if name in base})


def test_a_completion_depends_on_its_own_seed_alone(sampler):
    model, seeds = policy(), [2**63 - 1, 7, 8]
    together = [ids for ids, _ in draw(sampler, model, [[5, 6]] * 3, seeds=seeds)]
    assert together == [draw(sampler, model, [[5, 6]], seeds=[seed])[0].ids for seed in seeds]
    assert len(set(map(tuple, together))) == 3


def test_greedy_completions_are_those_of_the_model_itself(sampler):
    model, options = policy(), dict(temperature=0, max_new_tokens=30)
    expected = [ids for ids, _ in draw(TorchSampler(), model, **options)]
    assert any(len(set(ids)) < len(ids) for ids in expected)  # so a repetition penalty would show
    assert [ids for ids, _ in draw(sampler, model, **options)] == expected


@pytest.mark.parametrize("options", [dict(top_k=0), dict(top_k=3), dict(top_k=0, top_p=0.5)])
def test_tokens_follow_temperature_top_k_and_top_p(sampler, options):
    model, count = policy(), 300
    with torch.no_grad():
        chances, tokens = (model(torch.tensor([[5, 6]])).logits[0, -1] / 0.4).softmax(0).sort(descending=True)
    kept = options["top_k"] or int((chances.cumsum(0) - chances < options.get("top_p", 2)).sum())
    drawn = [ids[0] for ids, _ in draw(sampler, model, [[5, 6]] * count, temperature=0.4, max_new_tokens=1, **options)]
    assert set(drawn) <= set(tokens[:kept].tolist())
    expected = (chances[0] / chances[:kept].sum()).item()
    assert abs(drawn.count(tokens[0].item()) / count - expected) < 4 * (expected * (1 - expected) / count) ** 0.5 + 1e-6


def test_the_repetition_penalty_and_stop_strings_act_as_with_the_model_itself(sampler):
    model, options = policy(), dict(temperature=0, max_new_tokens=20, repetition_penalty=3.0)
    whole = [ids for ids, _ in draw(TorchSampler(), model, **options)]
    assert whole != [ids for ids, _ in draw(TorchSampler(), model, temperature=0, max_new_tokens=20)]
    stop = next(text for token in whole[0][5:15] if (text := tiny.tokenizer().decode(token)).isascii())
    options |= dict(stop_strings=[stop], tokenizer=tiny.tokenizer())
    drawn = draw(sampler, model, **options)
    assert [ids for ids, _ in drawn] == [ids for ids, _ in draw(TorchSampler(), model, **options)] != whole
    assert gap(model, drawn) < 1e-3


def test_min_p_and_top_p_keep_the_same_tokens_as_with_the_model_itself(sampler):
    model, options = policy(), dict(temperature=1.0, top_k=0, min_p=0.2, top_p=0.7, max_new_tokens=1)
    theirs, ours = (
        {ids[0] for ids, _ in draw(each, model, [[5, 6]] * 300, **options)} for each in (sampler, TorchSampler())
    )
    assert theirs == ours and len(ours) > 1


def test_every_stop_id_ends_a_completion_and_stays_in_it(sampler):
    model = policy()
    free = [ids for ids, _ in draw(sampler, model)]
    stops = frozenset({free[0][1], free[1][3]})
    expected = [ids[: next((n + 1 for n, token in enumerate(ids) if token in stops), None)] for ids in free]
    assert [ids for ids, _ in draw(sampler, model, stop_ids=stops)] == expected != free


def test_a_completion_that_the_engine_would_cut_is_refused(sampler):
    model = policy()
    with pytest.raises(ConfigError, match="max_model_len is 512"):
        draw(sampler, model, [[5] * (LONGEST - 5)])
    assert len(draw(sampler, model, [[5] * (LONGEST - 6)])[0].ids) == 6
    assert gap(model, draw(sampler, model), PROMPTS) < 1e-3


@pytest.mark.parametrize("kind", ["full", "lora"])
def test_a_session_its_fork_and_its_past_each_sample_from_their_own_weights(sampler, kind):
    def step_gap(session):
        return session.step().metrics["sampler/logp_gap"]

    session = tiny.session(policy(kind), sampler=sampler, learning_rate=1e-2)
    past = session.snapshot()
    assert step_gap(session) < 1e-3
    fork = session.fork(seed=1)
    assert max(step_gap(each) for each in (fork, fork, session, fork, session)) < 1e-3
    session.sample()
    session.rewind(past)
    assert step_gap(session) < 1e-3


def test_generate_can_be_called_with_no_session(sampler):
    model, greedy = policy("lora"), SamplingParams(max_new_tokens=8, temperature=0)
    expected = TorchSampler().generate(model, PROMPTS, greedy, [0, 1, 2])
    assert sampler.generate(model, PROMPTS, greedy, [0, 1, 2]) == expected
    assert sampler.generate(model, [], greedy, []) == []


def test_a_session_calls_the_generate_of_a_subclass(sampler, request):
    session = tiny.session(policy(), sampler=sampler)
    whole = session.sample().to_frame().completion_ids
    session.set(
        sampler=shortened(request.getfixturevalue("server").url if type(sampler) is VLLMServerSampler else None)
    )
    assert list(session.step().samples.to_frame().completion_ids) == [ids[:2] for ids in whole] != list(whole)


def test_looking_does_not_go_through_the_engine(sampler, sendings):
    session = tiny.session(policy(), sampler=sampler)
    session.compare(["The movie was"])
    assert not sendings
