"""`lookahead=1`: the judge works meanwhile, and nothing depends on how long it takes."""

import json
import shutil
import threading
from datetime import date

import pytest
import torch

from odpo_kit import Callback, HumanJudge, LLMJudge, PairwiseJudge, Probe, Rewards, Session
from odpo_kit.errors import ConfigError, DataError, JudgeError, OdpoWarning, StateError
from odpo_kit.judging import _background
from odpo_kit.losses import GroupLoss
from odpo_kit.sampling import TorchSampler
from odpo_kit.sampling._drawing import SampledTokens
from odpo_kit.sampling._vllm_client import Client
from odpo_kit.session import _waiting
from odpo_kit.training._learner import Learner
from tests import tiny
from tests.sampling.test_vllm_without_an_engine import stand_in

PATIENCE = 20  # seconds after which a wait that should have ended fails its test
GRPO = dict(loss_type="grpo", num_generations=3, learning_rate=1e-2)
ROWS = [{"prompt": prompt, "day": date(2024, 1, day)} for day, prompt in enumerate(tiny.PROMPTS, 1)]


def ahead(**arguments):
    return tiny.session(**{"lookahead": 1, "batch_size": 3} | arguments)


def steps(session, count):
    for _ in range(count):
        session.step()
    return session


def same(one, other):
    return tiny.same_weights(tiny.weights(one.model), tiny.weights(other.model))


def ids(samples):
    return samples.to_frame().completion_ids.tolist()


def dated(texts, day):
    """It needs a column that JSON has no form for."""
    return [score + each.day for score, each in zip(tiny.letters(texts), day, strict=True)]


class Noting:
    """A reward that notes for which step it is asked, and first does what `before` has for that step, once."""

    def __init__(self, before=()):
        self.before = dict(before)
        self.asked = []

    def __call__(self, texts, trainer_state):
        self.asked.append(trainer_state.global_step)
        self.before.pop(trainer_state.global_step, lambda: None)()
        return tiny.letters(texts)


def waits_for(event):
    def wait():
        assert event.wait(PATIENCE)

    return wait


def fail():
    raise ConnectionError("no route")


@pytest.fixture(scope="module")
def straight():
    """Four steps with nothing in their way."""
    return steps(ahead(), 4)


def test_a_batch_is_sampled_by_the_weights_of_one_update_earlier():
    session = ahead(learning_rate=0.05)
    session.step()
    before = tiny.weights(session.model)
    session.step()
    plain = steps(ahead(lookahead=0), 2)
    plain.model.load_state_dict(tiny.weights(session.model), strict=False)
    fresh = ids(plain.sample())
    plain.model.load_state_dict(before, strict=False)
    assert ids(session.sample()) == ids(plain.sample()) != fresh
    assert ids(session.step().samples) == ids(plain.sample())


def test_the_judge_works_through_the_update_and_the_next_sampling_and_its_pace_changes_nothing(straight):
    entered = [threading.Event() for _ in range(6)]
    sampled = [threading.Event() for _ in range(7)]

    class Signalling(TorchSampler):
        def generate(self, *arguments):
            completions = super().generate(*arguments)
            next(event for event in sampled if not event.is_set()).set()
            return completions

    def slow(texts, trainer_state):
        entered[trainer_state.global_step].set()
        assert sampled[trainer_state.global_step + 1].wait(PATIENCE)
        return tiny.letters(texts)

    def sees_the_judge_at_work(parameters):
        optimizer = torch.optim.AdamW(parameters, lr=1e-3, weight_decay=0.0, fused=True)
        optimizer.register_step_pre_hook(lambda *_: waits_for(entered[session.global_step + 1])())
        return optimizer

    session = ahead(judge=slow, sampler=Signalling(), optimizer=sees_the_judge_at_work)
    steps(session, 4)
    sampled[5].set()
    assert same(session, straight)
    assert tiny.figures(session.history).equals(tiny.figures(straight.history))


def test_stages_by_hand_and_runs_in_pieces_are_the_same_run(straight):
    judge = Noting()
    session = ahead(judge=judge)
    session.update(session.rank(session.sample()))
    session.next_batch()
    session.update(session.rank(session.sample()))
    session.run(1)
    session.stop()
    assert judge.asked == [0, 1, 2]  # each once, and nothing past the end of the run
    session.set(max_steps=4)
    session.step()
    session.close()
    assert judge.asked == [0, 1, 2, 3]
    assert tiny.figures(session.history).equals(tiny.figures(straight.history))


