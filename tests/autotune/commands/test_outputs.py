"""What a run leaves works where it is used: in stock transformers and peft, and without the start's folder."""

import errno
import json
import os
import shutil
from functools import cache, partial
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, GenerationConfig

from benchmarks.faults.chaos import read_lines
from tests.corpora import ROLES, TEMPLATE, by_hand, byte_tokenizer, turns, write_lines
from tests.tiny import SPECIAL, make_model
from tests.todays import CASES, MULTIMODAL, make_todays
from trainer.checkpoint import as_model, format

CHAT, HELD_OUT = turns("Snow?", "White."), turns("Coal?", "Black.")
VOCABULARY, END = 263, 262
LORA = ["--lora-rank", 2]
PEFT_ROWS = "token_adapter.trainable_tokens_delta"
IDS, LABELS = (torch.tensor([each]) for each in by_hand(byte_tokenizer(), HELD_OUT))


def save_base(model=None, folder="base", **tokenizer):
    (model := model or make_model(vocab_size=VOCABULARY)).save_pretrained(folder)
    byte_tokenizer(**tokenizer).save_pretrained(folder)
    return model


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def add_tensors(tensors):
    path = "base/model.safetensors"
    stored = {key: value.clone() for key, value in load_file(path).items()}
    save_file(stored | tensors, path, {"format": "pt"})


def training(*options, steps=1, model="base", data="chats.jsonl"):
    write_lines(Path("chats.jsonl"), [{"messages": CHAT}])
    Path("plan.json").write_text('{"world_size": 1, "seq_len": 32, "global_batch": 1}')
    job = ["--plan", "plan.json", "--model", model, "--data", data, "--out", "run"]
    return ["train", *job, "--lr", 0.01, "--steps", steps, *options]


def exporting(*options, checkpoint="run", out="exported"):
    return ["export", "--checkpoint", checkpoint, "--to", "hf", "--out", out, *options]


@pytest.fixture
def ok(cli):
    def run(words):
        ended = cli(*words)
        assert ended.status == 0, ended.err
        return ended

    return run


def as_an_earlier_release_stored_it(**changes):
    for checkpoint in format.list_checkpoints(Path("run/checkpoints")).values():
        before, index = format.checksum(path := checkpoint / format.INDEX), json.loads(path.read_text())
        newer = "assets", "ends", "revision", "tokenizer_fingerprint", "carried"
        edit_json(path, metadata={k: v for k, v in index["metadata"].items() if k not in newer} | changes)
        (sums := checkpoint / format.SUMS).write_text(sums.read_text().replace(before, format.checksum(path)))
    shutil.rmtree("run/assets")


@cache
def with_twin_end(case):
    """Returns a model in which the end of a turn starts as another token's twin."""
    fields = {"vocab_size": VOCABULARY, "tie_word_embeddings": len(case) % 2 == 0}
    fields |= {"vocab_size_per_layer_input": VOCABULARY} if "gemma4" in case else {}
    fields |= {"original_max_position_embeddings": 64} if case == "phi3" else {}
    model = (make_model if case in SPECIAL else make_todays)(case, **fields)
    for matrix in (model.get_input_embeddings().weight, model.get_output_embeddings().weight):
        matrix.data[END] = matrix.data[END - 1]
    return model


@pytest.mark.parametrize("lora", [[], LORA], ids=["full", "lora"])
@pytest.mark.parametrize("case", [*SPECIAL, *CASES])
def test_every_familys_outputs_load_with_the_trained_logits(ok, case, lora):
    """The trainer's own held-out loss is the judge."""
    model = save_base(with_twin_end(case))
    write_lines(Path("held-out.jsonl"), [{"messages": HELD_OUT}])
    ok(training("--eval-data", "held-out.jsonl", *lora, steps=2))
    os.rename("base", "moved")
    ok(exporting(*["--model", "moved"] * bool(lora)))  # A LoRA checkpoint has no copy of its base.
    os.rename("moved", "base")

    kind = AutoModelForImageTextToText if case in MULTIMODAL else AutoModelForCausalLM
    options = {"experts_implementation": "eager", "attn_implementation": "eager"}  # The defaults refuse tiny widths.
    exported, problems = kind.from_pretrained("exported", output_loading_info=True, **options)
    saved = (AutoPeftModelForCausalLM if lora else kind).from_pretrained(
        f"run/{'adapter' if lora else 'model'}", **options
    )
    assert not any(problems.values()) and type(exported) is type(model)
    assert load_file("exported/model.safetensors").keys() == load_file("base/model.safetensors").keys()
    logits = exported(IDS).logits
    torch.testing.assert_close(saved(IDS).logits, logits, atol=1e-4, rtol=1e-4)
    loss = torch.nn.functional.cross_entropy(logits[0, :-1], LABELS[0, 1:]).item()
    assert loss == pytest.approx(read_lines(Path("run/metrics.jsonl"))[-1]["eval_loss"], rel=1e-4)
    assert not torch.allclose(logits[..., END], logits[..., END - 1], atol=1e-3)


