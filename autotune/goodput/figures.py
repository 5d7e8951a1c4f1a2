"""Draws the figures of `autotune goodput`."""

import numpy as np

from autotune.goodput.simulate import FaultHistory, Outcome
from autotune.report.figure import Figure, axis, bars, line
from autotune.report.palette import BLUE, GREEN, GREY, ORANGE, RED
from autotune.report.run_story import CAUSES
from trainer.units import SECONDS

POINTS = 600
LOSS_MEANINGS = {
    "checkpoint_stalls": "the pauses to save",
    "straggler_waits": "the time spent waiting for slow GPUs",
    "lost_capacity": "the time of the GPUs that are out, and of the healthy ones that they leave idle or slow down",
    "recovery": "the pauses to regroup or to restart",
    "repeated_work": "the steps that are undone by going back to a checkpoint",
    "spares": "the time of the spare GPUs that are held",
}


def outage_figures(history: FaultHistory, outcomes: dict[str, Outcome], days: float) -> list[Figure]:
    losses = [
        bars(cause.replace("_", " "), list(outcomes), lengths, colour)
        for cause, (colour, _) in (CAUSES | {"spares": (GREY, "")}).items()
        if cause != "productive" and any(lengths := [100 * o.shares.get(cause, 0) for o in outcomes.values()])
    ]
    edges_s = np.linspace(0, min(days * SECONDS["d"], history.span_s), POINTS + 1)
    moments_s, curves = np.append(history.at_s, history.span_s), []
    for (policy, outcome), colour in zip(outcomes.items(), (RED, ORANGE, BLUE, GREEN), strict=True):
        done_s = np.interp(edges_s, moments_s, np.append(0, (outcome.speeds * history.lengths_s).cumsum()))
        speeds = 100 * np.diff(done_s) / np.diff(edges_s)
        curves.append(line(policy, (edges_s[1:] / SECONDS["d"]).tolist(), speeds.round(3).tolist(), colour))
    curves[0]["visible"] = "legendonly"  # It is all or nothing, and would hide the others.
    stacked = {"barmode": "stack", "xaxis": axis("% of the GPU time"), "yaxis": axis(autorange="reversed")}
    terms = {trace["name"]: LOSS_MEANINGS[trace["name"].replace(" ", "_")] for trace in losses}
    return [
        Figure("losses", "Predicted losses, by cause", "", losses, stacked | {"showlegend": True}, terms),
        Figure(
            "speeds",
            "Predicted throughput",
            "With the GPUs that are out at each time, and before any pause.",
            curves,
            {"xaxis": axis("days"), "yaxis": axis("% of the full speed")},
        ),
    ]
