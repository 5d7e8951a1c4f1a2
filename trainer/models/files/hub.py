"""Downloads from the Hugging Face Hub. All of a model's files come from the revision that its config came from."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

from trainer.errors import InputError, one_line

ADAPTER = "adapter_config.json"
# These are asked for by name if a repository cannot be listed.
USUAL_FILES = (
    *("generation_config.json", "tokenizer.model", "tokenizer.json", "tokenizer_config.json", "README.md", "LICENSE"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
)


def download_config(name: str, revision: str | None) -> Path:
    unknown = f"The model {name!r} is not a file, a folder or 'demo'"
    if name.endswith(".json") or name.startswith((".", "/", "~")):
        raise InputError(f"{unknown}. Check the path.")
    try:
        return Path(huggingface_hub.hf_hub_download(name, "config.json", revision=revision))
    except (OSError, ValueError) as error:
        at = f" at the run's revision, {revision}" if revision else ""
        raise InputError(f"{unknown}, and the Hugging Face Hub did not supply it{at}: {one_line(error)}") from error


def download_weights(name: str, snapshot: Path) -> None:
    from trainer.models.files.stored import INDEX, SINGLE, weight_files  # A name is checked before torch is imported.

    try:
        _download_if_there(name, ADAPTER, snapshot)
        if not _download_if_there(name, SINGLE, snapshot):
            _download_if_there(name, INDEX, snapshot)
        for file in weight_files(snapshot):
            huggingface_hub.hf_hub_download(name, file, revision=snapshot.name)
    except OSError as error:
        raise InputError(f"{name}: the weights cannot be downloaded: {one_line(error)}") from error


def download_files(name: str, snapshot: Path, wanted: Callable[[str], bool]) -> None:
    """Adds the `wanted` files to the snapshot. Offline, it keeps those that it has."""
    try:
        files = huggingface_hub.list_repo_files(name, revision=snapshot.name)
    except Exception:  # The HTTP client's errors have no base class in common with the Hub's.
        files = list(USUAL_FILES)
    for file in filter(wanted, files):
        _download_if_there(name, file, snapshot)


def tokenizer_snapshot(name: str) -> Path | None:
    """Returns the folder in the cache from which a tokenizer of the Hub has just been loaded."""
    for file in ("tokenizer_config.json", "tokenizer.json"):
        with suppress(ValueError):  # It is no name of a repository.
            if isinstance(found := huggingface_hub.try_to_load_from_cache(name, file), str):
                return Path(found).parent
    return None


def _download_if_there(name: str, file: str, snapshot: Path) -> bool:
    with suppress(RemoteEntryNotFoundError, LocalEntryNotFoundError):
        huggingface_hub.hf_hub_download(name, file, revision=snapshot.name)
        return True
    return False