def test_an_adapters_tokenizer_does_not_make_peft_grow_the_embedding(ok):
    """Gemma 3's has an image token that its text models lack. In the sweep, Qwen's tokenizer class adds one."""
    save_base(special=[*ROLES, "<image>"], extra_special_tokens={"image_token": "<image>"})
    ok(training(*LORA))
    assert AutoPeftModelForCausalLM.from_pretrained("run/adapter")(IDS).logits.shape[-1] == VOCABULARY
    assert by_hand(AutoTokenizer.from_pretrained("run/adapter"), CHAT) == by_hand(byte_tokenizer(), CHAT)


def test_an_adapter_is_not_taken_for_one_of_a_class_with_other_names(ok):
    save_base(make_todays("qwen3_5", vocab_size=VOCABULARY))
    ok(training(*LORA))
    with pytest.raises(ValueError, match="not found"):
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), "run/adapter")


@pytest.mark.parametrize("start", ["twins", "nearly twins", "the mean", "zero"])
def test_lora_learns_to_end_a_turn_with_a_token_that_the_base_never_saw(ok, start):
    """It is stopped half way, and goes on as a pipeline."""
    model = make_model(vocab_size=VOCABULARY, tie_word_embeddings=start in ("twins", "zero"))
    head = model.lm_head.weight.data.mul_(4)
    if "twins" in start:
        head[END - 1 :] = head[258] + 1e-4 * torch.randn(2, 36) * (start != "twins")
    else:
        head[END] = head.mean(0) * (start == "the mean")
    save_base(model)
    assert "'<|end|>'" in ok(training(*LORA, steps=30)).err
    words = training(*LORA, steps=100)
    stages = [{"ranks": [0], "layers": 1}, {"ranks": [1], "layers": 1}]
    edit_json("plan.json", world_size=2, stages=stages)
    ok(words)
    ok(exporting())
    adapted = AutoPeftModelForCausalLM.from_pretrained("run/adapter")
    adapted.generation_config = GenerationConfig.from_pretrained("run/adapter")
    assert set(map(tuple, adapted.peft_config["default"].trainable_token_indices.values())) == {(END,)}
    ids = by_hand(byte_tokenizer(), CHAT)[0][:-1]
    for result in (adapted, AutoModelForCausalLM.from_pretrained("exported")):
        assert result.generate(torch.tensor([ids[:9]]), max_new_tokens=20)[0].tolist() == ids
        assert result(torch.tensor([ids[:-1]])).logits[0, -1].softmax(0)[END] > 0.8


def test_a_run_that_tunes_itself_trains_those_rows_too(ok):
    (model := make_model(vocab_size=VOCABULARY)).lm_head.weight.data[END] = 0
    save_base(model)
    words = training(*LORA, "--nproc", 2, "--seq-len", 32, "--global-batch", 2, steps=12)
    ok([word for word in words if word not in ("--plan", "plan.json")])
    assert Path("run/study.db").exists()
    assert load_file("run/adapter/adapter_model.safetensors")[f"base_model.model.lm_head.{PEFT_ROWS}"].all()


