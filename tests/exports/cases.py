"""The exports that the targets must accept, and the edits of them that the targets must reject."""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from autotune.commands.export.command import TARGETS, render
from autotune.export.choose import choose
from autotune.export.mesh import ExportJob, Mesh
from tests.exports import accept
from tests.exports.accept import Case
from trainer import InputError, Plan
from trainer.layout.ranges import partition
from trainer.models.finding import find_model

MOST_ELEMENTS_TO_RUN = 2 * 10**8
WHOLE, TP, CP, EP = "tp 1", "ZeRO-1, accumulation", "cp 2, ZeRO-3", "tp 2, ep 8 by all-to-all, ZeRO-3"
# Each edit of a good export must be rejected with its words. {} stands for a degree that does not divide the heads.
CONTROLS = {
    ("megatron", TP): [
        ("--sequence-parallel", "--sequense-parallel", "--sequense-parallel"),
        ("tensor-model-parallel-size=2", "tensor-model-parallel-size={}", "heads"),
    ],
    ("megatron", CP): [("--cp-comm-type", "--cp-com-type", "--cp-com-type"), ("length=768", "length=770", "2 *")],
    ("megatron", EP): [
        ("expert-model-parallel-size=8", "expert-model-parallel-size=3", "Number of experts"),
        ("=alltoall", "=all_to_all", "invalid choice"),
    ],
    ("nemo", TP): [
        ("sequence_parallel", "sequense_parallel", "sequense_parallel"),
        ("tensor_model_parallel_size = 2", "tensor_model_parallel_size = {}", "heads"),
    ],
    ("nemo", CP): [("cp_comm_type", "cp_com_type", "cp_com_type"), ("length = 768", "length = 770", "2 *")],
    ("nemo", EP): [("expert_tensor_parallel", "experts_tensor_parallel", "experts_tensor_parallel")],
    ("torchtitan", TP): [
        ("shard_degree", "shards_degree", "shards_degree"),
        ("tensor_parallel_degree=2", "tensor_parallel_degree={}", "heads"),
    ],
    ("torchtitan", CP): [
        ("context_parallel_degree=2", "context_parallel_degree={}", "heads"),
        ("model = ulysses.transform(model)", "", "CPInnerAttention"),
    ],
    ("torchtitan", EP): [
        ("expert_parallel_degree=8", "expert_parallel_degree=3", "num_experts"),
        ("expert_parallel_degree=8", "expert_parallel_degree=1", "declares no 'tp' sharding"),
        ("disable_accelerator_graphs=True", "disable_accelerator_graphs=False", "Accelerator graphs"),
    ],
}


