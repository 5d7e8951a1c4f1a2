"""torch.distributed.pipelining on the stock model's layers, with one rank in each stage."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining

from benchmarks.peers.trainers import Step
from trainer.engine.engine import fused_adamw


class VirtualStage(nn.Module):
    def __init__(self, model: Any, number: int, count: int) -> None:
        super().__init__()
        base, size = model.model, len(model.model.layers) // count
        self.first = base.embed_tokens if number == 0 else nn.Identity()
        self.layers, self.rotary = base.layers[number * size : (number + 1) * size], base.rotary_emb
        self.last = nn.Sequential(base.norm, model.lm_head) if number == count - 1 else nn.Identity()

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = self.first(hidden)
        positions = self.rotary(hidden, torch.arange(hidden.shape[1], device=hidden.device)[None])
        for layer in self.layers:
            hidden = layer(hidden, position_embeddings=positions)
        return self.last(hidden)


def _loss(logits: Tensor, ids: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def torch_pipeline(model: Any, name: str, rounds: int, parts: int) -> Step:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    count = ranks * rounds
    own = [rank, count - 1 - rank] if name == "ZBVZeroBubble" else range(rank, count, ranks)
    modules = nn.ModuleList(VirtualStage(model, number, count) for number in own)
    stages = [pipelining.PipelineStage(each, n, count, model.device) for each, n in zip(modules, own, strict=True)]
    schedule = getattr(pipelining, f"Schedule{name}")(stages if rounds > 1 else stages[0], parts, loss_fn=_loss)
    optimizer = fused_adamw(params := list(modules.parameters()))

    def step(ids: Tensor) -> float:
        losses: list[Tensor] = []
        scoring = {"target": ids.to(model.device), "losses": losses} if count - 1 in own else {}
        schedule.step(*[ids.to(model.device)] * (0 in own), **scoring, return_outputs=False)
        norm = nn.utils.get_total_norm([param.grad for param in params], foreach=True)
        dist.all_reduce(sums := torch.stack([norm**2, sum(losses, torch.zeros_like(norm)).detach() / parts]))
        nn.utils.clip_grads_with_norm_(params, 1.0, sums[0].sqrt(), foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return float(sums[1])

    return step
