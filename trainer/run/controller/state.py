"""All that a run's policy knows. Only the policy changes it, except that the supervisor keeps `members` current."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import TYPE_CHECKING

import numpy as np

from trainer.layout.resolving import resolve
from trainer.plan import Plan
from trainer.resilience.assignment import RankAssignment
from trainer.resilience.congestion import Congestion
from trainer.resilience.fallback import Fallbacks
from trainer.resilience.stragglers import Stragglers
from trainer.run.controller.orders import Orders, Write
from trainer.run.controller.tuner import Assignment, ClusterState
from trainer.run.protocol import PeakMeter, StepReport, StepTried
from trainer.workers.membership import Membership
from trainer.workers.messages import Fault, Message

if TYPE_CHECKING:
    from pathlib import Path

    from trainer.run.config.prepare import TrainingJob
    from trainer.run.records.ledger import Cause


@dataclass
class WorldReports:
    """The reports of a world that trains, held until every rank has reported a step."""

    ranks: np.ndarray  # This has each worker's rank.
    by_step: dict[int, list[tuple[np.ndarray, np.ndarray]]] = field(default_factory=lambda: defaultdict(list))
    counts: Counter[int] = field(default_factory=Counter)
    last_at: float = 0.0
    steps: int = 0  # So many have been booked.


@dataclass
class RunState:
    job: "TrainingJob"
    members: Membership
    fallbacks: Fallbacks
    device_type: str
    hosts: tuple[int, ...]  # This has the number of workers on each host, and may be empty for one.
    log: PurePath
    startable: Collection[int]  # The workers whose hosts answer.
    now: float
    timeout_s: float  # A world has hung when it is silent for so long.
    own_devices: int  # In a larger world the ranks share cores, so none of them is named as slow.
    checks_fallbacks: bool = False  # A user's table is checked again under each plan that a recovery takes.
    meter: PeakMeter | None = None  # Only a run with a tuner has one.

    # Where the run is in policy.py's procedure, and what it is waiting for.
    procedure: Orders[bool] | None = None
    asked: Message | Callable[[int], Message] | None = None  # After a fault, this is the message that was cut short.
    meanwhile: Callable[["RunState"], Orders[None]] | None = None  # It runs at each tick until the world answers.
    doing: "Cause" = "start_up"
    signal: int = 0  # The first signal that has asked the run to stop.
    finished: bool = False

    # The steps and the saves.
    last: StepReport | None = None
    unevaluated: bool = False  # The last step still waits for its evaluation.
    step_times_s: deque[float] = field(default_factory=lambda: deque(maxlen=100))
    reports: WorldReports | None = None
    pausing: bool = False
    save_wanted: bool = False  # A save is asked for, or has begun and not ended.
    save_due: bool = False  # A fault has cut one short.

    # The workers and their faults.
    generation: int = 0
    faulted: bool = False  # The world cannot go on until it has been halted.
    setbacks: list[Fault] = field(default_factory=list)  # The faults since the furthest step was reached.
    waited_at: int = -1  # The step after which the run last saved in order to wait for a repair.
    starting: set[int] = field(default_factory=set)
    failed_starts: Counter[int] = field(default_factory=Counter)
    losses_unpublished: bool = False
    suspected: list[set[int]] = field(default_factory=list)  # The workers, for each finding of corruption.
    incomparable: bool = False  # The run has said that its devices' results cannot be compared.
    holders: dict[int, int] = field(default_factory=dict)  # Each worker that has some state, and its rank in `held_as`.

    # Slow links and slow ranks.
    congestion: Congestion = field(default_factory=Congestion)
    stragglers: Stragglers | None = None  # It lasts while the workers and their plan stay the same.
    watched: tuple[Plan, list[int]] | None = None  # That plan and those workers.
    widths_wanted_at: float = math.inf
    forming_s: float = 0.0  # What the last world took to form. New widths must have been wanted for as long.

    # The tuner's turns.
    assigned: Assignment | None = None
    cluster: ClusterState | None = None
    sound: set[int] = field(default_factory=set)  # The trials that have made a whole step in this start of the run.
    strikes: Counter[int] = field(default_factory=Counter)
    tried: dict[int, StepTried] = field(default_factory=dict)  # A step that does not count yet, by worker.
    timed: list[StepReport] = field(default_factory=list)  # The timed steps of this turn.
    warming: bool = False
    checking: bool = False
    search_put_off: bool = False  # The tuner was told not to search, since a repair was coming.
    switched_at: float | None = None
    lead_s: float | None = None  # From the switch until the end of the turn's first step.

    def __post_init__(self) -> None:
        job = self.job
        self.steps = self.furthest = job.first_step
        self.saved_at = self.now
        self.missing = dict.fromkeys(set(range(job.workers)).difference(self.startable), math.inf)  # When to restart.
        # `chosen` is the plan as it was chosen, and `plan` has the slow ranks' shares and widths too.
        self.chosen = self.plan = self.held_as = job.plan
        self.layout = self.held_layout = resolve(job.plan, job.source.shape)
        self.stored: Path | None = job.resumed  # The state is in this checkpoint until a world has run from it.
        self.moves_tokens = self.moves_widths = job.settings.rebalance
        self.assignment = RankAssignment.for_run(self.layout, self.hosts, job.workers, self.tunes)
        # The plan that was checked before the run began, which took all of its ranks.
        self.checked = job.plan if len(self.members.world) >= job.plan.world_size else None

    @property
    def tunes(self) -> bool:
        return self.meter is not None

    @property
    def in_a_turn(self) -> bool:
        return bool(self.assigned and self.assigned.steps)

    @property
    def repairing(self) -> bool:
        """Whether a worker that is not here yet is on its way."""
        return bool(self.starting) or min(self.missing.values(), default=math.inf) < math.inf

    @property
    def all_held(self) -> bool:
        """Whether the workers have all of the training state in their memory."""
        return bool(self.holders) and self.suffice(self.holders)

    def suffice(self, workers: Iterable[int]) -> bool:
        """Whether a world of these workers could get all of the training state."""
        ranks, layout = [self.holders[worker] for worker in workers if worker in self.holders], self.held_layout
        return not self.holders or len(ranks) == layout.world_size or layout.fewest_replicas(ranks) > 0

    def turn_to(self, cause: "Cause", backdated: bool = False) -> Write:
        """Returns the order to count the time as `cause` from now on, or if `backdated`, from the last booking."""
        self.doing = cause
        return Write("turn_to", (cause, backdated))
