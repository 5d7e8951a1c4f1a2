"""The work of `autotune train` and `autotune profile`."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from autotune.display import Display
from autotune.job import inspect_hardware, make_request, place
from autotune.tuner import profile_job
from profiles.format import load_profile
from trainer.checks import check_compiler
from trainer.errors import InputError
from trainer.files import require_writable, write_record
from trainer.plan import Plan
from trainer.run.prepare import TrainingJob, model_for, prepare
from trainer.run.settings import Settings
from trainer.run.supervise import Listener, supervise
from trainer.units import format_bytes, format_seconds
from trainer.workers.launcher import Launcher, local_world


def train(plan: Plan, model: str | None, settings: Settings, out: Path | None, trusted: bool) -> int:
    """Returns the signal that stopped the run, or 0 if it reached its last step."""
    display = Display()
    _, device_type = local_world(plan.world_size, f"{plan._origin}: world_size")
    if plan.compile:
        check_compiler(device_type, 'remove "compile" from the plan')
    with Launcher() as launcher:
        source = model_for(plan, model, trusted)
        launcher.preload = [source.module, "trainer.run.loop"]
        out = out or Path(f"runs/train-{source.label}")
        with prepare(plan, source, settings, out) as job:
            hardware = inspect_hardware(launcher, plan.world_size, device_type)
            if plan.tuned_on and plan.tuned_on.hardware_fingerprint != hardware.fingerprint:
                display.warn(
                    f"The plan was tuned on other hardware: {plan.tuned_on.hardware}. This is {hardware.summary}. "
                    "It trains the same model here, but another plan may be faster."
                )
            start = job.resumed or ("its pretrained weights" if source.folder else "random weights")
            display.say(
                f"{'Resuming' if job.resumed else 'Training'} {source.name} from {start}, on "
                f"{settings.data or 'random tokens (no --data)'}, {job.rows} × {job.seq_len} tokens a step."
            )
            with display.bar("Training") as advance:
                last, stopped_by = supervise(job, launcher, device_type, _listener(job, display, advance))
    if stopped_by:
        display.report(f"Stopped after step {last}, which is saved in {job.checkpoints}. The same command resumes.")
    else:
        display.report(f"Saved the model to {out / 'model'}, and each step's figures to {out / 'metrics.jsonl'}.")
    return stopped_by


def _listener(job: TrainingJob, display: Display, advance: Callable[[float], None]) -> Listener:
    steps, told = job.settings.steps, set()

    def listen(kind: str, value: Any) -> None:
        if kind == "warning":
            display.warn(value)
        elif kind == "stopping" and kind not in told:
            told.add(kind)
            display.say("Saving a checkpoint, then stopping. Ctrl-C now stops at once.")
        elif kind == "step":
            advance((step := value["step"]) / steps)
            held_out = f"  held-out loss {value['eval_loss']:.4f}" if "eval_loss" in value else ""
            if held_out or step in (job.first_step + 1, steps) or step % min(math.ceil(steps / 20), 100) == 0:
                display.say(
                    f"  step {step:<6} loss {value['loss']:.4f}  {value['tokens_per_s']:,.0f} tokens/s{held_out}"
                )

    return listen


def profile(
    model: str, nproc: int | None, seq_len: int | None, global_batch: int | None, out: Path, trusted: bool
) -> None:
    with Launcher() as launcher:
        request = make_request(model, nproc, seq_len, global_batch, seed=0, weights=False, trust_remote_code=trusted)
        require_writable(out.parent)
        if os.path.lexists(out):
            try:
                load_profile(out)
            except InputError:
                raise InputError(f"{out} exists and is not a profile, so it is kept. Choose another --out.") from None
        log = out.with_name(f"{out.name}.log")
        kept = log.exists()
        result = profile_job(launcher, place(launcher, request), log, Display())
    write_record(out, result)
    if not kept:
        with suppress(OSError):
            log.unlink()
    print(result.hardware.summary)
    for link in result.links:
        print(
            f"  {link.op:<15} {link.ranks} ranks{f', {link.stride} apart' * (link.stride > 1)}: latency "
            f"{link.latency_s * 1e6:,.0f} µs, {format_bytes(link.bandwidth_bytes_per_s)}/s"
        )
    for block in request.source.shape.classes:
        for degree in sorted({sample.degree for sample in result.blocks if sample.block == block}):
            same = (s for s in result.blocks if (s.block, s.degree, s.recompute) == (block, degree, False))
            if sample := max(same, key=lambda s: (s.tokens, s.units), default=None):
                print(
                    f"  {block:<15} degree {degree}, {sample.tokens} tokens: "
                    f"{format_seconds((sample.forward_s or 0) + (sample.backward_s or 0))}, "
                    f"keeps {format_bytes(sample.saved_bytes)}"
                )
    print(f"Saved the profile to {out}.")
