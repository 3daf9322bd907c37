import math

import pytest
import torch
from pandas.testing import assert_frame_equal
from peft import LoraConfig, get_peft_model
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from odpo_kit import Session
from odpo_kit.averaging import merge
from odpo_kit.callbacks import (
    BEMACallback,
    LogCompletionsCallback,
    MergeModelCallback,
    RichProgressCallback,
    SyncRefModelCallback,
    WinRateCallback,
)
from odpo_kit.callbacks._completions import _figures_to_log
from odpo_kit.errors import ConfigError, OdpoWarning
from tests import tiny
from tests.trainers import HELD_OUT, Fixed

LORA = dict(peft_config=LoraConfig(target_modules=["q_proj", "v_proj"], lora_alpha=64))


def load(folder):
    return tiny.weights(AutoModelForCausalLM.from_pretrained(folder))


def lengths(completions):
    return [len(text) for text in completions]


def everything():
    return [
        SyncRefModelCallback(ref_model_sync_steps=2, ref_model_mixup_alpha=0.5),
        WinRateCallback(lengths),
        LogCompletionsCallback(freq=1),
        BEMACallback(update_freq=1, update_after=1),
        MergeModelCallback("dare_ties"),
        RichProgressCallback(),
    ]


def memory(callbacks):
    _, win, log, bema, *_ = callbacks
    return (
        win.table.to_dict(),
        log.table.to_dict(),
        bema.update_steps,
        {n: w.tolist() for n, w in bema.weights().items()},
    )


@pytest.mark.parametrize("adapter", [{}, LORA], ids=["full", "lora"])
@pytest.mark.slow
def test_a_run_saved_and_loaded_midway_equals_the_straight_run(tmp_path, adapter):
    base, shared = tiny.folder(tmp_path / "base"), dict(eval_dataset=HELD_OUT, eval_steps=2, **adapter)
    ours, theirs = everything(), everything()
    straight = tiny.session(base, callbacks=theirs, output_dir=tmp_path / "straight", **shared)
    straight.run(6)
    with tiny.session(base, callbacks=everything(), output_dir=tmp_path / "broken", **shared) as first:
        first.run(3)
    loaded = Session.load(
        tmp_path / "broken", dataset=tiny.PROMPTS, judge=tiny.letters, eval_dataset=HELD_OUT, callbacks=ours
    )
    with pytest.warns(OdpoWarning, match="replaced-1"):  # the first part's bema/ is set aside
        loaded.run(3)

    assert tiny.same_weights(tiny.weights(loaded.model), tiny.weights(straight.model))
    assert tiny.same_weights(tiny.weights(loaded.ref_model), tiny.weights(straight.ref_model))
    assert_frame_equal(tiny.figures(loaded.history), tiny.figures(straight.history), check_exact=True)
    assert memory(ours) == memory(theirs) and ours[3].update_steps == [2, 3, 4, 5, 6]
    for folder in ("bema", "checkpoint-6/merged"):
        assert tiny.same_weights(load(tmp_path / "broken" / folder), load(tmp_path / "straight" / folder))


def test_a_fork_and_a_rewind_carry_the_callbacks_without_sharing_them(tmp_path):
    callbacks = everything()
    session = tiny.session(callbacks=callbacks, eval_dataset=HELD_OUT, eval_steps=2, output_dir=tmp_path / "parent")
    for _ in range(3):
        session.step()
    snapshot, before, reference = session.snapshot(), memory(callbacks), tiny.weights(session.ref_model)
    fork = session.fork(output_dir=tmp_path / "fork")
    fork.run(2)
    assert memory(callbacks) == before and tiny.same_weights(tiny.weights(session.ref_model), reference)

    session.step()
    session.rewind(snapshot)
    assert memory(callbacks) == before
    session.run(2)
    for folder in ("bema", "checkpoint-5/merged"):
        assert tiny.same_weights(load(tmp_path / "fork" / folder), load(tmp_path / "parent" / folder))


def test_the_callbacks_judge_replaces_the_sessions_own_in_the_history():
    callback = WinRateCallback(Fixed(), use_soft_judge=True)
    history = tiny.session(callbacks=[callback], eval_dataset=HELD_OUT, eval_steps=2).run(4).set_index("step")
    assert history.eval_win_rate.dropna().to_dict() == {0: 0.5, 2: 0.5, 4: 0.5}
    assert history.eval_avg_win_prob.dropna().tolist() == pytest.approx([0.4] * 3)


def test_no_figure_of_the_training_judges_win_rate_is_left_beside_the_callbacks():
    def undecided(completions):
        return [None] * len(completions)

    history = tiny.session(callbacks=[WinRateCallback(undecided)], eval_dataset=HELD_OUT, eval_steps=1).run(1)
    assert history.filter(like="win_rate").isna().all().all()
    assert history.eval_failed.tolist() == [2, 2]


def test_watching_changes_nothing_and_shows_what_compare_shows():
    win, log = WinRateCallback(lengths), LogCompletionsCallback()
    watched, alone = tiny.session(callbacks=[win, log], eval_dataset=HELD_OUT, eval_steps=2), tiny.session()
    watched.run(4)
    alone.run(4)
    assert tiny.same_weights(tiny.weights(watched.model), tiny.weights(alone.model))
    compared = alone.compare(HELD_OUT).to_frame()
    assert win.table.policy.tolist()[-2:] == log.table.completion.tolist()[-2:] == compared.policy.tolist()
    assert win.table.reference_model.tolist() == compared.reference.tolist() * 3


