"""Runs a user's joint on a few real cells, to learn whether calling it on tiles would change anything.

That is so if it mixes cells, depends on their place, changes its own state or keeps what it computed. A trial
leaves no trace: the joint's attributes and buffers, and the random generators, are put back.
"""

import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .._ops.dispatch import autocast_dtype
from .._tiled import sharding
from .._tiled.state import Snapshot, agree, tolerance

Call = Callable[[Tensor, Tensor], Tensor]
"""Takes (B, T, 1, H1) from the encoder and (B, 1, U+1, H2) from the predictor to logits (B, T, U+1, V)."""

_KEEPS = "keeps what it computes"
_MIXES = "does not compute each cell from its own frame and prediction alone"
_TO_THE_HOST = "item", "tolist", "numpy", "__float__", "__array__"


class _Follower(TorchFunctionMode):
    """Notes each tensor that is computed from the inputs, without keeping it alive. It turns dropout off."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.dependent = weakref.WeakValueDictionary({id(t): t for t in inputs})
        self.reads_values = False
        self.dropped_rows: list[int] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.dropout:
            if kwargs["training"] and kwargs["p"] > 0:
                self.dropped_rows.append(args[0].shape[:-1].numel())
            return args[0]
        result = func(*args, **(kwargs or {}))
        given = {id(t) for t in tree_leaves((args, kwargs))}
        if any(key in self.dependent for key in given):
            name = getattr(func, "__name__", "")
            self.reads_values |= name in _TO_THE_HOST
            writes = (
                name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and name[0] != "_")
            )
            # A function such as weight.to(x) may return its other argument as it is.
            outputs = [args[0]] if writes and args else [t for t in tree_leaves(result) if id(t) not in given]
            self.dependent.update({id(t): t for t in outputs if isinstance(t, Tensor)})
        return result

    def take_back(self) -> None:
        """Removes the trial's tensors from the lists that they were appended to."""
        left = tuple(self.dependent.values())
        for holder in gc.get_referrers(*left) if left else ():
            if type(holder) is list:
                holder[:] = [item for item in holder if id(item) not in self.dependent]


class Outcome(NamedTuple):
    logits: Tensor | None
    """None if the call failed."""
    keeps: bool
    changed: str | None
    """A buffer or an attribute that the call changed."""
    dropped_rows: list[int]
    """The rows of each tensor that dropout was applied to."""


def run(function: Callable[..., Tensor], modules: Sequence[Module], *inputs: Tensor) -> Outcome:
    """Calls the function once, without dropout. `modules` is all that it is known to use."""
    snapshot = Snapshot(modules, inputs[0].device)
    copies = [t.detach().clone().requires_grad_(torch.is_grad_enabled()).clone() for t in inputs]
    follower = _Follower(copies)
    try:
        # These hooks keep the trial out of a checkpoint around the caller.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t), follower:
            result: Tensor | None = function(*copies)
        logits = result.detach().clone() if isinstance(result, Tensor) else None
    except Exception:  # it may need the whole batch, and any other error will come again with that
        logits = None
    result = None
    del copies
    outcome = Outcome(
        logits, bool(follower.dependent) or follower.reads_values, snapshot.changed(), follower.dropped_rows
    )
    snapshot.restore()
    follower.take_back()
    return outcome


def first_cell(
    call: Call, modules: Sequence[Module], encoder_out: Tensor, predictor_out: Tensor
) -> Tensor | None:
    """The logits (V) of one cell, without dropout."""
    logits = run(call, modules, encoder_out[:1, :1, None], predictor_out[:1, None, :1]).logits
    return None if logits is None else logits.flatten()


def _strips(encoder_out: Tensor, predictor_out: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Blocks of cells that run through all the utterances, all the frames and all the columns.

    One place along each block's long side holds NaN. That reaches any cell that depends on it, even through
    a weight that starts from zero.
    """
    e, p = (t.detach().nan_to_num(0, 0, 0) for t in (encoder_out[:, :, None], predictor_out[:, None]))
    e = e.expand(len(p), -1, -1, -1)
    blocks = (e[:, :2], p[:, :, :2]), (e[:1], p[:1, :, :2]), (e[:1, :2], p[:1])
    strips = [(frames.clone(), columns.clone()) for frames, columns in blocks]
    for axis, strip in enumerate(strips):
        for t in strip:
            if t.shape[axis] > 1:
                t.select(axis, (t.shape[axis] - 1) // 2).fill_(torch.nan)
    return strips


def _as_rows(strip: tuple[Tensor, Tensor]) -> list[Tensor]:
    """A block's cells as utterances of one frame and one column, which is how a tile holds them."""
    shape = *strip[0].shape[:2], strip[1].shape[2]
    return [t.expand(*shape, -1).flatten(0, 2)[:, None, None] for t in strip]


def _obstacle(
    call: Call, modules: Sequence[Module], encoder_out: Tensor, predictor_out: Tensor
) -> str | None:
    strips = _strips(encoder_out, predictor_out)
    rows = [torch.cat(side) for side in zip(*map(_as_rows, strips), strict=True)]
    clean = ~(rows[0].isnan().any(-1) | rows[1].isnan().any(-1)).flatten()
    on_blocks = [run(call, modules, *strip) for strip in strips]
    on_rows = run(call, modules, *(side[clean] for side in rows))

    if any(outcome.keeps for outcome in (*on_blocks, on_rows)):
        return _KEEPS
    if on_rows.changed:
        return f"changes {on_rows.changed} at each call"
    want = on_rows.logits
    if want is None or want.shape[:-1] != (int(clean.sum()), 1, 1):
        return _MIXES
    got = []
    for (frames, columns), outcome in zip(strips, on_blocks, strict=True):
        shape = *frames.shape[:2], columns.shape[2], want.shape[3]
        if outcome.logits is None or outcome.logits.shape != shape or want.isnan().any():
            return _MIXES
        if any(count % outcome.logits.shape[:3].numel() for count in outcome.dropped_rows):
            return "draws a dropout mask that several cells share"
        got.append(outcome.logits.flatten(0, 2))
    # Other shapes take other kernels, whose roundings differ in every entry.
    within = 2 * tolerance([want.dtype, encoder_out.dtype, autocast_dtype(encoder_out) or want.dtype])
    return None if agree(torch.cat(got)[clean], want.flatten(0, 2), within).all() else _MIXES


def why_not_tiled(
    call: Call, modules: Sequence[Module], encoder_out: Tensor, predictor_out: Tensor
) -> str | None:
    """Completes "the joint ...", or is None if the joint may be called on tiles. All ranks get one answer."""
    if kind := sharding.forbids_tiles(modules):
        return f"is sharded by {kind}"
    groups = sharding.process_groups(modules)
    obstacle = _obstacle(call, modules, encoder_out, predictor_out)
    if sharding.max_over_ranks(int(obstacle is not None), groups, encoder_out.device):
        return obstacle or "cannot be tiled on another rank"
    return None
