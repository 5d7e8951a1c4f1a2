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

from autotune.commands.export.choose import choose, outline
from autotune.commands.export.command import TARGETS, render
from autotune.commands.export.mesh import ExportJob, Mesh, Outline
from autotune.search.space import Space
from autotune.strategy import BlockStrategy
from autotune.study.record import Study
from tests.tiny import random_pipeline, random_plan, write_config
from trainer import InputError, Plan, load_plan
from trainer.layout.shards import as_plan, resolve
from trainer.models.source import find_model

EVEN = {"attention_bias": False, "mlp_bias": False, "num_attention_heads": 12, "num_key_value_heads": 2}
EVEN |= {"hidden_size": 96, "intermediate_size": 48, "vocab_size": 132, "num_hidden_layers": 4}
JOB = {"world_size": 4, "seq_len": 16, "global_batch": 8}
TP2 = {"default": {"tp": 2}}
STAGES = {"stages": [{"ranks": [0, 1], "layers": 3}, {"ranks": [2, 3], "layers": 1}], "micro_batches": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @cache
    def made(family="llama", **changes):
        return find_model(write_config(tmp_path_factory.mktemp("export") / "m.json", family, **EVEN | changes))

    return made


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
        assert (tp * got.pp * got.dp, got.rows * got.dp * got.micro_batches, sum(got.stages)) == (world, rows, 4)
        assert config.num_attention_heads % tp == config.intermediate_size % tp == 0
        assert got.recomputed >= resolve(plan, source.shape).having("recompute").keys()
        if target == "torchtitan":
            assert kv % tp == config.vocab_size % tp == got.rows * seq_len % tp == 0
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
    plan = next(Mesh.of(job, 2, (3, 1), 2, zero).recomputing(blocks))
    assert plan.recomputed == set(blocks) and (plan.whole, plan.mlps) == way
    assert choose(as_plan(plan.layout()), job, TARGETS["megatron"])[0] == plan


def test_megatron_arguments(model):
    source = model("qwen3", head_dim=16, vocab_size=131)
    recomputed = {"layers.[03].*": {"tp": 2, "recompute": True}}
    assert set(arguments(exported(source, **TP2, **STAGES, blocks=recomputed))) >= {
        *["--tensor-model-parallel-size=2", "--pipeline-model-parallel-layout=Et*3|t*1,L", "--micro-batch-size=4"],
        *["--recompute-method=block", "--recompute-num-layers=1", "--padded-vocab-size=132"],
        *["--qk-layernorm", "--kv-channels=16", "--num-query-groups=2", "--untie-embeddings-and-output-weights"],
    }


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
    plan._origin = name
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


def test_a_smaller_copy_has_the_same_outline(model):
    stages = [{"ranks": list(range(24)), "layers": 3}, {"ranks": list(range(24, 30)), "layers": 1}]
    plan = Plan.model_validate({"world_size": 30, "stages": stages, "zero": 1, "blocks": {"*.mlp": {"tp": 3}}})
    job = ExportJob(model(), 30, 16, 8)
    assert vars(outline(plan, job)) == vars(Outline(job, resolve(plan, job.source.shape)))


@pytest.fixture
def staged(searched, tmp_path):
    """The real search's job and profile, with trials of known times. The first is mixed, and wins."""

    def made(*trials, limit_bytes=2**30, **attrs):
        source, job = find_model(searched.model), Study(searched.folder).get("job")
        space, study = Space(source.shape, 2, 4), Study.create(tmp_path, job)
        mixed = replace(space.uniform()[0], blocks=space.uniform()[0].blocks | {"embed": BlockStrategy(2)})
        listed = [(space.uniform()[tp - 1].with_step(micro_batches=n), s) for tp, n, s in trials]
        for number, (candidate, time_s) in enumerate([(mixed, 1.0), *listed]):
            study.start_trial(*space.as_trial(candidate), **candidate.to_fields())
            study.end_trial(number, "complete" if time_s else "oom", time_s)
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
    assert re.search(r"trial 5 took .*\(\+25.0%\), from the same rounds", text()) and "-batch-size=1 " in text()
    assert "Neither measured" in text(micro_batches=2) and "best uniform" not in text(micro_batches=2)  # Edited.
    assert "Measured" not in text(global_batch=8)  # Another job's study.
    for name in ("study.db", "profile.json"):
        (tmp_path / name).unlink()
    assert re.search(r"Neither measured.*\n.*best uniform plan had tp 1 .*\+50.0%", text())


def test_the_cost_model_chooses_if_no_trial_can(staged):
    text = staged((1, 1, None))()
    assert "Predicted, since no trial" in text
    assert "dp 2, 1 × 2 sequences a replica, ZeRO-0, 0 blocks" not in text  # That ran out of memory.


def test_the_cost_model_keeps_to_the_limit(staged):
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
