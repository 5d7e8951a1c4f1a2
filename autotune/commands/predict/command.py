"""The work of `autotune predict`."""

from autotune.cost.figures import figures, mesh_words, model_to_predict
from autotune.cost.hardware import PlannedCluster
from autotune.report.display import Display
from trainer.layout.resolving import resolve
from trainer.plan import Plan
from trainer.run.config.settings import Settings


def predict(
    given: Plan,
    cluster: PlannedCluster,
    settings: Settings,
    tokens: int | None,
    as_json: bool,
    trusted: bool,
) -> None:
    source, _ = model_to_predict(given, settings.model, trusted)
    assert given.size
    layout = resolve(given, source.shape)
    limits = cluster.limits(given.world_size, settings.memory_limit_bytes, settings.host_memory_bytes)
    predicted, words = figures(layout, cluster, source, given.size, limits, tokens)
    if as_json:
        print(predicted.model_dump_json(exclude_none=True, indent=2))
        return
    heading = f"{given.origin} on {predicted.hardware}: {mesh_words(layout)}. Nothing was run."
    Display().report("\n".join([heading, source.shape.tier_words, *words]))
