"""A run's final weights, as from_pretrained loads them."""

import shutil

from safetensors import SafetensorError
from torch import Tensor
from transformers import GenerationConfig

from trainer.errors import one_line
from trainer.files import replacing
from trainer.run.prepare import TrainingJob


def save_model(job: TrainingJob, weights: dict[str, Tensor]) -> str | None:
    """Returns what went wrong, if anything."""
    model = job.source.skeleton()
    model.load_state_dict(weights, assign=True)
    model.tie_weights()
    model.generation_config = GenerationConfig()  # Saving refuses settings that loading accepts.
    for leftover in job.out.glob(".model.*"):  # From a worker that was killed here.
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        with replacing(job.out / "model") as folder:
            model.save_pretrained(folder)
            for weights_file in folder.glob("*.safetensors"):  # safetensors makes its files private.
                shutil.copymode(folder / "config.json", weights_file)
            shutil.copytree(job.companions, folder, dirs_exist_ok=True)
    except (OSError, SafetensorError) as error:
        return f"The model could not be saved to {job.out / 'model'}: {one_line(error)}."
    return None
