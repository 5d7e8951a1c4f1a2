"""What a search's folder holds at one moment, whether the search is done, is running or has failed."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from autotune.report.confirmation import Confirmation
from autotune.report.display import result_words, train_command
from autotune.study.record import Study, TrialRecord
from autotune.study.winner import stored_size, winning_trial
from profiles.format import load_profile
from trainer.errors import InputError
from trainer.files import is_claimed
from trainer.plan import load_plan
from trainer.units import format_seconds

LOG_BYTES = 6000  # So much of the end of a failed trial's log is shown.
STRANDED = "No search is running here, so it was stopped in this trial."
T = TypeVar("T")


class Findings:
    def __init__(self, folder: Path, study: Study, ended: bool = False) -> None:
        """`ended` is for the search itself, which still has its claim on the folder."""
        self.folder, self.job, self._problems = folder, study.get("job"), list[str]()
        self.running, self.in_training = not ended and is_claimed(folder), study.in_training
        self.plan = self._read("plan.json", load_plan)  # It is read first, so that the trials include its own.
        self.trials = [
            replace(t, reason=STRANDED) if t.state == "running" and not self.running else t for t in study.outcomes()
        ]
        self.profile = self._read("profile.json", load_profile)
        if self.plan and not winning_trial(self.plan, self.job, self.trials, self.profile):
            self._problems.append("plan.json is not the plan that this search wrote, so it is left out.")
            self.plan = None
        tuned_on = self.plan and self.plan.tuned_on
        stored = study.get("memory_limit_bytes") or self.job.get("memory_limit_bytes")
        self.memory_limit_bytes: int | None = stored or (tuned_on.memory_limit_bytes if tuned_on else None)
        self._placement = f" {words}" if self.plan and (words := study.get("placement_words")) else ""
        self.command = train_command(self.plan, folder, study.get("train_flags", [])) if self.plan else None

        self.confirmation, measured = Confirmation(self.trials, self.plan), self.plan and self.plan.measured
        self.confirmed_s = self.confirmation.times_s
        complete = (trial for trial in self.trials if trial.state == "complete" and not trial.situation)
        ranked = sorted(complete, key=lambda t: self.own_time_s(t) or 0)
        self._fastest = next(iter(ranked), None)
        self.winner = self.trials[measured.trial or 0] if measured else None
        self.leader = self.winner or self._fastest
        # If the verdict compares none, the rival is the best of the other kind, or else the next best.
        own = self.leader and self.kind(self.leader)
        self.rival = self.confirmation.rival or min(
            (trial for trial in ranked if trial is not self.leader),
            key=lambda t: (self.kind(t) == own, t.number not in self.confirmed_s, self.time_s(t)),
            default=None,
        )

    def kind(self, trial: TrialRecord) -> str:
        if trial.state == "pruned":
            return "pruned"
        return self.confirmation.baseline if self.confirmation.is_baseline(trial) else self.confirmation.other

    def role_words(self, trial: TrialRecord) -> str:
        best = f", the best {self.kind(trial)}" if trial is self.confirmation.rival else ""
        return ", the winner" if trial is self.winner else best

    def time_s(self, trial: TrialRecord) -> float | None:
        """Returns the best estimate of its step time, which is the confirmed one if it has one."""
        return self.confirmed_s.get(trial.number, trial.timed_s)

    def own_time_s(self, trial: TrialRecord) -> float | None:
        """Returns the step time of the trial itself. In a run, a trial is all of its plan's turns."""
        return self.time_s(trial) if self.in_training else trial.timed_s

    @property
    def times(self) -> list[tuple[str, Callable[[TrialRecord], float | None]]]:
        """Lists the step times that a table has for each trial, with their headings."""
        if self.in_training:
            return [("step time", self.time_s)]
        return [("confirmed", lambda trial: self.confirmed_s.get(trial.number)), ("trial step time", self.own_time_s)]

    def tokens_per_s(self, trial: TrialRecord) -> float | None:
        """Returns the rate that goes with time_s()."""
        if trial is self.winner and self.plan and self.plan.measured:
            return self.plan.measured.tokens_per_s
        time_s = self.time_s(trial)
        return trial.tokens_per_s and time_s and trial.tokens_per_s * (trial.timed_s or 0) / time_s

    def time_words(self, trial: TrialRecord) -> list[str]:
        """Returns its step times, of which the confirmed one comes first."""
        if not (own_s := self.own_time_s(trial)):
            return []
        if self.in_training or trial.number not in self.confirmed_s:
            return [f"{format_seconds(own_s)} a step"]
        confirmed = format_seconds(self.confirmed_s[trial.number])
        return [f"a confirmed {confirmed} a step", f"{format_seconds(own_s)} in its trial"]

    def state_words(self, trial: TrialRecord) -> str:
        return f"{trial.state}, winner" if trial is self.winner else trial.state

    def _read(self, name: str, load: Callable[[Path], T]) -> T | None:
        try:
            return load(self.folder / name) if os.path.lexists(self.folder / name) else None
        except InputError as error:
            self._problems.append(f"{error} It is left out.")
            return None

    @property
    def setting(self) -> str:
        job, counts = self.job, Counter(trial.state for trial in self.trials)
        tried = ", ".join(f"{count:,} {state}" for state, count in counts.most_common()) or "none"
        batch = f"{stored_size(job).words} in {job['precision']}"
        batch += f", timed on {job['data']}" if job.get("data") else ""
        return f"{job['hardware']}. {batch}. Trials: {tried}.{self._placement}"

    @property
    def sentences(self) -> list[tuple[str, str]]:
        """Lists the verdict's sentences, each with its weight as in result_words()."""
        problems, yet = [(problem, "warning") for problem in self._problems], " yet" if self.running else ""
        among = " with all ranks and links" if any(trial.situation for trial in self.trials) else ""
        if self.plan:
            state = "The run is still training" if self.in_training else "The search is running again"
            going = [(f"{state}, and may find another plan.", "warning")] if self.running else []
            result = result_words(self.plan, self.trials, self.confirmation)
            return [*self._winner(among), *result, *self._why(), *going, *problems]
        if self.leader:
            time_s = self.own_time_s(self.leader) or 0
            fastest = f"Trial {self.leader.number} is the fastest, at {format_seconds(time_s)}"
            doubt = f"{fastest} a step. The best of many single trials looks better than it is."
            return [(f"No plan is confirmed{yet}.", "verdict"), (doubt, "fact"), *problems]
        failed = [(f"Trial {t.number}: {t.reason}", "warning") for t in self.trials if t.reason]
        profiling = self.running and not (self.profile or self.trials)
        doing = [("The ranks are being profiled. The trials come after that.", "fact")] if profiling else []
        return [(f"No trial{among} has completed{yet}.", "verdict"), *doing, *failed[:1], *problems]

    def _winner(self, among: str) -> list[tuple[str, str]]:
        assert self.leader and self.plan
        winner, fastest = self.leader, self._fastest
        speed = self.time_words(winner)[0]
        words = [(f"Trial {winner.number} wins{among}, at {speed}: {winner.strategy.words}.", "verdict")]
        if fastest and fastest is not winner and not self.in_training:
            why = "it was not confirmed"
            if again_s := self.confirmed_s.get(fastest.number):
                why = f"it took {format_seconds(again_s)} when the finalists were timed again, in turns"
                if again_s < self.confirmed_s[winner.number]:
                    why += ", and expects less goodput" if self.plan.goodput else ", which is too close to call"
            lead = f"Trial {fastest.number} had the fastest single trial, at {format_seconds(fastest.step_time_s or 0)}"
            words.append((f"{lead}, but {why}.", "fact"))
        return words

    def _why(self) -> list[tuple[str, str]]:
        if not (self.leader and self.rival and self.leader.breakdown_s and self.rival.breakdown_s):
            return []
        more_s: dict[str, float] = defaultdict(float)
        for sign, breakdown_s in ((1, self.leader.breakdown_s), (-1, self.rival.breakdown_s)):
            for cause, seconds in (lap for causes in breakdown_s.values() for lap in causes.items()):
                more_s[cause.replace("_", " ")] += sign * seconds
        largest = sorted(more_s.items(), key=lambda entry: -abs(entry[1]))[:2]
        words = " and ".join(f"{format_seconds(abs(s))} {'more' if s > 0 else 'less'} on {c}" for c, s in largest)
        other = f"trial {self.rival.number} ({self.rival.strategy.words})"
        return [(f"In their first trials, trial {self.leader.number} spent {words} than {other}.", "fact")]

    def log_end(self, trial: TrialRecord) -> str:
        """Returns the end of a failed trial's log. A report is passed on, so it reads no file outside logs/."""
        with suppress(OSError, ValueError):
            path = (self.folder / (trial.log or "")).resolve()
            inside = path.is_relative_to((self.folder / "logs").resolve()) and path.is_file()
            if trial.state in ("failed", "oom") and inside:
                with path.open("rb") as log:
                    start = log.seek(max(path.stat().st_size - LOG_BYTES, 0))
                    return ("[...]" if start else "") + log.read(LOG_BYTES).decode(errors="replace")
        return ""
