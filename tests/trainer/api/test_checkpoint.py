"""Checkpoints from Python: any plan resumes them, and a damaged one never loads."""

import errno
import random
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
import torch

from tests.tiny import make_model, random_batch, random_plan
from tests.trainer.reference import adamw, assert_close, sgd
from trainer import InputError, Plan, RunError, Trainer
from trainer.checkpoint import save
from trainer.checkpoint.format import damage, list_checkpoints, newest_good
from trainer.errors import NotFinite

BATCHES = [random_batch(random.Random(step), 4, 9) for step in range(6)]
CASES = [("llama", adamw), ("gpt2", sgd), ("phi3", adamw), ("qwen3_moe", adamw), ("olmo2", torch.optim.NAdam)]
FIXTURE = Path(__file__).parents[2] / "fixtures/v1/checkpoints"


def go_on(worker, folder, until):
    found = []
    for case, (family, optimizer) in enumerate(CASES):
        model = make_model(family, tie_word_embeddings=case % 2 == 1)
        model.base_model.get_input_embeddings().requires_grad_(case != 2)
        plan = random_plan(random.Random(f"{case} {until}"), worker.world_size, tied=case % 2 == 1)
        factory = (lambda params: torch.optim.NAdam(params, eps=1e-4)) if optimizer is torch.optim.NAdam else optimizer
        with Trainer(model, plan, factory, precision="fp32") as trainer:
            metadata = trainer.load_checkpoint(folder / family)
            assert metadata == ({"next": trainer.steps} if trainer.steps else None)
            losses = [trainer.step(batch).loss for batch in BATCHES[trainer.steps : until]]
            trainer.save_checkpoint(folder / family, metadata={"next": until})
            found.append((losses, {name: value.numpy() for name, value in trainer.full_state_dict().items()}))
    return found


def test_optimizer_state_reshards(on_ranks, tmp_path):
    unbroken = on_ranks(1, go_on, tmp_path / "unbroken", 6)[0]
    legs = [on_ranks(ranks, go_on, tmp_path / "broken", until)[0] for ranks, until in [(3, 2), (4, 3), (2, 4), (1, 6)]]
    for (losses, weights), *parts in zip(unbroken, *legs, strict=True):
        assert [loss for part, _ in parts for loss in part] == pytest.approx(losses, rel=1e-5)
        for name, weight in weights.items():
            assert_close(torch.from_numpy(parts[-1][1][name]), torch.from_numpy(weight), name)
    assert list(list_checkpoints(tmp_path / "broken/llama")) == [3, 4, 6]


def while_saving(worker, folder):
    release, write = threading.Event(), save.save_file
    save.save_file = lambda *args: (release.wait(), write(*args))
    plan = Plan(world_size=worker.world_size, zero=1)
    with Trainer(make_model(), plan, adamw) as trainer:
        trainer.step(BATCHES[0])
        saving = trainer.save_checkpoint(folder)
        losses = [trainer.step(batch).loss for batch in BATCHES[1:3]]
        assert not saving.done() and not list_checkpoints(folder)
        release.set()
        assert saving.result().name == "step-00000001"
        assert trainer.load_checkpoint(saving.result()) == {} and trainer.steps == 1
        assert [trainer.step(batch).loss for batch in BATCHES[1:3]] == pytest.approx(losses, rel=1e-6)


@pytest.mark.parametrize("world_size", [1, 2])
def test_training_goes_on_during_a_save_and_does_not_leak_into_it(on_ranks, tmp_path, world_size):
    on_ranks(world_size, while_saving, tmp_path / "checkpoints")


def failures(worker, folder):
    def full_disk(tensors, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    plan, write = Plan(world_size=2), save.save_file
    with Trainer(make_model(), plan, adamw) as trainer:
        trainer.step(BATCHES[0])
        assert trainer.save_checkpoint(folder, keep=1).result() == trainer.save_checkpoint(folder).result()
        trainer.step(BATCHES[1])
        save.save_file = full_disk if worker.rank == 1 else write
        with pytest.raises(RunError, match=r"No space left on device. The last good checkpoint, .*00001, is kept"):
            trainer.save_checkpoint(folder, keep=1).result()
        assert worker.rank or [path.name for path in folder.iterdir()] == ["step-00000001"]
        save.save_file = write
        trainer.save_checkpoint(folder, keep=1)
    with Trainer(make_model(), plan, sgd) as trainer:
        with pytest.raises(InputError, match="holds the state of AdamW, but the optimizer here is SGD"):
            trainer.load_checkpoint(folder)
        with pytest.raises(RunError, match="step-00000002 is there already"):
            trainer.save_checkpoint(folder).result()
    with Trainer(make_model("qwen3"), plan, adamw) as trainer, pytest.raises(InputError, match="of another model"):
        trainer.load_checkpoint(folder)


def ignored_failures(worker, folder):
    (folder / "file").touch()
    (folder / "taken/step-00000009").mkdir(parents=True, exist_ok=True)
    plan = Plan(world_size=2)
    for name in ("file", "taken"):
        with pytest.raises(RunError, match="could not be saved"), Trainer(make_model(), plan) as trainer:
            trainer.save_checkpoint(folder / name)
        trainer.close()
    with Trainer(make_model(), plan) as trainer:
        saving = trainer.save_checkpoint(folder / "file")
        assert worker.rank or saving.exception()  # One rank has seen it.
    with Trainer(make_model(), plan) as trainer:
        trainer.save_checkpoint(folder / "file")
        trainer.save_checkpoint(folder / "good")
    with pytest.raises(NotFinite, match="the script's own"), Trainer(make_model(), plan) as trainer:
        trainer.save_checkpoint(folder / "file")
        raise NotFinite("the script's own")


def test_close_raises_a_failed_save_that_nobody_has_seen(on_ranks, tmp_path):
    on_ranks(2, ignored_failures, tmp_path)


def test_a_failed_save_keeps_the_last_good_checkpoint(on_ranks, tmp_path):
    on_ranks(2, failures, folder := tmp_path / "checkpoints")
    assert [path.name for path in folder.iterdir()] == ["step-00000002"]
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=newest_good(folder), check=True)


