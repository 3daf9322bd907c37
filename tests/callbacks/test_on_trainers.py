import copy
import math
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, GenerationConfig, ProgressCallback

from odpo_kit.callbacks import (
    BEMACallback,
    LogCompletionsCallback,
    MergeModelCallback,
    RichProgressCallback,
    SyncRefModelCallback,
    WinRateCallback,
)
from odpo_kit.errors import ConfigError, DataError, ModelError, OdpoWarning
from odpo_kit.hooks import Callback
from tests import tiny, trainers
from tests.trainers import HELD_OUT, SHORT, Fixed, logged


def lora():
    return LoraConfig(target_modules=["q_proj", "v_proj"], lora_alpha=64, task_type="CAUSAL_LM")


def load(folder):
    return tiny.weights(AutoModelForCausalLM.from_pretrained(folder))


def completions(model):
    """What the model writes from the random numbers that callbacks use."""
    session = tiny.session(copy.deepcopy(model), max_new_tokens=64)
    return session.compare(HELD_OUT, **SHORT).to_frame().policy.tolist()


class Trail(Callback):
    """The weights at every step."""

    def on_start(self, run):
        self.weights = [tiny.weights(run.model)]

    def on_step(self, run, metrics):
        self.weights.append(tiny.weights(run.model))


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("reference", ["ref_model", "none", "add_adapter"])
def test_the_win_rate_is_logged_at_the_start_and_at_each_evaluation(tmp_path, reference, soft):
    model = tiny.model()
    if reference == "add_adapter":
        model.add_adapter(lora())
    trainer = trainers.plain(tmp_path, model, max_steps=12)
    if reference == "ref_model":
        trainer.ref_model = tiny.model(seed=1)
    callback = WinRateCallback(Fixed(), trainer, SHORT, use_soft_judge=soft)
    trainer.add_callback(callback)
    trainer.train()

    steps, table = range(0, 13, 2), callback.table
    assert logged(trainer, "eval_win_rate") == dict.fromkeys(steps, 0.5)
    assert logged(trainer, "eval_avg_win_prob") == pytest.approx(dict.fromkeys(steps, 0.4) if soft else {})
    assert list(table) == ["step", "prompt", "reference_model", "policy", "winner_index"]
    assert table.winner_index.tolist() == [1, 0] * 7
    assert table.reference_model.tolist() == completions(tiny.model(seed=int(reference == "ref_model"))) * 7
    assert table.policy.tolist()[-2:] == completions(model) != completions(tiny.model())


def test_evaluation_callbacks_leave_the_run_as_it_was(tmp_path):
    def restless(completions):
        return torch.rand(len(completions)).tolist()

    class Modes(Callback):
        def on_step(self, run, metrics):
            assert run.model.training and run.tokenizer.padding_side == "right"

    watchers = [WinRateCallback(restless, None, SHORT), LogCompletionsCallback(None, SHORT, freq=1), Modes()]
    runs = []
    for callbacks in ([], watchers):  # dropout is on, so a draw from the global generator would show
        runs.append(trainers.plain(tmp_path, tiny.model("gpt2"), callbacks, logging_steps=1))
        runs[-1].train()
    assert tiny.same_weights(*(tiny.weights(trainer.model) for trainer in runs))
    assert logged(runs[0], "loss") == logged(runs[1], "loss")


