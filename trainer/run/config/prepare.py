"""Checks a training run's model, data and folder, and makes the job that its ranks are given."""

import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from trainer.checkpoint.format import Index, list_checkpoints, set_aside_after
from trainer.data.corpus import Bar, no_bar
from trainer.errors import InputError
from trainer.files import WRITING, claim_folder, is_claimed, nearest_existing
from trainer.layout.resolving import resolve
from trainer.models.balancing import unbalanced_refusal
from trainer.models.files.special_ids import special_ids
from trainer.models.files.tokenizer_files import require_meant_tokenizer
from trainer.models.finding import find_model
from trainer.models.identity import noise_settings, stored_token_ids
from trainer.models.source import ModelSource
from trainer.plan import Plan
from trainer.run.config.data import RunData, open_run_data
from trainer.run.config.earlier import earlier_run, make_room_to_start, require_ahead, require_space
from trainer.run.config.example import describe_data
from trainer.run.config.finding import DataSources, find_data
from trainer.run.config.identity import MEASURED_SINCE, measures_of, model_identity, require_same_run
from trainer.run.config.private_data import EARLIER_DATA, data_names, data_paths
from trainer.run.config.settings import Settings
from trainer.run.config.stored_settings import stored_form
from trainer.run.config.token_rows import token_rows_words, tokens_to_train
from trainer.run.config.tokenizer import require_same_template, resumed_tokenizer, tokenizer_identity
from trainer.run.records.lease import Lease
from trainer.run.records.metrics import JsonLines
from trainer.run.results.assets import ASSETS, Assets, store_assets
from trainer.run.results.carried import MANIFEST, store_carried
from trainer.run.results.model_assets import AssetFiles, Changes, require_generation_config, stop_ids_of


@dataclass(frozen=True)
class TrainingJob:
    source: ModelSource
    plan: Plan
    rows: int  # If the step is sized in tokens, these are the rows that stand for it. The plan has its real size.
    seq_len: int
    settings: Settings
    data: RunData
    data_words: str  # The user sees these before the first step.
    asset_files: AssetFiles  # They are among the run's assets.
    identity: dict[str, Any]  # Each checkpoint stores this: the settings, and what a resume must not change.
    resumed: Path | None
    first_step: int  # So many steps are done already.
    lease: Lease
    config_changes: Sequence[str] = ()  # Each says how the model's config differs from the checkpoint's.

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

    @property
    def best(self) -> Path:
        return self.out / "best"

    def metadata(self, steps: int) -> dict[str, Any]:
        """Returns what the checkpoint after so many steps stores."""
        return self.identity | self.data.progress(steps)


def model_name(plan: Plan, model: str | None) -> str:
    if (name := model or plan.model) is None:
        raise InputError(f"{plan.origin}: names no model. Give one with --model.")
    return name


def model_of(
    plan: Plan,
    model: str | None,
    trust_remote_code: bool,
    weights: bool,
    before_download: Callable[[ModelSource], None] = lambda _: None,
    earlier: Index | None = None,
    revision: str | None = None,
) -> ModelSource:
    """Finds the plan's model, or `model` if it has the same shape.

    A run that resumes from `earlier` takes a model of the Hub at the revision with which it began.
    """
    name = model_name(plan, model)
    revision = earlier.metadata.get("revision") if earlier and earlier.metadata.get("model") == name else revision
    source = find_model(
        name, weights, trust_remote_code, before_download, plan.lora, revision, bool(earlier), plan.quantize
    )
    if plan.model is not None and plan.model not in (name, source.name):
        meant = plan.tuned_on.model_fingerprint if plan.tuned_on else _fingerprint(plan.model, trust_remote_code)
        if meant != source.shape.fingerprint:
            raise InputError(
                f"{plan.origin}: is for the model {plan.model}, but --model is {name} ({source.shape.summary}), "
                "which is not known to have the same shape. Tune a plan for it."
            )
    return source


