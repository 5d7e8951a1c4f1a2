"""What `--model` names: a Hub id, a model folder, a config file or `demo`."""

import copy
import hashlib
import importlib.util
import math
import os
import re
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoTokenizer,
    ByT5Tokenizer,
    GenerationConfig,
    PreTrainedConfig,
)
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from trainer.errors import InputError, one_line
from trainer.families import family_of
from trainer.files import read_json
from trainer.layout.shape import ModelShape
from trainer.models.describe import describe
from trainer.models.lora import add_adapters, completed, new_adapters
from trainer.models.stored import INDEX, SINGLE, StoredTensor, index_weights, require_all, require_tied, weight_files
from trainer.models.weights import Weights, build_skeleton, random_weights
from trainer.plan import Lora

MAX_LAYERS = 1024
ADAPTER = "adapter_config.json"
# transformers builds a model with any number for these, which then fails or turns NaN at its first step.
RANGES = {
    r"dropout$|pdrop$|^router_jitter_noise$": (0, 1),
    r"_eps(ilon)?$|^initializer_range$|^sliding_window$": (0, math.inf),
    r"^(rope_theta|rotary_emb_base|query_pre_attn_scalar|logits_scaling)$": (sys.float_info.min, math.inf),
}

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
    model_class: Any
    config: Any
    shape: ModelShape
    folder: Path | None  # Where the weights are. None means random weights.
    trusted: bool  # Whether code that comes with the model may run.
    generation: Any  # The generation settings, to save with the trained model.
    stored: dict[str, StoredTensor] | None = None  # Where each parameter is, if it can be read by slices.
    lora: Lora | None = None  # With its defaults spelled out.

    def with_lora(self, lora: Lora | None) -> "ModelSource":
        if lora is None:
            return self
        adapted = replace(self, lora=completed(lora, self.skeleton(), self.shape.table))
        return replace(adapted, shape=describe(adapted.skeleton()))

    @property
    def label(self) -> str:
        path = Path(self.name)
        return path.name if self.folder else path.stem

    @property
    def module(self) -> str:
        """The module that defines the model, for workers to import ahead of time."""
        if "__main__" in (self.model_class.__module__, type(self.config).__module__):
            raise InputError(
                f"{self.model_class.__name__} is defined in the running script, which workers cannot import. "
                "Move it and its config class to a module."
            )
        return str(self.model_class.__module__)

    @property
    def paths(self) -> list[Path]:
        """What a worker reads: the model's code, and its weights."""
        return [Path(importlib.import_module(self.module).__file__ or ""), *filter(None, [self.folder])]

    def check_length(self, seq_len: int, origin: str) -> None:
        self.shape.require_length(seq_len, origin)
        if seq_len > (made_for := getattr(self.config, "max_position_embeddings", seq_len)):
            warnings.warn(
                f"{origin}: has sequences of {seq_len} tokens, but the model is made for {made_for}.", stacklevel=2
            )

    def start_fingerprint(self) -> str:
        """Tells apart stored models of one shape, wherever their files are, by a slice of their last MLP.

        It is all that a version 1 checkpoint knows of the weights, and it names a run's ledger.
        """
        if self.folder is None:
            return self.shape.fingerprint
        param = self.shape.blocks[-2].params[0]
        weight = dict(self.start(0, torch.device("cpu"))[1])[param.name]
        return hashlib.sha256(weight.narrow(param.dim, 0, 1).detach().numpy().tobytes()).hexdigest()[:16]

    def skeleton(self, layers: int | None = None) -> Any:
        """With `layers`, of only the first so many."""
        config = self.config
        if layers:
            config = copy.deepcopy(config)
            config.num_hidden_layers = layers
        skeleton = build_skeleton(self.model_class, config)
        return add_adapters(skeleton, self.shape.table, self.lora) if self.lora else skeleton

    def start(self, seed: int, device: torch.device, shape: ModelShape | None = None) -> tuple[Any, Weights]:
        """A skeleton, and the start weights of the parameters in `shape`."""
        skeleton, shape = self.skeleton(), shape or self.shape
        return skeleton, chain(self._base_weights(skeleton, seed, device, shape), new_adapters(shape, seed))

    def _base_weights(self, skeleton: Any, seed: int, device: torch.device, shape: ModelShape) -> Weights:
        if self.folder is None:
            # From a second skeleton: the first is cut into shards before these are drawn.
            return random_weights(build_skeleton(self.model_class, self.config), shape, seed, device)
        names = [param.name for block in shape.blocks for param in block.params if not param.is_adapter]
        if self.stored:
            return ((name, self.stored[name]) for name in names)
        stored, _ = _open_pretrained(self.folder, self.model_class, self.config)
        for name in dict(skeleton.named_buffers()).keys() & stored.state_dict().keys():
            skeleton.get_buffer(name).copy_(stored.get_buffer(name))
        return ((name, stored.get_parameter(name)) for name in names)


