"""Gives exports to the targets' own packages, which must accept them and read back the same plan and model.

python -m benchmarks.exports --python PYTHON CONFIG... See docs/reference/export.md for that Python's environment.
This file also runs there, where this project is not installed, so it imports late.
"""

import argparse
import builtins
import dataclasses
import io
import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
import types
from collections.abc import Iterator
from contextlib import redirect_stderr
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any
from unittest.mock import patch

Case = dict[str, Any]
PACKAGES = {"megatron": "megatron-core", "nemo": "megatron-bridge", "torchtitan": "torchtitan"}
GPU_ONLY = "transformer_engine", "modelopt"
# What the arguments' model and Megatron Bridge's own conversion of the same config must agree on.
ARCHITECTURE = """num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups kv_channels normalization
layernorm_epsilon gated_linear_unit activation_func add_bias_linear add_qkv_bias qk_layernorm window_size hidden_dropout
attention_dropout init_method_std num_moe_experts moe_ffn_hidden_size moe_router_topk moe_router_pre_softmax
position_embedding_type rotary_base rotary_percent rope_scaling share_embeddings_and_output_weights""".split()  # noqa: SIM905
MOST_ELEMENTS_TO_RUN = 2 * 10**8
WHOLE, TP, CP, EP = "tp 1", "ZeRO-1, accumulation", "cp 2, ZeRO-3", "tp 2, ep 8 by all-to-all, ZeRO-3"
# By target and plan: edits of a good export, each of which must be rejected with these words. {} divides no head count.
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
    def stages(*counts: int) -> dict[str, Any]:
        size = 24 // len(counts)
        return {"stages": [{"ranks": list(range(i * size, (i + 1) * size)), "layers": n} for i, n in enumerate(counts)]}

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
    from autotune.commands.export.command import TARGETS, render
    from autotune.export.choose import choose
    from autotune.export.mesh import ExportJob
    from trainer import InputError, Plan
    from trainer.models.source import find_model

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


def _expected(mesh: Any) -> Case:
    found = {key: getattr(mesh, key) for key in ("tp", "cp", "ep", "dp", "rows", "micro_batches", "zero")}
    found |= {"stages": list(mesh.stages), "recomputed": len(mesh.recomputed)}
    if mesh.cp > 1:
        found["ulysses"] = mesh.job.source.config.num_key_value_heads % mesh.cp == 0
    if mesh.expert_blocks:
        found |= {"etp": mesh.experts.tp, "gathers": mesh.experts.degree > 1 and mesh.experts.split != "ep_all_to_all"}
    return found


