"""Refuses a mistyped path or name before torch is imported, which takes seconds."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.errors import InputError
from trainer.run.config.declare import option


def require_named(given: Mapping[str, Any], begun: bool = False) -> None:
    """`given` has settings by their names. A run that has `begun` keeps some files, and its model's revision."""
    for name in ("families", "profile", *(() if begun else ("chat_template", "adapter"))):
        if (path := given.get(name)) and not os.path.exists(os.path.expanduser(path)):
            raise InputError(f"{option(name)} {path}: No such file or folder.")
    if (path := given.get("adapter")) and not begun and not _exists(os.path.join(path, "adapter_config.json")):
        inner = os.path.join(path, "adapter")
        raise InputError(f"--adapter {path} has no adapter_config.json.{f' Give {inner}.' * _exists(inner)}")
    if names := [*(given.get("data") or ()), *(given.get("eval_data") or ())]:
        from trainer.data.reading.sources import require_findable
        from trainer.data.reading.weights import weighted_names

        data = given.get("data") or ()
        for name in [*(weighted_names(data) or data), *names[len(data) :]]:
            require_findable(name)
    if (name := given.get("tokenizer")) and not begun and name.startswith((".", "/", "~")) and not _exists(name):
        raise InputError(f"--tokenizer {name}: No such folder.")
    if (name := given.get("model")) not in (None, "demo") and not (begun or _exists(name)):
        from trainer.models.files.hub import download_config

        download_config(name, None)


def _exists(name: str) -> bool:
    return bool(name) and os.path.exists(Path(name).expanduser())


def require_hardware(name: str) -> None:
    from profiles.cards import find_cards

    find_cards(name)
