"""The trainers that a plan is raced against. Each trains the stock model with fused AdamW and clipping at 1.

A builder takes the model and returns its step: a function from the global batch to the loss.
These are for Llama, Qwen3 MoE and Qwen3.5 MoE.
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
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module
from transformers import AttentionInterface

from benchmarks.peers.layers import shard_layer, sum_inputs_once
from trainer.engine.engine import fused_adamw

Step = Callable[[Tensor], float]


def _autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")


def _mesh(model: Any) -> DeviceMesh:
    return DeviceMesh.from_group(dist.group.WORLD, model.device.type)


def update(optimizer: torch.optim.Optimizer) -> None:
    """clip_grad_norm_ and fused AdamW each refuse a mix of meshes, or DTensors with tensors, so those are grouped."""
    groups = [group["params"] for group in optimizer.param_groups]
    norms = (nn.utils.get_total_norm([param.grad for param in params], foreach=True) for params in groups)
    norm = torch.stack(
        [n.to(n.device_mesh.device_type).full_tensor().to(n.device) if isinstance(n, DTensor) else n for n in norms]
    ).norm()
    if norm.device.type == "cuda" or norm > 1:
        for params in groups:
            grads = [p.grad.to_local() if isinstance(p.grad, DTensor) else p.grad for p in params]
            torch._foreach_mul_(grads, (1 / (norm + 1e-6)).clamp(max=1))
    optimizer.step()
    optimizer.zero_grad()


def grouped_adamw(params: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    kinds: dict[DeviceMesh | None, Any] = {}
    for param in params:
        kinds.setdefault(param.device_mesh if isinstance(param, DTensor) else None, []).append(param)
    return fused_adamw([{"params": group} for group in kinds.values()])


def _backward(wrapped: Any, ids: Tensor, passes: int) -> Tensor:
    """One pass. Returns its part of the loss."""
    with _autocast(ids.device):
        loss = wrapped(ids, labels=ids, use_cache=False).loss / passes
    loss.backward()
    return loss.detach()


def _data_parallel(
    wrapped: Any, device: torch.device, passes: int = 1, accumulating: Any = nullcontext, optimizer: Any = None
) -> Step:
    optimizer = optimizer or grouped_adamw(wrapped.parameters())

    def step(ids: Tensor) -> float:
        total = 0.0
        parts = ids.chunk(dist.get_world_size())[dist.get_rank()].to(device).chunk(passes)
        for part in parts:
            with accumulating() if part is not parts[-1] else nullcontext():
                total += _backward(wrapped, part, len(parts))
        update(optimizer)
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


def fsdp2(model: Any, reshard: bool = False, passes: int = 1, hosts: int = 1, offload: bool = False) -> Step:
    """With several hosts, each has a replica that is sharded inside it."""
    device, mesh = model.device, _mesh(model) if hosts == 1 else _by_host(model, hosts)
    precision = MixedPrecisionPolicy(torch.bfloat16 if device.type == "cuda" else None, torch.float32)
    policies = {"mp_policy": precision} | (
        {"offload_policy": CPUOffloadPolicy(device.type == "cuda")} if offload else {}
    )
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh, reshard_after_forward=reshard, **policies)
    fully_shard(model, mesh=mesh, reshard_after_forward=False, **policies)
    return _data_parallel(model, device, passes, nullcontext if reshard else partial(_silent, model))


@contextmanager
def _silent(sharded: Any) -> Iterator[None]:
    sharded.set_requires_gradient_sync(False)
    sharded.set_reshard_after_backward(False)
    yield
    sharded.set_requires_gradient_sync(True)
    sharded.set_reshard_after_backward(True)


def _backward_by_vocabulary(model: Any, ids: Tensor, mesh: DeviceMesh, passes: int) -> Tensor:
    """One pass of a model whose logits are cut. Returns its part of the loss."""
    targets = nn.functional.pad(ids[:, 1:], (0, 1), value=-100).flatten()
    with _autocast(ids.device):
        logits = model(ids, use_cache=False).logits.flatten(0, 1).float()
    if not isinstance(logits, DTensor):
        width = model.config.vocab_size
        logits = DTensor.from_local(
            logits, mesh, [Shard(1)], shape=torch.Size((len(targets), width)), stride=(width, 1)
        )
    with loss_parallel():
        loss = nn.functional.cross_entropy(logits, targets) / passes
        del logits
        loss.backward()
    return loss.detach().to_local()


def dtensor(model: Any, passes: int = 1, hosts: int = 1) -> Step:
    """With the vocabulary cut, loss_parallel, and one sum of each block's input gradient.

    With several hosts, each has a replica, and each gradient's sum across them starts as soon as the backward has
    made it.
    """
    both = _by_host(model, hosts) if hosts > 1 else None
    device, mesh, config = model.device, both["inside"] if both else _mesh(model), model.config
    for layer in model.model.layers:
        shard_layer(layer, mesh, config.num_key_value_heads)
    ends = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "lm_head": ColwiseParallel(output_layouts=Shard(-1), use_local_output=False),
    }
    parallelize_module(model, mesh, ends, src_data_rank=None)
    if config.tie_word_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight
    optimizer, sums = grouped_adamw(model.parameters()), []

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
            total += _backward_by_vocabulary(model, part, mesh, len(parts))
            while sums:
                sums.pop().wait()
        update(optimizer)
        return float(total)

    return step


def distributed_config(model: Any, passes: int = 1, reshard: bool = False, **fields: Any) -> Step:
    """transformers' own parallelism, with either `tp_size` or `fsdp_size` among the DistributedConfig's fields.

    It cuts a model only as it loads it. Where the plan leaves the logits cut, the loss is loss_parallel's.
    """
    from transformers.distributed import DistributedConfig

    device, recomputes = model.device, model.is_activation_checkpointing
    os.environ["LOCAL_RANK"] = str(device.index or 0)
    config = DistributedConfig(**fields, fsdp_mixed_precision=device.type == "cuda")
    weights = {name: param.detach() for name, param in model.named_parameters()}  # A tied one once, as it is stored.
    start = {"config": model.config, "state_dict": weights, "dtype": torch.float32}
    model = type(model).from_pretrained(None, **start, distributed_config=config).train()
    for param in model.parameters():  # A shard is loaded as a view, which would keep the whole weight alive.
        torch.utils.swap_tensors(param, nn.Parameter(param.detach().clone()))
    if recomputes:
        model.gradient_checkpointing_enable()
    if config.fsdp_size > 1:
        if not reshard:  # An fsdp_plan can say this of the layers, but not of the experts.
            model.set_reshard_after_forward(False)
        return _data_parallel(model, device, passes, nullcontext if reshard else partial(_silent, model))
    optimizer, mesh = grouped_adamw(model.parameters()), model._mesh_manager.get_mesh("tp")
    for layer in model.model.layers:
        sum_inputs_once(layer, mesh)

    backward = partial(_backward_by_vocabulary, mesh=mesh) if model.tp_plan.get("lm_head") == "colwise" else _backward

    def step(ids: Tensor) -> float:
        parts = ids.to(device).chunk(passes)
        total = sum(backward(model, part, passes=len(parts)) for part in parts)
        update(optimizer)
        return float(total)

    return step


def start_deepspeed(device: torch.device) -> Any:
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(DS_ACCELERATOR=device.type, RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size)
    import deepspeed

    deepspeed.init_distributed(dist.get_backend())
    return deepspeed


def deepspeed_engine(model: Any, passes: int, sections: dict[str, Any], mpu: Any = None) -> Any:
    """At ZeRO stage 0. DeepSpeed keeps its groups in globals, so a process has only one kind of engine."""
    config = sections | {
        "train_micro_batch_size_per_gpu": 1,  # It only counts samples with this.
        "gradient_accumulation_steps": passes,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": 0},
        "torch_autocast": {"enabled": model.device.type == "cuda", "dtype": "bfloat16"},
    }
    return start_deepspeed(model.device).initialize(model=model, optimizer=fused_adamw, config=config, mpu=mpu)[0]


def autotp(model: Any, passes: int = 1, vocabulary: bool = False, experts: bool = False, dense: bool = True) -> Step:
    """DeepSpeed's AutoTP, and its AutoEP for the `experts`. Without `dense`, the rest is data parallel."""
    device, size, sections = model.device, dist.get_world_size(), dict[str, Any]()
    if dense:
        sections["tensor_parallel"] = {"autotp_size": size}
    if vocabulary:
        untied = not model.config.tie_word_embeddings
        sections["tensor_parallel"] |= {"vocab_parallel_lm_head": True, "vocab_parallel_embedding": untied}
    if experts:
        sections["expert_parallel"] = {"enabled": True, "autoep_size": size}
    engine = deepspeed_engine(model, passes, sections)

    def step(ids: Tensor) -> float:
        total = 0.0
        for part in (ids if dense else ids.chunk(size)[dist.get_rank()]).to(device).chunk(passes):
            loss = engine(part, labels=part, use_cache=False).loss
            engine.backward(loss)
            engine.step()
            total += loss.detach() / passes
        return float(total)

    return step


