"""Checks the job of `autotune run`, claims its folder, and takes it from the profile to plan.json."""

import math
import os
import shutil
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from autotune.job import (
    Job,
    JobData,
    JobRequest,
    asked_memory,
    data_identity,
    make_request,
    place,
    profile_data_words,
    profile_job,
    profiled_in_rows,
    read_profile,
    require_same,
)
from autotune.report.display import Display
from autotune.report.write import reporting
from autotune.study.full_disk import naming_a_full_disk
from autotune.study.record import Study, holds_a_study
from autotune.study.storage import Database, storage_errors
from autotune.tuner.search import Search
from autotune.tuner.trial import run_trial
from profiles.data.sample import open_sample
from profiles.devices import usable_memory_bytes
from profiles.format import Profile
from profiles.measure import measure_profile
from trainer.blocks.fusion import check_compiler
from trainer.errors import InputError, RunError
from trainer.files import claim_folder, write_record
from trainer.layout.resolving import resolve
from trainer.layout.shards import Layout
from trainer.limits import parse_host_memory, parse_limits
from trainer.models.finding import import_families
from trainer.models.kernels import slow_kernel_words
from trainer.plan import Plan, Quantize, Verified, load_plan, lora_of
from trainer.run.config.data import RunData, other_data_words
from trainer.run.config.settings import Settings, data_settings, option
from trainer.units import counted, format_seconds, parse_seconds
from trainer.verify.shards import check_within
from trainer.workers.cluster import Cluster
from trainer.workers.shared import require_shared
from trainer.workers.supervisor import Supervisor

MAX_TRIALS = 10_000
PROFILE_SHARE = 0.2  # Past this share of the budget, the profile hurries.
ELSEWHERE = "Choose another --out."