class _Anything(type):
    def __getattr__(cls, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Anything(name, (), {})


def _import_bridge() -> None:
    """Bridge imports GPU libraries for layers that no config class uses. Its own imports of those get empty classes."""
    import megatron.core.extensions.transformer_engine as layers

    real, empty = builtins.__import__, _Anything("Empty", (), {})

    def stand_in(name: str, scope: Any = None, *args: Any, **kwargs: Any) -> Any:
        ours = (scope or {}).get("__name__", "").startswith("megatron.bridge")
        return empty if ours and name.partition(".")[0] in GPU_ONLY else real(name, scope, *args, **kwargs)

    for name, value in vars(layers).copy().items():
        if name.startswith("TE") and not isinstance(value, type):
            setattr(layers, name, type(name, (), {}))
    with patch("builtins.__import__", stand_in):
        import megatron.bridge.recipes.common
        import megatron.bridge.training.gpt_step
        import megatron.bridge.training.pretrain  # noqa: F401


def _read_back(model: Any, dp: int, rows: int, batch: int, zero: int) -> Case:
    """The plan that a TransformerConfig describes, with each stage's layers by Megatron's own count."""
    from megatron.core.transformer.transformer_block import get_num_layers_to_build

    stages = []
    for rank in range(model.pipeline_model_parallel_size):
        with patch("megatron.core.parallel_state.get_pipeline_model_parallel_rank", return_value=rank):
            stages.append(get_num_layers_to_build(model, pp_rank=rank))
    most = model.recompute_num_layers if model.recompute_method == "block" else model.num_layers
    recomputed = {None: 0, "selective": model.num_layers, "full": 2 * sum(min(n, most) for n in stages)}
    found = {"tp": model.tensor_model_parallel_size, "dp": dp, "rows": rows, "micro_batches": batch / dp / rows}
    found |= {"cp": model.context_parallel_size, "ep": model.expert_model_parallel_size}
    if model.context_parallel_size > 1:
        found["ulysses"] = {"a2a": True, "p2p": False}[model.cp_comm_type]
    if model.num_moe_experts:
        found["etp"] = model.expert_tensor_parallel_size
        found["gathers"] = {"allgather": True, "alltoall": False}[model.moe_token_dispatcher_type]
        if not model.moe_grouped_gemm or 24 % (found["etp"] * found["ep"] * len(stages)):
            raise ValueError("the experts have no grouped GEMM, or their degrees do not divide a stage's ranks")
    return found | {"zero": zero, "stages": stages, "recomputed": recomputed[model.recompute_granularity]}


def megatron(path: Path, case: Case) -> Case:
    from megatron.bridge import AutoBridge
    from megatron.training.argument_utils import gpt_config_from_args
    from megatron.training.arguments import parse_args, validate_args
    from transformers import AutoConfig

    show = ["sh", "-c", 'printf "%s\\0" "$CUDA_DEVICE_MAX_CONNECTIONS" "$@"', "sh"]
    links, *words = subprocess.check_output(["sh", path, *show], text=True).split("\0")[:-1]
    config = AutoConfig.for_model(**json.loads(Path(case["config"]).read_text()) | {"architectures": [case["class"]]})
    if not case["whole"]:  # What the user is told to add.
        sizes = config.num_hidden_layers, config.hidden_size, config.num_attention_heads
        words += "--num-layers={} --hidden-size={} --num-attention-heads={}".format(*sizes).split()
        words += ["--max-position-embeddings=768", "--padded-vocab-size=49152"]
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = links
    with patch(
        "sys.argv", ["pretrain_gpt.py", *words, "--mock-data", "--train-iters=1", "--lr=1e-4", "--no-rope-fusion"]
    ):
        args = validate_args(parse_args())
    model = gpt_config_from_args(args)
    if case["whole"] and config.model_type != "mixtral":  # Bridge has no Mixtral.
        theirs = AutoBridge.from_hf_config(config).get_model_config()
        theirs.apply_rope_fusion = theirs.moe_permute_fusion = False
        theirs.transformer.finalize()
        for key in ARCHITECTURE + ["rope_scaling_factor"] * theirs.rope_scaling:
            ours, expected = (list(v) if isinstance(v := getattr(m, key), tuple) else v for m in (model, theirs))
            if ours != expected:
                raise ValueError(f"{key} is {ours}, but Megatron Bridge converts it to {expected}")
    zero = 3 if args.use_megatron_fsdp else int(args.use_distributed_optimizer)
    return _read_back(model.transformer, args.data_parallel_size, args.micro_batch_size, args.global_batch_size, zero)


def nemo(path: Path, case: Case) -> Case:
    from megatron.bridge.training.config import runtime_config_update

    os.environ.pop("CUDA_DEVICE_MAX_CONNECTIONS", None)
    with patch("megatron.bridge.training.pretrain.pretrain", autospec=True) as pretrain:
        runpy.run_path(str(path), run_name="__main__")
    cfg, _ = pretrain.call_args.args
    for part, key in re.findall(r"cfg\.(\w+)\.(\w+) = ", case["text"]):  # Not all parts refuse an unknown key.
        holders = getattr(cfg, part), getattr(getattr(cfg, part), "transformer", getattr(cfg, part))
        if key not in {field.name for holder in holders for field in dataclasses.fields(holder)}:
            raise ValueError(f"{part} has no field {key}")
    cfg.model.apply_rope_fusion = cfg.model.moe_permute_fusion = False
    runtime_config_update(cfg)
    zero = 3 if cfg.ddp.use_megatron_fsdp else int(cfg.optimizer.use_distributed_optimizer)
    batch = cfg.train.micro_batch_size, cfg.train.global_batch_size
    return _read_back(cfg.model.transformer, cfg.data_parallel_size, *batch, zero)


def _check_routers(layers: list[Any], config: Case, balanced: bool) -> None:
    expected = (
        config["num_experts_per_tok"],
        config["norm_topk_prob"],
        config["router_aux_loss_coef"] if balanced else None,
    )
    for router in (layer.feed_forward.router for layer in layers):
        if (found := (router.top_k, router.route_norm, router.aux_loss and router.aux_loss.coeff)) != expected:
            raise ValueError(f"a router has {found}, and the config has {expected}")


def _attention(q: Any, k: Any, v: Any, *_: Any, scale: float | None, **__: Any) -> Any:
    """Stands in for torch's `varlen_attn`, which has no CPU kernel, on one document."""
    from torch.nn.functional import scaled_dot_product_attention

    heads_first = (each.transpose(0, 1) for each in (q, k, v))
    return scaled_dot_product_attention(*heads_first, is_causal=True, scale=scale, enable_gqa=True).transpose(0, 1)


def _check_logits(cfg: Any, case: Case) -> None:
    """Given the same weights, the recipe's model must give the logits of transformers' model."""
    import torch
    from safetensors.torch import load_file
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    theirs = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(case["config"]), dtype=torch.float32).eval()
    model, positions = cfg.model.build().eval(), torch.arange(768)
    tokens = torch.randint(theirs.config.vocab_size, positions.shape)
    with (
        torch.no_grad(),
        tempfile.TemporaryDirectory() as folder,
        patch("torchtitan.models.common.attention.attention.varlen_attn", _attention),
        patch("torchtitan.models.common.attention.attention._varlen_attn_dtype", return_value=torch.float32),
        patch("torch.Tensor.bfloat16", lambda tensor: tensor),  # The experts would round their inputs and weights.
    ):
        for param in theirs.parameters():  # At their initial size, the weights would hide a wrong attention.
            param.add_(torch.randn_like(param) * 0.1)
        theirs.save_pretrained(folder)
        adapter = model.state_dict_adapter_cls(cfg.model, None)
        model.load_state_dict(adapter.from_hf(load_file(f"{folder}/model.safetensors")))
        logits = model(tokens, positions, model._get_attention_metadata(positions=positions))
        expected = theirs(tokens[None]).logits[0]
    if not (error := (logits - expected).norm() / expected.norm()) < 1e-4:
        raise ValueError(f"the logits differ from transformers' by {error:.2g} of their norm")


