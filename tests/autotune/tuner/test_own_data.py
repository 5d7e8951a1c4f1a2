"""`--data` for `run`, `profile` and `plan`, and the profile of a run that tunes: what is timed is the job's own."""

import json
import pickle
import random
import shlex
import shutil
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch

from autotune import tune
from autotune.cost.gpu.arithmetic import Arithmetic
from autotune.cost.hardware import HardwareOptions, PlannedCluster
from autotune.study.record import Study
from autotune.tuner import resilience, trial
from benchmarks.faults.chaos import read_lines
from profiles import blocks, measure
from profiles.data.sample import open_sample
from profiles.format import load_profile
from tests import interface
from tests.corpora import by_hand, byte_tokenizer, random_chats, turns, write_lines
from tests.tiny import make_model, write_config
from trainer import InputError, load_plan
from trainer.data.batches import StepRows
from trainer.data.corpus import no_bar
from trainer.data.workload import Workload, most_typical
from trainer.engine.engine import Engine
from trainer.engine.model import ShardedModel
from trainer.models.finding import find_model
from trainer.run.config.finding import find_data
from trainer.run.config.settings import DATA_SETTINGS, Settings, option
from trainer.run.controller import recovery, recovery_trial
from trainer.run.worker import loop
from trainer.step_size import StepSize

