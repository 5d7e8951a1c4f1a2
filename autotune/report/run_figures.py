"""The figures of a training run. One with nothing to show is left out."""

from typing import Any

import numpy as np
import pandas as pd

from autotune.report.figure import Figure, axis, bars, hover, in_units_of, line, points, whole_ticks
from autotune.report.palette import BLUE, BROWN, GREY, INK, ORANGE, RED, SKY
from autotune.report.run_log import RunLog
from autotune.report.run_story import CAUSE_MEANINGS, CAUSES
from trainer.units import SECONDS, format_span

LANES = {  # The events stand in these lanes above the timeline, from the lowest.
    "checkpoint": (("checkpoint",), BLUE, "triangle-down"),
    "tuning event": (("tuning", "tuned", "trial_failed"), BROWN, "star"),
    "regrouping": (("regrouped", "rebalanced"), INK, "diamond"),
    "slowdown": (("slow_rank", "slow_link"), ORANGE, "circle"),
    "failure": (("lost", "hang", "error", "corruption", "save_failed"), RED, "x"),
}


def run_figures(log: RunLog) -> list[Figure]:
    span_s = log.account.wall_s if log.account else log.ledger.index[-1]
    unit = next((unit for unit in ("d", "h", "min") if span_s >= 3 * SECONDS[unit]), "s")
    figures = [_goodput(log, unit), *_curves(log), *_workers(log, unit)]
    return [figure for figure in figures if figure.data]


def _listed(values: Any) -> list[Any]:
    """Returns the values as a list for JSON, which has no NaN."""
    return np.where(np.isnan(array := np.asarray(values, float)), None, array.round(6)).tolist()  # type: ignore[call-overload]


def _over_time(unit: str) -> dict[str, Any]:
    return {"xaxis": axis(f"wall time, {unit}", showgrid=False), **in_units_of(SECONDS[unit])}


def _goodput(log: RunLog, unit: str) -> Figure:
    ledger, caption = log.ledger, "The share of the wall time by cause, over all starts of the run."
    if len(ledger) < 2 and log.account and log.account.wall_s:
        ledger = pd.DataFrame([{}, log.account.seconds], index=[0, log.account.wall_s], dtype=float).fillna(0)
        caption = "This run has no timeline.jsonl, so these are the shares of its whole time."
    spent_s = ledger.diff().clip(lower=0).iloc[1:]
    shares = 100 * spent_s.div(spent_s.sum(axis="columns"), axis="index").fillna(0)
    edges = np.repeat(ledger.index.to_numpy(float) / SECONDS[unit], 2)[1:-1]
    shown, traces = [cause for cause in CAUSES if cause in shares and shares[cause].any()], []
    for cause in shown:
        (colour, _), heights = CAUSES[cause], _listed(np.repeat(shares[cause].round(2), 2))
        area = {"stackgroup": "ledger", "fillcolor": colour}
        traces.append(line(cause.replace("_", " "), _listed(edges), heights, colour, width=0) | area)
    lanes = {name: [event for event in log.events if event["event"] in kinds] for name, (kinds, *_) in LANES.items()}
    lanes = {name: events for name, events in lanes.items() if events}
    for lane, (name, events) in enumerate(lanes.items()):
        height = 106.0 + 8 * lane
        rows = [(e["at_s"] / SECONDS[unit], height, hover(format_span(e["at_s"]), e["message"])) for e in events]
        traces.append(points(name, rows, *LANES[name][1:], 9))
    layout = _over_time(unit) | {
        "yaxis": axis("% of the time", range=[0, 103 + 8 * len(lanes)], tickvals=[0, 25, 50, 75, 100], fixedrange=True),
        "showlegend": True,
    }
    terms = {cause.replace("_", " "): CAUSE_MEANINGS[cause] for cause in shown}
    return Figure("goodput", "Goodput", caption, traces, layout, terms)


