"""The work of `autotune predict`."""

from autotune.cost.figures import figures, mesh_words, model_to_predict
from autotune.cost.hardware import PlannedCluster
from autotune.report.display import Display
from trainer.layout.shards import resolve
from trainer.plan import Plan


def predict(
    given: Plan,
    cluster: PlannedCluster,
    model: str | None,
    limit_bytes: int | None,
    tokens: int | None,
    as_json: bool,
    trusted: bool,
) -> None:
    source, _ = model_to_predict(given, model, trusted)
    assert given.size
    layout = resolve(given, source.shape)
    predicted, words = figures(layout, cluster, source, given.size, cluster.limit_bytes(limit_bytes), tokens)
    if as_json:
        print(predicted.model_dump_json(exclude_none=True, indent=2))
        return
    heading = f"{given.origin} on {predicted.hardware}: {mesh_words(layout)}. Nothing was run."
    Display().report("\n".join([heading, source.shape.tier_words, *words]))
