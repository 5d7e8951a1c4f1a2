"""Which plan is exported: the plan itself, a trial's, the cost model's or the nearest, in that order."""

import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import geometric_mean, median

from autotune.cost.model import CostModel
from autotune.cost.topology import Topology
from autotune.export.memory import MemoryLimit, warned
from autotune.export.mesh import Cut, ExportJob, Mesh, Target, expressible
from autotune.export.nearest import Neighbours
from autotune.export.outline import Outline, outline
from autotune.planner.planner import Planner
from autotune.planner.space import Constraints, Space
from autotune.study.record import Study, TrialRecord, holds_a_study
from autotune.study.storage import Database
from autotune.study.winner import winning_trial
from profiles.format import Profile, load_profile
from trainer.errors import InputError
from trainer.layout.shards import resolve
from trainer.plan import Plan
from trainer.units import format_bytes, format_seconds

Chosen = tuple[Mesh, list[str]]  # With what is known of its time.
UNTIMED = "Neither measured nor predicted"
UNCHUNKED = "The plan hides some of its traffic in chunks, which are not exported, so the export may be slower."


def choose(plan: Plan, job: ExportJob, target: Target, storage: str | None = None) -> Chosen:
    mesh, lines = _choose(plan, own := outline(plan, job), job, target, storage)
    return mesh, [*lines, UNCHUNKED] if own.chunked else lines


def _choose(plan: Plan, own: Outline, job: ExportJob, target: Target, storage: str | None) -> Chosen:
    same = own.as_mesh()
    fault = same and target.why_not(same)
    study, profile = _beside(plan, storage)
    records = study.outcomes() if study else []
    winner = winning_trial(plan, study.get("job"), records, profile) if study else None
    if study and not winner:  # It was edited, so its figures are another plan's.
        plan, profile, records = plan.model_copy(update={"measured": None, "predicted": None}), None, []
    if same and not fault:
        lines = [_own_time(plan, bool(winner)), "It is the plan's own layout, so nothing of that is given up."]
        return same, lines + ([limit.verdict(same)] if (limit := MemoryLimit.of(plan)) and limit.recorded else [])
    if profile and not _priced(CostModel(profile, job.source.shape, job.global_batch, job.seq_len), job, own.cuts):
        profile = None
    records = [trial for trial in records if not trial.situation]
    trials = _trials(job, plan, records, profile) if records else []
    tried = [(t, found) for t, o in trials if (found := o.as_mesh()) and not target.why_not(found)]
    ran = [(t, found) for t, found in tried if t.state == "complete"]
    unfit = {found.words for t, found in tried if t.state == "oom" or (t.state == "failed" and t.step_time_s)}

    def timed(most_dropped: int) -> Chosen | None:
        """Among the meshes that lack at most so many of the plan's cp and ep."""
        if study and winner and (kept := [entry for entry in ran if len(own.dropped_by(entry[1])) <= most_dropped]):
            return _measured(plan, study, winner, kept)
        allowed = (
            way
            for way in expressible(job, target, own.stages if own.even else None)
            if len(own.dropped_by(way)) <= most_dropped and way.words not in unfit
        )
        why = f"no trial that {target.name} can express completed" + (" with the plan's cp or ep" if ran else "")
        return _predicted(plan, job, profile, allowed, records, why) if profile else None

    attempts = range(1 + (own.dense.cp > 1) + (own.experts.ep > 1))
    best = next(filter(None, map(timed, attempts)), None)
    chosen, lines = best or _nearest(plan, own, target)
    if profile and plan.tuned_on and not best:
        limit_words = f"the memory limit of {format_bytes(plan.tuned_on.memory_limit_bytes)}"
        lines.append(warned(f"No plan that {target.name} can express is expected to fit {limit_words}."))
    lost = [*own.features, *([f"the plan's own layout, since {fault}"] if fault else []), *own.changed_by(chosen)]
    return chosen, [*lines, f"Given up: {'; '.join(lost)}."]


def _beside(plan: Plan, storage: str | None) -> tuple[Study | None, Profile | None]:
    """The study and the profile in a tuned plan's folder, if they are of its model and hardware."""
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


def _priced(model: CostModel, job: ExportJob, cuts: dict[str, Cut]) -> bool:
    """Whether the profile has measured the splits of these blocks."""
    classes = job.source.shape.classes.items()
    splits = {(first, cuts[block.name].split) for first, blocks in classes for block in blocks if block.name in cuts}
    return all(split == "tp" or (first, split) in model.splits for first, split in splits)


def _predicted(
    plan: Plan, job: ExportJob, profile: Profile, meshes: Iterable[Mesh], trials: list[TrialRecord], why: str
) -> Chosen | None:
    assert plan.tuned_on
    limit_bytes, firsts = plan.tuned_on.memory_limit_bytes, [blocks[0] for blocks in job.source.shape.classes.values()]
    speeds = profile.speeds and [min(profile.speeds)] * job.world_size  # With even shares, the slowest sets the pace.
    model = CostModel(profile, job.source.shape, job.global_batch, job.seq_len)
    priced = {mesh.strategy: mesh for mesh in meshes if _priced(model, job, {b.name: mesh.cut_of(b) for b in firsts})}
    topology = Topology(model.topology.costs, model.topology.hosts or (job.world_size,), tuple(speeds or ()) or None)
    asked = Constraints(among=list(priced))
    if not (found := Planner(topology, job.source.shape, job.global_batch, job.seq_len, limit_bytes, asked).best()):
        return None
    best, chosen = found.prediction, priced[found.strategy]
    plan_s = model.predict(resolve(plan, job.source.shape))
    errors = [abs(t.predicted_step_time_s / t.timed_s - 1) for t in trials if t.timed_s and t.predicted_step_time_s]
    doubts = [f"On this search's trials, the cost model's median error was {median(errors):.0%}."] if errors else []
    doubts += (
        ["The search never ran this plan, so that is no proven gain."] if best.step_time_s < plan_s.step_time_s else []
    )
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
    if plan.measured and (uniform_s := plan.measured.best_uniform_step_time_s):
        lines.append(
            f"The search's best uniform plan had tp {plan.measured.best_uniform_tp} and took "
            f"{_against(uniform_s, plan.measured.step_time_s)}{_where(plan)}. Its other settings may differ from these."
        )
    if limit:
        lines.append(limit.verdict(chosen))
    elif neighbours.memory.excess(chosen) > 1:
        lines.append("It may need more memory than the plan.")
    return chosen, lines
