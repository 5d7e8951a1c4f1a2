"""Reads the options of `autotune train` from the YAML file that --config names."""

import os
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import typer
import yaml

from trainer.errors import InputError
from trainer.files import compose_yaml
from trainer.run.config.settings import SETTINGS

NULL = "tag:yaml.org,2002:null"
# These are the names that other trainers give to some options.
ELSEWHERE = {"learning_rate": "lr", "num_train_epochs": "epochs", "max_steps": "steps", "output_dir": "out"}
ELSEWHERE |= {"batch_size": "global_batch", "max_length": "seq_len", "dataset": "data", "base_model": "model"}
ELSEWHERE |= {"lr_scheduler": "schedule", "lr_scheduler_type": "schedule", "adam_epsilon": "eps", "beta": "dpo_beta"}


def read_config(context: typer.Context, path: Path) -> None:
    """Makes the file's values the options' defaults. They stay text, and so are read exactly as flags are."""
    options: dict[Any, Any] = {param.name: param for param in context.command.params if param.name != "config"}
    settings, values = {each.key: each for each in SETTINGS}, dict[str, Any]()
    if (entries := compose_yaml(path)) is None:
        raise InputError(f"{path}: must hold options with their values, such as `lr: 1e-4`.")
    for key, node in entries:
        where, name = f"{path}: line {key.start_mark.line + 1}", str(key.value).lstrip("-").replace("-", "_").lower()
        if name not in options:
            close = "".join(
                f" Is it {each}?" for each in get_close_matches(ELSEWHERE.get(name, name), list(map(str, options)), 1)
            )
            raise InputError(f"{where}: {key.value!r:.60} is no option of this command.{close}")
        if name in values:
            raise InputError(f"{where}: {name} is given twice. Keep one.")
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        takes_several = options[name].multiple or name in ("lora_targets", "memory_limit", "betas")
        if not all(isinstance(item, yaml.ScalarNode) for item in items) or (len(items) != 1 and not takes_several):
            raise InputError(f"{where}: {name} takes one plain value{', or a list of them' if takes_several else ''}.")
        words = [os.path.expanduser(item.value) for item in items if item.tag != NULL]
        values[name] = (words if options[name].multiple else ",".join(words)) if words else None
        try:
            typed = options[name].process_value(context, values[name])
            if words and name in settings:
                settings[name].read(typed)
        except (typer.BadParameter, InputError) as error:
            raise InputError(f"{where}: {name}: {getattr(error, 'message', error)}") from error
    context.default_map = {name: value for name, value in values.items() if value is not None}
