"""A user's own family, and models that bring their own code."""

import re
import sys
from pathlib import Path

import pytest

from tests.tiny import SPECIAL, write_config
from tests.todays import MULTIMODAL, TODAY
from trainer import Attention, Family, InputError, Mlp, register_family
from trainer.families import FAMILIES
from trainer.models.finding import find_model

pytestmark = pytest.mark.usefixtures("brief_profiles", "proofs_in_process")
DOCS = Path(__file__).parents[3] / "docs"
PAGE = (DOCS / "reference/families.md").read_text()
VERIFY = ["verify", "--plan", "plan.json", "--model", "tiny.json"]


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (tmp_path / "plan.json").write_text('{"world_size": 2, "seq_len": 8, "global_batch": 2, "default": {"tp": 2}}')
    built_in = dict(FAMILIES)
    yield
    FAMILIES.clear()
    FAMILIES.update(built_in)


def test_every_family_is_tested_and_documented():
    tested = {*SPECIAL, *MULTIMODAL, *(family for family, _ in TODAY.values())}
    assert tested == set(FAMILIES) and all(f"`{name}`" in PAGE for name in FAMILIES)


def test_the_example_in_the_docs(cli, tmp_path):
    code = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]
    assert len(code.splitlines()) < 15
    (tmp_path / "my_families.py").write_text(code)
    write_config(tmp_path / "tiny.json", "starcoder2", residual_dropout=0.1)
    assert cli(*VERIFY, "--families", "my_families.py").status == 0
    register_family("starcoder2", Family(mlp=Mlp(inputs=["c_fc"], output="c_proj")))
    assert "self_attn draws random numbers after its output projection" in cli(*VERIFY).err
    write_config(tmp_path / "tiny.json", "apertus", rope_parameters={"rope_type": "default", "rope_theta": 1e4})
    assert cli(*VERIFY).status == 0
    write_config(tmp_path / "tiny.json", "helium", hidden_size=48)
    ended = cli("run", "--model", "tiny.json", "--families", "my_families.py", "--seq-len", 8, "--trials", 1)
    assert ended.status == 0 and "--steps 100 --families my_families.py" in ended.out


@pytest.mark.parametrize(
    ("family", "cause"),
    [
        (Family(), "has the parameter model.layers.0.self_attn.q_norm.weight, which the table"),
        (Family(attn=Attention(module="attention")), "has no attribute `attention`"),
        (Family(attn=Attention(shared=["q_norm", "k_norm", "q_norm"])), "lists it twice"),
        (Family(attn=Attention(shared=["q_norm", "k_norm"]), mlp=Mlp(fused="stacked")), "is 53 wide"),
        (Family(attn=Attention(shared=["q_norm", "k_norm"]), logit_cap="cap"), "'cap'"),
    ],
)
def test_a_table_that_does_not_fit_its_model_is_refused(tmp_path, family, cause):
    register_family("qwen3", family)
    with pytest.raises(InputError, match=re.escape(cause)):
        find_model(write_config(tmp_path / "tiny.json", "qwen3"))


@pytest.mark.parametrize(
    ("model", "family", "cause"),
    [
        ("granite", Family(), "The gradient of"),
        ("llama", Family(attn=Attention(norms=[]), mlp=Mlp(norms=["input_layernorm", *Mlp.norms])), "uses it before"),
    ],
)
def test_a_table_that_fits_but_is_wrong_fails_the_check(cli, tmp_path, model, family, cause):
    register_family(model, family)
    write_config(tmp_path / "tiny.json", model)
    ended = cli(*VERIFY)
    assert ended.status == 1 and cause in ended.err


def test_a_bad_families_file(refused, tmp_path):
    (tmp_path / "broken_families.py").write_text("import trainer\ntrainer.register_family('x', None)")
    (tmp_path / "json.py").write_text("")
    write_config(tmp_path / "tiny.json")
    for name, cause in [("absent.py", "No such file"), ("broken_families.py", "takes a"), ("json.py", "Rename")]:
        assert cause in refused(*VERIFY, "--families", name)


OWN_CODE = """
import pathlib, torch
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path({marker!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.norm.register_buffer("gain", torch.tensor([0.5]), persistent=False)
        self.model.norm.register_forward_hook(lambda norm, args, output: output * (norm.gain.item() == 0.5))
"""


def test_a_models_own_code_runs_only_when_trusted(cli, refused, tmp_path):
    (tmp_path / "own_model.py").write_text(OWN_CODE.format(marker=str(marker := tmp_path / "ran")))
    auto_map = {"AutoModelForCausalLM": "own_model.OwnModel"}
    write_config(tmp_path / "tiny.json", auto_map=auto_map)
    assert "may compute something else than transformers' LlamaForCausalLM" in refused(*VERIFY)
    write_config(tmp_path / "tiny.json", "phi3", auto_map={"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"})
    assert find_model(tmp_path / "tiny.json").model_class.__name__ == "Phi3ForCausalLM"
    (tmp_path / "modeling_phi3.py").touch()
    assert "remove auto_map from the config" in refused(*VERIFY)
    write_config(tmp_path / "tiny.json", "own", auto_map=auto_map)
    assert "add --trust-remote-code" in refused(*VERIFY)
    assert not marker.exists()

    ended = cli(*VERIFY, "--trust-remote-code")
    assert ended.status == 0 and "has an inferred table" in ended.out, ended.err
    register_family("own", Family())
    assert cli(*VERIFY, "--trust-remote-code").status == 0 and marker.exists()
    ended = cli("train", *VERIFY[1:], "--steps", 1, "--trust-remote-code", "--out", "out")
    assert ended.status == 0 and "The plan matches one process" in ended.err
    assert cli(*VERIFY[:3], "--model", "out/model", "--trust-remote-code").status == 0
    (tmp_path / "own_model.py").unlink()
    export = ["export", "--checkpoint", "out", "--to", "hf", "--out", "exported"]
    assert "add --trust-remote-code" in refused(*export)
    assert cli(*export, "--trust-remote-code").status == 0
    assert find_model("exported", trust_remote_code=True).model_class.__name__ == "OwnModel"


def test_sequences_past_the_learned_positions_are_refused(refused, tmp_path):
    write_config(tmp_path / "tiny.json", "gpt2", max_position_embeddings=7)
    for command in (VERIFY, ["run", "--model", "tiny.json", "--seq-len", 8]):
        assert "has sequences of 8 tokens, but this model has learned only 7 positions" in refused(*command)
