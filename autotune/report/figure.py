"""A figure as plotly.js takes it. Its data are plain lists, which any version of plotly reads."""

import html
import textwrap
from dataclasses import dataclass, field
from typing import Any

from autotune.report.palette import INK

Trace = dict[str, Any]
Point = tuple[float, float, str]  # It has an x, a y and a hover text.


@dataclass(frozen=True)
class Figure:
    key: str
    title: str
    caption: str
    data: list[Trace]
    layout: dict[str, Any]
    terms: dict[str, str] = field(default_factory=dict)  # These explain the names in its legend.

    @property
    def spec(self) -> dict[str, Any]:
        frame = {
            "font": {"family": "system-ui, sans-serif", "size": 12, "color": INK},
            "margin": {"l": 8, "r": 12, "t": 8, "b": 8},
            "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom", "traceorder": "normal"},
            "hovermode": "closest",
            "hoverlabel": {"align": "left"},
        }
        return {"data": self.data, "layout": frame | self.layout}


def axis(title: str = "", **options: Any) -> dict[str, Any]:
    return {"title": {"text": title, "standoff": 8}, "automargin": True, "zeroline": False, **options}


def whole_ticks(span: float) -> dict[str, Any]:
    """Keeps the ticks of a short axis on whole numbers, which plotly would not."""
    return {"dtick": 1} if span <= 8 else {}


def in_units_of(size: float) -> dict[str, Any]:
    """Names the unit of an x axis that may get another as its data grows, so that a live page can convert a zoom."""
    return {"meta": {"x_unit": size}}


def hover(*texts: str) -> str:
    """plotly reads tags in any label, links among them, so they are escaped."""
    lines = [line for text in texts for line in textwrap.wrap(text, 48, max_lines=6)]
    return "<br>".join(html.escape(line, quote=False) for line in lines)


def hovering(texts: list[Any]) -> Trace:
    return {"hovertext": texts, "hoverinfo": "text"}


def points(name: str, rows: list[Point], colour: str, symbol: str = "circle", size: int = 8) -> Trace:
    x, y, texts = ([row[index] for row in rows] for index in range(3))
    marker = {"color": colour, "symbol": symbol, "size": size}
    return {"name": name, "mode": "markers", "x": x, "y": y, **hovering(texts), "marker": marker}


def line(name: str, x: list[Any], y: list[Any], colour: str, **style: Any) -> Trace:
    mode = "lines" if len(x) > 1 else "markers"
    return {"name": name, "mode": mode, "x": x, "y": y, "line": {"color": colour, "width": 1.5, **style}}


def bars(name: str, labels: list[Any], lengths: list[Any], colour: str) -> Trace:
    return {"type": "bar", "orientation": "h", "name": name, "y": labels, "x": lengths, "marker": {"color": colour}}
