"""Chooses the tokenizer and the chat template with which a run resumes."""

import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.errors import InputError
from trainer.models.configs import is_own_code
from trainer.models.files.tokenizer_files import tokenizer_fingerprint
from trainer.models.source import ModelSource
from trainer.plan import Plan
from trainer.run.config.settings import Settings
from trainer.run.config.stored_settings import stored_form
from trainer.run.results.assets import Assets
from trainer.run.results.model_assets import tokenizer_of


def resumed_tokenizer(
    source: ModelSource,
    settings: Settings,
    plan: Plan,
    needed: bool,
    out: Path,
    stored: dict[str, Any],
    template_given: bool,
) -> Any:
    """A run goes on with the tokenizer and the template that it began with, unless the command gives others."""
    if stored.get("own_tokenizer") and not source.trusted:
        raise InputError(f"{out} was begun with --trust-remote-code, for its tokenizer's code. Give that again.")
    own_template = stored.get("chat_template") if settings.chat_template and not template_given else None

    def load(name: str | None) -> Any:
        if not own_template:
            return tokenizer_of(source, name, settings.chat_template, needed)
        tokenizer = tokenizer_of(source, name, None, needed=True)
        tokenizer.chat_template = own_template
        return tokenizer

    before, now = stored.get("settings", {}), stored_form(settings, plan)["settings"]
    same_names = all(before.get(name) == now[name] for name in ("tokenizer", "chat_template"))
    if not (same_names and stored.get("tokenizer_fingerprint") and (assets := Assets.find(out, stored))):
        return load(settings.tokenizer)
    with suppress(InputError):
        if tokenizer_fingerprint(named := load(settings.tokenizer)) == stored["tokenizer_fingerprint"]:
            return named
    kept = load(str(assets.model))
    if tokenizer_fingerprint(kept) == stored["tokenizer_fingerprint"]:
        name = settings.tokenizer or source.name
        warnings.warn(f"The tokenizer of {name} has changed or gone. The run goes on with its own copy.", stacklevel=2)
    return kept


def tokenizer_identity(tokenizer: Any, settings: Settings, needed: bool) -> dict[str, Any]:
    """Returns what a checkpoint stores of the tokenizer. A given template is stored whole, as its file may change."""
    identity: dict[str, Any] = {"tokenizer_fingerprint": tokenizer_fingerprint(tokenizer)}
    if settings.chat_template:
        identity["chat_template"] = tokenizer.chat_template
    if needed and is_own_code(type(tokenizer)):
        identity["own_tokenizer"] = True
    return identity


def require_same_template(out: Path, stored: dict[str, Any], current: dict[str, Any]) -> None:
    """Names the template as the cause if the data's tokens have changed with it."""
    keys = "data_fingerprint", "tokenizer_fingerprint", "chat_template"
    if "data_fingerprint" in stored and all(stored.get(key) != current.get(key) for key in keys):
        raise InputError(
            f"{out} was begun with another chat template, which gave its data other tokens. To go on with that one, "
            "neither give nor unset --chat-template. To train with this one, choose another --out."
        )
