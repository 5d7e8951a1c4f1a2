"""Describes the job that is tuned, and keeps one job's profile and study from serving another."""

import copy
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from autotune.cost.model import Prediction
from autotune.cost.topology import Topology
from autotune.planner.length import fitted_length, fitted_rows, memory_holds, sized_in_tokens
from autotune.planner.planner import Planner
from autotune.planner.space import Constraints
from autotune.report.display import Display
from profiles.data.sample import DataSample
from profiles.devices import find_hardware, memory_limits
from profiles.format import Hardware, Profile, load_profile
from profiles.measure import measure_profile
from trainer.blocks.fusion import DEFAULT_ON, is_fused
from trainer.capacity import hoped_limits, require_room
from trainer.comm.world import default_precision
from trainer.data.corpus import Bar
from trainer.errors import InputError, RunError
from trainer.files import parse_record
from trainer.layout.resolving import as_plan
from trainer.layout.shards import Layout
from trainer.limits import MemoryLimits
from trainer.models.finding import find_model
from trainer.models.source import ModelSource
from trainer.plan import Lora, Plan, Predicted, Quantize, TunedOn
from trainer.run.config.data import RunData, other_data_words, with_added_tokens
from trainer.run.config.finding import DataSources, find_data
from trainer.run.config.settings import Settings
from trainer.step_size import StepSize
from trainer.workers.cluster import Cluster
from trainer.workers.devices import local_world
from trainer.workers.supervisor import Supervisor, WorkerFailure

USABLE_SHARE = 0.8  # This much of a rank's memory is taken as usable until a worker has measured it.


@dataclass(frozen=True)
class JobRequest:
    """This is all that is known of a job before a worker has started."""

    source: ModelSource
    world_size: int
    device_type: str
    seq_len: int
    global_batch: int | None
    seed: int
    hosts: tuple[int, ...]  # This has the number of ranks on each host.
    batch_tokens: int | None = field(default=None, kw_only=True)

    @property
    def size(self) -> StepSize:
        return StepSize(self.global_batch, self.seq_len, self.batch_tokens)

    @property
    def rank_hosts(self) -> list[int]:
        return [host for host, count in enumerate(self.hosts) for _ in range(count)]

    def identity(self) -> dict[str, Any]:
        return {
            "model": self.source.name,
            "model_fingerprint": self.source.shape.fingerprint,
            "nproc": self.world_size,
            **self.size._asdict(),
            "seed": self.seed,
            "precision": default_precision(self.device_type),
            "lora": self.source.lora and self.source.lora.model_dump(),
            "quantize": self.source.quantize,
        }


@dataclass(frozen=True)
class Job(JobRequest):
    hardware: Hardware
    limits: MemoryLimits
    trial_timeout_s: float | None
    fused: bool = False  # If so, the profile and the trials are compiled. The best plans try both.
    data: DataSample | None = None  # The profile and the trials run on this. None means random tokens.

    @property
    def rows(self) -> int:
        """These are a step's rows, or those that stand for its documents."""
        return self.size.in_rows(self.world_size, bool(self.data))[0]

    @property
    def row_length(self) -> int:
        """It is under `seq_len` if each chat has a row of its own, and none is that long."""
        if self.batch_tokens:
            return self.size.in_rows(self.world_size, bool(self.data))[1]
        return self.data.workload.row_length if self.data else self.seq_len

    @property
    def step_tokens(self) -> float:
        """These are the tokens in a trial's step. As in training, padding does not count."""
        return self.data.step_tokens if self.data else self.rows * self.seq_len

    def planner(self, topology: Topology, copies: int = 1, surviving: bool = False) -> Planner:
        """Returns the planner of this job on the topology's ranks. A profile of one host does not list it."""
        asked = Constraints(copies, surviving, compiled=self.fused, compiled_by_default=self.device_type in DEFAULT_ON)
        topology = replace(topology, hosts=topology.hosts or self.hosts)
        fewer = sum(topology.hosts) < self.world_size
        limits = self.limits.for_any_rank() if fewer else self.limits
        if (load := self.data.workload.load if self.data else None) != topology.costs.documents:
            topology = replace(topology, costs=copy.copy(topology.costs))  # The profile is of other data.
            topology.costs.documents = load
        return Planner(topology.within(limits), self.source.shape, self.rows, self.row_length, limits.most, asked)

    def plan_of(self, layout: Layout, prediction: Prediction) -> Plan:
        predicted = Predicted(step_time_s=prediction.step_time_s, peak_memory_bytes=prediction.peak_memory_bytes)
        return as_plan(layout).model_copy(
            update=self.source.job_fields | self.size._asdict() | {"predicted": predicted}
        )

    @property
    def tuned_on(self) -> TunedOn:
        return TunedOn(
            model=self.source.shape.summary,
            model_fingerprint=self.source.shape.fingerprint,
            hardware=self.hardware.summary,
            hardware_fingerprint=self.hardware.fingerprint,
            precision=default_precision(self.device_type),
            memory_limit_bytes=self.limits.most,
            memory_limit_bytes_by_rank=list(self.limits.by_rank) if self.limits.unequal else None,
        )


