"""Which plan is exported: the plan itself, a trial's, the cost model's or the nearest, in that order."""

import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from autotune.cost.model import CostModel
from autotune.cost.topology import Topology
from autotune.export.memory import MemoryLimit, warned
from autotune.export.mesh import ExportJob, Mesh, Target, expressible
from autotune.export.nearest import Neighbours
from autotune.export.outline import Outline, outline
from autotune.planner.planner import Planner
from autotune.planner.space import Constraints, Space
from autotune.report.confirmation import Confirmation
from autotune.strategy import BlockStrategy
from autotune.study.record import Study, TrialRecord, holds_a_study
from autotune.study.storage import Database
from autotune.study.winner import winning_trial
from profiles.format import Profile, load_profile
from trainer.errors import InputError
from trainer.layout.resolving import resolve
from trainer.plan import Plan
from trainer.units import format_bytes, format_seconds

Chosen = tuple[Mesh, list[str]]  # The lines say what is known of its time.
TrialMesh = tuple[TrialRecord, Mesh]
UNTIMED = "Neither measured nor predicted"
UNCHUNKED = "The plan hides some of its traffic in chunks, which are not exported, so the export may be slower."


def choose(plan: Plan, job: ExportJob, target: Target, storage: str | None = None) -> Chosen:
    own = outline(plan, job)
    unchunked = [UNCHUNKED] if own.chunked else []
    same = own.as_mesh()
    fault = same and target.why_not(same)
    study, profile = _beside(plan, storage)
    records = study.outcomes() if study else []
    winner = winning_trial(plan, study.get("job"), records, profile) if study else None
    if study and not winner:  # It was edited, so its figures are another plan's.
        plan, profile, records = plan.model_copy(update={"measured": None, "predicted": None}), None, []
    if same and not fault:
        lines = [_own_time(plan, bool(winner)), "It is the plan's own layout, so nothing of that is given up."]
        limit = MemoryLimit.of(plan)
        return same, lines + ([limit.verdict(same)] if limit and limit.recorded else []) + unchunked
    model = profile and CostModel(profile, job.source.shape, job.global_batch, job.seq_len)
    model = model if model and _priced(model, job, own.shardings) else None
    trials = [trial for trial in records if not trial.situation]
    tried = list(_as_meshes(trials, plan, job, profile if model else None, target)) if trials else []
    ran = [(trial, mesh) for trial, mesh in tried if trial.state == "complete"]
    unfit = {mesh.words for t, mesh in tried if t.state == "oom" or (t.state == "failed" and t.step_time_s)}

    def timed(most_dropped: int) -> Chosen | None:
        """Chooses among the meshes that lack at most so many of the plan's cp and ep."""
        if winner and (kept := [entry for entry in ran if own.dropped_by(entry[1]) <= most_dropped]):
            return _measured(plan, Confirmation(records, plan).times_s, winner, kept)
        listed = expressible(job, target, own.mesh if own.even else None)
        allowed = (mesh for mesh in listed if own.dropped_by(mesh) <= most_dropped and mesh.words not in unfit)
        why = f"no trial that {target.name} can express completed" + (" with the plan's cp or ep" if ran else "")
        return _predicted(plan, job, model, allowed, trials, why) if model else None

    attempts = range(1 + (own.mesh.cp > 1) + (own.mesh.ep > 1))
    best = next(filter(None, map(timed, attempts)), None)
    chosen, lines = best or _nearest(plan, own, target)
    if model and plan.tuned_on and not best:
        limit_words = f"the memory limit of {format_bytes(plan.tuned_on.memory_limit_bytes)}"
        lines.append(warned(f"No plan that {target.name} can express is expected to fit {limit_words}."))
    lost = [*own.features, *([f"the plan's own layout, since {fault}"] if fault else []), *own.changed_by(chosen)]
    return chosen, [*lines, f"Given up: {'; '.join(lost)}.", *unchunked]


def _beside(plan: Plan, storage: str | None) -> tuple[Study | None, Profile | None]:
    """Returns the study and the profile in a tuned plan's folder, if they are of its model and hardware."""
    if not (plan.tuned_on and plan.measured):
        return None, None
    folder, study, profile = Path(plan.origin).parent, None, None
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


def _as_meshes(
    trials: list[TrialRecord], plan: Plan, job: ExportJob, profile: Profile | None, target: Target
) -> Iterator[TrialMesh]:
    speeds, hosts = (profile.speeds, profile.hardware.hosts) if profile else (plan.shares, None)
    space = Space(job.source.shape, job.world_size, job.global_batch, speeds=speeds, hosts=tuple(hosts or ()))
    for trial in trials:
        if (mesh := Outline(job, space.layout(trial.strategy)).as_mesh()) and not target.why_not(mesh):
            yield trial, mesh


def _where(plan: Plan) -> str:
    return f" on {plan.tuned_on.hardware} in {plan.tuned_on.precision}" if plan.tuned_on else ""