def test_a_stored_lora_run_gets_no_new_rows(ok, monkeypatch):
    (model := make_model(vocab_size=VOCABULARY)).lm_head.weight.data[END - 1 :] = 0
    save_base(model)
    with monkeypatch.context() as patch:
        patch.setattr("trainer.run.config.prepare.tokens_to_train", lambda *_: ())
        ok(training(*LORA))
    as_an_earlier_release_stored_it()
    assert "Resuming" in ok(training(*LORA, steps=2)).err
    assert json.loads(Path("run/adapter/adapter_config.json").read_text())["trainable_token_indices"] is None


OTHER_FILES = ["tokenizer.model", "LICENSE", "README.md", "original/params.json", "value_head.bin", "tokenizer.jsonl"]
STALE = ["pytorch_model.bin", "original/consolidated.00.pth", "onnx/model.onnx", "q4.gguf", "optimizer.pt", ".git/HEAD"]
STALE += ["trainer_state.json", "all_results.json", "unnamed.jsonl", "tables/unnamed.csv.gz"]


@pytest.mark.parametrize("lora", [[], LORA], ids=["full", "lora"])
def test_the_starts_other_files_are_kept_byte_for_byte(ok, lora):
    save_base()
    for name in (*OTHER_FILES, *STALE):
        Path("base", name).parent.mkdir(exist_ok=True)
        Path("base", name).write_text(name)
    shutil.copy("base/model.safetensors", "base/backup.safetensors")
    edit_json("base/tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    edit_json("base/config.json", rope_theta=10000.0)
    Path("base/generation_config.json").write_text(f'{{"eos_token_id":{END},  "top_k": 3}}')
    ok(training(*lora, data=write_lines(Path("base/private.jsonl"), [{"messages": CHAT}])))
    ok(exporting())

    def contents(folder, *but):
        files = {str(path.relative_to(folder)): path for path in Path(folder).rglob("*") if path.is_file()}
        return {name: path.read_bytes() for name, path in files.items() if name not in ("model.safetensors", *but)}

    kept = contents("base", *STALE, "backup.safetensors", "private.jsonl")
    assert contents("exported") == kept
    if lora:
        del kept["config.json"]
    assert contents(f"run/{'adapter' if lora else 'model'}", "adapter_config.json", "adapter_model.safetensors") == kept


def test_another_template_or_tokenizer_replaces_only_its_own_files(ok):
    save_base()
    edit_json("base/tokenizer_config.json", chat_template=TEMPLATE)
    Path("base/tokenizer.model").write_text("The base's pieces.")
    Path("own.jinja").write_text(template := f"Own. {TEMPLATE}")
    ok(training("--chat-template", "own.jinja"))
    assert Path("run/model/tokenizer.json").read_bytes() == Path("base/tokenizer.json").read_bytes()
    assert json.loads(Path("run/model/tokenizer_config.json").read_text())["chat_template"] == template
    assert AutoTokenizer.from_pretrained("run/model").chat_template == template
    shutil.rmtree("run")
    byte_tokenizer(ROLES[::-1]).save_pretrained("other")
    ok(training("--tokenizer", "other"))
    assert Path("run/model/tokenizer.json").read_bytes() == Path("other/tokenizer.json").read_bytes()
    assert not Path("run/model/tokenizer.model").exists()


@pytest.mark.parametrize(
    ("case", "key", "form"),
    [
        ("qwen3.5", "mtp.layers.0.mlp.up_proj.weight", "model.safetensors"),
        ("glm4-moe", "model.layers.2.eh_proj.weight", "model.safetensors"),
        ("qwen3.5", "mtp.fc.weight", "pytorch_model.bin"),
    ],
)
def test_tensors_that_the_model_does_not_use_are_carried(ok, case, key, form):
    save_base(make_todays(case, vocab_size=VOCABULARY))
    add_tensors(extra := {key: torch.randn(3, 5).bfloat16(), "value_head.steps": torch.tensor(7)})
    if form == "pytorch_model.bin":
        torch.save(load_file("base/model.safetensors"), f"base/{form}")
        os.remove("base/model.safetensors")
    assert "warning" not in ok(training()).err
    shutil.rmtree("base")
    ok(exporting())
    for tensors in map(load_file, ("run/model/model.safetensors", "exported/model.safetensors")):
        torch.testing.assert_close({name: tensors[name] for name in extra}, extra, atol=0, rtol=0)


def test_a_stored_run_goes_on_where_a_new_one_is_refused(ok, refused):
    save_base(make_model(vocab_size=VOCABULARY, num_hidden_layers=1))
    ok(training())
    as_an_earlier_release_stored_it()
    add_tensors({"model.layers.1.mlp.up_proj.weight": torch.ones(53, 36)})
    edit_json("base/config.json", auto_map={"AutoModelForCausalLM": "modeling_llama.LlamaForCausalLM"})
    Path("base/generation_config.json").write_text("{")
    assert "Resuming" in ok(training(steps=2)).err
    assert "auto_map" not in Path("run/model/config.json").read_text()
    assert "model.layers.1.mlp.up_proj.weight" in load_file("run/model/model.safetensors")
    shutil.rmtree("run")
    assert "comes with code of its own" in refused(*training())
    edit_json("base/config.json", auto_map=None)
    assert "no place for 1 stored tensors" in refused(*training())
    save_base()
    Path("base/generation_config.json").write_text("{")
    assert "It says where the trained model stops" in refused(*training())


def test_text_past_the_models_positions_is_refused(refused):
    save_base(make_model(vocab_size=VOCABULARY, max_position_embeddings=16))
    np.save("ids.npy", np.arange(64))
    assert "the model is made for 16" in refused(*training(data="ids.npy"))


def test_a_run_keeps_its_tokenizer_and_its_config(ok, refused):
    save_base()
    ok(training(*LORA))
    trained = Path("base/tokenizer.json").read_bytes()
    byte_tokenizer(ROLES[::-1]).save_pretrained("base")
    assert "goes on with its own copy" in ok(training(*LORA, steps=2)).err
    edit_json("base/config.json", pad_token_id=5)
    ok(exporting())
    assert Path("exported/tokenizer.json").read_bytes() == Path("run/adapter/tokenizer.json").read_bytes() == trained
    assert json.loads(Path("exported/config.json").read_text())["pad_token_id"] == 70

    alone = exporting(checkpoint=shutil.copytree("run/checkpoints/step-00000002", "alone"), out="second")
    assert "no longer has the tokenizer" in refused(*alone)
    byte_tokenizer().save_pretrained("base")
    ok(alone)
    assert json.loads(Path("second/config.json").read_text())["pad_token_id"] == 70


def test_a_model_of_the_hub_keeps_its_revision(ok, monkeypatch, tmp_path):
    """The Hub is a cache that is read offline, in which the model's main branch moves on."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    (repository := tmp_path / "hub/models--someone--tiny").joinpath("refs").mkdir(parents=True)
    first, second = "a" * 40, "b" * 40
    for steps, commit in enumerate((first, second), 1):
        save_base(make_model(seed=steps, vocab_size=VOCABULARY), repository / "snapshots" / commit)
        (repository / "snapshots" / commit / "LICENSE").write_text(commit)
        (repository / "refs/main").write_text(commit)
        ok(training(*LORA, steps=steps, model="someone/tiny"))
    ok(exporting())
    assert Path("exported/LICENSE").read_text() == first
    adapted, exported = (
        AutoPeftModelForCausalLM.from_pretrained("run/adapter"),
        AutoModelForCausalLM.from_pretrained("exported"),
    )
    torch.testing.assert_close(adapted(IDS).logits, exported(IDS).logits, atol=1e-4, rtol=1e-4)


def test_outputs_stop_where_the_data_ends(ok):
    save_base()
    ok(training())
    as_an_earlier_release_stored_it(stop_ids=[END - 1, END])
    ok(exporting())
    assert GenerationConfig.from_pretrained("exported").eos_token_id == [2, END]
    shutil.rmtree("run")
    ok(training(data=write_lines(Path("text.jsonl"), [{"text": "A short document."}] * 4)))
    assert GenerationConfig.from_pretrained("run/model").eos_token_id == [2, byte_tokenizer().eos_token_id]


@pytest.mark.parametrize(("result", "lora"), [("model", []), ("adapter", LORA)])
def test_the_users_files_outlast_the_next_result(ok, result, lora):
    save_base()
    for name in ("README.md", "NOTICE"):
        Path("base", name).write_text("The base's.")
    ok(training(*lora))
    own = {"README.md": "My card.", "evals/scores.json": "{}", f"../.{result}.original/notes": "Mine."}
    for name, text in (own | {"generation_config.json": "Edited.", "model-00001-of-00002.safetensors": ""}).items():
        Path("run", result, name).parent.mkdir(exist_ok=True)
        Path("run", result, name).write_text(text)
    theirs = Path("run", result, "model.safetensors" if lora else "adapter_model.safetensors")
    theirs.write_text("Of the other kind.")
    os.symlink("nowhere", f"run/{result}/link")
    Path("base/NOTICE").write_text("The base's, amended.")
    ok(training(*lora, steps=2))
    own |= {"generation_config.json.1.old": "Edited.", "NOTICE": "The base's, amended."}
    assert {name: Path("run", result, name).read_text() for name in own} == own
    assert theirs.read_text() == "Of the other kind."
    assert os.readlink(f"run/{result}/link") == "nowhere" and any(Path("run", result).glob("model-*")) == bool(lora)
    assert END in GenerationConfig.from_pretrained(f"run/{result}").eos_token_id


def names_in(folder):
    return {str(path.relative_to(folder)) for path in Path(folder).rglob("*")}


def test_data_in_the_models_folder_stays_out_of_every_result(ok):
    """No file here is a table, so only the run's settings tell that they are data."""
    save_base()
    clean = names_in("base")
    Path("base/corpus").mkdir()
    for name in ("corpus/train.txt", "corpus/test.txt", "held-1.txt", "held-2.txt"):
        Path("base", name).write_text(f"This is the private text of {name}. " * 9)
    ok(training("--eval-data", "base/held-*.txt", data="base/corpus"))
    assert names_in("run/model") == clean
    as_an_earlier_release_stored_it()
    ok(exporting(out="earlier"))
    ok(training("--unset", "eval-data", steps=2, data="base/corpus"))
    os.rename("base", "moved")
    ok(training(steps=3, model="moved", data="moved/corpus"))
    ok(exporting())
    assert names_in("earlier") == names_in("run/model") == names_in("exported") == clean


def test_private_files_stay_private(ok):
    save_base()
    Path("base/notes").mkdir(0o700)
    for name in ("token", "notes/plan", "later"):
        Path("base", name).write_text(name)
    os.chmod("base/token", 0o600)
    ok(training(*LORA))
    os.chmod("base/later", 0o400)
    ok(training(*LORA, steps=2))
    ok(exporting())
    for folder in (Path("run/adapter"), Path("exported"), *Path("run/assets").glob("*/model")):
        assert [(folder / name).stat().st_mode & 0o777 for name in ("token", "notes", "later")] == [0o600, 0o700, 0o600]
        assert (folder / "tokenizer.json").stat().st_mode == Path("base/tokenizer.json").stat().st_mode


@pytest.mark.parametrize("start", ["demo", "another vocabulary", "added tokens"])
def test_outputs_have_the_ids_of_their_tokenizer(ok, start):
    save_base(make_model(vocab_size=VOCABULARY + 1))
    edit_json("base/generation_config.json", suppress_tokens=[5])
    byte_tokenizer([*ROLES, "<new>"] if start == "added tokens" else ROLES[::-1]).save_pretrained("other")
    text = write_lines(Path("text.jsonl"), [{"text": "A short document."}] * 4)
    ok(training("--tokenizer", "other", model="demo" if start == "demo" else "base", data=text))
    as_an_earlier_release_stored_it(ends="documents")
    ok(exporting())
    for folder in ("run/model", "exported"):
        model = AutoModelForCausalLM.from_pretrained(folder)
        found = [(each.bos_token_id, each.eos_token_id) for each in (model.config, model.generation_config)]
        assert found == ([(1, 2), (1, [2, 257])] if start == "added tokens" else [(256, 257)] * 2)
        assert model.generation_config.suppress_tokens == ([5] if start == "added tokens" else None)


@pytest.mark.parametrize("form", [lambda classes: {"AutoTokenizer": classes}, list], ids=["by name", "as a list"])
def test_a_tokenizers_own_code_is_never_replaced_in_silence(ok, refused, form):
    save_base()
    ok(training())
    as_an_earlier_release_stored_it()
    Path("base/own.py").write_text("import transformers\nclass Own(transformers.TokenizersBackend): pass\n")
    edit_json("base/tokenizer_config.json", auto_map=form([None, "own.Own"]))
    assert "Resuming" in ok(training(steps=2)).err
    assert "auto_map" not in Path("run/model/tokenizer_config.json").read_text()
    shutil.rmtree("run")
    assert "comes with code of its own (own.Own)" in refused(*training())
    ok(training("--trust-remote-code"))
    assert type(AutoTokenizer.from_pretrained("run/model", trust_remote_code=True)).__name__ == "Own"
    assert "begun with --trust-remote-code" in refused(*training(steps=2))


@pytest.mark.parametrize("harm", [os.remove, partial(os.truncate, length=20)], ids=["missing", "cut short"])
def test_damaged_tensors_come_from_the_start_or_are_refused(ok, refused, harm):
    save_base()
    add_tensors({"mtp.fc.weight": (extra := torch.randn(3, 5))})
    ok(training())
    os.rmdir("run/assets/tensors/frozen")  # S3 and git keep no empty folder.
    os.rename("base", "moved")
    ok(exporting(out="whole"))
    harm("run/assets/tensors/unplaced/model.safetensors")
    assert "Restore that folder, or give the run's start with --model" in refused(*exporting())
    ok(exporting("--model", "moved"))
    os.rename("moved", "base")
    add_tensors({"mtp.fc.weight": extra + 1})
    for words in (exporting(out="other"), training(steps=2)):
        assert "no longer has mtp.fc.weight" in refused(*words)
    add_tensors({"mtp.fc.weight": extra})
    ok(training(steps=2))
    for folder in ("whole", "exported", "run/model", "run/assets/tensors/unplaced"):
        assert torch.equal(load_file(f"{folder}/model.safetensors")["mtp.fc.weight"], extra)


def test_a_run_keeps_its_template(cli, ok, refused):
    save_base()
    (file := Path("own.jinja")).write_text(template := f"Own. {TEMPLATE}")
    ok(training("--chat-template", file))
    file.write_text(f"Edited. {TEMPLATE}")
    ended = cli(*training("--chat-template", file, steps=2))
    assert ended.status == 2 and "begun with another chat template" in ended.err
    ok(training(steps=2))
    file.unlink()
    shutil.rmtree("run/assets")
    ok(training("--chat-template", file, steps=3))
    assert AutoTokenizer.from_pretrained("run/model").chat_template == template
    assert "cannot be read" in refused(*training("--chat-template", "other.jinja", steps=4))


def test_an_export_meets_a_full_disk_and_a_run_that_prunes(cli, ok, monkeypatch):
    def fail(code):
        def failing(*_, **__):
            raise OSError(code, os.strerror(code))

        return failing

    save_base()
    ok(training())
    for writer in ("trainer.checkpoint.as_model.save_file", "shutil.copyfile"):
        with monkeypatch.context() as patch:
            patch.setattr(writer, fail(errno.ENOSPC))
            ended = cli(*exporting())
        assert ended.status == 1 and f"could not be written to {Path('exported').resolve()}" in ended.err
        assert "No space left" in ended.err and not list(Path().glob("*exported*"))

    with monkeypatch.context() as patch:
        patch.setattr("shutil.copyfile", fail(errno.ENOSPC))
        ok(training())  # It has its assets already.

    def pruning(stock, *args):
        shutil.rmtree("run/checkpoints/step-00000001", ignore_errors=True)
        return stock(*args)

    shutil.copytree("run/checkpoints/step-00000001", "kept")
    for out, module, name in (("linked", as_model, "as_stored"), ("opened", format, "checksum")):
        with monkeypatch.context() as patch:
            patch.setattr(module, name, partial(pruning, getattr(module, name)))
            if out == "opened":
                patch.setattr(os, "link", fail(errno.EXDEV))
            ok(exporting(out=out))
        assert Path(out, "model.safetensors").read_bytes() == Path("run/model/model.safetensors").read_bytes()
        shutil.copytree("kept", "run/checkpoints/step-00000001")
