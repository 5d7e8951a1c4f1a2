"""Takes a training run from its command to its workers: the job's size, its model, its hardware and its tuner."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from autotune.cost.lookup import Lookup
from autotune.job import (
    Job,
    JobData,
    JobRequest,
    inspect_hardware,
    job_size,
    profile_data_words,
    profiled_in_rows,
    read_profile,
    size_check,
)
from autotune.planner.replan import Advice
from autotune.report.display import Display
from autotune.report.write import reporting
from autotune.training.check import check_plan
from autotune.training.messages import announce, complete_words, ending_words, listener
from autotune.training.recipe import adapter_at, as_trained, implied_by, keep_adapter, kept_adapter, with_rates
from autotune.training.resume import TrainRequest, resumed_request
from autotune.tuner.run_setup import is_too_short, require_no_search, start_tuning
from profiles.data.sample import DataSample
from profiles.degrees import hosts_of
from profiles.devices import memory_limits, usable_memory_bytes
from profiles.format import Hardware, Profile
from profiles.health import Health
from profiles.measure import measure_profile
from trainer.blocks.fusion import check_compiler, is_fused
from trainer.checkpoint.format import Index, list_checkpoints, newest_index
from trainer.errors import InputError
from trainer.files import parse_record
from trainer.limits import MemoryLimits
from trainer.models.lora.start_adapter import StartAdapter
from trainer.models.source import ModelSource
from trainer.plan import Plan
from trainer.run.config.earlier import require_space
from trainer.run.config.prepare import TrainingJob, model_for, model_name, model_of, prepare
from trainer.run.config.settings import Settings, default_folder
from trainer.run.config.stored_settings import StoredSettings
from trainer.run.controller.complete import has_result, require_same_training
from trainer.run.controller.recovery import Resources, train_elastically
from trainer.run.worker.evaluation import set_aside_best
from trainer.step_size import StepSize
from trainer.workers.devices import local_world
from trainer.workers.shared import require_shared
from trainer.workers.supervisor import Supervisor


def train(run: TrainRequest) -> int:
    """Returns the signal that stopped the run, or 0 if it reached its last step."""
    plan, adapter = run.plan or _data_parallel(run), adapter_at(run.given)
    given = implied_by(adapter) | run.given
    out = run.out or default_folder(model_name(plan, given.get("model")))
    if not (earlier := newest_index(out / "checkpoints")):
        run = replace(run, given=given)
    run, stored = resumed_request(run, plan, earlier, out)
    try:
        plan = run.plan or _data_parallel(run, stored.values.get("spares", 0))
        return _train(
            run, plan, stored, earlier, out, kept_adapter(out, stored) or adapter or adapter_at(stored.values)
        )
    except InputError as error:
        raise InputError(f"{error} {stored.taken_words}".strip()) from error


def _data_parallel(run: TrainRequest, spares: int = 0) -> Plan:
    workers = sum(local_world(None, run.cluster)[0]) if run.nproc is None else run.nproc + spares
    if spares >= workers > 0:
        raise InputError(f"--spares is {spares}, which leaves none of the {workers} workers to train. Use fewer.")
    if not run.cluster:
        local_world(workers, None, "--nproc with --spares" if spares else "--nproc")
    plan = parse_record(Plan, {"world_size": workers - spares}, "The job")
    plan.set_origin("The job")
    return plan


def _sized(run: TrainRequest, plan: Plan, data: JobData, earlier: Index | None, display: Display) -> Plan:
    """Gives the plan the size of its step and its adapters."""
    settings = data.settings
    size = {name: getattr(settings, name) for name in StepSize._fields}
    if (plan := plan.completed(**size)).global_batch and plan.seq_len and data.sources.pairs:
        plan = plan.model_copy(update={"global_batch": None, "batch_tokens": plan.global_batch * plan.seq_len})
    if not plan.size and (plan.batch_tokens or not run.plan):
        source = model_of(plan, settings.model, run.trusted, weights=False, earlier=earlier)
        launched, device_type = local_world(None if run.cluster else plan.world_size, run.cluster)
        hosts, asked = hosts_of(launched, range(plan.world_size)), (plan.seq_len, plan.global_batch, plan.batch_tokens)
        source = source if earlier else data.grown(source)
        plan = plan.model_copy(update=job_size(source, hosts, device_type, *asked, data)._asdict())
    if (lora := settings.lora(plan.lora)) and not plan.lora and (plan.measured or plan.predicted):
        display.warn("The plan was chosen for training every weight. Under LoRA, another plan may be faster.")
    return plan.model_copy(update={"lora": lora, "quantize": settings.quantize or plan.quantize})


def _train(
    run: TrainRequest,
    plan: Plan,
    stored: StoredSettings,
    earlier: Index | None,
    out: Path,
    adapter: StartAdapter | None,
) -> int:
    display, settings = Display(), Settings(**stored.values)
    if tunes := settings.tune and not run.plan:
        require_no_search(out)
    in_rows = bool(earlier and earlier.metadata.get("global_batch")) or profiled_in_rows(settings.profile)
    data = JobData(settings, out, display.bar, in_rows)
    plan = _sized(run, plan, data, earlier, display)
    wanted, asked_by = plan.world_size + settings.spares, f"{plan.origin}: world_size" if run.plan else "--nproc"
    asked_by += " with --spares" if settings.spares else ""
    workers = min(len(run.cluster.placements), wanted) if run.cluster and run.plan else wanted
    all_hosts, device_type = local_world(workers, run.cluster, asked_by)
    hosts = hosts_of(all_hosts, range(ranks := min(workers, plan.world_size)))
    if any(each.compile for each in (plan, *(plan.fallbacks or ()))):
        check_compiler(device_type, 'remove "compile" from the plan')
    is_fused(plan.compile, device_type)  # For its warning, which a worker would only write to its log.
    with Supervisor(run.cluster) as supervisor:
        check_size = size_check(hosts, device_type, settings)

        def before_download(source: ModelSource) -> None:
            check_size(source)
            _require_data(source, settings, earlier)

        revision = adapter.revision if adapter and adapter.model == settings.model else None
        source = model_for(plan, settings.model, run.trusted, before_download, earlier, revision)
        _require_data(source, settings, earlier)
        source = as_trained(source, data, adapter, earlier)
        settings, rate_words = with_rates(settings, source, data.sources.pairs, bool(earlier))
        plan = plan.model_copy(update={"lora": source.lora})
        modules = [source.module, "trainer.run.worker.loop", *([measure_profile.__module__] if tunes else [])]
        profile = _find_profile(plan, settings.profile, "profile" in run.given, source, hosts, device_type)
        if not (os.path.lexists(out / "goodput.json") or list_checkpoints(out / "checkpoints")):
            # Only a run that has begun may shrink.
            local_world(wanted, run.cluster, asked_by)
        several_hosts, own_template = len(all_hosts) > 1, "chat_template" in run.given
        with prepare(
            plan,
            source,
            settings,
            out,
            several_hosts,
            display.bar,
            own_template,
            earlier,
            data.sources,
            run.new_mix,
            run.dry,
        ) as job:
            changes, in_config = stored.changes(settings, plan), list(job.config_changes)
            if complete := job.first_step == job.settings.steps:
                require_same_training(job, stored, changes, in_config)
                if has_result(job):
                    return _report_complete(job, display, run.dry)
            elif job.resumed:
                require_space(out, job.source, job.resumed, settings)
            if ranks < plan.world_size:
                display.warn(
                    f"The plan is for {plan.world_size} ranks, and the run goes on with the {ranks} that were launched."
                )
            if not run.dry:  # It writes a file there.
                require_shared(supervisor, [*source.paths, *job.data.paths], out)
            supervisor.preload = modules
            hardware = inspect_hardware(supervisor, ranks, device_type)
            limits = _memory_limits(plan, settings, hardware, display)
            adviser = Advice(Lookup(profile), plan, source.shape, limits) if profile else lambda _: ()
            announce(job, display, ranks, workers - ranks, device_type, rate_words)
            if stored.taken_words:
                display.say(stored.taken_words)
            for change in (*changes.values(), *in_config):
                display.say(f"{change}.")
            if tunes and not complete and is_too_short(job, "tune" in run.given, hosts, device_type, limits):
                tunes = False
                display.say("The run is too short to gain from tuning, so each rank holds the whole model. See --tune.")
            if run.dry:
                display.report(f"This is a dry run. Without --dry-run, it trains in {out}.")
                return 0
            if not complete and (moved := set_aside_best(job)):
                display.say(f"The earlier best weights are of another run or measure, so they are now in {moved}.")
            if adapter and not job.resumed:
                keep_adapter(adapter, out)
            check_plan(supervisor, job, ranks, device_type, limits.least, usable_memory_bytes(hardware), display)
            tuner = None
            if tunes and not complete:
                request = (
                    source,
                    plan.world_size,
                    device_type,
                    plan.seq_len or 0,
                    plan.global_batch,
                    settings.seed,
                    hosts,
                )
                sample, fused = (
                    DataSample.of(job.data, settings, source.shape, job.seq_len),
                    is_fused(None, device_type),
                )
                placed = Job(*request, hardware, limits, None, fused, sample, batch_tokens=plan.batch_tokens)
                tuner = start_tuning(supervisor, placed, job, profile if settings.profile else None, display)
            elif not tunes and profile and (other := profile_data_words(profile, job.data)):
                display.say(f"{other} This run uses it only to replan after a loss.")
            with (
                reporting(lambda: job.out if job.lease.held else None, display),
                Health(hardware.devices) as health,
                display.progress("Training", job.first_step / job.settings.steps) as show,
            ):
                resources = Resources(device_type, limits.most, adviser, health.describe, all_hosts, tuner)
                listen = listener(job, display, show)
                last, stopped_by = train_elastically(
                    job, supervisor, resources, listen, run.started, out / "logs" / "train.log"
                )
    display.report(ending_words(job, last, bool(stopped_by)))
    return stopped_by


def _memory_limits(plan: Plan, settings: Settings, hardware: Hardware, display: Display) -> MemoryLimits:
    """The plan's own limits hold only on the hardware that it was tuned on."""
    asked = settings.memory_limit_bytes
    if plan.tuned_on and plan.tuned_on.hardware_fingerprint != hardware.fingerprint:
        display.warn(
            f"The plan was tuned on other hardware: {plan.tuned_on.hardware}. This is {hardware.summary}. "
            "It trains the same model here, but another plan may be faster."
        )
    elif plan.tuned_on:
        asked = asked or tuple(plan.tuned_on.memory_limit_bytes_by_rank or ()) or plan.tuned_on.memory_limit_bytes
    return memory_limits(hardware, asked, settings.host_memory_bytes)


