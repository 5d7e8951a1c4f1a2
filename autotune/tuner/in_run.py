"""The executor of `autotune train`. It gives the tuner's plans their turns on the run's own steps.

Each set of ranks and links that the run meets has a sampler of its own, on the one study.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median

from autotune.job import Job
from autotune.planner.replan import topology_in
from autotune.report.display import comparison_words
from autotune.strategy import Strategy
from autotune.study.history import History
from autotune.study.standings import compare
from autotune.tuner.sampler import FEWEST_STEPS, Choice, PlanSampler, Stakes
from profiles.format import Profile
from profiles.memory import heaviest_peak_bytes
from trainer.capacity import most_rank_bytes
from trainer.comm.world import weight_bytes
from trainer.files import write_record
from trainer.layout.resolving import resolve
from trainer.layout.shards import Layout
from trainer.plan import Plan
from trainer.run.controller.tuner import Assignment, ClusterState, Tell
from trainer.run.protocol import PeakMeter, StepReport
from trainer.units import counted, format_seconds

REGROUP_S = {"cpu": 0.5, "cuda": 30.0}  # Until a switch is timed, it takes this and the time to move the state.
MOVED_BYTES = 6  # Half of each trained element's weight and moments move.
HOST_SHARE = 0.8  # The state that waits may take this share of a host's memory.


class LiveSearch:
    def __init__(self, job: Job, profile: Profile, history: History, folder: Path, profiling_s: float) -> None:
        self._job, self._profile, self._history, self._folder = job, profile, history, folder
        self.meter: PeakMeter = partial(heaviest_peak_bytes, job.limits, job.data)
        self.profiling_s = profiling_s
        self.links_s = self._stored_links_s = {(a, b): time_s for a, b, time_s in history.get("links", [])}
        history.set(memory_limit_bytes=job.limits.most)
        # A cluster state is known by its words. The job as it was launched has None.
        self._samplers: dict[str | None, PlanSampler] = {}
        self._booked_s: dict[str | None, float] = {}
        self._estimates_s = {str(trial.number): trial.step_time_s for trial in history.trials if trial.timed_steps}
        self._switches_s: list[float] = []
        self._cluster: ClusterState | None = None
        self._words: str | None = None
        self._running: Strategy | None = None
        self._incumbent: Strategy | None = None  # This is the plan that the run had when its links changed.
        self._settled, self._peak_bytes = False, 0

    @property
    def _sampler(self) -> PlanSampler:
        return self._samplers[self._words]

    @property
    def out_of_memory(self) -> bool:
        return any(trial.state == "oom" for trial in self._sampler.evidence.trials.values())

    def assign(self, cluster: ClusterState, steps_left: int, held_as: Plan | None, tell: Tell) -> Assignment | None:
        self._keep_links()
        if cluster != self._cluster:
            self._enter(cluster, tell)
        sampler, choice = self._sampler, None
        trial = sampler.evidence.trials.get(self._running) if self._running else None
        if trial and trial.state == "running":  # A fault has cut its first turn short.
            choice = Choice(trial.strategy, FEWEST_STEPS)
        elif self._incumbent and not sampler.evidence.trials:
            choice = Choice(self._incumbent, FEWEST_STEPS)
        held = resolve(held_as, self._job.source.shape) if held_as else None
        choice = choice or sampler.choose(Stakes(steps_left, self._switch_s()), partial(self._reversible, held))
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

    def _keep_links(self) -> None:
        if self.links_s != self._stored_links_s:
            self._stored_links_s = dict(self.links_s)
            self._history.set(links=[[*link, time_s] for link, time_s in self.links_s.items()])

    def _enter(self, cluster: ClusterState, tell: Tell) -> None:
        self._interrupt()
        before, self._cluster, self._words = self._cluster, cluster, self._describe(cluster)
        self._incumbent = self._running if before and before.workers == cluster.workers else None
        if before or self._words:
            tell("tuning", f"The search reopens {self._words or 'with all ranks and links as at the start'}.")
        if self._words not in self._samplers:
            planner = self._job.planner(topology_in(cluster, self._profile))
            self._samplers[self._words] = PlanSampler(planner, self._history, self._words)
            self._booked_s[self._words] = self._sampler.evidence.excess_s()
        self._settled, self._sampler.after_a_break = False, True

    def _describe(self, cluster: ClusterState) -> str | None:
        words = []
        if lost := sorted(set(range(self._job.world_size)) - set(cluster.workers)):
            words.append(f"without {'workers' if lost[1:] else 'worker'} {', '.join(map(str, lost))}")
        if links := [f"{a} and {b}" for a, b in cluster.slow_links]:
            words.append(f"with {'slow links' if links[1:] else 'a slow link'} between workers {', '.join(links)}")
        return ", and ".join(words) or None

    def _plan(self, strategy: Strategy) -> Plan:
        planner = self._sampler.planner
        return self._job.plan_of(planner.space.layout(strategy), planner.predict(strategy))

    def _number(self, strategy: Strategy) -> int:
        return self._sampler.ask(strategy, "logs/train.log")

    def _switch_s(self) -> float:
        if self._switches_s:
            return median(self._switches_s)
        job, topology = self._job, self._sampler.planner.topology
        ranks = sum(topology.hosts)
        moved_bytes = MOVED_BYTES * job.source.shape.trained_elements / ranks
        moving_s = topology.costs.collective_s("send_recv", min(ranks, 2), 1, moved_bytes, min(len(topology.hosts), 2))
        return REGROUP_S[job.device_type] + moving_s

    def _reversible(self, held: Layout | None, strategy: Strategy) -> bool:
        """On the way there and on the way back, the state that is left waits in host memory."""
        job, planner = self._job, self._sampler.planner
        if not held:
            return True
        layouts = held, planner.space.layout(strategy)
        states = [max(each.state_bytes(weight_bytes(job.device_type))) for each in layouts]
        needed = states[0] + planner.predict(strategy).peak_memory_bytes if job.device_type == "cpu" else max(states)
        return bool(needed <= HOST_SHARE * most_rank_bytes("cpu", max(job.hosts)))

    def measured(self, peak_bytes: int) -> None:
        self._peak_bytes = peak_bytes

    def timed(self, reports: Sequence[StepReport], lead_s: float | None, tell: Tell) -> None:
        strategy, history = self._running, self._history
        assert strategy
        number, times_s, tokens = self._number(strategy), _own_times_s(reports), [report.tokens for report in reports]
        time_s = median(times_s)
        if lead_s is not None:
            self._switches_s.append(max(lead_s - time_s, 0))
        if first := history.trials[number].state == "running":
            peak_bytes, self._peak_bytes = self._peak_bytes or None, 0
            rate = median(tokens) / time_s
            history.tell(number, "complete", step_time_s=time_s, tokens_per_s=rate, peak_memory_bytes=peak_bytes)
        # Where lengths vary widely, a step's time follows its attention as much as its tokens.
        work = {"work": [round(report.spread.work) for report in reports]} if self._job.batch_tokens else {}
        self._sampler.add_turn(number, times_s, step=reports[-1].step, tokens=tokens, **work)
        self._write_result()
        if first:
            tell("trial", f"Trial {number} takes {format_seconds(time_s)} a step in its first turn: {strategy.words}.")

    def failed(self, oom: bool, reason: str) -> None:
        assert self._running
        self._history.tell(self._number(self._running), "oom" if oom else "failed", reason=reason)
        self._running, self._settled = None, False
        self._write_result()

    def take_excess_s(self) -> float:
        booked_s = sum(self._booked_s.values())
        self._booked_s = {key: max(self._booked_s[key], s.evidence.excess_s()) for key, s in self._samplers.items()}
        return sum(self._booked_s.values()) - booked_s

    def close(self, tell: Tell) -> None:
        self._keep_links()
        if self._cluster and not self._settled and self._sampler.evidence.able:
            tell("tuned", self._verdict("ends with the search still open, and the leader is"))
        self._interrupt()

    def _interrupt(self) -> None:
        for trial in self._history.trials:
            if trial.state == "running":
                reason = "the run ended or its world changed before a step was timed"
                self._history.tell(trial.number, "pruned", reason=reason)

    def _verdict(self, verb: str) -> str:
        known = self._sampler.evidence
        leader = known.leader()
        assert leader
        time_s, steps = known.measured.time_s(leader), sum(len(turn.times_s) for turn in known.turns)
        words = f"The run {verb} trial {self._number(leader)}, at {format_seconds(time_s)} a step: {leader.words}. "
        words += f"It has timed {counted(len(known.able), 'plan')} in {counted(steps, 'step')}."
        if (old := self._incumbent) and old != leader and old in known.able:
            found = comparison_words(*compare(known.measured, leader, old, len(known.able) - 1))
            words += f" Against the plan that it had, trial {self._number(old)}, it is {found}."
        return words

    def _write_result(self) -> None:
        """Stores each plan's time from all of its turns. plan.json is the leader for the job as it was launched."""
        known = self._sampler.evidence
        self._estimates_s |= {str(known.trials[plan].number): known.measured.time_s(plan) for plan in known.able}
        self._history.set(estimates=self._estimates_s)
        if self._words or not self._history.has_a_file:  # A later start knows its own plan.json only by the study.
            return
        with suppress(OSError):  # On a full disk, the training goes on.
            if leader := known.leader():
                measured = known.result(leader, median(n for turn in self._history.turns for n in turn["tokens"]))
                plan = self._plan(leader).model_copy(update={"measured": measured, "tuned_on": self._job.tuned_on})
                write_record(self._folder / "plan.json", plan)
            else:
                (self._folder / "plan.json").unlink()


def _own_times_s(reports: Sequence[StepReport]) -> list[float]:
    """Leaves out data, saves and evaluations. A report has the previous step's update, unless a pause came between."""
    updates_s = [report.laps_s["update"] for report in reports if "update" in report.laps_s] or [0.0]
    return [
        sum(report.laps_s.get(lap, 0.0) for lap in ("work", "wait")) + report.laps_s.get("update", median(updates_s))
        for report in reports
    ]