def model_for(
    plan: Plan,
    model: str | None,
    trust_remote_code: bool = False,
    check_size: Callable[[ModelSource], None] = lambda _: None,
    earlier: Index | None = None,
    revision: str | None = None,
) -> ModelSource:
    """Finds the model with its weights, and checks that the plan and its fallbacks fit it."""

    def before_download(source: ModelSource) -> None:
        resolve(plan, source.shape)
        check_size(source)

    source = model_of(plan, model, trust_remote_code, True, before_download, earlier, revision)
    resolve(plan, source.shape)
    for index, fallback in enumerate(plan.fallbacks or ()):
        fallback.set_origin(f"{plan.origin}: fallbacks.{index}")
        resolve(fallback.completed(global_batch=plan.global_batch), source.shape)
        if fallback.world_size > plan.world_size:
            warnings.warn(f"{fallback.origin}: has more ranks than the plan, so it is never used.", stacklevel=2)
    return source


def _fingerprint(model: str, trust_remote_code: bool) -> str | None:
    with suppress(InputError):
        return find_model(model, False, trust_remote_code).shape.fingerprint
    return None


@contextmanager
def prepare(
    plan: Plan,
    source: ModelSource,
    settings: Settings,
    out: Path,
    several_hosts: bool = False,
    bar: Bar = no_bar,
    template_given: bool = False,
    earlier: Index | None = None,
    sources: DataSources | None = None,
    new_mix: bool = False,
    dry: bool = False,
) -> Iterator[TrainingJob]:
    """Claims `out` and reads the data. Whatever is wrong with the input is found here, before a rank starts.

    `template_given` says that the command itself gives the settings' chat template, and not the checkpoint.
    `earlier` is the newest index in `out`. `sources` is the settings' data, if the caller has found it already.
    With `new_mix`, the run in `out` may have had other data. A `dry` job leaves `out` alone, and cannot train.
    """
    if not (size := plan.size):
        raise InputError(
            f"{plan.origin}: needs seq_len and global_batch, or else batch_tokens. Add them, or give --seq-len and "
            "--global-batch, or --batch-tokens."
        )
    for package in ("tensorboard", "wandb"):
        if getattr(settings, package) and not find_spec(package):
            raise InputError(f"--{package} needs the package of that name: pip install {package}.")
    source.shape.require_length(size.seq_len, plan.origin)
    if settings.audit_every and (noisy := noise_settings(source.config, source.shape)):
        raise InputError(
            f"--audit-every compares two runs of a step, but the config's {noisy[0]} makes them differ. Set that to 0."
        )
    if settings.audit_every and settings.lora_dropout:
        raise InputError("--audit-every compares two runs of a step, but --lora-dropout makes them differ.")
    sources = sources or find_data(settings)
    if earlier:
        sources.tokens.clear()  # They may be from another tokenizer than the run's own.
        tokenizer = resumed_tokenizer(source, settings, plan, sources.has_text, out, earlier.metadata, template_given)
    else:
        require_generation_config(source)
        tokenizer = sources.tokenizer(source)
        if sources.has_text:
            require_meant_tokenizer(settings.tokenizer or source.name, tokenizer)
    with _stand_in(out) if dry else claim_folder(out) as stand_in:
        identity = model_identity(source)
        identity |= {"revision": source.revision} | tokenizer_identity(tokenizer, settings, sources.has_text)
        identity |= {"seed": settings.seed, **size._asdict()}
        saved = list_checkpoints(out / "checkpoints")
        if earlier and source.lora:
            source = source.with_token_rows(next(iter(stored_token_ids(earlier.config).values()), ()))
        resumed, step, stored, changes = earlier_run(out, source, settings, plan)
        require_same_run(out, stored, identity)
        if not (resumed or source.folder) and (refusal := unbalanced_refusal(source.config, source.shape)):
            raise InputError(refusal)
        if not resumed:  # One that is may be complete, and then saves nothing. So its caller checks the space.
            require_space(out, source, None, settings)
        elif not dry:
            make_room_to_start(out, source, resumed)
        arguments = sources, settings, source, tokenizer, size, out, (step, stored), several_hosts, bar, new_mix
        identity |= (data := open_run_data(*arguments)).identity
        if "start_adapter" in stored and not source.adapter:
            if data.pairs:
                raise InputError(f"{out} needs the adapter that it started from, as DPO's reference. Give --adapter.")
            identity["start_adapter"] = stored["start_adapter"]
        require_same_template(out, stored, identity)
        require_same_run(out, stored, identity)
        if settings.epochs and data.order:
            steps = data.order.steps_in(settings.epochs)
            settings = replace(settings, steps=max(steps, step) if data.batches_change else steps)
            require_ahead(out, step, settings)
        identity |= stored_form(settings, plan)
        since = stored.get(MEASURED_SINCE)
        measures = measures_of(data, settings).values()
        identity[MEASURED_SINCE] = {each: 0 if since is None else since.get(each, step) for each in measures}
        chats = bool(data.training and data.training.chats)
        if not (resumed or chats):
            _require_known_positions(source, size.seq_len, plan.origin)
        if (sources.has_text or chats) and data.training and tokenizer is not None:
            identity["ends"] = "answers" if chats else "documents"
        if not resumed:
            source = source.with_token_rows(tokens_to_train(source, data.training, tokenizer))
        stop_ids = stop_ids_of(tokenizer, chats) if "ends" in identity else []
        names = data_names(identity, source)
        if dropped := data_names(stored, source) - names:
            identity[EARLIER_DATA] = sorted(dropped)
        private = [file for each in (*sources.training, *sources.held_out) for file in each.files]
        private += [out, out / ASSETS, *data_paths(names | dropped, source)]
        ids = special_ids(source, tokenizer, bool(settings.tokenizer))
        changed = Changes(tokenizer, sources.has_text, stop_ids, ids, private)
        identity["assets"] = (assets := _assets(stand_in or out, source, changed, stored, identity)).folder.name
        if dry:
            (lease := Lease(stand_in or out)).folder = out
        else:
            identity[MANIFEST] = store_carried(out, source, settings.seed, stored.get(MANIFEST))
            if not resumed and (source.shape.encoders or source.unplaced):  # Those have just taken some of the room.
                require_space(out, source, resumed, settings)
            lease = Lease(out)
            if saved != list_checkpoints(out / "checkpoints"):  # An older start that the lock missed has saved more.
                resumed, step, _, changes = earlier_run(out, source, settings, plan)
            _remove_leftovers(out)
            set_aside_after(out / "checkpoints", step)
            JsonLines(out / "metrics.jsonl").rewind(step)
        words = "\n".join(
            filter(None, [describe_data(data, tokenizer, settings), token_rows_words(source.token_ids, tokenizer)])
        )
        yield TrainingJob(
            source,
            plan,
            *size.in_rows(plan.world_size, bool(data.training)),
            settings,
            data,
            words,
            assets.asset_files,
            identity,
            resumed,
            step,
            lease,
            changes,
        )


