"""Shares, against a computation that takes a gradient for each pair and runs Adam forwards for each."""

import shutil
import threading
from functools import partial

import pytest
import torch
from torch.nn.functional import logsigmoid

from odpo_kit import Callback, Probe, Session, SyncRefModelCallback
from odpo_kit.debugging import _shares, _tape
from odpo_kit.debugging._progress import reporting_to
from odpo_kit.errors import ConfigError, OdpoWarning, StateError, StorageError
from tests import tiny
from tests.debugging.runs import PAIRS, PROBE, lora, plain_probe, record_of, stepped, stored

pytestmark = pytest.mark.filterwarnings("error:The shares miss", "error:From step")


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors]).double()


def gradient(value, session):
    weights = [weight for weight in session.model.parameters() if weight.requires_grad]
    return flat(torch.autograd.grad(value, weights, materialize_grads=True, retain_graph=True))


def dpo(chosen, rejected, ref_chosen, ref_rejected):
    return -logsigmoid(0.1 * (chosen.sum() - ref_chosen.sum() - rejected.sum() + ref_rejected.sum()))


def simpo(chosen, rejected, *_):
    return -logsigmoid(0.1 * (chosen.mean() - rejected.mean()) - 0.5)


def plain_shares(session, steps, loss=dpo, betas=(0.9, 0.999)):
    """Trains `session`, and gives each pair's share by (step, pair), and the share of each of its tokens."""
    momenta = {}  # each pair's own part of Adam's momentum; and each token's, of the first pair
    shares = {}
    second = 0
    for step in range(1, steps + 1):
        pairs = session.next_pairs()
        terms = {}
        for index, pair in enumerate(pairs.to_frame().itertuples()):
            sides = (pair.chosen_ids, pair.rejected_ids)
            logps = [tiny.plain_logps(session.model, pair.prompt_ids, ids) for ids in sides]
            reference = session.ref_model or session.model
            value = loss(*logps, *(tiny.plain_logps(reference, pair.prompt_ids, ids).detach() for ids in sides))
            terms[step, index] = gradient(value / len(pairs), session)
            if (step, index) == (2, 0):
                (factors,) = torch.autograd.grad(value / len(pairs), logps[1], retain_graph=True)
                terms["token"] = gradient(factors[0] * logps[1][0], session)
        total = sum(value for key, value in terms.items() if key != "token")
        clip = min(1, session.config.max_grad_norm / (total.norm() + 1e-6))
        before = gradient(plain_probe(session), session)
        rate = session.update(pairs).metrics["learning_rate"]
        mean = (before + gradient(plain_probe(session), session)) / 2
        second = betas[1] * second + (1 - betas[1]) * (clip * total) ** 2
        momenta = {key: betas[0] * value for key, value in momenta.items()}
        momenta |= {key: (1 - betas[0]) * clip * value for key, value in terms.items()}
        scale = rate / (1 - betas[0] ** step) / ((second / (1 - betas[1] ** step)).sqrt() + 1e-8)
        for key, momentum in momenta.items():
            shares[key] = shares.get(key, 0) - float(momentum * scale @ mean)
    return shares


