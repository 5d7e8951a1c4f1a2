"""The workers' checks for silent corruption: equal copies of the state, and a step that other ranks repeat."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from trainer.checkpoint.state import ParamState
from trainer.comm.groups import Transport
from trainer.comm.world import gathered
from trainer.engine.engine import Engine
from trainer.layout.ranges import local_offset, pieces
from trainer.layout.shards import Layout
from trainer.layout.tokens import micro_batch_rows
from trainer.models.weights import derive_seed
from trainer.run.worker.adamw import sample_update
from trainer.units import counted

PRIME = 2**31 - 1
ROUNDING = ""  # Stands for a parameter that every rank has.
MOST_TRACED = 8  # Of the parameters that differ.
SKETCHED = 1024  # Elements of a gradient for each number that an audit keeps.
AUDIT_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1}  # Of the gradient's norm.
SOFTMAX_ROUNDING = 1e-4  # Over the loss, it adds to those: near a loss of 0, a gradient is 1 less a probability near 1.

Part = tuple[ParamState, tuple[range, ...]]  # With the spans that its tensors have.


@dataclass(frozen=True)
class Finding:
    what: str
    suspects: tuple[int, ...] = ()  # The ranks, if not all, among which the fault is.


UNALIKE = Finding("the ranks' devices round AdamW's update in different ways")


def _checksum(tensor: Tensor, device: torch.device) -> Tensor:
    """Sums the bit patterns, and wraps around. That is exact, so the order of the elements does not matter."""
    bits = {4: torch.int32, 2: torch.int16, 1: torch.uint8}[tensor.element_size()]
    return tensor.view(bits).sum(dtype=bits).to(device, torch.int64)


def _kind(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()


def _judge_samples(digest: int, device: torch.device) -> Finding:
    """Explains sample updates that differ. Only devices of different kinds have an excuse."""
    suspects = find_suspects(gathered({(_kind(device), range(1)): digest}))
    return Finding("devices of one kind made different sample updates", suspects) if suspects else UNALIKE


def compare_copies(
    parts: Iterable[Part], layout: Layout, ranks: Sequence[int | None], transport: Transport, device: torch.device
) -> Finding | None:
    """Every rank calls it, and gets the same result. `ranks` has each one's rank under `layout`."""
    rank = dist.get_rank()

    @cache
    def shared(first: str) -> list[tuple[range, tuple[int, ...]]]:
        found = pieces(layout.owners_among(first, ranks))
        return [(span, holders) for span, holders in found if holders[1:] and rank in holders]

    places, sums = [(ROUNDING, range(1), tuple(range(len(ranks))))], [_checksum(sample_update(device), device)[None]]
    for kept, spans in parts:
        for span, holders in shared(layout.first_alike[name := kept.param.name]):
            if any(span.start in own for own in spans):
                part = kept.param.dim, local_offset(spans, span), len(span)
                views = [tensor.narrow(*part) for _, tensor in sorted(kept.slots.items())]
                places.append((name, span, holders))
                sums.append(torch.stack([_checksum(view, device) for view in (*views, *kept.others.values())]))
    on_host = torch.cat(sums).cpu().split(list(map(len, sums)))
    digests = {place: derive_seed(place[1], own.tolist()) % PRIME for place, own in zip(places, on_host, strict=True)}

    # A piece's first holder takes away what the others add, so equal copies leave nothing in their parameter's sum.
    terms = dict.fromkeys([ROUNDING, *layout.params], 0)
    for (name, _, holders), digest in digests.items():
        terms[name] = (terms[name] + digest * (1 - len(holders) * (rank == holders[0]))) % PRIME
    totals = torch.tensor(list(terms.values()), device=device)
    transport.wait(transport.launch(dist.all_reduce, totals, group=None))
    differing = [name for name, total in zip(terms, totals.tolist(), strict=True) if total % PRIME]
    if not differing or differing[0] == ROUNDING:
        return _judge_samples(digests[places[0]], device) if differing else None
    traced = {place[:2]: digest for place, digest in digests.items() if place[0] in differing[:MOST_TRACED]}
    more = f" and of {counted(len(differing) - 1, 'more parameter')}" if differing[1:] else ""
    return Finding(f"the copies of the state of {differing[0]}{more} differ", find_suspects(gathered(traced)))


def find_suspects(digests: Sequence[dict[tuple[str, range], int]]) -> tuple[int, ...]:
    """A piece's digests point at the ranks that a majority outvotes, or with no majority at all of its holders."""
    by_piece: dict[object, dict[int, int]] = defaultdict(dict)
    for rank, own in enumerate(digests):
        for piece, digest in own.items():
            by_piece[piece][rank] = digest
    doubted = []
    for votes in by_piece.values():
        ((usual, count),) = Counter(votes.values()).most_common(1)
        if count < len(votes):
            doubted.append({rank for rank, digest in votes.items() if digest != usual or 2 * count <= len(votes)})
    return tuple(sorted(set.intersection(*doubted) or set.union(*doubted))) if doubted else ()


def turned_rows(layout: Layout, rows: int) -> tuple[int, ...]:
    """Exchanges the halves of each micro-batch's rows, so that each row goes to another replica."""
    parts = micro_batch_rows(rows, layout.micro_batches)
    return tuple(row for part in parts for row in (*part[len(part) // 2 :], *part[: len(part) // 2]))


def sketch_gradient(engine: Engine) -> Tensor:
    """Sums elements with random signs. That keeps the norm of a difference, in a thousandth of the memory."""
    signs = 2.0 * torch.randint(2, (SKETCHED,), generator=torch.Generator().manual_seed(0)).to(engine.device) - 1
    sums = []
    for flat in (master.grad.view(-1) for master in engine.trained.values() if master.grad is not None):
        body, rest = flat.to(engine.device).split([len(flat) - len(flat) % SKETCHED, len(flat) % SKETCHED])
        sums += [rows.view(-1, SKETCHED) @ signs for rows in (body, pad(rest, (0, SKETCHED - len(rest))))]
    return torch.cat(sums).double()


def compare_gradients(engine: Engine, before: Tensor, loss: float) -> Finding | None:
    """`before` is the sketch of the same step, with its rows turned. If neither is finite, the run has diverged."""
    now = sketch_gradient(engine)
    squares = torch.stack([each.square().sum() for each in (now - before, now, before)])
    error, *sizes = map(math.sqrt, engine.comm.total(squares).tolist())
    tolerance = AUDIT_TOLERANCES[engine.model.dtype] + SOFTMAX_ROUNDING / (abs(loss) + 1e-12)
    if not any(map(math.isfinite, sizes)) or error <= tolerance * max(sizes) < math.inf:
        return None
    share = f"by {error / min(sizes):.2%} of its norm" if math.isfinite(error) and min(sizes) else "wholly"
    return Finding(f"the gradient of step {engine.steps + 1} differed {share} when its rows were on other ranks")
