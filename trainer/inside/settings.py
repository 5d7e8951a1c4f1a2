"""Reads a stock trainer's settings, and refuses by name those that a plan cannot honour."""

import os
import re
from typing import Any

import torch

from trainer.comm.world import Precision
from trainer.errors import InputError

SHARDS = "The plan shards the model in its place."
LOGITS = "It needs the full logits, which no rank has."
KERNELS = "The plan chooses the kernels."
ARGUMENTS = {
    "deepspeed": SHARDS,
    "fsdp": SHARDS,
    "parallelism_config": SHARDS,
    "fp16": "The trainer has no loss scaling. It trains in bf16 or in fp32.",
    "fp16_full_eval": "An evaluation has the training's precision.",
    "bf16_full_eval": "An evaluation has the training's precision.",
    "label_smoothing_factor": LOGITS,
    "use_liger_kernel": KERNELS,
    "cast_lm_head_to_fp32": KERNELS,
    "neftune_noise_alpha": "The trainer has its own embedding lookup, which adds no noise.",
    "auto_find_batch_size": "The plan's micro-batches decide how much memory a step takes.",
    "enable_jit_checkpoint": "All ranks must save at the same step.",
    "sync_ref_model": "The sharded reference model keeps its weights.",
    "entropy_coef": "The entropy has no gradient here.",
    "use_adaptive_entropy": "The entropy has no gradient here.",
    "use_transformers_continuous_batching": "It casts the model's weights in place.",
}
FUNCTIONS = "compute_loss_func", "compute_metrics", "preprocess_logits_for_metrics"
REPLACED = "_clip_grad_norm", "_get_grad_norm", "_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler"
WHOLE_LAYERS = re.compile("lomo|galore|apollo|layerwise")


def refusal(name: str, reason: str) -> InputError:
    return InputError(f"with_plan cannot honour {name}. {reason} Leave it out.")


def check_training_arguments(args: Any) -> None:
    for name, reason in ARGUMENTS.items():
        if getattr(args, name, None):
            raise refusal(name, reason)
    if WHOLE_LAYERS.search(optimizer := getattr(args.optim, "value", args.optim)):
        raise refusal(f"optim={optimizer!r}", "It needs whole matrices.")


def check_class(stock: type) -> None:
    for name in REPLACED:
        if not getattr(stock, name).__module__.startswith(("transformers.", "trl.", "trainer.inside.")):
            raise refusal(f"{stock.__name__}.{name}", "The plan has its own in that place.")


def check_launch(accelerator: Any, args: Any) -> None:
    """`accelerate launch` may have set what the script did not."""
    if (kind := accelerator.distributed_type.value) not in ("NO", "MULTI_CPU", "MULTI_GPU"):
        raise refusal(f"accelerate's distributed_type {kind}", SHARDS)
    if accelerator.parallelism_config:
        raise refusal("accelerate's parallelism_config", SHARDS)
    if accelerator.mixed_precision not in ("no", "bf16"):
        raise refusal(f"accelerate's mixed_precision {accelerator.mixed_precision}", ARGUMENTS["fp16"])
    if args.n_gpu > 1:
        raise InputError(f"This one process sees {args.n_gpu} GPUs. Start one for each with torchrun or accelerate.")
    if int(os.environ.get("WORLD_SIZE", 1)) > accelerator.num_processes:
        raise InputError("Each launched process would train alone. On ranks with no GPU, set use_cpu=True.")


def check_functions(trainer: Any) -> None:
    for name in FUNCTIONS:
        if getattr(trainer, name) is not None:
            raise refusal(name, LOGITS)


def precision_of(trainer: Any) -> Precision:
    return "bf16" if trainer.accelerator.mixed_precision == "bf16" or trainer.model.dtype == torch.bfloat16 else "fp32"
