"""A strategy as a map of layers by block. Neighbours that are alike merge, so it reads the same at any depth."""

import math
from collections.abc import Iterator
from colorsys import hls_to_rgb
from itertools import accumulate, groupby
from typing import NamedTuple

from autotune.report.figure import Figure, Trace, axis, bars, hovering, whole_ticks
from autotune.report.palette import INK
from autotune.strategy import BlockStrategy, Strategy

UNSHARED = "#e3e8ee"
HUES = {"tp": 200, "ep": 140, "ep_all_to_all": 300, "cp": 45}  # A larger group has a darker shade of its hue.
LIGHTEST, DARKEST, DARK = 0.82, 0.2, 0.5  # A label on a shade below the last is white.
# The hatching tells the recomputation, and then the ZeRO stage. plotly has no ninth pattern.
HATCHES = {False: {0: "", 1: ".", 3: "+"}, True: {0: "/", 1: "x", 3: "|"}, "light": {0: "\\", 1: "-", 3: "-"}}


class LayerRun(NamedTuple):
    """It stands for neighbouring layers whose blocks of one kind are alike."""

    kind: str
    layers: range
    block: BlockStrategy
    stage: int | None  # A pipeline's stages count from 1.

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
    owners = strategy.owners or range(len(strategy.stages))
    stages = [owner + 1 for owner, count in zip(owners, strategy.stages, strict=False) for _ in range(count)]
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
    end, gap = layers / 3, layers / 60  # The embedding and the head are so wide, and so far from the layers.
    ends = {"embed": -0.5 - gap - end, "head": layers - 0.5 + gap}

    def cells(block: BlockStrategy) -> Trace:
        own, (fill, ink) = [run for run in found if run.block == block], _colours(block)
        hatch = HATCHES[block.options.recompute][block.options.zero]
        places = [{"attn": 1, "mlp": 0}.get(each.kind, 0.5) for each in own]
        lengths = [end if each.kind in ends else len(each.layers) for each in own]
        return bars(", ".join(block.words), places, lengths, fill) | {
            "base": [ends.get(each.kind, each.layers.start - 0.5) for each in own],
            "width": [2 if each.kind in ends else 1 for each in own],
            "text": [_label(each, block.words) for each in own],
            # The page takes the short label where the whole one has no room, and lists the places under the map.
            "meta": {"short": [_label(each, block.words[0].split(" by ")[:1]) for each in own], "places": _places(own)},
            **hovering([f"{each.name}<br>{each.words}" for each in own]),
            "textposition": "inside",
            "insidetextanchor": "middle",
            "textfont": {"color": ink},
            "marker": {
                "color": fill,
                "line": {"color": "white", "width": 1.5 if len(found) < 40 else 0},
                "pattern": {"shape": hatch, "fillmode": "overlay", "fgcolor": INK, "fgopacity": 0.15},
            },
        }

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
    by_split = "The number is the ranks that share a block: by width under tp, experts under ep, and sequence under cp."
    caption = by_split if strategy.having("split") else "tp is the number of ranks that share a block."
    caption += " Dark lines part the stages." if edges else ""
    blocks = sorted({run.block for run in found}, key=lambda block: (block.tp, block.words))
    return Figure("map", title, caption, list(map(cells, blocks)), layout)