def test_named_sets_get_their_own_keys_and_can_pick_the_best_checkpoint(tmp_path):
    def answer(completions, prompt_length):
        return [len(text) % length for text, length in zip(completions, prompt_length, strict=True)]

    sets = {
        name: trainers.texts(tiny.PROMPTS[:n]).add_column("prompt_length", [7] * n) for name, n in [("a", 2), ("b", 5)]
    }
    callback = WinRateCallback(answer, generation_config=SHORT, num_prompts=3)
    best = dict(
        save_strategy="steps", save_steps=2, metric_for_best_model="eval_a_win_rate", load_best_model_at_end=True
    )
    trainer = trainers.plain(tmp_path, callbacks=[callback, MergeModelCallback()], eval_dataset=sets, **best)
    trainer.train()
    assert logged(trainer, "eval_b_judged") == {0: 3, 2: 3, 4: 3}
    assert callback.table.dataset.tolist() == list("aabbb") * 3
    assert trainer.state.best_metric == max(logged(trainer, "eval_a_win_rate")[step] for step in (2, 4))
    folder, start = trainer.state.best_model_checkpoint, tiny.weights(tiny.model())
    assert_close(load(f"{folder}/merged"), {name: (value + start[name]) / 2 for name, value in load(folder).items()})


@pytest.mark.parametrize(
    ("freq", "options", "steps"), [(None, {}, [2, 4]), (3, {}, [3]), (None, dict(eval_strategy="epoch"), [5])]
)
def test_completions_are_logged_at_their_interval(tmp_path, freq, options, steps):
    callback = LogCompletionsCallback(generation_config=GenerationConfig(max_new_tokens=4), num_prompts=1, freq=freq)
    trainer = trainers.plain(tmp_path, callbacks=[callback], max_steps=steps[-1], **options)
    trainer.train()
    ids = tiny.tokenizer()(HELD_OUT[0], return_tensors="pt").input_ids
    greedy = trainer.model.eval().generate(ids, max_new_tokens=4, do_sample=False)[0, ids.shape[1] :]
    assert callback.table.step.tolist() == steps
    assert callback.table.iloc[-1].tolist() == [steps[-1], HELD_OUT[0], tiny.tokenizer().decode(greedy)]


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        (dict(update_freq=2), [2, 4, 6, 8]),
        (dict(update_freq=3), [3, 6, 9]),
        (dict(update_freq=2, update_after=3), [5, 7, 9]),
        (dict(update_freq=2, bias_power=0), [2, 4, 6, 8]),
        (dict(update_freq=2, ema_power=0), [2, 4, 6, 8]),
    ],
)
def test_bema_updates_on_schedule_and_its_folder_holds_the_formula(tmp_path, options, steps):
    callback, trail = BEMACallback(**options), Trail()
    trainers.plain(tmp_path, callbacks=[callback, trail], max_steps=9, eval_strategy="no").train()
    assert callback.update_steps == steps
    for name, saved in load(tmp_path / "bema").items():
        average = origin = trail.weights[options.get("update_after", 0)][name]
        for step in steps:
            b, a = (10 + step) ** -options.get("ema_power", 0.5), (10 + step) ** -options.get("bias_power", 0.2)
            average = (1 - b) * average + b * trail.weights[step][name]
        assert_close(saved, average + a * (trail.weights[steps[-1]][name] - origin))


def test_a_run_too_short_for_bema_warns_and_saves_nothing(tmp_path):
    with pytest.warns(OdpoWarning, match="step 400"):
        trainers.plain(tmp_path, callbacks=[BEMACallback()]).train()
    assert not (tmp_path / "bema").exists()


@pytest.mark.parametrize("every", [False, True])
def test_each_merge_is_of_its_own_checkpoint(tmp_path, every):
    target = tiny.folder(tmp_path / "target", seed=1)
    callback = MergeModelCallback(weights=[3, 1], target=target, merge_at_every_checkpoint=every)
    trainers.plain(tmp_path, callbacks=[callback], save_strategy="steps", save_steps=2).train()
    folders, other = sorted(tmp_path.glob("checkpoint-*/merged")), load(target)
    assert [folder.parent.name for folder in folders] == ["checkpoint-2", "checkpoint-4"][not every :]
    for folder in folders:
        assert_close(load(folder), {name: 0.75 * own + 0.25 * other[name] for name, own in load(folder.parent).items()})


