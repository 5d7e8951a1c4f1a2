"""The public names and the commands, as data. tests/fixtures/v1/interface.json is what this gave at 86ca739."""

import inspect
import json

import typer

import autotune
import trainer
from autotune.cli import app


def parameters(function):
    def default(value):
        plain = value is None or isinstance(value, bool | int | float | str | tuple)
        return "required" if value is inspect.Parameter.empty else repr(value) if plain else "an object"

    return {name: [p.kind.name, default(p.default)] for name, p in inspect.signature(function).parameters.items()}


def names():
    found = {}
    for package in (trainer, autotune):
        for name in package.__all__:
            value = getattr(package, name)
            if isinstance(value, type) and issubclass(value, Exception):
                found[name] = {base.__name__: ["base", "required"] for base in value.__bases__}
            else:
                found[name] = parameters(value)
    for name, member in vars(trainer.Trainer).items():
        if not name.startswith("_"):
            found[f"Trainer.{name}"] = parameters(getattr(member, "fget", member))
    return found


def commands():
    """By command and flag: whether it is required, whether it takes a value, and its default."""
    return {
        name: {
            flag: [option.required, not getattr(option, "is_flag", False), str(option.default)]
            for option in command.params
            for flag in (*option.opts, *option.secondary_opts)
        }
        for name, command in typer.main.get_command(app).commands.items()
    }


if __name__ == "__main__":
    print(json.dumps({"names": names(), "commands": commands()}, indent=1))
