"""Finds where a run's data lies, so that none of it is copied from the model's folder into a result."""

import glob
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.data.reading.folders import HELD_OUT, TRAINING, FileRules, in_folder
from trainer.data.reading.weights import split_weight
from trainer.errors import InputError
from trainer.models.source import ModelSource

EARLIER_DATA = "earlier_data"  # Under this key a checkpoint lists data that only earlier starts named.


def data_names(metadata: dict[str, Any], source: ModelSource) -> set[str]:
    """Returns all that a checkpoint names as data or its cache. What lay in the model's folder has moved with it."""
    settings = metadata.get("settings") or {"data": metadata.get("data")}
    values = [*(settings.get(key) for key in ("data", "eval_data", "data_cache")), metadata.get(EARLIER_DATA)]
    names = {name for value in values for name in (value if isinstance(value, list) else [value]) if name}
    home = f"{metadata.get('model')}{os.sep}"
    return names | {os.path.join(source.name, name.removeprefix(home)) for name in names if name.startswith(home)}


def data_paths(names: Iterable[str], source: ModelSource) -> list[Path]:
    """Returns the files and the folders that these names mean, in any form that --data takes."""
    found = list[Path]()
    for name in {os.path.expanduser(form) for each in names for form in (each, split_weight(each)[0])}:
        # Megatron names a pair of files by either one, or by their prefix.
        prefix = name[:-4] if name.endswith((".bin", ".idx")) else name
        forms = [name, name.partition(":")[0], f"{prefix}.bin", f"{prefix}.idx"]
        found += map(Path, forms if os.path.exists(name) else [*forms, *glob.glob(name, recursive=True)])
    if source.folder and source.folder.resolve() in {path.resolve() for path in found}:  # It cannot stay out whole.
        for splits in (TRAINING, HELD_OUT):
            with suppress(InputError):
                found += in_folder(source.name, source.folder, None, FileRules(splits, True))[0]
    return found