@pytest.mark.parametrize("method", ["ties", "dare_ties"])
def test_the_base_of_a_merge_is_the_starting_model(tmp_path, method):
    trainer = trainers.plain(tmp_path, callbacks=[MergeModelCallback(method, density=0.25)])
    trainer.train()
    name = "model.layers.0.mlp.up_proj.weight"
    start, policy, merged = (
        w[name] for w in (tiny.weights(tiny.model()), tiny.weights(trainer.model), load(tmp_path / "merged"))
    )
    kept = merged != start
    assert kept.float().mean().item() == pytest.approx(0.25, abs=0.04)
    assert_close((merged - start)[kept], (policy - start)[kept] * (1 if method == "ties" else 4))


@pytest.mark.parametrize(("target", "repo"), [(True, "me/run-checkpoint-4-merged"), ("me/mine", "me/mine")])
@pytest.mark.parametrize("fails", [False, True])
def test_a_merge_is_pushed_and_a_failed_upload_leaves_it_whole(tmp_path, hub, recwarn, target, repo, fails):
    hub.refuses_commits = fails
    trainers.plain(tmp_path / "run", callbacks=[MergeModelCallback(push_to_hub=target)], save_strategy="steps").train()
    folder = tmp_path / "run" / "checkpoint-4" / "merged"
    uploaded = hub.repositories[repo].files.get("model.safetensors")
    assert uploaded == (None if fails else (folder / "model.safetensors").read_bytes())
    assert any(f"whole in {str(folder)!r}" in str(warning.message) for warning in recwarn) == fails
    assert load(folder).keys() == tiny.weights(tiny.model()).keys()


@pytest.mark.parametrize("added_later", [False, True])
def test_rich_progress_replaces_the_trainers_bar(tmp_path, capsys, added_later):
    callbacks = [] if added_later else [RichProgressCallback()]
    trainer = trainers.plain(tmp_path, callbacks=callbacks, disable_tqdm=False, logging_steps=1)
    if added_later:
        trainer.add_callback(RichProgressCallback())
    trainer.train()
    shown = capsys.readouterr().out
    for part in (
        "Training",
        "4/4",
        "Evaluation",
        "1/1",
        *(f"{logged(trainer, n)[4]:.4g}" for n in ("loss", "eval_loss")),
    ):
        assert part in shown
    assert "{'loss'" not in shown and trainer.pop_callback(ProgressCallback) is None


def everything(ref_model=None):
    return SimpleNamespace(
        sync=SyncRefModelCallback(ref_model, ref_model_sync_steps=2, ref_model_mixup_alpha=0.5),
        win=WinRateCallback(tiny.letters, generation_config=SHORT),
        log=LogCompletionsCallback(generation_config=SHORT),
        bema=BEMACallback(update_freq=1),
        merge=MergeModelCallback("ties"),
        rich=RichProgressCallback(),
    )


@pytest.mark.parametrize("adapter", [False, True])
@pytest.mark.slow
def test_a_resumed_trainer_equals_the_straight_run(tmp_path, adapter):
    base, results = tiny.folder(tmp_path / "base"), []
    for name, resume in [("straight", None), ("resumed", str(tmp_path / "straight" / "checkpoint-2"))]:
        model = AutoModelForCausalLM.from_pretrained(base)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model = get_peft_model(model, lora()) if adapter else model
        reference = copy.deepcopy(model).requires_grad_(False)
        ours = everything(reference)
        trainer = trainers.plain(tmp_path / name, model, vars(ours).values(), save_strategy="steps", save_steps=2)
        trainer.train(resume_from_checkpoint=resume)
        weights = [tiny.weights(model), tiny.weights(reference), *map(load, (tmp_path / name).glob("bema"))]
        weights.append(load(tmp_path / name / "checkpoint-4" / "merged"))
        results.append((weights, [ours.win.table.to_dict(), ours.log.table.to_dict(), ours.bema.update_steps]))
    assert len(results[0][0]) == 4
    assert_close(results[0][0], results[1][0], rtol=0, atol=0)
    assert results[0][1] == results[1][1]


