"""Prints the simulated goodput of each recovery policy as text or JSON, and writes its page."""

import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from autotune.goodput.faults import DAY_S, draw_faults
from autotune.goodput.figures import outage_figures
from autotune.goodput.options import FailureModel, SimulatedJob
from autotune.goodput.simulate import COVERED, POLICIES, FaultHistory, Outcome, rollback_share, simulate
from autotune.report.page import render_page, write_page
from trainer.units import counted, format_span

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
    """Names the best policy. ntp-power is left out of the choice, since nothing here can run it."""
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
    job: SimulatedJob, failures: FailureModel, seed: int, days: float | None, as_json: bool, out: Path | None
) -> None:
    faults, stragglers, source = draw_faults(failures, job.gpus, job.node_size, seed)
    history, days = FaultHistory(job, faults, stragglers), days or (faults.span_s / DAY_S if failures.trace else 30)
    rolls = np.random.default_rng([seed, 1]).random(len(history.at_s))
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
        f"{counted(job.replicas, 'replica')} of {job.replica_gpus:,}{job.about}.",
        f"From {source}: {counted(faults.count, 'fault')} in {faults.span_s / DAY_S:,.1f} days, "
        f"and {down:.3%} of the GPUs out on average.",
        *([f"A replica's speed is {', '.join(f'{s:.1%} with {n} out' for n, s in speeds.items())}."] if speeds else []),
        f"Assumed: {format_span(job.regroup_s)} to regroup, {format_span(job.restart_s)} to restart, a stall of "
        f"{format_span(job.checkpoint_stall_s)} to save, and that {rollback_share(job):.0%} of failures need a "
        "checkpoint.",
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
        setting = {"gpus": job.gpus, "tp": job.tp, "replica_gpus": job.replica_gpus, "days": days, "seed": seed}
        met = {"faults": faults.count, "simulated_days": faults.span_s / DAY_S, "failed_fraction": down}
        print(json.dumps({"predicted": True, **setting, **met, "policies": policies}, indent=2))
    else:
        meanings = (f"{name}: {meaning}." for name, meaning in COLUMN_MEANINGS.items())
        print(*lines, "", table.to_string(index=False), "", *meanings, "", *verdict, "", sep="\n")
        print(f"The plots are in {out}." if out else "Add --out FILE.html for the plots.")
