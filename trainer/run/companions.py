"""The files that go with the trained weights: the tokenizer, the generation settings and the model's own code."""

import copy
import os
import shutil
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError
from safetensors.torch import load_file, save_file
from transformers.dynamic_module_utils import custom_object_save

from trainer.errors import InputError, one_line
from trainer.models.lora import AdaptedConv1D
from trainer.models.source import ModelSource, find_tokenizer

Companions = dict[str, bytes]  # By path in the model's folder.
TOKENIZER_FILES = ("tokeniz*", "vocab.*", "merges.txt", "*_tokens*.json", "chat_template.*", "*.model", "*.tiktoken")
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def tokenizer_of(source: ModelSource, name: str | None, template: Path | None, needed: bool) -> Any:
    """Only text needs one. Otherwise it is just saved with the model, if there is one."""
    try:
        tokenizer = find_tokenizer(name or source.name, source.trusted)
    except InputError as error:
        if name or template or needed:
            raise
        if files := _tokenizer_files(source):
            warnings.warn(f"{error} {', '.join(f.name for f in files)} will be copied unchanged.", stacklevel=2)
        elif source.folder and not os.path.exists(source.name):
            warnings.warn(f"{error} The trained model will have none.", stacklevel=2)
        return None
    if template:
        try:
            tokenizer.chat_template = template.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InputError(f"--chat-template {template} cannot be read as UTF-8 text: {one_line(error)}") from error
    return tokenizer


def _tokenizer_files(source: ModelSource) -> list[Path]:
    found = {path for pattern in TOKENIZER_FILES for path in source.folder.glob(pattern)} if source.folder else set()
    return sorted(filter(Path.is_file, found))


def _processor_files(source: ModelSource) -> list[Path]:
    """What prepares images and audio for a multimodal model's towers."""
    if not (source.folder and source.shape.towers):
        return []
    for name in PROCESSOR_FILES if not os.path.exists(source.name) else ():
        with suppress(RemoteEntryNotFoundError, LocalEntryNotFoundError):
            hf_hub_download(source.name, name, revision=source.folder.name)
    return [source.folder / name for name in PROCESSOR_FILES if (source.folder / name).is_file()]


def stopping_at(source: ModelSource, stop_ids: list[int]) -> ModelSource:
    """A base model's generation must also stop at the end of a turn, once it has been trained on chats."""
    own = source.generation.eos_token_id
    listed = [own] if isinstance(own, int) else list(own or ())
    if set(stop_ids) <= set(listed):
        return source
    (generation := copy.deepcopy(source.generation)).eos_token_id = list(dict.fromkeys([*listed, *stop_ids]))
    generation._from_model_config = False  # Or transformers may take the config's token instead.
    return replace(source, generation=generation)


def rehearse_save(source: ModelSource, tokenizer: Any, scratch: Path) -> Companions:
    """Does now all of the final save that can be done now, so that it cannot fail after the training."""
    (folder := scratch / "companions").mkdir()
    try:
        save_file({"weight": torch.zeros(1)}, scratch / "model.safetensors")
        load_file(scratch / "model.safetensors")
    except Exception as error:  # It reads only paths that are UTF-8.
        raise InputError(
            f"{scratch.parent}: cannot take checkpoints: {one_line(error)}. Choose another --out."
        ) from error
    try:
        copy.deepcopy(source.config).save_pretrained(scratch)  # That drops the name of the weights' file.
        source.generation.to_json_file(folder / "generation_config.json")
        for own in (source.model_class, type(source.config)):
            if own.__module__.startswith("transformers_modules."):  # Code that came with the model goes with it.
                custom_object_save(own, folder)
        if source.lora:
            _adapter_config(source).save_pretrained(folder)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        for file in [*(_tokenizer_files(source) if tokenizer is None else ()), *_processor_files(source)]:
            shutil.copyfile(file, folder / file.name)
    except Exception as error:
        raise InputError(f"{source.name}: the trained model could not be saved: {one_line(error)}") from error
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def _adapter_config(source: ModelSource) -> Any:
    from peft import LoraConfig

    assert source.lora
    return LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=source.name if source.folder else None,
        r=source.lora.rank,
        lora_alpha=source.lora.alpha,  # type: ignore[arg-type]
        target_modules=source.lora.targets,
        fan_in_fan_out=any(isinstance(module, AdaptedConv1D) for module in source.skeleton(1).modules()),
        inference_mode=True,
    )


def add_companions(folder: Path, companions: Companions) -> None:
    for name, content in companions.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    for weights_file in folder.glob("*.safetensors"):  # safetensors makes its files private.
        shutil.copymode(folder / "generation_config.json", weights_file)
