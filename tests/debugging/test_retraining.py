"""A replay with other pairs, against a run whose pairs were edited by hand."""

import pandas as pd
import pytest
import torch

from odpo_kit import Session, SyncRefModelCallback
from odpo_kit.averaging import sync_reference
from odpo_kit.errors import ConfigError, DataError, OdpoWarning, StateError
from tests import tiny
from tests.debugging.runs import PROBE, lora, record_of, stepped, stored

pytestmark = pytest.mark.filterwarnings("error:From step")


def same(first, second):
    return tiny.same_weights(tiny.weights(first.model), tiny.weights(second.model))


def by_hand(session, steps, edit):
    for step in range(1, steps + 1):
        session.set(beta=0.1 * step)
        session.update(edit(step, session.next_pairs()))
        if step == 3:
            sync_reference(session.model, session.ref_model, 0.5)
    return session


@pytest.mark.parametrize("make_options", [dict, lambda: {"peft_config": lora()}], ids=["full", "lora"])
@pytest.mark.parametrize("synced_by_callback", [False, True])
@pytest.mark.slow
def test_a_replay_is_the_run_of_someone_who_edited_those_pairs_by_hand(make_options, synced_by_callback):
    def run(edit):
        callbacks = (
            [SyncRefModelCallback(ref_model_sync_steps=2, ref_model_mixup_alpha=0.9)] if synced_by_callback else []
        )
        return by_hand(stored(micro_batch_size=1, learning_rate=1e-2, callbacks=callbacks, **make_options()), 5, edit)

    session = run(lambda step, pairs: pairs)
    edited = run(lambda step, pairs: {2: pairs.drop([0, 2]), 3: pairs[[]], 4: pairs.swap(1)}.get(step, pairs))
    before = record_of(session)
    without = pd.DataFrame({"step": [2, 2, 3, 3, 3], "pair": [0, 2, 0, 1, 2]})
    replayed = session.replay(without=without, swap=pd.DataFrame({"step": [4], "pair": [1]}))
    assert same(replayed, edited) and not same(replayed, session) and record_of(session) == before
    assert replayed.history.loss.equals(edited.history.loss)
    assert "without 5 pairs and with 1 pair swapped" in replayed.monitor.label
    assert replayed.follow(PROBE).equals(edited.follow(PROBE))
    assert same(stepped(replayed, 1), stepped(edited, 1))


def test_online_it_asks_no_judge_and_logs_no_score_that_it_did_not_earn(tmp_path):
    calls = []

    def judge(completions):
        calls.append(1)
        return tiny.letters(completions)

    session = tiny.session(tiny.folder(tmp_path / "model"), judge=judge, output_dir=str(tmp_path / "run"))
    session.watch("probe", PROBE)
    stepped(session, 3)
    assert same(session.replay(), session)
    replayed = session.replay(without=session.completions.query("step == 2").head(1))
    assert len(calls) == 3 and replayed.output_dir is None
    assert (session.history["pairs/used"] - replayed.history["pairs/used"]).tolist() == [0, 1, 0]
    assert replayed.history["objective/scores"].isna().tolist() == [False, True, True]
    assert replayed.history.probe.tolist() == replayed.follow(PROBE).value[1:].tolist()
    loaded = Session.load(replayed.save(tmp_path / "saved"), dataset=tiny.PROMPTS, judge=judge)
    assert same(loaded.fork(step=2), replayed.fork(step=2))
    session.close()


def test_each_kind_of_frame_names_its_pairs():
    session = stored(4)
    expected = session.replay(without=pd.DataFrame({"row": [4]}))
    assert 4 not in expected.completions.row.tolist() and len(expected.completions) == 2 * 10
    frames = [
        session.blame(PROBE).to_frame().query("row == 4"),
        session.completions.query("row == 4"),
        session.trace(" bad").pairs,
        pd.DataFrame({"row": [4.0]}),
    ]
    assert all(same(session.replay(without=frame), expected) for frame in frames)


def test_rows_that_name_no_pair_are_refused_or_named():
    session = stored(2, weight_decay=0.1)
    blame = session.blame(PROBE)
    refused = [
        ([1, 2], ConfigError, "rows of a frame"),
        (blame, ConfigError, r"blame\.top"),
        (pd.DataFrame({"prompt": ["It is"]}), DataError, "neither `step` nor `row`"),
        (pd.DataFrame({"step": [3]}), DataError, "no pair with {'step': 3}"),
        (pd.DataFrame({"row": [None]}), DataError, "no pair with"),
        (blame.to_frame(), DataError, "weight decay"),
        (stored(2, seed=5).blame(PROBE).top(6), DataError, "from this session"),
    ]
    for frame, error, message in refused:
        with pytest.raises(error, match=message):
            session.replay(without=frame)
    with pytest.raises(DataError, match="both without and swap"):
        session.replay(without=blame.top(1), swap=blame.top(2))
    with pytest.warns(OdpoWarning, match="names no pair"):
        assert same(session.replay(without=blame.top(0)), session)
    online = stepped(tiny.session(num_generations=3), 1)
    with pytest.warns(OdpoWarning, match="Passed over 4 completions"):
        assert online.replay(without=online.completions).history["pairs/used"].tolist() == [0]


def test_a_change_from_outside_after_the_first_edit_is_refused():
    session = stored(2)
    with torch.no_grad():
        session.model.lm_head.weight.mul_(0.9)
    session.step()
    with pytest.raises(StateError, match=r"fork\(step=1\)"):
        session.replay(without=pd.DataFrame({"step": [1]}))
    assert same(session.replay(without=pd.DataFrame({"step": [3]})), session.fork(step=2))
