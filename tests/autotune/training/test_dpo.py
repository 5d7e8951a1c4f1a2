"""DPO through `autotune train`, against TRL's DPOTrainer in one process."""

import copy
import json
import random
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.autotune.training.runs import metrics, passed, saved_base, write_chats, write_pairs
from tests.todays import make_todays, plan_for, with_splits
from tests.trainer.reference import assert_close
from trainer.models.describe import describe

TRAIN = ["train", "--model", "base", "--data", "pairs.jsonl", "--out", "run"]


def by_trl(model, rows, steps, **options):
    """Every step has all of the pairs."""
    import datasets
    from trl import DPOConfig, DPOTrainer

    config = DPOConfig(
        "trl",
        **{"max_steps": steps, "per_device_train_batch_size": len(rows), "lr_scheduler_type": "constant"},
        **{"learning_rate": 1e-3, "adam_epsilon": 1e-4, "beta": 0.3, "use_cpu": True, "bf16": False},
        **{"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "logging_steps": 1},
    )
    data, tokenizer = datasets.Dataset.from_list(rows), AutoTokenizer.from_pretrained("base")
    trainer = DPOTrainer(model, args=config, train_dataset=data, processing_class=tokenizer, **options)
    trainer.train()
    return trainer.state.log_history[:steps]


def assert_same_figures(theirs):
    for ours, line in zip(metrics(), theirs, strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((line["loss"], line["grad_norm"]), rel=1e-4)
        assert ours["margin"] == pytest.approx(line["rewards/margins"], rel=1e-4, abs=1e-4)
        assert ours["step"] == 1 or ours["accuracy"] == pytest.approx(line["rewards/accuracies"])


@pytest.mark.parametrize(("case", "ranks", "stages"), [("llama", 3, 1), ("qwen3_moe", 4, 2), ("qwen3.5", 2, 1)])
def test_random_plans_train_as_trl_does(cli, case, ranks, stages):
    moe = {"router_aux_loss_coef": 0.0, "moe_intermediate_size": 32, "hidden_size": 48} if "moe" in case else {}
    model, rng = saved_base(make_todays(case, vocab_size=263, max_position_embeddings=512, **moe)), random.Random(case)
    rows, shape = write_pairs("pairs.jsonl", 7), describe(model)
    Path("plan.json").write_text(with_splits(rng, plan_for(rng, ranks, shape, stages), shape).model_dump_json())
    recipe = ["--lr", 1e-3, "--eps", 1e-4, "--dpo-beta", 0.3, "--batch-tokens", 2000, "--epochs", 3]
    ended = passed(cli(*TRAIN, "--plan", "plan.json", *recipe))
    assert "by DPO with a beta of 0.3" in ended.err and "Its rejected one" in ended.err and "accuracy 100%" in ended.err
    model = AutoModelForCausalLM.from_pretrained("base")
    assert_same_figures(by_trl(model, rows, 3, ref_model=copy.deepcopy(model)))
    for name, weight in AutoModelForCausalLM.from_pretrained("run/model").state_dict().items():
        assert_close(weight, model.state_dict()[name], name)


def test_an_adapter_is_its_own_reference_as_in_trl(cli):
    saved_base(), write_chats("chats.jsonl", 8)
    first = ["--data", "chats.jsonl", "--lora-rank", 2, "--lr", 1e-2, "--steps", 2, "--nproc", 1, "--no-tune"]
    passed(cli("train", "--model", "base", *first, "--out", "first"))
    rows = write_pairs("pairs.jsonl", 5)
    recipe = ["--lr", 1e-3, "--eps", 1e-4, "--dpo-beta", 0.3, "--batch-tokens", 2000, "--nproc", 2, "--no-tune"]
    for steps in (1, 3):
        passed(cli("train", "--adapter", "first/adapter", *TRAIN[3:], *recipe, "--steps", steps))
        next(
            Path("run").glob("reference-*")
        ).unlink()  # A resume makes it again, from the start and not the checkpoint.
    model = AutoPeftModelForCausalLM.from_pretrained("first/adapter", is_trainable=True)
    assert_same_figures(by_trl(model, rows, 3))
    passed(cli("train", "--out", "first", "--steps", 3))  # It writes over the adapter.
    passed(cli("train", "--adapter", "first/adapter", *TRAIN[3:], "--steps", 4))
    Path("first").rename("gone")
    passed(cli("train", "--out", "run", "--steps", 5))
    Path("run/start-adapter").rename("lost")
    ended = cli("train", "--out", "run", "--steps", 6)
    assert ended.status == 2 and "needs the adapter that it started from" in ended.err


def test_defaults_hold_out_pairs_and_tune(cli, brief_profiles):
    saved_base(), write_pairs("pairs.jsonl", 40)
    ended = passed(cli(*TRAIN, "--epochs", 0.5, "--eval-fraction", 0.2, "--nproc", 2))
    assert "1e-06, the default for DPO" in ended.err and "held-out loss fell from 0.6931" in ended.out
    assert metrics()[0]["loss"] == pytest.approx(torch.tensor(2.0).log().item(), abs=1e-4)
    assert json.loads(Path("run/plan.json").read_text())["batch_tokens"] == 256


@pytest.mark.parametrize(
    ("row", "options", "cause"),
    [
        ({"prompt": "Q", "chosen": "A", "rejected": ""}, [], "its rejected is empty"),
        ({"prompt": "Q", "completion": "A"}, [], "no chosen and rejected answers"),
        ({"prompt": "Q", "chosen": "A" * 600, "rejected": "B"}, [], "--overlong"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, ["--overlong", "split"], "cannot be split"),
    ],
)
def test_a_bad_pair_is_refused_with_its_cause(cli, row, options, cause):
    saved_base(), write_pairs("pairs.jsonl", 3)
    with Path("pairs.jsonl").open("a") as file:
        print(json.dumps(row), file=file)
    ended = cli(*TRAIN, "--steps", 1, *options)
    assert ended.status == 2 and cause in ended.err, ended


def test_a_mix_of_pairs_and_chats_is_refused(refused):
    saved_base(), write_chats("chats.jsonl", 8), write_pairs("pairs.jsonl", 5)
    mix = ["--data", "chats.jsonl:1", "--data", "pairs.jsonl:1"]
    assert "A mix takes one kind" in refused("train", "--model", "base", *mix, "--steps", 1)