def _shard(cfg: Any, rank: int) -> tuple[Any, int, Any]:
    """Builds and shards one rank's model on the meta device, as torchtitan's trainer does.

    It returns the mesh, the whole model's number of parameters, and the rank's part of the model.
    """
    import torch
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache
    from torchtitan.distributed.parallelism_context import DistributedTopology, ParallelismContext
    from torchtitan.distributed.utils import init_fake_mode

    _clear_sharding_prop_cache()  # It would return the mesh of an earlier case.
    init_fake_mode(24, rank=rank)
    try:
        mesh = ParallelismContext.from_config(cfg.parallelism, DistributedTopology(world_size=24), dump_folder=".")
        with mesh.activate_spmd(), torch.device("meta"):
            model = cfg.model.build()
        elements = sum(param.numel() for param in model.parameters())
        settings = {key: getattr(cfg, key) for key in ("precision", "parallelism", "activation_remat", "dump_folder")}
        settings |= {"parallelism_context": mesh, "local_compile": type(cfg.model.local_compile)()}
        if not mesh.pp_enabled:
            return mesh, elements, model.parallelize(**settings)
        settings |= {"training": cfg.training, "model_config": cfg.model, "loss_fn": cfg.loss.build()}
        (part,) = model.pipeline(device=torch.device("meta"), **settings)[1]
        return mesh, elements, part
    finally:
        torch.distributed.destroy_process_group()


