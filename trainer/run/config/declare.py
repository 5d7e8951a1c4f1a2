"""Declares an option once, for the command line, `--config`, the stored settings and the reference page.

It imports neither typer nor torch. autotune/commands/options.py turns the declarations into typer's options.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, get_args, get_origin

from trainer.errors import InputError


def option(name: str) -> str:
    """Returns the flag for a name. It leaves out the unit, which the user types with the value."""
    return "--" + name.removesuffix("_s").removesuffix("_bytes").replace("_", "-")


@dataclass(frozen=True)
class Option:
    default: Any
    help: str
    default_words: str = ""  # The real default, if `default` only means that the option is not given.
    group: str = ""  # Commands take a group's options together, and the reference page lists them together.
    low: float | None = None
    high: float = math.inf
    parse: Callable[[str, str], Any] | None = None  # It reads a quantity with its unit, given the text and the flag.
    once: bool = False  # A second value overrides most options. For this one it may be meant as an addition.
    on_only: bool = False  # The switch has no --no- form.
    positional: bool = False
    metavar: str | None = None
    eager: Callable[..., Any] | None = None  # typer calls this before it reads the other options.
    name: str = ""  # The name and the type are those of the field or the parameter that the option is declared for.
    kind: Any = None

    @property
    def flag(self) -> str:
        return option(self.name)

    @property
    def key(self) -> str:
        """This is the option's name in a file of options, and as a keyword of `autotune.tune`."""
        return self.flag.removeprefix("--").replace("-", "_")

    @property
    def required(self) -> bool:
        return self.default is None and type(None) not in get_args(self.kind)

    @property
    def choices(self) -> tuple[str, ...]:
        return next((get_args(each) for each in (self.kind, *get_args(self.kind)) if get_origin(each) is Literal), ())

    def read(self, typed: Any) -> Any:
        """Returns the checked value of what the command line gives."""
        self.check(value := self.parse(typed, self.flag) if self.parse else typed)
        return tuple(value) if isinstance(value, list) else value

    def check(self, value: Any) -> None:
        if self.choices and value not in (None, *self.choices):
            raise InputError(f"{self.flag} is {value!r}. Use one of {', '.join(self.choices)}.")
        if self.low is None or not isinstance(value, int | float):
            return
        if not self.low <= value <= self.high or value == math.inf:
            bounds = f"a number from {self.low:,} up" if self.high == math.inf else f"{self.low:,} to {self.high:,}"
            raise InputError(f"{self.flag} is {value:,}. Use {bounds}{', as 0.001 for 0.1%' * (self.high <= 1)}.")


def declare(default: Any, help: str, default_words: str = "", **details: Any) -> Any:
    """Makes a dataclass's field, or a command's parameter, an option. `details` are fields of Option.

    The option is required if its default is None and its type does not admit None.
    """
    return field(default=default, metadata={"option": Option(default, help, default_words, **details)})


def options_of(owner: Any, *names: str) -> Any:
    """Returns a tuple of a dataclass's options: all of them, or those with one of these names or groups."""
    found = (
        replace(each.metadata["option"], name=each.name, kind=each.type) for each in fields(owner) if each.metadata
    )
    return tuple(each for each in found if not names or each.name in names or each.group in names)