@pytest.mark.filterwarnings("error:.*not bit for bit")
@pytest.mark.parametrize("options", [{}, GRPO], ids=["dpo", "grpo"])
def test_every_way_back_goes_on_bit_for_bit(options, tmp_path):
    code = dict(dataset=ROWS, judge=dated)
    session = steps(ahead(**code, **options), 2)
    snapshot = session.snapshot()
    others = [session.fork(), Session.load(session.save(tmp_path), **code)]
    steps(session, 2)
    others += [session.fork(step=2), session.fork(), session.fork()]
    others[-2].rewind(2)
    others[-1].rewind(snapshot)
    for other in others:
        assert same(steps(other, 2), session)
        assert tiny.figures(other.history).equals(tiny.figures(session.history))
    assert same(steps(session.replay(), 1), steps(session, 1))


class Longer(PairwiseJudge):
    def __init__(self):
        self.asked = []

    def judge(self, prompts, completions, shuffle_order=True, return_scores=False):
        self.asked.append(completions)
        return [int(second > first) for first, second in completions]


def test_a_killed_run_goes_on_from_its_journal_and_pays_for_no_verdict_twice(tmp_path):
    first = Longer()
    session = steps(ahead(judge=first, num_generations=3, output_dir=tmp_path / "run", resume=True), 2)
    session.next_batch()
    shutil.copytree(tmp_path / "run", tmp_path / "killed", ignore=shutil.ignore_patterns(".*"))
    paid = len(first.asked)
    steps(session, 2).stop()

    second = Longer()
    resumed = ahead(judge=second, num_generations=3, output_dir=tmp_path / "killed", resume=True)
    assert resumed.global_step == 2
    steps(resumed, 2).stop()
    assert same(resumed, session) and second.asked == first.asked[paid:]
    assert [file.name for file in (tmp_path / "killed" / "live").glob("ahead-*")] == ["ahead-4-0.jsonl"]

    third = Longer()
    Session.load(tmp_path / "killed", dataset=tiny.PROMPTS, judge=third).next_batch()
    assert third.asked == []


def test_a_run_from_before_the_option_can_be_resumed_with_it(tmp_path):
    with ahead(lookahead=0, output_dir=tmp_path, resume=True) as session:
        session.step()
    marker = json.loads((tmp_path / "run.json").read_text())
    del marker["started_with"]["options"]["lookahead"]
    (tmp_path / "run.json").write_text(json.dumps(marker))
    assert ahead(output_dir=tmp_path, resume=True).config.lookahead == 1


def test_edits_to_sampling_and_the_judge_take_hold_one_batch_later(tmp_path):
    def large(texts):
        return [100 + score for score in tiny.letters(texts)]

    session = steps(ahead(), 1)
    edits = dict(judge=large, num_generations=3)
    forks = [session.fork(**edits)]
    session.set(**edits)
    forks.append(Session.load(session.save(tmp_path), dataset=tiny.PROMPTS, judge=large))
    found = [session.step() for _ in range(2)]
    assert [(len(step.samples), step.metrics["objective/scores"] > 100) for step in found] == [(6, False), (9, True)]
    assert all(same(steps(other, 2), session) for other in [*forks, session.fork(step=1)])


def test_turning_it_off_uses_up_the_pending_batch():
    session = steps(ahead(lookahead=0, learning_rate=0.05), 1)
    session.set(lookahead=1)
    session.step()
    pending = ids(session.sample())
    session.set(lookahead=0)
    assert pending != ids(session.sample(seed=session.config.seed))
    assert ids(session.step().samples) == pending
    assert ids(session.sample()) == ids(session.sample(seed=session.config.seed))


def test_a_batch_that_the_new_options_cannot_use_is_drawn_again():
    session = steps(ahead(learning_rate=0.05), 1)
    for other in (session.fork(seed=1), session.fork(loss_type="grpo")):
        assert ids(other.sample()) == ids(other.sample(seed=other.config.seed)) != ids(session.sample())
        steps(other, 2)


