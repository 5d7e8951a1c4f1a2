"""The usual answer to a failure: torchrun ends every rank, and all start again from the newest checkpoint.

It is run as: torchrun ... -m benchmarks.restarting FOLDER CHECKPOINT_EVERY. FOLDER holds plan.json.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch.distributed as dist

from trainer import Trainer, load_plan
from trainer.data.order import random_batches
from trainer.models.source import find_model


def main(folder: Path, checkpoint_every: int) -> None:
    plan, rank = load_plan(folder / "plan.json"), int(os.environ["RANK"])
    source = find_model(plan.model)
    while (folder / "broken").exists():  # The imports are done by the time of the repair.
        time.sleep(0.01)
    store = dist.FileStore(str(folder / f"store-{os.environ['TORCHELASTIC_RESTART_COUNT']}"), plan.world_size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=plan.world_size)
    (folder / f"pid-{rank}").write_text(str(os.getpid()))
    with Trainer(source, plan) as trainer, (folder / "metrics.jsonl").open("a", buffering=1) as log:
        trainer.load_checkpoint(folder / "checkpoints")
        for ids in random_batches(source.shape.vocabulary, plan.global_batch, plan.seq_len, 0, trainer.steps):
            trainer.step({"input_ids": ids})
            if rank == 0:
                log.write(json.dumps({"step": trainer.steps}) + "\n")
            if trainer.steps % checkpoint_every == 0:
                trainer.save_checkpoint(folder / "checkpoints")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
