"""Merges the settings that a command gives with those that the run's newest checkpoint stores."""

import glob
import os
import shlex
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from trainer.data.reading.weights import split_weight
from trainer.errors import InputError
from trainer.limits import parse_limits
from trainer.plan import Plan
from trainer.run.config.settings import SETTINGS, Settings, option
from trainer.step_size import StepSize
from trainer.units import format_bytes

if TYPE_CHECKING:  # A mistyped --unset is refused before torch is imported.
    from trainer.checkpoint.format import Index

DEFAULTS = {each.name: each.default for each in SETTINGS if each.name not in ("steps", "epochs")}
PATHS = [each.name for each in SETTINGS if Path in get_args(each.kind)]
PATHS_OR_NAMES = ("model", "tokenizer")
LISTS = [each.name for each in SETTINGS if each.default == ()]  # One value is stored as itself, and none as null.
# A run whose checkpoint lacks these began when its data was read in this way, and must go on so.
UNSTORED = {"overlong": "cut", "unusable": "keep", "separate_documents": False}
# A checkpoint that lacks these had their defaults.
LATER = {name: DEFAULTS[name] for name in ("betas", "eps", "schedule", "warmup_ratio", "lora_dropout")}
SIZES = StepSize._fields
# Unsetting a key here also unsets its value, which means nothing without it.
GO_WITH = {"decay_steps": "min_lr", "eval_data": "eval_every", "eval_fraction": "eval_every", "nproc": "plan"}
GO_WITH |= {"schedule": "decay_ratio"}


def stored_form(settings: Settings, plan: Plan) -> dict[str, Any]:
    """Returns what a checkpoint stores of the settings. Paths are absolute, so that the run resumes from any folder."""
    values = {name: getattr(settings, name) for name in DEFAULTS}
    values |= {name: getattr(plan, name) for name in SIZES}
    if settings.plan:
        values["nproc"] = plan.world_size
    if lora := plan.lora:
        values |= {
            "quantize": plan.quantize,
            "lora_rank": lora.rank,
            "lora_alpha": lora.alpha,
            "lora_targets": ",".join(lora.targets or ()) or None,
        }
    for name in (*PATHS, *PATHS_OR_NAMES):
        if values[name] and values[name] != "demo" and os.path.exists(path := os.path.expanduser(values[name])):
            values[name] = os.path.abspath(path)
    for name in LISTS:
        listed = list(map(_absolute, values[name]))
        values[name] = listed if listed[1:] else next(iter(listed), None)
    if isinstance(limits := values["memory_limit_bytes"], tuple):
        values["memory_limit_bytes"] = ",".join(f"{size}B" for size in limits)
    return {"settings": {k: os.fspath(v) if isinstance(v, Path) else v for k, v in values.items()}, "plans": plan.model}


