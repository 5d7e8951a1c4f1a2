"""Start weights: what is in the files is what is trained."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.tiny import SPECIAL, make_model, write_config
from tests.todays import CASES, make_todays
from trainer import InputError
from trainer.models.finding import find_model


def start_weights(source):
    params = {param.name: param for block in source.shape.blocks for param in block.params}
    weights = source.start(0, torch.device("cpu"))[1]
    return {name: weight.narrow(params[name].dim, 0, len(params[name].whole)) for name, weight in weights}


@pytest.mark.parametrize("family", SPECIAL)
def test_each_family_is_read_by_slices_from_sharded_files(tmp_path, family):
    (model := make_model(family)).save_pretrained(tmp_path, max_shard_size="40KB")
    source = find_model(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    for name, whole in model.named_parameters():
        dim = source.stored[name].param.dim
        for start, length in [(0, whole.shape[dim]), (3, whole.shape[dim] - 4)]:
            assert torch.equal(source.stored[name].narrow(dim, start, length), whole.narrow(dim, start, length)), name


def store(folder, tensors, form, **changes):
    write_config(folder / "config.json", **changes)
    tensors = {key: tensor.clone() for key, tensor in tensors.items()}
    save_file(tensors, folder / form) if form == "model.safetensors" else torch.save(tensors, folder / form)
    return folder


@pytest.mark.parametrize("form", ["model.safetensors", "pytorch_model.bin"])
def test_files_that_disagree_with_their_config(tmp_path, form):
    mixed = {key: value.bfloat16() if value.ndim > 1 else value for key, value in make_model().state_dict().items()}
    weights = start_weights(find_model(store(tmp_path, mixed, form, dtype="bfloat16")))
    assert all(torch.equal(weights[key], value.float()) for key, value in mixed.items()), "fp32 norms are not rounded"
    with pytest.raises(InputError, match="hold different weights"):
        find_model(store(tmp_path, mixed, form, tie_word_embeddings=True))
    with pytest.raises(InputError, match=r"no place for 16 stored tensors, model\.layers\.1\."):
        find_model(store(tmp_path, mixed, form, num_hidden_layers=1))
    with pytest.raises(InputError, match=r"no place for 6 stored tensors, model\.layers\.0\.mlp\.down_proj\.bias"):
        find_model(store(tmp_path, mixed, form, mlp_bias=False))
    with pytest.raises(InputError, match="lack 10 tensors in the shapes"):
        find_model(store(tmp_path, mixed, form, intermediate_size=54))


@pytest.mark.parametrize("case", [*SPECIAL, *CASES])
def test_a_config_that_is_a_layer_short_is_refused(tmp_path, case):
    (make_model if case in SPECIAL else make_todays)(case).save_pretrained(tmp_path)
    stored = {key: value.clone() for key, value in load_file(tmp_path / "model.safetensors").items()}
    source = find_model(tmp_path)
    assert not source.unplaced
    first = {key: value for key, value in stored.items() if re.search(r"^(?!.*vis).*\.(layers|h)\.0\.", key)}
    stored |= {key.replace(".0.", f".{len(source.shape.layers)}.", 1): value.clone() for key, value in first.items()}
    save_file(stored, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"no place for \d+ stored tensors"):
        find_model(tmp_path)


def test_weights_that_transformers_expects_to_leave_unread_are_carried(tmp_path):
    """Gemma 4's files have keys and values for the layers that borrow theirs."""
    make_todays("gemma4").save_pretrained(tmp_path)
    stored = {key: value.clone() for key, value in load_file(tmp_path / "model.safetensors").items()}
    unread = "model.language_model.layers.3.self_attn.k_proj.weight"
    save_file(stored | {unread: torch.ones(32, 36)}, tmp_path / "model.safetensors")
    assert list(find_model(tmp_path).unplaced) == [unread]


def test_two_sets_of_weights_are_refused(tmp_path):
    make_model().save_pretrained(tmp_path, max_shard_size="40KB")
    store(tmp_path, make_model(seed=1).state_dict(), "model.safetensors")
    with pytest.raises(InputError, match="two sets of weights"):
        find_model(tmp_path)


@pytest.mark.parametrize("named", ["chosen.safetensors", "chosen.safetensors.index.json"])
def test_a_stale_file_beside_the_weights_that_the_config_names_is_not_read(tmp_path, named):
    tensors = make_model().state_dict()
    store(tmp_path, tensors | {"mtp.fc.weight": torch.ones(3, 5)}, "model.safetensors", transformers_weights=named)
    (tmp_path / "model.safetensors").rename(tmp_path / "chosen.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, "chosen.safetensors")}
    (tmp_path / "chosen.safetensors.index.json").write_text(json.dumps(index))
    (tmp_path / "model.safetensors").write_text("Stale.")
    source = find_model(tmp_path)
    torch.testing.assert_close(start_weights(source), dict(tensors), atol=0, rtol=0)
    assert source.unplaced == {"mtp.fc.weight": tmp_path / "chosen.safetensors"}


def test_a_cut_off_file_is_named(tmp_path):
    make_model().save_pretrained(tmp_path)
    (file := tmp_path / "model.safetensors").write_bytes(file.read_bytes()[:-10])
    with pytest.raises(InputError, match=r"model\.safetensors: the weights cannot be read"):
        find_model(tmp_path)


@pytest.mark.parametrize("family", SPECIAL)
def test_random_weights_are_distributed_as_the_stock_models(tmp_path, family):
    source = find_model(write_config(tmp_path / "tiny.json", family))
    stock, weights = source.model_class(source.config), start_weights(source)
    for name, expected in stock.named_parameters():
        assert weights[name].mean().item() == pytest.approx(expected.mean().item(), abs=0.01), name
        assert weights[name].std().item() == pytest.approx(expected.std().item(), rel=0.3), name


def test_a_capped_attention_gets_a_kernel_that_applies_the_cap(tmp_path):
    source = find_model(write_config(tmp_path / "tiny.json", "gemma2", attn_implementation=None))
    assert source.skeleton().config._attn_implementation == "eager"


def test_a_skeleton_is_built_of_experts_that_no_host_could_hold(tmp_path):
    path = write_config(
        tmp_path / "config.json", "mixtral", num_local_experts=1024, intermediate_size=2**20, hidden_size=2**12
    )
    skeleton = find_model(path).skeleton()
    assert max(4 * each.numel() for each in skeleton.parameters()) > 2**44
    assert not any(each.is_meta for each in skeleton.buffers())


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_huge_matrices_get_the_random_weights_that_small_ones_would(tmp_path, monkeypatch, family):
    source = find_model(write_config(tmp_path / "config.json", family))
    usual = start_weights(source)
    monkeypatch.setattr("trainer.models.weights.HUGE_ELEMENTS", 500)
    torch.testing.assert_close(start_weights(source), usual, rtol=0, atol=0)
