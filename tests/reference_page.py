"""Makes docs/reference/commands.md from the options' declarations: `make docs`."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import get_origin

from autotune.cli import COMMANDS
from autotune.commands.options import default_sentence, options_in

PAGE = Path(__file__).parents[1] / "docs/reference/commands.md"
INTRODUCTION = """# Commands

`make docs` generates this page. Times and sizes need units, as in `90s`, `1h30m` or `20GiB`. An option marked `...` can
be repeated. Of any other the last value counts, except that these refuse a second one: {once}.
[Limits](limits.md) has the exit statuses.
"""
OTHERS = "Without a group"


def identity(option):
    return option.flag, option.help


def name(option):
    if option.positional:
        return f"`{option.metavar}`"
    switch = option.kind in (bool, bool | None) and not option.on_only
    return f"`{option.flag.replace('--', '--[no-]' if switch else '--')}{'...' * (get_origin(option.kind) is tuple)}`"


def line(option, required="Required."):
    choices = f"`{'|'.join(option.choices)}`" if option.choices else ""
    return " ".join(filter(None, [f"- {name(option)}", choices, option.help, default_sentence(option) or required]))


def section(command, options, shared):
    """An option that several commands take is only named here, or its group is."""
    common = [option for option in options if identity(option) in shared]
    groups = {option.group: f"[{option.group}](#{option.group.lower().replace(' ', '-')})" for option in common}
    needs = [name(option) for option in common if option.required]
    takes = [link for group, link in groups.items() if group]
    takes += [name(option) for option in common if not (option.group or option.required)]
    words = [f"{verb} {', '.join(names)}." for verb, names in (("Needs", needs), ("Takes", takes)) if names]
    own = "\n".join(line(option) for option in options if identity(option) not in shared)
    return "\n\n".join(filter(None, [f"## autotune {command.__name__}", " ".join([command.__doc__, *words]), own]))


def render():
    taken = {command: options_in(command) for command in COMMANDS}
    every = [option for options in taken.values() for option in options]
    counts = Counter(map(identity, every))
    # Where only some commands require an option, its default is shown.
    shared = {
        identity(each): each for each in sorted(every, key=lambda o: not o.required) if counts[identity(each)] > 1
    }
    groups = defaultdict(list)
    for option in shared.values():
        groups[option.group or OTHERS].append(line(option, required=""))
    parts = [INTRODUCTION.format(once=", ".join(dict.fromkeys(name(each) for each in every if each.once))).strip()]
    parts += [section(command, options, shared) for command, options in taken.items()]
    parts.append("## Shared options")
    parts += [f"### {group}\n\n" + "\n".join(lines) for group, lines in sorted(groups.items())]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
