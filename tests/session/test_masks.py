"""Tokens that are read and not trained on, and the row that a pair came from."""

import pytest
import torch
from torch.nn.functional import logsigmoid

from odpo_kit import Session
from odpo_kit.errors import DataError
from tests import tiny

PROMPT = [5, 6]
CHOSEN, CHOSEN_MASK = [70, 71, 90, 91, 72], [True, True, False, False, True]
REJECTED, REJECTED_MASK = [80, 90, 81], [True, False, True]


def labelled(side, ids, mask):
    labels = [token if own else -100 for token, own in zip(ids, mask, strict=True)]
    return {f"{side}_input_ids": PROMPT + ids, f"{side}_labels": [-100] * len(PROMPT) + labels}


ROW = labelled("chosen", CHOSEN, CHOSEN_MASK) | labelled("rejected", REJECTED, REJECTED_MASK)


def own_logps(model):
    sides = ((CHOSEN, CHOSEN_MASK), (REJECTED, REJECTED_MASK))
    return [tiny.plain_logps(model, PROMPT, ids)[torch.tensor(mask)] for ids, mask in sides]


def plain_loss(name, policy, reference):
    (chosen, rejected), (ref_chosen, ref_rejected) = own_logps(policy), own_logps(reference)
    if name == "simpo":
        return -logsigmoid(0.1 * (chosen.mean() - rejected.mean()) - 0.5)
    margin = (chosen.sum() - ref_chosen.sum()) - (rejected.sum() - ref_rejected.sum())
    return -logsigmoid(0.1 * margin) - 0.3 * chosen.mean()


@pytest.mark.parametrize("name", ["sigmoid", "simpo"])
def test_loss_and_gradient_count_only_the_models_own_tokens(name):
    policy, reference = tiny.model(), tiny.model(seed=1)
    expected = plain_loss(name, policy, reference)
    expected.backward()
    session = tiny.session(
        dataset=[ROW],
        judge=None,
        ref_model=tiny.model(seed=1),
        loss_type=name,
        sft_weight=0.3 * (name == "sigmoid"),
        optimizer=lambda weights: torch.optim.SGD(weights, lr=1),
        learning_rate=1,
        max_grad_norm=None,
    )
    step = session.step()
    assert step.metrics["loss"] == pytest.approx(expected.item(), abs=1e-5)
    assert step.metrics["logps/chosen"] == pytest.approx(own_logps(policy)[0].sum().item(), abs=1e-4)
    assert step.metrics["completions/mean_length"] == 2.5
    assert list(step.scores.tokens().token_id) == [70, 71, 72, 80, 81]
    assert [list(mask) for mask in session.completions.token_mask] == [CHOSEN_MASK, REJECTED_MASK]
    for before, after in zip(policy.parameters(), session.model.parameters(), strict=True):
        torch.testing.assert_close(before - after, before.grad, atol=1e-5, rtol=1e-4)


def test_a_loss_of_your_own_sees_zeros_where_the_mask_is_false():
    seen = []
    session = tiny.session(
        dataset=[ROW], judge=None, loss_type=lambda batch: seen.append(batch) or -batch.chosen_logps.sum(1)
    )
    session.run(2)  # the second time from the cache
    for batch in seen:
        assert batch.chosen_mask.tolist() == [CHOSEN_MASK]
        assert (batch.chosen_logps != 0).tolist() == (batch.ref_chosen_logps != 0).tolist() == [CHOSEN_MASK]
    assert len(seen) == 2


def test_masks_survive_a_frame_a_checkpoint_and_a_replay(tmp_path):
    session = tiny.session(dataset=[ROW], judge=None)
    pairs = session.next_pairs()
    again = session.make_pairs(pairs.to_frame())
    assert session.score(again).tokens().equals(session.score(pairs).tokens())
    assert list(again.to_frame().columns) == list(pairs.to_frame().columns)
    session.update(again)
    weights = tiny.weights(session.model)
    session.step()
    loaded = Session.load(session.save(tmp_path), dataset=[ROW])
    assert tiny.same_weights(tiny.weights(loaded.fork(step=1).model), weights)


def test_masks_that_no_longer_fit_are_refused():
    session = tiny.session(dataset=[ROW], judge=None)
    (row,) = session.next_pairs().to_frame().to_dict("records")
    with pytest.raises(DataError, match="masks do not fit"):
        session.make_pairs([row | {"chosen": " edited"}])
    with pytest.raises(DataError, match="has 2 values for 5 ids"):
        session.make_pairs([row | {"chosen_mask": [True, False]}])
    assert len(session.make_pairs([row | {"chosen_mask": [False] * 5}])) == 0


def test_every_record_names_the_row_that_a_prompt_came_from():
    session = tiny.session()
    step = session.step()
    for frame in (step.samples.to_frame(), step.pairs.to_frame(), step.scores.to_frame(), session.completions):
        assert [tiny.PROMPTS[row] for row in frame.row] == list(frame.prompt) != []
    assert session.sample(tiny.PROMPTS[3:]).to_frame().row.isna().all()


def test_a_column_of_the_users_called_row_stays_theirs():
    rows = [{"prompt": prompt, "row": f"seat {index}"} for index, prompt in enumerate(tiny.PROMPTS)]
    session = tiny.session(dataset=rows, judge=lambda completions, row: tiny.letters(completions))
    assert session.step().pairs.to_frame().row.str.startswith("seat").all()
