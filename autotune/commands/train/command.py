"""The work of `autotune train`."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.commands.train.check import check_plan
from autotune.commands.train.request import TrainRequest
from autotune.commands.train.resume import resumed_request
from autotune.cost.lookup import Lookup
from autotune.job import (
    Job,
    JobData,
    JobRequest,
    check_profile,
    inspect_hardware,
    job_size,
    profile_data_words,
    size_check,
)
from autotune.planner.replan import Advice
from autotune.report.display import Display
from autotune.report.run_story import CAUSE_MEANINGS
from autotune.report.write import reporting
from autotune.tuner.run_setup import require_no_search, start_tuning
from profiles.degrees import hosts_of
from profiles.devices import usable_memory_bytes
from profiles.format import Profile, load_profile
from profiles.health import Health
from profiles.measure import measure_profile
from profiles.sample import DataSample
from trainer.blocks.fusion import check_compiler, is_fused
from trainer.checkpoint.format import list_checkpoints, newest_index, read_index
from trainer.errors import InputError
from trainer.files import parse_record
from trainer.models.balancing import balancing_words
from trainer.models.kernels import slow_kernel_words
from trainer.models.source import ModelSource
from trainer.plan import Plan, lora_of
from trainer.run.config.earlier import require_space
from trainer.run.config.identity import require_same_config
from trainer.run.config.prepare import TrainingJob, model_for, model_of, prepare
from trainer.run.config.settings import DEFAULT_RATES, FROM_RANDOM, FULL, LORA, Settings
from trainer.run.config.stored_settings import StoredSettings
from trainer.run.controller.complete import has_result, require_same_training
from trainer.run.controller.recovery import Resources, train_elastically
from trainer.run.records.journal import Listener
from trainer.run.records.ledger import Account
from trainer.units import counted, format_span
from trainer.workers.devices import local_world
from trainer.workers.shared import require_shared
from trainer.workers.supervisor import Supervisor

WARNINGS = ("lost", "hang", "error", "slow_rank", "slow_link", "save_failed", "trial_failed", "corruption", "unchecked")


def train(run: TrainRequest) -> int:
    """Returns the signal that stopped the run, or 0 if it reached its last step."""
    plan = run.plan or _data_parallel(run)
    out = run.out or Path(f"runs/train-{model_of(plan, run.given.get('model'), run.trusted, False).label}")
    run, stored = resumed_request(run, plan, out)
    try:
        return _train(run, run.plan or _data_parallel(run, stored.values.get("spares", 0)), stored, out)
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


def _train(run: TrainRequest, plan: Plan, stored: StoredSettings, out: Path) -> int:
    display, settings = Display(), Settings(**stored.values)
    size, tunes = (settings.seq_len, settings.global_batch), settings.tune and not run.plan
    if tunes:
        pass
        require_no_search(out)
    if not run.plan:
        source = model_of(plan, settings.model, run.trusted, weights=False, out=out)
        launched, device_type = local_world(None if run.cluster else plan.world_size, run.cluster)
        launched = hosts_of(launched, range(plan.world_size))
        size = job_size(
            source, launched, device_type, *size, JobData(settings, out, display.bar, settings.memory_limit_bytes)
        )
    plan = plan.completed(seq_len=size[0], global_batch=size[1])
    lora = lora_of(settings.lora_rank, settings.lora_alpha, settings.lora_targets, plan.lora)
    if lora and not plan.lora and (plan.measured or plan.predicted):
        display.warn("The plan was chosen for training every weight. Under LoRA, another plan may be faster.")
    plan = plan.model_copy(update={"lora": lora})
    wanted, asked_by = plan.world_size + settings.spares, f"{plan.origin}: world_size" if run.plan else "--nproc"
    asked_by += " with --spares" if settings.spares else ""
    workers = min(len(run.cluster.placements), wanted) if run.cluster and run.plan else wanted
    all_hosts, device_type = local_world(workers, run.cluster, asked_by)
    hosts = hosts_of(all_hosts, range(ranks := min(workers, plan.world_size)))
    if any(each.compile for each in (plan, *(plan.fallbacks or ()))):
        check_compiler(device_type, 'remove "compile" from the plan')
    is_fused(plan.compile, device_type)  # For its warning, which a worker would only write to its log.
    with Supervisor(run.cluster) as supervisor:
        check_size = size_check(hosts, device_type, settings.memory_limit_bytes)

        def before_download(source: ModelSource) -> None:
            check_size(source)
            _require_data(source, settings, out)

        source = model_for(plan, settings.model, run.trusted, before_download, out)
        _require_data(source, settings, out)
        settings, rate_words = _with_rate(settings, source)
        plan = plan.model_copy(update={"lora": source.lora})
        modules = [source.module, "trainer.run.worker.loop", *([measure_profile.__module__] if tunes else [])]
        profile = _find_profile(plan, settings.profile, "profile" in run.given, source, hosts, device_type)
        if not (os.path.lexists(out / "goodput.json") or list_checkpoints(out / "checkpoints")):
            # Only a run that has begun may shrink.
            local_world(wanted, run.cluster, asked_by)
        with prepare(plan, source, settings, out, len(all_hosts) > 1, display.bar, "chat_template" in run.given) as job:
            changes = stored.changes(settings, plan)
            in_config = require_same_config(out, read_index(job.resumed), job.source) if job.resumed else []
            if complete := job.first_step == job.settings.steps:
                require_same_training(job, stored, changes, in_config)
                if has_result(job):
                    return _report_complete(job, display)
            elif job.resumed:
                require_space(out, job.source, job.resumed, settings.keep_checkpoints, steps_left=True)
            if ranks < plan.world_size:
                display.warn(
                    f"The plan is for {plan.world_size} ranks, and the run goes on with the {ranks} that were launched."
                )
            require_shared(supervisor, [*source.paths, *job.data.paths], out)
            supervisor.preload = modules
            hardware = inspect_hardware(supervisor, ranks, device_type)
            limit_bytes = usable_memory_bytes(hardware)
            if plan.tuned_on and plan.tuned_on.hardware_fingerprint != hardware.fingerprint:
                display.warn(
                    f"The plan was tuned on other hardware: {plan.tuned_on.hardware}. This is {hardware.summary}. "
                    "It trains the same model here, but another plan may be faster."
                )
            elif plan.tuned_on:
                limit_bytes = plan.tuned_on.memory_limit_bytes
            limit_bytes = settings.memory_limit_bytes or limit_bytes
            adviser = Advice(Lookup(profile), plan, source.shape, limit_bytes) if profile else lambda _: ()
            start = job.resumed or ("its pretrained weights" if source.folder else "random weights")
            data = " and ".join(settings.data) or "random tokens (no --data)"
            display.say(
                f"{'Resuming' if job.resumed else 'Training'} {source.name} from {start}, on "
                f"{data}, {job.rows} × {job.seq_len} tokens a step."
            )
            spares = f" and {counted(workers - ranks, 'spare')}" if settings.spares else ""
            display.say(f"It has {counted(ranks, 'rank')}{spares}. {rate_words}")
            display.say(source.shape.tier_words)
            if balancing := balancing_words(source.config, source.shape):
                display.say(balancing)
            if slow := slow_kernel_words(source.model_class, device_type):
                display.warn(slow)
            if job.data_words:
                display.say(job.data_words)
            if stored.taken_words:
                display.say(stored.taken_words)
            for change in (*changes.values(), *in_config):
                display.say(f"{change}.")
            check_plan(supervisor, job, ranks, device_type, usable_memory_bytes(hardware), display)
            tuner = None
            if tunes and not complete:
                request = source, plan.world_size, device_type, job.seq_len, job.rows, settings.seed, hosts
                sample = DataSample.of(job.data, settings, source.shape)
                placed = Job(*request, hardware, limit_bytes, None, is_fused(None, device_type), sample)
                tuner = start_tuning(supervisor, placed, job, profile if settings.profile else None, display)
            elif not tunes and profile and (other := profile_data_words(profile, job.data)):
                display.say(f"{other} This run uses it only to replan after a loss.")
            with (
                reporting(lambda: job.out if job.lease.held else None, display),
                Health(hardware.devices) as health,
                display.bar("Training") as advance,
            ):
                resources = Resources(device_type, limit_bytes, adviser, health.describe, all_hosts, tuner)
                listen = _listener(job, display, advance)
                last, stopped_by = train_elastically(
                    job, supervisor, resources, listen, run.started, out / "logs" / "train.log"
                )
    if stopped_by and not last:
        display.report("Stopped with no step saved. The same command starts again.")
    elif stopped_by:
        display.report(f"Stopped after step {last}, which is saved in {job.checkpoints}. The same command resumes.")
        if job.result.exists():
            display.report(f"{job.result} is from an earlier step. `autotune export --to hf` writes this one.")
    elif complete:
        display.report(f"{_complete_words(job)} Its {job.result.name} is now written to {job.result}.")
    else:
        display.report(
            f"Saved the {job.result.name} to {job.result}, and each step's figures to {out / 'metrics.jsonl'}."
        )
    return stopped_by


def _require_data(source: ModelSource, settings: Settings, out: Path) -> None:
    """A run that has begun is held to its own data instead."""
    if not source.folder or settings.data or settings.random_tokens:
        return
    if not ((index := newest_index(out / "checkpoints")) and "data" in index.metadata):
        raise InputError(
            f"With no --data, the pretrained weights of {source.name} would train on random tokens, which ruins them. "
            "Give --data, or add --random-tokens if the run is only for timing."
        )


def _with_rate(settings: Settings, source: ModelSource) -> tuple[Settings, str]:
    """Gives the settings a learning rate if they have none, and says what the rate is."""
    if settings.lr is not None:
        return settings, f"The learning rate is {settings.lr:g}."
    rate = DEFAULT_RATES[kind := LORA if source.lora else FULL if source.folder else FROM_RANDOM]
    return replace(settings, lr=rate), f"The learning rate is {rate:g}, the default for {kind}. --lr sets another."


def _complete_words(job: TrainingJob) -> str:
    return f"The run in {job.out} is complete at step {job.first_step}, so no step was made."


def _report_complete(job: TrainingJob, display: Display) -> int:
    """Ends a run that has its result already. It starts no worker."""
    if not (job.out / "report.html").exists():
        with reporting(lambda: job.out, display):
            pass
    end = "--epochs" if job.settings.epochs else "--steps"
    display.report(f"{_complete_words(job)} Its {job.result.name} is in {job.result}. A higher {end} trains on.")
    return 0


def _find_profile(
    plan: Plan, named: Path | None, required: bool, source: ModelSource, hosts: tuple[int, ...], device_type: str
) -> Profile | None:
    """One that lies beside the plan, or that an earlier start named, may be another job's, and is then passed over."""
    for path in filter(None, (named, Path(plan.origin).with_name("profile.json"))):
        if plan.seq_len and plan.global_batch:
            with suppress(*() if required else (InputError,)):
                job = JobRequest(source, plan.world_size, device_type, plan.seq_len, plan.global_batch, 0, hosts)
                check_profile(profile := load_profile(path), path, job)
                return profile
    return None


