"""The head's matmuls, for a shard of any number of rows (V; C counts tokens, and H is the hidden size).

cuBLAS's fast kernels need every row of a matrix to begin at a multiple of 16 bytes, and a vocabulary such as GPT-2's
50,257 would put all of the logits' rows off that. So the logits get up to seven more columns, of zeros. Only the last
few rows of the weight are copied and padded for that, and the others are multiplied where they lie.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from trainer.state.gradients import WeightGradients, add_product

ALIGNED_ROWS = 8


class AlignedHead:
    def __init__(self, weight_VH: Tensor, bias_V: Tensor | None) -> None:
        self._weight_VH, self._bias_V, rows = weight_VH, bias_V, len(weight_VH)
        body, self._columns = rows // ALIGNED_ROWS * ALIGNED_ROWS, -(-rows // ALIGNED_ROWS) * ALIGNED_ROWS
        # Each part's columns of the logits, and its matrix.
        self._parts = [(slice(0, body), weight_VH[:body])] if body else []
        if body < rows:
            self._parts.append((slice(body, self._columns), pad(weight_VH[body:], (0, 0, 0, self._columns - rows))))

    def logits(self, hidden_CH: Tensor) -> Tensor:
        logits_CV = hidden_CH.new_empty(len(hidden_CH), self._columns)
        if self._bias_V is not None:
            logits_CV.copy_(pad(self._bias_V, (0, self._columns - len(self._bias_V))))
        for columns, matrix in self._parts:
            logits_CV[:, columns].addmm_(hidden_CH, matrix.T, beta=int(self._bias_V is not None))
        return logits_CV

    def project_back(self, grad_CV: Tensor, out_CH: Tensor) -> Tensor:
        for index, (columns, matrix) in enumerate(self._parts):
            out_CH.addmm_(grad_CV[:, columns], matrix, beta=index)
        return out_CH

    def accumulate(self, weight_grads: WeightGradients, hidden_CH: Tensor, grad_CV: Tensor) -> None:
        rows = len(self._weight_VH)
        if self._bias_V is not None and self._bias_V.grad is not None:
            self._bias_V.grad += grad_CV[:, :rows].sum(0, dtype=torch.float32)
        if not self._weight_VH.requires_grad:
            return
        total_VH, first = weight_grads.target(self._weight_VH)
        for columns, matrix in self._parts:
            if columns.stop <= rows:
                add_product(total_VH[columns], grad_CV[:, columns].T, hidden_CH, first)
                continue
            add_product(padded := total_VH.new_empty(matrix.shape), grad_CV[:, columns].T, hidden_CH, overwrite=True)
            (total_VH[columns].copy_ if first else total_VH[columns].add_)(padded[: rows - columns.start])
