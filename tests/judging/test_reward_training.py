import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForSequenceClassification

from odpo_kit import HumanJudge, RewardModel, Session, train_reward_model
from odpo_kit.errors import ConfigError, DataError, OdpoWarning, StorageError
from tests import tiny
from tests.judging.test_human import labelled

pytestmark = pytest.mark.slow
PAIRS = [{"prompt": prompt, "chosen": " good", "rejected": " bad"} for prompt in tiny.PROMPTS]
QUICK = dict(learning_rate=1e-2, epochs=3, disable_tqdm=True, use_cpu=True)


def classifier():
    config = tiny.model().config
    config.num_labels = 1
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return AutoModelForSequenceClassification.from_config(config)


@pytest.mark.parametrize("peft_config", [None, LoraConfig(r=2, task_type="SEQ_CLS")])
def test_it_learns_and_its_folder_remembers_the_format_and_the_metrics(peft_config, tmp_path):
    base = tiny.folder(tmp_path / "base")
    options = dict(output_dir=tmp_path / "judge", input_format="text_eos", peft_config=peft_config, **QUICK)
    judge = train_reward_model(base, PAIRS[:7], eval_dataset=PAIRS[7:], **options)
    assert judge.metrics["eval_accuracy"] == 1 > judge.metrics["eval_accuracy_low"]
    loaded = RewardModel(tmp_path / "judge")
    as_text = RewardModel(tmp_path / "judge", input_format="text")
    asked = (["It is"], [" good"])
    assert loaded.metrics == judge.metrics and loaded(*asked) == judge(*asked) != as_text(*asked)
    session = tiny.session(judge=judge)
    session.step()
    assert Session.load(session.save(tmp_path / "run"), dataset=tiny.PROMPTS).judge(*asked) == judge(*asked)


def test_the_loss_is_bradley_and_terrys_also_over_accumulated_batches():
    untrained = RewardModel(classifier(), tiny.tokenizer(), input_format="text")
    good, bad = (torch.tensor(untrained(tiny.PROMPTS, [text] * 10)) for text in (" good", " bad"))
    options = QUICK | {"max_steps": 1, "batch_size": 5, "gradient_accumulation_steps": 2}
    judge = train_reward_model(classifier(), PAIRS, tokenizer=tiny.tokenizer(), **options)
    assert judge.metrics["train_loss"] == pytest.approx(-torch.sigmoid(good - bad).log().mean().item(), rel=1e-4)


def test_a_persons_labels_become_a_reward_model_in_one_call():
    me = HumanJudge()
    labelled(me, tiny.PROMPTS, [(" bad", " good")] * 10)
    judge = train_reward_model(classifier(), me, tokenizer=tiny.tokenizer(), **QUICK)
    good, bad = judge(["We left"] * 2, [" good", " bad"])
    assert good > bad


def test_chats_are_read_by_the_template_and_a_pair_of_equal_answers_is_named():
    rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in PAIRS[:3]]
    with pytest.warns(OdpoWarning, match="1 of 4 pairs are left out, first row 3"):
        judge = train_reward_model(
            classifier(), [*rows, rows[0] | {"rejected": " good"}], tokenizer=tiny.tokenizer(), **QUICK
        )
    assert "input_format='chat'" in repr(judge) and judge.metrics["train_pairs"] == 3


def test_bad_arguments_are_refused_before_a_model_is_loaded(tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    for error, words, options in [
        (ConfigError, "learning_rate", {"learning_rte": 1}),
        (ConfigError, "SEQ_CLS", {"peft_config": LoraConfig()}),
        (DataError, "rejected", {"eval_dataset": [{"prompt": "It", "chosen": " is"}]}),
        (StorageError, "other files", {"output_dir": tmp_path}),
    ]:
        with pytest.raises(error, match=words):
            train_reward_model("./no-such-model", PAIRS, **options)