def torchtitan(path: Path, case: Case) -> Case:
    from torchtitan.config.loader import ConfigLoader

    sys.modules.pop(path.stem, None)
    cfg = ConfigLoader().load(["--module", path.stem, "--config", "config"])
    training, layers = cfg.training, []
    for rank in range(0, 24, 24 // cfg.parallelism.pipeline_parallel_degree):
        mesh, elements, part = _shard(cfg, rank)
        layers.append(list(part.layers.values()))
    if elements != case["elements"]:
        raise ValueError(f"the model has {elements} parameters, and ours has {case['elements']}")
    if case["forward"]:
        _check_logits(cfg, case)
    stages = list(map(len, layers))
    dp, tokens = mesh.dp_replicate * mesh.dp_shard, training.num_tokens_per_microbatch_per_dp_rank
    found = {"tp": mesh.tp, "dp": dp, "rows": tokens / cfg.model.max_context_length, "stages": stages}
    found |= {"cp": mesh.cp, "ep": mesh.ep}
    found["zero"] = 3 if mesh.dp_shard * mesh.cp > 1 else 0  # FSDP shards over the cp ranks too.
    if mesh.cp > 1:
        found["ulysses"] = all("Ulysses" in type(at.attention.inner_attention).__name__ for at in chain(*layers))
    if "etp" in case["expected"]:
        _check_routers(cfg.model.layers, json.loads(Path(case["config"]).read_text()), case["balanced"])
        dispatcher = type(cfg.model.layers[0].feed_forward.routed_experts.token_dispatcher).__qualname__
        found |= {"etp": 1, "gathers": not dispatcher.startswith("AllToAll")}
    recomputed = 2 * sum(stages) * bool(cfg.activation_remat)
    return found | {"micro_batches": training.num_tokens_per_train_step / tokens / dp, "recomputed": recomputed}


def _stand_in_for_newer_torch() -> None:
    """Supplies the four names from torch 2.16 that torchtitan needs to shard a model, if this torch is older."""
    import torch
    from torch.distributed import fsdp, pipelining

    if torch.__version__ >= "2.16":
        return
    for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):  # These are only imported.
        setattr(pipelining, name, type(name, (), {}))
    pipelining.Schedule1F1B.register_post_metadata_inference_cleanup = lambda *_: None
    policy = fsdp.MixedPrecisionPolicy
    patch(
        "torchtitan.distributed.fsdp.MixedPrecisionPolicy", lambda param_dtype_override_fn, **others: policy(**others)
    ).start()


def accept(file: Path) -> None:
    """In the targets' environment. Adds to each case why it was rejected, or what was read back."""
    _stand_in_for_newer_torch()
    _import_bridge()
    os.environ["WORLD_SIZE"], sys.dont_write_bytecode = "24", True
    sys.path.append(str(file.parent))
    found, path = json.loads(file.read_text()), file.with_name("exported.py")
    with (
        patch("torch.cuda.get_device_properties", return_value=types.SimpleNamespace(major=9, minor=0)),
        patch("torchtitan.distributed.accelerator_graph.accelerator_graphs_supported", return_value=True),
        patch("torchtitan.distributed.parallelism_context.device_type", "cpu"),
    ):
        for case in found:
            path.write_text(case["text"])
            case["version"] = version(PACKAGES[case["target"]])
            try:
                with redirect_stderr(said := io.StringIO()):
                    case["read"] = globals()[case["target"]](path, case)
            except (Exception, SystemExit) as error:
                case["error"] = repr(error) + said.getvalue()[-200:]
    file.write_text(json.dumps(found))


def judged(python: Path, given: list[Case]) -> list[Case]:
    """Returns the cases with the verdicts of the targets, which are installed for that interpreter."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "cases.json"
        file.write_text(json.dumps(given))
        command = [python.absolute(), "-P", __file__, "--accept", file]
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


def main() -> None:
    from benchmarks.report import print_figures

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, type=Path, help="The interpreter that has the three targets.")
    parser.add_argument("configs", nargs="+", type=Path, help="transformers config files, or models' folders.")
    args = parser.parse_args()
    found, rows = judged(args.python, list(cases(args.configs))), []
    print(*failures(found), sep="\n")
    for target, package in PACKAGES.items():
        for control, figure in ((False, "exports accepted and read back"), (True, "controls rejected for their fault")):
            own = [case for case in found if (case["target"], case["control"]) == (target, control)]
            name, met = f"{package} {own[0]['version']}" if own else package, len(own) - len(failures(own))
            rows.append((name, figure, met, f"all {len(own)}", 0 < met == len(own)))
    print_figures(rows)


if __name__ == "__main__":
    accept(Path(sys.argv[2])) if sys.argv[1:2] == ["--accept"] else main()