def tune(
    model: str | os.PathLike[str],
    *,
    nproc: int | None = None,
    seq_len: int | None = None,
    global_batch: int | None = None,
    batch_tokens: int | None = None,
    trials: int = 12,
    budget: str | float | None = None,
    memory_limit: str | int | Sequence[str | int] | None = None,
    host_memory: str | int | None = None,
    profile: str | os.PathLike[str] | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    trial_timeout: str | float | None = None,
    families: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
    quiet: bool = False,
    compile: bool | None = None,
    mtbf: str | float | None = None,
    storage: str | None = None,
    start_from: str | os.PathLike[str] | None = None,
    lora_rank: int | None = None,
    lora_alpha: float | None = None,
    lora_targets: str | None = None,
    quantize: Quantize | None = None,
    data: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    data_format: str | None = None,
    data_cache: str | os.PathLike[str] | None = None,
    separate_documents: bool | None = None,
    text_column: str = Settings.text_column,
    tokenizer: str | os.PathLike[str] | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    token_dtype: str | None = None,
    eval_fraction: float | None = None,
    overlong: str | None = None,
    unusable: str | None = None,
    _cluster: Cluster | None = None,  # The command line gives this under torchrun or srun.
) -> Plan:
    """Does what `autotune run` does. Times and sizes are seconds and bytes, or text such as '10m' and '20GiB'.

    Raises InputError if the input is refused, and RunError if no plan ran or the winner fails its check.
    """
    settings = replace(data_settings(locals(), seed), quantize=quantize)
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"model is a {type(model).__name__}. Give a Hub id, a model folder, a config file or 'demo'.")
    counts = {"nproc": nproc, "seq_len": seq_len, "global_batch": global_batch, "trials": trials, "seed": seed}
    counts["batch_tokens"] = batch_tokens
    for name, count in counts.items():
        if count is not None and not isinstance(count, int):
            raise InputError(f"{name} is {count!r}. Give an int.")
    if not 1 <= trials <= MAX_TRIALS:
        raise InputError(f"--trials is {trials}. Use 1 to {MAX_TRIALS}.")
    budget_s, started = parse_seconds(budget, "--budget") or math.inf, time.monotonic()
    timeout_s = parse_seconds(trial_timeout, "--trial-timeout")
    mtbf_s = parse_seconds(mtbf, "--mtbf")
    settings = replace(
        settings,
        memory_limit_bytes=parse_limits(memory_limit, "--memory-limit"),
        host_memory_bytes=parse_host_memory(host_memory, "--host-memory"),
    )
    display, database = Display(quiet), None if storage is None else Database(storage)
    flags = ["--families", os.fspath(families)] if families else []
    flags += ["--trust-remote-code"] if trust_remote_code else []

    with Supervisor(_cluster) as supervisor:
        if families is not None:
            import_families(Path(families))
        first = None if start_from is None else load_plan(start_from)
        if first:
            seq_len, quantize = seq_len or first.seq_len, quantize or first.quantize
            if global_batch is None and batch_tokens is None:
                global_batch, batch_tokens = first.global_batch, first.batch_tokens
        lora = lora_of(lora_rank, lora_alpha, lora_targets, first.lora if first else None)
        own = JobData(settings, Path(out or "runs"), display.bar, profiled_in_rows(profile))
        asked = _cluster, model, nproc, seq_len, global_batch, seed, True, trust_remote_code, lora
        request = make_request(*asked, own, batch_tokens, quantize)
        folder = Path(f"runs/tune-{request.source.label}" if out is None else out)
        if settings.data and _was_begun_in_joined_rows(folder, database):
            settings = replace(settings, separate_documents=bool(settings.separate_documents))
            own = replace(own, settings=settings, in_rows=True)
            request = make_request(*asked, own, batch_tokens, quantize)
        flags += _data_flags(settings)
        seeds = _seeds(first, request) if first else []
        if compile:
            check_compiler(request.device_type, "leave out --compile")
        given = None if profile is None else read_profile(Path(profile), request)
        with naming_a_full_disk(folder), claim_folder(folder), storage_errors(folder, database):
            study, stored = _open_folder(folder, request, settings, database)
            if given and stored and given != stored:
                raise InputError(f"{folder} holds a profile.json that differs from {profile}. {ELSEWHERE}")
            sample = open_sample(
                own.sources,
                settings,
                request.source,
                request.size,
                request.world_size,
                folder,
                len(request.hosts) > 1,
                display.bar,
            )
            opened = sample.data if sample else None
            if study:
                _require_same_data(study, folder, opened)
            supervisor.preload = [f.__module__ for f in (measure_profile, run_trial, check_within)]
            require_shared(supervisor, [*request.source.paths, *(opened.paths if opened else ())], folder)
            job = place(supervisor, request, settings, timeout_s, compile is not False, sample)
            hardware = {"hardware": job.hardware.summary, "hardware_fingerprint": job.hardware.fingerprint}
            if study:
                require_same(study.get("job"), hardware, f"{folder} holds a study from other hardware", ELSEWHERE)
            else:
                identity = {**job.identity(), **data_identity(sample), **asked_memory(settings)}
                study = Study.create(folder, identity | hardware, database)
            display.say(
                f"{'Resuming' if study.trials() else 'Tuning'} {job.source.name} ({job.source.shape.summary})\n"
                f"on {job.hardware.summary}\nat {job.size.words}, "
                f"within {job.limits.words}.\n{job.source.shape.tier_words}"
            )
            if sample:
                display.say(f"Every trial times {counted(sample.timed_count, 'typical step')} on {sample.words}.")
            if slow := slow_kernel_words(job.source.model_class, job.device_type):
                display.warn(slow)
            hurry_at = started + PROFILE_SHARE * budget_s
            used = stored or given or profile_job(supervisor, job, folder / "logs" / "profile.log", display, hurry_at)
            if used.hardware_fingerprint != job.hardware.fingerprint:
                display.warn(f"The profile is from {used.hardware.summary}, so its predictions may mislead the search.")
            if bool(used.compiled) != job.fused:
                made = "with" if used.compiled else "without"
                display.warn(f"The profile was made {made} torch.compile, so its predictions may mislead the search.")
            if other := profile_data_words(used, opened):
                display.warn(other)
            if used.speeds:
                display.say(f"The ranks differ in speed ({used.speeds}), so they get unequal shares of the tokens.")
            for leftover in folder.glob(".drill-*"):  # From a search that was killed.
                shutil.rmtree(leftover, ignore_errors=True)
            if not stored:
                write_record(folder / "profile.json", used)
            search = Search(supervisor, job, used, study, folder, display, job.fused or bool(compile), seeds)
            study.set("memory_limit_bytes", job.limits.most)
            study.set("train_flags", flags)
            with reporting(lambda: folder, display, study):
                plan = search.run(trials, started + budget_s, mtbf_s)
                study.set(
                    "placement_words",
                    placement := sample and sample.placement_words(resolve(plan, job.source.shape), plan),
                )
                plan = _verified(supervisor, job, plan, folder, display)
                write_record(folder / "plan.json", plan)
    if (taken_s := time.monotonic() - started) > budget_s:
        display.warn(
            f"This ended {format_seconds(taken_s - budget_s)} over the budget. "
            "The profile, the trials until one completes, and the check run even past it."
        )
    if placement:
        display.say(placement)
    display.result(plan, study.outcomes(), folder, flags, sample.name if sample else None)
    return plan