@pytest.mark.slow
def test_all_callbacks_run_on_trls_dpo_trainer(tmp_path):
    ours, trail = everything(), Trail()
    ours.sync, ours.merge = SyncRefModelCallback(None, 2, 1.0), MergeModelCallback()
    trainer = trainers.dpo(tmp_path, tiny.model(), [*vars(ours).values(), trail], ref_model=tiny.model())
    trainer.train()
    losses, start, end = logged(trainer, "loss"), trail.weights[0], trail.weights[-1]
    assert losses[3] == pytest.approx(math.log(2), abs=1e-4) != losses[2]
    assert logged(trainer, "eval_win_rate") == {0: 0.5, 2: 0.5, 4: 0.5}  # the reference has just caught up
    assert ours.win.table.reference_model.tolist()[-2:] == ours.log.table.completion.tolist()[-2:]
    assert_close(load(tmp_path / "bema"), ours.bema.weights())
    assert_close(load(tmp_path / "checkpoint-4" / "merged"), {name: (start[name] + end[name]) / 2 for name in end})


@pytest.mark.slow
def test_the_starting_model_is_not_the_policy_though_trl_patches_its_forward(tmp_path):
    model = tiny.model("gemma2")  # sampled through its own forward
    win, merge = WinRateCallback(tiny.letters, generation_config=SHORT), MergeModelCallback(weights=[1, 0])
    trainer = trainers.dpo(tmp_path, model, [win, merge], peft_config=lora(), learning_rate=0.1)
    trainer.train()
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4" / "merged")
    assert win.table.reference_model.tolist()[-2:] == completions(tiny.model("gemma2"))
    assert win.table.policy.tolist()[-2:] == completions(merged) != completions(tiny.model("gemma2"))


@pytest.mark.slow
def test_a_sync_that_would_change_nothing_is_refused(tmp_path):
    options = dict(ref_model=tiny.model(), precompute_ref_log_probs=True)
    for trainer in (trainers.plain(tmp_path), trainers.dpo(tmp_path, tiny.model(), **options)):
        trainer.add_callback(SyncRefModelCallback())
        with pytest.raises(ConfigError, match="no reference to move"):
            trainer.train()


def test_what_a_callback_cannot_serve_is_refused_before_the_first_step(tmp_path):
    with pytest.raises(ConfigError, match="eval_dataset"):
        WinRateCallback(Fixed(), SimpleNamespace(eval_dataset=None))
    with pytest.raises(DataError, match=r"eval_dataset.*'prompt'.*input_ids"):
        LogCompletionsCallback(SimpleNamespace(eval_dataset=trainers.texts(HELD_OUT).remove_columns("prompt")))
    cases = [
        (MergeModelCallback(target=tiny.model(vocab_size=330)), ModelError, "embed_tokens"),
        (LogCompletionsCallback(), ConfigError, "freq"),
    ]
    for callback, kind, message in cases:
        trainer = trainers.plain(tmp_path, callbacks=[callback], eval_strategy="no", eval_steps=None)
        with pytest.raises(kind, match=message):
            trainer.train()
        assert trainer.state.global_step == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: WinRateCallback(tiny.letters, use_soft_judge=True), "pairwise"),
        (lambda: WinRateCallback(Fixed(), num_prompts=0), "num_prompts"),
        (lambda: WinRateCallback(Fixed(), generation_config=GenerationConfig(num_beams=2)), "num_beams"),
        (lambda: LogCompletionsCallback(generation_config={"temprature": 1}), "'temperature'"),
        (lambda: SyncRefModelCallback(ref_model_mixup_alpha=2), "ref_model_mixup_alpha"),
        (lambda: SyncRefModelCallback(512), "ref_model"),
        (lambda: BEMACallback(update_freq=0), "update_freq"),
        (lambda: MergeModelCallback("tie"), "'ties'"),
        (lambda: MergeModelCallback(weights=[1]), "list of 2"),
    ],
)
def test_a_bad_argument_is_named_at_once(make, message):
    with pytest.raises(ConfigError, match=message):
        make()
