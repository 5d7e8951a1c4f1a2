"""Gives a run that tunes its study and its profile: those of its last start, or new ones."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

from autotune.job import Job, asked_memory, data_identity, profile_data_words, profile_job, read_profile
from autotune.planner.length import holds_untuned
from autotune.report.display import Display
from autotune.report.run_log import holds_a_run
from autotune.study.full_disk import naming_a_full_disk
from autotune.study.history import History
from autotune.study.record import Study, holds_a_study
from autotune.study.storage import storage_errors
from autotune.tuner.in_run import LiveSearch
from profiles.format import Profile
from trainer.errors import InputError, RunError
from trainer.files import set_aside, write_record
from trainer.limits import MemoryLimits
from trainer.run.config.prepare import TrainingJob
from trainer.workers.supervisor import Supervisor, WorkerFailure

LONG_RUN = 1000  # For fewer steps, the profile times each block only once.
SHORT_RUN = 25  # A profile takes about as long as so many steps.


def require_no_search(out: Path) -> None:
    """The run would write over a plan.json or a study that is not its own."""
    ours = not os.path.lexists(out / "plan.json")
    if holds_a_study(out):
        try:
            ours = not os.path.lexists(out / "study.json") and Study(out).in_training
        except InputError:
            ours = holds_a_run(out)
    if not ours:
        raise InputError(
            f"{out} holds a plan.json or a study that is not from a run's own tuning, and would be lost. To train "
            f"under that plan, give --plan {out / 'plan.json'}. Otherwise give --no-tune, or another --out."
        )


def is_too_short(run: TrainingJob, asked: bool, hosts: tuple[int, ...], device_type: str, limits: MemoryLimits) -> bool:
    """Says whether a profile would cost more than any plan could save. A run that needs a plan to fit is tuned."""
    has_profile = run.settings.profile or os.path.lexists(run.out / "profile.json")
    is_short = run.settings.steps - run.first_step < SHORT_RUN
    return is_short and not (asked or has_profile) and holds_untuned(run, hosts, device_type, limits)


def start_tuning(
    supervisor: Supervisor, job: Job, run: TrainingJob, given: Profile | None, display: Display
) -> LiveSearch | None:
    """Returns None if the job cannot be profiled. Neither that nor a full disk may stop the training."""
    started, study, stored = time.monotonic(), None, None
    with _doing_without("a study", run.out, display):
        study = _open_study(run, job, display)
        stored = _stored_profile(run.out, job, bool(study.trials()))
    if job.data and not (given or stored):
        display.say(f"The profile runs on {job.data.words}.")
    hurry_at = started if run.settings.steps - run.first_step < LONG_RUN else float("inf")
    try:
        profile = given or stored or profile_job(supervisor, job, run.out / "logs" / "profile.log", display, hurry_at)
    except WorkerFailure as failure:
        display.warn(f"The profile failed, so the run is not tuned, and each rank holds the whole model. {failure}")
        return None
    if other := profile_data_words(profile, run.data):
        display.warn(other)
    if profile != stored:
        with _doing_without("profile.json", run.out, display):
            write_record(run.out / "profile.json", profile)
    return LiveSearch(job, profile, History(study, run.out, display.warn), run.lease.anchor, time.monotonic() - started)


@contextmanager
def _doing_without(what: str, out: Path, display: Display) -> Iterator[None]:
    try:
        with naming_a_full_disk(out):
            yield
    except RunError as error:
        display.warn(f"{error} The run and its tuning go on without {what}.")


def _open_study(run: TrainingJob, job: Job, display: Display) -> Study:
    """Returns an earlier start's study if its times still hold, and otherwise a new one."""
    out, anchor, data = run.out, run.lease.anchor, data_identity(job.data)  # The anchor follows a folder that moves.
    identity = job.identity() | data
    identity |= asked_memory(run.settings) | {"release": version("tp-autotune")}
    identity |= {"hardware": job.hardware.summary, "hardware_fingerprint": job.hardware.fingerprint}
    with storage_errors(out, None):
        if os.path.lexists(out / "study.db"):
            try:
                # An older study names no data. It timed the run's own steps, whose data the checkpoint vouches for.
                stored = (data if run.resumed else {}) | Study(out).get("job")
                changed = [key for key in identity if stored.get(key) != identity[key] and key not in ("model", "data")]
                names = [key.removesuffix("_bytes").replace("data_fingerprint", "the data") for key in changed]
                why = names and f"Since the run's last start, {names[0]} has changed."
            except InputError as error:
                why = f"{error}."
            if not why:
                return Study(anchor, writable=True)
            with suppress(FileNotFoundError):
                set_aside(out / "plan.json", "plan.{}.json")
            display.say(f"{why} The study is now {set_aside(out / 'study.db', 'study.{}.db')}, and a new one begins.")
        return Study.create(anchor, identity | {"in_training": True})


def _stored_profile(out: Path, job: Job, begun: bool) -> Profile | None:
    """One of another job or other hardware is set aside. So is one of other data, unless a search has `begun` by it."""
    if not os.path.lexists(path := out / "profile.json"):
        return None
    with suppress(InputError):
        profile = read_profile(path, job)
        same_data = profile.data_fingerprint == data_identity(job.data)["data_fingerprint"]
        if profile.hardware_fingerprint == job.hardware.fingerprint and (same_data or begun):
            return profile
    set_aside(path, "profile.{}.json")
    return None
