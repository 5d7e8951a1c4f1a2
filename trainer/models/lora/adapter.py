"""Writes a run's adapters in peft's format, for the class that was trained."""

from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from trainer.models.configs import is_own_code
from trainer.models.lora.experts import FUSED, SUFFIX
from trainer.models.lora.peft_form import ADAPTER_WEIGHTS, as_in_peft, stored_key
from trainer.models.lora.projections import Adapted, AdaptedConv1D
from trainer.models.lora.token_rows import ROWS
from trainer.models.parts import pattern_of
from trainer.models.source import ModelSource


def adapter_config(source: ModelSource) -> Any:
    from peft import LoraConfig

    assert source.lora and source.lora.alpha and source.lora.targets
    modules, kind = dict(source.skeleton().named_modules()), source.model_class
    adapted = [path for path, module in modules.items() if isinstance(module, Adapted)]
    named = [path for path in modules if path.rpartition(".")[2] in source.lora.targets]
    # For its task type, peft would load another class or none: Qwen3.5's text model, say, whose names differ.
    usual = is_own_code(kind) or MODEL_FOR_CAUSAL_LM_MAPPING.get(type(source.config), None) is kind
    rows = {param.name.removesuffix(f".{ROWS}"): list(param.token_ids) for param in source.shape.adapters}
    # These are the ranks of the experts' matrices, by the last two parts of their names.
    ranks = {
        ".".join(param.name.removesuffix(f"{SUFFIX}.lora_A").split(".")[-2:]): param.shape[1]
        for param in source.shape.adapters
        if param.name.endswith(f"{SUFFIX}.lora_A")
    }
    doubled = [rf".*\.{FUSED}"] * any(rank != source.lora.rank for rank in ranks.values())
    names = sorted({path.rpartition(".")[2] for path in adapted})
    return LoraConfig(
        task_type="CAUSAL_LM" if usual else None,
        auto_mapping=None if usual else {"base_model_class": kind.__name__, "parent_library": kind.__module__},
        base_model_name_or_path=source.name if source.folder else None,
        revision=source.revision,
        r=source.lora.rank,
        lora_alpha=source.lora.alpha,  # type: ignore[arg-type]
        # Whole paths keep the adapters off an encoder's projections, and make peft refuse a class with other names.
        target_modules=names if (usual and named == adapted) or not names else "|".join(_patterns(adapted, named)),
        target_parameters=sorted(ranks) or None,
        rank_pattern=dict.fromkeys(doubled, 2 * source.lora.rank),
        alpha_pattern=dict.fromkeys(doubled, 2 * source.lora.alpha),
        lora_dropout=0.0 if ranks else source.lora_dropout,  # peft refuses any on experts.
        trainable_token_indices={path: ids for path, ids in rows.items() if ids} or None,
        fan_in_fan_out=any(isinstance(module, AdaptedConv1D) for module in modules.values()),
        inference_mode=True,
    )


def _patterns(adapted: list[str], named: list[str]) -> list[str]:
    """Returns regular expressions that match the `adapted` paths, and no other of those `named` like them."""
    others = set(map(pattern_of, set(named) - set(adapted)))
    general = (path if pattern_of(path) in others else pattern_of(path) for path in adapted)
    return sorted({path.replace(".", r"\.").replace("*", r"\d+") for path in general})


def write_adapter(weights: dict[str, Tensor], folder: Path, quantize: str | None) -> None:
    tensors = {stored_key(name, weights): as_in_peft(name, weight) for name, weight in weights.items()}
    save_file(tensors, folder / ADAPTER_WEIGHTS, {"format": "pt"} | ({"quantize": quantize} if quantize else {}))
