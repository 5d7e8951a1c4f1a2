"""Identifies a run in its checkpoints, and checks that a later start is of the same run.

A checkpoint's metadata has the `data_fingerprint` of the run's first ids, the `ids_fingerprint` of its present ones,
their `data_origin`, and `table_checked` once its table is held to the check. It may have its `mix`, each source's place
in `mix_positions`, the vocabulary's `grown_to`, the digest `start_adapter`, and `measured_since`. An older
`data_version` is not read.
"""

from pathlib import Path
from typing import Any

from trainer.checkpoint.configs import compare_configs
from trainer.checkpoint.format import Index, checksum
from trainer.data.cache import json_digest
from trainer.errors import InputError
from trainer.models.configs import is_own_code
from trainer.models.identity import config_values, start_identity
from trainer.models.source import ModelSource
from trainer.run.config.data import RunData
from trainer.run.config.settings import Settings

# The ledger is tied to a run by these, in this order. Files may move, so their names are not among them.
FIXED = ("model_fingerprint", "seed", "seq_len", "global_batch", "data_fingerprint")
MEASURED_SINCE = "measured_since"  # For each of measures_of(), a checkpoint has the step after which it came in.


def model_identity(source: ModelSource) -> dict[str, Any]:
    return {
        "model": source.name,
        **start_identity(source),
        "own_code": is_own_code(source.model_class),
        **({"grown_to": source.shape.vocabulary} if source.ungrown else {}),
        **({"start_adapter": checksum(source.adapter.file)[:16]} if source.adapter else {}),
    }


def require_same_config(out: Path, index: Index, source: ModelSource) -> list[str]:
    """Returns the changes to the config's training settings, such as dropout, which a run may make as it goes."""
    others, adjusted = compare_configs(index.config, config_values(source.config, source.shape))
    if others:
        raise _another_run(out, [f"in the model's config, {'; '.join(others)}"])
    return [f"In the model's config, {change}" for change in adjusted]


def require_same_run(out: Path, stored: dict[str, Any], current: dict[str, Any]) -> None:
    """Compares the model and the data by their contents, since they may move. It skips what either side lacks."""

    def differs(key: str) -> bool:
        return key in stored and key in current and stored[key] != current[key]

    differences = []
    for key in ("model", "seed", "seq_len", "global_batch", "batch_tokens", "data"):
        if differs(f"{key}_fingerprint" if f"{key}_fingerprint" in current else key) or (
            key == "model" and differs("start_weights")
        ):
            changed = f"{key} is {stored.get(key)} there and {current[key]} here"
            differences.append(f"{key} ({current[key]}) has changed" if stored.get(key) == current[key] else changed)
    if differs("start_weights") and stored["start_weights"] and (here := current["start_weights"]):
        names = [name for name, digest in here.items() if stored["start_weights"].get(name) != digest]
        differences.append(f"the start weights differ in {len(names)} of {len(here)} tensors, {names[0]} among them")
    if differs("own_code"):
        begun, remedy = ("with", "Give that again") if stored["own_code"] else ("without", "Leave that out")
        raise InputError(f"{out} was begun {begun} --trust-remote-code. {remedy}, or choose another --out.")
    if "start_adapter" in current and "data" in stored and stored.get("start_adapter") != current["start_adapter"]:
        differences.append("it did not start from this --adapter")
    if differences:
        only_data = differs("data_fingerprint") and not differences[1:] and current["data_fingerprint"]
        remedy = " To go on with this data and the run's optimizer, add --new-mix." if only_data else ""
        raise InputError(f"{_another_run(out, differences)}{remedy}")


def _another_run(out: Path, differences: list[str]) -> InputError:
    merged = f"merge its adapter with `autotune export --checkpoint {out} --to hf`, and give that as --model"
    return InputError(
        f"{out} holds another run: {'; '.join(differences)}. Choose another --out. "
        f"To start from that run's final weights, "
        + (f"{merged}." if (out / "adapter").exists() else f"add --model {out / 'model'}.")
    )


def measures_of(data: RunData, settings: Settings) -> dict[str, str]:
    """Returns a digest for each held-out set, which is equal for those of its losses that can be compared."""
    how = settings.eval_batches, settings.dpo_beta
    return {each.name: json_digest([each.corpus.fingerprint, each.corpus.span.start, *how]) for each in data.held_out}