@dataclass(frozen=True)
class JobData:
    """This is the data whose longest chat the default length must fit."""

    settings: Settings  # Those of the data and of the memory count.
    out: Path  # It takes the token ids if no cache can.
    bar: Bar
    in_rows: bool = False  # A job that was begun or profiled in rows keeps to them.

    @cached_property
    def sources(self) -> DataSources:
        return find_data(self.settings)

    def grown(self, source: ModelSource) -> ModelSource:
        return with_added_tokens(source, self.sources, self.out, self.bar)


def size_check(hosts: tuple[int, ...], device_type: str, settings: Settings | None) -> Callable[[ModelSource], None]:
    """A user's limit above a rank's memory is taken at its word. A lower one is left to the search."""
    asked, host_bytes = (settings.memory_limit_bytes, settings.host_memory_bytes) if settings else (None, None)
    both = (hoped_limits(hosts, device_type, each, host_bytes) for each in (asked, None))
    limits = max(both, key=lambda each: each.total(sum(hosts)))
    return lambda source: require_room(source, sum(hosts), limits)


def asked_memory(settings: Settings) -> dict[str, Any]:
    """Returns what a study stores of the options for memory."""
    asked = settings.memory_limit_bytes
    return {
        "memory_limit_bytes": max(asked) if isinstance(asked, tuple) else asked,
        "memory_limit_bytes_by_rank": list(asked) if isinstance(asked, tuple) else None,
        "host_memory_bytes": settings.host_memory_bytes,
    }


def job_size(
    source: ModelSource,
    hosts: tuple[int, ...],
    device_type: str,
    seq_len: int | None,
    rows: int | None,
    tokens: int | None,
    data: JobData | None = None,
) -> StepSize:
    """Fills in the defaults. Under either way of sizing it, a step has the same tokens by default."""
    gpu, world_size = device_type == "cuda", sum(hosts)
    in_tokens = sized_in_tokens(
        source, data.sources if data and (data.sources.pairs or not data.in_rows) else None, rows, tokens
    )
    usual_rows, usual = (4 if gpu else 1) * world_size, seq_len or min(1024 if gpu else 128, source.longest or 1024)
    if seq_len is None and data:
        asked = data.settings.memory_limit_bytes, data.settings.host_memory_bytes
        holds = memory_holds(
            source, hosts, device_type, hoped_limits(hosts, device_type, *asked, USABLE_SHARE), in_tokens
        )
        seq_len = fitted_length(usual, source, data.sources, data.out, holds, data.bar, in_tokens)
    seq_len = seq_len or usual
    if in_tokens:
        size = StepSize(
            None, seq_len, tokens or (rows * seq_len if rows else usual_rows * usual)
        )  # Pairs fill those rows.
    else:
        size = StepSize(rows or fitted_rows(usual_rows, usual, seq_len, source), seq_len)
    parse_record(Plan, {"world_size": world_size, **size._asdict()}, "The job")
    return size


def make_request(
    cluster: Cluster | None,
    model: str | os.PathLike[str],
    nproc: int | None,
    seq_len: int | None,
    global_batch: int | None,
    seed: int,
    weights: bool,
    trust_remote_code: bool,
    lora: Lora | None = None,
    data: JobData | None = None,
    tokens: int | None = None,
    quantize: Quantize | None = None,
) -> JobRequest:
    hosts, device_type = local_world(nproc, cluster)
    world_size = sum(hosts)
    asked = {"seq_len": seq_len, "global_batch": global_batch, "batch_tokens": tokens}
    parse_record(Plan, {"world_size": world_size, **asked}, "The job")
    source = find_model(
        model,
        weights,
        trust_remote_code,
        size_check(hosts, device_type, data.settings if data else None),
        lora,
        quantize=quantize,
    )
    source = data.grown(source) if data else source
    rows, seq_len, tokens = job_size(source, hosts, device_type, seq_len, global_batch, tokens, data)
    source.check_length(seq_len, "The job")
    return JobRequest(source, world_size, device_type, seq_len, rows, seed, hosts, batch_tokens=tokens)