def plans(layers: int, routed: bool) -> dict[str, dict[str, Any]]:
    def stages(*counts: int, rounds: int = 1) -> dict[str, Any]:
        ranks = partition(range(24), len(counts) // rounds) * rounds
        return {"stages": [{"ranks": list(own), "layers": n} for own, n in zip(ranks, counts, strict=True)]}

    tp2, recomputed, half = {"default": {"tp": 2}}, {"tp": 2, "recompute": True}, layers // 2
    pipeline = {**stages(half, layers - half), "micro_batches": 4}
    dense: dict[str, dict[str, Any]] = {
        "tp 2": tp2,
        WHOLE: {},
        "tp 3": {"default": {"tp": 3}},
        "tp 8": {"default": {"tp": 8}},
        TP: {**tp2, "zero": 1, "micro_batches": 4},
        "ZeRO-3, all recomputed": {"default": recomputed, "zero": 3},
        "MLPs recomputed": {**tp2, "blocks": {"*.mlp": recomputed}},
        "first layers recomputed": {**tp2, "blocks": {"layers.[012].*": recomputed}},
        "even pipeline": {**tp2, **pipeline},
        "uneven pipeline, ZeRO-1": {**tp2, **stages(2, layers - 3, 1), "micro_batches": 6, "zero": 1},
        "pipeline, ZeRO-3": {**stages(half, layers - half), "micro_batches": 2, "zero": 3},
        "interleaved": {**tp2, **stages(1, 1, layers - 3, 1, rounds=2), "micro_batches": 4},
        "zero-bubble, ends alone": {
            **stages(0, half, layers - half, 0, rounds=2),
            "schedule": "zero-bubble",
            "micro_batches": 4,
        },
        "mixed, uneven batch": {"blocks": {"*.mlp": {"tp": 4}, "layers.1.attn": recomputed}, "micro_batches": 5},
        CP: {"default": {"cp": 2}, "zero": 3},
        "cp 3": {"default": {"cp": 3}},
        "cp 8, ZeRO-1, all recomputed": {"default": {"cp": 8, "recompute": True}, "zero": 1},
        "cp 4, pipeline, ZeRO-3": {"default": {"cp": 4}, **pipeline, "zero": 3},
    }

    def experts(degree: int, exchange: str = "all_to_all") -> dict[str, Any]:
        return {"blocks": {"*.mlp": {"ep": degree, "exchange": exchange}}}

    sparse = {
        EP: {**tp2, **experts(8), "zero": 3},
        "tp 2, ep 2 by all-to-all": {**tp2, **experts(2)},
        "ep 8 by gather, ZeRO-1": {**experts(8, "gather"), "zero": 1},
        "ep 6, which divides no experts": experts(6),
        "cp 2, ep 4, pipeline, ZeRO-3": {"default": {"cp": 2}, **experts(4), **pipeline, "zero": 3},
        "tp 2, experts at tp 8": {**tp2, "blocks": {"*.mlp": {"tp": 8}}},
        "tp 2, whole experts": {**tp2, "blocks": {"*.mlp": {"tp": 1}}},
    }
    return dense | sparse if routed else dense


def cases(configs: list[Path]) -> Iterator[Case]:
    for config in map(Path.resolve, configs):
        source = find_model(config, False)
        job, heads = ExportJob(source, 24, 768, 96), source.shape.heads
        for target in TARGETS:
            for name, fields in plans(len(source.shape.layers), source.shape.routed).items():
                plan = Plan.model_validate({"world_size": 24, "seq_len": 768, "global_batch": 96, **fields})
                case = {"target": target, "model": source.label, "plan": name, "control": False}
                try:
                    text, (chosen, _) = render(plan, target, source)[1], choose(plan, job, TARGETS[target])
                except InputError as error:
                    print(f"refused: {error}")
                    break
                case["class"] = source.model_class.__name__
                case["config"] = str(config / "config.json" if config.is_dir() else config)
                case |= {"elements": source.shape.elements, "whole": "--num-layers" in text}
                case |= {"expected": _expected(chosen), "balanced": bool(source.shape.balanced_experts)}
                case["forward"] = name == WHOLE and source.shape.elements <= MOST_ELEMENTS_TO_RUN
                yield case | {"text": text}
                for old, new, cause in CONTROLS.get((target, name), ()):
                    if (name == TP and chosen.tp != 2) or (name == CP and chosen.cp != 2):
                        break
                    new = new.format(next(degree for degree in (3, 8, 24) if heads % degree))
                    yield case | {"text": text.replace(old, new), "plan": new, "control": True, "cause": cause}


def _expected(mesh: Mesh) -> Case:
    found = {key: getattr(mesh, key) for key in ("tp", "cp", "ep", "dp", "rows", "micro_batches", "zero")}
    found |= {"stages": list(mesh.stages), "recomputed": len(mesh.recomputed)}
    found |= {"pp": mesh.pp, "zero_bubble": mesh.zero_bubble}
    if mesh.cp > 1:
        found["ulysses"] = mesh.job.source.config.num_key_value_heads % mesh.cp == 0
    if mesh.expert_blocks:
        gathers = mesh.experts.tp > 1 and mesh.experts.options.split != "ep_all_to_all"
        found |= {"etp": mesh.expert_tp, "gathers": gathers}
    return found


def judged(python: Path, given: list[Case]) -> list[Case]:
    """Returns the cases with the verdicts of the targets, which are installed for that interpreter."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "cases.json"
        file.write_text(json.dumps(given))
        command = [python.absolute(), "-P", accept.__file__, file]
        if (ended := subprocess.run(command, cwd=scratch, capture_output=True, text=True)).returncode:
            raise RuntimeError(f"{python} could not run the targets:\n{ended.stderr[-4000:]}")
        return json.loads(file.read_text())


def failures(found: list[Case]) -> list[str]:
    """Describes each export that was not read back as it was chosen, and each control not rejected for its fault."""
    return [
        f"{case['target']}, {case['model']}, {case['plan']}: {case.get('error', case.get('read'))!s:.200}"
        for case in found
        if not (case["cause"] in case.get("error", "") if case["control"] else case.get("read") == case["expected"])
    ]
