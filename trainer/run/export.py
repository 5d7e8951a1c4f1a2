"""A run's final weights, as from_pretrained of transformers or of peft loads them."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig

from trainer.errors import one_line
from trainer.files import replacing
from trainer.models.from_peft import PREFIX
from trainer.models.source import ModelSource
from trainer.run.companions import Companions, add_companions
from trainer.run.prepare import TrainingJob


def save_model(job: TrainingJob, weights: dict[str, Tensor], companions: Companions) -> str | None:
    """Returns what went wrong, if anything."""
    try:
        job.lease.require_in_place()
        with replacing(job.result) as folder:
            (_write_adapter if job.source.lora else _write_model)(job.source, weights, folder)
            add_companions(folder, companions)
    except (OSError, SafetensorError) as error:
        return f"The model could not be saved to {job.result}: {one_line(error)}."
    return None


def _write_model(source: ModelSource, weights: dict[str, Tensor], folder: Path) -> None:
    model = source.skeleton()
    model.load_state_dict(weights, assign=True)
    model.tie_weights()
    model.generation_config = GenerationConfig()  # Saving refuses settings that loading accepts.
    model.save_pretrained(folder)


def _write_adapter(source: ModelSource, weights: dict[str, Tensor], folder: Path) -> None:
    """Its config is among the companions."""
    folder.mkdir()
    tensors = {f"{PREFIX}{name}.weight": weight for name, weight in weights.items()}
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
