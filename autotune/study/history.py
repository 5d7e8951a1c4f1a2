"""What the tuner has tried: a trial for each plan, and the turns in which the plans were timed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler

from autotune.strategy import Strategy
from autotune.study.record import Study, TrialOutcome, TrialRecord
from autotune.study.storage import storage_errors
from trainer.errors import RunError


class History:
    """It keeps everything in memory, and writes it through to the study, if there is one.

    If it has `warn`, a study that cannot be written is given up with a warning, so that a training run goes on.
    """

    def __init__(
        self, study: Study | None = None, folder: Path = Path(), warn: Callable[[str], None] | None = None
    ) -> None:
        self._study, self._folder, self._warn = study, folder, warn
        self.has_a_file = study is not None
        self.trials: list[TrialRecord] = []
        self.turns: list[dict[str, Any]] = []
        with self._writing():
            if study:
                study.end_stranded_trials()
                self.trials, self.turns = study.outcomes(), study.turns()
        self.earlier, self.earlier_turns = len(self.trials), len(self.turns)  # So many are from before this start.
        self.changes = 0
        self._dropped: dict[str, str] = self.get("dropped", {})
        self._dropped_oom: list[int] = self.get("dropped_oom", [])

    @contextmanager
    def _writing(self) -> Iterator[None]:
        if not self._warn:
            yield
            return
        try:
            with storage_errors(self._folder, None):
                yield
        except RunError as error:
            self._study = None
            self._warn(f"{error} The run goes on, and records no more trials.")

    def get(self, key: str, default: Any) -> Any:
        return self._study.get(key, default) if self._study else default

    def set(self, **attrs: Any) -> None:
        for key, value in attrs.items():
            with self._writing():
                if self._study:
                    self._study.set(key, value)

    def ask(self, sampler: BaseSampler, strategy: Strategy, space: dict[str, BaseDistribution], **attrs: Any) -> int:
        self.trials.append(TrialRecord(len(self.trials), "running", strategy, **attrs))
        self.changes += 1
        with self._writing():
            if self._study:
                self._study.ask(sampler, space, **strategy.to_fields(), **attrs)
        return len(self.trials) - 1

    def tell(self, number: int, state: TrialOutcome, **attrs: Any) -> None:
        """An Optuna trial ends only once, so one that fails in a later turn is listed as dropped."""
        running = self.trials[number].state == "running"
        self.trials[number] = replace(self.trials[number], state=state, **attrs)
        self.changes += 1
        if not running:
            self._dropped[str(number)] = attrs["reason"]
            self._dropped_oom += [number] if state == "oom" else []
            return self.set(dropped_oom=self._dropped_oom, dropped=self._dropped)
        with self._writing():
            if self._study:
                self._study.tell(number, state, **attrs)

    def add_turn(self, **turn: Any) -> None:
        self.turns.append(turn)
        self.changes += 1
        self.set(turns=self.turns)