def awkward_histories(worker, folder):
    def rates(steps):
        with Trainer(make_model(), Plan(world_size=2, zero=1), adamw) as trainer:
            scheduler, seen = torch.optim.lr_scheduler.StepLR(trainer.optimizer, 2, gamma=0.1), []
            if metadata := trainer.load_checkpoint(folder):
                scheduler.load_state_dict(metadata["scheduler"])
            while trainer.steps < steps:
                seen.append(trainer.optimizer.param_groups[0]["lr"])
                trainer.step(BATCHES[trainer.steps])
                scheduler.step()
                trainer.save_checkpoint(folder, keep=2, metadata={"scheduler": scheduler.state_dict()}).result()
        return seen

    def on_rank_zero(action):
        worker.rank or action()
        torch.distributed.barrier()

    assert rates(4) == pytest.approx([1e-2, 1e-2, 1e-3, 1e-3])
    on_rank_zero(lambda: (folder / "step-00000004/index.json").write_text(""))
    on_rank_zero(
        lambda: (folder / "step-00000003").symlink_to((folder / "step-00000003").rename(folder.parent / "linked"))
    )
    assert rates(6) == pytest.approx([1e-3, 1e-4, 1e-4])

    with Trainer(make_model(), Plan(world_size=2, zero=1), adamw) as trainer:
        for mistyped in (folder / "step-6", folder / "step-00000006/index.json"):
            with pytest.raises(InputError, match="neither a checkpoint"):
                trainer.load_checkpoint(mistyped)
        trainer.load_checkpoint(folder)
        with pytest.raises(InputError, match="with other metadata"):
            trainer.save_checkpoint(folder, metadata={"epoch": 1})
        weights = trainer.full_state_dict()
        with trainer._engine.model.base.norm.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            trainer.step(BATCHES[0])
        trainer.load_checkpoint(trainer.save_checkpoint(folder.parent / "rescued").result())
        torch.testing.assert_close(trainer.full_state_dict(), weights, rtol=0, atol=0)


def test_a_scheduler_damage_a_link_and_an_interrupted_step(on_ranks, tmp_path):
    on_ranks(2, awkward_histories, folder := tmp_path / "checkpoints")
    assert sorted(path.name for path in folder.iterdir()) == [
        "step-00000004.damaged-1",
        "step-00000005",
        "step-00000006",
    ]
    assert damage(tmp_path / "linked") is None


def test_any_damage_is_named_and_the_checkpoint_before_is_used(tmp_path):
    (good,) = FIXTURE.iterdir()
    shutil.copytree(good, tmp_path / good.name)
    newest, rng = shutil.copytree(good, tmp_path / "step-00000009"), random.Random(0)
    assert {path.name for path in newest.iterdir()} == {
        "SHA256SUMS",
        "index.json",
        "rank-0.safetensors",
        "rank-1.safetensors",
    }
    for path in sorted(newest.iterdir()):
        whole = path.read_bytes()
        places = range(len(whole)) if path.name == "SHA256SUMS" else rng.sample(range(len(whole)), 20)
        flipped = [whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :] for at in places]
        for content in [*flipped, b"", whole[:-2], whole[: whole.rfind(b"\n", 0, -1) + 1], None]:
            path.unlink() if content is None else path.write_bytes(content)
            with pytest.warns(UserWarning, match=r"step-00000009 is damaged: .* Going back to step-00000002"):
                assert newest_good(tmp_path) == tmp_path / good.name
        path.write_bytes(whole)
    assert damage(newest) is None
    for checkpoint in list_checkpoints(tmp_path).values():
        (checkpoint / "index.json").write_text("{}")
    with pytest.raises(InputError, match=r"index\.json does not match its checksum. There is no good one"):
        newest_good(tmp_path)
