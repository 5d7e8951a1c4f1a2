"""What `--model` names: a Hub id, a model folder, a config file or `demo`."""

import copy
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer

from trainer.errors import InputError, one_line
from trainer.files import read_json
from trainer.layout.shape import ModelShape
from trainer.models.describe import describe
from trainer.models.families import family_of

MAX_LAYERS = 1024

DEMO = {
    "model_type": "llama",
    "vocab_size": 16384,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True)
class ModelSource:
    name: str  # As plans record it. A path is absolute, so the plan works from any folder.
    config: Any
    shape: ModelShape
    folder: Path | None  # Where the weights are. None means random weights.
    module: str  # The module that defines the model, for workers to import ahead of time.
    generation: Any = None  # The stored generation settings, to save with the trained model.

    @property
    def label(self) -> str:
        path = Path(self.name)
        return path.name if self.folder else path.stem


def find_model(model: str | os.PathLike[str], weights: bool = True) -> ModelSource:
    """Checks a model and, with `weights`, downloads and checks those too. It allocates no weights."""
    name = os.fspath(model)
    path = Path(name).expanduser()
    folder: Path | None = None
    if name == "demo":
        fields: dict[str, Any] = dict(DEMO)
    elif name and os.path.exists(path):
        name = os.path.abspath(path)
        folder = Path(name) if path.is_dir() else None
        fields = read_json(path / "config.json" if folder else path)
    else:
        config_file = _download_config(name)
        folder, fields = config_file.parent, read_json(config_file)

    _check_fields(name, fields)
    try:
        config = AutoConfig.for_model(**fields)
        skeleton = build_skeleton(config)
    except Exception as error:  # transformers reports a bad field with whatever its arithmetic raises.
        raise InputError(f"{name}: transformers cannot build a model from this config: {one_line(error)}") from error
    shape = describe(skeleton)
    generation = open_pretrained(name, config).generation_config if weights and folder else None
    return ModelSource(name, config, shape, folder, type(skeleton).__module__, generation)


def _download_config(name: str) -> Path:
    unknown = f"The model {name!r} is not a file, a folder or 'demo'"
    if name.endswith(".json") or name.startswith((".", "/", "~")):
        raise InputError(f"{unknown}. Check the path.")
    try:
        return Path(huggingface_hub.hf_hub_download(name, "config.json"))
    except (OSError, ValueError) as error:
        raise InputError(f"{unknown}, and the Hugging Face Hub did not supply it: {one_line(error)}") from error


def _check_fields(name: str, fields: dict[str, Any]) -> None:
    if "model_type" not in fields:
        raise InputError(f"{name}: has no model_type, so it is not a transformers config.")
    family_of(fields["model_type"], name)
    if "AutoModelForCausalLM" in (fields.get("auto_map") or {}):
        raise InputError(f"{name}: brings model code of its own (auto_map), which is not run.")
    if fields.get("quantization_config"):
        raise InputError(f"{name}: has quantized weights, which cannot be trained. Use the unquantized model.")
    if isinstance(layers := fields.get("num_hidden_layers"), int) and layers > MAX_LAYERS:
        raise InputError(f"{name}: has {layers} layers. The limit is {MAX_LAYERS}.")


def build_skeleton(config: Any) -> Any:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=torch.float32)


def open_pretrained(location: str | Path, config: Any) -> Any:
    """The stock model in its stored precision, in which transformers maps the files and copies nothing."""
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            location, config=copy.deepcopy(config), dtype="auto", output_loading_info=True, ignore_mismatched_sizes=True
        )
    except Exception as error:  # Each file format's reader has errors of its own.
        raise InputError(
            f"{location}: the weights cannot be loaded: {one_line(error)} "
            "To start from random weights, give the path of its config.json."
        ) from error
    model, report = loaded
    if absent := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        raise InputError(
            f"{location}: the weight files lack {len(absent)} tensors in the shapes that config.json gives, "
            f"{absent[0]} among them."
        )
    return model


def find_tokenizer(name: str) -> Any:
    if name == "demo":
        return ByT5Tokenizer()  # A token for each byte, so it needs no files.
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"{name}: no tokenizer can be loaded: {one_line(error)} Name one with --tokenizer.") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # What transformers builds when it finds only a config.
        raise InputError(f"{name}: has no tokenizer files. Name a tokenizer with --tokenizer.")
    return tokenizer
