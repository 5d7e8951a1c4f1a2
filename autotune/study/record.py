"""A search as it is stored: an Optuna study. See docs/reference/files.md for its attributes."""

import os
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, cast

import optuna
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.exc import SQLAlchemyError

from autotune.strategy import Strategy
from autotune.study.storage import NAME, Database, StudyFile, find_pointer, new_name, open_file, write_pointer
from trainer.errors import InputError, one_line
from trainer.files import replacing

VERSION = 1
INTERRUPTED = "interrupted: the search was stopped during this trial"
UNCONFIRMED = "failed in the confirmation"

TrialOutcome = Literal["complete", "pruned", "oom", "failed", "running"]
OPTUNA_STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED}

optuna.logging.set_verbosity(optuna.logging.WARNING)


@dataclass(frozen=True)
class TrialRecord:
    number: int
    state: TrialOutcome
    strategy: Strategy
    params: dict[str, Any] = field(default_factory=dict)
    step_time_s: float | None = None
    predicted_step_time_s: float | None = None
    tokens_per_s: float | None = None
    peak_memory_bytes: int | None = None
    predicted_peak_memory_bytes: int | None = None
    start_s: float | None = None
    reason: str | None = None
    log: str | None = None  # It is relative to the study's folder.
    pruned_step_time_s: float | None = None  # This is from the few steps before it was pruned.
    wall_s: float | None = None
    breakdown_s: dict[str, dict[str, float]] | None = None  # It is by kind of block, then by cause.
    energy_per_token_j: float | None = None
    throttled: list[str] | None = None
    situation: str | None = None  # In a run that tunes, it names any ranks that were lost and links that were slow.
    timed_steps: int | None = None  # In such a run, this counts all of its turns.
    standard: bool | None = None  # It says whether the plan is a standard recipe. An earlier release did not store it.
    stored_strategy: dict[str, Any] = field(default_factory=dict)  # It has the fields as they are stored.
    turns: dict[int, dict[str, Any]] = field(default_factory=dict)  # outcomes() adds them, each by its place among all.

    @property
    def timed_s(self) -> float | None:
        return self.step_time_s or self.pruned_step_time_s

    @property
    def uniform(self) -> bool:
        return self.strategy.uniform

    @property
    def words(self) -> str:
        return self.strategy.words + (f" ({self.situation})" if self.situation else "")

    @property
    def interrupted(self) -> bool:
        return self.reason == INTERRUPTED

    @property
    def unconfirmed(self) -> bool:
        return (self.reason or "").startswith(UNCONFIRMED)


