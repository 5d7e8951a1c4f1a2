"""Checks that every rank was given the same model, plan, batch and learning rates.

The first rank to make a call leaves a digest in the process group's store, and the others compare theirs with it on
the host. One that differs votes so in the step's last sum, which adds no wait for the device. The reduction alone
would not do: batches of different shapes make different collectives, and would never get as far as that sum.
"""

import json
import secrets
import zlib
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from trainer.batch import Batch, read_batch
from trainer.blocks.fusion import check_compiler
from trainer.comm.world import DTYPES, Precision, has_bf16
from trainer.data.packing import IGNORED
from trainer.errors import InputError
from trainer.layout.shape import ModelShape
from trainer.layout.shards import Layout
from trainer.models.weights import derive_seed
from trainer.plan import Plan
from trainer.private.pytorch import default_store

SAME_BATCH = "Give every rank the whole global batch. With a DistributedSampler, pass local=True."


def alike(values: Sequence[object | None], device: torch.device) -> list[bool]:
    """Says for each value whether it is the same on all ranks where it is not None."""
    hashes = [None if value is None else derive_seed(value) for value in values]
    rows = [[-(2**62) if each is None else sign * each for each in hashes] for sign in (1, -1)]
    extremes = torch.tensor(rows, device=device)
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    return [high + low <= 0 for high, low in zip(*extremes.tolist(), strict=True)]


def agreed_dtype(precision: Precision | None, device: torch.device) -> torch.dtype:
    """Returns the dtype of compute. It is fp32 on every rank if any has a GPU that cannot train in bf16."""
    able = alike([has_bf16(device)], device)[0] and has_bf16(device)
    if precision == "bf16" and not able:
        raise InputError(
            "precision is 'bf16', but a rank's GPU is older than Ampere (compute capability 8.0). Use 'fp32', or "
            "leave precision out."
        )
    return DTYPES[precision or ("bf16" if able and device.type == "cuda" else "fp32")]


def check_world(plan: Plan, layout: Layout, device: torch.device, **arguments: object) -> None:
    if plan.world_size != dist.get_world_size():
        raise InputError(
            f"{plan.origin}: is for {plan.world_size} ranks, but this world has {dist.get_world_size()}. "
            f"Launch {plan.world_size}, or tune a plan for {dist.get_world_size()}."
        )
    if plan.compile:
        check_compiler(device.type, 'remove "compile" from the plan')
    mine = {"models": layout.shape, "plans": (layout.groups, layout.options, layout.step, layout.shares, layout.widths)}
    mine |= arguments
    for name, same in zip(mine, alike([repr(value) for value in mine.values()], device), strict=True):
        if not same:
            raise InputError(f"The ranks were given different {name.replace('_', ' ')}. Give every rank the same.")


class Agreement:
    def __init__(self, device: torch.device) -> None:
        self._store, self._rank = default_store(), dist.get_rank()
        nonce = torch.tensor([secrets.randbits(62)], device=device)  # The store outlives a trainer.
        dist.all_reduce(nonce, dist.ReduceOp.MAX)
        self._keys = (f"tp-autotune/{name}/{call}" for name in nonce.tolist() for call in count())
        self._key, self._outlined = "", False

    def read(self, batch: Mapping[str, Any] | Batch, shape: ModelShape, rates: list[float]) -> tuple[Batch, bool]:
        """Returns the batch to run, and this rank's vote. A rank that differs runs a blank one of the others' shape."""
        self._key = next(self._keys)
        mine: dict[str, Any] = {"rank": self._rank, "rates": repr(rates)}
        try:
            whole = read_batch(batch, shape)
            mine |= {"size": list(whole.ids.shape), "digest": _digest(whole), "plain": whole.is_plain}
        except InputError as error:
            mine["fault"] = str(error)
        first = json.loads(self._store.compare_set(self._key, "", json.dumps(mine)))
        if "fault" in first:
            raise InputError(mine.get("fault") or f"On rank {first['rank']}: {first['fault']}")
        if first["rank"] == self._rank and not first["plain"]:
            self._store.set(f"{self._key}/outline", _outline(whole))
        self._outlined = not first["plain"]
        if not (difference := _difference(mine, first)):
            return whole, False
        self._store.set(f"{self._key}/differs", difference)
        return _blank(first["size"], None if first["plain"] else self._store.get(f"{self._key}/outline")), True

    def settle(self, voted: bool) -> None:
        """Raises if a rank differed. Call it after the step's sum, when every rank has read the digest."""
        if voted and self._store.check([f"{self._key}/differs"]):
            raise InputError(self._store.get(f"{self._key}/differs").decode())
        if self._rank == 0:
            for suffix in ("", "/outline")[: 1 + self._outlined]:
                self._store.delete_key(self._key + suffix)


def _outline(batch: Batch) -> bytes:
    """Packs all that a step's collectives depend on: where the documents, the padding and the labels are."""
    marks = torch.stack([batch.starts, batch.real, batch.scored])
    return bytes([batch.mask is not None]) + zlib.compress(np.packbits(marks.numpy()).data, 1)


def _blank(size: list[int], outline: bytes | None) -> Batch:
    ids = torch.zeros(size, dtype=torch.long)
    if outline is None:
        return Batch(ids, ids)
    bits = np.unpackbits(np.frombuffer(zlib.decompress(outline[1:]), np.uint8), count=3 * ids.numel())
    starts, real, scored = torch.from_numpy(bits).bool().view(3, *size)
    given = {"mask": real.long()} if outline[0] else {"padding": ~real}
    return Batch(ids, ids.masked_fill(~scored, IGNORED), positions=ids, begins=starts, **given)


def _digest(batch: Batch) -> int:
    digest = 0
    for tensor in (batch.ids, batch.targets, batch.mask, batch.positions, batch.padding):
        if tensor is not None:
            digest = zlib.crc32(tensor.long().contiguous().numpy().data, digest)
    return digest


def _difference(mine: dict[str, Any], first: dict[str, Any]) -> str | None:
    if "fault" in mine:
        return f"On rank {mine['rank']}: {mine['fault']}"
    low, high = sorted((mine, first), key=lambda each: each["rank"])
    ranks = f"Ranks {low['rank']} and {high['rank']}"
    if mine["size"] != first["size"]:
        return f"{ranks} were given different batches, of {tuple(low['size'])} and {tuple(high['size'])}. {SAME_BATCH}"
    if mine["digest"] != first["digest"]:
        return f"{ranks} were given different batches. {SAME_BATCH}"
    if mine["rates"] != first["rates"]:
        return (
            f"{ranks} have different learning rates, {low['rates']} and {high['rates']}. "
            "Step the scheduler on every rank, with the same values."
        )
    return None