def _absolute(name: str) -> str:
    """Makes a file, a glob, a Megatron prefix or a folder with its split absolute. A Hub dataset keeps its name."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if _is_local(path) else name


def _is_local(name: str) -> bool:
    path, _ = split_weight(name)
    return bool(glob.glob(path, recursive=True)) or any(map(os.path.exists, (path, f"{path}.idx", path.split(":")[0])))


def _setting(name: str, stored: Any) -> Any:
    if name in LISTS:
        return (stored,) if isinstance(stored, str) else tuple(stored or ())
    if name == "memory_limit_bytes":
        return parse_limits(stored, option(name))
    return Path(stored) if name in PATHS and stored else stored


@dataclass(frozen=True)
class StoredSettings:
    values: dict[str, Any]  # These are the fields of Settings.
    taken: dict[str, Any] = field(default_factory=dict)  # These are stored, and neither given nor the default.
    before: dict[str, Any] = field(default_factory=dict)  # These are all that are stored.
    notes: tuple[str, ...] = ()  # Each says why something is not taken over.

    @property
    def taken_words(self) -> str:
        taken = " ".join(_flag(name, value) for name, value in self.taken.items())
        words = taken and f"Taken over from the checkpoint: {taken}. --unset NAME goes back to a default."
        return " ".join(filter(None, [words, *self.notes]))

    def changes(self, settings: Settings, plan: Plan) -> dict[str, str]:
        """Says how each setting differs from the stored one, by its name."""
        now = stored_form(settings, plan)["settings"]
        return {
            name: f"{option(name)} changes from {_shown(name, old)} to {_shown(name, now[name])}"
            for name, old in (self.before and LATER | self.before).items()
            if now[name] != old and name not in (*SIZES, "model")
        }

    def has_moved(self, name: str) -> bool:
        """Says whether the setting names a file that is no longer where the checkpoint saw it."""
        stored = self.before.get(name)
        names = stored if isinstance(stored, list) else [stored]
        return any(isinstance(each, str) and os.path.isabs(each) and not _is_local(each) for each in names)


def take_over(given: dict[str, Any], unset: Collection[str], index: "Index | None", plan: Plan) -> StoredSettings:
    dropped = unset_names(unset, given)
    before = {k: v for k, v in index.metadata.get("settings", {}).items() if k in DEFAULTS} if index else {}
    dropped |= {name for name in SIZES if getattr(plan, name)}
    if given.keys() & (ways := {"global_batch", "batch_tokens"}) or plan.global_batch or plan.batch_tokens:
        dropped |= ways  # If the run had the other one, it is refused as another run.
    if index and plan.model not in (None, index.metadata.get("plans")):  # A plan for another model names it anew.
        dropped.add("model")
    if given.keys() & (ways := {"warmup_steps", "warmup_ratio"}):
        dropped |= ways
    if given.get("schedule", "wsd") != "wsd":
        dropped |= {"decay_ratio", *(("decay_steps", "min_lr") if given["schedule"] == "constant" else ())}
    if "plan" in given:
        dropped.add("nproc")
    if (
        isinstance(before.get("memory_limit_bytes"), str)
        and before["memory_limit_bytes"].count(",") + 1 != plan.world_size
    ):
        dropped.add("memory_limit_bytes")  # They are for each of the earlier ranks.
    if "tune" in given:
        dropped.add("plan")
    taken = {k: v for k, v in before.items() if k not in given and k not in dropped and _setting(k, v) != DEFAULTS[k]}
    if index and not plan.model and "model" not in {*given, *taken, *dropped} and index.metadata.get("plans"):
        taken["model"] = index.metadata["plans"]  # Only the earlier plan named it.
    if index and index.metadata.get("data_fingerprint"):
        taken |= {k: v for k, v in UNSTORED.items() if k not in before and k not in given}
    families = taken.pop("families", None)
    notes = (f"--families runs code, so it is not taken over. The run had {families}.",) if families else ()
    return StoredSettings({k: _setting(k, v) for k, v in taken.items()} | given, taken, before, notes)


def unset_names(unset: Collection[str], given: dict[str, Any]) -> set[str]:
    names = {option(name).removeprefix("--"): name for name in DEFAULTS}
    found = set[str]()
    for word in (part.strip().lstrip("-").replace("_", "-") for words in unset for part in words.split(",")):
        if word == "all":
            found |= DEFAULTS.keys()
        elif word not in names:
            raise InputError(f"--unset is {word!r}. Give 'all', or one of {', '.join(names)}.")
        elif names[word] in given:
            raise InputError(f"--{word} is both given and unset. Leave out one of the two.")
        else:
            found |= {names[word], GO_WITH.get(names[word], names[word])}
    return found


def _flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return option(name if value else f"no_{name}")
    return " ".join(f"{option(name)} {_shown(name, each)}" for each in (value if isinstance(value, list) else [value]))


def _shown(name: str, value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "unset", True: "on", False: "off"}[value]
    if isinstance(value, list):
        return shlex.join(value)
    if name.endswith("_bytes"):
        sizes = parse_limits(value, option(name)) if value else 0
        return ",".join(map(format_bytes, sizes if isinstance(sizes, tuple) else [sizes or 0])).replace(" ", "")
    return f"{value:g}s" if name.endswith("_s") else shlex.quote(str(value))