def test_an_update_on_pairs_of_your_own_leaves_the_pending_batch():
    judge = Noting()
    session = steps(ahead(judge=judge), 1)
    pending = ids(session.sample())
    session.update(session.make_pairs({"prompt": "It was", "chosen": " a joy", "rejected": " dull"}))
    assert ids(session.step().samples) == pending and judge.asked.count(1) == 1
    assert ids(session.fork(step=2).sample()) == pending


@pytest.mark.parametrize("loss_type", ["grpo", "rloo"])
def test_the_ratio_is_to_the_weights_that_sampled_and_is_clipped(loss_type):
    options = dict(loss_type=loss_type, beta=0.0, learning_rate=0.1, max_grad_norm=None)
    session = ahead(**GRPO | options, optimizer=lambda weights: torch.optim.SGD(weights, lr=0.1))
    sampler = tiny.model()
    session.step()
    policy = tiny.model()
    policy.load_state_dict(session.model.state_dict())
    terms = []
    clipped = []
    for row in session.next_batch().to_frame().itertuples():
        gaps = tiny.plain_logps(policy, row.prompt_ids, row.completion_ids)
        gaps = gaps - tiny.plain_logps(sampler, row.prompt_ids, row.completion_ids).detach()
        for ratio in gaps.exp() if loss_type == "grpo" else [gaps.sum().exp()]:
            terms.append(-min(ratio * row.advantage, ratio.clamp(0.8, 1.2) * row.advantage))
            clipped.append(bool(terms[-1] != -ratio * row.advantage))
    assert any(clipped) and not all(clipped)
    loss = torch.stack(terms).mean()
    loss.backward()
    assert session.step().metrics["loss"] == pytest.approx(loss.item(), abs=1e-4)
    for ours, plain in zip(session.model.parameters(), policy.parameters(), strict=True):
        assert torch.allclose(ours, plain - 0.1 * plain.grad, atol=1e-4)


def test_a_loss_of_your_own_gets_the_old_logps():
    def reinforce(group):
        seen.append((group.logps.detach(), group.old_logps))
        return -(group.advantages * group.logps.sum(1)).mean()

    seen = []
    session = steps(ahead(loss_type=GroupLoss(reinforce), batch_size=1, learning_rate=1e-2), 1)
    row = session.sample().to_frame().iloc[0]
    session.step()
    (first, first_old), (second, second_old) = seen
    plain = tiny.plain_logps(tiny.model(), row.prompt_ids, row.completion_ids)
    assert torch.equal(first, first_old) and not torch.allclose(second, second_old, atol=1e-3)
    assert torch.allclose(second_old[0, : len(plain)], plain, atol=1e-5)


def test_blame_adds_up_under_the_ratio():
    blame = steps(ahead(**GRPO | dict(learning_rate=3e-3)), 3).blame(Probe("It was", " a joy"), points=3)
    assert abs(blame.residual) < 0.02 * abs(blame.change)


def test_an_error_is_raised_by_the_step_of_its_batch_and_a_retry_loses_nothing(straight):
    judge = Noting({2: fail})
    session = steps(ahead(judge=judge), 2)
    with pytest.raises(JudgeError, match="no route"):
        session.step()
    steps(session, 2).stop()
    assert same(session, straight) and judge.asked == [0, 1, 2, 2, 3, 4]


@pytest.mark.parametrize("has_raised", [False, True])
def test_a_mended_judge_takes_the_batch_on_which_the_old_one_fails(has_raised, straight):
    session = steps(ahead(judge=Noting({2: fail})), 2)
    if has_raised:
        with pytest.raises(JudgeError):
            session.step()
        session.set(judge=tiny.letters)
    else:
        with pytest.warns(OdpoWarning, match="no route"):
            session.set(judge=tiny.letters)
    assert same(steps(session, 2), straight)


