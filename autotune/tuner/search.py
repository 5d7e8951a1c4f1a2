"""Runs a search: proposes, tries and records plans, then confirms the best."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path

from autotune.cost.lookup import Lookup
from autotune.cost.model import CostModel
from autotune.job import Job
from autotune.report.display import Display
from autotune.strategy import Strategy
from autotune.study.record import INTERRUPTED, Study, TrialRecord
from autotune.tuner.budget import Budget
from autotune.tuner.confirm import Verdict, confirm
from autotune.tuner.resilience import RecoveryTrials, for_slow_links
from autotune.tuner.sampler import Sampler
from autotune.tuner.trial import Terms, run_trial
from profiles.format import Profile
from trainer.errors import RunError
from trainer.layout.shards import Layout
from trainer.plan import Measured, Plan
from trainer.units import counted, format_bytes, format_seconds
from trainer.workers.supervisor import Supervisor, WorkerFailure

HOPELESS = 1.3  # A trial is cut when it is this much slower than the plan that it must beat.
RECOVERY_TRIALS_SHARE = 0.3  # Of what is left of the budget, with --mtbf.


class Search:
    def __init__(
        self,
        supervisor: Supervisor,
        job: Job,
        profile: Profile,
        study: Study,
        out: Path,
        display: Display,
        compiling: bool,
    ) -> None:
        self._supervisor, self._job, self._study, self._out, self._display = supervisor, job, study, out, display
        self._model = model = CostModel(profile, job.source.shape, job.global_batch, job.row_length)
        self._space = job.space(model)
        self._profile = profile
        self._sampler = Sampler(self._space, model, job.memory_limit_bytes, job.seed, compiling)
        self._element_s, self._compiling = Lookup(profile).element_s, compiling
        self._earlier = 0  # The number of trials before this run.
        self._first: list[Strategy] = []

    def run(self, trials: int, deadline: float, mtbf_s: float | None = None, seeds: Sequence[Layout] = ()) -> Plan:
        """`trials` counts the study's, over all resumes. `deadline` is on time.monotonic()'s clock."""
        if not self._model.splits and self._job.world_size > 1 and any(b.splits[1:] for b in self._space.shape.blocks):
            self._display.warn(
                "The profile has no measurement of ep or cp, so neither is searched. For those, make a new profile, "
                "or give another --out."
            )
        self._first = [found for found in map(self._space.strategy_for, seeds) if found]
        if unreached := len(seeds) - len(self._first):
            self._display.warn(
                f"{unreached} of the {len(seeds)} plans of --start-from have splits, groups or stages that the search "
                "does not make on these hosts, and are not tried."
            )
        self._study.end_stranded_trials()
        self._study.set("dropped", {})
        if self._study.get("release") != (release := version("tp-autotune")):  # Its trainer had another speed.
            self._study.set("confirmation", {})
            self._study.set("drills", {})
            self._study.set("release", release)
        if mtbf_s and deadline < math.inf:
            deadline -= RECOVERY_TRIALS_SHARE * max(deadline - time.monotonic(), 0)
        spare = 1 if mtbf_s and self._job.world_size > 1 and trials > 1 else 0  # For a plan with a second copy.
        self._earlier, budget = len(self._study.trials()), Budget(deadline, self._job, self._element_s)
        with self._display.bar("Trials") as advance:
            while (count := sum(not trial.interrupted for trial in self._standing())) < trials - spare:
                advance(count / trials)
                if reason := self._next_trial(trials - spare - count, budget):
                    self._display.say(f"Stopping after {counted(count, 'trial')}: {reason}.")
                    break
            if spare:
                self._try_surviving(budget, count < trials)
        compiled = self._job.fused or any(trial.strategy.step.compile for trial in self._study.trials())
        if self._compiling and not compiled:
            self._display.say("torch.compile was not tried. That takes a higher --trials or --budget.")
        self._sampler.learn(self._standing())
        with self._display.bar("Confirming") as advance:
            verdict = confirm(
                self._study, self._measure_again, budget.allows_rounds, advance, self._expected_s, deadline < math.inf
            )
        if verdict is None:
            raise RunError(self._why_none())
        goodput, fallback = None, None
        if mtbf_s:
            self._display.say("Timing a save and the loss of a rank...")
            drills = RecoveryTrials(self._supervisor, self._job, self._profile, self._study, self._out)
            verdict, goodput, fallback = drills.choose(verdict, self._plan_of, self._measure_again, mtbf_s)
        fallbacks = [*filter(None, [fallback]), *self._for_slow_links(verdict.winner, bool(mtbf_s))]
        return self._tuned_plan(verdict).model_copy(update={"goodput": goodput, "fallbacks": fallbacks or None})

    def _try_surviving(self, budget: Budget, has_room: bool) -> None:
        """The best plan with a second copy of its state. If none has run, it is tried even past --trials."""
        job, history = self._job, self._standing()
        if not has_room and any(t.timed_s and self._space.layout(t.strategy).survives for t in history):
            return
        found = []
        for copies in (1, 2):  # By its replicas, or by second owners.
            model = CostModel(self._profile, job.source.shape, job.global_batch, job.row_length, copies)
            sampler = Sampler(job.space(model, surviving=copies == 1), model, job.memory_limit_bytes, job.seed)
            tried = {trial.strategy for trial in sampler.learn(history)}
            found += [(sampler.time_s(best), best)] if (best := sampler.optimum()) else []
        time_s, strategy = min(found, key=lambda entry: entry[0], default=(0, None))
        if not strategy or strategy in tried:
            return
        if deadline := budget.trial_deadline(history, time_s, False):
            self._try(strategy, Terms(deadline=deadline))
            self._display.trial(self._study.trials()[-1])

    def _for_slow_links(self, winner: TrialRecord, careful: bool) -> list[Plan]:
        own = self._space.layout(winner.strategy)
        ran = [(self._space.layout(t.strategy), t.timed_s) for t in self._study.trials() if t.timed_s]
        careful = careful and own.survives
        return for_slow_links(own, [entry for entry in ran if not careful or entry[0].survives], self._job)

    def _next_trial(self, left: int, budget: Budget) -> str | None:
        """Runs it, or returns why the search ends."""
        history, spent = self._standing(), "the rest of the budget is needed to confirm and check"
        fastest_s = min((t.step_time_s for t in history if t.step_time_s), default=1)
        if budget.trial_deadline(history, fastest_s, False) is None:
            return spent  # Proposing takes seconds too.
        if (strategy := self._sampler.propose(history, left, self._first)) is None:
            return "no untried plan is predicted to fit and to win"
        fused, compiled = self._job.fused, bool(strategy.step.compile)
        deadline = budget.trial_deadline(history, self._sampler.time_s(strategy), compiled and not fused)
        if deadline is not None:
            # An earlier run's times may be from a quieter machine.
            alike = (t for t in history if t.number >= self._earlier and t.strategy.step.compile in (fused, compiled))
            rivals = [t.step_time_s for t in alike if t.step_time_s and (t.uniform or not strategy.uniform)]
            self._try(strategy, Terms(True, HOPELESS * min(rivals, default=math.inf), deadline))
            self._display.trial(last := self._study.trials()[-1])
        return spent if not deadline or last.interrupted else None

    def _standing(self) -> list[TrialRecord]:
        """What failed in an earlier run is forgotten, and so tried again: its cause may have been mended."""
        trials = self._study.trials()
        return [t for t in trials if t.number >= self._earlier or t.state != "failed" or t.interrupted]

    def _unmeasured_uniform(self) -> list[int]:
        dropped = self._study.get("dropped")
        known = [t for t in self._study.trials() if t.uniform and t.state != "failed" and str(t.number) not in dropped]
        return sorted({bare.tp["embed"] for bare in self._space.uniform()} - {t.strategy.tp["embed"] for t in known})

    def _plan(self, strategy: Strategy) -> Plan:
        return self._job.plan_of(self._space.layout(strategy), self._sampler.predict(strategy))

    def _plan_of(self, trial: TrialRecord) -> Plan:
        return self._plan(trial.strategy)

    def _try(self, strategy: Strategy, terms: Terms) -> None:
        number, prediction = len(self._study.trials()), self._sampler.predict(strategy)
        log, end = f"logs/trial-{number}.log", partial(self._study.end_trial, number)
        self._study.start_trial(
            *self._space.as_trial(strategy),
            **strategy.to_fields(),
            predicted_step_time_s=prediction.step_time_s,
            predicted_peak_memory_bytes=prediction.peak_memory_bytes,
            log=log,
        )
        try:
            result = asdict(run_trial(self._supervisor, self._job, self._plan(strategy), self._out / log, terms))
        except WorkerFailure as failure:
            late = failure.cause == "hang" and time.monotonic() > terms.deadline
            end("oom" if failure.cause == "oom" else "failed", reason=INTERRUPTED if late else failure.reason)
        except KeyboardInterrupt:
            self._study.end_stranded_trials()
            raise
        else:
            if result.pop("hopeless"):
                time_s = result.pop("step_time_s")
                reason = (
                    f"cut early: {format_seconds(time_s)} a step, against {format_seconds(terms.hopeless_s / HOPELESS)}"
                )
                end("pruned", pruned_step_time_s=time_s, reason=reason, **result)
            else:
                end("complete", tokens_per_s=self._rate(result["step_time_s"]), **result)

    def _rate(self, step_time_s: float) -> float:
        return self._job.step_tokens / step_time_s

    def _expected_s(self, trial: TrialRecord) -> float | None:
        return self._sampler.time_s(trial.strategy) if trial.strategy.step.compile == self._job.fused else None

    def _measure_again(self, trial: TrialRecord) -> float:
        plan, log = self._plan_of(trial), self._out / f"logs/confirm-{trial.number}.log"
        return run_trial(self._supervisor, self._job, plan, log, Terms(detailed=False)).step_time_s

    def _why_none(self) -> str:
        failed = [trial for trial in self._standing() if trial.state in ("failed", "oom") and not trial.interrupted]
        if dropped := self._study.get("dropped"):
            number, reason = next(iter(dropped.items()))
            return f"No plan could be confirmed. Trial {number} {reason}"
        first = next((trial for trial in failed if trial.state == "failed"), failed[0])
        log = self._out / str(first.log)
        message = f"No plan ran in {len(failed)} trials. Trial {first.number}: {first.reason} (log: {log})."
        if first.state == "oom":
            least = min(trial.predicted_peak_memory_bytes or 0 for trial in failed)
            message += f" The smallest of them is predicted to need {format_bytes(least)} a rank."
            message += " Give a higher --memory-limit or more ranks, with another --out."
        return message

    def _tuned_plan(self, verdict: Verdict) -> Plan:
        job = self._job
        measured = Measured(
            step_time_s=verdict.step_time_s,
            tokens_per_s=self._rate(verdict.step_time_s),
            peak_memory_bytes=verdict.winner.peak_memory_bytes,
            best_uniform_step_time_s=verdict.uniform_step_time_s,
            best_uniform_tp=verdict.uniform.strategy.tp["embed"] if verdict.uniform else None,
            unmeasured_uniform_tp=self._unmeasured_uniform() or None,
            mixed_speedup=verdict.speedup,
            mixed_speedup_interval=list(verdict.interval) if verdict.interval else None,
            rounds=verdict.rounds,
            trial=verdict.winner.number,
            breakdown_s=verdict.winner.breakdown_s,
            energy_per_token_j=verdict.winner.energy_per_token_j,
            throttled=verdict.winner.throttled,
        )
        plan = self._plan_of(verdict.winner)
        return plan.model_copy(update={"measured": measured, "tuned_on": job.tuned_on})
