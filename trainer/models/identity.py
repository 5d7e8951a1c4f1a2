"""Identifies a model by its config and its weights, so that a run resumes only on the model that it began with."""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import transformers

from trainer.layout.shape import ModelShape, Param
from trainer.models.files.stored import StoredTensor, stretches
from trainer.models.parts import text_config
from trainer.models.source import ModelSource

VERSION, LORA_SCALE, LORA_TOKENS = "transformers_version", "lora_scale", "lora_tokens"
# These say where a config came from, or how to run the model. They do not change what it computes.
IGNORED = re.compile(
    r"^_|^(torch_)?dtype$|^(architectures|auto_map|use_cache|id2label|label2id|return_dict|initializer_range)\b"
    r"|^output_(attentions|hidden_states)$|^transformers(\.js_config|_weights)"
)
# These change how it is trained or where its sequences end, which a run may change as it goes.
ADJUSTABLE = re.compile(r"drop|jitter|aux_loss|output_router_logits|_token_id$|^max_position_embeddings$|^n_positions$")


def config_values(config: Any, shape: ModelShape) -> dict[str, str]:
    """Returns the config as a flat dict of JSON values, with the defaults filled in.

    It also has the adapters' most common scale and any other, and the ids of the tokens whose rows train.
    """

    def flatten(fields: dict[str, Any], prefix: str) -> dict[str, str]:
        flat = dict[str, str]()
        for key, value in fields.items():
            if isinstance(value, dict):
                flat |= flatten(value, f"{prefix}{key}.")
            else:
                is_whole = isinstance(value, float) and value.is_integer()
                flat[prefix + key] = json.dumps(int(value) if is_whole else value)
        return flat

    flat = flatten(json.loads(json.dumps(config.to_dict(), default=str)), "")
    flat |= {f"{LORA_TOKENS}.{param.name}": json.dumps(param.token_ids) for param in shape.adapters if param.token_ids}
    low_rank = (param for param in shape.adapters if not param.token_ids)
    if scales := {param.name.rpartition(".")[0]: repr(float(param.lora_scale or 0)) for param in low_rank}:
        ((flat[LORA_SCALE], _),) = Counter(scales.values()).most_common(1)
        flat |= {f"{LORA_SCALE}.{path}": scale for path, scale in scales.items() if scale != flat[LORA_SCALE]}
    kept = (key for key in sorted(flat) if not IGNORED.search(re.sub(r"^(\w+_config\.)+", "", key)))
    return {key: flat[key] for key in kept} | {VERSION: transformers.__version__}


def stored_token_ids(values: dict[str, str]) -> dict[str, tuple[int, ...]]:
    """Reads the ids of the trained rows back from config_values(), by the name of their parameter."""
    rows = {key: ids for key, ids in values.items() if key.startswith(f"{LORA_TOKENS}.")}
    return {key.partition(".")[2]: tuple(json.loads(ids)) for key, ids in rows.items()}


def noise_settings(config: Any, shape: ModelShape) -> list[str]:
    """Returns the text model's settings that make a training step draw random numbers."""
    values = config_values(text_config(config), shape).items()
    unused = "summary_", "classifier_"  # For heads that a language model lacks.
    rates = (key for key, value in values if re.search("drop|jitter", key) and value not in ("0", "null", "false"))
    return [key for key in rates if not key.startswith(unused)]


def config_differences(there: dict[str, str], here: dict[str, str]) -> tuple[list[str], list[str]]:
    """Returns the differences that make it another model, and then those that a run may make as it goes.

    Between two versions of transformers only the common keys are compared, since keys come and go.
    """
    keys = there.keys() | here.keys() if there.get(VERSION) == here[VERSION] else there.keys() & here.keys()
    found: tuple[list[str], list[str]] = [], []
    for key in sorted(keys - {VERSION}):
        if (old := there.get(key, "null")) != (new := here.get(key, "null")):
            found[bool(ADJUSTABLE.search(key))].append(f"{key} is {old:.60} there and {new:.60} here")
    return found


def start_identity(source: ModelSource) -> dict[str, Any]:
    """Returns the fields of a checkpoint's metadata that identify the start weights, whatever format they are in.

    The fingerprint hashes one slice of the last MLP. It names a run's ledger, and is all that a version 1 checkpoint
    knows of the weights. Later versions also have a digest of each parameter in fp32. Random weights have none.
    """
    if source.folder is None:
        return {"model_fingerprint": source.shape.fingerprint, "start_weights": {}}
    params = [param for block in source.shape.blocks for param in block.params if not param.is_adapter]
    weights, last = dict(source.weights([param.name for param in params])), source.shape.blocks[-2].params[0]
    return {
        "model_fingerprint": _digest(last, weights[last.name], [range(1)]),
        "start_weights": _digests(params, weights),
    }


def weight_digests(source: ModelSource, params: Sequence[Param]) -> dict[str, str]:
    """Returns the digests that start_identity() has for these parameters."""
    return _digests(params, dict(source.weights([param.name for param in params])))


def _digests(params: Sequence[Param], weights: dict[str, torch.Tensor | StoredTensor]) -> dict[str, str]:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        return dict(pool.map(lambda param: (param.name, _digest(param, weights[param.name], stretches(param))), params))


def _digest(param: Param, weight: torch.Tensor | StoredTensor, spans: list[range]) -> str:
    digest = hashlib.sha256()
    for span in spans:
        digest.update(weight.narrow(param.dim, span.start, len(span)).detach().contiguous().numpy().data)
    return digest.hexdigest()[:16]
