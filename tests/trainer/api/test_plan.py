import json
import subprocess
import sys

import pytest

from trainer import InputError, Plan, load_plan
from trainer.files import replacing, write_record
from trainer.units import parse_bytes, parse_seconds

HAND_WRITTEN = {
    "version": 1,
    "world_size": 5,
    "micro_batches": 2,
    "blocks": {"layers.*.mlp": {"groups": [[0, 1, 2], [3, 4]], "recompute": True}, "head": {"tp": 5}},
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_plan_reads_the_same_however_it_was_saved(tmp_path, encoding):
    path = tmp_path / "plan.json"
    path.write_text(json.dumps(HAND_WRITTEN, indent="\t"), encoding=encoding, newline="\r\n")
    plan = load_plan(path)
    assert plan == Plan(**HAND_WRITTEN) and plan.default.tp == 1
    write_record(path, plan)
    assert load_plan(path) == plan


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "cannot be read as JSON"),
        ('{"world_size": 2,}', "line 1 column 1"),
        ("[]", "one JSON object"),
        ("[" * 100_000, "cannot be read as JSON"),
        ("{}", "world_size is missing"),
        ('{"world_size": 2, "world_size": 4}', "'world_size' appears 2 times"),
        ('{"world_size": 2, "tp": 2}', "tp is not a known key"),
        ('{"world_size": "2"}', "world_size is '2'"),
        ('{"world_size": 0}', "world_size is 0"),
        ('{"world_size": 1000000000}', "less than or equal to 131072"),
        ('{"world_size": 2, "version": 99}', "format version 99"),
        ('{"world_size": 4, "default": {"tp": 3}}', "tp 3, which does not divide world_size 4"),
        ('{"world_size": 2, "default": {"tp": 2, "groups": [[0, 1]]}}', "both tp and groups"),
        ('{"world_size": 3, "blocks": {"head": {"groups": [[0, 2], [1]]}}}', "head has the groups"),
        ('{"world_size": 3, "default": {"groups": [[0, 1]]}}', "ranks 0 to 2 once each"),
        ('{"world_size": 1, "default": {"groups": [[0], []]}}', "no group may be empty"),
        ('{"world_size": 1, "global_batch": 2, "micro_batches": 3}', "more than global_batch"),
        ('{"world_size": 1, "global_batch": 1000000, "seq_len": 1000000}', "The limit is"),
        ('{"world_size": 2, "stages": []}', "stages must list the ranks 0 to 1"),
        ('{"world_size": 2, "stages": [{"ranks": [1], "layers": 1}, {"ranks": [0], "layers": 1}]}', "and in order"),
        ('{"world_size": 1, "stages": [{"ranks": [0], "layers": -1}]}', "stages.0.layers is -1"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_plan_is_refused_with_its_cause(tmp_path, text, cause):
    (path := tmp_path / "plan.json").write_text(text)
    with pytest.raises(InputError) as refusal:
        load_plan(path)
    assert str(refusal.value).startswith(str(path)) and cause in str(refusal.value)


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (path := tmp_path / "plan.json").write_text("old")
    with pytest.raises(OSError), replacing(path) as made:
        made.write_text("half")
        raise OSError
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_quantities():
    sizes = {"20GiB": 20 * 2**30, "1.5 gb": 1_500_000_000, "512M": 2**29, "100000": 100_000, 7: 7}
    assert {text: parse_bytes(text, "x") for text in sizes} == sizes
    times = {"90s": 90, "10m": 600, "1h 30m": 5400, "0.5h": 1800, 2.5: 2.5}
    assert {text: parse_seconds(text, "x") for text in times} == times
    for parse in (parse_bytes, parse_seconds):
        for text in ("", "20", "-1m", "0m", "1,5m", "nan", "3 apples"):
            with pytest.raises(InputError, match="with its unit"):
                parse(text, "x")


def test_plans_and_help_need_no_torch_and_the_trainer_no_optuna(tmp_path):
    (path := tmp_path / "plan.json").write_text(json.dumps(HAND_WRITTEN))
    script = f"""
import sys, trainer, autotune.cli
trainer.load_plan({str(path)!r})
autotune.cli.app(["run", "--help"], standalone_mode=False)
assert "torch" not in sys.modules
import trainer.run.controller.recovery
assert not {{"optuna", "profiles"}} & sys.modules.keys()
"""
    assert "--memory-limit" in subprocess.check_output([sys.executable, "-c", script], text=True)


@pytest.mark.parametrize("value", ["LIGHT", "full", 1])
def test_an_unknown_recomputation_is_refused_with_the_choices(tmp_path, value):
    (tmp_path / "plan.json").write_text(json.dumps({"world_size": 1, "default": {"recompute": value}}))
    with pytest.raises(InputError, match=f'default.recompute is {value!r}. Use true, false or "light"'):
        load_plan(tmp_path / "plan.json")
