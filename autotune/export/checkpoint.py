"""`autotune export --checkpoint DIR`: any checkpoint as a model folder, or as a peft adapter."""

import copy
import json
import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from trainer.checkpoint.as_model import Carried, merged_weights, share_weights, stored_reader, write_weights
from trainer.checkpoint.base import base_reader
from trainer.checkpoint.format import Index, read_index
from trainer.checkpoint.held import holding_newest
from trainer.checkpoint.values import decode
from trainer.errors import InputError, RunError, one_line
from trainer.files import read_json, replacing, require_replaceable, require_writable, write_json
from trainer.models.configs import require_meant_class
from trainer.models.describe import describe
from trainer.models.files.hub import ADAPTER
from trainer.models.files.special_ids import for_config, special_ids
from trainer.models.files.stored import weight_files
from trainer.models.files.tokenizer_files import tokenizer_fingerprint
from trainer.models.finding import find_model
from trainer.models.identity import LORA_SCALE, LORA_TOKENS, config_differences, config_values, stored_token_ids
from trainer.models.lora.adapter import adapter_config, write_adapter
from trainer.models.lora.experts import rank_and_targets
from trainer.models.lora.peft_form import FACTORS
from trainer.models.source import ModelSource, loose_buffers
from trainer.plan import Lora
from trainer.run.config.private_data import data_names, data_paths
from trainer.run.results.assets import Assets
from trainer.run.results.carried import MANIFEST, carried_by, damage_of, from_start
from trainer.run.results.export import keep_users_files
from trainer.run.results.model_assets import (
    Changes,
    copy_files,
    edit_config,
    files_in,
    stop_ids_of,
    tokenizer_of,
    write_model_assets,
)

# A run may change these as it goes. Unlike its dropout, they count when the model is used.
IN_USE = ("bos_token_id", "eos_token_id", "pad_token_id", "max_position_embeddings")


def export_checkpoint(
    folder: Path, model: str | None, dtype: str, out: Path, trusted: bool, adapter: bool = False
) -> None:
    require_replaceable(out, lambda path: path.is_dir() and not any(path.iterdir()), "an empty folder")
    folder = folder / "checkpoints" if (folder / "checkpoints").is_dir() else folder
    require_writable((out := Path(os.path.realpath(out))).parent)
    try:
        with replacing(out) as made, holding_newest(folder, made.parent) as (checkpoint, held):
            index = read_index(held)
            name = (_write_adapter if adapter else _write)(checkpoint, held, index, model, dtype, made, trusted)
            keep_users_files(out, made)  # The user may have put files there meanwhile.
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"The export could not be written to {out}: {one_line(error)}. "
            "If the disk is full, free some space, or choose another --out or a narrower --dtype."
        ) from error
    how = ", as an adapter" if adapter else ", with its adapter merged" if LORA_SCALE in index.config else ""
    print(f"Wrote step {index.step} of {name} to {out}, in {dtype}{how}.")


def _run_of(checkpoint: Path, index: Index, trusted: bool) -> tuple[dict[str, Any], Assets | None]:
    """Returns what the checkpoint knows of its run, which is nothing if it is a script's own, and the run's assets."""
    metadata = decode(index.metadata)
    run = metadata if {"model_fingerprint", "data_fingerprint"} <= metadata.keys() else {}
    if run.get("own_code") and not trusted:
        raise InputError(f"{checkpoint} is of a model with code of its own. To run that, add --trust-remote-code.")
    places = (Path(os.path.abspath(checkpoint)).parent.parent, checkpoint.resolve().parent.parent)
    return run, next(filter(None, (Assets.find(place, run) for place in places)), None)


def _name_of(checkpoint: Path, index: Index, run: dict[str, Any], model: str | None) -> str:
    if not (name := model or run.get("model") or (index.base and index.base.model)):
        raise InputError(f"{checkpoint} does not name its model. Give that with --model, for its other files.")
    return str(name)


