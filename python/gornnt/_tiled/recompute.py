"""Checkpointing that does not trust the second call.

A tile's activations are dropped after forward, and backward calls the joiner again to get them back. If the
joiner has changed in between, they are those of another function, and the gradient would be wrong. So forward
keeps a sample of each tensor that autograd saves, and backward compares. Comparing the logits alone would not
do: two adapters that start from zero give the same logits and different gradients.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .state import Modes, RandomState, agree, tolerance

_SAMPLE = 256  # entries of each saved tensor
_STRIDE = 2_654_435_761  # a prime, so that the sample falls in every row and column alike
# Integers are left out, since some kernels save a workspace or a seed that they never wrote.
_SAMPLED_TYPES = torch.bool, torch.float16, torch.bfloat16, torch.float32, torch.float64

_CHANGED = (
    "the joiner has changed since forward: backward called it again and got other values, so the gradient "
    "would be wrong. The usual causes are a lambda that reads a loop's variable (bind it with "
    "functools.partial), an adapter or a train() or eval() mode that was switched, functional_call, a "
    "parameter or buffer that was updated, as spectral norm does at each call, and random numbers from NumPy "
    "or a Generator of its own. Run backward before the change, or store the logits and call rnnt_loss"
)


class _Evidence(NamedTuple):
    """What one call saved for backward, in brief."""

    kinds: list[tuple[torch.Size, torch.dtype]]
    samples: Tensor
    """(sampled tensors, _SAMPLE)."""
    peaks: Tensor
    """Each row's largest logit, which shows a change in so few cells that the samples miss it."""

    def matches(self, before: "_Evidence") -> bool:
        if self.kinds != before.kinds:
            return False
        within = tolerance([dtype for _, dtype in self.kinds if dtype in _SAMPLED_TYPES])
        return bool(
            agree(self.samples, before.samples, within).all() & agree(self.peaks, before.peaks, within)
        )


class Activations:
    """The saved tensors of one tile. All the tiles of a loss share it, so that they keep to one budget."""

    def __init__(self) -> None:
        self.owner: object = None
        self.tensors: dict[int, Tensor] = {}


class Recomputed:
    """One call of a function that returns a tile's logits and its link, and that backward repeats."""

    def __init__(
        self, function: Callable[[], tuple[Tensor, Tensor]], like: Tensor, held: Activations
    ) -> None:
        self._function, self._held, self._device = function, held, like.device
        self._random, self._modes, self._name = RandomState(like.device), Modes(like), object()

    def forward(self) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Also returns what the call saved, which is not kept."""
        logits, link, self._evidence = self._call()
        saved, self._held.tensors = list(self._held.tensors.values()), {}
        return logits, link, saved

    def _call(self) -> tuple[Tensor, Tensor, _Evidence]:
        held, device = self._held, self._device
        held.owner, held.tensors = self._name, {}
        kinds: list[tuple[torch.Size, torch.dtype]] = []
        places = torch.arange(_SAMPLE, device=device) * _STRIDE
        samples = [places.new_zeros(_SAMPLE, dtype=torch.float64)]

        def pack(t: Tensor) -> int:
            t = held.tensors[len(kinds)] = t.detach()
            kinds.append((t.shape, t.dtype))
            # This cannot wait until the call has ended, since FSDP then frees its weights.
            if type(t) is Tensor and t.layout == torch.strided and t.dtype in _SAMPLED_TYPES and t.numel():
                samples.append(t.take(places.to(t.device) % t.numel()).to(device, torch.float64))
            return len(kinds) - 1

        with self._modes.entered(), torch.autograd.graph.saved_tensors_hooks(pack, self._unpack):
            logits, link = self._function()
        evidence = _Evidence(kinds, torch.stack(samples), logits.amax(1))
        samples.clear()  # the graph keeps pack alive
        return logits, link, evidence

    def _unpack(self, index: int) -> Tensor:
        held = self._held
        if held.owner is not self._name or index not in held.tensors:
            with self._random.replayed():
                evidence = self._call()[2]
            if not evidence.matches(self._evidence):
                held.tensors = {}
                raise RuntimeError(_CHANGED)
        return held.tensors.pop(index)
