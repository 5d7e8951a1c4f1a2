"""Completes a run's settings and its model with what follows from its data, its adapter and its start."""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.job import JobData
from trainer.checkpoint.format import Index
from trainer.errors import InputError
from trainer.files import replacing
from trainer.models.balancing import can_move_bias, require_movable_bias
from trainer.models.files.hub import ADAPTER
from trainer.models.files.tokenizer_files import TOKENIZER_CONFIG
from trainer.models.lora.start_adapter import StartAdapter, read_adapter
from trainer.models.source import ModelSource
from trainer.run.config.settings import (
    DEFAULT_RATES,
    DPO,
    DPO_LORA,
    FROM_RANDOM,
    FULL,
    LORA,
    ROUTER_BIAS_RATE,
    Settings,
)
from trainer.run.config.stored_settings import StoredSettings

KEPT_ADAPTER = "start-adapter"


def adapter_at(values: dict[str, Any]) -> StartAdapter | None:
    """A run that has begun can do without the adapter that its settings name."""
    return read_adapter(folder) if (folder := values.get("adapter")) and os.path.exists(folder) else None


def keep_adapter(adapter: StartAdapter, out: Path) -> None:
    """Its own run may go on and write over it, and DPO needs it for as long as there are new pairs."""
    with replacing(out / KEPT_ADAPTER) as folder:
        folder.mkdir()
        for name in (ADAPTER, adapter.file.name):
            shutil.copy(adapter.file.parent / name, folder)


def kept_adapter(out: Path, stored: StoredSettings) -> StartAdapter | None:
    """Returns a resumed run's copy of its start adapter, unless the command names another."""
    named, before = (each.get("adapter") for each in (stored.values, stored.before))
    is_same = before and (not named or os.path.abspath(named) == os.path.abspath(before))
    return adapter_at({"adapter": out / KEPT_ADAPTER}) if is_same else None


def implied_by(adapter: StartAdapter | None) -> dict[str, Any]:
    """Returns the settings that a new run takes from its adapter, unless the command gives them."""
    if not adapter:
        return {}
    lora, folder = adapter.lora, adapter.file.parent
    values = {"lora_rank": lora.rank, "lora_alpha": lora.alpha, "lora_targets": ",".join(lora.targets or ())}
    values |= {"lora_dropout": adapter.dropout, "model": adapter.model, "quantize": adapter.quantize}
    values |= {"tokenizer": str(folder) if (folder / TOKENIZER_CONFIG).exists() else None}
    return {name: value for name, value in values.items() if value}


def as_trained(source: ModelSource, data: JobData, adapter: StartAdapter | None, earlier: Index | None) -> ModelSource:
    """Gives the model its added tokens, its start adapter and that one's dropout."""
    dropout = data.settings.lora_dropout
    if dropout and not source.lora:
        raise InputError("--lora-dropout goes with --lora-rank. Give that too.")
    if adapter and source.lora and (source.lora.rank, source.lora.alpha) != (adapter.lora.rank, adapter.lora.alpha):
        raise InputError(
            f"{adapter.file.parent} has a rank of {adapter.lora.rank} and an alpha of {adapter.lora.alpha:g}. Leave "
            "out --lora-rank and --lora-alpha."
        )
    source = source.with_vocabulary(earlier.metadata.get("grown_to", 0)) if earlier else data.grown(source)
    return replace(source.with_adapter(adapter) if adapter else source, lora_dropout=dropout)


def with_rates(settings: Settings, source: ModelSource, pairs: bool, begun: bool) -> tuple[Settings, str]:
    """Fills in the learning rate and the step of the routing bias, and says what the learning rate is."""
    if settings.router_bias_rate:
        require_movable_bias(source.shape, "--router-bias-rate")
    elif settings.router_bias_rate is None and not (begun or source.folder) and can_move_bias(source.shape):
        settings = replace(settings, router_bias_rate=ROUTER_BIAS_RATE)
    if settings.lr is not None:
        return settings, f"The learning rate is {settings.lr:g}."
    kind = (
        (DPO_LORA if source.lora else DPO) if pairs else LORA if source.lora else FULL if source.folder else FROM_RANDOM
    )
    rate = DEFAULT_RATES[kind]
    return replace(settings, lr=rate), f"The learning rate is {rate:g}, the default for {kind}. --lr sets another."
