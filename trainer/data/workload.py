"""Measures the work that a corpus's rows give a model: how far attention reaches, and how many tokens get logits."""

from dataclasses import dataclass

import numpy as np

from trainer.data.batches import StepRows
from trainer.layout.documents.load import DocumentLoad, Lengths, mean_keys


@dataclass(frozen=True)
class Workload:
    """Each share is of all the places in a row, padding included, since the model runs on that too."""

    row_length: int
    documents: Lengths  # Attention runs over these.
    scored_share: float = 1.0
    filled_share: float = 1.0
    load: DocumentLoad | None = None  # It is set if the step is sized in tokens. Its rows then only stand for those.

    @classmethod
    def plain(cls, seq_len: int) -> "Workload":
        """Returns the workload of full rows that are one document each, as random tokens are."""
        return cls(seq_len, ((seq_len, 1),))

    @classmethod
    def of(cls, rows: StepRows, skips: bool) -> "Workload":
        """Measures these rows. Unless the model's attention `skips` other documents, it runs over whole rows."""
        length = rows.ids.shape[1]
        lengths, counts = np.unique(_document_lengths(rows) if skips else [length], return_counts=True)
        return cls(
            length,
            tuple(zip(lengths.tolist(), counts.tolist(), strict=True)),
            1.0 if rows.scored is None else float(rows.scored.mean()),
            1.0 if rows.padding is None else float(1 - rows.padding.mean()),
        )

    def mean_keys(self, window: int | None = None) -> float:
        """Returns the number of keys that a token sees on average, under causal attention with this window."""
        return mean_keys(self.documents, window)

    @property
    def attended_share(self) -> float:
        """This is attention's arithmetic, as a share of what it would be if each row were one document."""
        return self.mean_keys() / (self.row_length / 2)


def _document_lengths(rows: StepRows) -> np.ndarray:
    if rows.positions is None:
        return np.full(len(rows.ids), rows.ids.shape[1])
    return np.diff(np.flatnonzero(rows.positions == 0), append=rows.positions.size)


def most_typical(rows: StepRows, count: int) -> list[int]:
    """Picks up to `count` rows, in an order in which the first few always cost about what the average row does.

    A single row may be all prompt or all answer, and one long document or many short ones.
    """
    ones = np.ones(len(rows.ids))
    costs = np.stack([ones if each is None else 1.0 + each.sum(1) for each in (rows.scored, rows.positions)], 1)
    excess, total, chosen = costs / costs.mean(0) - 1, np.zeros(2), list[int]()
    for _ in range(min(count, len(excess))):
        errors = np.square(total + excess).sum(1)
        errors[chosen] = np.inf
        chosen.append(int(errors.argmin()))
        total += excess[chosen[-1]]
    return chosen