def _require_data(source: ModelSource, settings: Settings, earlier: Index | None) -> None:
    """Refuses to train pretrained weights on random tokens. A run that has begun is held to its own data instead."""
    if source.folder and not (settings.data or settings.random_tokens or (earlier and "data" in earlier.metadata)):
        raise InputError(
            f"With no --data, the pretrained weights of {source.name} would train on random tokens, which ruins them. "
            "Give --data, or add --random-tokens if the run is only for timing."
        )


def _report_complete(job: TrainingJob, display: Display, dry: bool) -> int:
    """Ends a run that has its result already. It starts no worker."""
    if not (dry or (job.out / "report.html").exists()):
        with reporting(lambda: job.out, display):
            pass
    end = "--epochs" if job.settings.epochs else "--steps"
    display.report(f"{complete_words(job)} Its {job.result.name} is in {job.result}. A higher {end} trains on.")
    return 0


def _find_profile(
    plan: Plan, named: Path | None, required: bool, source: ModelSource, hosts: tuple[int, ...], device_type: str
) -> Profile | None:
    """Passes over a profile of another job if it only lies beside the plan, or if an earlier start named it."""
    for path in filter(None, (named, Path(plan.origin).with_name("profile.json"))):
        if plan.seq_len:
            with suppress(*() if required else (InputError,)):
                job = JobRequest(source, plan.world_size, device_type, plan.seq_len, plan.global_batch, 0, hosts)
                return read_profile(path, job)
    return None
