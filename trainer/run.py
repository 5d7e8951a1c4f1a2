"""The supervisor of a training run: checks the input, starts the ranks and writes the run's files."""

import json
import os
import shutil
import socket
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import custom_object_save

from trainer.data import TokenFile, check_tokens, open_bin, open_npy, tokenize
from trainer.errors import InputError, one_line
from trainer.files import claim_folder, write_text
from trainer.layout.shards import resolve
from trainer.loop import TrainingJob, train_rank
from trainer.models.families import BUILT_IN
from trainer.models.source import ModelSource, find_model, find_tokenizer
from trainer.plan import Plan
from trainer.units import format_bytes
from trainer.workers.launcher import Launcher


@dataclass(frozen=True)
class DataOptions:
    path: Path | None = None
    tokenizer: str | None = None
    token_dtype: str | None = None


def model_for(plan: Plan, model: str | None, trust_remote_code: bool = False) -> ModelSource:
    """The model to train under `plan`. Another checkpoint of the plan's model is fine; another shape is refused."""
    name = model or plan.model
    if name is None:
        raise InputError(f"{plan._origin}: names no model. Give one with --model.")
    source = find_model(name, trust_remote_code=trust_remote_code)
    if plan.model is not None and plan.model not in (name, source.name):
        meant = plan.tuned_on.model_fingerprint if plan.tuned_on else _fingerprint(plan.model, trust_remote_code)
        if meant != source.shape.fingerprint:
            raise InputError(
                f"{plan._origin}: is for the model {plan.model}, but --model is {name} ({source.shape.summary}), "
                "which is not known to have the same shape. Tune a plan for it."
            )
    resolve(plan, source.shape)
    return source


def _fingerprint(model: str, trust_remote_code: bool) -> str | None:
    with suppress(InputError):
        return find_model(model, False, trust_remote_code).shape.fingerprint
    return None


@contextmanager
def prepare(
    plan: Plan, source: ModelSource, data: DataOptions, steps: int, lr: float, seed: int, out: Path
) -> Iterator[TrainingJob]:
    """Claims `out` and reads the data. Whatever is wrong with the input is found here, before a rank starts."""
    if plan.seq_len is None or plan.global_batch is None:
        raise InputError(
            f"{plan._origin}: needs seq_len and global_batch. Add them, or give --seq-len and --global-batch."
        )
    source.check_length(plan.seq_len, plan._origin)
    if not plan.verified and (source.trusted or source.shape.table != BUILT_IN.get(source.shape.family)):
        warnings.warn(
            "This model has a table or code of its own. Check the plan with `autotune verify` first.", stacklevel=3
        )
    try:
        tokenizer = find_tokenizer(data.tokenizer or source.name, source.trusted)
    except InputError:
        if data.tokenizer or (data.path and data.path.suffix.lower() == ".txt"):
            raise
        tokenizer = None
    with claim_folder(out):
        for name in ("metrics.jsonl", "model"):
            if os.path.lexists(out / name):
                raise InputError(f"{out} holds the {name} of an earlier run. Choose another --out.")
        with tempfile.TemporaryDirectory(prefix=".tokens.", dir=out) as scratch:
            tokens = _read_data(data, tokenizer, source.shape.vocabulary, plan.seq_len, Path(scratch))
            companions = _prepare_save(source, tokenizer, Path(scratch))
            yield TrainingJob(source, plan, plan.global_batch, plan.seq_len, steps, lr, seed, tokens, companions, out)


def _prepare_save(source: ModelSource, tokenizer: Any, scratch: Path) -> Path:
    """Does now all of the final save that can be done now, so that it cannot fail after the training."""
    if (free := shutil.disk_usage(scratch).free) < (needed := 4 * source.shape.elements):
        raise InputError(
            f"The trained model takes {format_bytes(needed)}, but {scratch.parent} has {format_bytes(free)} free. "
            "Choose another --out."
        )
    (companions := scratch / "companions").mkdir()
    try:
        source.config.save_pretrained(scratch)
        source.generation.to_json_file(companions / "generation_config.json")
        for own in (source.model_class, type(source.config)):
            if own.__module__.startswith("transformers_modules."):  # Code that came with the model goes with it.
                custom_object_save(own, companions)
        if tokenizer is not None:
            tokenizer.save_pretrained(companions)
    except Exception as error:
        raise InputError(f"{source.name}: the trained model could not be saved: {one_line(error)}") from error
    return companions


def _read_data(data: DataOptions, tokenizer: Any, vocabulary: int, seq_len: int, scratch: Path) -> TokenFile | None:
    if (path := data.path) is None:
        return None
    try:
        match path.suffix.lower():
            case ".txt":
                tokens = tokenize(path, tokenizer, scratch / "ids.bin")
            case ".npy":
                tokens = open_npy(path, seq_len)
            case ".bin":
                tokens = open_bin(path, vocabulary, data.token_dtype)
            case _:
                raise InputError(f"{path}: --data takes a text file (.txt) or token ids (.npy or .bin).")
        check_tokens(tokens, path, vocabulary, seq_len)
    except OSError as error:
        raise InputError(f"{error.filename or path}: {error.strerror}.") from error
    return tokens


def supervise(job: TrainingJob, launcher: Launcher, device_type: str, on_step: Callable[[dict], None]) -> None:
    def list_workers(pids: list[int]) -> None:
        workers = [{"rank": rank, "pid": pid, "host": socket.gethostname()} for rank, pid in enumerate(pids)]
        write_text(job.out / "workers.json", json.dumps(workers) + "\n")

    def record(metrics: dict) -> None:
        with (job.out / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(metrics) + "\n")
        on_step(metrics)

    launcher.preload = [job.source.module]
    try:
        launcher.run(
            train_rank,
            job,
            world_size=job.plan.world_size,
            device_type=device_type,
            log=job.out / "logs" / "train.log",
            on_start=list_workers,
            on_report=record,
        )
    finally:
        list_workers([])