def find_model(
    model: str | os.PathLike[str],
    weights: bool = True,
    trust_remote_code: bool = False,
    before_download: Callable[[ModelSource], None] = lambda _: None,
    lora: Lora | None = None,
) -> ModelSource:
    """Checks a model and, with `weights`, downloads and checks those too. It allocates no weights.

    `before_download` can refuse a model of the Hub by its config.
    """
    name = location = os.fspath(model)
    path = Path(name).expanduser()
    folder: Path | None = None
    if name == "demo":
        fields: dict[str, Any] = dict(DEMO)
    elif name and os.path.exists(path):
        name = os.path.abspath(path)
        folder = Path(name) if path.is_dir() else None
        location = name if folder else os.path.dirname(name)
        if folder and (weights or not (folder / "config.json").exists()):
            _require_no_adapter(name, folder)
        fields = read_json(path / "config.json" if folder else path)
    else:
        config_file = _download_config(name)
        folder, fields = config_file.parent, read_json(config_file)

    fields = PreTrainedConfig._decode_special_floats(fields)
    _check_fields(name, fields)
    for key in ("attn_implementation", "_attn_implementation"):
        if fields.get(key) not in ("eager", "sdpa"):  # Another kernel of the same function, which may not be installed.
            fields.pop(key, None)
    try:
        model_class, config_class = _classes(name, location, fields, trust_remote_code)
        config = config_class.from_dict(fields)
        if getattr(config, "attn_logit_softcapping", None):
            config._attn_implementation = "eager"  # sdpa drops the cap, and older transformers choose it anyway.
        with torch.device("meta"):
            skeleton = model_class._from_config(copy.deepcopy(config), dtype=torch.float32)
    except InputError:
        raise
    except Exception as error:  # transformers reports a bad field with whatever its arithmetic raises.
        raise InputError(f"{name}: transformers cannot build a model from this config: {one_line(error)}") from error
    source = ModelSource(
        name, model_class, config, describe(skeleton), folder, trust_remote_code, skeleton.generation_config
    )
    adapted = source.with_lora(lora)
    if not (weights and folder):
        return adapted
    if not os.path.exists(name):
        before_download(adapted)
        _download_weights(name, folder)
        _require_no_adapter(name, folder)
    return replace(_with_weights(source, folder, skeleton), lora=adapted.lora, shape=adapted.shape)


def with_generation_config(source: ModelSource) -> ModelSource:
    try:
        return replace(source, generation=GenerationConfig.from_pretrained(source.name)) if source.folder else source
    except (OSError, ValueError, TypeError) as error:
        if source.folder and (source.folder / "generation_config.json").exists():
            warnings.warn(f"{source.name}: generation_config.json is left out: {one_line(error)}", stacklevel=4)
        return source


def _with_weights(source: ModelSource, folder: Path, skeleton: Any) -> ModelSource:
    name, table, source = source.name, source.shape.table, with_generation_config(source)
    elsewhere = getattr(source.config, "transformers_weights", None)
    if not elsewhere and (folder / SINGLE).exists() and (folder / INDEX).exists():
        warnings.warn(f"{name}: has both {SINGLE} and {INDEX}. Only the first is read.", stacklevel=3)
    # Only transformers can read other formats, stored buffers, and layouts that the table does not describe.
    converted = get_checkpoint_conversion_mapping(source.shape.family) and not table.experts
    buffers = dict(skeleton.named_buffers()).keys() & skeleton.state_dict().keys()
    if weight_files(folder) and not (converted or buffers or elsewhere):
        return replace(source, stored=index_weights(folder, source.shape, skeleton.base_model_prefix))
    model, report = _open_pretrained(name, source.model_class, source.config)
    absent = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    require_all(name, absent, list(report["unexpected_keys"]))
    require_tied(
        name, source.shape.tied == (model.get_output_embeddings().weight is model.get_input_embeddings().weight)
    )
    return source


def _require_no_adapter(name: str, folder: Path) -> None:
    if (folder / ADAPTER).exists():
        raise InputError(
            f"{name}: holds an adapter ({ADAPTER}), which would be left out of the training. Merge it into the weights "
            "with `autotune export --to hf` or PEFT's merge_and_unload(), or move its files away "
            "to train the base model."
        )