CHATS = random_chats(random.Random(0), 60)
SIZE = ["--model", "base", "--nproc", 2, "--seq-len", 64, "--global-batch", 4]
OWN = [*SIZE, "--data", "chats.jsonl"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model("base", "mistral")
    write_lines(Path("chats.jsonl"), [{"messages": chat} for chat in CHATS])
    write_lines(Path("others.jsonl"), [{"messages": chat} for chat in CHATS[:40]])


def save_model(folder, family, **fields):
    (model := make_model(family, vocab_size=263, **fields)).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model


def sample_of(source, name, size, several_hosts=False, **options):
    settings = Settings(data=(name,), **options)
    return open_sample(find_data(settings), settings, source, StepSize(*size), 2, Path.cwd(), several_hosts, no_bar)


def plain(batch):
    return [None if each is None else each.tolist() for each in (batch.ids, batch.targets, batch.positions)]


@contextmanager
def spying(worker, owner, method, name, note):
    """In a worker: keeps what `note` makes of each call's arguments, and appends the list to a file on rank 0."""
    seen, original = [], getattr(owner, method)
    setattr(owner, method, lambda *args, **more: (seen.append(note(*args)), original(*args, **more))[1])
    try:
        yield
    finally:
        setattr(owner, method, original)
        if worker.rank == 0:
            with open(name, "ab") as file:
                pickle.dump(seen, file)


def spied(name):
    found = []
    with open(name, "rb") as file:
        while file.peek(1):
            found.append(pickle.load(file))
    return found


def spied_trial(worker, *args):
    with spying(worker, Engine, "forward_backward", "trials.pickle", lambda _, batch, *__: plain(batch)):
        return trial._train_briefly(worker, *args)


def spied_profile(worker, *args):
    def note(model, batch, _, watch):
        timed = getattr(watch, "__name__", "") == "mark"
        return timed and model.layout.groups["embed"][0] == range(1) and plain(batch)

    with spying(worker, ShardedModel, "forward_backward", "probes.pickle", note):
        return measure._measure_rank(worker, *args)


def spied_training(worker, *args):
    """The task lasts until its process is ended, so each step is written at once."""
    commit = Engine.forward_backward

    def noted(trainer, batch, *more):
        if worker.rank == 0:
            with open("steps.pickle", "ab") as file:
                pickle.dump(plain(batch), file)
        return commit(trainer, batch, *more)

    Engine.forward_backward = noted
    return loop.work(worker, *args)


def rows_of(batches):
    return {repr(row) for batch in batches if batch for row in zip(*batch, strict=True)}


def test_trials_the_confirmation_and_probes_get_the_batches_of_the_training(cli, monkeypatch):
    monkeypatch.setattr(trial, "_train_briefly", spied_trial)
    monkeypatch.setattr(measure, "_measure_rank", spied_profile)
    monkeypatch.setattr(recovery, "work", spied_training)
    ended = cli("run", *OWN, "--eval-fraction", 0.2, "--seed", 0, "--trials", 3, "--out", "search")
    assert ended.status == 0 and "same batches of chats.jsonl" in ended.out and "YOUR_DATA" not in ended.out, ended
    assert "timed on chats.jsonl" in Path("search/report.html").read_text()

    command = shlex.split(next(line for line in ended.out.splitlines() if "autotune train" in line))
    at = command.index("--steps")
    trained = cli(*command[1:at], *command[at + 2 :], "--epochs", 1, "--out", "out")
    assert trained.status == 0 and "The profile was made" not in trained.err, trained
    steps, trials = spied("steps.pickle"), spied("trials.pickle")
    assert len(steps) > 3 and len(trials) >= 3 + 1, "three trials, and the winner's second turn"
    for largest, *timed in trials:
        assert timed and timed == steps[:3] * (len(timed) // 3)
        assert largest[0] == steps[0][0] and min(map(min, largest[1])) >= 0, "memory is measured with all labels"
        assert largest[2] == [list(range(64)), *steps[0][2][1:]], "and with a document that fills its row"
    assert len(probed := rows_of(*spied("probes.pickle"))) == 4 and probed <= rows_of(steps)

    lines, measured = read_lines(Path("out/metrics.jsonl")), load_plan("search/plan.json").measured
    tokens = fmean(line["tokens_per_s"] * line["step_time_s"] for line in lines[:3])
    assert measured.tokens_per_s * measured.step_time_s == pytest.approx(tokens, rel=1e-3) and tokens < 4 * 64


def uneven_times(worker, *_):
    worker.report("ready")
    return trial.RankResult([0.1, 0.2, 0.9, 0.1, 0.2, 5.0, 0.1, 0.2, 0.9], 1000)


def test_a_search_weighs_its_batches_alike_and_resumes_only_on_its_own_data(cli, monkeypatch):
    monkeypatch.setattr(trial, "_train_briefly", uneven_times)
    assert cli("profile", *SIZE, "--out", "random.json").status == 0
    search = ["--profile", "random.json", "--trials", 1]
    first = cli("run", *OWN, *search, "--out", "own")
    assert first.status == 0 and "warning: The profile was made on random tokens, and this job is on chats" in first.err
    assert load_plan("own/plan.json").measured.step_time_s == pytest.approx(0.4), "each batch's median, averaged"
    ended = cli("run", *SIZE, *search, "--out", "random")
    assert Study(Path("random")).trials()[0].step_time_s == pytest.approx(0.2) and "profile was" not in ended.err

    for out, data, words in [
        ("own", [], "timed on chats.jsonl, and this job is on random tokens"),
        ("own", ["--data", "others.jsonl"], "timed on chats.jsonl, and this job is on others.jsonl"),
        ("own", ["--data", "chats.jsonl", "--eval-fraction", 0.2], "read with other options"),
        ("random", ["--data", "chats.jsonl"], "timed on random tokens, and this job is on chats.jsonl"),
    ]:
        ended = cli("run", *SIZE, *data, "--out", out)
        assert ended.status == 2 and words in ended.err, ended
    shutil.move("chats.jsonl", "moved.jsonl")
    plan = tune("base", nproc=2, seq_len=64, global_batch=4, trials=2, out="own", data=Path("moved.jsonl"), quiet=True)
    assert plan.measured and len(Study(Path("own")).trials()) == 2


def test_a_run_that_tunes_profiles_its_own_rows_and_an_older_one_resumes(cli, monkeypatch):
    monkeypatch.setattr(measure, "_measure_rank", spied_profile)
    assert cli("train", *OWN, "--steps", 5, "--out", "out").status == 0
    source = find_model("base")
    batches = sample_of(source, "chats.jsonl", (4, 64)).typical_rows(source.shape, 1000)
    assert len(probed := rows_of(*spied("probes.pickle"))) == 4 and probed <= rows_of([plain(batches)])
    assert load_profile(Path("out/profile.json")).data.name == "chats.jsonl"

    shutil.copytree("out", "unsaved", ignore=shutil.ignore_patterns("checkpoints", "model"))
    ended = cli("train", *SIZE, "--data", "others.jsonl", "--steps", 1, "--out", "unsaved")
    assert ended.status == 0 and "the data has changed" in ended.err, ended
    assert [load_profile(Path(f"unsaved/profile{n}.json")).data.name for n in (".1", "")] == [
        "chats.jsonl",
        "others.jsonl",
    ]

    # These are the files as they were before studies and profiles named their data.
    study, profile = Study(Path("out"), writable=True), json.loads(Path("out/profile.json").read_text())
    study.set("job", {key: value for key, value in study.get("job").items() if not key.startswith("data")})
    Path("out/profile.json").write_text(older := json.dumps({k: v for k, v in profile.items() if k != "data"}))
    before, ended = study.get("turns"), cli("train", "--steps", 7, "--out", "out", *SIZE)
    assert ended.status == 0 and "The profile was made on random tokens" in ended.err, ended
    assert before and Study(Path("out")).get("turns")[: len(before)] == before
    assert Path("out/profile.json").read_text() == older and not Path("out/study.1.db").exists()


def test_the_recovery_trial_trains_on_the_data(cli, monkeypatch):
    def prepared(plan, source, settings, *_):
        raise InputError(f"it would train on {settings.data} with the seed {settings.seed}")

    monkeypatch.setattr(trial, "_train_briefly", uneven_times)
    monkeypatch.setattr(recovery_trial, "prepare", prepared)
    monkeypatch.setattr(resilience.RecoveryTrials, "_fallback", lambda *_: None)
    ended = cli("run", *OWN, "--seed", 3, "--trials", 1, "--mtbf", "1h", "--out", "out")
    assert "it would train on ('chats.jsonl',) with the seed 3" in ended.err


def embeddings_in_probes(worker, *args):
    def note(model, batch, *_):
        held = model.layout.units(model.layout.shape.blocks[0], worker.rank)
        return len(held), model.params["model.embed_tokens.weight"].detach()[batch.ids - held.start].clone()

    with spying(worker, ShardedModel, "forward_backward", "embedded.pickle", note):
        return measure._measure_rank(worker, *args)


def test_a_profile_routes_the_real_tokens_even_on_a_shard_of_the_vocabulary(cli, monkeypatch):
    embedding = save_model("experts", "mixtral").get_input_embeddings().weight.detach()
    monkeypatch.setattr(measure, "_measure_rank", embeddings_in_probes)
    monkeypatch.setattr(blocks, "PROBED", ((),))
    ended = cli("profile", *OWN, "--model", "experts", "--out", "profile.json")
    assert ended.status == 0 and "Timed on chats.jsonl" in ended.out and not list(Path().glob(".tokens*")), ended
    source = find_model("experts")
    ids = sample_of(source, "chats.jsonl", (4, 64)).typical_rows(source.shape, 4).ids
    (passes,) = spied("embedded.pickle")
    assert {held < 263 for held, _ in passes} == {False, True} and ids.max() >= max(h for h, _ in passes if h < 263)
    assert all(torch.equal(found, embedding[ids[: len(found)]]) for _, found in passes)

    plan = ["plan", "--model", "experts", "--hardware", "profile.json", "--world-size", 2, "--out", "plan.json"]
    assert "as profiled on chats.jsonl" in cli(*plan).out and cli(*plan, "--data", "chats.jsonl").status == 0
    ended = cli(*plan, "--data", "others.jsonl")
    assert ended.status == 2 and "was measured on chats.jsonl, and this job is on others.jsonl" in ended.err


def test_only_a_profile_of_experts_on_data_needs_the_weights(cli):
    save_model("experts", "mixtral")
    for folder in ("base", "experts"):
        Path(folder, "model.safetensors").unlink()
    job = ["profile", *SIZE, "--nproc", 1, "--out", "profile.json"]
    assert cli(*job, "--model", "experts").status == cli(*job, "--data", "chats.jsonl").status == 0
    ended = cli(*job, "--model", "experts", "--data", "chats.jsonl")
    assert ended.status == 2 and "model.safetensors" in ended.err, ended


def test_a_plan_is_priced_by_the_documents_lengths_and_the_scored_tokens(cli):
    chat = turns("q" * 94, "a" * 28)
    ids, labels = by_hand(byte_tokenizer(), chat)
    assert (len(ids), scored := sum(label >= 0 for label in labels)) == (128, 29)
    write_lines(Path("alike.jsonl"), [{"messages": chat}] * 256)
    sizes = {"hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    path = write_config(Path("wide.json"), "llama", vocab_size=65536, max_position_embeddings=8192, **sizes)
    source = find_model(path)
    data = sample_of(source, "alike.jsonl", (4, 8192), tokenizer="base")
    own, full = Arithmetic(source, 8192, data.workload), Arithmetic(source, 8192)
    assert own.shard("layers.0.attn", 8).scores == 1024 * 128 and full.shard("layers.0.attn", 8).scores == 1024 * 8192
    units = source.shape.blocks[-1].units
    assert own.shard("head", units).used == pytest.approx(65536 * 1024 * scored / 128)

    cluster = PlannedCluster(HardwareOptions("h100-sxm"))
    costs = [cluster.topology(source, 8192, 1, data=each).costs for each in (data, None)]
    head_s, attention_s = (
        [c.shard_s(*way, 32768).sum() for c in costs] for way in (("head", 1, units), ("layers.0.attn", 1, 8))
    )
    assert scored / 128 < head_s[0] / head_s[1] < 0.4 and attention_s[0] < 0.5 * attention_s[1]

    job = ["plan", "--model", path, "--hardware", "h100-sxm", "--world-size", 2, "--seq-len", 8192]
    ended = cli(*job, "--data", "alike.jsonl", "--tokenizer", "base", "--out", "own.json")
    assert "priced for alike.jsonl" in ended.out and "23% are scored" in ended.out, ended
    assert "priced for" not in cli(*job, "--out", "full.json").out
    assert load_plan("own.json").predicted.step_time_s < 0.5 * load_plan("full.json").predicted.step_time_s


def test_a_window_and_unequal_documents_give_the_keys_that_a_count_does():
    lengths = [[1000], [300, 300, 400], [10] * 100]
    positions = np.array([np.concatenate(list(map(np.arange, row))) for row in lengths])
    load = Workload.of(rows := StepRows(np.zeros_like(positions), None, positions), skips=True)
    for window in (None, 64):
        assert load.mean_keys(window) == pytest.approx(np.minimum(positions + 1, window or 1000).mean(), abs=0.51)
    assert Workload.of(rows, skips=False).attended_share == 1


def test_the_first_rows_of_a_probe_are_typical():
    shares = np.array([95, 90, 100, 5, 50, 10, 0, 45, 55, 50])
    rows = StepRows(np.zeros((10, 100), int), np.arange(100) < shares[:, None])
    chosen = most_typical(rows, 99)
    assert sorted(chosen) == list(range(10))
    assert all(abs(shares[chosen[:count]].mean() - 50) <= 5 for count in (1, 2, 4, 6))


def test_chats_that_cannot_be_packed_are_timed_as_cut_and_sized_by_the_longest(cli):
    save_model("recurrent", "qwen3_5_text", max_position_embeddings=512)
    write_lines(Path("one-long.jsonl"), [{"messages": chat} for chat in [*CHATS, turns("q" * 100, "a" * 50)]])
    source = find_model("recurrent")
    data = sample_of(source, "one-long.jsonl", (2, 512))
    assert [tuple(batch.ids.shape) for batch in data.timed_batches(source.shape)] == [(2, 64)] * 3
    assert data.largest_batch(source.shape).ids.shape == data.typical_rows(source.shape, 2).ids.shape == (2, 192)
    job = ["--model", "recurrent", "--nproc", 1, "--seq-len", 512, "--global-batch", 2, "--trials", 1]
    assert cli("run", *job, "--data", "one-long.jsonl", "--out", "out").status == 0
    assert max(sample.tokens for sample in load_profile(Path("out/profile.json")).blocks) == 2 * 192


def test_text_is_known_by_its_separation_and_other_hosts_read_a_copy():
    write_lines(Path("text.jsonl"), [{"body": "seven b"}] * 40)
    source = find_model("base")
    joined, apart = (
        sample_of(source, "text.jsonl", (8, 32), True, text_column="body", separate_documents=separate)
        for separate in (False, True)
    )
    assert (joined.workload.attended_share, apart.workload.attended_share) == (1, 8 / 32)
    assert joined.record.fingerprint != apart.record.fingerprint and joined.timed_count == 1
    assert {path.parent for path in apart.data.paths} == {Path.cwd() / "tokens"}


@pytest.mark.parametrize("command", ["run", "profile", "plan"])
def test_the_options_and_their_errors_are_those_of_train(cli, command):
    flags = interface.commands()
    assert all(flags[command][option(name)] == flags["train"][option(name)] for name in DATA_SETTINGS)
    job = ["--model", "base", "--seq-len", 64]
    own = [command, *job, *(["--hardware", "b200", "--world-size", 2] if command == "plan" else []), "--out", "x"]
    write_lines(Path("unanswered.jsonl"), [{"messages": turns("q" * 80, "a")}])
    for wrong in ("--data absent.jsonl", "--data unanswered.jsonl", "--data chats.jsonl --eval-fraction 2"):
        ours, theirs = cli(*own, *wrong.split()), cli("train", *job, "--steps", 1, "--out", "y", *wrong.split())
        assert ours.status == theirs.status == 2 and ours.err.splitlines()[-1] == theirs.err.splitlines()[-1]
    assert cli(*own, "--separate-documents").err == "error: --separate-documents needs --data.\n"


@pytest.mark.parametrize(("options", "words"), [({"data": 7}, "data is 7"), ({"data_format": "x"}, "text, chat")])
def test_tune_refuses_what_the_command_line_could_not_say(options, words):
    with pytest.raises(InputError, match=words):
        tune("base", **{"data": "chats.jsonl", **options})
