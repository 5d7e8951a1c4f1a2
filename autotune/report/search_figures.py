"""The figures of a search, for the report and the dashboard alike. One with nothing to show is left out."""

from collections import defaultdict
from collections.abc import Callable
from itertools import accumulate, cycle, product
from operator import attrgetter
from statistics import median

from autotune.report.figure import Figure, Trace, axis, bars, hover, hovering, in_units_of, line, points, whole_ticks
from autotune.report.findings import Findings
from autotune.report.palette import BLUE, GREEN, GREY, INK, ORANGE, PURPLE, RED, TEAL
from autotune.report.plan_map import plan_map
from autotune.study.record import TrialRecord
from profiles.format import Profile
from trainer.units import format_bytes

CAUSES = {"compute": BLUE, "tp_traffic": ORANGE, "gradient_traffic": RED, "optimizer": GREEN, "pipeline": PURPLE}
OPS = {"all_reduce": BLUE, "all_gather": ORANGE, "reduce_scatter": GREEN, "all_to_all": PURPLE, "send_recv": GREY}
MARKS = (BLUE, "square"), (ORANGE, "circle"), (GREY, "circle-open")  # They mark baselines, others and pruned trials.
Reading = Callable[[TrialRecord], float | None]
TIME = "step time, s"
NUMBER, PREDICTED = attrgetter("number"), attrgetter("predicted_step_time_s")


def search_figures(found: Findings) -> list[Figure]:
    drawn = _Trials(found)
    figures = [
        found.leader and plan_map(found.leader.strategy, "The winning plan" if found.plan else "The fastest trial"),
        drawn.history(),
        _breakdown(found),
        drawn.prediction(),
        drawn.memory(),
        found.profile and _bandwidth(found.profile),
    ]
    return [figure for figure in figures if figure and figure.data]


