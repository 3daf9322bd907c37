"""One step of each of TRL's trainers, and one of a session on the same batch."""

import pytest
from datasets import Dataset
from transformers import TrainerCallback

from odpo_kit import train_reward_model
from odpo_kit.sampling import Sampler
from tests import tiny
from tests.losses import baselines
from tests.losses.baselines import EXAMPLES, PAIRS, assert_close

pytestmark = pytest.mark.slow
ONE_STEP = dict(max_steps=1, max_grad_norm=0, logging_steps=1, save_strategy="no", report_to="none", disable_tqdm=True)
PLAIN = dict(use_cpu=True, bf16=False, gradient_checkpointing=False, **ONE_STEP)


class Gradient(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **others):
        self.value = baselines.gradient_of(model).clone()


def step_of(trainer):
    gradient = Gradient()
    trainer.add_callback(gradient)
    return trainer.train().training_loss, gradient.value


def assert_same_step(session, theirs):
    loss, gradient = theirs
    assert session.step().metrics["loss"] == pytest.approx(loss, rel=1e-4, abs=1e-5)
    assert_close(baselines.first_gradient(session), gradient)


def stored_session(rows, **options):
    reference = baselines.unlikely_reference()
    return tiny.session(
        None, rows, None, ref_model=reference, batch_size=len(rows), shuffle=False, max_grad_norm=None, **options
    )


@pytest.mark.parametrize(
    "loss_type",
    ["sigmoid", "ipo", "hinge", "robust", "exo_pair", "nca_pair", "sppo_hard", "apo_zero", "apo_down", "discopop"],
)
def test_a_loss_on_pairs(loss_type, tmp_path):
    from trl import DPOConfig, DPOTrainer

    options = {"loss_type": loss_type} | ({"label_smoothing": 0.2} if loss_type in ("robust", "exo_pair") else {})
    arguments = DPOConfig(str(tmp_path), per_device_train_batch_size=len(PAIRS), **options, **PLAIN)
    data = {"train_dataset": Dataset.from_list(PAIRS), "processing_class": tiny.tokenizer()}
    trainer = DPOTrainer(tiny.model(), baselines.unlikely_reference(), args=arguments, **data)
    assert_same_step(stored_session(PAIRS, length_normalize=loss_type == "ipo", **options), step_of(trainer))


def test_sft(tmp_path):
    from trl import SFTConfig, SFTTrainer

    rows = [{"prompt": row["prompt"], "completion": row["completion"]} for row in EXAMPLES]
    arguments = SFTConfig(str(tmp_path), per_device_train_batch_size=len(rows), **PLAIN)
    trainer = SFTTrainer(
        tiny.model(), arguments, train_dataset=Dataset.from_list(rows), processing_class=tiny.tokenizer()
    )
    assert_same_step(stored_session(rows, loss_type="sft"), step_of(trainer))


def test_kto(tmp_path):
    from trl import KTOConfig, KTOTrainer

    arguments = KTOConfig(str(tmp_path), per_device_train_batch_size=len(EXAMPLES), undesirable_weight=1.5, **PLAIN)
    data = {"train_dataset": Dataset.from_list(EXAMPLES), "processing_class": tiny.tokenizer()}
    trainer = KTOTrainer(tiny.model(), baselines.unlikely_reference(), args=arguments, **data)
    shuffled = [
        EXAMPLES[tiny.PROMPTS.index(prompt)]
        for prompt in tiny.tokenizer().batch_decode(list(trainer.train_dataset["prompt_ids"]))
    ]
    session = stored_session(shuffled, loss_type="kto", undesirable_weight=1.5)
    assert_same_step(session, step_of(trainer))
    assert session.history["logps/kl_baseline"][0] > 0


class Replayed(Sampler):
    """Writes what TRL sampled."""

    def __init__(self, prompts, completion_ids):
        self.left = list(zip(prompts, completion_ids, strict=True))

    def generate(self, model, prompt_ids, params, seeds):
        texts = tiny.tokenizer().batch_decode(prompt_ids)
        return [self.left.pop([prompt for prompt, _ in self.left].index(text))[1] for text in texts]


@pytest.mark.parametrize(
    ("loss_type", "options"),
    [("grpo", {"beta": 0.0}), ("grpo", {"beta": 0.3, "scale_rewards": "none"}), ("rloo", {"beta": 0.3})],
)
def test_a_policy_gradient(loss_type, options, tmp_path):
    import trl

    sampled = []

    def reward(prompts, completion_ids, **others):
        sampled.append((prompts, completion_ids))
        return [float(sum(ids) % 7) for ids in completion_ids]

    prompts = tiny.PROMPTS[:4]
    named = loss_type.upper()
    theirs = {"use_bias_correction_kl": False} if loss_type == "grpo" else {}
    sizes = {"per_device_train_batch_size": 16, "num_generations": 4, "max_completion_length": 6}
    arguments = getattr(trl, f"{named}Config")(str(tmp_path), **sizes, **options, **theirs, **PLAIN)
    data = {"train_dataset": Dataset.from_dict({"prompt": prompts}), "processing_class": tiny.tokenizer()}
    trainer = getattr(trl, f"{named}Trainer")(tiny.folder(tmp_path / "model"), reward, args=arguments, **data)
    if options["beta"]:
        trainer.ref_model.load_state_dict(tiny.model(seed=1).state_dict())
    step = step_of(trainer)
    ours = {
        "num_generations": 4,
        "max_grad_norm": None,
        "sampler": Replayed(*sampled[0]),
        "ref_model": tiny.model(seed=1),
    }
    assert_same_step(tiny.session(None, prompts, reward, loss_type=loss_type, **ours, **options), step)


def test_a_reward_model(tmp_path):
    from trl import RewardConfig, RewardTrainer

    from tests.judging.test_reward_training import classifier

    options = {"per_device_train_batch_size": len(PAIRS), "optim": "sgd", "learning_rate": 0.1, **PLAIN}
    data = {"train_dataset": Dataset.from_list(PAIRS), "processing_class": tiny.tokenizer()}
    trainer = RewardTrainer(classifier(), RewardConfig(str(tmp_path), **options), **data)
    loss = trainer.train().training_loss
    ours = classifier()
    judge = train_reward_model(ours, PAIRS, tokenizer=tiny.tokenizer(), input_format="text_eos", **options)
    assert judge.metrics["train_loss"] == pytest.approx(loss, rel=1e-4)
    for name, start in classifier().named_parameters():
        assert_close(ours.get_parameter(name) - start, trainer.model.get_parameter(name) - start)
