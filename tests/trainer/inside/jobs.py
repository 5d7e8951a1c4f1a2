"""A small job for each of the five stock trainers, as a script would set it up."""

import os
import random
from functools import cache

import pytest
import torch
import transformers
from peft import LoraConfig

from tests.autotune.training.runs import words
from tests.corpora import byte_tokenizer
from tests.todays import make_todays
from tests.trainer.reference import assert_close

KINDS = "Trainer", "SFT", "DPO", "KTO", "GRPO"
TIMES = "runtime", "per_second", "step_time", "preparation_time"


def save_model(folder, case="llama", dtype=torch.float32, **changes):
    tokenizer = byte_tokenizer(pad_token="</s>")
    ids = {"bos_token_id": 256, "eos_token_id": 257, "pad_token_id": None}
    make_todays(case, vocab_size=263, max_position_embeddings=512, **ids | changes).to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def stock_class(kind):
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import trl

    return transformers.Trainer if kind == "Trainer" else getattr(trl, f"{kind}Trainer")


def count_of_a(completions, **_):
    return [sum(letter in "abcdefghijklmnopqrstuvwxyz" for letter in text) / 4 for text in completions]


@cache
def examples(kind, count):
    rng = random.Random(f"{kind} {count}")
    make = {
        "Trainer": lambda: {"input_ids": [rng.randrange(64, 70) for _ in range(rng.randint(3, 30))]},
        "SFT": lambda: {"prompt": words(rng), "completion": words(rng)},
        "DPO": lambda: {"prompt": words(rng), "chosen": words(rng), "rejected": words(rng, "xyz")},
        "KTO": lambda: {"prompt": words(rng), "completion": words(rng), "label": rng.random() < 0.5},
        "GRPO": lambda: {"prompt": words(rng, most=8)},
    }
    return [make[kind]() for _ in range(count)]


def make_trainer(made, kind, model, out, lora=None, extra=None, rows=29, **options):
    """`made` is the class. An epoch ends in a short step."""
    import datasets
    import trl

    options = {
        **{"max_steps": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "weight_decay": 0.1},
        **{"learning_rate": 1e-3, "adam_epsilon": 1e-4, "warmup_steps": 1, "max_grad_norm": 0.5, "logging_steps": 1},
        **{"use_cpu": not torch.cuda.is_available(), "bf16": False, "save_strategy": "no", "report_to": "none"},
        **{"disable_tqdm": True, "per_device_eval_batch_size": 2},
        **({"num_generations": 2, "max_completion_length": 6} if kind == "GRPO" else {}),
        **options,
    }
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    sets = {"train_dataset": rows, "eval_dataset": 8}
    given = {name: datasets.Dataset.from_list(examples(kind, count)) for name, count in sets.items()}
    if options.get("precompute_ref_log_probs"):  # TRL's ranks share those through a file beside the data's.
        folder = f"{out}-{made.__module__}"
        for name, data in given.items() if torch.distributed.get_rank() == 0 else ():
            data.save_to_disk(f"{folder}/{name}")
        torch.distributed.barrier()
        given = {name: datasets.load_from_disk(f"{folder}/{name}") for name in given}
    given |= {"processing_class": tokenizer} | (extra or {})
    adapters = None if lora is None else LoraConfig(r=3, task_type="CAUSAL_LM", **lora)
    if kind != "Trainer":
        given |= {"reward_funcs": count_of_a} if kind == "GRPO" else {}
        config = getattr(trl, f"{kind}Config")(str(out), **options)
        return made(**{"model": model, "args": config, "peft_config": adapters} | given)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model)
    if adapters:
        from peft import get_peft_model

        torch.manual_seed(0)
        loaded = get_peft_model(loaded, adapters)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return made(loaded, transformers.TrainingArguments(str(out), **options), collator, **given)


def figures(trainer):
    lines = trainer.state.log_history
    return [{key: float(value) for key, value in line.items() if not key.endswith(TIMES)} for line in lines]


def assert_same_job(ours, stock):
    for line, expected in zip(figures(ours), figures(stock), strict=True):
        assert line.keys() == expected.keys(), line.keys() ^ expected.keys()
        # While the model is still its reference, every pair is a tie, which the processor's rounding decides.
        if all(abs(expected.get(f"rewards/{side}", 1)) < 2e-5 for side in ("chosen", "rejected")):
            line.pop("rewards/accuracies", None)
        for key, value in line.items():
            # A reward is a small difference of sums of log-probabilities.
            assert value == pytest.approx(expected[key], rel=1e-4, abs=2e-5, nan_ok=True), (key, line, expected)
    assert_same_weights(ours.model, stock.model)


def assert_same_weights(model, expected):
    theirs = expected.state_dict()
    for name, weight in model.state_dict().items():
        assert_close(weight.float(), theirs[name].float(), name, floor=1e-2)
