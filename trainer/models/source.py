"""What `--model` names: a Hub id, a model folder, a config file or `demo`."""

import copy
import hashlib
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError
from transformers import AutoTokenizer, ByT5Tokenizer, GenerationConfig

from trainer.errors import InputError, one_line
from trainer.files import read_json
from trainer.layout.shape import ModelShape
from trainer.models.balancing import with_balancing
from trainer.models.configs import open_pretrained, read_model
from trainer.models.describe import describe
from trainer.models.lora import add_adapters, completed, new_adapters
from trainer.models.parts import stored_tensors, text_config
from trainer.models.quantized import require_known_method, require_right_scales
from trainer.models.stored import (
    INDEX,
    SINGLE,
    StoredTensor,
    index_weights,
    is_sliceable,
    require_all,
    require_tied,
    weight_files,
)
from trainer.models.tiers import importable_module
from trainer.models.weights import Weights, build_skeleton, random_weights
from trainer.plan import Lora

ADAPTER = "adapter_config.json"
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
    quantization: Any = None  # The quantization_config of the stored weights. `config` has none.
    stored: dict[str, StoredTensor] | None = None  # Where each parameter is, if it can be read by slices.
    lora: Lora | None = None  # With its defaults spelled out.

    def with_lora(self, lora: Lora | None) -> "ModelSource":
        if lora is None:
            return self
        adapted = replace(self, lora=completed(lora, self.skeleton(), self.shape))
        return replace(adapted, shape=describe(adapted.skeleton(), self.shape.table))

    @property
    def label(self) -> str:
        path = Path(self.name)
        return path.name if self.folder else path.stem

    @property
    def module(self) -> str:
        """The module that defines the model, for workers to import ahead of time."""
        return importable_module(self.model_class, self.config)

    @property
    def text_config(self) -> Any:
        return text_config(self.config)

    @property
    def paths(self) -> list[Path]:
        """What a worker reads: the model's code, and its weights."""
        return [Path(importlib.import_module(self.module).__file__ or ""), *filter(None, [self.folder])]

    @property
    def longest(self) -> int | None:
        """The sequences that it is made for, if its config says."""
        length = getattr(self.text_config, "max_position_embeddings", None)
        return length if length and length > 0 else None

    def check_length(self, seq_len: int, origin: str) -> None:
        self.shape.require_length(seq_len, origin)
        if seq_len > (made_for := self.longest or seq_len):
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
        """With `layers`, it may have only the first so many."""
        config, shape = self.config, self.shape
        if layers and shape.pipelines and not (shape.table.found or shape.table.layer_embedding or shape.towers):
            config = copy.deepcopy(config)
            config.num_hidden_layers = layers
        skeleton = build_skeleton(self.model_class, config)
        return add_adapters(skeleton, shape, self.lora) if self.lora else skeleton

    def start(self, seed: int, device: torch.device, shape: ModelShape | None = None) -> tuple[Any, Weights]:
        """A skeleton, and the start weights of the parameters in `shape`."""
        skeleton, shape = self.skeleton(), shape or self.shape
        names = [param.name for block in shape.blocks for param in block.params if not param.is_adapter]
        return skeleton, chain(self._weights(names, seed, device, skeleton), new_adapters(shape, seed))

    def tower_weights(self, seed: int) -> dict[str, torch.Tensor]:
        if not (names := [param.name for param in self.shape.towers]):
            return {}
        weights = self._weights(names, seed, torch.device("cpu"))
        return {name: each.read() if isinstance(each, StoredTensor) else each.detach() for name, each in weights}

    def _weights(self, names: Sequence[str], seed: int, device: torch.device, skeleton: Any = None) -> Weights:
        """`skeleton` gets the stored buffers that are not among `names`."""
        if self.folder is None:
            # From a second skeleton: the first is cut into shards before these are drawn.
            unknown = bool(self.shape.table.found) or skeleton is None
            fresh = build_skeleton(self.model_class, self.config, unknown)
            return random_weights(fresh, self.shape.table.layers, set(names), seed, device)
        if self.stored:
            return ((name, self.stored[name]) for name in names)
        stored, _ = open_pretrained(self.folder, self.model_class, self.config, self.quantization)
        for name in loose_buffers(skeleton, self.shape) if skeleton else ():
            skeleton.get_buffer(name).copy_(stored.get_buffer(name))
        tensors = stored_tensors(stored)
        return ((name, tensors[name].float()) for name in names)


def loose_buffers(skeleton: Any, shape: ModelShape) -> set[str]:
    """Those that are stored with the weights, but are in no checkpoint: integers, and a registered family's."""
    known = {param.name for params in (shape.towers, *(block.params for block in shape.blocks)) for param in params}
    return (dict(skeleton.named_buffers()).keys() & skeleton.state_dict().keys()) - known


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

    skeleton, config, quantization = read_model(name, location, fields, trust_remote_code)
    if weights and folder:
        require_known_method(name, quantization)
    shape, generation = describe(skeleton), getattr(skeleton, "generation_config", None) or GenerationConfig()
    if not (folder or lora):
        shape = with_balancing(type(skeleton), config, shape)
    source = ModelSource(name, type(skeleton), config, shape, folder, trust_remote_code, generation, quantization)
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
    name, source = source.name, with_generation_config(source)
    require_right_scales(name, folder, source.quantization)
    elsewhere = getattr(source.config, "transformers_weights", None)
    if not elsewhere and (folder / SINGLE).exists() and (folder / INDEX).exists():
        warnings.warn(f"{name}: has both {SINGLE} and {INDEX}. Only the first is read.", stacklevel=3)
    # Only transformers can read other formats, and layouts that the table does not describe.
    plain = weight_files(folder) and not (source.quantization or elsewhere or loose_buffers(skeleton, source.shape))
    if plain and is_sliceable(skeleton, source.shape):
        with suppress(*(InputError,) if source.shape.table.found else ()):
            return replace(source, stored=index_weights(folder, source.shape, skeleton))
    if source.quantization:
        warnings.warn(f"{name}: its quantized weights are dequantized, and the result is not quantized.", stacklevel=3)
    model, report = open_pretrained(name, source.model_class, source.config, source.quantization)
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
