"""The size of a step: so many rows of one length, or documents with about so many tokens in all."""

import math
from typing import NamedTuple

FEWEST_ROWS, LONGEST_ROW = 4, 1024  # These bound the rows that stand for a rank's share of the documents.


class StepSize(NamedTuple):
    global_batch: int | None
    seq_len: int  # With `batch_tokens`, this is the longest that a document may be.
    batch_tokens: int | None = None

    def in_rows(self, ranks: int, has_documents: bool = True) -> tuple[int, int]:
        """Returns the rows and their length, or else rows that stand for the documents in profiles and predictions.

        Documents are spread evenly over the ranks, as short rows would be. With no data, each is `seq_len` long.
        """
        if not self.batch_tokens:
            assert self.global_batch
            return self.global_batch, self.seq_len
        if not has_documents:
            return max(round(self.batch_tokens / self.seq_len), 1), self.seq_len
        rows = ranks * max(FEWEST_ROWS, math.ceil(self.batch_tokens / ranks / LONGEST_ROW))
        return rows, max(round(self.batch_tokens / rows), 2)

    @property
    def words(self) -> str:
        if self.batch_tokens:
            return f"about {self.batch_tokens:,} tokens a step, in documents of up to {self.seq_len:,}"
        return f"{self.global_batch:,} × {self.seq_len:,} tokens a step"
