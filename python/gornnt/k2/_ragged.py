"""The part of k2's ragged tensor that a recipe needs to pad its transcripts."""

import copy
import operator
from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor


class RaggedTensor:
    """Transcripts of different lengths, which ESPnet's pruned loss pads this way. It has only two methods.

    Args:
        data: A list of symbols for each utterance.
    """

    def __init__(self, data: Sequence[Sequence[int]]) -> None:
        try:
            self._rows = [[operator.index(symbol) for symbol in row] for row in data]
        except TypeError:
            raise TypeError("gornnt.k2.RaggedTensor takes only a list of lists of integers") from None
        self._device = torch.device("cpu")

    def to(self, device: torch.device | str) -> "RaggedTensor":
        """The same transcripts, on that device."""
        moved = copy.copy(self)
        moved._device = torch.device(device)
        return moved

    def pad(self, mode: str, padding_value: int) -> Tensor:
        """(B, S) in int32, S being the length of the longest transcript. ``mode`` must be "constant"."""
        if mode != "constant":
            raise ValueError(f'mode is {mode!r}, but gornnt.k2.RaggedTensor has only "constant"')
        width = max(map(len, self._rows), default=0)
        rows = [row + [padding_value] * (width - len(row)) for row in self._rows]
        return torch.tensor(rows, dtype=torch.int32, device=self._device).view(len(rows), width)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"gornnt.k2.RaggedTensor has only to and pad: for {name}, use k2's own")
