"""The job and the failures that `autotune goodput` simulates, as its options give them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from trainer.errors import InputError
from trainer.plan import MAX_WORLD_SIZE
from trainer.run.config.declare import declare, option
from trainer.units import parse_seconds

RATES = ("failed_fraction", "failure_rate", "mtbf_s", "trace")  # Each of these says how often GPUs fail.


def _pause_s(text: str, flag: str) -> float | None:
    return 0.0 if text.strip() in ("0", "0s") else parse_seconds(text, flag)


@dataclass(frozen=True)
class SimulatedJob:
    gpus: int = declare(0, "The job's GPUs.", "the plan's", low=1, high=MAX_WORLD_SIZE)
    tp: int = declare(0, "The tensor-parallel degree.", "the plan's widest", low=1, high=1024)
    replica_gpus: int = declare(0, "GPUs in a data-parallel replica.", "--tp", low=1)
    replica_batch: int | None = declare(None, "A replica's sequences, shed whole.", "the plan's", low=1, high=2**28)
    spares: int | None = declare(None, "Spare GPUs.", "0, but restart's best", low=0, high=MAX_WORLD_SIZE)
    pack: bool = declare(True, "Move damaged groups into as few replicas as possible.")
    power_boost: float = declare(0.3, "The most extra power for ntp-power, which is only modelled.", low=0, high=1)
    straggler_slowdown: float = declare(1.5, "How many times as long a slow GPU takes.", low=1, high=100)
    regroup_s: float = declare(30.0, "The pause to recover without a checkpoint.", parse=_pause_s)
    restart_s: float = declare(600.0, "The pause to recover from a checkpoint.", parse=_pause_s)
    checkpoint_stall_s: float = declare(10.0, "The pause to save.", parse=_pause_s)
    checkpoint_interval_s: float | None = declare(None, "Between saves.", "each policy's best", parse=parse_seconds)
    rollback_share: float | None = declare(
        None, "The share of failures that need a checkpoint.", "0.1, or 1 with unreplicated state", low=0, high=1
    )
    # The rest comes from the plan and the hardware, if they are given.
    about: str = ""  # These words name the plan and its hardware.
    node_size: int = 8
    step_s: float = 0.0
    survives: bool | None = None  # Whether all state outlives the loss of one GPU.
    predicted_speed: Callable[[int], float] | None = None

    @property
    def replicas(self) -> int:
        return self.gpus // self.replica_gpus

    def speed(self, lost: int) -> float:
        """Returns the relative speed of a replica whose worst group has lost so many GPUs."""
        return self.predicted_speed(lost) if self.predicted_speed else 1 - lost / self.tp

    def completed(self) -> "SimulatedJob":
        """Fills in the size of a replica, and refuses sizes that do not divide."""
        if not (self.gpus and self.tp):
            raise InputError("Give --gpus and --tp, or a --plan.")
        if (replica_gpus := self.replica_gpus or self.tp) % self.tp or self.gpus % replica_gpus:
            raise InputError(
                f"{self.gpus} GPUs do not divide into replicas of {replica_gpus}, and those into groups of {self.tp}. "
                "--gpus must be a multiple of --replica-gpus, and that of --tp."
            )
        if self.spares and self.spares % self.tp:
            raise InputError(f"--spares is {self.spares}. They replace whole groups, so use a multiple of {self.tp}.")
        return replace(self, replica_gpus=replica_gpus)


@dataclass(frozen=True)
class FailureModel:
    failed_fraction: float | None = declare(None, "The share of GPUs that is out.", low=0, high=0.5)
    failure_rate: float | None = declare(None, "Failures per GPU-day.", "0.00047, Llama 3's", low=0, high=100_000)
    mtbf_s: float | None = declare(None, "The job's mean time between failures.", parse=parse_seconds)
    trace: Path | None = declare(None, "A JSON list of faults to replay.", once=True)
    trace_nodes: int | None = declare(None, "Nodes that the trace watched.", "the job's, or all it names")
    repair_s: float | None = declare(None, "Repair time.", "3-5 days for 78% of failures, else 3h", parse=parse_seconds)
    straggler_fraction: float = declare(0.0, "The share of GPUs that is slow.", low=0, high=0.5)

    def __post_init__(self) -> None:
        if self.given_rates[1:]:
            raise InputError(f"{' and '.join(self.given_rates)} each say how often GPUs fail. Give one.")
        if (self.trace and self.repair_s) or (self.trace_nodes is not None and not self.trace):
            raise InputError("--trace-nodes goes with --trace, and --repair does not: a trace has its own repairs.")

    @property
    def given_rates(self) -> list[str]:
        return [option(name) for name in RATES if getattr(self, name) is not None]
