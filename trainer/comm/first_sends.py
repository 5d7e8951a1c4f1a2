"""NCCL connects two ranks at their first send, and in a training run it waits for that only for a limited time."""

from collections.abc import Iterable

import torch
import torch.distributed as dist

from trainer.comm.groups import Messages


def first_sends(pairs: Iterable[tuple[int, int]], device: torch.device) -> tuple[Messages, Messages]:
    """Returns this rank's sends and receives of one number for each pair of a source and a target.

    Exchange them while the ranks are in step, before any work that may keep one of them for long.
    """
    rank, ordered = dist.get_rank(), sorted({(source, target) for source, target in pairs if source != target})
    sends = [(target, torch.zeros(1, device=device)) for source, target in ordered if source == rank]
    return sends, [(source, torch.zeros(1, device=device)) for source, target in ordered if target == rank]
