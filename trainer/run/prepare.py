"""The checks before a training run, and what it finds of an earlier one."""

import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from trainer.checkpoint.format import list_checkpoints, set_aside_after
from trainer.data.corpus import Bar, no_bar
from trainer.data.template import Template
from trainer.errors import InputError
from trainer.files import claim_folder
from trainer.layout.shards import resolve
from trainer.models.balancing import unbalanced_refusal
from trainer.models.identity import noise_settings
from trainer.models.source import ModelSource, find_model
from trainer.plan import Plan
from trainer.run.companions import Companions, rehearse_save, stopping_at, tokenizer_of
from trainer.run.data import RunData, find_data, open_run_data
from trainer.run.earlier import earlier_run, require_ahead, require_space
from trainer.run.example import describe_data
from trainer.run.identity import model_identity, require_same_run
from trainer.run.lease import Lease
from trainer.run.metrics import JsonLines
from trainer.run.settings import Settings
from trainer.run.stored_settings import stored_form


@dataclass(frozen=True)
class TrainingJob:
    source: ModelSource
    plan: Plan
    rows: int
    seq_len: int
    settings: Settings
    data: RunData
    data_words: str  # For the user, before the first step.
    companions: Companions  # Only the supervisor has them, until the end.
    identity: dict[str, Any]  # What must not change when the run resumes, and the settings. Each checkpoint stores it.
    resumed: Path | None
    first_step: int  # The steps that are done already.
    lease: Lease

    @property
    def out(self) -> Path:
        return self.lease.folder

    @property
    def workers(self) -> int:
        return self.plan.world_size + self.settings.spares

    @property
    def result(self) -> Path:
        return self.out / ("adapter" if self.source.lora else "model")

    @property
    def checkpoints(self) -> Path:
        return self.out / "checkpoints"


def model_of(
    plan: Plan,
    model: str | None,
    trust_remote_code: bool,
    weights: bool,
    before_download: Callable[[ModelSource], None] = lambda _: None,
) -> ModelSource:
    """Another checkpoint of the plan's model is fine; another shape is refused."""
    name = model or plan.model
    if name is None:
        raise InputError(f"{plan._origin}: names no model. Give one with --model.")
    source = find_model(name, weights, trust_remote_code, before_download, plan.lora)
    if plan.model is not None and plan.model not in (name, source.name):
        meant = plan.tuned_on.model_fingerprint if plan.tuned_on else _fingerprint(plan.model, trust_remote_code)
        if meant != source.shape.fingerprint:
            raise InputError(
                f"{plan._origin}: is for the model {plan.model}, but --model is {name} ({source.shape.summary}), "
                "which is not known to have the same shape. Tune a plan for it."
            )
    return source


def model_for(
    plan: Plan,
    model: str | None,
    trust_remote_code: bool = False,
    check_size: Callable[[ModelSource], None] = lambda _: None,
) -> ModelSource:
    """The model to train under `plan`."""

    def before_download(source: ModelSource) -> None:
        resolve(plan, source.shape)
        check_size(source)

    source = model_of(plan, model, trust_remote_code, True, before_download)
    resolve(plan, source.shape)
    for index, fallback in enumerate(plan.fallbacks or ()):
        fallback._origin = f"{plan._origin}: fallbacks.{index}"
        resolve(fallback._completed(global_batch=plan.global_batch), source.shape)
        if fallback.world_size > plan.world_size:
            warnings.warn(f"{fallback._origin}: has more ranks than the plan, so it is never used.", stacklevel=2)
    return source


def _fingerprint(model: str, trust_remote_code: bool) -> str | None:
    with suppress(InputError):
        return find_model(model, False, trust_remote_code).shape.fingerprint
    return None


@contextmanager
def prepare(
    plan: Plan, source: ModelSource, settings: Settings, out: Path, several_hosts: bool = False, bar: Bar = no_bar
) -> Iterator[TrainingJob]:
    """Claims `out` and reads the data. Whatever is wrong with the input is found here, before a rank starts."""
    if plan.seq_len is None or plan.global_batch is None:
        raise InputError(
            f"{plan._origin}: needs seq_len and global_batch. Add them, or give --seq-len and --global-batch."
        )
    for package in ("tensorboard", "wandb"):
        if getattr(settings, package) and not find_spec(package):
            raise InputError(f"--{package} needs the package of that name: pip install {package}.")
    source.check_length(plan.seq_len, plan._origin)
    if settings.audit_every and (noisy := noise_settings(source.config, source.shape)):
        raise InputError(
            f"--audit-every compares two runs of a step, but the config's {noisy[0]} makes them differ. Set that to 0."
        )
    sources, size = find_data(settings), (plan.global_batch, plan.seq_len)
    tokenizer = tokenizer_of(source, settings.tokenizer, settings.chat_template, needed=sources.has_text)
    with claim_folder(out):
        identity = model_identity(source)
        identity |= {"seed": settings.seed, "seq_len": plan.seq_len, "global_batch": plan.global_batch}
        saved = list_checkpoints(out / "checkpoints")
        resumed, step, stored = earlier_run(out, source, settings, plan)
        require_same_run(out, stored, identity)
        if not (resumed or source.folder) and (refusal := unbalanced_refusal(source.config, source.shape)):
            raise InputError(refusal)
        require_space(out, source, resumed, settings.keep_checkpoints)
        data = open_run_data(sources, settings, source, tokenizer, size, out, (step, stored), several_hosts, bar)
        identity |= data.identity
        require_same_run(out, stored, identity)
        if settings.epochs and data.order:
            settings = replace(settings, steps=settings.epochs * data.order.steps_in_epoch)
            require_ahead(out, step, settings)
        identity |= stored_form(settings, plan)
        if settings.chat_template:  # For an export, by when the file may have changed.
            identity["chat_template"] = tokenizer.chat_template
        if data.training and data.training.chats and tokenizer is not None and tokenizer.chat_template:
            identity["stop_ids"] = Template(tokenizer).stop_ids
        source = stopping_at(source, identity.get("stop_ids", []))
        with tempfile.TemporaryDirectory(prefix=".scratch.", dir=out) as scratch:
            companions = rehearse_save(source, tokenizer, Path(scratch))
        lease = Lease(out)
        if saved != list_checkpoints(out / "checkpoints"):  # An older start that the lock missed has gone on saving.
            resumed, step, _ = earlier_run(out, source, settings, plan)
        hidden = (".model.*", ".adapter.*", ".goodput.json.*", ".workers.json.*", ".scratch.*", "tokens/.*")
        for leftover in [path for pattern in hidden for path in out.glob(pattern)]:  # From a run that was killed.
            shutil.rmtree(leftover, ignore_errors=True)
        set_aside_after(out / "checkpoints", step)
        JsonLines(out / "metrics.jsonl").rewind(step)
        words = describe_data(data, tokenizer, settings)
        yield TrainingJob(source, plan, *size, settings, data, words, companions, identity, resumed, step, lease)