CASES = {
    "full weights": (lambda: stored(), {}),
    "lora, with a warm-up and passes of one": (
        lambda: stored(peft_config=lora(), learning_rate=2e-3, warmup_steps=2, micro_batch_size=1),
        {},
    ),
    "online, tied embeddings": (lambda: tiny.session(tiny.model("gpt2"), learning_rate=2e-4), {}),
    "padded path, no reference": (
        # Eager, since older transformers default to sdpa, which leaves out the cap on attention logits.
        lambda: stored(
            policy=tiny.model("gemma2", attn_implementation="eager"), loss_type="simpo", simpo_gamma=0.5, beta=0.1
        ),
        {"loss": simpo},
    ),
    "encoder-decoder": (lambda: stored(policy=tiny.model("t5"), max_grad_norm=0.05), {}),
    "an Adam of one's own": (
        lambda: stored(optimizer=partial(torch.optim.Adam, betas=(0.5, 0.9))),
        {"betas": (0.5, 0.9)},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_shares_equal_those_from_a_gradient_for_each_pair(case):
    make, plain = CASES[case]
    session = make()
    start = plain_probe(session).item()
    expected = plain_shares(session, 3, **plain)
    token = expected.pop("token")
    before = record_of(session)
    blame = session.blame(PROBE)
    frame = blame.to_frame()
    tolerance = 5e-3 * max(map(abs, expected.values()))
    assert frame.set_index(["step", "pair"]).share.to_dict() == pytest.approx(expected, abs=tolerance)
    assert frame.share.is_monotonic_decreasing and len(blame) == len(expected)
    assert blame.change == pytest.approx(plain_probe(session).item() - start, abs=1e-4)
    assert blame.residual == pytest.approx(blame.change - frame.share.sum())
    tokens = blame.tokens()
    assert tokens.groupby(["step", "pair"]).share.sum().to_dict() == pytest.approx(expected, abs=tolerance)
    first = tokens.query("step == 2 and pair == 0 and role == 'rejected' and position == 0")
    assert first.share.item() == pytest.approx(token, abs=tolerance)
    assert record_of(session) == before


def adds_up(blame):
    return abs(blame.residual) < 0.01 * blame.to_frame().share.abs().sum()


def centred(batch):
    """A loss in which each pair's gradient depends on the other pairs of its pass."""
    margins = (batch.chosen_logps - batch.ref_chosen_logps).sum(1) - batch.rejected_logps.sum(1)
    return (margins - margins.mean() - 1) ** 2


def test_shares_add_up_through_every_loss_and_edit():
    session = stored(
        1, callbacks=[SyncRefModelCallback(ref_model_sync_steps=2, ref_model_mixup_alpha=0.5)], sft_weight=0.1
    )
    for loss in ("ipo", "hinge", "simpo", "orpo", centred):
        session.set(loss_type=loss, micro_batch_size=2)
        session.step()
    session.update(session.next_pairs()[[]])
    session.update(session.make_pairs(PAIRS[0]))
    blame = session.blame(PROBE)
    assert adds_up(blame) and len(blame) == 19
    assert blame.curve.value.tolist() == pytest.approx(session.follow(PROBE).value.tolist(), abs=1e-5)


@pytest.mark.parametrize(
    "options", [{"weight_decay": 20}, {"optimizer": partial(torch.optim.Adam, weight_decay=0.1)}], ids=["AdamW", "Adam"]
)
def test_weight_decay_and_earlier_momentum_get_rows_of_their_own(options):
    session = stored(4, **options)
    blame = session.blame(PROBE, since=2)
    frame = blame.to_frame()
    others = frame[frame.source != "pair"].set_index("source").share
    assert sorted(others.index) == ["earlier momentum", "weight decay"]
    assert abs(blame.residual) < 0.1 * others.abs().min()
    assert set(frame.step.dropna()) == {3, 4} and blame.curve.step.tolist() == [2, 3, 4]
    assert set(frame.data_source.dropna()) == {pair["source"] for pair in PAIRS}
    assert (blame.top(99).source == "pair").all()


class Shrink(Callback):
    replayable = True

    def on_step(self, run, metrics):
        with torch.no_grad():
            run.model.lm_head.weight.mul_(0.99)


def test_what_a_callback_or_a_person_did_to_the_weights_is_no_pairs_share():
    session = stored(2, callbacks=[Shrink()])
    with torch.no_grad():
        session.model.lm_head.weight.mul_(0.9)
    blame = stepped(session, 1).blame(PROBE)
    outside = blame.to_frame().query("source == 'change from outside'").share.item()
    assert abs(blame.residual) < 0.01 * abs(outside)


def test_stretches_give_the_same_shares_and_leave_no_files(monkeypatch, tmp_path):
    session = stored(7, callbacks=[Shrink()])
    whole = session.blame(PROBE, since=1).to_frame()
    monkeypatch.setattr(_shares, "stretches", lambda *_: [(1, 2), (2, 4), (4, 5), (5, 7)])
    monkeypatch.setattr(_shares.tempfile, "tempdir", str(tmp_path))
    heard = []
    with reporting_to(lambda *report: heard.append(report)):
        cut = session.blame(PROBE, since=1).to_frame()
    assert cut.share.tolist() == pytest.approx(whole.share.tolist(), abs=1e-6)
    assert [report for report in heard if report[0].startswith("Sharing")][-1][1:] == (16, 16)
    assert not list(tmp_path.glob("odpo-tape-*"))


def test_the_room_for_full_weights_grows_as_the_root_of_the_steps():
    spans = _tape.stretches(0, 600, 4 * 10**9)
    assert len(spans) == 20 and {end - start for start, end in spans} == {30}
    assert _tape.stretches(3, 600, 10**6) == [(3, 600)]


def test_cancelling_leaves_the_session_and_the_disk_as_they_were(monkeypatch, tmp_path):
    session = stored(3)
    before = record_of(session)
    monkeypatch.setattr(_shares.tempfile, "tempdir", str(tmp_path))

    def cancel(label, done, total):
        if done == 4:
            raise InterruptedError

    with pytest.raises(InterruptedError), reporting_to(cancel):
        session.blame(PROBE)
    assert record_of(session) == before and not list(tmp_path.iterdir())
    assert adds_up(session.blame(PROBE))


def test_a_loaded_run_gives_the_same_blame(tmp_path):
    session = stored(3, peft_config=lora(), learning_rate=2e-3, policy=tiny.folder(tmp_path / "model"))
    loaded = Session.load(session.save(tmp_path / "saved"), dataset=PAIRS)
    assert loaded.blame(PROBE).to_frame().equals(session.blame(PROBE).to_frame())


def test_the_top_pairs_are_those_that_moved_the_probe_its_way():
    session = stored(3)
    rising = session.blame(PROBE)
    falling = session.blame(Probe("The cast was", " far too bad", against=" good"))
    assert falling.change == pytest.approx(-rising.change, abs=1e-4)
    assert falling.top(3)[["step", "pair"]].equals(rising.top(3)[["step", "pair"]])
    assert (rising.top(3).share * rising.change > 0).all()


def test_a_large_residual_is_warned_of_and_more_points_mend_it():
    session = stored(2, learning_rate=5e-2)
    with pytest.warns(OdpoWarning, match="The shares miss .* points=4"):
        rough = session.blame(PROBE)
    assert abs(session.blame(PROBE, points=8).residual) < 0.05 * abs(rough.residual)
    assert session.events.empty


class Opaque(torch.autograd.Function):
    """An operation with no forward mode, as a 4-bit product is."""

    @staticmethod
    def forward(ctx, states):
        return states.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def test_a_model_with_no_forward_mode_gives_the_same_shares_but_none_of_tokens():
    model = tiny.model()
    model.model.norm.register_forward_hook(lambda module, inputs, states: Opaque.apply(states))
    blame = stored(2, model).blame(PROBE)
    assert blame.to_frame().share.tolist() == pytest.approx(stored(2).blame(PROBE).to_frame().share.tolist(), abs=1e-4)
    assert "good" in repr(blame)
    with pytest.raises(StateError, match="whole pairs only"):
        blame.tokens()


@pytest.mark.parametrize("kind", ["mixtral", "opt", "bloom", "gemma3_text"])
@pytest.mark.slow
def test_shares_add_up_in_other_families(kind):
    assert adds_up(stored(2, tiny.model(kind), learning_rate=2e-5).blame(PROBE))


def test_half_precision_weights_under_an_adapter(cpu_kernels):
    model = tiny.model().to(torch.bfloat16)
    session = stored(3, model, peft_config=lora(), learning_rate=2e-3)
    blame = session.blame(PROBE)
    assert adds_up(blame) and len(blame.tokens())


def test_masked_tokens_have_no_share():
    asked = {"role": "user", "content": "The plot?"}
    turns = [{"role": "assistant", "content": "good"}, asked, {"role": "assistant", "content": "thin"}]
    pairs = [{"prompt": [asked], "chosen": turns, "rejected": [{"role": "assistant", "content": "bad"}]}]
    session = stepped(tiny.session(None, pairs, None, batch_size=1, learning_rate=2e-4), 2)
    blame = session.blame(Probe("The cast?", "good", against="bad"))
    tokens = blame.tokens()
    assert adds_up(blame) and tokens.share.sum() == pytest.approx(blame.to_frame().share.sum())
    assert "".join(tokens.query("step == 1 and role == 'chosen'").token) == "good<|end|>thin<|end|>"


def test_a_run_that_trains_meanwhile_keeps_its_bits():
    session = stored(2)
    alone = stepped(session.fork(), 12)
    blamed = session.fork()
    thread = threading.Thread(target=stepped, args=(session, 12))
    thread.start()
    blame = blamed.blame(PROBE)
    thread.join()
    assert adds_up(blame) and tiny.same_weights(tiny.weights(session.model), tiny.weights(alone.model))


def test_texts_stay_text():
    pairs = [{"prompt": "<b>$1$", "chosen": "<img src=x>", "rejected": "<script>"}]
    html = stepped(tiny.session(None, pairs, None, batch_size=1, learning_rate=1e-5), 1).blame(PROBE)._repr_html_()
    assert "replay(without" in html and "&lt;b&gt;" in html
    assert not any(markup in html for markup in ("<b>", "<img", "<script", "$1$"))


def test_what_cannot_work_is_refused_with_the_way_that_can(monkeypatch):
    for optimizer in (partial(torch.optim.SGD, lr=0.01), partial(torch.optim.Adam, amsgrad=True)):
        with pytest.raises(StateError, match=r"optimizer is (SGD|Adam with amsgrad)\..*replay\(without"):
            stored(1, optimizer=optimizer).blame(PROBE)
    session = stored()
    with pytest.raises(StateError, match="Train first"):
        session.blame(PROBE)
    session.step()
    with pytest.raises(ConfigError, match="no gradient; follow"):
        session.blame(lambda session: 1.0)
    for bad in ({"since": 1}, {"since": -1}, {"points": 1}, {"points": 2.5}):
        with pytest.raises(ConfigError, match=f"{next(iter(bad))} must be a whole number"):
            session.blame(PROBE, **bad)
    with pytest.raises(ConfigError, match="number of pairs"):
        session.blame(PROBE).top(0.06)
    full = shutil.disk_usage(".")._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    with pytest.raises(StorageError, match=r"TMPDIR .* since="):
        session.blame(PROBE)