def _curves(log: RunLog) -> list[Figure]:
    if log.metrics.empty:
        return []
    size, held_out = log.steps_in_a_point, log.metrics.dropna(subset="eval_loss")
    groups = log.metrics.assign(token_s=1 / log.metrics["tokens_per_s"]).groupby(np.arange(len(log.metrics)) // size)
    steps, caption = _listed(groups["step"].max()), (f"Each point stands for {size:,} steps." if size > 1 else "")
    losses = [line("training", steps, _listed(groups["loss"].mean()), BLUE)]
    if size > 1:  # A mean alone would hide a spike.
        losses.insert(0, line("highest", steps, _listed(groups["loss"].max()), SKY, width=1))
    if len(held_out):
        losses.append(line("held out", _listed(held_out["step"]), _listed(held_out["eval_loss"]), ORANGE))
    rates = [
        line("tokens/s", steps, _listed(1 / groups["token_s"].mean()), BLUE),
        line("ranks", steps, _listed(groups["world_size"].min()), GREY, shape="vh", dash="dot") | {"yaxis": "y2"},
    ]
    ranks = axis("ranks", overlaying="y", side="right", rangemode="tozero", showgrid=False, tickmode="auto")
    ranks |= {"tickmode": "linear", "dtick": 1} if log.metrics["world_size"].max() <= 8 else {}
    along = axis("step", **whole_ticks(len(steps) * size))
    both = {"xaxis": along, "yaxis": axis("tokens/s", rangemode="tozero"), "yaxis2": ranks}
    loss = Figure("loss", "Loss", caption, losses, {"xaxis": along, "yaxis": axis("loss"), "showlegend": True})
    figures = [loss, Figure("throughput", "Throughput", caption, rates, both)]
    if log.metrics["imbalance"].isna().all():
        return figures
    left = _listed(100 * (groups["imbalance"].mean() - 1).clip(lower=0))
    placed = [
        line("longest document", steps, _listed(groups["longest_document"].max()), BLUE),
        line("imbalance", steps, left, ORANGE) | {"yaxis": "y2"},
    ]
    percent = axis("imbalance, %", overlaying="y", side="right", rangemode="tozero", showgrid=False, tickmode="auto")
    layout = {"xaxis": along, "yaxis": axis("tokens", rangemode="tozero"), "yaxis2": percent, "showlegend": True}
    note = f"The imbalance is the busiest rank's predicted arithmetic above the mean. {caption}".strip()
    return [*figures, Figure("documents", "Documents", note, placed, layout)]


def _workers(log: RunLog, unit: str) -> list[Figure]:
    if np.isnan(log.times_s).all():
        return []
    size, times_ms = log.workers_in_a_row, 1000 * log.times_s[1:]
    firsts = [row * size for row in range(times_ms.shape[2])]
    note = "Forward and backward, in a step. A slow rank is darker, and a missing one is blank."
    note += " Ranks are numbered as at the start."
    note += f" Each row is the slowest of {size} ranks." if size > 1 else ""
    down = axis("rank", autorange="reversed", showgrid=False, **whole_ticks(len(firsts) * size))
    heat = {
        "type": "heatmap",
        "x": _listed(log.ledger.index.to_numpy(float) / SECONDS[unit]),
        "y": firsts,
        "z": _listed(times_ms[:, 0].T.round(2)),
        "zmin": 0,
        "zmax": float(np.nanmax(times_ms[:, 0])),
        "colorscale": [[0, "#e8f3fb"], [0.6, SKY], [1, "#023858"]],
        "colorbar": {"title": {"text": "ms"}, "thickness": 10},
        "hoverongaps": False,
        "hovertemplate": "rank %{y}: %{z} ms<extra></extra>",
    }
    spans_s = np.diff(log.ledger.index.to_numpy(float))[:, None, None]
    means_ms = np.ma.average(np.ma.masked_invalid(times_ms), 0, np.broadcast_to(spans_s, times_ms.shape))
    work_ms, wait_ms = _listed(np.ma.filled(means_ms, np.nan))
    means = [bars("compute", firsts, work_ms, BLUE), bars("waiting", firsts, wait_ms, ORANGE)]
    stacked = {"barmode": "stack", "xaxis": axis("ms"), "yaxis": down}
    return [
        Figure("ranks", "Each rank's compute time", note, [heat], _over_time(unit) | {"yaxis": down}),
        Figure("waits", "Each rank's mean step", "The rank that waits least holds the others up.", means, stacked),
    ]