def _listener(job: TrainingJob, display: Display, advance: Callable[[float], None]) -> Listener:
    steps = job.settings.steps

    def listen(kind: str, value: Any) -> None:
        if kind == "warning":
            display.warn(value)
        elif kind == "event" and value["event"] != "checkpoint":
            (display.warn if value["event"] in WARNINGS else display.say)(value["message"])
        elif kind == "stopping":
            display.say("Saving a checkpoint, then stopping. Ctrl-C now stops at once, and saves nothing.")
        elif kind == "account":
            display.say(account_words(value))
        elif kind == "step":
            advance((step := value["step"]) / steps)
            held_out = f"  held-out loss {value['eval_loss']:.4f}" if "eval_loss" in value else ""
            if held_out or step in (job.first_step + 1, steps) or step % min(math.ceil(steps / 20), 100) == 0:
                display.say(
                    f"  step {step:<6} loss {value['loss']:.4f}  {value['tokens_per_s']:,.0f} tokens/s{held_out}"
                )

    return listen


def account_words(account: Account) -> str:
    lines = [f"Goodput {account.goodput:.1%} of {format_span(account.wall_s)}, over all starts of this run:"]
    for cause, seconds in account.seconds.items():
        if seconds >= 0.05 or cause == "productive":
            lines.append(f"  {cause.replace('_', ' '):<18} {format_span(seconds):>11} {seconds / account.wall_s:6.1%}")
            lines[-1] += f"  ({CAUSE_MEANINGS[cause]})" if cause == "lost_capacity" else ""
    return "\n".join([*lines, f"Exposed communication is {account.exposed_communication:.1%} of a step."])
