"""This process's place in the world: its device, its default process group and its precision."""

import os
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cache
from typing import Any, Literal, TypeVar

import pynvml
import torch
import torch.distributed as dist

from trainer.comm.pickles import guarded_objects
from trainer.environment import NCCL
from trainer.errors import InputError
from trainer.private.pytorch import group_timeout, nvml_index

Precision = Literal["fp32", "bf16"]
DTYPES: dict[str, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16}
T = TypeVar("T")
AMPERE = 8, 0  # Its compute capability.


def weight_bytes(device_type: str) -> int:
    """Returns the size of an element of the weights that compute reads, in the default precision."""
    return DTYPES[default_precision(device_type)].itemsize


@cache
def default_precision(device_type: str) -> Precision:
    """Asks NVML about this host's visible devices, so that a supervisor need not start CUDA."""
    if device_type != "cuda":
        return "fp32"
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for index in range(torch.cuda.device_count()):
            handle = pynvml.nvmlDeviceGetHandleByIndex(nvml_index(index))
            if pynvml.nvmlDeviceGetCudaComputeCapability(handle) < AMPERE:
                return "fp32"
    return "bf16"


def has_bf16(device: torch.device) -> bool:
    """Before Ampere, cuBLAS cannot add a product of bf16 to a gradient in fp32."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= AMPERE


def start_world(device_type: str, local_rank: int, **options: object) -> torch.device:
    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
        os.environ.update(NCCL | dict(os.environ))
        options["device_id"] = device
    dist.init_process_group("nccl" if device_type == "cuda" else "gloo", **options)  # type: ignore[arg-type]
    return device


def join_world(device_type: str | None = None) -> torch.device:
    """Uses the default process group. If there is none, makes it from torchrun's variables, or for this process."""
    if dist.is_initialized():
        if "nccl" not in dist.get_backend_config():
            return torch.device("cpu")
        if "NCCL_LAUNCH_ORDER_IMPLICIT" not in os.environ and dist.get_world_size() > 1:
            raise InputError(
                "The trainer uses several NCCL communicators at once, which can deadlock unless NCCL keeps the order "
                "of their launches. Set NCCL_LAUNCH_ORDER_IMPLICIT=1 before init_process_group, or leave that call "
                "to Trainer."
            )
        if "LOCAL_RANK" in os.environ and torch.cuda.current_device() == 0 and torch.cuda.device_count() > 1:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))  # The script has left every rank on GPU 0.
        return torch.device("cuda", torch.cuda.current_device())
    device_type = device_type or ("cuda" if torch.cuda.is_available() else "cpu")
    if "RANK" in os.environ:
        return start_world(device_type, int(os.environ.get("LOCAL_RANK", 0)))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    return start_world(device_type, 0, store=dist.HashStore(), rank=0, world_size=1)


def wire_device() -> torch.device:
    """Returns the device whose tensors this world can send."""
    on_nccl = "nccl" in dist.get_backend_config()
    return torch.device("cuda", torch.cuda.current_device()) if on_nccl else torch.device("cpu")


def world_timeout(device: torch.device) -> timedelta:
    """Returns the default group's timeout, which a new group does not inherit."""
    return group_timeout(dist.group.WORLD, device)


def gathered(value: Any, group: Any = None) -> list[Any]:
    """Returns every rank's value, on each of them."""
    values = [None] * dist.get_world_size()
    with guarded_objects():
        dist.all_gather_object(values, value, group)
    return values


def on_every_rank(action: Callable[[], T], expected: type[Exception] = InputError, group: Any = None) -> list[T]:
    """Returns every rank's result of `action`. If it raises `expected` on any rank, all raise the first such error."""
    outcome: T | Exception
    try:
        outcome = action()
    except expected as error:
        outcome = error
    outcomes = gathered(outcome, group)
    for each in outcomes:
        if isinstance(each, Exception):
            raise each
    return outcomes


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copies from the host without waiting for the device, which takes pinned memory."""
    return tensor.contiguous().pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
