"""Calls a joiner on tiles of a batch's cells, and ties each tile to the costs. _tiled.py has the method."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from .._binding.forms import Indices
from .._ops import dispatch
from . import summary
from .summary import Vocabulary

Joiner = Callable[[Tensor, Tensor], Tensor]

# An unusual size, by which a tensor with a row for each cell can be told from a weight.
_FIRST_TILE = 23


def _without_cast_cache(like: Tensor) -> AbstractContextManager[Any]:
    """With autocast's cache, the tiles' gradients of a weight would be summed in 16 bits."""
    dtype = dispatch.autocast_dtype(like)
    return nullcontext() if dtype is None else torch.autocast(like.device.type, dtype, cache_enabled=False)


def _sharding_groups(joiner: Joiner) -> list[Any]:
    """The process groups over which FSDP shards the joiner or its parts, as units of their own.

    Each call of such a joiner is a collective, so every rank must make the same number of calls.
    """
    for part in joiner.modules() if isinstance(joiner, torch.nn.Module) else ():
        kinds = {kind.__name__ for kind in type(part).__mro__}  # importing these takes a second
        if "FullyShardedDataParallel" in kinds:
            raise RuntimeError(
                "the joiner is called on each tile, so FullyShardedDataParallel cannot wrap it or its "
                "parts: wrap the module that computes the loss, or use fully_shard"
            )
        if "FSDPModule" in kinds:
            cast(Any, part).reshard()
            for parameter in part.parameters():
                if hasattr(parameter, "device_mesh"):
                    mesh = parameter.device_mesh
                    return [mesh.get_group(dimension) for dimension in range(mesh.ndim)]
    return []


def _max_over_ranks(count: int, groups: list[Any], device: torch.device) -> int:
    for group in groups:
        counts = torch.tensor(count, device=device)
        torch.distributed.all_reduce(counts, torch.distributed.ReduceOp.MAX, group)
        count = int(counts)
    return count


class Cells:
    """The valid cells of a batch, each numbered by its place in the padded (B, T, U+1)."""

    def __init__(self, shape: tuple[int, ...], indices: Indices) -> None:
        targets, frames, labels, _, ranges = cast(Sequence[Tensor], indices)
        self.shape = _, max_frames, columns = shape
        # The library refuses a bad length later. Here it must only stay in bounds.
        frames, self.label_counts = frames.clamp(1, max_frames), labels.clamp(0, columns - 1)
        self.counts = frames.long() * (self.label_counts + 1)
        t, u = torch.arange(max_frames, device=targets.device), torch.arange(columns, device=targets.device)
        self.valid = (t < frames[:, None])[:, :, None] & (u <= self.label_counts[:, None])[:, None]
        self.targets = functional.pad(targets.long(), (0, columns - targets.shape[1]))
        self.has_label = u < self.label_counts.clamp(max=targets.shape[1])[:, None]
        if ranges is not None:
            self.valid &= (u >= ranges[..., :1]) & (u <= ranges[..., -1:])
            self.counts = self.valid.sum((1, 2))
            self.valid[:, 0, 0] = True  # so that there is a tile, however bad the ranges
            self._ranges = ranges.long().clamp(0, columns - 1)[..., None]

    def within_ranges(self, rows: Tensor) -> Tensor:
        """From (B, T, U+1, N) to (B, T, S, N)."""
        return rows.take_along_dim(self._ranges, 2)

    def from_ranges(self, grad: Tensor) -> Tensor:
        """The way back. A column that was clamped has no gradient, so the order of the sums cannot matter."""
        whole = grad.new_zeros(*self.shape, grad.shape[3])
        return whole.scatter_add_(2, self._ranges.expand_as(grad), grad)

    def utterances(self, cells: Tensor) -> Tensor:
        return cells // (self.shape[1] * self.shape[2])

    def frames(self, cells: Tensor) -> Tensor:
        """Rows of the flattened (B, T)."""
        return cells // self.shape[2]

    def columns(self, cells: Tensor) -> Tensor:
        """Rows of the flattened (B, U+1)."""
        return self.utterances(cells) * self.shape[2] + cells % self.shape[2]

    def bad_labels(self, v: Vocabulary, validate: bool) -> Tensor:
        """(B, U+1). The library cannot find these, since it sees the summaries' vocabulary."""
        is_blank = (self.targets >= v.first_blank) & (self.targets <= v.blank)
        bad = self.has_label & (is_blank | (self.targets < 0) | (self.targets >= v.tokens))
        if validate and bad.any():
            b, u = bad.nonzero()[0].tolist()
            why = "which is a blank" if is_blank[b, u] else f"outside the vocabulary of {v.tokens}"
            raise RuntimeError(f"targets[{b}, {u}] is {int(self.targets[b, u])}, {why}")
        return bad


class Gradient:
    """What the tiles' backward needs. It is filled in after their forward has run."""

    summaries: Tensor
    """(B x T x (U+1), entries): the gradient of each utterance's cost, before any clamp."""
    labels: Tensor
    """(B x (U+1))."""
    vocabulary: Vocabulary

    def __init__(self, cells: Cells, clamp: float) -> None:
        self.cells, self.clamp = cells, clamp


