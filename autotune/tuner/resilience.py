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
from autotune.cost.lookup import Lookup
from autotune.job import Job
from autotune.planner.replan import Advice
from autotune.study.record import Study, TrialRecord
from autotune.tuner.confirm import FEWEST_ROUNDS, Verdict
from autotune.tuner.trial import Terms, run_trial
from profiles.degrees import hosts_of
from profiles.format import Profile
from trainer.comm.world import weight_bytes
from trainer.errors import InputError, RunError
from trainer.layout.shards import Layout, as_plan, resolve
from trainer.layout.traffic import link_elements
from trainer.plan import Goodput, Measured, Plan, Predicted
from trainer.resilience.fallback import WORTH_A_SWITCH, Fallbacks
from trainer.run.controller.recovery import Resources
from trainer.run.controller.recovery_trial import RecoveryCosts, recovery_trial
from trainer.workers.supervisor import Supervisor, WorkerFailure

MOST_COMPARED, MOST_STORED = 30, 3
FALLBACKS_TIMED, FALLBACKS_TRIED = 2, 6


def for_slow_links(winner: Layout, others: Sequence[tuple[Layout, float]], job: Job) -> list[Plan]:
    """Of layouts that ran, each with its step time: those that need some link the least."""
    others = sorted(others, key=lambda other: other[1])[:MOST_COMPARED]
    carried = [link_elements(layout, job.global_batch, job.seq_len) for layout, _ in others]
    relieved = Counter[int]()
    for link, elements in link_elements(winner, job.global_batch, job.seq_len).items():
        least, index = min(((found[link], index) for index, found in enumerate(carried)), default=(elements, 0))
        if least < WORTH_A_SWITCH * elements:
            relieved[index] += 1
    chosen = (others[index] for index, _ in relieved.most_common(MOST_STORED))
    return [as_plan(layout).model_copy(update={"measured": Measured(step_time_s=time_s)}) for layout, time_s in chosen]


class RecoveryTrials:
    def __init__(self, supervisor: Supervisor, job: Job, profile: Profile, study: Study, out: Path) -> None:
        self._supervisor, self._job, self._profile, self._study, self._out = supervisor, job, profile, study, out

    def choose(
        self,
        verdict: Verdict,
        plan_of: Callable[[TrialRecord], Plan],
        measure: Callable[[TrialRecord], float],
        mtbf_s: float,
    ) -> tuple[Verdict, Goodput, Plan | None]:
        """Between the fastest plan and the fastest that has a second copy. The last value is the chosen's fallback."""
        job, dropped = self._job, self._study.get("dropped", {})

        def survives(trial: TrialRecord) -> bool:
            return resolve(plan_of(trial), job.source.shape).survives

        ran = sorted((t for t in self._study.trials() if t.timed_s and str(t.number) not in dropped), key=_time_s)
        safe = [] if survives(verdict.winner) else list(islice(filter(survives, ran), 1))
        rivals = {str(trial.number): trial for trial in (verdict.winner, *safe)}
        if (found := self._study.get("drills", {})).keys() != rivals.keys():
            rounds = [{n: measure(trial) for n, trial in rivals.items()} for _ in range(FEWEST_ROUNDS if safe else 0)]
            found = {n: self._recovery_trial(plan_of(trial)) for n, trial in rivals.items()}
            for n in found:
                found[n]["step_time_s"] = geometric_mean([times_s[n] for times_s in rounds] or [verdict.step_time_s])
            self._study.set("drills", found)

        tokens, outlooks = job.step_tokens, []
        for n, trial in rivals.items():
            live = survives(trial) and found[n]["fallback"] is not None
            outlooks.append(
                outlook(trial.number, live, found[n]["step_time_s"], tokens, RecoveryCosts(**found[n]["costs"]), mtbf_s)
            )
        best, *rest = sorted(outlooks, key=lambda entry: -entry.expected_tokens_per_s)
        if best.trial != verdict.winner.number:
            verdict = replace(
                verdict, winner=rivals[str(best.trial)], step_time_s=best.step_time_s, speedup=None, interval=None
            )
        fallback = found[str(best.trial)]["fallback"]
        goodput = Goodput(mtbf_s=mtbf_s, chosen=best, passed_over=next(iter(rest), None))
        return verdict, goodput, fallback and Plan.model_validate(fallback)

    def _recovery_trial(self, plan: Plan) -> dict[str, Any]:
        job, fallback = self._job, self._fallback(plan)
        plan = plan.model_copy(update={"fallbacks": fallback and [fallback]})
        try:
            costs = recovery_trial(
                self._supervisor,
                plan,
                job.source,
                Resources(job.device_type, job.memory_limit_bytes, hosts=job.hosts),
                self._out,
                job.data.settings if job.data else None,
            )
        except (InputError, RunError) as error:
            raise RunError(f"The costs of a save and of a lost rank could not be measured: {error}") from error
        return {"costs": asdict(costs), "fallback": fallback and fallback.model_dump(mode="json", exclude_none=True)}

    def _fallback(self, plan: Plan) -> Plan | None:
        """The faster of the first plans for one rank fewer that run within the limit."""
        job = replace(self._job, world_size=self._job.world_size - 1)
        shape, limit_bytes, timed = job.source.shape, job.memory_limit_bytes, list[tuple[bool, float, Plan]]()
        adviser, hosts = Advice(Lookup(self._profile), plan, shape, limit_bytes), self._job.rank_hosts[:-1]
        model, size = adviser.model(hosts_of(job.hosts, range(job.world_size))), (job.global_batch, job.seq_len)
        ways = Fallbacks(plan, shape, size, limit_bytes, adviser, weight_bytes=weight_bytes(job.device_type))
        for _ in range(FALLBACKS_TRIED):
            if len(timed) == FALLBACKS_TIMED or not (way := ways.choose(range(job.world_size), (), hosts)):
                break
            ways.rule_out(way)
            expected = model.predict(layout := resolve(way, shape))
            predicted = Predicted(step_time_s=expected.step_time_s, peak_memory_bytes=expected.peak_memory_bytes)
            way = way.model_copy(update={"predicted": predicted})
            with suppress(WorkerFailure):
                result = run_trial(self._supervisor, job, way, self._out / "logs" / "fallback.log", Terms())
                measured = Measured(step_time_s=result.step_time_s, peak_memory_bytes=result.peak_memory_bytes)
                timed.append((not layout.survives, result.step_time_s, way.model_copy(update={"measured": measured})))
        careful = resolve(plan, shape).survives
        return min(timed, key=lambda entry: (careful and entry[0], entry[1]))[2] if timed else None


def _time_s(trial: TrialRecord) -> float:
    return trial.timed_s or 0
