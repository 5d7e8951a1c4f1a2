"""A user's loss of the labels' log-probabilities. R counts rows, and S a row's tokens.

By the chain rule, its gradient is that of a cross-entropy in which each token has a weight: minus the loss's slope at
its log-probability. So the function only ever sees that small tensor, and the usual backward does the rest.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from trainer.batch import Batch
from trainer.comm.groups import ProcessGroups
from trainer.comm.world import upload
from trainer.errors import InputError
from trainer.models.weights import seed_device

LossFunction = Callable[[Tensor], Tensor]
ALIKE = 1e-3  # Between the ranks' slopes, relative. A kernel's order of summation may differ from rank to rank.


def log_probs(comm: ProcessGroups, losses_RS: Tensor) -> Tensor:
    """Sums the ranks' shares of the tokens' losses. A row's last token has no label."""
    return -comm.total(losses_RS)[:, :-1]


class Weigher(ABC):
    share: Tensor  # This rank's share of the loss, once it has made the weights.

    @abstractmethod
    def weights(self, losses_RS: Tensor) -> Tensor:
        """Takes this rank's share of each token's score, and returns each token's weight in the cross-entropy.

        Every rank calls it at the same place.
        """


class OwnLoss(Weigher):
    def __init__(self, function: LossFunction, whole: Batch, comm: ProcessGroups, seed: int) -> None:
        self._function, self._whole, self._comm, self._seed = function, whole, comm, seed
        self.differs = False  # Whether its function disagrees with the other ranks'.

    def weights(self, losses_RS: Tensor) -> Tensor:
        given, ranks = log_probs(self._comm, losses_RS).requires_grad_(), dist.get_world_size()
        seed_device(given.device, self._seed)  # If the function draws random numbers, all ranks draw the same.
        loss = self._function(given.clone())  # It may work in place.
        if not (isinstance(loss, Tensor) and loss.numel() == 1):
            found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise InputError(f"loss returned {found}. It must return a tensor with one element.")
        if loss.requires_grad:
            loss.backward()
        if given.grad is None:
            raise InputError("What loss returned has no gradient with respect to its argument. Do not detach that.")
        ignored_RS = upload(~self._whole.scored, given.device)
        weights_RS = pad(-given.grad, (0, 1)).masked_fill_(ignored_RS, 0)
        self.share = loss.detach().reshape(()).to(given.device, torch.float64) / ranks
        if ranks == 1:
            return weights_RS
        mean_RS = self._comm.total(weights_RS / ranks)
        self.differs = bool((weights_RS - mean_RS).norm() > ALIKE * mean_RS.norm())
        return mean_RS
