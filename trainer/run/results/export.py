"""Saves a run's final weights, so that from_pretrained of transformers or of peft loads them."""

import filecmp
import os
import re
import shutil
from collections.abc import Collection
from itertools import count
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from trainer.checkpoint.as_model import share_weights, write_weights
from trainer.errors import InputError, one_line
from trainer.files import replacing
from trainer.models.files.start_files import is_tokenizer_file
from trainer.models.lora.adapter import write_adapter
from trainer.models.lora.peft_form import ADAPTER_WEIGHTS
from trainer.run.config.prepare import TrainingJob
from trainer.run.results.assets import ASSETS
from trainer.run.results.carried import MANIFEST, carried_by, damage_of, from_start
from trainer.run.results.model_assets import copy_files, edit_config

MODEL_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def save_model(job: TrainingJob, weights: dict[str, Tensor]) -> str | None:
    """Writes the run's model or adapter, and returns a message if that fails."""
    try:
        job.lease.require_in_place()
        with replacing(job.result) as folder:
            copy_files(job.asset_files, folder)
            if job.source.lora:
                write_adapter(weights, folder, job.source.quantize)
                share_weights(folder)
            else:
                edit_config(folder, "float32")
                manifest, carried = job.identity.get(MANIFEST), carried_by(job.out)
                if damage := damage_of(job.out, manifest):
                    carried = from_start(job.source, job.settings.seed, manifest, damage)
                write_weights(job.source, weights.__getitem__, carried, torch.float32, folder)
            keep_users_files(job.result, folder, list((job.out / ASSETS).glob(f"*/{job.result.name}")))
    except (OSError, SafetensorError) as error:
        return f"The model could not be saved to {job.result}: {one_line(error)}."
    except InputError as error:
        return f"The model could not be saved to {job.result}: {error}"
    return None


def keep_users_files(old: Path, new: Path, originals: Collection[Path] = ()) -> None:
    """Links into `new` all that the folder which it will replace has, but for what a run has written there.

    That is weights of the kind that `new` has, and copies of `originals`' files.
    Where both have a file, the user's keeps its name, unless loading reads it. Then it becomes NAME.1.old.
    """
    is_adapter = (new / ADAPTER_WEIGHTS).exists()
    weights = re.compile(re.escape(ADAPTER_WEIGHTS)) if is_adapter else MODEL_WEIGHTS

    def is_ours(name: Path) -> bool:
        alike = (folder / name for folder in (new, *originals))
        same = (each.is_file() and filecmp.cmp(each, old / name, shallow=False) for each in alike)
        return bool(weights.fullmatch(str(name))) or ((old / name).is_file() and any(same))

    for parent, folders, files in os.walk(old):
        here = Path(parent).relative_to(old)
        (new / here).mkdir(os.stat(parent).st_mode | 0o700, exist_ok=True)
        links = [each for each in folders if os.path.islink(Path(parent, each))]
        for name in (here / each for each in (*files, *links)):
            if is_ours(name):
                continue
            target, is_read = new / name, str(name).endswith(("config.json", ".py")) or is_tokenizer_file(str(name))
            if target.is_dir() or (is_read and target.exists()):
                aside = (f"{name}.{number}.old" for number in count(1))
                target = new / next(each for each in aside if not os.path.lexists(old / each))
            target.unlink(missing_ok=True)
            try:
                os.link(old / name, target, follow_symlinks=False)
            except OSError:  # Some file systems have no hard links.
                shutil.copy2(old / name, target, follow_symlinks=False)
