"""Reads a peft adapter, for a run that goes on from it."""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from trainer.errors import InputError, one_line
from trainer.files import parse_record, read_json
from trainer.layout.shape import ModelShape
from trainer.models.files.hub import ADAPTER
from trainer.models.files.stored import read_headers
from trainer.models.lora.experts import FUSED, HALVES
from trainer.models.lora.from_peft import require_understood
from trainer.models.lora.peft_form import ADAPTER_WEIGHTS, PREFIX, TOKEN_ROWS, as_in_peft, by_expert, stored_key
from trainer.plan import Lora

KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # peft's other ways to start change the base weights.
MERGE = "Merge it into its base with peft's merge_and_unload(), and give the result as --model."


@dataclass(frozen=True)
class StartAdapter:
    file: Path
    lora: Lora
    dropout: float
    model: str | None
    revision: str | None
    shapes: dict[str, tuple[int, ...]]  # These are by the file's keys,
    rows: dict[str, tuple[int, ...]]  # and so are the ids of its trained rows.
    quantize: str | None  # If `autotune train` made it, this is what its run had.

    @property
    def token_ids(self) -> tuple[int, ...]:
        return tuple(sorted({token for ids in self.rows.values() for token in ids}))

    def require_fit(self, shape: ModelShape, model: str) -> None:
        names = {param.name: param for param in shape.adapters}
        needed = {
            stored_key(name, names): tuple(as_in_peft(name, torch.empty(param.shape, device="meta")).shape)
            for name, param in names.items()
        }
        for key in sorted(needed.keys() | self.shapes.keys()):
            there, here = self.shapes.get(key), needed.get(key)
            if key.endswith(TOKEN_ROWS) and (there is None or there == (len(self.rows.get(key, ())), shape.hidden)):
                continue
            if there != here:
                raise InputError(
                    f"{self.file} does not fit {model}: {key.removeprefix(PREFIX)} is {there or 'absent'} there, and "
                    f"{here or 'absent'} in a run of rank {self.lora.rank} on that model's layers. If it is for that "
                    f"model, it trains more or less than `autotune train` can. {MERGE}"
                )

    def over(self, start: Iterator[tuple[str, Any]], shape: ModelShape) -> Iterator[tuple[str, Any]]:
        """Yields the start weights, with the adapter's values in the place of new ones."""
        stored, params = load_file(self.file), {param.name: param for param in shape.adapters}
        for name, weight in start:
            if (param := params.get(name)) and (key := stored_key(name, params)) in stored:
                values: Tensor = stored[key].float()
                if param.token_ids:
                    places = {token: place for place, token in enumerate(param.token_ids)}
                    weight[[places[token] for token in self.rows[key]]] = values.to(weight.device)
                else:
                    weight = by_expert(name, values, param.shape[0]) if len(param.shape) == 3 else values
            yield name, weight
            del weight  # Before the next is made.


def read_adapter(folder: Path) -> StartAdapter:
    from peft import PeftConfig

    fields = read_json(folder / ADAPTER)
    try:
        config: Any = PeftConfig.from_peft_type(**fields)
        require_understood(config)
    except InputError as error:
        raise InputError(f"{folder}: {error} {MERGE}") from error
    except Exception as error:
        raise InputError(f"{folder / ADAPTER} is no config of peft: {one_line(error)}") from error
    if config.init_lora_weights not in KEEP_THE_BASE:
        raise InputError(f"{folder} was begun with {config.init_lora_weights}, which changes the base. {MERGE}")
    shapes = {header.key: header.shape for header in read_headers(folder / ADAPTER_WEIGHTS)}
    ids = config.trainable_token_indices
    by_module = ids if isinstance(ids, dict) else {"": ids or ()}
    rows = {
        key: tuple(own) for key in shapes for module, own in by_module.items() if key.endswith(f"{module}.{TOKEN_ROWS}")
    }
    lora = _lora_of(folder, config, shapes)
    model = config.base_model_name_or_path or None
    with safe_open(file := folder / ADAPTER_WEIGHTS, "pt") as tensors:
        quantize = (tensors.metadata() or {}).get("quantize")
    return StartAdapter(file, lora, config.lora_dropout, model, config.revision, shapes, rows, quantize)


def _lora_of(folder: Path, config: Any, keys: Collection[str]) -> Lora:
    """The keys say better than the config which modules have an adapter."""
    targets = {found[1] for key in keys if (found := re.search(r"(\w+)\.lora_A\.weight$", key))}
    targets = targets - {"experts", "base_layer"} | {name.split(".")[-1] for name in config.target_parameters or ()}
    patterns = [list(each.items()) if each else [] for each in (config.rank_pattern, config.alpha_pattern)]
    doubled = [[(FUSED in key, value) for key, value in each] for each in patterns]
    if doubled == [[(True, 2 * config.r)], [(True, 2 * config.lora_alpha)]] and not config.use_rslora:
        targets = targets - {FUSED} | set(HALVES)
    elif any(patterns):
        raise InputError(f"{folder} has ranks or alphas that differ by module, and a run has one of each. {MERGE}")
    alpha = config.lora_alpha * (math.sqrt(config.r) if config.use_rslora else 1.0)
    return parse_record(Lora, {"rank": config.r, "alpha": alpha, "targets": sorted(targets)}, folder)
