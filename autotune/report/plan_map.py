"""A trial's plan as a map of layers by block. Neighbours that are alike merge, so it reads the same at any depth."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, groupby
from typing import NamedTuple

from autotune.report.figure import INK, Figure, axis, whole_ticks
from autotune.study.record import TrialRecord

SHADES = ("#e3e8ee", "#a9d6f5", "#8fdcc0", "#fbd989", "#f5b38c", "#e6b3d1", "#c5b8f0")  # For degree 1, 2, 4 and so on.
FULL, LIGHT = "recomputed", "lightly recomputed"
HATCHES = {("", 0): "", ("", 1): ".", ("", 3): "+", (FULL, 0): "/", (FULL, 1): "x", (FULL, 3): "|"}
HATCHES |= {(LIGHT, 0): "\\", (LIGHT, 1): "-", (LIGHT, 3): "-"}  # plotly has no ninth pattern.


class Setting(NamedTuple):
    degree: int
    recompute: str  # In words, or empty.
    zero: int
    stage: int | None  # In a pipeline, from 1.

    @property
    def words(self) -> list[str]:
        return [f"tp {self.degree}", *filter(None, [self.recompute]), *[f"ZeRO-{self.zero}"] * bool(self.zero)]

    def __str__(self) -> str:
        return ", ".join([*self.words, *[f"stage {self.stage}"] * bool(self.stage)])


def settings(trial: TrialRecord) -> dict[str, list[Setting]]:
    """By kind of block, then by layer."""
    layers = len(trial.tp) // 2 - 1
    recomputed = dict.fromkeys(trial.recompute, FULL) | dict.fromkeys(trial.light, LIGHT)
    stages: list[int | None] = [stage for stage, count in enumerate(trial.stages, 1) for _ in range(count)]
    stages = stages or [None] * layers

    def of(name: str, layer: int) -> Setting:
        return Setting(trial.tp[name], recomputed.get(name, ""), trial.zero.get(name, 0), stages[layer])

    inner = {kind: [of(f"layers.{layer}.{kind}", layer) for layer in range(layers)] for kind in ("attn", "mlp")}
    return {"embed": [of("embed", 0)], **inner, "head": [of("head", -1)]}


def runs(trial: TrialRecord) -> Iterator[tuple[str, range, Setting]]:
    for kind, by_layer in settings(trial).items():
        first = 0
        for setting, alike in groupby(by_layer):
            yield kind, (span := range(first, first + len(list(alike)))), setting
            first = span.stop


def run_name(kind: str, span: range) -> str:
    if kind in ("embed", "head"):
        return kind
    return f"{kind} of layer {span[0]}" if len(span) == 1 else f"{kind} of layers {span[0]} to {span[-1]}"


def plan_map(trial: TrialRecord, title: str = "") -> Figure:
    layers, found = len(trial.tp) // 2 - 1, list(runs(trial))
    end, gap = layers / 4, layers / 60  # The width of the embedding and of the head, and their distance.
    ends = {"embed": -0.5 - gap - end, "head": layers - 0.5 + gap}
    alike: dict[Setting, list[tuple[str, range, Setting]]] = defaultdict(list)
    for run in found:
        alike[run[2]._replace(stage=None)].append(run)
    cells = [
        {
            "type": "bar",
            "orientation": "h",
            "name": str(setting),
            "base": [ends.get(kind, span.start - 0.5) for kind, span, _ in own],
            "x": [end if kind in ends else len(span) for kind, span, _ in own],
            "y": [{"attn": 1, "mlp": 0}.get(kind, 0.5) for kind, _, _ in own],
            "width": [2 if kind in ends else 1 for kind, _, _ in own],
            "text": ["<br>".join([f"<b>{kind}</b>"] * (kind in ends) + setting.words) for kind, _, _ in own],
            "hovertext": [f"{run_name(kind, span)}<br>{staged}" for kind, span, staged in own],
            "hoverinfo": "text",
            "textposition": "inside",
            "textangle": 0,
            "insidetextanchor": "middle",
            "textfont": {"color": INK},
            "marker": {
                "color": SHADES[min((setting.degree - 1).bit_length(), len(SHADES) - 1)],
                "line": {"color": "white", "width": 1.5 if len(found) < 40 else 0},
                "pattern": {"shape": HATCHES[setting[1:3]], "fillmode": "overlay", "fgcolor": INK, "fgopacity": 0.15},
            },
        }
        for setting, own in sorted(alike.items())
    ]
    edges = [edge - 0.5 for edge in accumulate(trial.stages[:-1])]
    ticks = {"tickvals": list(range(0, layers, whole_ticks(layers).get("dtick") or -(-layers // 6)))}
    layout = {
        "xaxis": axis("layer", range=[ends["embed"], ends["head"] + end], showgrid=False, fixedrange=True, **ticks),
        "yaxis": axis(tickvals=[1, 0], ticktext=["attn", "mlp"], range=[-0.5, 1.5], showgrid=False, fixedrange=True),
        "shapes": [{"type": "line", "x0": x, "x1": x, "y0": -0.5, "y1": 1.5, "line": {"width": 2}} for x in edges],
        "barmode": "overlay",
        "uniformtext": {"mode": "hide", "minsize": 9},
        "showlegend": len(cells) > 1,  # A narrow run has no room for its label.
    }
    caption = "tp is the number of ranks that share a block." + " Dark lines part the stages." * bool(edges)
    return Figure("map", title, caption, cells, layout)
