"""Each private name of a library that trainer/private/ uses has a case, which fails if the name changes or vanishes.

The cases do not import trainer/private/, so that one missing name fails its own case and no other.
"""

import ast
import inspect
import pickle
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed import distributed_c10d as c10d

from tests.test_structure import is_private, reached

CASES = {}


def case(*names):
    """Registers a check for these names. It is called with each of them."""
    return lambda check: CASES.update(dict.fromkeys(names, check))


def mixtral():
    sizes = {"hidden_size": 8, "intermediate_size": 4, "num_attention_heads": 2, "num_key_value_heads": 2}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=8, num_hidden_layers=1, **sizes))


FOREACH = {"copy_": ([[3.0]], 3), "add_": ([[3.0]], 1), "mul_": ([3.0], -6), "zero_": ([], 0), "norm": ([], 2)}


@case(*(f"_foreach_{name}" for name in FOREACH))
def _(name):
    arguments, expected = FOREACH[name.removeprefix("_foreach_")]
    tensors, arguments = [torch.tensor(-2.0)], [[torch.tensor(*a)] if isinstance(a, list) else a for a in arguments]
    result = getattr(torch, name)(tensors, *arguments)
    assert (tensors if name.endswith("_") else result)[0] == expected


@case("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
def _(name):
    kind = name.removesuffix("s").replace("_backward", "_full_backward")
    module, home = torch.nn.Identity(), torch.nn.modules.module
    registry = getattr(home, f"_global{name}")
    own, everywhere = getattr(module, f"register{kind}"), getattr(home, f"register_module{kind}")
    with patch.object(home, "_global_is_full_backward_hook", None), own(print), everywhere(repr):
        assert [*getattr(module, name).values()] == [print] and repr in registry.values()


@case("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
def _(name):
    optimizer = torch.optim.SGD([torch.zeros(1)])
    getattr(optimizer, name.replace("_optimizer", "register").removesuffix("s"))(print)
    assert [*getattr(optimizer, name).values()] == [print]


@case("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")
def _(name):
    home = import_module("torch.optim.optimizer")
    with getattr(home, f"register_optimizer_step_{name.split('_')[3]}_hook")(print):
        assert print in getattr(home, name).values()


@case("_grouped_mm")
def _(name):
    assert "offs" in str(getattr(torch.ops.aten, name).default._schema)


@case(*(f"_scaled_dot_product_{kind}_attention" for kind in ("cudnn", "efficient", "flash")))
def _(name):
    assert "query" in str(getattr(torch.ops.aten, name).default._schema)


@case("_scaled_dot_product_flash_attention_for_cpu", "_python_dispatch")
def _(name):
    home, seen = import_module("torch.utils._python_dispatch"), []

    class Watching(home.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    with Watching():
        assert home.is_in_torch_dispatch_mode()
        torch.nn.functional.scaled_dot_product_attention(*[torch.ones(1, 1, 2, 8)] * 3)
    assert seen and not home.is_in_torch_dispatch_mode()
    assert name == "_python_dispatch" or getattr(torch.ops.aten, name).default in seen


@case("_scaled_dot_product_flash_attention_for_cpu_backward")
def _(name):
    query, key, value = (torch.randn(1, heads, 3, 8, requires_grad=True) for heads in (2, 1, 1))
    output, normalisers = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, True)
    grads = getattr(torch.ops.aten, name)(output, query, key, value, output, normalisers, 0.0, True)
    torch.testing.assert_close(grads, torch.autograd.grad(output, (query, key, value), output))
    torch.testing.assert_close(normalisers[0, :, 0], query[0, :, 0] @ key[0, 0, 0] / 8**0.5)


@case("_pytree")
def _(name):
    home, tree = import_module(f"torch.utils.{name}"), (1, [2, 3])
    leaves, spec = home.tree_flatten(tree, lambda each: not isinstance(each, tuple))
    assert leaves == [1, [2, 3]] and home.tree_unflatten(leaves, spec) == tree
    assert home.tree_leaves(home.tree_map(max, tree, (4, [0, 0]))) == [4, 2, 3]


@case("_allgather_base", "_reduce_scatter_base")
def _(name):
    renamed = {"_allgather_base": "all_gather_single", "_reduce_scatter_base": "reduce_scatter_single"}[name]
    assert "output" in (getattr(dist.ProcessGroup, renamed, None) or getattr(dist.ProcessGroup, name)).__doc__


@case("_pickler", "_unpickler", "_get_default_store", "_get_backend", "_timeout")
def _(name):
    with patch.dict("os.environ", GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timedelta(seconds=77))
    try:
        if name == "_get_default_store":
            assert c10d._get_default_store().compare_set("key", "", "value") == b"value"
        elif name.endswith("pickler"):
            with patch.object(c10d, name, Mock(wraps=getattr(pickle, name[1:].title()))) as hook:
                dist.all_gather_object([None], 1)
            hook.assert_called_once()
        else:
            assert dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout.seconds == 77
    finally:
        dist.destroy_process_group()


@case("_get_nvml_device_index")
def _(name):
    assert list(inspect.signature(getattr(torch.cuda, name)).parameters) == ["device"]


@case("_is_view")
def _(name):
    assert torch.ones(2)[:]._is_view() and not torch.ones(2)._is_view()


@case("_version")
def _(name):
    blank = torch.empty(2, device="meta")
    assert not blank._version and blank.add_(1)._version


@case("_dynamo")
def _(name):
    graphs = []
    double = torch.compile(lambda x: 2 * x, backend=lambda graph, _: graphs.append(graph) or graph)
    for tensor in map(torch.ones, (3, 5)):
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
        double(tensor)
    assert len(graphs) == 1 and torch._dynamo.config.recompile_limit > 0
    assert list(inspect.signature(torch._dynamo.eval_frame.skip_code).parameters) == ["code"]


@case("_C", "_set_lru_cache")
def _(name):
    assert callable(torch._C._dynamo.eval_frame._set_lru_cache)


@case("_attn_implementation", "_experts_implementation")
def _(name):
    model = mixtral()
    model(torch.tensor([[1, 2]]))
    setattr(model.config, name, "no_such_kernel")
    with pytest.raises(KeyError, match="no_such_kernel"):
        model(torch.tensor([[1, 2]]))


@case("_apply_gate")
def _(name):
    experts, product = mixtral().model.layers[0].mlp.experts, torch.randn(3, 8)
    assert torch.equal(getattr(experts, name)(product), experts.act_fn(product[:, :4]) * product[:, 4:])


@case("_keep_in_fp32_modules_strict")
def _(name):
    assert "e_score_correction_bias" in getattr(transformers.DeepseekV3ForCausalLM, name)


@case("_schema")
def _(name):
    assert torch.ops.aten.add_.Tensor._schema.is_mutable and not torch.ops.aten.add.Tensor._schema.is_mutable


@case("_world", "_abort_process_group")
def _(name):
    assert isinstance(c10d._world.pg_map, dict) and isinstance(c10d._world.group_count, int)
    assert inspect.signature(c10d._abort_process_group).bind()


@case("_decode_special_floats")
def _(name):
    assert transformers.PreTrainedConfig._decode_special_floats({"a": {"__float__": "Infinity"}}) == {"a": torch.inf}


@case("_from_config", "_init_weights", "_is_hf_initialized")
def _(name):
    model = transformers.MixtralForCausalLM._from_config(mixtral().config, dtype=torch.float32)
    for marked in (False, True):
        linear = torch.nn.Linear(2, 2)
        linear.weight.detach().fill_(9)
        linear.weight._is_hf_initialized = marked
        model._init_weights(linear)
        assert bool((linear.weight == 9).all()) == marked


@case("_keys_to_ignore_on_load_unexpected")
def _(name):
    assert any("mtp" in pattern for pattern in getattr(transformers.Qwen3NextForCausalLM, name))


@case("_loss_function")
def _(name):
    model = mixtral()
    assert not hasattr(model, name)
    model.loss_function = print
    assert getattr(model, name) is print


@case("_CACHED_LAYER")
def _(name):
    assert isinstance(getattr(inspect.getmodule(pytest.importorskip("kernels").LayerRepository), name), dict)


@case("_fused_forward")
def _(name):
    import_module("trl.trainer.utils").add_fused_lm_head(model := mixtral(), 0.5, outputs=("log_probs", "entropy"))
    function = model.forward.__func__
    given = inspect.getclosurevars(function).nonlocals
    assert (function.__code__.co_name, given["temperature"], len(given["outputs"])) == (name, 0.5, 2)


@case("_metrics")
def _(name):
    for kind in ("SFT", "DPO", "KTO", "GRPO"):
        assert f"self.{name}[mode]" in inspect.getsource(getattr(import_module("trl"), f"{kind}Trainer").log)


@case("_tokenize_prompts")
def _(name):
    assert "return prompt_ids, images" in inspect.getsource(getattr(import_module("trl").GRPOTrainer, name))


@case("_dist")
def _(name):
    sender = import_module("trl.generation.vllm_generation").VLLMGeneration
    assert f"with self.{name}.gather_params(" in inspect.getsource(sender._iter_model_params)


@case("_is_accelerate_prepared")
def _(name):
    optimizer = Mock(**{name: True})
    assert import_module("accelerate").Accelerator.prepare_optimizer(Mock(_optimizers=[]), optimizer) is optimizer


@pytest.mark.parametrize("name", CASES)
def test_a_private_name_still_does_what_the_trainer_needs(name):
    CASES[name](name)


def test_each_private_name_in_use_has_a_case():
    used = set()
    for path in (Path(__file__).parents[3] / "trainer/private").glob("*.py"):
        tree = ast.parse(path.read_text())
        strings = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
        used.update(reached(tree), (each for each in strings if isinstance(each, str) and each.isidentifier()))
    assert set(filter(is_private, used)) - {"_global"} == CASES.keys()
