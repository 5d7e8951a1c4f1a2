"""Which plan is exported: the plan itself, a trial's, the cost model's or the nearest, in that order."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from math import gcd, lcm, log
from pathlib import Path
from statistics import fmean, geometric_mean, median

from autotune.commands.export.mesh import ExportJob, Mesh, Outline, Target, meshes, with_settings
from autotune.cost.model import CostModel
from autotune.search.space import Space
from autotune.study.record import Study, TrialRecord, holds_a_study
from autotune.study.storage import Database
from autotune.study.winner import winning_trial
from profiles.format import Profile, load_profile
from trainer.errors import InputError
from trainer.layout.shards import resolve
from trainer.plan import Plan, Stage
from trainer.units import format_bytes, format_seconds

Chosen = tuple[Mesh, list[str]]  # With what is known of its time.
UNTIMED = "Neither measured nor predicted"


def choose(plan: Plan, job: ExportJob, target: Target, storage: str | None = None) -> Chosen:
    own = outline(plan, job)
    same = own.uniform()
    fault = same and target.why_not(same)
    study, profile = _beside(plan, storage)
    records = study.outcomes() if study else []
    winner = winning_trial(plan, study.get("job"), records, profile) if study else None
    if study and not winner:  # It was edited, so its figures are another plan's.
        plan, profile, records = plan.model_copy(update={"measured": None, "predicted": None}), None, []
    if same and not fault:
        return same, [_own_time(plan, bool(winner)), "It is the plan's own layout, so nothing of that is given up."]
    trials = _trials(job, plan, records, profile) if records else []
    tried = [(t, found) for t, o in trials if (found := o.uniform()) and not target.why_not(found)]
    ran = [(t, found) for t, found in tried if t.state == "complete"]
    unfit = {found.words for t, found in tried if t.state == "oom" or (t.state == "failed" and t.step_time_s)}
    chosen, lines = (
        (_measured(plan, study, winner, ran) if study and winner and ran else None)
        or (_predicted(plan, own, target, profile, unfit, records) if profile else None)
        or _nearest(plan, own, target)
    )
    if profile and lines[0].startswith(UNTIMED):
        lines.append(f"No plan that {target.name} can express is expected to fit the memory limit.")
    lost = [*own.features, f"the plan's own layout, since {fault}"] if fault else [*own.features]
    if len(own.stages) not in (1, chosen.pp):
        lost.append(f"its pipeline of {len(own.stages)} stages")
    return chosen, [*lines, f"Given up: {'; '.join(lost)}."]


def outline(plan: Plan, job: ExportJob) -> Outline:
    """Listing every group of a large world is slow, so each stage keeps only as many ranks as its degrees need."""
    entries, shape = [plan.default, *plan.blocks.values()], job.source.shape
    stages = plan.stages or [Stage(ranks=list(range(plan.world_size)), layers=len(shape.layers))]
    period, small, first = lcm(*(entry.tp or 1 for entry in entries)), [], 0
    for stage in stages:
        size = gcd(len(stage.ranks), 2 * period)
        small.append(Stage(ranks=list(range(first, first := first + size)), layers=stage.layers))
    if not any(entry.groups for entry in entries):
        with suppress(InputError):  # The plan itself is then refused, with its own numbers.
            return Outline(
                job, resolve(plan.model_copy(update={"stages": small}), shape), [len(s.ranks) for s in stages]
            )
    return Outline(job, resolve(plan, shape))


def _beside(plan: Plan, storage: str | None) -> tuple[Study | None, Profile | None]:
    """The study and the profile in a tuned plan's folder, if they are of its model and hardware."""
    if not (plan.tuned_on and plan.measured):
        return None, None
    folder, study, profile = Path(plan._origin).parent, None, None
    ours = plan.tuned_on.model_dump(include={"model_fingerprint", "hardware_fingerprint", "precision"}).items()
    database = Database(storage) if storage else None
    with _or_left_out():
        if holds_a_study(folder):
            study = found if ours <= (found := Study(folder, given=database)).get("job", {}).items() else None
    with _or_left_out():
        if os.path.exists(folder / "profile.json"):
            profile = load_profile(folder / "profile.json")
            same_job = (profile.seq_len, profile.world_size) == (plan.seq_len, plan.world_size)
            profile = profile if same_job and ours <= vars(profile).items() else None
    return study, profile


@contextmanager
def _or_left_out() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        warnings.warn(f"{error} The export does without it.", stacklevel=3)


def _trials(
    job: ExportJob, plan: Plan, trials: list[TrialRecord], profile: Profile | None
) -> list[tuple[TrialRecord, Outline]]:
    speeds, hosts = (profile.speeds, profile.hardware.hosts) if profile else (plan.shares, None)
    space = Space(job.source.shape, job.world_size, job.global_batch, speeds=speeds, hosts=tuple(hosts or ()))
    return [(trial, Outline(job, space.layout(trial.strategy))) for trial in trials]


def _where(plan: Plan) -> str:
    return f" on {plan.tuned_on.hardware} in {plan.tuned_on.precision}" if plan.tuned_on else ""


def _against(time_s: float, plan_s: float) -> str:
    return f"{format_seconds(time_s)} a step, against the plan's {format_seconds(plan_s)} ({time_s / plan_s - 1:+.1%})"


def _own_time(plan: Plan, confirmed: bool) -> str:
    if plan.measured:
        doubt = "" if confirmed else " That is the file's own record, and holds only if the plan was not edited since."
        return f"Measured: {format_seconds(plan.measured.step_time_s)} a step{_where(plan)}.{doubt}"
    return f"Predicted: {format_seconds(plan.predicted.step_time_s)} a step." if plan.predicted else f"{UNTIMED}."


