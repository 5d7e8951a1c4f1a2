"""The work of `autotune goodput`."""

import json
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from autotune.goodput.faults import DAY_S, USUAL_REPAIR_S, Faults, drawn, rate_for, replayed
from autotune.goodput.figures import outage_figures
from autotune.goodput.simulate import COVERED, POLICIES, History, Outcome, SimulatedJob, simulate
from autotune.report.page import render_page, write_page
from trainer.errors import InputError
from trainer.plan import MAX_WORLD_SIZE
from trainer.units import counted, format_span

FAULTS = 20_000  # A drawn history is as long as has so many, which puts its means within about 1%.
LLAMA_3_RATE = 419 / 54 / 16_384  # Interruptions for each GPU and day, from arXiv 2407.21783.
STRAGGLER_S, MOST_TP = 6 * 3600.0, 1024
MEANINGS = {
    "restart": "a spare group takes the damaged one's place, and the job goes back to its checkpoint",
    "drop-replica": "the job goes on without the whole replica that has the failed GPU",
    "ntp": "the failed GPU's group goes on at a lower degree: nonuniform tensor parallelism",
    "ntp-power": "the same group also gets more power, which is only modelled",
}
COLUMN_MEANINGS = {
    "goodput": "the share of all GPU time, the spares' included, that goes to steps which are kept",
    "throughput loss": "the speed that the missing GPUs alone cost, before any pause",
    "spares needed": f"the idle GPUs that it would take to keep the full speed for {COVERED:.0%} of the time",
    "spares held": "the idle GPUs that this prediction keeps ready to replace failed ones. They are --spares, or "
    "else none, except that restart takes the number with the best goodput",
    "save every": "the time between checkpoints",
    "GPU-hours lost": "all GPU time that is not goodput",
}


@dataclass(frozen=True)
class FailureModel:
    """What befalls the cluster. At most one of the first four is given."""

    failed_fraction: float | None
    failure_rate: float | None
    mtbf_s: float | None
    trace: Path | None
    trace_nodes: int | None
    node_size: int
    repair_s: float | None
    straggler_fraction: float
    seed: int


def check(job: SimulatedJob, failures: FailureModel, days: float | None) -> None:
    if not 1 <= job.gpus <= MAX_WORLD_SIZE:
        raise InputError(f"--gpus is {job.gpus}. Use 1 to {MAX_WORLD_SIZE:,}.")
    if not 1 <= job.tp <= MOST_TP:
        raise InputError(f"--tp is {job.tp}. Use 1 to {MOST_TP}.")
    if job.replica_gpus < 1 or job.replica_gpus % job.tp or job.gpus % job.replica_gpus:
        raise InputError(
            f"{job.gpus} GPUs do not divide into replicas of {job.replica_gpus}, and those into groups of {job.tp}. "
            "--gpus must be a multiple of --replica-gpus, and that of --tp."
        )
    if job.spares and job.spares % job.tp:
        raise InputError(f"--spares is {job.spares}. They stand in for whole groups, so use a multiple of {job.tp}.")
    sources = dict(
        zip(("--failed-fraction", "--failure-rate", "--mtbf", "--trace"), vars(failures).values(), strict=False)
    )
    if len(given := [name for name, value in sources.items() if value is not None]) > 1:
        raise InputError(f"{' and '.join(given)} each say how often GPUs fail. Give one.")
    if (failures.trace and failures.repair_s) or (failures.trace_nodes is not None and not failures.trace):
        raise InputError("--trace-nodes goes with --trace, and --repair does not: a trace has its own repairs.")
    for name, value, low, high in [
        ("--failed-fraction", failures.failed_fraction, 0, 0.5),
        ("--failure-rate", failures.failure_rate, 0, 1e5),
        ("--straggler-fraction", failures.straggler_fraction, 0, 0.5),
        ("--straggler-slowdown", job.slowdown, 1, 100),
        ("--power-boost", job.power_boost, 0, 1),
        ("--rollback-share", job.rollback_share, 0, 1),
        ("--node-size", failures.node_size, 1, 72),
        ("--days", days, 0.001, 36_500),
    ]:
        if value is not None and not low <= value <= high:
            raise InputError(
                f"{name} is {value:g}. Use {low:g} to {high:g}" + (", as 0.001 for 0.1%." if high <= 1 else ".")
            )


def _draw_faults(gpus: int, failures: FailureModel) -> tuple[Faults, Faults, str]:
    """The faults, the stragglers, and where the faults come from."""
    rng, slow_rng = np.random.default_rng(failures.seed).spawn(2)
    slow_per_s = rate_for(failures.straggler_fraction, gpus, STRAGGLER_S)
    if failures.trace:
        faults = replayed(rng, failures.trace, gpus, failures.node_size, failures.trace_nodes)
        source = str(failures.trace)
    else:
        if failures.failed_fraction is not None:
            per_s = rate_for(failures.failed_fraction, gpus, failures.repair_s or USUAL_REPAIR_S)
        else:
            rate = LLAMA_3_RATE if failures.failure_rate is None else failures.failure_rate
            per_s = 1 / failures.mtbf_s if failures.mtbf_s else rate * gpus / DAY_S
        span_s = min(FAULTS / max(per_s, slow_per_s / 5, 1e-9) if per_s or slow_per_s else 0, 1e12) or 365 * DAY_S
        faults = drawn(rng, gpus, per_s, failures.repair_s, span_s)
        source = f"a failure every {format_span(1 / per_s)}" if per_s else "no failure"
        if failures.failed_fraction is None and failures.failure_rate is None and failures.mtbf_s is None:
            source += ", the rate of Llama 3's training"
    return faults, drawn(slow_rng, gpus, slow_per_s, STRAGGLER_S, faults.span_s), source


