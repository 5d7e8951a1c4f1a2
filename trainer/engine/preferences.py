"""DPO's loss, for a batch whose examples are pairs (P) of a chosen and a rejected answer."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from trainer.batch import Batch
from trainer.comm.groups import ProcessGroups
from trainer.comm.world import upload
from trainer.engine.own_loss import Weigher


def log_ratios(batch: Batch, losses_RS: Tensor) -> Tensor:
    """Returns each chosen answer's log-probability less the rejected one's, from the tokens' cross-entropies."""
    edges = pad(batch.starts.flatten().nonzero()[:, 0], (0, 1), value=batch.ids.numel())
    before = pad(losses_RS.flatten().cumsum(0, dtype=torch.float64), (1, 0))
    chosen_P, rejected_P = before[upload(edges, before.device)].diff().view(-1, 2).unbind(1)
    return rejected_P - chosen_P


def margins(batch: Batch, losses_RS: Tensor) -> Tensor:
    """Returns by how much each chosen answer's reward exceeds the rejected one's."""
    assert batch.pairs
    reference_P = upload(torch.from_numpy(batch.pairs.reference), losses_RS.device)
    return batch.pairs.beta * (log_ratios(batch, losses_RS) - reference_P)


class PairLoss(Weigher):
    """It makes the weights with no wait for the device."""

    def __init__(self, whole: Batch, comm: ProcessGroups) -> None:
        self._whole, self._comm = whole, comm
        self.figures: Tensor  # These are the rank's shares of the mean margin, and of the pairs with a positive one.

    def weights(self, losses_RS: Tensor) -> Tensor:
        whole, ranks = self._whole, dist.get_world_size()
        assert whole.pairs
        margins_P = margins(whole, self._comm.total(losses_RS))
        self.share = -logsigmoid(margins_P).mean() / ranks
        self.figures = torch.stack([margins_P.mean(), (margins_P > 0).double().mean()]) / ranks
        slopes_P = (torch.sigmoid(-margins_P) * whole.pairs.beta / len(margins_P)).float()
        examples_RS = upload(whole.starts.cumsum(1) - 1, slopes_P.device)
        return torch.stack([slopes_P, -slopes_P], 1).flatten()[examples_RS] * upload(whole.scored, slopes_P.device)
