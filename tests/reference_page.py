"""Makes docs/reference/commands.md from the command line's own definitions: `make docs`."""

from enum import EnumType
from pathlib import Path
from typing import get_args, get_type_hints

import typer

from autotune.cli import app

PAGE = Path(__file__).parents[1] / "docs/reference/commands.md"
INTRODUCTION = """# Commands

`make docs` makes this page from the code, and `autotune COMMAND --help` prints the same.

A time needs its unit, as in `90s`, `10m` or `1h30m`, and so does a size, as in `20GiB` or `500MB`. If you give an
option twice, the last value counts. But an option that names a single input, such as `--data`, is refused with two
different values. [Limits](limits.md) has the exit statuses.
"""


def row(option, kind):
    names = [*option.opts, *option.secondary_opts] if option.opts[0].startswith("-") else [option.metavar]
    words = [option.help or ""]
    if choices := [choice for part in (kind, *get_args(kind)) if isinstance(part, EnumType) for choice in part]:
        words.append(f"One of {', '.join(f'`{choice}`' for choice in choices)}.")
    if option.required:
        words.append("Required.")
    elif isinstance(option.default, bool):
        words.append("Default: on." if option.default else "")
    elif option.default is not None:
        words.append(f"Default: `{option.default}`.")
    return f"| {', '.join(f'`{name}`' for name in names)} | {' '.join(filter(None, words))} |"


def render():
    parts = [INTRODUCTION]
    for name, command in typer.main.get_command(app).commands.items():
        kinds = get_type_hints(command.callback)
        rows = "\n".join(row(option, kinds[option.name]) for option in command.params)
        parts.append(f"## autotune {name}\n\n{command.help}\n\n| option | meaning |\n|---|---|\n{rows}\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
