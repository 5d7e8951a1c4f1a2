"""Resolves what `--model` names: a Hub id, a model folder, a config file or `demo`."""

import importlib.util
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, ByT5Tokenizer, GenerationConfig

from trainer.errors import InputError, one_line
from trainer.files import read_json
from trainer.models.balancing import with_balancing
from trainer.models.configs import open_pretrained, read_model, require_meant_class
from trainer.models.describe import describe
from trainer.models.files.blockwise import require_bitsandbytes
from trainer.models.files.hub import ADAPTER, download_config, download_weights
from trainer.models.files.packed import find_packed
from trainer.models.files.quantized import REMEDY, method_of, require_known_method, require_right_scales
from trainer.models.files.stored import (
    INDEX,
    SINGLE,
    index_weights,
    is_sliceable,
    read_headers,
    require_all,
    require_tied,
    weight_files,
)
from trainer.models.files.unplaced import require_no_lost_part, unread_by_transformers
from trainer.models.lora.quantized import input_axes
from trainer.models.source import ModelSource, loose_buffers
from trainer.plan import Lora, Quantize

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


def find_model(
    model: str | os.PathLike[str],
    weights: bool = True,
    trust_remote_code: bool = False,
    before_download: Callable[[ModelSource], None] = lambda _: None,
    lora: Lora | None = None,
    revision: str | None = None,
    begun: bool = False,
    quantize: Quantize | None = None,
) -> ModelSource:
    """Checks a model and, with `weights`, downloads and checks those too. It allocates no weights.

    `before_download` can refuse a model of the Hub by its config. If a run has `begun` on the model, it is read as it
    was then, even where its files leave a doubt about which model they mean.
    """
    name = location = os.fspath(model)
    path = Path(name).expanduser()
    folder: Path | None = None
    commit: str | None = None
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
        config_file = download_config(name, revision)
        folder, commit, fields = config_file.parent, config_file.parent.name, read_json(config_file)

    skeleton, config, quantization = read_model(name, location, fields, trust_remote_code, commit)
    if weights and not begun:
        require_meant_class(name, type(skeleton), config)
    if weights and folder:
        require_known_method(name, quantization)
    shape, generation = describe(skeleton), getattr(skeleton, "generation_config", None) or GenerationConfig()
    if not (folder or lora):
        shape = with_balancing(type(skeleton), config, shape)
    source = ModelSource(name, type(skeleton), config, shape, folder, trust_remote_code, generation, quantization)
    source = replace(source, revision=commit)
    adapted = source.with_lora(lora, quantize)
    if weights and quantize:
        require_bitsandbytes(f"--quantize {quantize}")
    if not (weights and folder):
        return adapted
    if not os.path.exists(name):
        before_download(adapted)
        download_weights(name, folder)
        _require_no_adapter(name, folder)
    source = _with_weights(source, folder, skeleton, begun)
    if quantization:  # The files say better than the config which matrices are quantized.
        adapted = (source if source.stored else replace(source, quantization=None)).with_lora(lora, quantize)
        if not adapted.shape.quantized:
            warnings.warn(
                f"{name}: its quantized weights are dequantized, and the result is not quantized.", stacklevel=2
            )
    return replace(source, lora=adapted.lora, quantize=quantize, shape=adapted.shape)


def _with_weights(source: ModelSource, folder: Path, skeleton: Any, begun: bool) -> ModelSource:
    name, shape, stored = source.name, source.shape, None
    elsewhere = getattr(source.config, "transformers_weights", None)
    if not (elsewhere or begun) and all(any(folder.glob(each)) for each in (SINGLE, INDEX, "model-*-of-*.safetensors")):
        raise InputError(f"{name}: has two sets of weights, {SINGLE} and the files of {INDEX}. Move the older away.")
    # transformers must go first here, since it checks the name in the config, and downloads that file.
    unused = _unused_by_transformers(source) if elsewhere else []
    files = [folder / file for file in weight_files(folder, elsewhere)]
    require_right_scales(name, headers := read_headers(*files), source.quantization)
    # Only transformers can read other formats, and layouts that the table does not describe.
    plain = files and not (method_of(source.quantization) == "fp8" or elsewhere or loose_buffers(skeleton, shape))
    if plain and is_sliceable(skeleton, shape):
        axes = input_axes(skeleton, shape) if source.quantization else {}
        packed, others = find_packed(name, headers, shape, skeleton, axes) if source.quantization else ({}, headers)
        with suppress(*(InputError,) if shape.table.found else ()):
            stored, left = index_weights(folder, others, shape, skeleton, packed)
            unused, unplaced = list(left), {header.key: header.file for header in left.values()}
    if stored is None:
        if method_of(source.quantization) == "bitsandbytes":
            raise InputError(f"{name}: its weights of bitsandbytes cannot be read by slices. {REMEDY}")
        unused = unused if elsewhere else _unused_by_transformers(source)
        unplaced = unread_by_transformers(folder, headers, skeleton, bool(source.quantization))
    if not begun:
        require_no_lost_part(name, unused, skeleton, shape.table)
    return replace(source, stored=stored, unplaced=unplaced)


def _unused_by_transformers(source: ModelSource) -> list[str]:
    """Loads the model once, to check its files. Returns the tensors that transformers did not expect."""
    name = source.name
    model, report = open_pretrained(name, source.model_class, source.config, source.quantization, source.revision)
    require_all(name, [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])])
    require_tied(
        name, source.shape.tied == (model.get_output_embeddings().weight is model.get_input_embeddings().weight)
    )
    return [key for key in report["unexpected_keys"] if not (source.quantization and "scale" in key)]


def _require_no_adapter(name: str, folder: Path) -> None:
    if (folder / ADAPTER).exists():
        raise InputError(
            f"{name}: holds an adapter ({ADAPTER}), which would be left out of the training. Merge it into the weights "
            "with `autotune export --to hf` or PEFT's merge_and_unload(), or move its files away "
            "to train the base model."
        )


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


def find_tokenizer(name: str, trust_remote_code: bool = False, revision: str | None = None) -> Any:
    if name == "demo":
        return ByT5Tokenizer()  # A token for each byte, so it needs no files.
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code, revision=revision)
    except Exception as error:
        absent = [each for each in ("sentencepiece", "tiktoken") if not importlib.util.find_spec(each)]
        needs = absent and os.path.exists(f"{name}/tokenizer.model") and f"pip install {' '.join(absent)} protobuf"
        remedy = f"Its tokenizer.model may need `{needs}`." if needs else "Name one with --tokenizer."
        raise InputError(f"{name}: no tokenizer can be loaded: {one_line(error)} {remedy}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # What transformers builds when it finds only a config.
        raise InputError(f"{name}: has no tokenizer files. Name a tokenizer with --tokenizer.")
    if isinstance(classes := getattr(tokenizer, "init_kwargs", {}).get("auto_map"), list):
        tokenizer.init_kwargs["auto_map"] = {"AutoTokenizer": classes}  # transformers cannot save that older form.
    return tokenizer