def _measured(plan: Plan, study: Study, winner: TrialRecord, ran: list[tuple[TrialRecord, Mesh]]) -> Chosen:
    """A finalist's times are compared with the winner's in the same rounds, and a single trial with a single trial."""
    rounds = study.get("confirmation", {}).get("step_times_s", [])

    def times(trial: TrialRecord) -> tuple[bool, float, float]:
        pair = str(trial.number), str(winner.number)
        if shared := [times_s for times_s in rounds if times_s.keys() >= set(pair)]:
            return False, geometric_mean(t[pair[0]] for t in shared), geometric_mean(t[pair[1]] for t in shared)
        return True, trial.step_time_s or 0, winner.step_time_s or 0

    trial, chosen = min(ran, key=lambda entry: ((found := times(entry[0]))[0], found[1] / found[2]))
    single, time_s, plan_s = times(trial)
    how = "from one trial of each" if single else "from the same rounds of the confirmation"
    lines = [f"Measured: trial {trial.number} took {_against(time_s, plan_s)}, {how},{_where(plan)}."]
    return chosen, lines + (
        ["Only one of the two ran with torch.compile."]
        if trial.strategy.step.compile != winner.strategy.step.compile
        else []
    )


def _predicted(
    plan: Plan, own: Outline, target: Target, profile: Profile, unfit: set[str], trials: list[TrialRecord]
) -> Chosen | None:
    assert plan.tuned_on
    job, limit_bytes = own.job, plan.tuned_on.memory_limit_bytes
    speeds = profile.speeds and [min(profile.speeds)] * job.world_size  # With even shares, the slowest sets the pace.
    model = CostModel(profile.model_copy(update={"speeds": speeds}), job.source.shape, job.global_batch, job.seq_len)
    ways = (w for mesh in meshes(job, own) for bare in with_settings(mesh) for w in bare.recomputing(()))
    found = [(model.predict(w.layout()), w) for w in ways if not target.why_not(w) and w.words not in unfit]
    if not (fitting := [entry for entry in found if entry[0].peak_memory_bytes <= limit_bytes]):
        return None
    best, chosen = min(fitting, key=lambda entry: entry[0].step_time_s)
    plan_s = CostModel(profile, job.source.shape, job.global_batch, job.seq_len).predict(
        resolve(plan, job.source.shape)
    )
    errors = [abs(t.predicted_step_time_s / t.timed_s - 1) for t in trials if t.timed_s and t.predicted_step_time_s]
    doubts = [f"On this search's trials, the cost model's median error was {median(errors):.0%}."] if errors else []
    doubts += (
        ["The search never ran this plan, so that is no proven gain."] if best.step_time_s < plan_s.step_time_s else []
    )
    return chosen, [
        f"Predicted, since no trial that {target.name} can express completed: "
        f"{_against(best.step_time_s, plan_s.step_time_s)}, both by the cost model,{_where(plan)}.",
        *doubts,
        f"Its predicted peak is {format_bytes(best.peak_memory_bytes)} a rank, of {format_bytes(limit_bytes)}.",
    ]


def _nearest(plan: Plan, own: Outline, target: Target) -> Chosen:
    """Of those that need no more memory, or else the least more: by stages, then degree, ZeRO and micro-batches."""
    best_tp = plan.measured and plan.measured.best_uniform_tp
    degree = log(best_tp) if best_tp else fmean(log(tp) for tp, _, _ in own.blocks.values())
    own_bytes, pp = own.state_bytes(), len(own.stages)
    state_bytes = cache(lambda *key: Mesh.of(own.job, key[0], key[1], 1, key[2]).state_bytes())

    def distance(way: Mesh) -> tuple[float, ...]:
        waiting = min(way.pp / way.micro_batches, 1) / min(pp / own.micro_batches, 1)  # Activations, over the plan's.
        excess = round(max(state_bytes(way.tp, way.stages, way.zero) / own_bytes, 1) * max(waiting, 1), 6)
        far = abs(log(way.pp / pp)), round(abs(log(way.tp) - degree), 6), abs(way.zero - min(own.zeros))
        return excess, *far, way.stages != own.stages, abs(log(way.micro_batches / own.micro_batches)), -way.tp

    ranked = sorted((way for mesh in meshes(own.job, own) for way in with_settings(mesh)), key=distance)
    allowed = (w for bare in ranked if not target.why_not(bare) for w in bare.recomputing(own.recomputed))
    if not (chosen := next((way for way in allowed if not target.why_not(way)), None)):
        causes = list(dict.fromkeys(filter(None, map(target.why_not, ranked))))[:3] or ["no degree divides them"]
        raise InputError(
            f"{plan._origin}: {target.name} can express no plan of this job on {plan.world_size} ranks: "
            f"{'; '.join(causes)}. Use a global_batch that is a multiple of the ranks, or other ranks."
        )
    lines = [f"{UNTIMED}: it is the nearest plan that {target.name} can express."]
    if plan.measured and (uniform_s := plan.measured.best_uniform_step_time_s):
        lines.append(
            f"The search's best uniform plan had tp {best_tp} and took {_against(uniform_s, plan.measured.step_time_s)}"
            f"{_where(plan)}. Its other settings may differ from these."
        )
    return chosen, lines + (["It may need more memory than the plan."] if distance(chosen)[0] > 1 else [])