@contextmanager
def _stand_in(out: Path) -> Iterator[Path]:
    """Checks `out` as claim_folder() would, and yields a scratch folder that takes a dry run's files."""
    if is_claimed(out):
        raise InputError(f"{out} is in use by a running job. Wait for it, or choose another --out.")
    if not ((place := nearest_existing(out)).is_dir() and os.access(place, os.W_OK)):
        raise InputError(f"Cannot write to the folder {out}: {place} is no writable folder. Choose another --out.")
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(scratch)


def _assets(
    out: Path, source: ModelSource, changes: Changes, stored: dict[str, Any], identity: dict[str, Any]
) -> Assets:
    try:
        return store_assets(out, source, changes)
    except InputError:  # On a full disk, say, a run can go on with those that it has.
        kept = Assets.find(out, stored)
        if not (kept and stored["tokenizer_fingerprint"] == identity["tokenizer_fingerprint"]):
            raise
        return kept


def _require_known_positions(source: ModelSource, seq_len: int, origin: str) -> None:
    """Refuses rows of text that are longer than a pretrained model. Packed chats each begin at position 0."""
    if source.folder and seq_len > (source.longest or seq_len):
        raise InputError(
            f"{origin}: has sequences of {seq_len} tokens, but the model is made for {source.longest}. Use shorter "
            "ones. To extend its context, raise max_position_embeddings in its config, and scale its rope to match."
        )


def _remove_leftovers(out: Path) -> None:
    """Removes the scratch folders of a run that was killed. A hidden folder of the user's lacks their mark."""
    marks = (out.glob(f".{name}.*/{WRITING}*") for name in ("model", "adapter", "goodput.json", "workers.json"))
    for leftover in [*(mark.parent for found in marks for mark in found), *out.glob("tokens/.*")]:
        shutil.rmtree(leftover, ignore_errors=True)
