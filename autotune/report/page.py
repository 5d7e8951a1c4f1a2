"""A page in one file, with its script and its data inside."""

from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from autotune.report.figure import Figure
from trainer.files import replacing, require_replaceable, require_writable
from trainer.units import format_bytes, format_seconds, format_span

SIGNATURE = b'<meta name="generator" content="tp-autotune'


def write_page(path: Path, page: str) -> None:
    require_writable(path.parent)
    require_replaceable(path, _is_ours, "a report")
    with replacing(path) as made:
        made.write_text(page, encoding="utf-8", errors="replace")  # A path need not be Unicode.


@cache
def _template() -> jinja2.Template:
    """Compiling the templates takes longer than filling them in."""
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("autotune.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    pages.filters |= {"seconds": format_seconds, "bytes": format_bytes, "span": format_span}
    return pages.get_template("page.html")


def render_page(
    template: str, title: str, figures: Sequence[Figure], trials: Sequence[object] = (), live: str = "", **context: Any
) -> str:
    """`live` is for the dashboard: the page updates itself once its server's stamp is another."""
    return _template().render(
        body=template,
        title=title,
        figures={figure.key: figure for figure in figures},
        data={"figures": {figure.key: figure.spec for figure in figures}, "trials": trials, "live": live},
        release=version("tp-autotune"),
        plotly=None if live else get_plotlyjs(),
        **context,
    )


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return SIGNATURE in (start := file.read(1000)) or not start