class _Attach(torch.autograd.Function):
    """Returns a tile's link: (B) zeros to be added to the costs, through which its logits get a gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, tile: Tensor, gradient: Gradient) -> Tensor:
        ctx.save_for_backward(logits)
        ctx.tile, ctx.gradient = tile, gradient
        return logits.new_zeros(
            gradient.cells.shape[0], dtype=torch.promote_types(logits.dtype, torch.float32)
        )

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "the tiled loss cannot be differentiated twice, so it refuses create_graph=True"
            )
        (logits,), tile, g = ctx.saved_tensors, ctx.tile, ctx.gradient
        labels = g.labels[g.cells.columns(tile)]
        grad = summary.expand_gradient(g.summaries[tile], logits, labels, g.vocabulary, g.clamp)
        return grad.mul_(upstream[g.cells.utterances(tile), None]).to(logits.dtype), None, None


class Tiles:
    """Calls the joiner on tiles."""

    def __init__(
        self, joiner: Joiner, encoder_out: Tensor, predictor_out: Tensor, gradient: Gradient, budget: int
    ) -> None:
        self.joiner, self.gradient, self.budget = joiner, gradient, budget
        self.dtypes = encoder_out.dtype, predictor_out.dtype
        # Wide, so that the tiles' gradients are summed in float32.
        self.encoder, self.predictor = (
            t.flatten(0, 1).to(torch.promote_types(t.dtype, torch.float32))
            for t in (encoder_out, predictor_out)
        )
        self.groups = _sharding_groups(joiner)
        self.size = self.width = 0  # a tile's cells and V, which the first tile tells

    def _call(self, encoder: Tensor, predictor: Tensor, tile: Tensor) -> tuple[Tensor, Tensor]:
        cells = self.gradient.cells
        # Unlike indexing, embedding sums its gradient in a fixed order.
        logits = self.joiner(
            functional.embedding(cells.frames(tile), encoder).to(self.dtypes[0]),
            functional.embedding(cells.columns(tile), predictor).to(self.dtypes[1]),
        )
        self._check(logits, tile)
        return logits.detach(), _Attach.apply(logits, tile, self.gradient)  # type: ignore[no-untyped-call]

    def _check(self, logits: object, tile: Tensor) -> None:
        if not isinstance(logits, Tensor):
            raise TypeError(f"the joiner returned a {type(logits).__name__}, but must return a tensor")
        rows = len(tile)
        if logits.dim() != 2 or logits.shape != (rows, self.width or logits.shape[1]):
            raise RuntimeError(
                f"the joiner returned shape {tuple(logits.shape)} for {rows} rows, but must return "
                f"({rows}, {self.width or 'V'})"
            )
        if not logits.is_floating_point() or logits.device != tile.device:
            raise RuntimeError(
                f"the joiner returned {logits.dtype} on {logits.device}, but must return floating-point "
                f"logits on {tile.device}"
            )

    def _first(self, tile: Tensor) -> tuple[Tensor, Tensor]:
        """Calls the joiner on a few cells, which tell V and how many cells fit the budget."""
        saved: dict[int, int] = {}

        def count(t: Tensor) -> Tensor:
            if type(t) is Tensor and t.layout == torch.strided and t.shape[:1] == tile.shape:
                saved[t.data_ptr()] = t.nbytes
            return t.detach()

        with torch.autograd.graph.saved_tensors_hooks(count, lambda t: t):
            logits, link = self._call(self.encoder, self.predictor, tile)
        self.width, wide = logits.shape[1], max(logits.itemsize, 4)
        # Backward holds what the joiner saves and its gradient, the gathered rows and theirs, and up to
        # three wide arrays like the logits.
        inputs = self.encoder.shape[1] + self.predictor.shape[1]
        row = 2 * sum(saved.values()) // len(tile) + wide * (2 * inputs + 3 * self.width)
        self.size = max(self.budget // max(row, 1), 1)
        return logits, link

    def _run(self, tile: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        with _without_cast_cache(tile):
            if not self.size:
                logits, link = self._first(tile)
            elif torch.is_grad_enabled():
                logits, link = checkpoint(self._call, self.encoder, self.predictor, tile, use_reentrant=False)
            else:
                logits, link = self._call(self.encoder, self.predictor, tile)
        return tile, logits, link

    def __call__(self, mask: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yields the cells, the detached logits and the link of each tile of the cells in mask."""
        cells = mask.flatten().nonzero()[:, 0]
        any_cell = cells[:1]
        if not self.size:
            yield self._run(cells[:_FIRST_TILE])
            cells = cells[_FIRST_TILE:]
        starts = range(0, len(cells), self.size)
        calls = _max_over_ranks(len(starts), self.groups, cells.device)
        for start in starts:
            yield self._run(cells[start : start + self.size])
        for _ in range(len(starts), calls):  # only to keep step with the other ranks
            _, logits, link = self._run(any_cell)
            yield any_cell[:0], logits[:0], link * 0
