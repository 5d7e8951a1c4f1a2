"""Turns declared options into typer's, and declares the shared ones that are not settings of a run.

A command is a function whose every parameter has one of two defaults. `declare(...)` makes the parameter one option.
`options_of(...)` makes it several, and the parameter's type is then built from those that the user gives.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import Field, dataclass, replace
from inspect import Parameter, Signature, signature
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args, get_origin

import typer

from trainer.errors import InputError
from trainer.run.config.declare import Option, declare
from trainer.run.config.settings import Settings
from trainer.units import parse_count

if TYPE_CHECKING:
    from autotune.cost.hardware import PlannedCluster

Given = dict[str, Any]  # It holds only the options that the user gives, by their names.

MODEL: Any = Settings.__dataclass_fields__["model"]
TRUST = declare(False, "Run the code that comes with the model.", on_only=True)
PLAN = declare(None, "A plan file.")
FOLDER = declare(None, "The --out folder of a search or a run.", positional=True, metavar="DIR")
STORAGE = declare(None, "An Optuna database URL for the study.", "the folder's own")
TOKENS = declare(None, "A token budget to count the days for, such as 15T.", parse=parse_count)
JSON = declare(False, "Print JSON.", on_only=True)
HARDWARE_HELP = (
    "A known card such as h100-sxm or rtx4090, a card's YAML file, a mix such as 2xrtx4090+2xl4, or a profile."
)
HARDWARE = declare(None, HARDWARE_HELP, group="Hardware", metavar="NAME_OR_PROFILE")


@dataclass(frozen=True)
class Interconnect:
    node_size: int | None = declare(None, "GPUs in a host.", "the profile's, else 8", group="Hardware", low=1, high=72)
    network: float | None = declare(
        None,
        "Gbit/s per GPU between hosts.",
        "as measured, else 400 for h100-sxm, h800-sxm, h200-sxm and b200, or 200",
        group="Hardware",
    )
    links: Path | None = declare(None, "Made by `profile --from-nccl-tests`.", group="Hardware", once=True)

    def cluster_of(self, hardware: str) -> "PlannedCluster":
        from autotune.cost.hardware import HardwareOptions, PlannedCluster

        return PlannedCluster(HardwareOptions(hardware, self.node_size, self.network, self.links))


def register(families: Path | None) -> None:
    if families is not None:
        from trainer.models.finding import import_families

        import_families(families)


def _options_in(parameter: Parameter) -> tuple[Option, ...]:
    if isinstance(parameter.default, Field):
        return (replace(parameter.default.metadata["option"], name=parameter.name, kind=parameter.annotation),)
    return () if parameter.annotation is typer.Context else parameter.default


def options_in(command: Callable[..., None]) -> list[Option]:
    return [each for parameter in signature(command).parameters.values() for each in _options_in(parameter)]


def _typed_default(option: Option) -> Any:
    """Returns the default as a user would type it, or None if it depends on the job."""
    if option.default_words or option.default is None:
        return None
    if option.name.endswith("_s"):
        return f"{option.default:g}s" if option.default % 60 else f"{option.default / 60:g}m"
    return option.default


def default_sentence(option: Option) -> str:
    if isinstance(default := _typed_default(option), bool):
        default = "on" if default else "off"
    return "" if option.required else f"Default: {option.default_words or ('none' if default is None else default)}."


def _as_parameter(option: Option) -> Parameter:
    kind = str if option.parse else option.kind
    if get_origin(kind) is tuple:
        kind = list.__class_getitem__(get_args(kind)[0])
    help = f"{option.help} {default_sentence(option)}".strip()
    make: Callable[..., Any] = typer.Argument if option.positional else typer.Option
    names = [option.flag] * option.on_only  # typer adds a --no- form to a switch that it names itself.
    early = {"callback": option.eager, "is_eager": bool(option.eager)}
    declared = make(*names, help=help, show_default=False, metavar=option.metavar, **early)
    default = Parameter.empty if option.required else _typed_default(option)
    return Parameter(option.key, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, declared])


def for_typer(command: Callable[..., None]) -> Callable[..., None]:
    """Returns a function that has a parameter for each of the command's options, and calls the command with them."""

    def call(context: typer.Context, **typed: Any) -> None:
        arguments: dict[str, Any] = {}
        for name, parameter in signature(command).parameters.items():
            options = _options_in(parameter)
            given = {
                each.name: each.read(typed[each.key]) for each in options if source(context, each.key) != "DEFAULT"
            }
            if isinstance(parameter.default, Field):
                arguments[name] = given.get(name, options[0].default)
            else:
                arguments[name] = parameter.annotation(**given) if options else context
        command(**arguments)

    parameters = [signature(call).parameters["context"], *map(_as_parameter, options_in(command))]
    call.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    call.__name__, call.__doc__ = command.__name__, command.__doc__
    return call


def source(context: typer.Context, key: str) -> str:
    """Says where an option's value is from: COMMANDLINE, DEFAULT_MAP (a file of options) or DEFAULT."""
    return getattr(context.get_parameter_source(key), "name", "DEFAULT")


def refuse_repeats(arguments: Sequence[str], options: Iterable[Option]) -> None:
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--") else [word])]
    for flag in (each.flag for each in options if each.once):
        values = list(dict.fromkeys(value for word, value in pairwise(words) if word == flag))
        if len(values) > 1:
            raise InputError(f"{flag} is given more than once, as {' and '.join(values)}. It takes one value.")
