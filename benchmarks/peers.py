"""The trainers that a plan is raced against. Each trains the stock model with fused AdamW and clipping at 1.

A builder takes the model and returns its step: a function from the global batch to the loss. These are for Llama.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)

from trainer.step import fused_adamw

Step = Callable[[Tensor], float]


def _autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")


def _mesh(model: Any) -> DeviceMesh:
    return DeviceMesh.from_group(dist.group.WORLD, model.device.type)


def _update(optimizer: torch.optim.Optimizer) -> None:
    """clip_grad_norm_ and fused AdamW each refuse a mix of DTensors and tensors, so those are in separate groups."""
    groups = [group["params"] for group in optimizer.param_groups]
    norms = (nn.utils.get_total_norm([param.grad for param in params], foreach=True) for params in groups)
    norm = torch.stack([n.full_tensor() if isinstance(n, DTensor) else n for n in norms]).norm()
    if norm.device.type == "cuda" or norm > 1:
        for params in groups:
            grads = [p.grad.to_local() if isinstance(p.grad, DTensor) else p.grad for p in params]
            torch._foreach_mul_(grads, (1 / (norm + 1e-6)).clamp(max=1))
    optimizer.step()
    optimizer.zero_grad()


def _optimizer(params: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    kinds: dict[bool, Any] = {}
    for param in params:
        kinds.setdefault(isinstance(param, DTensor), []).append(param)
    return fused_adamw([{"params": group} for group in kinds.values()])


def _data_parallel(
    wrapped: Any, device: torch.device, passes: int = 1, accumulating: Any = nullcontext, optimizer: Any = None
) -> Step:
    optimizer = optimizer or _optimizer(wrapped.parameters())

    def step(ids: Tensor) -> float:
        total = 0.0
        parts = ids.chunk(dist.get_world_size())[dist.get_rank()].to(device).chunk(passes)
        for part in parts:
            with accumulating() if part is not parts[-1] else nullcontext():
                with _autocast(device):
                    loss = wrapped(part, labels=part, use_cache=False).loss / len(parts)
                loss.backward()
            total += loss.detach()
        _update(optimizer)
        return float(total)

    return step


def stock(model: Any, passes: int = 1) -> Step:
    """A plain loop, for one rank."""
    return _data_parallel(model, model.device, passes)


def ddp(model: Any, bucket_mib: int = 25, zero: bool = False, passes: int = 1) -> Step:
    options = {"gradient_as_bucket_view": True, "init_sync": False}
    wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=bucket_mib, **options)
    adamw = {"lr": 1e-4, "weight_decay": 0.0, "fused": True}
    optimizer = ZeroRedundancyOptimizer(list(model.parameters()), torch.optim.AdamW, **adamw) if zero else None
    return _data_parallel(wrapped, model.device, passes, wrapped.no_sync, optimizer)


def _by_host(model: Any, hosts: int) -> DeviceMesh:
    return init_device_mesh(
        model.device.type, (hosts, dist.get_world_size() // hosts), mesh_dim_names=("across", "inside")
    )


def fsdp2(model: Any, reshard: bool = False, passes: int = 1, hosts: int = 1) -> Step:
    """With several hosts, each has a replica that is sharded inside it."""
    device, mesh = model.device, _mesh(model) if hosts == 1 else _by_host(model, hosts)
    precision = MixedPrecisionPolicy(torch.bfloat16 if device.type == "cuda" else None, torch.float32)
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh, reshard_after_forward=reshard, mp_policy=precision)
    fully_shard(model, mesh=mesh, reshard_after_forward=False, mp_policy=precision)

    @contextmanager
    def silent() -> Iterator[None]:
        model.set_requires_gradient_sync(False)
        model.set_reshard_after_backward(False)
        yield
        model.set_requires_gradient_sync(True)
        model.set_reshard_after_backward(True)

    return _data_parallel(model, device, passes, nullcontext if reshard else silent)


def dtensor(model: Any, passes: int = 1, hosts: int = 1) -> Step:
    """With the vocabulary cut, loss_parallel, and one sum of each block's input gradient.

    DTensor cannot cut heads that do not divide, so such an attention stays whole. With several hosts, each has a
    replica, and each gradient's sum across them starts as soon as the backward has made it.
    """
    both = _by_host(model, hosts) if hosts > 1 else None
    device, mesh, config = model.device, both["inside"] if both else _mesh(model), model.config
    whole = {"input_layouts": Replicate(), "desired_input_layouts": Replicate()}
    styles = {"mlp": PrepareModuleInput(**whole), "mlp.down_proj": RowwiseParallel()}
    styles |= {f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
    if config.num_key_value_heads % mesh.size() == 0:
        styles["self_attn"] = PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": Replicate()},
            desired_input_kwarg_layouts={"hidden_states": Replicate()},
        )
        styles |= {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
        styles["self_attn.o_proj"] = RowwiseParallel()
    for layer in model.model.layers:
        parallelize_module(layer, mesh, styles, src_data_rank=None)
    ends = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "lm_head": ColwiseParallel(output_layouts=Shard(-1), use_local_output=False),
    }
    parallelize_module(model, mesh, ends, src_data_rank=None)
    if config.tie_word_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight
    optimizer, sums = _optimizer(model.parameters()), []

    @torch.no_grad()
    def start_sum(param: Tensor) -> None:
        grad = param.grad.to_local() if isinstance(param.grad, DTensor) else param.grad
        sums.append(dist.all_reduce(grad.div_(hosts), group=both.get_group("across"), async_op=True))

    for param in model.parameters() if both else ():
        param.register_post_accumulate_grad_hook(start_sum)

    def step(ids: Tensor) -> float:
        ids = ids.chunk(hosts)[both.get_local_rank("across")] if both else ids
        total, parts = 0.0, ids.to(device).chunk(passes)
        for part in parts:
            targets = nn.functional.pad(part[:, 1:], (0, 1), value=-100)
            with _autocast(device):
                logits = model(part, use_cache=False).logits
            with loss_parallel():
                loss = nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten()) / len(parts)
                del logits
                loss.backward()
            total += loss.detach().to_local()
            while sums:
                sums.pop().wait()
        _update(optimizer)
        return float(total)

    return step


def autotp(model: Any, passes: int = 1) -> Step:
    """DeepSpeed's AutoTP, at ZeRO stage 0."""
    device, size = model.device, dist.get_world_size()
    os.environ.update(
        DS_ACCELERATOR=device.type, RANK=str(dist.get_rank()), LOCAL_RANK=str(dist.get_rank()), WORLD_SIZE=str(size)
    )
    import deepspeed

    deepspeed.init_distributed(dist.get_backend())
    config = {
        "train_micro_batch_size_per_gpu": 1,  # It only counts samples with this.
        "gradient_accumulation_steps": passes,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": 0},
        "tensor_parallel": {"autotp_size": size},
        "torch_autocast": {"enabled": device.type == "cuda", "dtype": "bfloat16"},
    }
    engine = deepspeed.initialize(model=model, optimizer=fused_adamw, config=config)[0]

    def step(ids: Tensor) -> float:
        total = 0.0
        for part in ids.to(device).chunk(passes):
            loss = engine(part, labels=part, use_cache=False).loss
            engine.backward(loss)
            engine.step()
            total += loss.detach() / passes
        return float(total)

    return step


def recomputing(build: Callable[..., Step], model: Any, passes: int = 1) -> Step:
    model.gradient_checkpointing_enable()
    return build(model, passes=passes)


def compiled(build: Callable[..., Step], model: Any) -> Step:
    for layer in model.model.layers:
        layer.compile()
    model.loss_function = torch.compile(model.loss_function)
    return build(model)


def settings(limited: bool) -> dict[str, dict[str, Callable[[Any], Step]]]:
    """Each peer's settings, of which it races with its fastest. Under a memory limit there are more."""
    peers: dict[str, dict[str, Any]] = {
        "DTensor TP": {"plain": dtensor},
        "AutoTP": {"plain": autotp},
        "DDP": {"25 MiB buckets": ddp, "8 MiB buckets": partial(ddp, bucket_mib=8)},
        "FSDP2": {"no resharding": fsdp2},
    }
    if limited:
        peers["FSDP2"]["resharding"] = partial(fsdp2, reshard=True)
        peers["DDP"]["ZeRO-1"] = partial(ddp, zero=True)
        for ways, build in zip(peers.values(), (dtensor, autotp, ddp, fsdp2), strict=True):
            ways["recomputing"] = partial(recomputing, build)
    return peers