class _Trials:
    """It draws the figures in which each trial is a point."""

    def __init__(self, found: Findings) -> None:
        self._found, self._size = found, 9 if len(found.trials) < 100 else 5
        self._timed = [trial for trial in found.trials if trial.timed_s and trial.state in ("complete", "pruned")]
        self._kinds = {trial.number: found.kind(trial) for trial in self._timed}
        self._texts = {trial.number: self._text(trial) for trial in found.trials}

    def _text(self, trial: TrialRecord) -> str:
        figures = self._found.time_words(trial) or [trial.state]
        figures += [format_bytes(trial.peak_memory_bytes)] if trial.peak_memory_bytes else []
        return hover(f"Trial {trial.number}: {', '.join(figures)}", trial.words, trial.reason or "")

    def _rows(self, trials: list[TrialRecord], x: Reading, y: Reading) -> list[tuple[float, float, str]]:
        return [(a, b, self._texts[t.number]) for t in trials if (a := x(t)) is not None and (b := y(t)) is not None]

    def _scatter(self, x: Reading, y: Reading | None = None) -> list[Trace]:
        """A point stands at its confirmed time if it has one, unless `y` gives another."""
        traces, names = [], (self._found.confirmation.baseline, self._found.confirmation.other, "pruned")
        for name, mark in zip(names, MARKS, strict=True):
            own = [trial for trial in self._timed if self._kinds[trial.number] == name]
            if rows := self._rows(own, x, y or self._found.time_s):
                traces.append(points(name, rows, *mark, self._size))
        if self._found.winner and traces:
            winner = self._rows([self._found.winner], x, self._found.time_s)
            traces.append(points("winner", winner, INK, "circle-open", 18))
        return traces

    def history(self) -> Figure:
        found = self._found
        traces = self._scatter(NUMBER, found.own_time_s)
        if complete := [t for t in self._timed if t.state == "complete" and not t.situation]:
            best_s = list(accumulate((found.own_time_s(trial) or 0 for trial in complete), min))
            numbers = [*(trial.number for trial in complete), found.trials[-1].number]
            traces.insert(0, line("fastest so far", numbers, [*best_s, best_s[-1]], GREEN, shape="hv"))
        confirmed = self._rows(self._timed, NUMBER, lambda t: found.confirmed_s.get(t.number))
        if confirmed and not found.in_training:
            traces.append(points("confirmed", confirmed, TEAL, "diamond", self._size))
        failed = [trial for trial in self._found.trials if trial.state in ("failed", "oom")]
        if rows := self._rows(failed, NUMBER, lambda t: 0.04):
            traces.append(points("failed or oom", rows, RED, "x", self._size) | {"yaxis": "y2"})
        layout = {
            "xaxis": axis("trial", **whole_ticks(len(self._found.trials))),
            "yaxis": axis(TIME, rangemode="tozero", visible=bool(self._timed)),
            "yaxis2": {"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True},
            "showlegend": True,
        }
        caption = "Each trial is one short run. The finalists run again, in turns, and those confirmed times decide."
        caption = "Each trial is a plan's turns on the run's own steps." if self._found.in_training else caption
        return Figure("history", "Trial history", caption, traces if self._timed else [], layout)

    def prediction(self) -> Figure | None:
        pairs = self._rows(self._timed, PREDICTED, self._found.time_s)
        if not pairs:
            return None
        ends = [extreme(value for pair in pairs for value in pair[:2]) for extreme in (min, max)]
        error = median(abs(predicted / measured - 1) for predicted, measured, _ in pairs)
        caption = "The cost model from the profile alone, before the trials corrected it."
        traces = [line("exact", ends, ends, GREY, dash="dot"), *self._scatter(PREDICTED)]
        layout = {"xaxis": axis(f"predicted {TIME}"), "yaxis": axis(f"measured {TIME}")}
        caption += f" Its median error is {error:.1%}."
        return Figure("prediction", "Predicted against measured", caption, traces, layout)

    def memory(self) -> Figure | None:
        limit, trials = self._found.memory_limit_bytes, self._found.trials
        largest = max((t.peak_memory_bytes or t.predicted_peak_memory_bytes or 0 for t in trials), default=0)
        name, unit = ("GiB", 2**30) if largest > 2**31 else ("MiB", 2**20)
        traces = self._scatter(lambda t: t.peak_memory_bytes and t.peak_memory_bytes / unit)
        over = [trial for trial in trials if trial.state == "oom" and trial.predicted_peak_memory_bytes]
        if rows := self._rows(over, lambda t: (t.predicted_peak_memory_bytes or 0) / unit, PREDICTED):
            traces.append(points("oom, as predicted", rows, RED, "x", self._size))
        if not traces:
            return None
        far = bool(limit and limit > 4 * largest)  # On an even scale, the trials would be one smudge.
        scale: Trace = {"type": "log", "tickvals": [4**n for n in range(12)]} if far else {"rangemode": "tozero"}
        axes = {"xaxis": axis(f"peak memory of a rank, {name}", **scale), "yaxis": axis(TIME, rangemode="tozero")}
        if limit:
            top_s = 1.05 * max(time_s for trace in traces for time_s in trace["y"])
            traces.append(line(f"limit, {format_bytes(limit)}", [limit / unit] * 2, [0, top_s], RED, dash="dash"))
        caption = "A plan that ran out of memory has no measurement, so it stands where it was predicted."
        return Figure("memory", "Time against memory", caption if rows else "", traces, axes | in_units_of(unit))


def _breakdown(found: Findings) -> Figure:
    pair = [trial for trial in (found.leader, found.rival) if trial]
    rows = {
        f"{kind}, trial {trial.number}": trial.breakdown_s[kind]
        for kind, trial in product(("embed", "attn", "mlp", "head", "edges"), pair)
        if trial.breakdown_s and kind in trial.breakdown_s
    }
    traces = [
        bars(cause.replace("_", " "), list(rows), lengths, colour)
        for cause, colour in CAUSES.items()
        if any(lengths := [round(1000 * laps_s.get(cause, 0), 3) for laps_s in rows.values()])
    ]
    named = [f"Trial {trial.number}{found.role_words(trial)}: {trial.strategy.words}." for trial in pair]
    layout = {"barmode": "stack", "xaxis": axis("ms of a step"), "yaxis": axis(autorange="reversed")}
    source = "The bars are from their first trials, so they need not sum to the confirmed times."
    caption = " ".join([*named, source, "Traffic counts while a rank waits for it."])
    return Figure("breakdown", "Where a step's time goes", caption, traces, layout)


def _bandwidth(profile: Profile) -> Figure:
    sweeps = defaultdict(list)
    for sample in sorted(profile.collectives, key=lambda s: (-s.ranks, s.stride, s.bytes)):
        sweeps[sample.op, sample.among].append(sample)
    groups = dict.fromkeys(among for _, among in sweeps)
    dashes = dict(zip(groups, cycle(("solid", "dash", "dot", "dashdot", "longdash", "longdashdot")), strict=False))
    firsts, traces = dict(reversed(sweeps.keys())), []
    for (op, among), sweep in sweeps.items():
        sizes, rates = [s.bytes for s in sweep], [s.bytes / s.time_s / 1e9 for s in sweep]
        texts = [hover(f"{op}, {among}", f"{format_bytes(s.bytes)} in {s.time_s * 1e6:,.0f} µs") for s in sweep]
        legend_entry = {"legendgroup": op, "showlegend": firsts[op] == among}
        traces.append(line(op, sizes, rates, OPS[op], dash=dashes[among]) | hovering(texts) | legend_entry)
    sizes = [2**power for power in range(10, 40, 5)]
    layout = {
        "xaxis": axis("message size", type="log", tickvals=sizes, ticktext=list(map(format_bytes, sizes))),
        "yaxis": axis("GB/s", type="log", dtick=1),
    }
    legend = "; ".join(f"{dash}: {among}" for among, dash in dashes.items())
    return Figure("bandwidth", "Bandwidth", f"Size over time, as nccl-tests' algbw ({legend}).", traces, layout)
