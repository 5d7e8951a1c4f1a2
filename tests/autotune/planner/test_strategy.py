"""One form of a plan: an option that is declared in trainer/plan.py travels everywhere with no more code."""

import shutil
import subprocess
import sys
from pathlib import Path

from autotune.report.display import plan_picture
from autotune.report.plan_map import layer_runs
from autotune.strategy import Strategy
from tests.tiny import write_config
from trainer.plan import GROUP_KEYS, BlockOptions, BlockPlan, Plan, StepOptions

ROOT = Path(__file__).parents[3]
DECLARED = {
    "    zero: int = 0\n": "    spill: bool = False\n",
    "    recompute: Recompute | None = None\n": "    spill: bool | None = None\n",
    "    compile: bool | None = None  # None leaves it to the device.\n": "    lanes: int = 1\n",
    "    micro_batches: Count = 1\n": "    lanes: Count = 1\n",
}
JOURNEY = """
import json
from pathlib import Path
from autotune.commands.export.command import render
from autotune.commands.trials.command import render_trials
from autotune.report.plan_map import layer_runs
from optuna.samplers import RandomSampler
from autotune.planner.space import Space
from autotune.study.record import Study
from autotune.study.winner import winning_trial
from trainer import Plan
from trainer.layout.resolving import as_plan, resolve
from trainer.models.finding import find_model
from trainer.plan import Measured

job, source = {"seq_len": 8, "global_batch": 2}, find_model("tiny.json")
plan = Plan(world_size=2, lanes=4, blocks={"*.1.mlp": {"spill": True}}, **job)
space, layout = Space(source.shape, 2, 2), resolve(plan, source.shape)
strategy, study = space.strategy_for(layout), Study.create(Path(), {})
study.ask(RandomSampler(), {}, **strategy.to_fields())
study.tell(0, "complete", 1.0)
(trial,) = study.trials()
assert space.layout(trial.strategy) == layout and layout.options_of("layers.1.mlp").spill
assert trial.strategy.words == "uniform tp 1, spill on 1 block, lanes 4"
assert "tp 1, spill" in [run.words for run in layer_runs(trial.strategy)]
(row,) = json.loads(render_trials(Path(), "json"))
assert (row["spill"], row["lanes"]) == ({"layers.1.mlp": True}, 4) and "spill" in render_trials(Path(), "csv")
tuned = as_plan(layout).model_copy(update=job | {"measured": Measured(step_time_s=1.0, trial=0)})
assert winning_trial(tuned, job | {"nproc": 2}, [trial], None) == trial
assert not winning_trial(tuned.model_copy(update={"lanes": 2}), job | {"nproc": 2}, [trial], None)
assert 'Given up: the option "lanes"; the option "spill".' in render(plan, "megatron", source)[0]
"""


def test_every_option_is_a_key_of_the_file():
    assert set(BlockOptions._fields) - {"split"} == BlockPlan.model_fields.keys() - {*GROUP_KEYS, "exchange"}
    assert StepOptions._field_defaults == {name: Plan.model_fields[name].default for name in StepOptions._fields}


def test_a_new_option_reaches_layouts_studies_pages_and_exports_from_one_file(tmp_path):
    for package in ("autotune", "profiles", "trainer"):
        shutil.copytree(ROOT / package, tmp_path / package)
    text = (path := tmp_path / "trainer/plan.py").read_text()
    for line, added in DECLARED.items():
        assert text.count(line) == 1
        text = text.replace(line, line + added)
    path.write_text(text)
    write_config(tmp_path / "tiny.json")
    subprocess.run([sys.executable, "-c", JOURNEY], cwd=tmp_path, check=True)


def test_a_layer_may_lack_a_kind_of_block():
    names = "embed", "layers.0.attn", "layers.1.mlp", "layers.2.attn", "layers.2.mlp", "head"
    strategy = Strategy.from_fields({"tp": dict.fromkeys(names, 2)})
    assert [line.plain for line in plan_picture(strategy, 80)[1:4]] == [
        "  layer  0 1 2",
        "  attn   2   2",
        "  mlp      2 2",
    ]
    assert [run.name for run in layer_runs(strategy)][1:4] == [
        "attn of layer 0",
        "attn of layer 2",
        "mlp of layers 1 to 2",
    ]