def _download_weights(name: str, folder: Path) -> None:
    """Into the snapshot that holds the config."""
    try:
        with suppress(RemoteEntryNotFoundError, LocalEntryNotFoundError):
            huggingface_hub.hf_hub_download(name, ADAPTER, revision=folder.name)
        for first in (SINGLE, INDEX):
            with suppress(RemoteEntryNotFoundError, LocalEntryNotFoundError):
                huggingface_hub.hf_hub_download(name, first, revision=folder.name)
                break
        for file in weight_files(folder):
            huggingface_hub.hf_hub_download(name, file, revision=folder.name)
    except OSError as error:
        raise InputError(f"{name}: the weights cannot be downloaded: {one_line(error)}") from error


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
    if fields.get("quantization_config"):
        raise InputError(f"{name}: has quantized weights, which cannot be trained. Use the unquantized model.")
    for key in ("num_hidden_layers", "n_layer"):
        if isinstance(layers := fields.get(key), int) and layers > MAX_LAYERS:
            raise InputError(f"{name}: has {layers} layers. The limit is {MAX_LAYERS}.")
    rope = fields.get("rope_parameters")
    for key, value in (fields | (rope if isinstance(rope, dict) else {})).items():
        for pattern, (least, most) in RANGES.items():
            if re.search(pattern, key) and isinstance(value, int | float) and not least <= value <= most:
                allowed = "above 0" if least else "from 0 to 1" if most == 1 else "from 0 up"
                raise InputError(f"{name}: {key} is {value}. It must be {allowed}.")


def _classes(name: str, location: str, fields: dict[str, Any], trusted: bool) -> tuple[Any, Any]:
    own_code, model_type = (fields.get("auto_map") or {}).get("AutoModelForCausalLM"), fields["model_type"]
    if own_code and trusted:
        model_class: Any = get_class_from_dynamic_module(own_code, location)
        return model_class, model_class.config_class
    if model_type not in CONFIG_MAPPING or CONFIG_MAPPING[model_type] not in MODEL_FOR_CAUSAL_LM_MAPPING:
        remedy = "To run the code that comes with it, add --trust-remote-code." if own_code else "Check the name."
        raise InputError(f"{name}: transformers has no causal language model of the type {model_type!r}. {remedy}")
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[CONFIG_MAPPING[model_type]]
    if own_code:
        warnings.warn(
            f"{name} comes with code of its own ({own_code}), which runs only with --trust-remote-code. "
            f"Using transformers' {model_class.__name__}.",
            stacklevel=3,
        )
    return model_class, CONFIG_MAPPING[model_type]


def _open_pretrained(location: str | Path, model_class: Any, config: Any) -> Any:
    try:
        return model_class.from_pretrained(
            location,
            config=copy.deepcopy(config),
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    except Exception as error:  # Each file format's reader has errors of its own.
        raise InputError(
            f"{location}: the weights cannot be loaded: {one_line(error)} "
            "To start from random weights, give the path of its config.json."
        ) from error


def import_families(path: Path) -> None:
    """Runs a user's file that calls register_family, as a module that the workers can import too."""
    if path.suffix != ".py" or not path.is_file():
        raise InputError(f"--families is {path}. Give a Python file that calls trainer.register_family.")
    sys.path.append(str(path.resolve().parent))
    try:
        module = importlib.import_module(path.stem)
    except Exception as error:
        raise InputError(f"{path}: {type(error).__name__}: {one_line(error)}") from error
    if Path(getattr(module, "__file__", None) or "").resolve() != path.resolve():
        raise InputError(f"{path}: another module is called {path.stem} already. Rename the file.")


def find_tokenizer(name: str, trust_remote_code: bool = False) -> Any:
    if name == "demo":
        return ByT5Tokenizer()  # A token for each byte, so it needs no files.
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:
        absent = [each for each in ("sentencepiece", "tiktoken") if not importlib.util.find_spec(each)]
        needs = absent and os.path.exists(f"{name}/tokenizer.model") and f"pip install {' '.join(absent)} protobuf"
        remedy = f"Its tokenizer.model may need `{needs}`." if needs else "Name one with --tokenizer."
        raise InputError(f"{name}: no tokenizer can be loaded: {one_line(error)} {remedy}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # What transformers builds when it finds only a config.
        raise InputError(f"{name}: has no tokenizer files. Name a tokenizer with --tokenizer.")
    return tokenizer