def _against(time_s: float, plan_s: float) -> str:
    return f"{format_seconds(time_s)} a step, against the plan's {format_seconds(plan_s)} ({time_s / plan_s - 1:+.1%})"


def _own_time(plan: Plan, confirmed: bool) -> str:
    if plan.measured:
        doubt = "" if confirmed else " That is the file's own record, and holds only if the plan was not edited since."
        return f"Measured: {format_seconds(plan.measured.step_time_s)} a step{_where(plan)}.{doubt}"
    if not plan.predicted:
        return f"{UNTIMED}."
    within = " to ".join(map(format_seconds, plan.predicted.step_time_range_s or ()))
    return f"Predicted: {format_seconds(plan.predicted.step_time_s)} a step.{f' Its range is {within}.' * bool(within)}"


def _measured(plan: Plan, times_s: dict[int, float], winner: TrialRecord, ran: list[TrialMesh]) -> Chosen:
    """A confirmed time is compared with the winner's confirmed time, and a single trial with the winner's trial."""
    how = "from the turns of both, with the machine's drift taken out"
    if not (confirmed := [entry for entry in ran if entry[0].number in times_s]):
        how, times_s = "from one trial of each", {t.number: t.step_time_s or 0 for t in (winner, *(t for t, _ in ran))}
    trial, chosen = min(confirmed or ran, key=lambda entry: times_s[entry[0].number])
    against = _against(times_s[trial.number], times_s[winner.number])
    lines = [f"Measured: trial {trial.number} took {against}, {how},{_where(plan)}."]
    if trial.strategy.step.compile != winner.strategy.step.compile:
        lines.append("Only one of the two ran with torch.compile.")
    return chosen, lines


def _priced(model: CostModel, job: ExportJob, blocks: dict[str, BlockStrategy]) -> bool:
    """Says whether the profile has measured the split of every block."""
    splits = {(first, blocks[b.name].options.split) for first, own in job.source.shape.classes.items() for b in own}
    return all(split == "tp" or (first, split) in model.splits for first, split in splits)


def _predicted(
    plan: Plan, job: ExportJob, model: CostModel, meshes: Iterable[Mesh], trials: list[TrialRecord], why: str
) -> Chosen | None:
    assert plan.tuned_on
    limit_bytes, on = plan.tuned_on.memory_limit_bytes, model.topology
    speeds = (min(on.speeds),) * job.world_size if on.speeds else None  # With even shares, the slowest sets the pace.
    priced = {strategy: mesh for mesh in meshes if _priced(model, job, (strategy := mesh.strategy).blocks)}
    topology, asked = Topology(on.costs, on.hosts or (job.world_size,), speeds), Constraints(among=list(priced))
    if not (found := Planner(topology, job.source.shape, job.global_batch, job.seq_len, limit_bytes, asked).best()):
        return None
    best, chosen = found.prediction, priced[found.strategy]
    plan_s = model.predict(resolve(plan, job.source.shape))
    errors = [abs(t.predicted_step_time_s / t.timed_s - 1) for t in trials if t.timed_s and t.predicted_step_time_s]
    doubts = [f"On this search's trials, the cost model's median error was {median(errors):.0%}."] if errors else []
    if best.step_time_s < plan_s.step_time_s:
        doubts.append("The search never ran this plan, so that is no proven gain.")
    return chosen, [
        f"Predicted, since {why}: "
        f"{_against(best.step_time_s, plan_s.step_time_s)}, both by the cost model,{_where(plan)}.",
        *doubts,
        f"Its predicted peak is {format_bytes(best.peak_memory_bytes)} a rank, of {format_bytes(limit_bytes)}.",
    ]


def _nearest(plan: Plan, own: Outline, target: Target) -> Chosen:
    neighbours, limit = Neighbours(plan, own, target), MemoryLimit.of(plan)
    chosen = (limit and neighbours.nearest_within(limit)) or neighbours.nearest()
    untimed = "Its time is neither measured nor predicted" if limit else UNTIMED
    lines = [f"{untimed}: it is the nearest plan that {target.name} can express."]
    if (measured := plan.measured) and (best_s := measured.best_standard_step_time_s):
        took = f"{_against(best_s, measured.step_time_s)}{_where(plan)}"
        lines.append(f"The search's best standard recipe took {took}. Its settings may differ from these.")
    elif measured and (best_s := measured.best_uniform_step_time_s):  # An earlier release recorded only this.
        took = f"had tp {measured.best_uniform_tp} and took {_against(best_s, measured.step_time_s)}{_where(plan)}"
        lines.append(f"The search's best uniform plan {took}. Its other settings may differ from these.")
    if limit:
        lines.append(limit.verdict(chosen))
    elif neighbours.memory.excess(chosen) > 1:
        lines.append("It may need more memory than the plan.")
    return chosen, lines