def _figures(job: SimulatedJob, outcome: Outcome, days: float) -> dict[str, Any]:
    return {
        "throughput_loss": outcome.throughput_loss,
        "goodput": outcome.shares["productive"],
        "spares_needed": outcome.spares_needed,
        "spares": outcome.spares,
        "checkpoint_interval_s": outcome.checkpoint_interval_s,
        "gpu_hours_lost": (1 - outcome.shares["productive"]) * (job.gpus + outcome.spares) * 24 * days,
        "shares": outcome.shares,
    }


def _verdict(policies: dict[str, dict[str, Any]], days: float) -> list[str]:
    """ntp-power is left out of the choice, since nothing here can run it."""
    goodputs = {policy: found["goodput"] for policy, found in policies.items()}
    best, second, *_ = sorted(goodputs.keys() - {"ntp-power"}, key=lambda policy: (-goodputs[policy], policy))
    margin, boost = (100 * (goodputs[a] - goodputs[b]) for a, b in ((best, second), ("ntp-power", best)))
    if margin < 0.005:
        words = [f"{best} and {second} tie, at a predicted goodput of {goodputs[best]:.2%}."]
    else:
        hours = policies[second]["gpu_hours_lost"] - policies[best]["gpu_hours_lost"]
        saved = f", or {hours:,.0f} GPU-hours in {days:.4g} days" if hours >= 1 else ""
        words = [f"{best} is best, at a predicted goodput of {goodputs[best]:.2%}."]
        words.append(f"That is {margin:.2f} points above {second}{saved}.")
    words.append(f"Under {best}, {MEANINGS[best]}.")
    return words + ([f"ntp-power, which is only modelled, would add {boost:.2f} points."] if boost >= 0.005 else [])


def goodput(
    job: SimulatedJob, failures: FailureModel, days: float | None, as_json: bool, out: Path | None, about: str
) -> None:
    check(job, failures, days)
    faults, stragglers, source = _draw_faults(job.gpus, failures)
    history, days = History(job, faults, stragglers), days or (faults.span_s / DAY_S if failures.trace else 30)
    rolls = np.random.default_rng([failures.seed, 1]).random(len(history.at_s))
    outcomes = {policy: simulate(job, history, policy, rolls) for policy in POLICIES}
    policies = {policy: _figures(job, outcome, days) for policy, outcome in outcomes.items()}
    down = history.mean(history.down) / job.gpus
    if down > 0.1:
        warnings.warn(
            f"{down:.0%} of the GPUs are out on average. Check the rate of failures, and --repair.", stacklevel=2
        )
    speeds = {lost: job.speed(lost) for lost in range(1, min(history.worst, 3) + 1)}
    lines = [
        f"Predicted by a simulation of {job.gpus:,} GPUs at tp {job.tp}, in "
        f"{counted(job.replicas, 'replica')} of {job.replica_gpus:,}{about}.",
        f"From {source}: {counted(faults.count, 'fault')} in {faults.span_s / DAY_S:,.1f} days, "
        f"and {down:.3%} of the GPUs out on average.",
        *([f"A replica's speed is {', '.join(f'{s:.1%} with {n} out' for n, s in speeds.items())}."] if speeds else []),
        f"Assumed: {format_span(job.regroup_s)} to regroup, {format_span(job.restart_s)} to restart, a stall of "
        f"{format_span(job.stall_s)} to save, and that {job.rollback_share:.0%} of failures need a checkpoint.",
        f"ntp-power has up to {job.power_boost:.0%} more power. It is modelled only: no GPU's settings are changed.",
    ]
    table = pd.DataFrame(
        {
            "policy": policy,
            "goodput": f"{found['goodput']:.2%}",
            "throughput loss": f"{found['throughput_loss']:.2%}",
            "spares needed": f"{found['spares_needed']:,}",
            "spares held": f"{found['spares']:,}",
            "save every": format_span(interval_s) if (interval_s := found["checkpoint_interval_s"]) else "-",
            f"GPU-hours lost in {days:.4g} d": f"{found['gpu_hours_lost']:,.0f}",
        }
        for policy, found in policies.items()
    )
    verdict = _verdict(policies, days)
    if out:
        words: dict[str, Any] = {"verdict": verdict, "meanings": MEANINGS, "lines": lines, "table": table}
        words["columns"] = COLUMN_MEANINGS
        write_page(
            out, render_page("outages.html", "Predicted goodput", outage_figures(history, outcomes, days), **words)
        )
    if as_json:
        setting = {
            "gpus": job.gpus,
            "tp": job.tp,
            "replica_gpus": job.replica_gpus,
            "days": days,
            "seed": failures.seed,
        }
        met = {"faults": faults.count, "simulated_days": faults.span_s / DAY_S, "failed_fraction": down}
        print(json.dumps({"predicted": True, **setting, **met, "policies": policies}, indent=2))
    else:
        meanings = (f"{name}: {meaning}." for name, meaning in COLUMN_MEANINGS.items())
        print(*lines, "", table.to_string(index=False), "", *meanings, "", *verdict, "", sep="\n")
        print(f"The plots are in {out}." if out else "Add --out FILE.html for the plots.")
