import ast
import fnmatch
import json
import random
import re
import subprocess
import time
from dataclasses import replace
from functools import cache

import pytest
from optuna.samplers import RandomSampler

from autotune.commands.export.command import TARGETS, render
from autotune.cost.figures import by_formula
from autotune.export.choose import choose
from autotune.export.mesh import ExportJob, Mesh, expressible
from autotune.export.outline import Outline, outline
from autotune.planner.space import WHOLE, Space
from autotune.report.findings import Findings
from autotune.strategy import BlockStrategy
from autotune.study.record import Study
from tests.tiny import random_pipeline, random_plan, write_config
from trainer import InputError, Plan, load_plan
from trainer.layout.resolving import as_plan, resolve
from trainer.models.finding import find_model
from trainer.units import format_bytes, format_seconds

EVEN = {"attention_bias": False, "mlp_bias": False, "num_attention_heads": 12, "num_key_value_heads": 2}
EVEN |= {"hidden_size": 96, "intermediate_size": 48, "vocab_size": 132, "num_hidden_layers": 4}
JOB = {"world_size": 4, "seq_len": 16, "global_batch": 8}
TP2 = {"default": {"tp": 2}}
STAGES = {"stages": [{"ranks": [0, 1], "layers": 3}, {"ranks": [2, 3], "layers": 1}], "micro_batches": 2}
ROUTED = {"num_experts": 8, "moe_intermediate_size": 24, "mlp_only_layers": None, "num_key_value_heads": 4}
CP2 = {"default": {"cp": 2}}
sharded = BlockStrategy.of


