"""Configures NCCL and the allocators, which take only environment variables. docs/gpu.md gives the reasons.

They read some of it as torch is imported, so this module imports no torch. The user's own settings win.
"""

import os
from collections.abc import Mapping

NCCL = {
    "NCCL_LAUNCH_ORDER_IMPLICIT": "1",  # Only then does one order of launches keep communicators from a deadlock.
    "NCCL_RUNTIME_CONNECT": "0",  # A communicator connects when it is made, and not in the middle of a step.
    "TORCH_NCCL_HIGH_PRIORITY": "1",  # Or a collective waits for the matmul that it is meant to run beside.
    "TORCH_DIST_USE_NCCL2": "0",  # From torch 2.15, "nccl" is a new back end, without the calls that recovery makes.
}
# Only a run that must outlive a peer gets these. They cost the host time in each collective, and are less used.
RECOVERY = {
    # A blocking communicator cannot be aborted, and waits for ever for a peer that dies while they connect.
    # An abort waits for this timeout, so it is below the groups' own.
    "TORCH_NCCL_USE_COMM_NONBLOCKING": "1",
    "TORCH_NCCL_NONBLOCKING_TIMEOUT": "100",
}
ALLOCATOR = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # Either name sets it.
# glibc then keeps what a step frees, as torch's CUDA allocator does, and the next step needs no fresh pages. A tensor
# of over 32 MiB, which is the most that glibc allows here, still goes back to the system.
HOST_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def for_workers(given: Mapping[str, str] = os.environ, loopback: bool = False) -> dict[str, str]:
    allocator = {} if any(name in given for name in ALLOCATOR) else {ALLOCATOR[0]: "expandable_segments:True"}
    interfaces = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if loopback else {}
    # A process that has asked CUDA itself for its devices cannot fork users of CUDA.
    return {**NCCL, **HOST_ALLOCATOR, **allocator, **interfaces, **given, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
