"""What a search adds for faults: plans for slow links and, with --mtbf, the choice by goodput and its fallback."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from autotune.cost.failures import outlook
from autotune.cost.figures import predict_layout
from autotune.cost.lookup import Lookup
from autotune.cost.topology import Topology
from autotune.job import Job
from autotune.planner.replan import Advice
from autotune.strategy import Strategy
from autotune.study.history import History
from autotune.study.record import TrialRecord
from autotune.tuner.trial import Terms, run_trial
from profiles.degrees import hosts_of
from profiles.format import Profile
from trainer.comm.world import weight_bytes
from trainer.errors import InputError, RunError
from trainer.layout.resolving import as_plan, resolve
from trainer.layout.shards import Layout
from trainer.layout.traffic import link_elements
from trainer.plan import Goodput, Measured, Plan, Predicted
from trainer.resilience.fallback import WORTH_A_SWITCH, Fallbacks
from trainer.run.controller.recovery import Resources
from trainer.run.controller.recovery_trial import RecoveryCosts, recovery_trial
from trainer.workers.supervisor import Supervisor, WorkerFailure

MOST_COMPARED, MOST_STORED = 30, 3
FALLBACKS_TIMED, FALLBACKS_TRIED = 2, 6
ROUNDS = 2  # The two rivals are timed so often, in turns.


def for_slow_links(winner: Layout, others: Sequence[tuple[Layout, float]], job: Job) -> list[Plan]:
    """Returns the plans that need some link the least. `others` has the layouts that ran, each with its step time."""
    others = sorted(others, key=lambda other: other[1])[:MOST_COMPARED]
    carried = [link_elements(layout, job.rows, job.row_length) for layout, _ in others]
    relieved = Counter[int]()
    for link, elements in link_elements(winner, job.rows, job.row_length).items():
        least, index = min(((found[link], index) for index, found in enumerate(carried)), default=(elements, 0))
        if least < WORTH_A_SWITCH * elements:
            relieved[index] += 1
    chosen = (others[index] for index, _ in relieved.most_common(MOST_STORED))
    return [as_plan(layout).model_copy(update={"measured": Measured(step_time_s=time_s)}) for layout, time_s in chosen]


class RecoveryTrials:
    def __init__(self, supervisor: Supervisor, job: Job, profile: Profile, history: History, out: Path) -> None:
        self._supervisor, self._job, self._profile, self._history, self._out = supervisor, job, profile, history, out

    def choose(
        self,
        fastest: Measured,
        plan_of: Callable[[Strategy], Plan],
        measure: Callable[[TrialRecord], float],
        mtbf_s: float,
    ) -> tuple[Goodput, Plan | None]:
        """Chooses the fastest plan, or the fastest that holds its state twice. It returns the chosen's fallback too."""
        job, winner = self._job, self._history.trials[fastest.trial or 0]

        def survives(trial: TrialRecord) -> bool:
            return resolve(plan_of(trial.strategy), job.source.shape).survives

        ran = sorted(
            (t for t in self._history.trials if t.timed_s and t.state != "failed"), key=lambda t: t.timed_s or 0
        )
        safe = [] if survives(winner) else list(islice(filter(survives, ran), 1))
        rivals = {str(trial.number): trial for trial in (winner, *safe)}
        if (found := self._history.get("drills", {})).keys() != rivals.keys():
            rounds = [{n: measure(trial) for n, trial in rivals.items()} for _ in range(ROUNDS if safe else 0)]
            found = {n: self._recovery_trial(plan_of(trial.strategy)) for n, trial in rivals.items()}
            for n in found:
                found[n]["step_time_s"] = geometric_mean([times_s[n] for times_s in rounds] or [fastest.step_time_s])
            self._history.set(drills=found)

        outlooks = []
        for n, trial in rivals.items():
            live, costs = survives(trial) and found[n]["fallback"] is not None, RecoveryCosts(**found[n]["costs"])
            outlooks.append(outlook(trial.number, live, found[n]["step_time_s"], job.step_tokens, costs, mtbf_s))
        best, *rest = sorted(outlooks, key=lambda entry: -entry.expected_tokens_per_s)
        fallback = found[str(best.trial)]["fallback"]
        goodput = Goodput(mtbf_s=mtbf_s, chosen=best, passed_over=next(iter(rest), None))
        return goodput, fallback and Plan.model_validate(fallback)

    def _recovery_trial(self, plan: Plan) -> dict[str, Any]:
        job, fallback = self._job, self._fallback(plan)
        plan = plan.model_copy(update={"fallbacks": fallback and [fallback]})
        try:
            costs = recovery_trial(
                self._supervisor,
                plan,
                job.source,
                Resources(job.device_type, job.limits.most, hosts=job.hosts),
                self._out,
                job.data.settings if job.data else None,
            )
        except (InputError, RunError) as error:
            raise RunError(f"The costs of a save and of a lost rank could not be measured: {error}") from error
        return {"costs": asdict(costs), "fallback": fallback and fallback.model_dump(mode="json", exclude_none=True)}

    def _fallback(self, plan: Plan) -> Plan | None:
        """Returns the faster of the first plans for one rank fewer that run within the limit."""
        job = replace(self._job, world_size=self._job.world_size - 1)
        shape, limit_bytes, timed = job.source.shape, job.limits.most, list[tuple[bool, float, Plan]]()
        adviser, hosts = Advice(Lookup(self._profile), plan, shape, job.limits), self._job.rank_hosts[:-1]
        topology = Topology(Lookup(self._profile), hosts_of(job.hosts, range(job.world_size)))
        size = job.rows, job.row_length
        fallbacks = Fallbacks(plan, shape, size, limit_bytes, adviser, weight_bytes=weight_bytes(job.device_type))
        for _ in range(FALLBACKS_TRIED):
            if len(timed) == FALLBACKS_TIMED or not (each := fallbacks.choose(range(job.world_size), (), hosts)):
                break
            fallbacks.rule_out(each)
            expected = predict_layout(layout := resolve(each, shape), topology, *size)
            predicted = Predicted(step_time_s=expected.step_time_s, peak_memory_bytes=expected.peak_memory_bytes)
            each = each.model_copy(update={"predicted": predicted})
            with suppress(WorkerFailure):
                result = run_trial(self._supervisor, job, each, self._out / "logs" / "fallback.log", Terms())
                measured = Measured(step_time_s=result.step_time_s, peak_memory_bytes=result.peak_memory_bytes)
                timed.append((not layout.survives, result.step_time_s, each.model_copy(update={"measured": measured})))
        careful = resolve(plan, shape).survives
        return min(timed, key=lambda entry: (careful and entry[0], entry[1]))[2] if timed else None
