"""`autotune export --checkpoint DIR --to hf`: any checkpoint as a model folder."""

import copy
import os
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import torch

from trainer.checkpoint.as_model import write_weights
from trainer.checkpoint.format import Index, newest_good, read_index
from trainer.checkpoint.values import decode
from trainer.errors import InputError
from trainer.files import replacing, require_replaceable, require_writable
from trainer.models.describe import describe
from trainer.models.identity import LORA_SCALE, config_differences, config_values
from trainer.models.source import ModelSource, find_model, loose_buffers, with_generation_config
from trainer.run.companions import add_companions, rehearse_save, stopping_at, tokenizer_of


def export_checkpoint(folder: Path, model: str | None, dtype: str, out: Path, trusted: bool) -> None:
    require_replaceable(out, lambda path: path.is_dir() and not any(path.iterdir()), "an empty folder")
    checkpoint = newest_good(folder / "checkpoints" if (folder / "checkpoints").is_dir() else folder)
    if checkpoint is None:
        raise InputError(f"{folder} is no checkpoint, and holds none. Give the run's folder, which has checkpoints/.")
    index = read_index(checkpoint)
    metadata = decode(index.metadata)
    run = metadata if {"model_fingerprint", "data_fingerprint"} <= metadata.keys() else {}  # Or it is a script's own.
    if not (name := model or run.get("model")):
        raise InputError(f"{checkpoint} does not name its model. Give that with --model, for its config and tokenizer.")
    settings = run.get("settings", {})
    try:
        source = _matching(checkpoint, index, name, trusted)
    except InputError as error:
        raise InputError(f"{error} --model gives the config and the tokenizer." if not model else str(error)) from error
    source = stopping_at(source, run.get("stop_ids", []))
    tokenizer = tokenizer_of(source, settings.get("tokenizer"), None, needed="chat_template" in run)
    if "chat_template" in run:
        tokenizer.chat_template = run["chat_template"]
    config = copy.deepcopy(source.config)
    config.dtype, config.architectures = getattr(torch, dtype), [source.model_class.__name__]
    for part in filter(None, (getattr(config, name, None) for name in config.sub_configs)):
        part.dtype = config.dtype
    vars(config).pop("transformers_weights", None)
    require_writable((out := Path(os.path.realpath(out))).parent)
    with replacing(out) as made:
        with tempfile.TemporaryDirectory(dir=made.parent) as scratch:
            companions = rehearse_save(source, tokenizer, Path(scratch))
        config.save_pretrained(made)
        write_weights(checkpoint, index, source, config.dtype, made)
        add_companions(made, companions)
    merged = ", with its adapter merged" if LORA_SCALE in index.config else ""
    print(f"Wrote step {index.step} of {source.name} to {out}, in {dtype}{merged}.")


def _matching(checkpoint: Path, index: Index, name: str, trusted: bool) -> ModelSource:
    source = with_generation_config(find_model(name, False, trusted))
    if source.shape.towers or loose_buffers(source.skeleton(), source.shape):
        source = find_model(name, True, trusted)
    stored_config = {key: value for key, value in index.config.items() if not key.startswith(LORA_SCALE)}
    others, adjusted = config_differences(stored_config, config_values(source.config, source.shape))
    if source.shape.tied and "lm_head.weight" in index.params:  # peft's modules_to_save has untied them.
        source = replace(source, config=copy.deepcopy(source.config))
        source.config.tie_word_embeddings = source.text_config.tie_word_embeddings = False
        source = replace(source, shape=describe(source.skeleton(), source.shape.table))
    params = {param.name: list(param.shape) for block in source.shape.blocks for param in block.params}
    stored = {key: param.shape for key, param in index.params.items() if not key.endswith((".lora_A", ".lora_B"))}
    if stored != params:
        raise InputError(f"{checkpoint} is of another model: ({index.model}) there, and ({source.shape.summary}) here.")
    if others:
        raise InputError(f"{checkpoint} has another config than {name}: {'; '.join(others)}.")
    if adjusted:
        warnings.warn(f"The export has the config of {name}: {'; '.join(adjusted)}.", stacklevel=2)
    return source