def experts(degree, exchange="all_to_all", **others):
    return {"blocks": {"*.mlp": {"ep": degree, "exchange": exchange}, **others}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @cache
    def made(family="llama", **changes):
        return find_model(write_config(tmp_path_factory.mktemp("export") / "m.json", family, **EVEN | changes))

    return made


@pytest.fixture(scope="module")
def moe(model):
    return lambda **changes: model("qwen3_moe", **ROUTED | changes)


def exported(source, target="megatron", **fields):
    return render(Plan.model_validate(JOB | fields), target, source)[1]


def arguments(script):
    """As a real shell passes them on."""
    shown = subprocess.run(["sh", "-s", "printf", r"%s\0"], input=script.encode(), capture_output=True, check=True)
    return shown.stdout.decode().split("\0")[:-1]


def test_every_export_obeys_its_targets_rules(model):
    rng, exports = random.Random(0), 0
    sources = [model(), model(num_key_value_heads=3, intermediate_size=50, vocab_size=131, tie_word_embeddings=True)]
    for _ in range(150):
        source, world, target = rng.choice(sources), rng.choice([2, 3, 4, 6, 8, 12]), rng.choice(list(TARGETS))
        config, seq_len, rows = source.config, rng.choice([9, 10, 12]), rng.choice([5, 6, 8, 24])
        plan = random_pipeline(rng, world, 2, 4) if rng.random() < 0.4 else random_plan(rng, world, 4, True)
        try:
            got, _ = choose(plan, ExportJob(source, world, seq_len, rows), TARGETS[target])
        except InputError:
            assert rows % world  # Plain data parallelism would have done.
            continue
        exports, tp, kv = exports + 1, got.tp, config.num_key_value_heads
        assert tp * got.cp * got.pp * got.dp == world
        assert (got.rows * got.dp * got.micro_batches, sum(got.stages)) == (rows, 4)
        assert config.num_attention_heads % tp == config.intermediate_size % tp == 0
        assert got.recomputed >= resolve(plan, source.shape).having("recompute").keys()
        if target == "torchtitan":
            assert kv % (tp * got.cp) == config.vocab_size % tp == got.rows * seq_len % (tp * got.cp) == 0
            assert got.zero != 1 and len(got.recomputed) in (0, 8)
            assert got.pp == 1 or (got.micro_batches >= got.pp and not config.tie_word_embeddings)
        else:
            assert seq_len % tp == 0 and 0 in (kv % tp, tp % kv)
            assert int(re.search(r"vocab.size ?= ?(\d+)(?=\n)", TARGETS[target].write(got)[1])[1]) % tp == 0
    assert exports > 100


@pytest.mark.parametrize(
    ("zero", "recomputed", "way"),
    [
        (0, "", (0, False)),
        (1, "", (0, False)),
        (3, "*.[03].*", (1, False)),
        (0, "*.mlp", (0, True)),
        (0, "l*", (3, False)),
    ],
)
def test_an_expressible_plan_is_kept(model, zero, recomputed, way):
    job = ExportJob(model(), 24, 16, 24)
    blocks = fnmatch.filter((block.name for block in job.source.shape.blocks), recomputed)
    plan = Mesh(job, sharded(2), WHOLE, (3, 1), 2, zero).recomputing(blocks)[0]
    assert plan.recomputed == set(blocks) and (plan.recomputed_layers, plan.recomputes_mlps) == way
    assert choose(as_plan(plan.layout()), job, TARGETS["megatron"])[0] == plan


def test_megatron_arguments(model):
    source = model("qwen3", head_dim=16, vocab_size=131)
    recomputed = {"layers.[03].*": {"tp": 2, "recompute": True}}
    assert set(arguments(exported(source, **TP2, **STAGES, blocks=recomputed))) >= {
        *["--tensor-model-parallel-size=2", "--pipeline-model-parallel-layout=Et*3|t*1,L", "--micro-batch-size=4"],
        *["--recompute-method=block", "--recompute-num-layers=1", "--padded-vocab-size=132"],
        *["--qk-layernorm", "--kv-channels=16", "--num-query-groups=2", "--untie-embeddings-and-output-weights"],
    }


@pytest.mark.parametrize("target", TARGETS)
def test_every_listed_mesh_obeys_the_rules_and_exports_as_itself(moe, target):
    job = ExportJob(moe(), 12, 12, 12)
    listed = list(expressible(job, TARGETS[target]))
    assert len({mesh.words for mesh in listed}) == len(listed)
    for mesh in listed:
        tp, cp, ep, etp = mesh.tp, mesh.cp, mesh.ep, mesh.expert_tp
        assert (tp * cp * mesh.pp * mesh.dp, mesh.rows * mesh.dp * mesh.micro_batches) == (12, 12)
        assert 12 % (ep * etp * mesh.pp) == 8 % ep == 24 % etp == 0
        if target == "torchtitan":
            assert etp == 1 and ep >= tp and 4 % (tp * cp) == 0 and mesh.experts.options.split != "ep"
            assert (mesh.dp if mesh.zero else 1) * cp * tp % ep == 0 and (cp == 1 or mesh.zero == 3)
        else:
            assert cp == 1 or 12 % (2 * cp) == 0
    splits = {"tp", "ep_all_to_all"} if target == "torchtitan" else {"tp", "ep", "ep_all_to_all"}
    assert {(m.dense.options.split, m.experts.options.split) for m in listed} == {
        (d, e) for d in ("tp", "cp") for e in splits
    }
    for mesh in random.Random(0).sample(listed, 60):
        chosen, lines = choose(as_plan(mesh.layout()), job, TARGETS[target])
        assert chosen == mesh and "the plan's own layout, so nothing" in lines[1]


@pytest.mark.parametrize(
    ("fields", "ep", "etp", "dispatcher"),
    [
        (TP2 | experts(4), 4, 1, "alltoall"),
        (CP2 | experts(2, "gather"), 2, 1, "allgather"),
        ({"default": {"ep": 4, "exchange": "gather"}}, 4, 1, "allgather"),
        (TP2, 1, 2, "allgather"),
        ({"blocks": {"*.mlp": {"tp": 4}}}, 1, 4, "allgather"),
        (TP2 | {"blocks": {"*.mlp": {"tp": 1}}}, 1, 1, "alltoall"),
    ],
)
def test_megatron_gives_experts_their_own_layout(moe, fields, ep, etp, dispatcher):
    script, recipe = (exported(moe(), target, **fields) for target in ("megatron", "nemo"))
    expected = {"expert_model_parallel_size": ep, "expert_tensor_parallel_size": etp}
    for key, value in (expected | {"moe_token_dispatcher_type": dispatcher}).items():
        assert f"--{key.replace('_', '-')}={value}" in arguments(script) and f"model.{key} = {value!r}\n" in recipe
    assert "--moe-grouped-gemm" in arguments(script) and "moe_grouped_gemm = True" in recipe
    assert "nothing of that is given up" in script and "nothing of that is given up" in recipe


def test_megatron_context_parallelism(model):
    expected = {"--context-parallel-size=2", "--cp-comm-type=a2a", "--tensor-model-parallel-size=1"}
    assert set(arguments(text := exported(model(), **CP2))) >= {*expected, "--micro-batch-size=4"}
    assert "tp 1 × cp 2 × pp 1 × dp 2" in text and "expert" not in text and "a ring" not in text
    assert "cp_comm_type = 'a2a'" in exported(model(), "nemo", **CP2)
    text = exported(model(), default={"cp": 4}, zero=1)  # With 2 KV heads, and one replica.
    assert {"--cp-comm-type=p2p", "--use-distributed-optimizer"} <= set(arguments(text)) and "around a ring" in text
    text = exported(model("mistral", sliding_window=4), default={"cp": 4})
    assert "ring attention has no sliding window; its cp 4." in text and expected <= set(arguments(text))
    assert "since 2 × cp 2 does not divide seq_len 18; its cp 2." in exported(model(), **CP2, seq_len=18)


def test_experts_beside_dense_layers_and_shared_experts(moe, model):
    blocks = {"layers.[123].mlp": {"ep": 4}}
    text = exported(moe(mlp_only_layers=(0,)), **TP2, blocks=blocks)
    assert "nothing of that is given up" in text and "--expert-model-parallel-size=4" in arguments(text)
    shared = model("qwen3_5_moe_text", **ROUTED, num_experts_per_tok=2, shared_expert_intermediate_size=24)
    assert "Shared experts are at the dense blocks' tp 1" in exported(shared, **experts(4, "gather"))
    assert "Shared experts" not in exported(shared, **experts(4))
    text = exported(model("gpt_oss", num_local_experts=8, num_experts_per_tok=2), **TP2)
    assert "experts with biases cannot be sharded by channel" in text and "--expert-tensor-parallel-size=1" in text


def test_torchtitan_recipe_with_cp_and_ep(moe):
    text = exported(moe(norm_topk_prob=False), "torchtitan", **CP2, **experts(4), zero=3)
    assert ast.parse(text) and "nothing of that is given up" in text
    expected = ["context_parallel_degree=2", "expert_parallel_degree=4", "data_parallel_shard_degree=2"]
    expected += ["_build_qwen3_moe_layers", "moe_hidden_dim=24", "num_experts=8", "enable_ep=True"]
    expected += ["ulysses.transform(model)", "disable_accelerator_graphs=True", "route_norm = False"]
    assert [word for word in expected if word not in text] == []
    text = exported(moe(output_router_logits=True, router_aux_loss_coef=0.25), "torchtitan")
    assert "aux_loss.coeff = 0.25" in text and "enable_ep=False" in text and "lysses" not in text
    assert "aux_loss = None" in exported(moe(output_router_logits=False, router_aux_loss_coef=0.0), "torchtitan")


def test_torchtitan_recipe_with_llama_3s_rotary_scaling(tmp_path):
    scaling = {"factor": 32.0, "low_freq_factor": 2.0, "high_freq_factor": 8.0, "original_max_position_embeddings": 32}
    rope = {"rope_type": "llama3", "rope_theta": 5e5, **scaling}
    source = find_model(write_config(tmp_path / "m.json", **EVEN, rope_parameters=rope))
    nodes = ast.walk(ast.parse(exported(source, "torchtitan")))
    calls = {ast.unparse(n.func): {k.arg: k.value for k in n.keywords} for n in nodes if isinstance(n, ast.Call)}
    assert calls["ComplexRoPE.Config"].keys() == {"dim", "max_context_length", "theta", "scaling"}
    assert {key: value.value for key, value in calls["Llama3ScalingConfig"].items()} == scaling
    assert "max_context_length" not in calls["TrainingConfig"]


@pytest.mark.parametrize(
    ("target", "fields", "dense", "routed", "lost"),
    [
        ("megatron", experts(4, embed={"tp": 2}), WHOLE, sharded(4, "ep_all_to_all"), "a degree for each block."),
        (
            "megatron",
            TP2 | experts(4, "gather", **{"*.attn": {"cp": 2}}),
            sharded(2, "cp"),
            sharded(4, "ep"),
            "other dense blocks.",
        ),
        ("megatron", {"blocks": {"layers.1.attn": {"cp": 2}}}, sharded(2, "cp"), WHOLE, "in chosen layers."),
        ("megatron", experts(4, **{"*.0.mlp": {"tp": 4}}), WHOLE, sharded(4, "ep_all_to_all"), "each expert block."),
        (
            "megatron",
            experts(6) | {"world_size": 12, "global_batch": 12},
            WHOLE,
            sharded(4, "ep_all_to_all"),
            "ep 6 does not divide 8 experts; its ep 6 by all-to-all.",
        ),
        ("torchtitan", experts(4, "gather") | {"zero": 3}, WHOLE, sharded(4, "ep_all_to_all"), "its ep 4 by gather."),
        ("torchtitan", experts(4), WHOLE, sharded(4, "ep_all_to_all"), "an ep above tp only with ZeRO-3."),
        ("torchtitan", CP2, sharded(2, "cp"), WHOLE, "cp only with ZeRO-3."),
        ("torchtitan", TP2, sharded(2), sharded(2, "ep_all_to_all"), "does not shard experts by channel."),
    ],
)
def test_the_nearest_plan_keeps_cp_and_ep(moe, target, fields, dense, routed, lost):
    plan = Plan.model_validate(JOB | fields)
    chosen, lines = choose(plan, ExportJob(moe(), plan.world_size, 16, plan.global_batch), TARGETS[target])
    assert (chosen.dense, chosen.experts) == (dense, routed)
    assert lines[-1].startswith("Given up: ") and lines[-1].endswith(lost)


def predicted(source, fields, peak_bytes=1, **limit):
    """The chosen mesh, its peak by the formula, and what is said of it."""
    plan = Plan.model_validate(
        JOB | fields | {"predicted": {"step_time_s": 1.0, "peak_memory_bytes": peak_bytes, **limit}}
    )
    job = ExportJob(source, plan.world_size, plan.seq_len, plan.global_batch)
    chosen, lines = choose(plan, job, TARGETS["megatron"])
    return (
        chosen,
        by_formula(source, chosen.layout(), job.global_batch, job.seq_len).peak_memory_bytes,
        "\n".join(lines),
    )


@pytest.mark.filterwarnings("error")
def test_a_predicted_plan_exports_the_nearest_mesh_that_fits(moe):
    fields = experts(2, embed={"tp": 2}) | {"seq_len": 256}
    roomy, peak_bytes, said = predicted(moe(), fields, memory_limit_bytes=2**40)
    assert (roomy.zero, roomy.micro_batches, roomy.recomputed) == (0, 1, set()) and "within the limit of " in said
    for _ in range(4):
        limit_bytes = peak_bytes - 1
        chosen, peak_bytes, said = predicted(moe(), fields, memory_limit_bytes=limit_bytes)
        assert peak_bytes <= limit_bytes and chosen.ep == 2 and f"peak is {format_bytes(peak_bytes)} a rank" in said
    older, _, said = predicted(moe(), fields, peak_bytes=limit_bytes)
    assert older == chosen and f"within the plan's own predicted {format_bytes(limit_bytes)}" in said
    assert "peak" not in predicted(moe(), experts(2))[2]  # An older plan that exports as itself.


def test_a_predicted_plans_light_recomputation_does_not_become_full_where_none_fits(moe):
    fields = {"seq_len": 4096, "default": {"tp": 2, "recompute": "light"}}
    assert not predicted(moe(), fields, memory_limit_bytes=2**40)[0].recomputed


@pytest.mark.parametrize(
    ("fields", "limit", "words"),
    [
        (experts(2, embed={"tp": 2}), {"memory_limit_bytes": 4096}, "is predicted not to fit"),
        (experts(2), {"memory_limit_bytes": 4096}, "is predicted not to fit"),
        (experts(2, embed={"tp": 2}), {"peak_bytes": 4096}, "may not fit"),
    ],
)
def test_an_export_that_does_not_fit_warns_with_both_figures(moe, fields, limit, words):
    with pytest.warns(UserWarning, match=words) as caught:
        _, peak_bytes, said = predicted(moe(), fields, **limit)
    (warning,) = (str(each.message) for each in caught)
    assert warning in said and format_bytes(peak_bytes) in warning and format_bytes(4096) in warning


@pytest.mark.filterwarnings("ignore:The export is predicted not to fit")
@pytest.mark.parametrize("limit_bytes", [None, 1])
def test_a_large_world_with_experts_takes_seconds(moe, limit_bytes):
    source = moe(num_hidden_layers=32, num_experts=128, num_attention_heads=32, moe_intermediate_size=64)
    fields = experts(64, embed={"tp": 2}) | {"world_size": 2**14, "seq_len": 64, "global_batch": 2**14}
    if limit_bytes:  # Nothing fits, which is the longest search.
        fields["predicted"] = {"step_time_s": 1.0, "peak_memory_bytes": 1, "memory_limit_bytes": limit_bytes}
    started = time.process_time()
    chosen, _ = choose(Plan.model_validate(fields), ExportJob(source, 2**14, 64, 2**14), TARGETS["megatron"])
    assert chosen.ep == 64 and time.process_time() - started < (10 if limit_bytes else 2)


def test_the_nearest_plan_saves_memory_in_another_way(model):
    text = exported(model(), blocks={"embed": {"tp": 4}, "head": {"tp": 4}})
    assert "tp 1 × pp 1 × dp 4" in text and "ZeRO-1" in text and "Neither measured nor predicted" in text
    assert "Given up: a degree for each block." in text and "more memory" not in text
    assert "since torchtitan has no ZeRO-1" in (text := exported(model(), "torchtitan", zero=1))
    assert "data_parallel_shard_degree=4" in text
    assert "It may need more memory" in exported(model(), global_batch=4, micro_batches=4, seq_len=9)


def test_another_architecture_is_never_written_in_silence(model):
    for source, cause in [(model(attention_bias=True), "attention_bias"), (model("granite"), "granite family")]:
        text = exported(source)
        assert cause in text and "parallelism alone" in text and "--hidden-size" not in text
        for target in ("nemo", "torchtitan"):
            with pytest.raises(InputError, match=cause):
                exported(source, target)


@pytest.mark.parametrize("name", ["-x <b>&'\"\n$(echo y) `echo z`\\", "=1+1\r{0}''' coding: utf-7\u2028\x1b"])
def test_a_name_stays_one_value(model, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).mkdir()
    plain, source = (replace(model(), name=n, folder=tmp_path) for n in (".", name))
    plan = Plan.model_validate(JOB)
    plan.set_origin(name)
    expected = [f"--tokenizer-model={name}" if "tokenizer-model" in a else a for a in arguments(exported(plain))]
    assert arguments(render(plan, "megatron", source)[1]) == expected
    for target in ("nemo", "torchtitan"):
        lines, text = render(plan, target, source)
        assert all(map(str.isprintable, lines))
        assert ast.dump(ast.parse(text.encode())) == ast.dump(ast.parse(exported(plain, target))).replace(
            "value='.'", f"value={name!r}"
        )


def test_the_largest_world_takes_seconds(model):
    stages = [{"ranks": list(range(i << 14, i + 1 << 14)), "layers": 4} for i in range(8)]
    plan = Plan.model_validate(
        {"world_size": 2**17, "stages": stages, "micro_batches": 8, "blocks": {"*.mlp": {"tp": 2}}}
    )
    job, started = ExportJob(model(num_hidden_layers=32), 2**17, 16, 2**17), time.process_time()
    assert choose(plan, job, TARGETS["megatron"])[0].stages == (4,) * 8
    assert time.process_time() - started < 2


@pytest.mark.parametrize("blocks", [{"*.mlp": {"tp": 3}}, {"*.mlp": {"ep": 2}, "*.attn": {"cp": 3}}])
def test_a_smaller_copy_has_the_same_outline(moe, blocks):
    stages = [{"ranks": list(range(24)), "layers": 3}, {"ranks": list(range(24, 30)), "layers": 1}]
    plan = Plan.model_validate({"world_size": 30, "stages": stages, "zero": 1, "blocks": blocks})
    job = ExportJob(moe(), 30, 16, 8)
    assert vars(outline(plan, job)) == vars(Outline(job, resolve(plan, job.source.shape)))


@pytest.fixture
def staged(searched, tmp_path):
    """The real search's job and profile, with trials of known times. The first is mixed, and wins."""

    def made(*trials, limit_bytes=2**30, cp=(), **attrs):
        """The trials whose numbers are in `cp` have attention at cp 2."""
        source, job = find_model(searched.model), Study(searched.folder).get("job")
        space, study = Space(source.shape, 2, 4), Study.create(tmp_path, job)
        mixed = replace(space.uniform()[0], blocks=space.uniform()[0].blocks | {"embed": BlockStrategy(2)})
        listed = [(space.uniform()[tp - 1].with_step(micro_batches=n), s) for tp, n, s in trials]
        context = {b.name: BlockStrategy.of(2, "cp") for b in source.shape.blocks if b.mixes_sequence}
        listed = [
            (replace(c, blocks=c.blocks | context) if number in cp else c, time_s)
            for number, (c, time_s) in enumerate([(mixed, 1.0), *listed])
        ]
        mixed = listed[0][0]
        for number, (candidate, time_s) in enumerate(listed):
            study.ask(RandomSampler(), {}, **candidate.to_fields())
            study.tell(number, "complete" if time_s else "oom", time_s)
        for key, value in attrs.items():
            study.set(key, value)
        fields = searched.plan.model_dump(include={"model", "seq_len", "global_batch", "tuned_on"})
        fields["tuned_on"]["memory_limit_bytes"] = limit_bytes
        fields["measured"] = {"step_time_s": 2.0, "trial": 0, "best_uniform_tp": 1, "best_uniform_step_time_s": 3.0}
        (tmp_path / "plan.json").write_text(json.dumps(as_plan(space.layout(mixed)).model_dump() | fields))
        (tmp_path / "profile.json").write_bytes((searched.folder / "profile.json").read_bytes())
        return lambda **edits: render(load_plan(tmp_path / "plan.json").model_copy(update=edits), "megatron", source)[1]

    return made


def test_the_fastest_expressible_trial_is_compared_like_with_like(staged, tmp_path):
    rounds = {"step_times_s": [{"0": 2.0, "4": 3.0, "5": 2.5}, {"0": 2.0, "4": 3.0}]}
    # The first cannot divide its batch, the second cannot divide the channels, and the third was dropped.
    text = staged((1, 4, 1.0), (2, 1, 1.0), (1, 1, 1.1), (1, 1, 1.2), (1, 2, 1.3), dropped={"3": ""})
    assert re.search(r"trial 4 took .*\(\+20.0%\), from one trial of each, on ", text())
    Study(tmp_path, writable=True).set("confirmation", rounds)
    assert re.search(r"trial 5 took .*\(\+25.0%\), from the turns of both", text()) and "-batch-size=1 " in text()
    turns = [(0, 1.0), (4, 1.2), (5, 1.3), (4, 1.6), (0, 1.0), (4, 1.6), (0, 1.0)]
    stored = [{"trial": n, "times_s": [time_s] * 3, "first": at < 3} for at, (n, time_s) in enumerate(turns)]
    Study(tmp_path, writable=True).set("turns", stored)  # Trial 5 has had only its first turn.
    shown_s = Findings(tmp_path, Study(tmp_path)).confirmed_s[4]
    assert shown_s > 2.6 and f"trial 4 took {format_seconds(shown_s)} a step, against the plan's 2.000 s" in text()
    assert "Neither measured" in text(micro_batches=2) and "best uniform" not in text(micro_batches=2)  # Edited.
    assert "Measured" not in text(global_batch=8)  # Another job's study.
    for name in ("study.db", "profile.json"):
        (tmp_path / name).unlink()
    assert re.search(r"Neither measured.*\n.*best uniform plan had tp 1 .*\+50.0%", text())
    measured = load_plan(tmp_path / "plan.json").measured.model_copy(update={"best_standard_step_time_s": 2.5})
    assert re.search(r"best standard recipe took .*\+25.0%", text(measured=measured))


def test_the_cost_model_chooses_if_no_trial_can(staged):
    text = staged((1, 1, None))()
    assert "Predicted, since no trial" in text
    assert "dp 2, 1 × 2 sequences a replica, ZeRO-0, 0 blocks" not in text  # That ran out of memory.


def test_a_trial_that_keeps_cp_comes_before_a_faster_one(staged):
    text = staged((1, 1, 1.1), (1, 1, 1.2), cp=(0, 2))()
    assert "trial 2 took" in text and "--context-parallel-size=2" in text and "its cp 2" not in text


def test_the_cost_model_keeps_cp_only_if_it_can_price_it(staged, tmp_path):
    export, file = staged((1, 1, 1.1), cp=(0,)), tmp_path / "profile.json"
    profile = json.loads(file.read_text())
    samples = [sample for sample in profile["blocks"] if sample.get("split", "tp") == "tp"]
    context = [s | {"split": "cp"} for s in samples if s["block"].endswith("attn") and s["degree"] == 2]
    file.write_text(json.dumps(profile | {"blocks": samples + context}))
    assert "completed with the plan's cp or ep" in (text := export()) and "--context-parallel-size=2" in text
    file.write_text(json.dumps(profile | {"blocks": samples}))
    assert "trial 1 took" in (text := export()) and "context-parallel" not in text and "; its cp 2." in text


def test_the_cost_model_keeps_to_the_limit(staged):
    with pytest.warns(UserWarning, match="is expected to fit the memory limit of 1 "):
        text = staged(limit_bytes=1)()
    assert "Neither measured nor predicted" in text and "is expected to fit the memory limit" in text


def test_the_command(cli, refused, searched, model, tmp_path):
    command = "export", "--to", "megatron", "--plan"
    shown = cli(*command, searched.folder / "plan.json")
    assert shown.status == 0 and shown.out.startswith("# Written by") and "Measured: " in shown.out
    assert searched.plan.tuned_on.hardware in shown.out and "Nothing was timed in Megatron-LM" in shown.out
    (plan := tmp_path / "plan.json").write_text(json.dumps(JOB | {"model": model().name}))
    for _ in range(2):
        assert "Exported: tp 1" in cli(*command, plan, "--out", "new/args.sh").out
    assert "--global-batch-size=8" in arguments((tmp_path / "new/args.sh").read_text())
    assert "not an earlier export" in refused(*command, plan, "--out", plan)
    with (tmp_path / "new/args.sh").open("a") as edited:
        edited.write("# mine\n")
    assert "not an earlier export" in refused(*command, plan, "--out", "new/args.sh")
    assert "the same shape" in refused(*command, plan, "--model", searched.model)
    plan.write_text(json.dumps({"model": model().name, "world_size": 5}))
    assert "needs seq_len and global_batch" in refused(*command, plan)
    plan.write_text(json.dumps(JOB | {"model": model().name, "world_size": 5}))
    assert "global_batch 8 does not divide into 5 replicas" in refused(*command, plan)
