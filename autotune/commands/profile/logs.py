"""The work of `autotune profile --from-nccl-tests`."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from profiles.format import LinkProfile, load_any_profile
from profiles.nccl_tests import read_logs
from profiles.network import Network, bus_factor
from trainer.errors import InputError
from trainer.files import require_writable, write_record
from trainer.units import format_bytes


def import_logs(logs: Sequence[Path], ops: Sequence[str], skip_failed: bool, out: Path) -> None:
    if os.path.lexists(out) and not _is_from_logs(out):
        raise InputError(f"{out} exists and is not a profile from nccl-tests, so it is kept. Choose another --out.")
    profile, sweeps = read_logs(logs, ops, skip_failed), defaultdict(list)
    require_writable(out.parent)
    write_record(out, profile)
    for sample in profile.collectives:
        sweeps[sample.op, sample.ranks, sample.hosts or 1].append(sample)
    network = Network().refitted(profile.collectives)
    print(profile.device)
    for (op, ranks, hosts), sweep in sorted(sweeps.items()):
        largest = max(sweep, key=lambda sample: sample.bytes)
        error = median(abs(network.time_s(op, ranks, hosts, s.bytes) / s.time_s - 1) for s in sweep)
        busbw = largest.bytes * bus_factor(op, ranks) / largest.time_s / 1e9
        print(
            f"  {op:<15} {ranks} ranks on {hosts} host{'s' * (hosts > 1)}: {len(sweep)} times, busbw "
            f"{busbw:.1f} GB/s at {format_bytes(largest.bytes)}. "
            f"The fit's median error is {error:.0%}."
        )
    print(f"Saved the profile to {out}. It serves `autotune plan` and `predict`, as --hardware or --links.")


def _is_from_logs(path: Path) -> bool:
    try:
        return isinstance(load_any_profile(path), LinkProfile)
    except InputError:
        return False
