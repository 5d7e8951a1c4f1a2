"""A recipe for NeMo's Megatron Bridge 0.8, which converts the model's config itself. The rules are Megatron's."""

import json
from typing import Any

from autotune.export import megatron
from autotune.export.architecture import require_stated
from autotune.export.mesh import Mesh, Target

FAMILIES = "llama", "mistral", "qwen2", "qwen3", "qwen3_moe"
RECIPE = """\
import json

import torch
from megatron.bridge import AutoBridge
from megatron.bridge.recipes.common import _pretrain_common
from megatron.bridge.training.config import ConfigContainer
from transformers import AutoConfig

MODEL = {model!a}


def config() -> ConfigContainer:
    cfg = _pretrain_common()
    cfg.model = AutoBridge.from_hf_config(AutoConfig.for_model(**json.loads(MODEL))).get_model_config()
    cfg.model.pipeline_dtype = torch.bfloat16
{settings}
    return cfg


if __name__ == "__main__":
    from megatron.bridge.training.gpt_step import forward_step
    from megatron.bridge.training.pretrain import pretrain

    pretrain(config(), forward_step)
"""


def write(mesh: Mesh) -> tuple[list[str], str]:
    job, source, (rows, notes) = mesh.job, mesh.job.source, megatron.vocabulary(mesh)
    require_stated(source, NEMO.name, megatron.lacking(source, FAMILIES))
    sizes = {"seq_length": job.seq_len, "vocab_size": rows}
    found: dict[str, dict[str, Any]] = {
        "model": megatron.parallelism(mesh) | sizes | megatron.balancing(source),
        "dataset": {"seq_length": job.seq_len},
        "tokenizer": megatron.tokenizer(source) | {"use_tokenizer_vocab_size": False},
        "train": {"global_batch_size": job.global_batch, "micro_batch_size": mesh.rows},
        "optimizer": {"use_distributed_optimizer": mesh.zero > 0},
        "ddp": {
            "use_distributed_optimizer": mesh.zero > 0,
            "overlap_param_gather": mesh.zero > 0,
            "use_megatron_fsdp": mesh.zero == 3,
            "data_parallel_sharding_strategy": "optim_grads_params" if mesh.zero == 3 else "no_shard",
        },
        "checkpoint": {"ckpt_format": "fsdp_dtensor" if mesh.zero == 3 else "torch_dist"},
    }
    settings = "\n".join(f"    cfg.{part}.{key} = {value!a}" for part in found for key, value in found[part].items())
    model = json.dumps(source.config.to_diff_dict() | {"architectures": [source.model_class.__name__]})
    run = f"Run it on {job.world_size} ranks: torchrun ... THIS_FILE. It has mock data until you set cfg.dataset."
    return [*notes, *megatron.differences(mesh), run], RECIPE.format(model=model, settings=settings)


NEMO = Target("Megatron Bridge", megatron.fault, write)
