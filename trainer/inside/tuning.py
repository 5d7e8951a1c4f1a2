"""Tunes a plan for a stock trainer's job: each rank runs its part of `autotune run` on the job's first batches."""

import json
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from trainer.batch import KEYS, Batch, read_batch
from trainer.comm.world import gathered
from trainer.data.packing import IGNORED
from trainer.engine.start import ModelObject
from trainer.errors import InputError, RunError
from trainer.inside.forward import Rows, rows_of
from trainer.inside.settings import precision_of
from trainer.inside.sharded import as_source
from trainer.layout.shape import ModelShape
from trainer.models.lora.experts import rank_and_targets
from trainer.models.weights import CPU, fork_rng
from trainer.plan import Plan, load_plan
from trainer.private.trl import prompt_ids

SAMPLED_STEPS = 32
USABLE_SHARE = 0.9
SCRATCH = "_tuning"  # push_to_hub() leaves out a name that begins so.


def tuned_plan(trainer: Any, options: Mapping[str, Any], device: torch.device) -> Plan:
    """Returns the plan that the output folder has for so many ranks, and tunes one if it has none."""
    ranks, out = dist.get_world_size(), Path(trainer.args.output_dir)
    if (first := _stored(out)) and first.world_size != ranks:
        out /= f"{ranks}-ranks"
    if plan := _stored(out):
        if dist.get_rank() == 0:
            print(f"The plan is the earlier {out / 'plan.json'}. To tune again, use another folder.", file=sys.stderr)
        return plan
    if trainer.train_dataset is None:
        return Plan(world_size=ranks)
    source, scratch, leads = as_source(trainer.model), out / SCRATCH, dist.get_rank() == 0
    batches = _first_batches(trainer, source.shape)
    try:
        job = gathered(_write_job(trainer, source, batches, scratch) if leads else None)[0]
        flags = {"nproc": ranks, "out": out} | job | _memory(trainer, device) | dict(options)
        command = [sys.executable, "-m", "autotune", "run"]
        command += [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        status = subprocess.run(command, env=_environment(device), stdout=subprocess.DEVNULL, check=False).returncode
        if any(gathered(status)) or not (plan := _stored(out)):
            raise RunError("The tuning has failed, for the cause above. Mend that, or give with_plan a plan.")
    finally:
        shutil.rmtree(scratch / "data", ignore_errors=True)
    if leads:
        print(f"The plan is {out / 'plan.json'}. To see its trials: autotune dashboard {out}", file=sys.stderr)
    return plan


def _stored(out: Path) -> Plan | None:
    path = out / "plan.json"
    return load_plan(path) if gathered(path.exists())[0] else None


def _first_batches(trainer: Any, shape: ModelShape) -> list[Batch]:
    """It reads a loader of its own, and leaves the job's order of the data as it was."""
    if isinstance(trainer.train_dataset, Iterator):
        raise InputError("train_dataset can be read only once, and the tuning would use some of it up. Give a plan.")
    with fork_rng(CPU):
        loader = trainer.get_train_dataloader()
        batches = list(islice(loader, SAMPLED_STEPS * trainer.args.gradient_accumulation_steps))
    if trainer.accelerator.gradient_state.active_dataloader is loader:
        loader.end()
    if not batches:
        raise InputError("train_dataset has no batch to tune on.")
    several = (rows_of(batch) if isinstance(batch, Mapping) else _generated(trainer, batch) for batch in batches)
    return [read_batch({key: rows.get(key) for key in KEYS}, shape) for rows in several]


def _generated(trainer: Any, examples: list[Rows]) -> Rows:
    """No completion exists yet, so each prompt gets one of the greatest length."""
    own = examples[:: trainer.args.steps_per_generation]
    prompts = [torch.tensor(ids) for ids in prompt_ids(trainer, [example["prompt"] for example in own])]
    ids = torch.nn.utils.rnn.pad_sequence(prompts, True, IGNORED, padding_side="left")
    answers = ids[:, -1:].expand(-1, trainer.max_completion_length)
    ids, labels = torch.cat([ids, answers], 1), torch.cat([torch.full_like(ids, IGNORED), answers], 1)
    return {"input_ids": ids.clamp(min=0), "attention_mask": ids != IGNORED, "labels": labels}


def _write_job(trainer: Any, source: ModelObject, batches: list[Batch], scratch: Path) -> dict[str, Any]:
    """Returns the options that describe the job. The trials run on random weights."""
    (data := scratch / "data").mkdir(parents=True, exist_ok=True)
    source.config.to_json_file(config := scratch / "config.json")
    documents: list[tuple[torch.Tensor, ...]] = []
    for batch in batches:
        real, scored = batch.real, batch.scored.roll(1, 1)
        firsts = batch.starts[real].nonzero()[1:, 0].tolist()
        documents += zip(*(each[real].tensor_split(firsts) for each in (batch.ids, scored.long())), strict=True)
    lines = (json.dumps({"input_ids": ids.tolist(), "loss_mask": scored.tolist()}) + "\n" for ids, scored in documents)
    (data / "batches.jsonl").write_text("".join(lines))
    lengths, share = [len(ids) for ids, _ in documents], trainer.args.gradient_accumulation_steps / len(batches)
    name, total = ("batch_tokens", sum(lengths)) if source.shape.built_in else ("global_batch", len(lengths))
    job: dict[str, Any] = {"seq_len": max(*lengths, 2)}
    job |= {"model": str(config), "data": str(data / "batches.jsonl"), "data_cache": str(data)}
    job[name] = max(round(total * share * dist.get_world_size()), 2)
    if any(param.name.endswith(".lora_A") for param in source.shape.adapters):
        rank, targets = rank_and_targets({param.name: param.shape for param in source.shape.adapters})
        job |= {"lora_rank": rank, "lora_targets": ",".join(targets)}
    return job


def _memory(trainer: Any, device: torch.device) -> dict[str, str]:
    """Leaves room on a GPU for what the trials lack: a reference model, a generator, and training in fp32."""
    if device.type != "cuda":
        return {}
    limit = USABLE_SHARE * torch.cuda.mem_get_info(device)[0]
    if getattr(trainer, "ref_model", None) is not None:
        limit -= min(2 * trainer.ref_model.num_parameters(), limit / 3)
    if hasattr(trainer, "generation_config"):
        limit -= trainer.model.get_memory_footprint()
    limit /= 2 if precision_of(trainer) == "fp32" else 1
    return {"memory_limit": ",".join(f"{max(int(each) >> 20, 1)}MiB" for each in gathered(limit))}


def _environment(device: torch.device) -> dict[str, str]:
    """Returns the variables of a launch by torchrun on these ranks, whose first has a new store."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        hosts, ports = zip(*gathered((socket.gethostname(), probe.getsockname()[1])), strict=True)
    env = {name: value for name, value in os.environ.items() if not name.startswith("TORCHELASTIC_")}
    own, rank = socket.gethostname(), dist.get_rank()
    launch = {"RANK": rank, "WORLD_SIZE": len(hosts), "MASTER_PORT": ports[0], "TORCHELASTIC_RUN_ID": "with_plan"}
    launch |= {"GROUP_RANK": list(dict.fromkeys(hosts)).index(own), "LOCAL_WORLD_SIZE": hosts.count(own)}
    env |= {name: str(value) for name, value in launch.items()} if hosts[1:] else {}
    return env | ({"CUDA_VISIBLE_DEVICES": ""} if device.type == "cpu" else {})
