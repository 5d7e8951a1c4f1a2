"""Lists the settings of each peer that are tried for a job. A peer races with its fastest."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

from benchmarks.peers.trainers import Step, autotp, ddp, distributed_config, dtensor, fsdp2, recomputing, ulysses
from trainer.models.source import ModelSource


def _distributed_configs(source: ModelSource | None, ranks: int, by_rows: bool) -> dict[str, dict[str, Any]]:
    """Returns each setting's fields. transformers' pipelines are left out: they have no backward."""
    tp_plan, config = {"lm_head": "colwise"}, source.text_config if source else None
    if config and config.num_key_value_heads % ranks:  # The stock plan would divide a head.
        tp_plan |= {f"model.layers.*.self_attn.{name}_proj": "replicate" for name in "qkvo"}
        tp_plan |= {key: "replicate" for key in source.skeleton().tp_plan if key.endswith(("q_norm", "k_norm"))}
    tp, fsdp = {"tp_size": ranks, "tp_plan": tp_plan}, {"fsdp_size": ranks}
    strategies = {"tp": tp, "fsdp": fsdp}
    if _routed(source):
        experts = "model.layers.*.mlp.experts"
        by_width = {f"{experts}.gate_up_proj": "packed_colwise", f"{experts}.down_proj": "rowwise"}
        summing = {"ep_size": ranks, "ep_implementation": "all_reduce"}
        sending = {"ep_size": ranks, "ep_implementation": "all_to_all"}
        strategies = {
            "ep by all-to-all, fsdp": fsdp | sending,
            "ep by all-reduce, tp": tp | summing,
            "ep by all-to-all, tp": tp | sending,
            "ep by all-reduce, the rest whole": tp | summing | {"tp_plan": {}},
            "tp": tp | {"tp_plan": tp_plan | by_width | {experts: "moe_tp_experts"}},
            "fsdp": fsdp,
        }
        # The stock plan shards only a DeltaNet's projections, and gathers the output of each.
        if whole := {key: "replicate" for key in source.skeleton().tp_plan if ".linear_attn." in key}:
            for name in ("ep by all-reduce, tp", "tp"):
                strategies[f"{name}, DeltaNet whole"] = strategies[name] | {
                    "tp_plan": strategies[name]["tp_plan"] | whole
                }
    # Its FSDP silently trains another model if a tied embedding does not divide.
    shards = by_rows and not (source and source.shape.tied and source.shape.vocabulary % ranks)
    return {name: fields for name, fields in strategies.items() if shards or "fsdp_size" not in fields}


def _routed(source: ModelSource | None) -> bool:
    return bool(source and source.shape.routed)


def settings(
    limited: bool, source: ModelSource | None = None, rows: int | None = None, ranks: int = 2
) -> dict[str, dict[str, Callable[[Any], Step]]]:
    """Returns each installed peer's settings, of which it races with its fastest. Under a memory limit there are more.

    Data parallelism is left out where the ranks cannot have equal numbers of rows. Ulysses is there instead.
    """
    by_rows = rows is None or rows % ranks == 0
    deepspeed: dict[str, Any] = {"plain": autotp, "vocabulary sharded": partial(autotp, vocabulary=True)}
    if _routed(source):  # AutoTP alone leaves every expert whole on every rank.
        alone = {"AutoEP alone": partial(autotp, experts=True, dense=False)} if by_rows else {}
        deepspeed = alone | {"with AutoEP": partial(autotp, experts=True, vocabulary=True), "plain": autotp}
    elif not by_rows and source and source.text_config.num_key_value_heads % ranks == 0:
        deepspeed["Ulysses alone"] = ulysses
    configs = _distributed_configs(source, ranks, by_rows)
    peers: dict[str, dict[str, Any]] = {
        "DTensor TP": {"plain": dtensor},
        "AutoTP": deepspeed,
        "DDP": {"25 MiB buckets": ddp, "8 MiB buckets": partial(ddp, bucket_mib=8)},
        "FSDP2": {"no resharding": fsdp2},
        "DistributedConfig": {name: partial(distributed_config, **fields) for name, fields in configs.items()},
    }
    if limited:
        native = peers["DistributedConfig"]
        for name, build in list(native.items()):
            if "fsdp_size" in configs[name]:
                native[f"{name}, resharding"] = partial(build, reshard=True)
            native[f"{name}, recomputing"] = partial(recomputing, build)
        peers["FSDP2"]["resharding"] = partial(fsdp2, reshard=True)
        peers["DDP"]["ZeRO-1"] = partial(ddp, zero=True)
        for name, build in (("DTensor TP", dtensor), ("AutoTP", autotp), ("DDP", ddp), ("FSDP2", fsdp2)):
            peers[name]["recomputing"] = partial(recomputing, build)
    if not find_spec("deepspeed"):
        del peers["AutoTP"]
    return {name: own for name, own in peers.items() if by_rows or name not in ("DDP", "FSDP2")}


def installed_words() -> str:
    peers = settings(False)
    absent = "" if "AutoTP" in peers else " DeepSpeed is not installed, so its AutoTP is not raced."
    return f"The peers are {', '.join(peers)}.{absent}"
