"""Calls a joiner on tiles of a batch's cells, and ties each tile to the costs. loss.py has the method."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from .._binding.forms import Indices
from .._ops import dispatch
from . import sharding, summary
from .recompute import Activations, Recomputed
from .state import Modes, RandomState, Snapshot, agree, tolerance
from .summary import Vocabulary

Joiner = Callable[[Tensor, Tensor], Tensor]

# An unusual size, by which a tensor with a row for each cell can be told from a weight.
_FIRST_TILE = 23

_HIDDEN_STATE = (
    "It has a state that each call changes, as spectral norm has in training, or it draws random numbers "
    "from NumPy or a Generator of its own and not from PyTorch's default generators"
)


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
        self.modules = list(joiner.modules()) if isinstance(joiner, torch.nn.Module) else []
        if kind := sharding.forbids_tiles(self.modules):
            raise RuntimeError(
                f"the joiner is called on each tile, so {kind} cannot shard it or its parts: wrap the module "
                "that computes the loss in FullyShardedDataParallel, or use fully_shard"
            )
        self.groups, self.activations = sharding.process_groups(self.modules), Activations()
        self.size = self.width = 0  # a tile's cells and V, which the first tile tells

    def _logits(self, tile: Tensor) -> Tensor:
        cells = self.gradient.cells
        # Unlike indexing, embedding sums its gradient in a fixed order.
        logits = self.joiner(
            functional.embedding(cells.frames(tile), self.encoder).to(self.dtypes[0]),
            functional.embedding(cells.columns(tile), self.predictor).to(self.dtypes[1]),
        )
        self._check(logits, tile)
        return logits

    def _attached(self, tile: Tensor) -> tuple[Tensor, Tensor]:
        logits = self._logits(tile)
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

    def _run(self, tile: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        """A tile's logits and link, and what the joiner saved for backward."""
        if torch.is_grad_enabled():
            return Recomputed(functools.partial(self._attached, tile), tile, self.activations).forward()
        with Modes(tile).entered():
            return *self._attached(tile), []

    def _first(self, tile: Tensor, other_cell: Tensor) -> tuple[Tensor, Tensor]:
        """Checks the joiner on a few cells, which also tell V and how many cells fit the budget."""
        random = RandomState(tile.device)
        logits, link, saved = self._run(tile)
        self.width, wide = logits.shape[1], max(logits.itemsize, 4)
        self._check_rows(tile, other_cell, logits, random)
        # Backward holds what the joiner saves and its gradient, the gathered rows and theirs, and up to
        # three wide arrays like the logits.
        by_row = (
            t for t in saved if type(t) is Tensor and t.layout == torch.strided and t.shape[:1] == tile.shape
        )
        saved_bytes = sum({t.data_ptr(): t.nbytes for t in by_row}.values())
        inputs = self.encoder.shape[1] + self.predictor.shape[1]
        row = 2 * saved_bytes // len(tile) + wide * (2 * inputs + 3 * self.width)
        self.size = max(self.budget // max(row, 1), 1)
        return logits, link

    def _check_rows(self, tile: Tensor, other_cell: Tensor, logits: Tensor, random: RandomState) -> None:
        """Calls the joiner again with every second cell replaced. The others must keep their logits."""
        within = tolerance([logits.dtype, *self.dtypes, dispatch.autocast_dtype(tile) or logits.dtype])

        def repeats(cells: Tensor) -> tuple[bool, str | None]:
            """Whether they do on every rank, and what the call changed in the joiner."""
            snapshot = Snapshot(self.modules, tile.device)
            random.restore()
            with Modes(tile).entered():
                again = self._logits(cells).detach()
            changed = snapshot.changed()
            snapshot.restore()
            differs = not agree(again[::2], logits[::2], within).all()
            return not sharding.max_over_ranks(int(differs), self.groups, tile.device), changed

        replaced = tile.clone()
        replaced[1::2] = other_cell
        if repeats(replaced)[0]:
            return
        is_repeatable, changed = repeats(tile)
        if is_repeatable:
            raise RuntimeError(
                "the joiner mixes rows, as batch norm does in training: a cell's logits depend on the other "
                "cells of its tile. Store the logits and call rnnt_loss"
            )
        if torch.is_grad_enabled():
            cause = f"It changes {changed} at each call" if changed else _HIDDEN_STATE
            raise RuntimeError(
                "the joiner gives other logits when it is called again on the same cells, so backward could "
                f"not compute its gradient. {cause}. Store the logits and call rnnt_loss"
            )

    def __call__(self, mask: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yields the cells, the detached logits and the link of each tile of the cells in mask."""
        cells = mask.flatten().nonzero()[:, 0]
        any_cell = cells[:1]
        if not self.size:
            yield cells[:_FIRST_TILE], *self._first(cells[:_FIRST_TILE], cells[-1])
            cells = cells[_FIRST_TILE:]
        starts = range(0, len(cells), self.size)
        calls = sharding.max_over_ranks(len(starts), self.groups, cells.device)
        for start in starts:
            tile = cells[start : start + self.size]
            yield tile, *self._run(tile)[:2]
        for _ in range(len(starts), calls):  # only to keep step with the other ranks
            logits, link = self._run(any_cell)[:2]
            yield any_cell[:0], logits[:0], link * 0
