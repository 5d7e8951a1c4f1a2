"""The executor of `autotune run`. It gives the tuner's plans their turns on steps that are thrown away."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from statistics import fmean, median

from autotune.cost.topology import Topology
from autotune.job import Job
from autotune.planner.shortfall import four_bit_words, shortfall_words
from autotune.planner.space import is_standard, is_uniform
from autotune.report.display import Display
from autotune.strategy import Strategy
from autotune.study.history import History
from autotune.study.record import INTERRUPTED, UNCONFIRMED, Study, TrialRecord
from autotune.tuner.budget import Budget
from autotune.tuner.resilience import RecoveryTrials, for_slow_links
from autotune.tuner.sampler import FEWEST_STEPS, PlanSampler, Stakes
from autotune.tuner.trial import Measurement, Terms, run_trial
from profiles.format import Profile
from trainer.errors import RunError
from trainer.layout.shards import Layout
from trainer.plan import Measured, Plan
from trainer.units import counted, format_bytes, format_seconds
from trainer.workers.supervisor import Supervisor, WorkerFailure

HOPELESS = 1.3  # A trial is pruned when it is this much slower than the plan that it must beat.
RECOVERY_TRIALS_SHARE = 0.3  # With --mtbf, they get this share of what is left of the budget.
# With no budget, a turn must pay for itself within so many steps of training, or in more if they are this short.
HORIZON, SHORT_S, BUDGETED_HORIZON = 1000, 0.25, 10**6
# With no budget, the verdict's interval is narrowed only until the turns are so many, or have taken so long.
PROVING_TURNS, PROVING_S = 20, 60


def stakes_of(history: History, new_plans: int, budgeted: bool) -> Stakes:
    switch_s = median([trial.start_s for trial in history.trials if trial.start_s] or [0])
    if budgeted:
        return Stakes(BUDGETED_HORIZON, switch_s, True, new_plans, True)
    steps_s = [fmean(turn["times_s"]) for turn in history.turns]
    spent_s = sum(steps_s) + sum(switch_s + sum(turn["times_s"]) for turn in history.turns)
    horizon = HORIZON * max(1, SHORT_S / min(steps_s, default=SHORT_S))
    return Stakes(horizon, switch_s, True, new_plans, len(steps_s) < PROVING_TURNS and spent_s < PROVING_S)


def _resumed(study: Study) -> History:
    """Forgets the failures of later turns, whose cause may have been mended, and another release's later turns."""
    study.set("dropped", {})
    turns, release = study.turns(), version("tp-autotune")
    if study.get("release") != release:  # Its trainer had another speed.
        turns = [turn for turn in turns if turn.get("first")]
        study.set("drills", {})
    # A study from before the turns were stored has only each trial's time.
    begun = {turn["trial"] for turn in turns if turn.get("first")}
    firsts = [{"trial": t.number, "times_s": [t.timed_s], "first": True} for t in study.trials() if t.timed_s]
    study.set("turns", [turn for turn in firsts if turn["trial"] not in begun] + turns)
    study.set("release", release)
    return History(study)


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
        seeds: Sequence[Layout] = (),
    ) -> None:
        self._supervisor, self._job, self._profile, self._out, self._display = supervisor, job, profile, out, display
        self._planner = planner = job.planner(Topology.of(profile))
        self._compiling, self._history = compiling, _resumed(study)
        splits = {split for block in job.source.shape.blocks for split in block.splits[1:]}
        splits -= {"cp"} if planner.topology.costs.documents else set()  # Placing documents takes its place.
        if splits and job.world_size > 1 and not planner.topology.costs.splits:
            display.warn(
                "The profile has no measurement of ep or cp, so neither is searched. For those, make a new profile, "
                "or give another --out."
            )
        first = [found for found in map(planner.space.strategy_for, seeds) if found]
        if unreached := len(seeds) - len(first):
            display.warn(
                f"{unreached} of the {len(seeds)} plans of --start-from have splits, groups or stages that the search "
                "does not make on these hosts, and are not tried."
            )
        self._sampler = PlanSampler(planner, self._history, None, first, compiling)

    def run(self, trials: int, deadline: float, mtbf_s: float | None = None) -> Plan:
        """`trials` counts the study's, over all resumes. `deadline` is on time.monotonic()'s clock."""
        job, sampler = self._job, self._sampler
        if mtbf_s and deadline < math.inf:
            deadline -= RECOVERY_TRIALS_SHARE * max(deadline - time.monotonic(), 0)
        spare = 1 if mtbf_s and job.world_size > 1 and trials > 1 else 0  # It is for a plan with replicated state.
        budget = Budget(deadline, job, self._planner.topology.costs.element_s)
        with self._display.bar("Trials") as advance:
            while True:
                new_plans = 0 if self._overran else trials - spare - len(sampler.evidence.trials)
                stakes = stakes_of(self._history, new_plans, deadline < math.inf)
                choice = sampler.choose(stakes, lambda plan: bool(budget.turn_deadline(sampler.evidence, plan)))
                if not (choice and choice.steps):
                    break
                advance((turns := len(self._history.turns)) / max(trials + 4, turns + 2))
                self._turn(choice.strategy, choice.steps, budget.turn_deadline(sampler.evidence, choice.strategy) or 0)
            if spare:
                self._try_surviving(budget, len(sampler.evidence.trials) < trials)
        if not (winner := sampler.evidence.winner()):
            raise RunError(self._why_none())
        self._say_why_it_ended(trials, budget)
        measured, goodput, fallback = self._result(winner), None, None
        if mtbf_s:
            self._display.say("Timing a save and the loss of a rank...")
            drills = RecoveryTrials(self._supervisor, job, self._profile, self._history, self._out)
            goodput, fallback = drills.choose(measured, self._plan, self._time_again, mtbf_s)
            if goodput.chosen.trial != measured.trial:
                winner, time_s = self._history.trials[goodput.chosen.trial].strategy, goodput.chosen.step_time_s
                kept = {
                    key: value if "best" in key else None
                    for key, value in measured
                    if "best" in key or "speedup" in key
                }
                rate = job.step_tokens / time_s
                measured = self._result(winner).model_copy(update=kept | {"step_time_s": time_s, "tokens_per_s": rate})
        fallbacks = [*filter(None, [fallback]), *self._for_slow_links(winner, bool(mtbf_s))] or None
        found = {"measured": measured, "tuned_on": job.tuned_on, "goodput": goodput, "fallbacks": fallbacks}
        return self._plan(winner).model_copy(update=found)

    @property
    def _overran(self) -> bool:
        """Says whether the budget has ended a trial of this start."""
        return any(trial.interrupted for trial in self._history.trials[self._history.earlier :])

    def _say_why_it_ended(self, trials: int, budget: Budget) -> None:
        known = self._sampler.evidence
        if self._sampler.out_of_turns:
            reason = "one start makes no more, and the same command goes on"
        elif len(known.trials) >= trials:
            reason = "--trials allows no more plans"
        elif self._overran or any(not budget.turn_deadline(known, p) for p in known.untried[:1]):
            reason = "the rest of the budget is needed to check the winner"
        else:
            reason = "more timing is not expected to gain what it costs"
        counts = f"{counted(len(known.trials), 'trial')}, which were timed {counted(len(known.turns), 'time')} in all"
        self._display.say(f"Stopping after {counts}: {reason}.")
        if self._compiling and not self._job.fused and not any(plan.step.compile for plan in known.trials):
            self._display.say("torch.compile was not tried. That takes a higher --trials or --budget.")

    def _result(self, winner: Strategy) -> Measured:
        """Adds the uniform degrees that may be faster, but whose trials failed or were never reached."""
        known, hope = self._sampler.evidence, self._sampler.hope
        failed = [plan for plan, trial in known.trials.items() if trial.state == "failed"]
        missed = [plan for plan in known.untried if not known.leader(is_uniform) or hope(plan, winner) < 0]
        settled = {plan.tp["embed"] for plan in known.trials if plan.uniform and plan not in failed}
        degrees = sorted({plan.tp["embed"] for plan in failed + missed if plan.uniform} - settled)
        return known.result(winner, self._job.step_tokens).model_copy(update={"unmeasured_uniform_tp": degrees or None})

    def _try_surviving(self, budget: Budget, has_room: bool) -> None:
        """Tries the best plan that holds all of its state twice. If none has run, it does so even past --trials."""
        known, space = self._sampler.evidence, self._planner.space
        if not has_room and any(space.layout(plan).survives for plan in known.turn_counts):
            return
        factors, found = known.posterior.factors, []
        for copies in (1, 2):  # The state is held twice by the plan's own replicas, or else by second owners.
            planner = self._job.planner(self._planner.topology, copies, surviving=copies == 1)
            found += planner.candidates(1, (), factors, self._sampler.usable_bytes(known))[:1]
        best = min(found, key=lambda entry: entry.judged_s, default=None)
        if not best or best.strategy in known.trials:
            return
        if deadline := budget.turn_deadline(known, best.strategy):
            self._turn(best.strategy, FEWEST_STEPS, deadline, prunable=False)

    def _for_slow_links(self, winner: Strategy, careful: bool) -> list[Plan]:
        own, known = self._planner.space.layout(winner), self._sampler.evidence
        ran = [(self._planner.space.layout(plan), known.measured.time_s(plan)) for plan in known.turn_counts]
        careful = careful and own.survives
        return for_slow_links(own, [entry for entry in ran if not careful or entry[0].survives], self._job)

    def _plan(self, strategy: Strategy) -> Plan:
        return self._job.plan_of(self._planner.space.layout(strategy), self._planner.predict(strategy))

    def _measure(self, strategy: Strategy, log: str, terms: Terms) -> Measurement:
        return run_trial(self._supervisor, self._job, self._plan(strategy), self._out / log, terms)

    def _time_again(self, trial: TrialRecord) -> float:
        return self._measure(trial.strategy, f"logs/confirm-{trial.number}.log", Terms(FEWEST_STEPS)).step_time_s

    def _to_beat_s(self, strategy: Strategy) -> float:
        """A baseline is compared only with its own kind. An earlier start's times may be from a quieter machine."""
        family = self._planner.family
        among = next((kind for kind in (is_uniform, is_standard) if kind(family(strategy))), bool)
        trials = (t for t in self._history.trials[self._history.earlier :] if t.state == "complete")
        alike = (t for t in trials if t.strategy.step.compile in (self._job.fused, strategy.step.compile))
        return min((t.step_time_s for t in alike if t.step_time_s and among(family(t.strategy))), default=math.inf)

    def _turn(self, strategy: Strategy, steps: int, deadline: float, prunable: bool = True) -> None:
        """A plan's first turn is its trial, which also measures its memory and where its time goes."""
        history, first = self._history, strategy not in self._sampler.evidence.trials
        number = self._sampler.ask(strategy, f"logs/trial-{len(history.trials)}.log")
        to_beat_s = self._to_beat_s(strategy) if prunable else math.inf
        terms = Terms(None, HOPELESS * to_beat_s, deadline) if first else Terms(steps)
        try:
            result = asdict(self._measure(strategy, f"logs/{'trial' if first else 'confirm'}-{number}.log", terms))
        except WorkerFailure as failure:
            if not first:
                history.tell(number, "failed", reason=f"{UNCONFIRMED}: {failure}")
            elif failure.cause == "hang" and time.monotonic() > deadline:
                history.tell(number, "failed", reason=INTERRUPTED)
            else:
                history.tell(number, "oom" if failure.cause == "oom" else "failed", reason=failure.reason)
        except KeyboardInterrupt:
            if first:
                history.tell(number, "failed", reason=INTERRUPTED)
            raise
        else:
            times_s, time_s = result.pop("times_s"), result.pop("step_time_s")
            if result.pop("hopeless"):
                reason = f"cut early: {format_seconds(time_s)} a step, against {format_seconds(to_beat_s)}"
                history.tell(number, "pruned", pruned_step_time_s=time_s, reason=reason, **result)
            elif first:
                history.tell(
                    number, "complete", step_time_s=time_s, tokens_per_s=self._job.step_tokens / time_s, **result
                )
            self._sampler.add_turn(number, times_s, first=first)
        if first:
            self._display.trial(history.trials[number])

    def _why_none(self) -> str:
        failed = [trial for trial in self._sampler.evidence.trials.values() if trial.state in ("failed", "oom")]
        if dropped := next((trial for trial in failed if trial.unconfirmed), None):
            return f"No plan could be confirmed. Trial {dropped.number} {dropped.reason}"
        first = next((trial for trial in failed if trial.state == "failed"), failed[0])
        log = self._out / str(first.log)
        message = f"No plan ran in {len(failed)} trials. Trial {first.number}: {first.reason} (log: {log})."
        if first.state == "oom":
            job, least = self._job, min(trial.predicted_peak_memory_bytes or 0 for trial in failed)
            words = [
                f"The smallest of them is predicted to need {format_bytes(least)} a rank.",
                shortfall_words(self._sampler.planner, job.limits),
                four_bit_words(job.source, job.hosts, job.device_type, job.limits, job.seq_len),
                "Give a higher --memory-limit or more ranks, with another --out.",
            ]
            message = " ".join(filter(None, [message, *words]))
        return message
