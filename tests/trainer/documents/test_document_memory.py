"""A document that no rank could hold trains among short ones."""

import random

from profiles.memory import step_peak_bytes
from tests.tiny import make_model
from tests.trainer.documents.alone import packed, random_documents
from trainer import Plan, Trainer

LONG, RANKS = 4096, 5


def peaks(worker):
    """Returns a rank's peak with the long document placed, and with a quarter of it on each rank."""
    model = make_model(
        max_position_embeddings=LONG,
        hidden_size=64,
        num_attention_heads=8,
        num_key_value_heads=2,
        intermediate_size=224,
    )
    rng, found = random.Random(0), []
    batches = (
        packed(random_documents(rng, [40, LONG, 30, 50])),
        packed(random_documents(rng, [LONG // 4] * RANKS), RANKS),
    )
    for batch, tokens in zip(batches, (LONG // 2, None), strict=True):
        with Trainer(model, Plan(world_size=RANKS, batch_tokens=tokens)) as trainer:
            found.append(step_peak_bytes(2**40, trainer._engine, lambda batch=batch: trainer.step(batch)))
    return found


def test_a_document_four_times_as_long_as_a_rank_allows(supervisor, tmp_path):
    found = supervisor.call(peaks, world_size=RANKS, device_type="cpu", log=tmp_path / "log", silence_s=300)
    assert all(placed <= quarter for placed, quarter in found), found