def test_an_interrupt_while_waiting_leaves_the_call_going(straight, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    release = threading.Event()
    judge = Noting({2: waits_for(release)})
    session = steps(ahead(judge=judge), 2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_waiting.Patience, "wait_for", interrupt)
        session.step()
    release.set()
    steps(session, 2).stop()
    assert same(session, straight) and judge.asked == [0, 1, 2, 3, 4]


def test_a_judge_that_hangs_is_given_up_on_by_stop_and_close(straight, monkeypatch):
    monkeypatch.setattr(_waiting, "GRACE", 0.05)
    monkeypatch.setattr(_background, "GRACE", 0.05)
    hangs = threading.Event()
    never = threading.Event()
    judge = Noting({2: lambda: (hangs.set(), never.wait()), 4: never.wait})
    session = ahead(judge=judge)
    session.start(4)
    assert hangs.wait(PATIENCE)
    session.stop()
    assert session.global_step == 2
    assert same(steps(session, 2), straight)
    session.close()
    never.set()


def test_evaluations_and_forks_wait_their_turn_with_the_judge():
    def lingers(texts, trainer_state):
        order.append((trainer_state.global_step, len(texts)))
        if len(order) == 2:
            overlaps.append(other_came.wait(0.2))
        elif len(order) > 2:
            other_came.set()
        return tiny.letters(texts)

    order = []
    overlaps = []
    other_came = threading.Event()
    session = steps(ahead(judge=Rewards({"part": lingers})), 1)
    fork = session.fork()
    fork.evaluate(["It was"], judge=lingers)
    steps(fork, 1).stop()
    assert overlaps == [False] and order == [(0, 6), (1, 6), (1, 2), (2, 6)]


def test_a_callback_that_forks_or_saves_sees_the_pending_batch(straight):
    class Forks(Callback):
        def on_step(self, run, metrics):
            if run.global_step == 2 and not forks:
                forks.append(run.fork())

    forks = []
    steps(ahead(callbacks=[Forks()]), 2)
    assert same(steps(forks[0], 2), straight)


def test_a_stream_is_read_once_and_its_end_is_an_error_only_when_reached():
    class Once:
        reads = 0

        def __iter__(self):
            self.reads += 1
            return iter(tiny.PROMPTS[:8] if self.reads <= allowed else [])

    allowed = 9
    stream = Once()
    session = ahead(dataset=stream)
    session.step()
    allowed = stream.reads
    steps(session, 2)
    with pytest.raises(DataError, match="no rows"):
        session.step()


def test_a_server_draws_during_the_gradient_from_the_weights_before_it(monkeypatch, tmp_path):
    def draw(_, requests, *__):
        happened.append("draw")
        if happened.count("draw") > 1:
            assert gradients.acquire(timeout=PATIENCE)
        answers = [[7 + request.seed % 50, 9] for request in requests]
        both = zip(requests, answers, strict=True)
        return [SampledTokens(ids, tiny.plain_logps(served, request.ids, ids).tolist()) for request, ids in both]

    def reload(_):
        happened.append("weights")
        served.load_state_dict(session.model.state_dict())

    def finish(learner):
        gradients.release()
        return original(learner)

    happened = []
    gradients = threading.Semaphore(0)
    served = tiny.model()
    original = Learner.finish
    sampler = stand_in(monkeypatch, tiny.folder(tmp_path), reload)
    monkeypatch.setattr(Client, "draw", draw)
    monkeypatch.setattr(Learner, "finish", finish)
    session = ahead(sampler=sampler, learning_rate=0.05)
    steps(session, 3)
    assert happened == ["weights", "draw", "draw", "weights", "draw", "weights", "draw"]
    assert session.history["sampler/logp_gap"].max() < 1e-4
    assert same(session.replay(), session)


def test_what_cannot_look_ahead_is_refused():
    pairs = [{"prompt": "It was", "chosen": " a joy", "rejected": " dull"}]
    policy = tiny.model(max_position_embeddings=1024)
    for words, arguments in [
        ("0 or 1", dict(lookahead=2)),
        ("no judge", dict(dataset=pairs, judge=None)),
        ("HumanJudge", dict(judge=HumanJudge())),
        ("model of its own", dict(policy=policy, judge=LLMJudge(policy, "Which?", tokenizer=tiny.tokenizer()))),
    ]:
        with pytest.raises(ConfigError, match=words):
            ahead(**arguments)
    session = ahead(judge=lambda texts: session.log({"asked": 1}))
    with pytest.raises(ConfigError, match="HumanJudge"):
        session.set(judge=HumanJudge())
    with pytest.raises(StateError, match="cannot call it"):
        session.step()
