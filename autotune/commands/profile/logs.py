"""Turns the logs of nccl-tests into a profile of collectives, and prints how well the network model fits them."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from autotune.study.full_disk import naming_a_full_disk
from profiles.format import LinkProfile, load_any_profile
from profiles.nccl_tests import read_logs
from profiles.network import Network, bus_factor
from trainer.files import require_replaceable, require_writable, write_record
from trainer.units import counted, format_bytes


def import_logs(logs: Sequence[Path], ops: Sequence[str], skip_failed: bool, out: Path) -> None:
    require_replaceable(out, lambda path: isinstance(load_any_profile(path), LinkProfile), "a profile from nccl-tests")
    profile, sweeps = read_logs(logs, ops, skip_failed), defaultdict(list)
    require_writable(out.parent)
    with naming_a_full_disk(out.parent):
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
            f"  {op:<15} {ranks} ranks on {counted(hosts, 'host')}: {len(sweep)} times, busbw "
            f"{busbw:.1f} GB/s at {format_bytes(largest.bytes)}. "
            f"The fit's median error is {error:.0%}."
        )
    print(f"Saved the profile to {out}. It serves `autotune plan` and `predict`, as --hardware or --links.")
