"""Converts a peft model to the stock model with our adapters. peft is imported only if the model is one of its own."""

import copy
from collections.abc import Iterable
from dataclasses import MISSING, fields
from typing import Any

from trainer.errors import InputError
from trainer.models.describe import describe
from trainer.models.lora.experts import ExpertAdapter, attach_to_experts, routed_matrices
from trainer.models.lora.peft_form import FACTORS, by_expert
from trainer.models.lora.projections import attach, projections
from trainer.models.lora.token_rows import attach_rows
from trainer.models.parts import base_of
from trainer.private.pytorch import hooks_of

# The options that only decide where the adapters are, their scale and dropout, their start, and what else is trained.
# Any other must be at its default, so that an option of a later peft is refused too.
UNDERSTOOD = {
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "lora_dropout", "fan_in_fan_out"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("init_lora_weights", "loftq_config", "eva_config", "corda_config", "lora_ga_config"),
    *("bias", "modules_to_save", "trainable_token_indices", "ensure_weight_tying"),
    *("task_type", "peft_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "runtime_config"),
}


def from_peft(model: Any) -> Any:
    """Returns a converted copy that shares the parameters of `model`. A model without peft is returned as it is."""
    if not (configs := getattr(model, "peft_config", None)):
        return model
    from peft.tuners.lora import Linear, LoraLayer, ParamWrapper
    from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

    if len(configs) > 1:
        raise InputError(f"The model has the adapters {list(configs)}, and the trainer takes one. Delete the others.")
    ((name, config),) = configs.items()
    require_understood(config)
    base = base_of(model)
    stock = copy.deepcopy(base, {id(tensor): tensor for tensor in (*base.parameters(), *base.buffers())})
    del stock.peft_config
    stock.disable_input_require_grads()  # Its hook may be on one of the wrappers that go.
    for path, module in list(stock.named_modules()):
        if isinstance(module, TrainableTokensWrapper):
            _unwrap_token_rows(stock, path, module, name)
    of_experts: list[tuple[str, Any]] = []
    while found := [(path, module) for path, module in stock.named_modules() if isinstance(module, ParamWrapper)]:
        for path, wrapper in (each for each in found if not each[0].endswith(".base_layer")):  # They are nested.
            _require_trainable(path, wrapper, set(wrapper.modules()) - set(wrapper.base_layer.modules()))
            stock.set_submodule(path, wrapper.base_layer)
            of_experts.append((path, wrapper))
    wrappers: dict[str, Any] = {
        path: module for path, module in stock.named_modules() if isinstance(module, LoraLayer | ModulesToSaveWrapper)
    }
    for path, wrapper in wrappers.items():
        inner = wrapper.base_layer if isinstance(wrapper, LoraLayer) else wrapper.modules_to_save[name]
        dropped = set(wrapper.modules()) - set(inner.modules())
        _require_trainable(path, wrapper, dropped - {getattr(wrapper, "original_module", None)})
        stock.set_submodule(path, inner)
    if base is not model and hooks_of(model):
        raise InputError("There is a hook on the model, which the trainer would not run. Remove it.")
    possible, encoders = projections(stock, shape := describe(stock)), {param.name for param in shape.encoders}
    for path, wrapper in wrappers.items():
        if isinstance(wrapper, ModulesToSaveWrapper) or f"{path}.weight" in encoders:  # Text skips the encoders.
            continue
        if path not in possible or type(wrapper) is not Linear:
            raise InputError(
                f"target_modules has {path}, where the trainer cannot train an adapter. Target the projections of "
                "attention, of MLPs and of experts, and put the embedding or the head in modules_to_save."
            )
        if wrapper.lora_variant:
            raise InputError(f"init_lora_weights={config.init_lora_weights!r} changes more than LoRA's start. Drop it.")
        if (dropout := getattr(wrapper.lora_dropout[name], "p", 0.0)) == 1:
            raise InputError("lora_dropout is 1, so the adapters would not train. Use less.")
        attach(possible[path], wrapper.lora_A[name].weight, wrapper.lora_B[name].weight, wrapper.scaling[name], dropout)
    routed = routed_matrices(stock, shape)
    for path, wrapper in of_experts:
        if (target := (stock.get_submodule(path), wrapper.parameter_name)) not in routed:
            raise InputError(
                f"target_parameters has {path}.{target[1]}, where the trainer cannot train an adapter. It can on the "
                "routed experts' matrices of a built-in family."
            )
        originals = tuple(getattr(wrapper, factor)[name].weight for factor in FACTORS)
        a, b = (by_expert(*each, wrapper.num_experts) for each in zip(FACTORS, originals, strict=True))
        attach_to_experts(*target, ExpertAdapter(a, b, wrapper.scaling[name], originals))
    return stock


def _unwrap_token_rows(stock: Any, path: str, wrapper: Any, name: str) -> None:
    adapter = wrapper.token_adapter
    inner, ids = adapter.base_layer, adapter.token_indices[name]
    stock.set_submodule(path, inner)
    _require_trainable(path, adapter, [wrapper, adapter])
    is_end = inner in (stock.get_input_embeddings(), stock.get_output_embeddings())
    if not is_end or inner.weight.requires_grad or not 0 < len(ids) == len(set(ids)) or min(ids) < 0:
        raise InputError(
            f"The trainer cannot train the trainable_token_indices of {path}. Give distinct ids, for the input "
            "embedding or the head, and leave the rest of that matrix frozen."
        )
    attach_rows(inner, adapter.trainable_tokens_delta[name], ids)


def _require_trainable(path: str, adapter: Any, dropped: Iterable[Any]) -> None:
    """Refuses an adapter that is switched off, or has a hook on one of the modules that the conversion drops."""
    if adapter.disable_adapters or adapter.merged_adapters:
        raise InputError(f"The adapter of {path} is disabled or merged, so it would not train. Undo that.")
    if any(map(hooks_of, dropped)):
        raise InputError(f"There is a hook on the adapter of {path}, which the trainer would not run. Remove it.")


def require_understood(config: Any) -> None:
    if config.peft_type != "LORA":
        raise InputError(f"The model has a {type(config).__name__}. Of peft's methods, the trainer has only LoRA.")
    for field in fields(config):
        default = field.default if field.default_factory is MISSING else field.default_factory()
        value = getattr(config, field.name)
        unset = value == default or (default is None and value in ([], set()))
        if not (unset or field.name in UNDERSTOOD):
            raise InputError(f"The trainer cannot train LoRA with {field.name}={value!r:.60}. Leave that option out.")
