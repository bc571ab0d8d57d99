"""The cells of an additive joiner whose normaliser a GEMM cannot give, even in float64.

The GEMM sums a[v] l[v], for the softmaxes a and l of a row of am and a row of lm. Once the rows are some 660
nats apart, every term underflows. Such a cell's row of logits is formed here, from the log-probabilities.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_MAX_LOGITS = 2**22  # that are formed at a time


class FarCells(NamedTuple):
    places: Tensor
    """(N, 3): each cell's utterance, frame and column."""
    log_am: Tensor
    log_lm: Tensor

    def _pieces(self) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        for places in torch.split(self.places, max(_MAX_LOGITS // self.log_am.shape[2], 1)):
            b, t, u = places.unbind(1)
            yield b, t, u, self.log_am[b, t].add_(self.log_lm[b, u])

    def correct(self, log_sums: Tensor) -> None:
        """A cell whose logits are all -inf keeps its finite stand-in, so that its scores are -inf."""
        for b, t, u, logits in self._pieces():
            exact = logits.logsumexp(1)
            log_sums[b, t, u] = exact.where(exact != -torch.inf, log_sums[b, t, u])

    def take(self, weights: Tensor) -> Tensor:
        """Returns these cells' weights, (N), and leaves zeros in their place for the GEMM."""
        b, t, u = self.places.unbind(1)
        taken = weights[b, t, u]
        weights[b, t, u] = 0
        return taken

    def add_softmaxes(self, weights: Tensor, am_grad: Tensor, lm_grad: Tensor) -> None:
        """Adds each cell's softmax, which is its normaliser's gradient, to its two rows with a weight."""
        done = 0
        for b, t, u, logits in self._pieces():
            rows = logits.softmax(1).nan_to_num_(0).mul_(weights[done : done + len(b), None])
            am_grad.index_put_((b, t), rows, accumulate=True)
            lm_grad.index_put_((b, u), rows, accumulate=True)
            done += len(b)
