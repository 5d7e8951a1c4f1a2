"""Fine-tuning on chats against TRL's SFTTrainer. The two take turns, a step each, in the same processes."""

import json
import random
import tempfile
import time
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainerCallback

from benchmarks.post_training.turns import as_launched
from benchmarks.race import stock_model
from trainer import Plan, Trainer
from trainer.comm.world import synchronize
from trainer.data.batches import Batches
from trainer.data.chat.forms import COLUMNS, chat_of
from trainer.data.corpus import Corpus, DataOptions, open_data
from trainer.data.order import Order
from trainer.data.reading.folders import FileRules
from trainer.data.reading.rows import rows_of
from trainer.data.reading.sources import find_sources
from trainer.models.finding import find_model
from trainer.models.source import ModelSource
from trainer.plan import Lora
from trainer.run.config.data import as_batch
from trainer.workers.worker import Worker


@dataclass(frozen=True)
class ChatJob:
    base: ModelSource
    source: ModelSource  # With any adapters.
    tokenizer: Any
    chats: list[list[dict[str, str]]]
    corpus: Corpus  # The same chats.
    rows: int
    seq_len: int


def made_up_chats(path: Path, count: int, longest: int) -> Path:
    """Each asks for the rest of a passage of Python's manual. `longest` is in characters."""
    rng, text = random.Random(0), " ".join(" ".join(topics.values()).split())
    with path.open("w") as file:
        for _ in range(count):
            length = rng.randint(longest // 10, longest)
            passage = text[(start := rng.randrange(len(text) - length)) : start + length]
            print(json.dumps({"prompt": passage[: length // 5], "completion": passage[length // 5 :]}), file=file)
    return path


def chats_in(data: Path) -> list[list[dict[str, str]]]:
    sources = find_sources(str(data), FileRules())
    return [chat_of(row).messages for source in sources for _, row in rows_of(source, COLUMNS, lambda _: None)]


def chat_job(
    model: str | Path,
    lora: Lora | None,
    tokenizer: Any,
    data: Path,
    size: tuple[int, int],
    cache: Path,
    quantize: str | None = None,
) -> ChatJob:
    base, sources = find_model(model), find_sources(str(data), FileRules())
    options = DataOptions(base.shape.vocabulary, size[1], cache, tokenizer, tokenizer.eos_token_id, overlong="cut")
    corpus, _ = open_data(str(data), sources, options)
    return ChatJob(base, find_model(model, lora=lora, quantize=quantize), tokenizer, chats_in(data), corpus, *size)


@dataclass
class Steps:
    times_s: list[float] = field(default_factory=list)
    scored: list[int] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return sum(self.scored) / sum(self.times_s)


def trl_settings(job: ChatJob, ranks: int) -> dict[str, dict[str, Any]]:
    """Each keeps examples apart, and has about the same tokens in a step."""
    rows, chats = job.rows // ranks, job.corpus.chats
    examples = round(rows * job.seq_len * chats.examples / chats.tokens)
    unpadded = {"pad_to_multiple_of": None}
    return {
        "packed": {"packing": True, "per_device_train_batch_size": rows},
        "packed, a row a pass": {"packing": True, "gradient_accumulation_steps": rows},
        "an example a pass": {"gradient_accumulation_steps": examples, **unpadded},
        "grouped by length": {
            "per_device_train_batch_size": -(-examples // 2),
            "gradient_accumulation_steps": 2,
            "train_sampling_strategy": "sequential",
            **unpadded,
        },
    }


def _grouped(job: ChatJob, examples: int, warm_up: int, timed: int) -> list[list[dict[str, str]]]:
    """The best that grouping by length could do, in steps that are spread evenly over the lengths.

    TRL's own sampler starts with the longest examples, so its first steps would not stand for an epoch.
    """
    ranked = sorted(job.chats, key=lambda chat: len(job.tokenizer.apply_chat_template(chat)["input_ids"]))
    middles = [0.5] * warm_up + [(step + 0.5) / timed for step in range(timed)]
    return [chat for middle in middles for chat in ranked[int(middle * (len(ranked) - examples)) :][:examples]]


class _Turns(TrainerCallback):
    def __init__(self, worker: Worker, job: ChatJob, plan: Plan | None) -> None:
        self.steps, self.scored = {"ours": Steps(), "TRL": Steps()}, 0
        self._worker, self._job, self._turns = worker, job, count()
        self._batches = Batches(job.corpus, Order(len(job.corpus.span), job.seq_len, job.rows, 0, True))
        self._trainer = plan and Trainer(job.source, plan)

    def _start(self) -> None:
        dist.barrier()
        self._started = time.perf_counter()

    def _end(self, name: str, scored: int) -> None:
        synchronize(self._worker.device)
        dist.barrier()
        self.steps[name].times_s.append(time.perf_counter() - self._started)
        self.steps[name].scored.append(scored)

    def our_step(self) -> None:
        self._start()
        batch = as_batch(self._batches.read(next(self._turns)), self._job.source.shape)
        self._trainer.step(batch)
        self._end("ours", batch.labels)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._start()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._end("TRL", self.scored)
        if self._trainer:
            self.our_step()


def take_turns(
    worker: Worker, job: ChatJob, plan: Plan | None, settings: dict[str, Any] | None, warm_up: int, timed: int
) -> dict[str, Steps]:
    """With no plan or no settings, the other runs alone. TRL's time leaves out its data loader."""
    turns = _Turns(worker, job, plan)
    if settings is not None:
        if settings.get("train_sampling_strategy") == "sequential":
            examples = settings["per_device_train_batch_size"] * settings["gradient_accumulation_steps"]
            job = replace(job, chats=_grouped(job, examples * worker.world_size, warm_up, timed))
        _run_trl(worker, job, settings, warm_up + timed, turns)
    for _ in range(warm_up + timed if settings is None else 0):
        turns.our_step()
    return {name: Steps(each.times_s[warm_up:], each.scored[warm_up:]) for name, each in turns.steps.items()}


def _run_trl(worker: Worker, job: ChatJob, settings: dict[str, Any], steps: int, turns: _Turns) -> None:
    as_launched(worker)
    import datasets
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    class Counting(SFTTrainer):
        def get_batch_samples(self, *args: Any) -> Any:
            batches, scored = super().get_batch_samples(*args)
            turns.scored = int(scored)  # Of all ranks.
            return batches, scored

    cuda, lora = worker.device.type == "cuda", job.source.lora
    model = stock_model(job.base, worker.device).to(torch.bfloat16 if cuda and lora else torch.float32)
    adapters = lora and LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=lora.targets)
    kind = "activation" if hasattr(SFTConfig, "activation_checkpointing") else "gradient"  # As a GPU image's has it.
    with tempfile.TemporaryDirectory() as scratch:
        if job.source.quantize:
            save_model(model, f"{scratch}/model.safetensors", {"format": "pt"})  # save_pretrained writes on one rank.
            model.config.save_pretrained(scratch)
            config = BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=model.dtype
            )
            model = AutoModelForCausalLM.from_pretrained(
                scratch, quantization_config=config, device_map={"": worker.device}
            )
        options = {
            **{"max_steps": steps, "max_length": job.seq_len, "assistant_only_loss": True, "learning_rate": 1e-4},
            **{"use_cpu": not cuda, "bf16": cuda, "optim": "adamw_torch_fused", f"{kind}_checkpointing": False},
            **{"ddp_find_unused_parameters": False, "ddp_broadcast_buffers": False, "per_device_train_batch_size": 1},
            **{"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "logging_steps": 1},
        }
        trainer = Counting(
            model,
            SFTConfig(scratch, **options | settings),
            train_dataset=datasets.Dataset.from_dict({"messages": job.chats}),
            processing_class=job.tokenizer,
            peft_config=adapters,
            callbacks=[turns],
        )
        trainer.train()
        assert not model.is_gradient_checkpointing