class Study:
    def __init__(self, folder: Path, writable: bool = False, given: Database | None = None) -> None:
        path: object = folder / "study.db"
        database, name = find_pointer(folder, given) or (None, NAME)
        if database:
            path = f"The study {name} in {database.public}"
        elif not (folder / "study.db").is_file():
            raise InputError(f"{folder} holds no study.db. Give the --out folder of a search, or of a run that tunes.")
        self._folder, self._name, self._file = folder, name, None if database else StudyFile(folder / "study.db")
        self.key = self._file.status.st_ino if self._file else name
        try:
            self.storage = open_file(self._file, writable) if self._file else cast(Database, database).open()
            self._study = optuna.load_study(study_name=name, storage=self.storage)
            self.id, version = self.storage.get_study_id_from_name(name), self._study.user_attrs["version"]
        except (SQLAlchemyError, optuna.exceptions.OptunaError, KeyError, RuntimeError) as error:
            cause = database.words(error) if database else one_line(getattr(error, "orig", None) or error)
            raise InputError(f"{path} is not a study of tp-autotune, or is damaged: {cause}") from None
        if version > VERSION:
            raise InputError(
                f"{path}: has format version {version}, but this release reads up to {VERSION}. Upgrade tp-autotune."
            )

    @classmethod
    def create(cls, folder: Path, job: dict[str, Any], database: Database | None = None) -> "Study":
        def fill(storage: optuna.storages.RDBStorage, name: str) -> None:
            study = optuna.create_study(study_name=name, storage=storage, direction="minimize")
            storage.set_study_system_attr(storage.get_study_id_from_name(name), "study:metric_names", ["step_time_s"])
            study.set_user_attr("version", VERSION)
            study.set_user_attr("job", job)

        if database:
            fill(database.open(create=True), name := new_name())
            write_pointer(folder, database, name)
        else:
            with replacing(folder / "study.db") as path:
                path.touch()
                fill(open_file(StudyFile(path), writable=True, create=True), NAME)
        return cls(folder, True, database)

    @property
    def in_place(self) -> bool:
        """Says whether it is still its folder's study."""
        if self._file:
            return self._file.in_place
        return (pointer := find_pointer(self._folder, None)) is not None and pointer[1] == self._name

    @property
    def in_training(self) -> bool:
        """Says whether its trials are a training run's own steps."""
        return bool(self.get("job", {}).get("in_training"))

    def get(self, key: str, default: Any = None) -> Any:
        return self._study.user_attrs.get(key, default)

    def set(self, key: str, value: Any) -> None:
        self._study.set_user_attr(key, value)

    def trials(self) -> list[TrialRecord]:
        return [_record(trial) for trial in self._study.get_trials(deepcopy=False)]

    def turns(self) -> list[dict[str, Any]]:
        """Returns every turn, in order. An earlier release stored a search's later turns as rounds, and no others."""
        attrs = self._study.user_attrs
        if "turns" in attrs or self.in_training:
            return attrs.get("turns", [])
        rounds = attrs.get("confirmation", {}).get("step_times_s", [])
        return [{"trial": int(number), "times_s": [time_s]} for each in rounds for number, time_s in each.items()]

    def outcomes(self) -> list[TrialRecord]:
        """Returns the trials as they are shown. One that failed later has failed, and a run's have all turns' time."""
        attrs, in_training = self._study.user_attrs, self.in_training
        turns = defaultdict[int, dict[int, dict[str, Any]]](dict)
        for place, turn in enumerate(self.turns()):
            turns[turn["trial"]][place] = turn
        # An earlier release stored a run's estimates as one round.
        estimates_s = (
            attrs.get("estimates") or attrs.get("confirmation", {}).get("step_times_s", [{}])[0] if in_training else {}
        )

        def shown(trial: TrialRecord) -> TrialRecord:
            if (time_s := estimates_s.get(str(trial.number))) and trial.step_time_s:
                rate = (trial.tokens_per_s or 0) * trial.step_time_s / time_s
                steps = sum(len(turn["times_s"]) for turn in turns[trial.number].values())
                trial = replace(trial, step_time_s=time_s, tokens_per_s=rate, timed_steps=steps)
            if (reason := attrs.get("dropped", {}).get(str(trial.number))) is None:
                return replace(trial, turns=turns[trial.number])
            log = trial.log if in_training else f"logs/confirm-{trial.number}.log"
            state: TrialOutcome = "oom" if trial.number in attrs.get("dropped_oom", ()) else "failed"
            return replace(trial, state=state, reason=reason, log=log)

        return list(map(shown, self.trials()))

    def ask(self, sampler: BaseSampler, space: dict[str, BaseDistribution], **attrs: Any) -> None:
        """The trial is queued with its attributes in one transaction, so a kill never leaves one without its plan."""
        self._study.sampler = sampler
        self._study.enqueue_trial({}, attrs)
        self._study.ask(space)

    def tell(self, number: int, state: TrialOutcome, step_time_s: float | None = None, **attrs: Any) -> None:
        """Only a plan that ran within the limit is COMPLETE to Optuna, so no other can show as the best."""
        identity = self.storage.get_trial_id_from_study_id_trial_number(self.id, number)
        for key, value in {**attrs, "outcome": state}.items():
            if value is not None:
                self.storage.set_trial_user_attr(identity, key, value)
        self._study.tell(number, step_time_s, OPTUNA_STATES.get(state, TrialState.FAIL))

    def end_stranded_trials(self) -> None:
        for _ in self._study.get_trials(False, [TrialState.WAITING]):  # Optuna ends only a trial that has begun.
            self._study.ask()
        for trial in self.trials():
            if trial.state == "running":
                self.tell(trial.number, "failed", reason=INTERRUPTED)


def holds_a_study(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in ("study.db", "study.json"))


def _record(trial: FrozenTrial) -> TrialRecord:
    attrs = trial.user_attrs
    known = {key: value for key, value in attrs.items() if key in TrialRecord.__dataclass_fields__}
    state: TrialOutcome = attrs["outcome"] if trial.state.is_finished() else "running"
    strategy = Strategy.from_fields(attrs)
    stored = {key: attrs.get(key, default) for key, default in strategy.to_fields().items()}
    return TrialRecord(trial.number, state, strategy, trial.params, trial.value, stored_strategy=stored, **known)
