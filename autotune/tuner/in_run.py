"""The tuner of `autotune train`: a contest for each situation that the run meets. See docs/tuning.md."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median

from autotune.job import Job
from autotune.planner.replan import model_in
from autotune.report.display import comparison_words
from autotune.strategy import Strategy
from autotune.study.turns import RunStudy
from autotune.tuner.contest import FEWEST_STEPS, Choice, Contest
from autotune.tuner.sampler import Sampler
from autotune.tuner.standings import Turn, compare
from profiles.format import Profile
from profiles.memory import heaviest_peak_bytes
from trainer.capacity import most_rank_bytes
from trainer.comm.world import weight_bytes
from trainer.files import write_record
from trainer.layout.shards import Layout, resolve
from trainer.plan import Measured, Plan
from trainer.run.controller.tuner import Assignment, Situation, Tell
from trainer.run.protocol import PeakMeter, StepReport
from trainer.units import counted, format_seconds

REGROUP_S = {"cpu": 0.5, "cuda": 30.0}  # A guess at a switch, besides the state that moves, until one is timed.
MOVED_BYTES = 6  # For each trained element: half of its weight and its moments.
HOST_SHARE = 0.8  # Of a host's memory.


class LiveSearch:
    def __init__(self, job: Job, profile: Profile, study: RunStudy, folder: Path, profiling_s: float) -> None:
        self._job, self._profile, self._study, self._folder = job, profile, study, folder
        self.meter: PeakMeter = partial(heaviest_peak_bytes, job.memory_limit_bytes, job.data)
        self.profiling_s, self.links_s = profiling_s, study.links_s
        study.set(memory_limit_bytes=job.memory_limit_bytes)
        # A situation is known by its words. The job as it was launched has None.
        self._contests: dict[str | None, Contest] = {}
        self._numbers: dict[tuple[str | None, Strategy], int] = {}
        self._booked_s: dict[str | None, float] = {}
        self._switches_s: list[float] = []
        self._situation: Situation | None = None
        self._words: str | None = None
        self._running: Strategy | None = None
        self._incumbent: Strategy | None = None  # The plan that the run had when its links changed.
        self._settled, self._after_a_break = False, True

    @property
    def _contest(self) -> Contest:
        return self._contests[self._words]

    @property
    def out_of_memory(self) -> bool:
        return "oom" in self._contest.ruled_out.values()

    def assign(self, situation: Situation, steps_left: int, held_as: Plan | None, tell: Tell) -> Assignment | None:
        self._study.keep_links(self.links_s)
        if situation != self._situation:
            self._enter(situation, tell)
        contest, choice = self._contest, None
        if self._incumbent and not (contest.turns or contest.ruled_out):
            choice = Choice(self._incumbent, FEWEST_STEPS)
        held = resolve(held_as, self._job.source.shape) if held_as else None
        choice = choice or contest.choose(steps_left, self._switch_s(), partial(self._reversible, held))
        self._running = choice.strategy if choice else None
        if not choice:
            if not self._settled:
                tell("tuned", "No plan of the search is left that can run.")
            self._settled = True
            return None
        if choice.steps is None and not self._settled:
            tell("tuned", self._verdict("settles on"))
        self._settled = choice.steps is None
        return Assignment(self._plan(choice.strategy), self._number(choice.strategy), choice.steps)

    def _enter(self, situation: Situation, tell: Tell) -> None:
        self._interrupt()
        before, self._situation, self._words = self._situation, situation, self._describe(situation)
        self._incumbent = self._running if before and before.workers == situation.workers else None
        self._settled, self._after_a_break = False, True
        if before or self._words:
            tell("tuning", f"The search reopens {self._words or 'with all ranks and links as at the start'}.")
        if self._words in self._contests:
            return
        job = self._job
        model = model_in(situation, self._profile, job.source.shape, job.global_batch, job.row_length)
        self._contests[self._words] = contest = Contest(
            Sampler(job.space(model), model, job.memory_limit_bytes, job.seed)
        )
        # What failed in an earlier start is tried again: its cause may have been mended.
        earlier = {
            t.number: t for t in self._study.trials if t.situation == self._words and t.state in ("complete", "oom")
        }
        for trial in earlier.values():
            self._numbers[self._words, trial.strategy] = trial.number
            if trial.state == "oom":
                contest.ruled_out[trial.strategy] = "oom"
            elif trial.peak_memory_bytes:
                contest.peaks_bytes[trial.strategy] = trial.peak_memory_bytes
        contest.turns = [
            Turn(earlier[turn["trial"]].strategy, turn["times_s"], turn["tokens"], turn["after_a_break"])
            for turn in self._study.turns
            if turn["trial"] in earlier
        ]
        self._booked_s[self._words] = contest.excess_s()

    def _describe(self, situation: Situation) -> str | None:
        words = []
        if lost := sorted(set(range(self._job.world_size)) - set(situation.workers)):
            words.append(f"without {'workers' if lost[1:] else 'worker'} {', '.join(map(str, lost))}")
        if links := [f"{a} and {b}" for a, b in situation.slow_links]:
            words.append(f"with {'slow links' if links[1:] else 'a slow link'} between workers {', '.join(links)}")
        return ", and ".join(words) or None

    def _plan(self, strategy: Strategy) -> Plan:
        sampler = self._contest.sampler
        return self._job.plan_of(sampler.space.layout(strategy), sampler.predict(strategy))

    def _number(self, strategy: Strategy) -> int:
        if (key := (self._words, strategy)) not in self._numbers:
            sampler, prediction = self._contest.sampler, self._contest.sampler.predict(strategy)
            whole = sampler.space.world_size == self._job.world_size  # Optuna wants the same choices in all trials.
            self._numbers[key] = self._study.start(
                strategy,
                sampler.space.as_trial(strategy) if whole else ({}, {}),
                predicted_step_time_s=prediction.step_time_s,
                predicted_peak_memory_bytes=prediction.peak_memory_bytes,
                situation=self._words,
                log="logs/train.log",
            )
        return self._numbers[key]

    def _switch_s(self) -> float:
        if self._switches_s:
            return median(self._switches_s)
        job, sampler = self._job, self._contest.sampler
        moved_bytes = MOVED_BYTES * job.source.shape.trained_elements / sampler.space.world_size
        return REGROUP_S[job.device_type] + sampler.model.swap_s(moved_bytes)

    def _reversible(self, held: Layout | None, strategy: Strategy) -> bool:
        """On the way there and on the way back, the state that is left waits in host memory."""
        job, sampler = self._job, self._contest.sampler
        if not held:
            return True
        states = [
            max(each.state_bytes(weight_bytes(job.device_type))) for each in (held, sampler.space.layout(strategy))
        ]
        needed = states[0] + sampler.predict(strategy).peak_memory_bytes if job.device_type == "cpu" else max(states)
        return bool(needed <= HOST_SHARE * most_rank_bytes("cpu", max(job.hosts)))

    def measured(self, peak_bytes: int) -> None:
        assert self._running
        self._contest.peaks_bytes[self._running] = peak_bytes

    def timed(self, reports: Sequence[StepReport], lead_s: float | None, tell: Tell) -> None:
        strategy = self._running
        assert strategy
        contest, number, times_s = self._contest, self._number(strategy), _own_times_s(reports)
        turn = {
            "times_s": times_s,
            "tokens": [report.tokens for report in reports],
            "after_a_break": self._after_a_break,
        }
        contest.turns.append(Turn(strategy, **turn))  # type: ignore[arg-type]
        self._after_a_break, standings = False, contest.standings()
        if lead_s is not None:
            self._switches_s.append(max(lead_s - median(times_s), 0))
        time_s = median(times_s)
        if first := self._study.trials[number].state == "running":
            peak = contest.peaks_bytes.get(strategy)
            rate = median(report.tokens for report in reports) / time_s
            self._study.end(number, "complete", step_time_s=time_s, tokens_per_s=rate, peak_memory_bytes=peak)
        self._study.add_turn(trial=number, step=reports[-1].step, **turn)
        self._study.estimate({self._number(plan): standings.time_s(plan) for plan in contest.timed})
        self._write_plan()
        if first:
            tell("trial", f"Trial {number} takes {format_seconds(time_s)} a step in its first turn: {strategy.words}.")

    def failed(self, oom: bool, reason: str) -> None:
        strategy = self._running
        assert strategy
        self._contest.ruled_out[strategy] = "oom" if oom else "failed"
        self._study.end(self._number(strategy), "oom" if oom else "failed", reason=reason)
        self._running, self._settled = None, False
        self._write_plan()

    def take_excess_s(self) -> float:
        booked_s = sum(self._booked_s.values())
        self._booked_s = {words: max(self._booked_s[words], c.excess_s()) for words, c in self._contests.items()}
        return sum(self._booked_s.values()) - booked_s

    def close(self, tell: Tell) -> None:
        self._study.keep_links(self.links_s)
        if self._situation and not self._settled and self._contest.timed:
            tell("tuned", self._verdict("ends with the search still open, and the leader is"))
        self._interrupt()

    def _interrupt(self) -> None:
        if self._running and self._study.trials[number := self._number(self._running)].state == "running":
            self._study.end(number, "pruned", reason="the run ended or its world changed before a step was timed")
            del self._numbers[self._words, self._running]

    def _verdict(self, verb: str) -> str:
        contest, leader = self._contest, self._contest.leader()
        assert leader
        time_s, steps = contest.standings().time_s(leader), sum(len(turn.times_s) for turn in contest.turns)
        words = f"The run {verb} trial {self._number(leader)}, at {format_seconds(time_s)} a step: {leader.words}. "
        words += f"It has timed {counted(len(contest.timed), 'plan')} in {counted(steps, 'step')}."
        if (old := self._incumbent) and old != leader and old in contest.timed:
            found = comparison_words(*compare(contest.turns, leader, old, len(contest.timed) - 1))
            words += f" Against the plan that it had, trial {self._number(old)}, it is {found}."
        return words

    def _write_plan(self) -> None:
        """The best so far for the job as it was launched."""
        job, contest = self._job, self._contest
        if self._words or not self._study.has_a_file:  # A later start knows its own plan.json only by the study.
            return
        if not (leader := contest.leader()):
            with suppress(OSError):
                (self._folder / "plan.json").unlink()
            return
        standings, (uniform, found) = contest.standings(), contest.against_uniform()
        measured = Measured(
            step_time_s=(time_s := standings.time_s(leader)),
            tokens_per_s=median(n for turn in contest.turns for n in turn.tokens) / time_s,
            peak_memory_bytes=contest.peaks_bytes.get(leader),
            best_uniform_step_time_s=standings.time_s(uniform) if uniform else None,
            best_uniform_tp=uniform.tp["embed"] if uniform else None,
            mixed_speedup=found.speedup if found else None,
            mixed_speedup_interval=[found.low, found.high] if found else None,
            rounds=sum(turn.plan == leader for turn in contest.turns),
            trial=self._number(leader),
        )
        plan = self._plan(leader).model_copy(update={"measured": measured, "tuned_on": job.tuned_on})
        with suppress(OSError):  # On a full disk, the training goes on.
            write_record(self._folder / "plan.json", plan)


def _own_times_s(reports: Sequence[StepReport]) -> list[float]:
    """Without data, saves and evaluations. A report has the update of the step before, unless a pause came between."""
    updates_s = [report.laps_s["update"] for report in reports if "update" in report.laps_s] or [0.0]
    return [
        sum(report.laps_s.get(lap, 0.0) for lap in ("work", "wait")) + report.laps_s.get("update", median(updates_s))
        for report in reports
    ]