def test_a_full_sync_under_lora_resets_the_loss_and_spares_the_base():
    session = tiny.session(callbacks=[SyncRefModelCallback(None, 3, 1.0)], learning_rate=1e-2, **LORA)
    before = {name: value for name, value in tiny.weights(session.model).items() if "lora_" not in name}
    losses = session.run(4).loss.tolist()
    assert losses[3] == pytest.approx(math.log(2), abs=1e-6) != losses[2]
    for model in (session.model, session.ref_model):
        assert all(torch.equal(model.get_parameter(name), value) for name, value in before.items())


@pytest.mark.parametrize("method", ["linear", "ties"])
def test_a_merge_uses_the_starting_model_even_after_the_reference_has_moved(tmp_path, method):
    callbacks = [
        SyncRefModelCallback(None, 1, 1.0),
        MergeModelCallback(method, density=1, merge_at_every_checkpoint=True),
    ]
    tiny.session(callbacks=callbacks, output_dir=tmp_path, save_steps=2).run(3)
    start, share = tiny.weights(tiny.model()), 0.5 if method == "linear" else 1
    for folder in (tmp_path / "checkpoint-2", tmp_path / "checkpoint-3"):
        assert_close(
            load(folder / "merged"), {name: start[name].lerp(own, share) for name, own in load(folder).items()}
        )


def test_bema_is_saved_again_at_each_end_and_a_users_file_is_kept(tmp_path):
    callback = BEMACallback(update_freq=1)
    session = tiny.session(callbacks=[callback], output_dir=tmp_path)
    session.run(1)
    (tmp_path / "bema" / "notes.txt").write_text("mine")
    session.run(1)
    assert tiny.same_weights(load(tmp_path / "bema"), callback.weights())
    assert not list((tmp_path / "bema").glob("replaced-*")) and (tmp_path / "bema" / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("adapter", [{}, LORA], ids=["full", "lora"])
def test_averaged_weights_and_a_soup_of_checkpoints_can_stand_in_for_the_live_ones(tmp_path, adapter):
    bema, base = BEMACallback(update_freq=1), tiny.folder(tmp_path / "base")
    session = tiny.session(
        base, callbacks=[bema], output_dir=tmp_path / "run", save_steps=1, learning_rate=0.05, **adapter
    )
    session.run(2)
    soup, live = merge(session.checkpoints), session.compare(tiny.PROMPTS).to_frame().policy.tolist()
    last = merge(session.checkpoints, weights=[0, 1])
    assert session.compare(tiny.PROMPTS, weights=last).to_frame().policy.tolist() == live
    for weights in (soup, bema.weights()):
        assert session.compare(tiny.PROMPTS, weights=weights).to_frame().policy.tolist() != live
    session.save_pretrained(tmp_path / "soup", weights=soup)
    assert tiny.same_weights(load(tmp_path / "soup"), soup)


def test_bema_is_saved_whole_where_the_adapter_sits_on_an_earlier_one(tmp_path):
    base = AutoModelForCausalLM.from_pretrained(tiny.folder(tmp_path / "base"))
    earlier = get_peft_model(base, LoraConfig(target_modules=["o_proj"], init_lora_weights=False))
    live = BEMACallback(update_freq=1, ema_power=0, bias_power=math.inf)
    session = tiny.session(earlier, callbacks=[live], output_dir=tmp_path / "run", **LORA)
    session.run(1)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "bema")
    assert_close(*(tiny.plain_logps(model, [5, 6], [7, 8]) for model in (saved, session.model)))
    assert 'library_name: "transformers"' in (tmp_path / "run" / "bema" / "README.md").read_text()


def test_a_fork_without_a_folder_trains_and_says_that_it_merged_nothing(tmp_path):
    fork = tiny.session(callbacks=[MergeModelCallback()], output_dir=tmp_path).fork()
    with pytest.warns(OdpoWarning, match="wrote nothing"):
        fork.run(1)
    assert not list(tmp_path.rglob("merged"))


def test_rich_progress_counts_to_the_end_of_the_run_in_place_of_the_sessions_bar(capsys):
    session = tiny.session(callbacks=[RichProgressCallback()], eval_dataset=HELD_OUT, eval_steps=3)
    history = session.run(3)
    shown = capsys.readouterr()
    for part in ("Training", "3/3", "Evaluation", "win_rate", f"{history.loss.iloc[-1]:.4g}"):
        assert part in shown.out
    assert "3/3" not in shown.err


def test_tensorboard_holds_the_history_with_the_callbacks_figures(tmp_path):
    options = dict(eval_dataset=HELD_OUT, eval_steps=2, output_dir=tmp_path, report_to="tensorboard")
    with tiny.session(callbacks=[WinRateCallback(Fixed())], **options) as session:
        history = session.run(2).set_index("step")
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for name in ("loss", "eval_win_rate"):
        points = events.Scalars(name)
        assert [point.step for point in points] == history[name].dropna().index.tolist()
        assert [point.value for point in points] == pytest.approx(history[name].dropna().tolist())


@pytest.mark.parametrize(
    ("callback", "options", "message"),
    [
        (MergeModelCallback(), {}, "output_dir"),
        (WinRateCallback(Fixed()), {}, "eval_dataset"),
        (LogCompletionsCallback(), dict(eval_dataset=HELD_OUT), "freq"),
        (SyncRefModelCallback(), dict(loss_type="simpo"), "no reference to move"),
    ],
)
def test_a_session_that_a_callback_cannot_serve_is_refused_when_made(callback, options, message):
    with pytest.raises(ConfigError, match=message):
        tiny.session(callbacks=[callback], **options)


def test_a_rate_that_the_callbacks_judge_lacks_takes_its_interval_with_it():
    logged = {f"eval_{rate}{end}": 0.9 for rate in ("lc_win_rate", "avg_win_prob") for end in ("", "_low", "_high")}
    figures = _figures_to_log({"eval_win_rate": 0.5}, None, logged)
    assert all(math.isnan(figures[name]) for name in logged)