def _write_adapter(
    checkpoint: Path, held: Path, index: Index, model: str | None, dtype: str, out: Path, trusted: bool
) -> str:
    """Returns the model's name. It reads none of the base's weights."""
    if LORA_SCALE not in index.config:
        raise InputError(f"{checkpoint} is of a run that trains every weight, so it has no adapter. Use --to hf.")
    run, assets = _run_of(checkpoint, index, trusted)
    name, rows = _name_of(checkpoint, index, run, model), stored_token_ids(index.config)
    shapes = {key: tuple(shape) for key, shape in index.shapes.items() if key.endswith(FACTORS) or key in rows}
    if assets:
        copy_files(assets.asset_files, out)
        if model:
            write_json(out / ADAPTER, read_json(out / ADAPTER) | {"base_model_name_or_path": model, "revision": None})
    else:
        revision = index.base.revision if index.base and name == index.base.model else None
        source = find_model(name, False, trusted, revision=revision).with_vocabulary(run.get("grown_to", 0))
        _matching(checkpoint, index, source)
        source = source.with_lora(_lora_of(shapes, index)).with_token_rows(next(iter(rows.values()), ()))
        scales = [key for key in index.config if key.startswith(f"{LORA_SCALE}.")]
        whole = index.base and index.params.keys() - shapes.keys()
        if scales or whole or shapes != {param.name: param.shape for param in source.shape.adapters}:
            raise InputError(
                f"{checkpoint} trains whole weights too, or has adapters that differ by layer. Use --to hf, or save "
                "Trainer.full_state_dict() with peft."
            )
        adapter_config(source).save_pretrained(out)
    read = stored_reader(held, index)
    in_nf4 = index.base and any(param.format == "nf4" for param in index.base.params.values())
    write_adapter({key: read(key).to(getattr(torch, dtype)) for key in shapes}, out, "nf4" if in_nf4 else None)
    share_weights(out)
    return name


def _lora_of(shapes: dict[str, tuple[int, ...]], index: Index) -> Lora:
    rank, targets = rank_and_targets(shapes)
    return Lora(rank=rank, alpha=float(index.config[LORA_SCALE]) * rank, targets=targets)


def _write(checkpoint: Path, held: Path, index: Index, model: str | None, dtype: str, out: Path, trusted: bool) -> str:
    """Returns the model's name. The checkpoint's files are read from `held`."""
    run, assets = _run_of(checkpoint, index, trusted)
    if assets:
        name, source = run["model"], _matching(checkpoint, index, find_model(assets.model, False, trusted))
        copy_files(files_in(assets.model), out)
        carried = _carried(assets.folder.parent.parent, run, model, index, trusted)
    else:
        name = _name_of(checkpoint, index, run, model)
        try:
            listed = any(run.get(MANIFEST, {}).values())
            source = _named_model(name, run, trusted, with_weights=listed).with_vocabulary(run.get("grown_to", 0))
            source = _matching(checkpoint, index, source)
            _write_named_files(replace(source, trusted=trusted), index, run, out, checkpoint)
        except InputError as error:
            raise InputError(str(error) if model else f"{error} --model gives the config and the tokenizer.") from error
        carried = from_start(source, index.seed, run.get(MANIFEST), f"{checkpoint} is without its run's assets/.")
    untied = {"tie_word_embeddings": False} if _is_untied(index) and not source.shape.tied else {}
    edit_config(out, dtype, (), **untied)
    frozen = base_reader(checkpoint, index.base, model, trusted) if index.base else None
    write_weights(source, merged_weights(held, index, source, frozen), carried, getattr(torch, dtype), out)
    return str(name)


def _carried(folder: Path, run: dict[str, Any], model: str | None, index: Index, trusted: bool) -> Carried:
    """Returns the tensors that the run in `folder` keeps, or those of its start if they are damaged."""
    if not (damage := damage_of(folder, run.get(MANIFEST))):
        if model and not (index.base and index.base.model):
            warnings.warn("--model is not used, since the run has stored all that the export needs.", stacklevel=2)
        return carried_by(folder)
    try:
        start = _named_model(model or run["model"], run, trusted, with_weights=True)
    except InputError as error:
        raise InputError(f"{damage} Restore that folder, or give the run's start with --model. {error}") from error
    return from_start(start, index.seed, run.get(MANIFEST), damage)