@contextmanager
def scratch_log(problem: str) -> Iterator[Path]:
    """Yields a log for ranks that have no folder. If they fail, its end goes into the error."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            yield Path(scratch) / "ranks.log"
        except WorkerFailure as failure:
            log = failure.log.read_text(errors="replace") if failure.log.exists() else ""
            raise RunError(f"{problem}: {failure.reason}\n{log[-4000:]}") from None


def inspect_hardware(supervisor: Supervisor, world_size: int, device_type: str) -> Hardware:
    with scratch_log("The ranks could not start") as log:
        return find_hardware(supervisor, world_size, device_type, log)


def place(
    supervisor: Supervisor,
    request: JobRequest,
    settings: Settings | None = None,
    timeout_s: float | None = None,
    may_compile: bool = True,
    data: DataSample | None = None,
) -> Job:
    """Finds the hardware, and refuses a model that no plan could fit in it."""
    supervisor.preload = [request.source.module, *supervisor.preload]
    hardware = inspect_hardware(supervisor, request.world_size, request.device_type)
    asked, host_bytes = (settings.memory_limit_bytes, settings.host_memory_bytes) if settings else (None, None)
    limits, usable = (memory_limits(hardware, each, host_bytes) for each in (asked, None))
    require_room(
        request.source, request.world_size, max(limits, usable, key=lambda each: each.total(request.world_size))
    )
    return Job(
        **vars(request),
        hardware=hardware,
        limits=limits,
        trial_timeout_s=timeout_s,
        fused=may_compile and is_fused(None, request.device_type),
        data=data,
    )


def require_same(stored: dict[str, Any], current: dict[str, Any], problem: str, remedy: str) -> None:
    different = [key for key in current if stored.get(key) != current[key]]
    telling = [key for key in different if key.removesuffix("_fingerprint") not in set(different) - {key}]
    if different:
        values = "; ".join(f"{key} is {stored.get(key)} there and {current[key]} here" for key in telling)
        raise InputError(f"{problem}: {values}. {remedy}")


def data_identity(data: DataSample | None) -> dict[str, Any]:
    """Returns what a study stores of its data. Files may move, so only the fingerprint is ever compared."""
    return {"data": data and data.name, "data_fingerprint": data and data.data.rows_fingerprint}


def read_profile(path: Path, request: JobRequest) -> Profile:
    """Loads a profile, and refuses another job's. Another batch size is fine, since the cost model scales by tokens."""
    profile = load_profile(path)
    stored = {**profile.model_dump(exclude={"blocks", "collectives"}), "nproc": profile.world_size}
    keys = "model", "model_fingerprint", "nproc", "seq_len", "precision", "lora", "quantize"
    current = {key: request.identity()[key] for key in keys}
    if profile.model_fingerprint == request.source.shape.fingerprint:
        del current["model"]
    stored["hosts"], current["hosts"] = profile.hardware.ranks_by_host, request.hosts
    if stored["nproc"] != current["nproc"]:
        del current["hosts"]
    require_same(stored, current, f"{path} is the profile of another job", "Make a profile for this job.")
    needed = set(request.source.shape.classes)
    needed |= {"all_gather", "reduce_scatter", "all_reduce"} if request.world_size > 1 else set()
    if lacking := needed - {sample.block for sample in profile.blocks} - {sample.op for sample in profile.collectives}:
        raise InputError(f"{path} has no measurement of {', '.join(sorted(lacking))}. Make the profile again.")
    return profile


def profiled_in_rows(path: str | os.PathLike[str] | None) -> bool:
    """A profile that cannot be read is refused later, with its cause."""
    with suppress(InputError):
        return bool(path and not load_profile(Path(path)).batch_tokens)
    return False


def profile_data_words(profile: Profile, data: RunData | None) -> str | None:
    """Returns a warning if the profile was measured on other rows than the job's."""
    if other := other_data_words(profile.data_name, profile.data_fingerprint, data):
        return f"The profile was made {other}, so its predictions may mislead the choice of a plan."
    return None


def profile_job(supervisor: Supervisor, job: Job, log: Path, display: Display, hurry_at: float = math.inf) -> Profile:
    with display.bar("Profiling") as advance:
        return measure_profile(
            *(supervisor, job.source, job.hardware, job.rows, job.seq_len),
            *(log, advance, hurry_at, job.fused, job.data),
        )
