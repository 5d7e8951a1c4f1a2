"""Says whether a checkpoint's weights compute the same under a model's config as under the one that saved them."""

import json

from trainer.models.identity import config_differences

FIXED_ROPES = ("default", "linear", "llama3")  # Their frequencies do not depend on max_position_embeddings.


def compare_configs(there: dict[str, str], here: dict[str, str]) -> tuple[list[str], list[str]]:
    """Returns the differences that change the model's logits, and those that change only its training or generation."""
    others, adjusted = config_differences(there, here)
    if all(json.loads(value) in FIXED_ROPES for key, value in here.items() if key.endswith("rope_type")):
        return others, adjusted
    lengths = [difference for difference in adjusted if difference.startswith("max_position_embeddings ")]
    return others + lengths, [difference for difference in adjusted if difference not in lengths]
