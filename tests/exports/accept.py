"""Reads exports back with the targets' own packages: python accept.py CASES.json.

It runs in the targets' environment, which lacks this project. Our tests import it too, so it imports the targets late.
"""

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
from contextlib import redirect_stderr
from importlib.metadata import version
from itertools import chain, product
from pathlib import Path
from typing import Any
from unittest.mock import Mock, patch

Case = dict[str, Any]
PACKAGES = {"megatron": "megatron-core", "nemo": "megatron-bridge", "torchtitan": "torchtitan"}
GPU_ONLY = "transformer_engine", "modelopt"
# The arguments' model and Megatron Bridge's own conversion of the same config must agree on these.
ARCHITECTURE = """num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups kv_channels normalization
layernorm_epsilon gated_linear_unit activation_func add_bias_linear add_qkv_bias qk_layernorm window_size hidden_dropout
attention_dropout init_method_std num_moe_experts moe_ffn_hidden_size moe_router_topk moe_router_pre_softmax
position_embedding_type rotary_base rotary_percent rope_scaling share_embeddings_and_output_weights""".split()  # noqa: SIM905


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
    """Returns the plan that a TransformerConfig describes, with each stage's layers by Megatron's own count."""
    from megatron.core.transformer.transformer_block import get_num_layers_to_build

    stages, pp, rounds = [], model.pipeline_model_parallel_size, model.virtual_pipeline_model_parallel_size
    for virtual, rank in product(range(rounds) if rounds else [None], range(pp)):
        with patch.multiple(
            "megatron.core.parallel_state",
            get_pipeline_model_parallel_rank=Mock(return_value=rank),
            get_virtual_pipeline_model_parallel_world_size=Mock(return_value=rounds),
        ):
            stages.append(get_num_layers_to_build(model, virtual, pp_rank=rank))
    most = model.recompute_num_layers if model.recompute_method == "block" else model.num_layers
    recomputed = {None: 0, "selective": model.num_layers, "full": 2 * sum(min(n, most) for n in stages)}
    found = {"tp": model.tensor_model_parallel_size, "dp": dp, "rows": rows, "micro_batches": batch / dp / rows}
    found |= {"cp": model.context_parallel_size, "ep": model.expert_model_parallel_size}
    if model.context_parallel_size > 1:
        found["ulysses"] = {"a2a": True, "p2p": False}[model.cp_comm_type]
    if model.num_moe_experts:
        found["etp"] = model.expert_tensor_parallel_size
        found["gathers"] = {"allgather": True, "alltoall": False}[model.moe_token_dispatcher_type]
        if not model.moe_grouped_gemm or 24 % (found["etp"] * found["ep"] * pp):
            raise ValueError("the experts have no grouped GEMM, or their degrees do not divide a stage's ranks")
    found |= {"pp": pp, "zero_bubble": False}
    return found | {"zero": zero, "stages": stages, "recomputed": recomputed[model.recompute_granularity]}


def megatron(path: Path, case: Case) -> Case:
    from megatron.bridge import AutoBridge
    from megatron.training.argument_utils import gpt_config_from_args
    from megatron.training.arguments import parse_args, validate_args
    from transformers import AutoConfig

    show = ["sh", "-c", 'printf "%s\\0" "$CUDA_DEVICE_MAX_CONNECTIONS" "$@"', "sh"]
    links, *words = subprocess.check_output(["sh", path, *show], text=True).split("\0")[:-1]
    config = AutoConfig.for_model(**json.loads(Path(case["config"]).read_text()) | {"architectures": [case["class"]]})
    if not case["whole"]:  # The export tells its user to add these.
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

    It returns the mesh, the whole model's number of parameters, and the rank's virtual stages.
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
            return mesh, elements, [model.parallelize(**settings)]
        settings |= {"training": cfg.training, "model_config": cfg.model, "loss_fn": cfg.loss.build()}
        return mesh, elements, model.pipeline(device=torch.device("meta"), **settings)[1]
    finally:
        torch.distributed.destroy_process_group()


def torchtitan(path: Path, case: Case) -> Case:
    from torchtitan.config.loader import ConfigLoader

    sys.modules.pop(path.stem, None)
    cfg = ConfigLoader().load(["--module", path.stem, "--config", "config"])
    training, layers = cfg.training, []
    for rank in range(0, 24, 24 // cfg.parallelism.pipeline_parallel_degree):
        mesh, elements, parts = _shard(cfg, rank)
        layers.append([list(part.layers.values()) for part in parts])
    layers = list(chain(*zip(*layers, strict=True)))
    if elements != case["elements"]:
        raise ValueError(f"the model has {elements} parameters, and ours has {case['elements']}")
    if case["forward"]:
        _check_logits(cfg, case)
    stages = list(map(len, layers))
    dp, tokens = mesh.dp_replicate * mesh.dp_shard, training.num_tokens_per_microbatch_per_dp_rank
    found = {"tp": mesh.tp, "dp": dp, "rows": tokens / cfg.model.max_context_length, "stages": stages}
    found |= {"cp": mesh.cp, "ep": mesh.ep, "pp": mesh.pp}
    found["zero_bubble"] = "ZeroBubble" in cfg.parallelism.pipeline_parallel_schedule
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
    """Supplies what torchtitan needs from torch 2.16 to shard a model, if this torch is older."""
    import torch
    from torch.distributed import fsdp, pipelining

    if torch.__version__ >= "2.16":
        return
    for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):  # These are only imported.
        setattr(pipelining, name, type(name, (), {}))
    for schedule in (pipelining.Schedule1F1B, pipelining.schedules.PipelineScheduleMulti):
        schedule.register_post_metadata_inference_cleanup = lambda *_: None
    newer = "max_active_stages", "unshard_lookahead", "defer_reduce_grad_wait", "max_outstanding_sends"
    for schedule in (pipelining.ScheduleInterleaved1F1B, pipelining.ScheduleInterleavedZeroBubble):
        schedule.__init__ = lambda *args, _older=schedule.__init__, **given: _older(
            *args, **{key: value for key, value in given.items() if key not in newer}
        )
    policy = fsdp.MixedPrecisionPolicy
    patch(
        "torchtitan.distributed.fsdp.MixedPrecisionPolicy", lambda param_dtype_override_fn, **others: policy(**others)
    ).start()


def accept(file: Path) -> None:
    """Adds to each case in the file why it was rejected, or what was read back."""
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


if __name__ == "__main__":
    accept(Path(sys.argv[1]))