def _named_model(name: str, run: dict[str, Any], trusted: bool, with_weights: bool = False) -> ModelSource:
    """Finds the model, with its weights if it has any, since some tensors are in no checkpoint."""
    revision = run.get("revision") if name == run.get("model") else None
    trusted = trusted and run.get("own_code", True)
    source = find_model(name, False, trusted, revision=revision)
    if not run:
        require_meant_class(source.name, source.model_class, source.config)
    if not (folder := source.folder):
        return source
    has_weights = source.revision or weight_files(folder) or any(folder.glob("pytorch_model*.bin"))
    needed = with_weights or has_weights or source.shape.encoders or loose_buffers(source.skeleton(), source.shape)
    return find_model(name, True, trusted, revision=source.revision, begun=True) if needed else source


def _write_named_files(source: ModelSource, index: Index, run: dict[str, Any], out: Path, checkpoint: Path) -> None:
    """This is for a checkpoint with no assets: a script's, an earlier release's, or one that has left its run."""
    settings = run.get("settings", {})
    if run.get("own_tokenizer") and not source.trusted:
        raise InputError(f"{checkpoint} has a tokenizer with code of its own. To run that, add --trust-remote-code.")
    tokenizer = tokenizer_of(source, settings.get("tokenizer"), None, needed=bool(run.get("chat_template")))
    if run.get("chat_template"):
        tokenizer.chat_template = run["chat_template"]
    if run.get("tokenizer_fingerprint") not in (None, tokenizer_fingerprint(tokenizer)):
        raise InputError(
            f"{settings.get('tokenizer') or source.name} no longer has the tokenizer that {checkpoint} was trained "
            "with. Export the checkpoint from its run's folder, whose assets/ has that tokenizer."
        )
    # An earlier release may have stored the end of a reasoning turn among the stop_ids, so they are found again.
    has_ends = tokenizer is not None and ("stop_ids" in run or "ends" in run)
    stop_ids = stop_ids_of(tokenizer, run.get("ends") != "documents") if has_ends else []
    ids = special_ids(source, tokenizer, bool(settings.get("tokenizer")))
    private = [checkpoint.parent, out.parent, *data_paths(data_names(run, source), source)]
    write_model_assets(source, Changes(tokenizer, has_ends and "ends" in run, stop_ids, ids, private), out)
    current, replaced = config_values(source.config, source.shape), for_config(source, ids)
    trained = {
        key: index.config[key] for key in IN_USE if key in index.config and key in current and key not in replaced
    }
    edit_config(out, **{key: json.loads(value) for key, value in trained.items() if value != current[key]})


def _is_untied(index: Index) -> bool:
    """peft's modules_to_save unties the embedding and the head, and leaves the config as it is."""
    return index.config.get("tie_word_embeddings") == "true" and "lm_head.weight" in index.shapes


def _matching(checkpoint: Path, index: Index, source: ModelSource) -> ModelSource:
    stored_config = {key: value for key, value in index.config.items() if not key.startswith((LORA_SCALE, LORA_TOKENS))}
    others, _ = config_differences(stored_config, config_values(source.config, source.shape))
    if source.shape.tied and _is_untied(index):
        source = replace(source, config=copy.deepcopy(source.config))
        source.config.tie_word_embeddings = source.text_config.tie_word_embeddings = False
        source = replace(source, shape=describe(source.skeleton(), source.shape.table))
    params = {param.name: list(param.shape) for block in source.shape.blocks for param in block.params}
    adapters = (*FACTORS, *(rows := stored_token_ids(index.config)))
    if {key: shape for key, shape in index.shapes.items() if not key.endswith(adapters)} != params:
        raise InputError(f"{checkpoint} is of another model: ({index.model}) there, and ({source.shape.summary}) here.")
    if source.shape.tied and any(name.startswith("lm_head.") for name in rows):
        raise InputError(
            f"{checkpoint} has other trained rows in its head than in its tied embedding. Use peft's merge."
        )
    if others:
        raise InputError(f"{checkpoint} has another config than {source.name}: {'; '.join(others)}.")
    return source
