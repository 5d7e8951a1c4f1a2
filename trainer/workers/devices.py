"""How many ranks a command starts, and on which kind of device."""

import os
import warnings

from trainer.errors import InputError
from trainer.workers.cluster import Cluster, is_launched

MAX_LOCAL_RANKS = 64


def have_own_devices(world_size: int, device_type: str) -> bool:
    """CPU ranks that share cores slow each other in turns, so their times say nothing of any one of them."""
    return device_type == "cuda" or world_size <= len(os.sched_getaffinity(0))


def local_world(
    nproc: int | None, cluster: Cluster | None = None, asked_by: str = "--nproc"
) -> tuple[tuple[int, ...], str]:
    """Returns the number of ranks to start on each host, and their kind of device. It does not initialise CUDA."""
    import torch

    if cluster:
        placements, gpus = cluster.placements, torch.cuda.device_count()
        if nproc not in (None, len(placements)):
            raise InputError(
                f"{asked_by} is {nproc}, but {len(placements)} ranks were launched. Launch one process a rank."
            )
        if 0 < gpus < cluster.hosts[0] and not (placements[0].bound and gpus == 1):
            raise InputError(f"{cluster.hosts[0]} ranks were launched on a host with {gpus} visible GPUs.")
        if gpus > (here := cluster.hosts[0]):
            warnings.warn(
                f"This host has {gpus} visible GPUs, but only {here} will be used: each launched process takes one. "
                f"Launch {gpus} a host, with --ntasks-per-node or --nproc-per-node.",
                stacklevel=1,
            )
        elif gpus == 1 < here:
            warnings.warn(
                "Each task sees only its own GPU, as under --gpus-per-task=1. NCCL may then fail, or not use NVLink. "
                "Use --gpus-per-node.",
                stacklevel=1,
            )
        return cluster.hosts, "cuda" if gpus else "cpu"
    if is_launched():
        raise InputError("This function starts its own ranks. Under torchrun or srun, launch the command: -m autotune.")
    gpus = torch.cuda.device_count()
    nproc = (gpus or 2) if nproc is None else nproc
    if not 1 <= nproc <= MAX_LOCAL_RANKS:
        raise InputError(f"{asked_by} is {nproc}, but one machine runs from 1 to {MAX_LOCAL_RANKS} ranks.")
    if 0 < gpus < nproc:
        raise InputError(
            f"{asked_by} is {nproc}, but the number of visible GPUs is {gpus}. "
            "For CPU ranks, set CUDA_VISIBLE_DEVICES to the empty string."
        )
    return (nproc,), "cuda" if gpus else "cpu"