def ulysses(model: Any, passes: int = 1) -> Step:
    """DeepSpeed's sequence parallelism: each rank has a piece of every sequence, and in attention some of the heads."""
    device, rank, size = model.device, dist.get_rank(), dist.get_world_size()
    start_deepspeed(device)
    from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

    # It replaces the attention that it is given for the whole process, so it gets sdpa under another name.
    AttentionInterface.register(name := "sdpa_for_ulysses", AttentionInterface()["sdpa"])
    model.config._attn_implementation, engine = name, None

    def step(ids: Tensor) -> float:
        nonlocal engine
        total, parts = 0.0, ids.to(device).chunk(passes)
        if engine is None:  # It must be told the rows of a pass.
            mpu = UlyssesSPAttentionHF.register_with_transformers(model, name, size, len(parts[0]))
            engine = deepspeed_engine(model, len(parts), {"sequence_parallel_size": size}, mpu)
        for part in parts:
            positions = torch.arange(part.shape[1], device=device).expand_as(part)
            whole = (part, positions, nn.functional.pad(part[:, 1:], (0, 1), value=-100))
            mine, positions, targets = (each.chunk(size, 1)[rank].contiguous() for each in whole)
            labels = {"labels": targets, "shift_labels": targets, "num_items_in_batch": part[:, 1:].numel()}
            loss = engine(mine, position_ids=positions, **labels, use_cache=False).loss
            engine.backward(loss)  # The engine sums the ranks' gradients.
            engine.step()
            total += loss.detach() * size / len(parts)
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
