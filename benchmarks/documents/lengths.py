"""Documents whose lengths are those of a real long-context corpus."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

VARIABLE = "DOCUMENT_LENGTHS"
SOURCE = "exps/dist_attn/benchmark/datasets/default/doc_length_distribution.csv of github.com/SandAI-org/MagiAttention"
CONTEXT = 2**17
Packed = dict[str, Tensor]


def real_lengths(count: int, scale: int, seed: int) -> np.ndarray:
    """Draws lengths of up to 128K tokens from the table that DOCUMENT_LENGTHS names, and divides them by `scale`."""
    if not Path(path := os.environ.get(VARIABLE, "")).is_file():
        raise SystemExit(f"Set {VARIABLE} to a copy of {SOURCE}.")
    table, rng = pd.read_csv(path), np.random.default_rng(seed)
    ends = table["range"].str.extract(r"(\d+), (\d+)").astype(int).to_numpy()
    low, high = ends[rng.choice(len(ends), count, p=table["number"] / table["number"].sum())].T
    return np.maximum(np.minimum(rng.integers(low, high + 1), CONTEXT) // scale, 2)


def full_rows(lengths: np.ndarray, rows: int, seq_len: int) -> list[list[list[int]]]:
    """Packs the documents by first fit into steps of full rows, so that no contender has padding to compute.

    A row's last document is cut to fit, and a document that fits no row waits for the next step.
    """
    steps, waiting = [], lengths.tolist()[::-1]
    while sum(waiting) > 4 * rows * seq_len:
        step, later = [list[int]() for _ in range(rows)], []
        while (most := max(free := [seq_len - sum(row) for row in step])) > 0:
            if (length := waiting.pop()) > most > seq_len // 64:
                later.append(length)
            else:
                row = next(row for row, room in enumerate(free) if room >= min(length, most))
                step[row].append(min(length, most))
        steps.append(step)
        waiting += later[::-1]
    return steps


def packed(step: list[list[int]], vocabulary: int, seed: int) -> Packed:
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in step])
    ids = torch.randint(vocabulary, positions.shape, generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "labels": ids.masked_fill(positions == 0, -100), "position_ids": positions}
