"""Builds transformers' classes from a config's fields, and refuses configs that would not train rightly."""

import copy
import math
import os
import re
import sys
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
)
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from trainer.errors import InputError, one_line
from trainer.models.parts import text_config
from trainer.private import hf

MAX_LAYERS = 1024
# transformers builds a model with any number for these, which then fails or turns NaN at its first step.
RANGES = {
    r"dropout$|pdrop$|^router_jitter_noise$": (0, 1),
    r"_eps(ilon)?$|^initializer_range$|^sliding_window$": (0, math.inf),
    r"^(rope_theta|rotary_emb_base|query_pre_attn_scalar|logits_scaling)$": (sys.float_info.min, math.inf),
}
# These publishers' repositories on the Hub still hold the code from which transformers' own class was ported.
PORTED_FROM = {
    "deepseek-ai": ("deepseek_v2", "deepseek_v3"),
    "microsoft": ("phi", "phi3", "phimoe"),
    "nvidia": ("nemotron_h",),
    "tiiuae": ("falcon",),
}


def read_model(
    name: str, location: str, fields: dict[str, Any], trusted: bool, revision: str | None = None
) -> tuple[Any, Any, Any]:
    """Returns the model on the meta device, its config, and the quantization_config that was taken out of that."""
    fields = hf.with_special_floats(fields)
    if "model_type" not in fields:
        raise InputError(f"{name}: has no model_type, so it is not a transformers config.")
    parts = [fields, *([text] if isinstance(text := fields.get("text_config"), dict) else [])]
    quantization = next(filter(None, [part.pop("quantization_config", None) for part in parts]), None)
    for part in parts:
        _check_fields(name, part)
        for key in ("attn_implementation", "_attn_implementation"):
            if part.get(key) not in ("eager", "sdpa"):  # Another kernel of the same function, which may be absent.
                part.pop(key, None)
    try:
        model_class, config_class = _classes(name, location, fields, trusted, revision)
        config = with_right_kernel(config_class.from_dict(fields))
        return on_meta(model_class, config), config, quantization
    except InputError:
        raise
    except Exception as error:  # transformers reports a bad field with whatever its arithmetic raises.
        raise InputError(f"{name}: transformers cannot build a model from this config: {one_line(error)}") from error


def with_right_kernel(config: Any) -> Any:
    if getattr(text_config(config), "attn_logit_softcapping", None):
        hf.set_attention_kernel(config, "eager")  # sdpa drops the cap, and older transformers choose it anyway.
    return config


def on_meta(model_class: Any, config: Any) -> Any:
    with torch.device("meta"):
        return hf.from_config(model_class, config)


def _check_fields(name: str, fields: dict[str, Any]) -> None:
    for key in ("num_hidden_layers", "n_layer"):
        if isinstance(layers := fields.get(key), int) and layers > MAX_LAYERS:
            raise InputError(f"{name}: has {layers} layers. The limit is {MAX_LAYERS}.")
    rope = fields.get("rope_parameters")
    for key, value in (fields | (rope if isinstance(rope, dict) else {})).items():
        for pattern, (least, most) in RANGES.items():
            if re.search(pattern, key) and isinstance(value, int | float) and not least <= value <= most:
                allowed = "above 0" if least else "from 0 to 1" if most == 1 else "from 0 up"
                raise InputError(f"{name}: {key} is {value}. It must be {allowed}.")


def own_class(auto_map: dict[str, str] | None) -> str | None:
    """Returns the language model that a config's auto_map names in the code that comes with it, if any."""
    return (auto_map or {}).get("AutoModelForCausalLM") or (auto_map or {}).get("AutoModelForImageTextToText")


def is_own_code(model_class: Any) -> bool:
    return bool(model_class.__module__.startswith("transformers_modules."))


def require_meant_class(name: str, model_class: Any, config: Any) -> None:
    """Refuses to put transformers' class in the place of code that it cannot be compared with."""
    own_code = own_class(getattr(config, "auto_map", None))
    if not own_code or is_own_code(model_class):
        return
    # A published config that lies alone in a file has no code beside it that could have been changed.
    is_alone = os.path.isfile(name) and not Path(name).with_name(f"{own_code.partition('.')[0]}.py").exists()
    ported = chain(*PORTED_FROM.values()) if is_alone else PORTED_FROM.get(name.partition("/")[0], ())
    if config.model_type in ported and own_code.endswith(model_class.__name__):
        return
    raise InputError(
        f"{name} comes with code of its own ({own_code}), which may compute something else than transformers' "
        f"{model_class.__name__}. To run that code, add --trust-remote-code. To use transformers' class, remove "
        "auto_map from the config, in a local copy if the model is on the Hub."
    )


def _classes(name: str, location: str, fields: dict[str, Any], trusted: bool, revision: str | None) -> tuple[Any, Any]:
    own_code, model_type = own_class(fields.get("auto_map")), fields["model_type"]
    if own_code and trusted:
        model_class: Any = get_class_from_dynamic_module(own_code, location, revision=revision)
        return model_class, model_class.config_class
    config_class = CONFIG_MAPPING[model_type] if isinstance(model_type, str) and model_type in CONFIG_MAPPING else None
    # A multimodal checkpoint keeps its own class, and so its encoders.
    mappings = [MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING] * ("text_config" in getattr(config_class, "sub_configs", ()))
    for mapping in (*mappings, MODEL_FOR_CAUSAL_LM_MAPPING):
        if config_class and config_class in mapping:
            return mapping[config_class], config_class
    remedy = "Check the name, or update transformers."
    if own_code:
        remedy = "To run the code that comes with it, add --trust-remote-code."
    raise InputError(f"{name}: transformers has no causal language model of the type {model_type!r}. {remedy}")


def open_pretrained(
    location: str | Path, model_class: Any, config: Any, quantization: Any, revision: str | None = None
) -> Any:
    """Loads the whole model in fp32, and returns it with transformers' report of the loading."""
    config = copy.deepcopy(config)
    if quantization:
        config.quantization_config = quantization | {"dequantize": True}
    try:
        return model_class.from_pretrained(
            location,
            config=config,
            revision=revision or "main",
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            use_kernels=False,  # Only its tensors are read, so no kernel need be fetched.
        )
    except Exception as error:  # Each file format's reader has errors of its own.
        raise InputError(
            f"{location}: the weights cannot be loaded: {one_line(error)} "
            "To start from random weights, give the path of its config.json."
        ) from error
