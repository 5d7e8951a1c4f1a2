"""A figure as plotly.js takes it. Plain lists, which any version of it reads."""

import html
import textwrap
from dataclasses import dataclass, field
from typing import Any

BLUE, ORANGE, GREEN, RED, PURPLE, SKY, YELLOW = (  # Okabe and Ito's, which colour-blind readers tell apart.
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#d55e00",
    "#cc79a7",
    "#56b4e9",
    "#f0e442",
)
GREY, INK, BROWN, TEAL = "#8b949e", "#1f2328", "#8c6d31", "#0b525b"
Trace = dict[str, Any]


@dataclass(frozen=True)
class Figure:
    key: str
    title: str
    caption: str
    data: list[Trace]
    layout: dict[str, Any]
    terms: dict[str, str] = field(default_factory=dict)  # What the names in its legend mean.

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
    """For an axis that counts. On a short one, plotly would put ticks between the numbers."""
    return {"dtick": 1} if span <= 8 else {}


def in_units_of(size: float) -> dict[str, Any]:
    """Names the unit of an x axis that may get another as its data grows, so that a live page can convert a zoom."""
    return {"meta": {"x_unit": size}}


def hover(*texts: str) -> str:
    """plotly reads tags in any label, links among them, so they are escaped."""
    lines = [line for text in texts for line in textwrap.wrap(text, 48, max_lines=6)]
    return "<br>".join(html.escape(line, quote=False) for line in lines)


def points(
    name: str, rows: list[tuple[float, float, str]], colour: str, symbol: str = "circle", size: int = 8
) -> Trace:
    """From each point's x, y and hover text."""
    x, y, texts = ([row[index] for row in rows] for index in range(3))
    marker = {"color": colour, "symbol": symbol, "size": size}
    return {"name": name, "mode": "markers", "x": x, "y": y, "hovertext": texts, "hoverinfo": "text", "marker": marker}


def line(name: str, x: list[Any], y: list[Any], colour: str, **style: Any) -> Trace:
    mode = "lines" if len(x) > 1 else "markers"
    return {"name": name, "mode": mode, "x": x, "y": y, "line": {"color": colour, "width": 1.5, **style}}


def bars(name: str, labels: list[Any], lengths: list[Any], colour: str) -> Trace:
    return {"type": "bar", "orientation": "h", "name": name, "y": labels, "x": lengths, "marker": {"color": colour}}
