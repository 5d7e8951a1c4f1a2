"""The other trainers, on packed documents. Each builder takes the stock model and returns its step.

On the CPU, transformers gives packed rows a mask of the whole row, where a GPU's flash attention would pass over the
other documents. So every peer gets a kernel that does the same here.
"""

import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from benchmarks.documents.lengths import Packed
from benchmarks.peers.trainers import deepspeed_engine, grouped_adamw, start_deepspeed, update

Step = Callable[[Packed], float]


def _by_document(module: Any, *inputs: Any, position_ids: Tensor, scaling: float, **_: Any) -> tuple[Tensor, None]:
    starts = (position_ids.flatten() == 0).nonzero()[:, 0]
    lengths = starts.diff(append=torch.tensor([position_ids.numel()])).tolist()
    documents = zip(*(each[0].transpose(0, 1).split(lengths) for each in inputs[:3]), strict=True)
    in_heads = ([each.transpose(0, 1)[None] for each in document] for document in documents)
    outputs = (scaled_dot_product_attention(*each, is_causal=True, scale=scaling, enable_gqa=True) for each in in_heads)
    return torch.cat([each.transpose(1, 2) for each in outputs], 1), None


def _with_kernel(model: Any, name: str = "by_document") -> Any:
    AttentionInterface.register(name, _by_document)
    model.config._attn_implementation = name
    return model


def _own_rows(batch: Packed) -> Packed:
    return {key: value.chunk(dist.get_world_size())[dist.get_rank()].reshape(1, -1) for key, value in batch.items()}


def _labels(batch: Packed) -> int:
    return int((batch["labels"] != -100).sum())


def fsdp2(model: Any) -> Step:
    for module in (*_with_kernel(model).model.layers, model):
        fully_shard(module, reshard_after_forward=False)
    optimizer = grouped_adamw(model.parameters())

    def step(batch: Packed) -> float:
        share = _labels(batch) / dist.get_world_size()
        (loss := model(**_own_rows(batch), num_items_in_batch=share, use_cache=False).loss).backward()
        update(optimizer)
        return loss.item()

    return step


def trl(model: Any) -> Step:
    """This is SFTTrainer's own step under DDP, on rows that are packed already."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    import datasets
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    options = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "report_to": "none"}
    options |= {"ddp_find_unused_parameters": False, "ddp_broadcast_buffers": False}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0}, "a")), eos_token="a")
    rows = datasets.Dataset.from_dict({"input_ids": [[0, 0]]})
    with tempfile.TemporaryDirectory() as scratch:
        trainer = SFTTrainer(model, SFTConfig(scratch, **options), train_dataset=rows, processing_class=tokenizer)
    wrapped, optimizer = trainer.accelerator.prepare(_with_kernel(model)), grouped_adamw(model.parameters())
    trainer.current_gradient_accumulation_steps = 1

    def step(batch: Packed) -> float:
        loss = trainer.training_step(wrapped, _own_rows(batch), torch.tensor(_labels(batch)))
        update(optimizer)
        return loss.item()

    return step


def ulysses(model: Any) -> Step:
    """All ranks share each step's rows, which lie end to end."""
    rank, size = dist.get_rank(), dist.get_world_size()
    start_deepspeed(model.device)
    from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

    name = "by_document_for_ulysses"  # It replaces the kernel that it is given for the whole process.
    mpu = UlyssesSPAttentionHF.register_with_transformers(_with_kernel(model, name), name, size, 1)
    engine = deepspeed_engine(model, 1, {"sequence_parallel_size": size}, mpu)

    def step(batch: Packed) -> float:
        whole = batch["input_ids"], batch["position_ids"], pad(batch["labels"][:, 1:], (0, 1), value=-100)
        ids, positions, targets = (each.reshape(1, -1).chunk(size, 1)[rank].contiguous() for each in whole)
        labels = {"labels": targets, "shift_labels": targets, "num_items_in_batch": _labels(batch)}
        engine.backward(loss := engine(ids, position_ids=positions, **labels, use_cache=False).loss)
        engine.step()
        return loss.item() * size

    return step
