"""The study of a run that tunes as it trains: a trial for each plan, and the turns of all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from optuna.distributions import BaseDistribution

from autotune.strategy import Strategy
from autotune.study.record import Study, TrialOutcome, TrialRecord
from autotune.study.storage import storage_errors
from trainer.errors import RunError


class RunStudy:
    """It keeps all in memory too. So when the file cannot be written, the training and its tuning go on."""

    def __init__(self, study: Study | None, folder: Path, warn: Callable[[str], None]) -> None:
        """With no `study`, it is only in memory."""
        self._study, self._folder, self._warn = study, folder, warn
        self.has_a_file = study is not None
        self.trials: list[TrialRecord] = []
        with self._writing():
            if study:
                study.end_stranded_trials()
                self.trials = study.outcomes()
        get: Any = self._study.get if self._study else {}.get
        self.turns: list[dict[str, Any]] = get("turns", [])
        self.links_s = {(a, b): time_s for a, b, time_s in get("links", [])}
        self._estimates_s: dict[str, float] = get("confirmation", {}).get("step_times_s", [{}])[0]
        self._dropped: dict[str, str] = get("dropped", {})
        self._dropped_oom: list[int] = get("dropped_oom", [])

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with storage_errors(self._folder, None):
                yield
        except RunError as error:
            self._study = None
            self._warn(f"{error} The run goes on, and records no more trials.")

    def set(self, **attrs: Any) -> None:
        for key, value in attrs.items():
            with self._writing():
                if self._study:
                    self._study.set(key, value)

    def start(
        self, strategy: Strategy, params: tuple[dict[str, Any], dict[str, BaseDistribution]], **attrs: Any
    ) -> int:
        self.trials.append(TrialRecord(len(self.trials), "running", strategy, **attrs))
        with self._writing():
            if self._study:
                self._study.start_trial(params[0], params[1], **strategy.to_fields(), **attrs)
        return len(self.trials) - 1

    def end(self, number: int, state: TrialOutcome, **attrs: Any) -> None:
        """Optuna's trials end once, so one that fails after that is listed as dropped."""
        if self.trials[number].state != "running":
            self._dropped[str(number)] = attrs["reason"]
            self._dropped_oom += [number] if state == "oom" else []
            return self.set(dropped_oom=self._dropped_oom, dropped=self._dropped)
        self.trials[number] = replace(self.trials[number], state=state, **attrs)
        with self._writing():
            if self._study:
                self._study.end_trial(number, state, **attrs)

    def add_turn(self, **turn: Any) -> None:
        self.turns.append(turn)
        self.set(turns=self.turns)

    def keep_links(self, links_s: dict[tuple[int, int], float]) -> None:
        if links_s != self.links_s:
            self.links_s = links_s
            self.set(links=[[*link, time_s] for link, time_s in links_s.items()])

    def estimate(self, times_s: dict[int, float]) -> None:
        """By trial, from all turns. They have no drift in them, so they are stored as one round of a confirmation."""
        self._estimates_s |= {str(number): time_s for number, time_s in times_s.items()}
        self.set(confirmation={"step_times_s": [self._estimates_s]})
