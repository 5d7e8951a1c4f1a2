"""A strategy as a map of layers by block. Neighbours that are alike merge, so it reads the same at any depth."""

import math
from collections import defaultdict
from collections.abc import Iterator
from colorsys import hls_to_rgb
from itertools import accumulate, groupby
from typing import NamedTuple

from autotune.report.figure import INK, Figure, axis, whole_ticks
from autotune.strategy import BlockStrategy, Strategy

UNSHARED = "#e3e8ee"
HUES = {"tp": 200, "ep": 140, "ep_all_to_all": 300, "cp": 45}  # In degrees. A larger group has a darker shade.
LIGHTEST, DARKEST, DARK = 0.82, 0.2, 0.5  # A label on a shade below the last is white.
# By recomputation and ZeRO stage.
HATCHES: dict[tuple[object, ...], str] = {
    (False, 0): "",
    (False, 1): ".",
    (False, 3): "+",
    (True, 0): "/",
    (True, 1): "x",
    (True, 3): "|",
}
HATCHES |= {("light", 0): "\\", ("light", 1): "-", ("light", 3): "-"}  # plotly has no ninth pattern.


class LayerRun(NamedTuple):
    """Neighbouring layers whose blocks of one kind are alike."""

    kind: str
    layers: range
    block: BlockStrategy
    stage: int | None  # In a pipeline, from 1.

    @property
    def name(self) -> str:
        if self.kind in ("embed", "head"):
            return self.kind
        first, last = self.layers[0], self.layers[-1]
        return f"{self.kind} of layer {first}" if first == last else f"{self.kind} of layers {first} to {last}"

    @property
    def words(self) -> str:
        return ", ".join([*self.block.words, f"stage {self.stage}"] if self.stage else self.block.words)


def layer_runs(strategy: Strategy) -> Iterator[LayerRun]:
    stages = [stage for stage, count in enumerate(strategy.stages, 1) for _ in range(count)]
    for kind, blocks in strategy.by_kind().items():
        runs: list[LayerRun] = []
        for layer, block in blocks.items():
            stage = stages[-1 if kind == "head" else layer] if stages else None
            joins = runs and (runs[-1].layers.stop, runs[-1].block, runs[-1].stage) == (layer, block, stage)
            runs.append(LayerRun(kind, range(runs.pop().layers.start if joins else layer, layer + 1), block, stage))
        yield from runs


def _colours(block: BlockStrategy) -> tuple[str, str]:
    """Returns the fill of its split and degree, which is the same in every map, and the colour of a label on that."""
    if block.tp == 1:
        return UNSHARED, INK
    lightness = DARKEST + (LIGHTEST - DARKEST) * 0.72 ** (math.log2(block.tp) - 1)
    shade = hls_to_rgb(HUES[block.options.split] / 360, lightness, 0.6)
    return "#" + "".join(f"{round(255 * part):02x}" for part in shade), "white" if lightness < DARK else INK


def _places(runs: list[LayerRun]) -> str:
    """Names the blocks, as in: embed; mlp of layers 0 to 3, 7."""
    words = []
    for _, alike in groupby(runs, lambda run: run.kind):
        first, *others = alike
        spans = [str(r.layers[0]) + (f" to {r.layers[-1]}" if r.layers[1:] else "") for r in (first, *others)]
        words.append(f"{first.kind} of layers {', '.join(spans)}" if others else first.name)
    return "; ".join(words)


def _label(run: LayerRun, lines: list[str]) -> str:
    return "<br>".join([f"<b>{run.kind}</b>", *lines] if run.kind in ("embed", "head") else lines)


def plan_map(strategy: Strategy, title: str = "") -> Figure:
    layers, found = strategy.layers, list(layer_runs(strategy))
    end, gap = layers / 3, layers / 60  # The width of the embedding and of the head, and their distance.
    ends = {"embed": -0.5 - gap - end, "head": layers - 0.5 + gap}
    alike: dict[BlockStrategy, list[LayerRun]] = defaultdict(list)
    for run in found:
        alike[run.block].append(run)
    cells = [
        {
            "type": "bar",
            "orientation": "h",
            "name": ", ".join(block.words),
            "base": [ends.get(each.kind, each.layers.start - 0.5) for each in own],
            "x": [end if each.kind in ends else len(each.layers) for each in own],
            "y": [{"attn": 1, "mlp": 0}.get(each.kind, 0.5) for each in own],
            "width": [2 if each.kind in ends else 1 for each in own],
            "text": [_label(each, block.words) for each in own],
            # The page takes the short label where the whole one has no room, and lists the places under the map.
            "meta": {"short": [_label(each, block.words[0].split(" by ")[:1]) for each in own], "places": _places(own)},
            "hovertext": [f"{each.name}<br>{each.words}" for each in own],
            "hoverinfo": "text",
            "textposition": "inside",
            "insidetextanchor": "middle",
            "textfont": {"color": _colours(block)[1]},
            "marker": {
                "color": _colours(block)[0],
                "line": {"color": "white", "width": 1.5 if len(found) < 40 else 0},
                "pattern": {
                    "shape": HATCHES[block.options[:2]],
                    "fillmode": "overlay",
                    "fgcolor": INK,
                    "fgopacity": 0.15,
                },
            },
        }
        for block, own in sorted(alike.items(), key=lambda entry: (entry[0].tp, entry[0].words))
    ]
    edges = [edge - 0.5 for edge in accumulate(strategy.stages[:-1])]
    ticks = {"tickvals": list(range(0, layers, whole_ticks(layers).get("dtick") or -(-layers // 6)))}
    layout = {
        "xaxis": axis("layer", range=[ends["embed"], ends["head"] + end], showgrid=False, fixedrange=True, **ticks),
        "yaxis": axis(tickvals=[1, 0], ticktext=["attn", "mlp"], range=[-0.5, 1.5], showgrid=False, fixedrange=True),
        "shapes": [{"type": "line", "x0": x, "x1": x, "y0": -0.5, "y1": 1.5, "line": {"width": 2}} for x in edges],
        "barmode": "overlay",
        "uniformtext": {"mode": "hide", "minsize": 10},
        "showlegend": False,
    }
    caption = "tp is the number of ranks that share a block."
    if strategy.having("split"):
        caption = (
            "The number is the ranks that share a block: by width under tp, experts under ep, and sequence under cp."
        )
    caption += " Dark lines part the stages." if edges else ""
    return Figure("map", title, caption, cells, layout)
