"""Brings a rank the rows of split documents that a mixer wants, under autograd. W is a row's width."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from trainer.comm.groups import Pending, ProcessGroups
from trainer.comm.route import launch
from trainer.comm.world import upload
from trainer.layout.documents.fetching import Fetch


class Fetcher:
    """Only ranks that have pieces of one document exchange anything, unless `everyone` of `ranks` takes part."""

    def __init__(self, fetch: Fetch, comm: ProcessGroups, ranks: range, everyone: bool, device: torch.device) -> None:
        self.wants, self._fetch, self._comm, self._ranks, self._everyone = fetch.wants, fetch, comm, ranks, everyone
        self._sent, self._picked = (upload(torch.from_numpy(rows), device) for rows in (fetch.sent, fetch.picked))
        self.idle = not (everyone or fetch.wants or fetch.sends)

    def _start(self, sends: dict[int, int], receives: dict[int, int], rows: Tensor) -> Pending:
        if not self._everyone:
            return self._comm.start_among(rows, self._ranks, sends, receives)
        counts = ([each.get(rank, 0) for rank in self._ranks] for each in (sends, receives))
        return self._comm.start_all_to_all(rows, self._ranks, next(counts), next(counts))

    def _launch(self, sends: dict[int, int], receives: dict[int, int], rows: Tensor) -> Callable[[], Tensor]:
        arrive = launch(partial(self._start, sends, receives), partial(self._start, receives, sends), rows)
        return lambda: arrive()[0]

    def bring(self, own_RW: Tensor) -> Callable[[], Tensor]:
        """Starts the exchange. The result waits for it, and gives the wants' rows end to end.

        What follows must use that tensor even if it is empty, or the peers would wait for this rank's backward.
        """
        arrive = self._launch(self._fetch.sends, self._fetch.receives, own_RW.index_select(0, self._sent))
        return lambda: torch.cat([own_RW, arrive()]).index_select(0, self._picked)

    def give_back(self, results_RW: Tensor, own_rows: int) -> Tensor:
        """Sends a result for each wanted row to that row's holder. Rows that no rank wanted get zeros."""
        arrived = sum(self._fetch.receives.values())
        both_RW = results_RW.new_zeros(own_rows + arrived, results_RW.shape[1]).index_copy(0, self._picked, results_RW)
        own_RW, leaving_RW = both_RW.split([own_rows, arrived])
        arrive = self._launch(self._fetch.receives, self._fetch.sends, leaving_RW)
        return own_RW.index_copy(0, self._sent, arrive())
