"""A run's final weights, as from_pretrained loads them."""

import shutil

from safetensors import SafetensorError
from torch import Tensor
from transformers import GenerationConfig

from trainer.errors import one_line
from trainer.files import replacing
from trainer.run.companions import Companions
from trainer.run.prepare import TrainingJob


def save_model(job: TrainingJob, weights: dict[str, Tensor], companions: Companions) -> str | None:
    """Returns what went wrong, if anything."""
    model = job.source.skeleton()
    model.load_state_dict(weights, assign=True)
    model.tie_weights()
    model.generation_config = GenerationConfig()  # Saving refuses settings that loading accepts.
    try:
        job.lease.require_in_place()
        with replacing(job.out / "model") as folder:
            model.save_pretrained(folder)
            for weights_file in folder.glob("*.safetensors"):  # safetensors makes its files private.
                shutil.copymode(folder / "config.json", weights_file)
            for name, content in companions.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
    except (OSError, SafetensorError) as error:
        return f"The model could not be saved to {job.out / 'model'}: {one_line(error)}."
    return None