def _data_flags(settings: Settings) -> list[str]:
    """Returns the options that give `autotune train` the same rows."""
    flags = []
    for name, value in settings.of_data.items():
        for each in value if isinstance(value, tuple) else [value]:
            flags += [option(name if each else f"no_{name}")] if isinstance(each, bool) else [option(name), str(each)]
    return flags


def _was_begun_in_joined_rows(folder: Path, database: Database | None) -> bool:
    """A study that names no batch_tokens, not even as null, had rows and joined documents as its defaults."""
    with storage_errors(folder, database):
        return holds_a_study(folder) and "batch_tokens" not in Study(folder, False, database).get("job")


def _require_same_data(study: Study, folder: Path, data: RunData | None) -> None:
    job = study.get("job")
    if other := other_data_words(job.get("data"), job.get("data_fingerprint"), data):
        remedy = "To resume it, give the --data that it had" if job.get("data") else "To resume it, leave out --data"
        raise InputError(f"{folder} holds a study that was timed {other}. {remedy}. Otherwise, choose another --out.")


def _seeds(plan: Plan, request: JobRequest) -> list[Layout]:
    job = {"world_size": request.world_size, **request.size._asdict()}
    for index, other in enumerate(plan.alternatives or ()):
        other.set_origin(f"{plan.origin}: alternatives.{index}")
    return [resolve(each.completed(**job), request.source.shape) for each in (plan, *(plan.alternatives or ()))]


def _verified(supervisor: Supervisor, job: Job, plan: Plan, folder: Path, display: Display) -> Plan:
    usable = usable_memory_bytes(job.hardware)
    memory = min(job.limits.least, usable), usable
    log, unverified = folder / "logs" / "verify.log", folder / "plan.unverified.json"
    try:
        with display.bar("Verifying") as advance:
            result = check_within(supervisor, job.source, plan, memory, job.device_type, job.seed, log, advance)
        result.require_passed()
    except RunError as error:
        write_record(unverified, plan)
        raise RunError(f"{error} The search's winner is kept in {unverified}.") from error
    unverified.unlink(missing_ok=True)
    if result.shrunken:
        display.say("The check of the model's own layers does not fit in a rank, so it ran on a shrunken copy.")
    return plan.model_copy(update={"verified": Verified(largest_error=result.largest_error, layers=len(result.layers))})


def _open_folder(
    folder: Path, request: JobRequest, settings: Settings, database: Database | None
) -> tuple[Study | None, Profile | None]:
    """Returns the study and the profile that an earlier start has left, and refuses another job's."""
    study = None
    if holds_a_study(folder):
        study = Study(folder, True, database)
        if study.in_training:
            raise InputError(f"{folder} holds the study of a training run. {ELSEWHERE}")
        identity = {**request.identity(), **asked_memory(settings)}
        require_same(study.get("job"), identity, f"{folder} holds another job's study", ELSEWHERE)
    elif os.path.lexists(folder / "plan.json"):
        raise InputError(f"{folder} holds a plan.json that is not from this search, and would be lost. {ELSEWHERE}")
    elif database:
        database.open(create=True)  # So that it is refused before a rank starts.
    stored = folder / "profile.json"
    return study, read_profile(stored, request) if os.path.lexists(stored) else None
