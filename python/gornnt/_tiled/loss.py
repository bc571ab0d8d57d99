"""The loss of any joiner, which is called on tiles of cells so that the logits are never stored.

1. Each tile's logits are reduced to a summary of a few numbers a cell.
2. The library computes the costs and their gradient from the summaries, as it does from logits.
3. Backward computes a tile again, checks that it is the same, and expands the summaries' gradient to it.

Each tile is an ordinary part of the autograd graph, so hooks, closures and DistributedDataParallel work as
they do for any module. The graph must exist before backward, and the cells that matter are known only after
step 2. So forward calls the joiner once more on those cells, and drops the graph of step 1.
"""

from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.nn import functional
from typing_extensions import Unpack

from .._binding import native
from .._binding.forms import (
    JOINER,
    LOGITS,
    RANGES,
    TARGETS,
    WINDOWS,
    Indices,
    cell_shape,
    check_ranks,
    check_tensors,
    for_each_transcript,
    indices_of,
)
from .._ops import dispatch, operators
from .._options import OPTIONS, Options, TiledOptions, for_operators
from .._results import Report
from .._signatures import check_names, takes_options
from . import summary
from .state import RandomState
from .summary import Vocabulary
from .tiles import Cells, Gradient, Joiner, Tiles

_DEFAULT_BUDGETS = {"cpu": 64 << 20, "cuda": 1 << 30}


def _check_problem(shape: Sequence[int], like: Tensor, indices: Indices, o: Options) -> None:
    """Has the library check the options and the indices' shapes, as for logits of this shape."""
    if (ranges := indices[RANGES]) is not None:
        shape = *shape[:2], ranges.shape[2] if ranges.dim() == 3 else 1, shape[3]
    logits = like.new_empty((), dtype=torch.float32).expand(shape)
    native.workspace_size(native.Problem(LOGITS, [logits], indices, o).set_inputs([logits]))


def _check_arguments(encoder_out: Tensor, predictor_out: Tensor, indices: Indices, o: Options) -> None:
    inputs = encoder_out, predictor_out
    check_tensors(JOINER, inputs, indices)
    check_ranks(JOINER, inputs)
    dispatch.refuse_func_transforms()
    for name, t in zip(JOINER.names, inputs, strict=False):
        if not t.is_floating_point():
            raise RuntimeError(f"{name} has type {t.dtype}, but must be floating-point")
    if (len(predictor_out), predictor_out.device) != (len(encoder_out), encoder_out.device):
        raise RuntimeError(
            f"predictor_out has batch size {len(predictor_out)} on {predictor_out.device}, but encoder_out "
            f"has {len(encoder_out)} on {encoder_out.device}"
        )
    if dispatch.jit_is_tracing() or (encoder_out.is_cuda and torch.cuda.is_current_stream_capturing()):
        raise RuntimeError("the tiled loss cannot be captured in a graph: its tiles depend on the lengths")
    # V is not known until the joiner has run, so this checks with the fewest entries that a row can have.
    fewest = 2 + len(o.durations) + len(o.big_blank_durations)
    _check_problem((*cell_shape(JOINER, inputs, indices), fewest), encoder_out, indices, o._replace(blank=-1))
    if o.skip_threshold is not None and not 0 <= o.skip_threshold <= 1:
        raise RuntimeError(f"skip_threshold is {o.skip_threshold}: it must be from 0 to 1")
    if o.memory_budget < 0:
        raise RuntimeError(
            f"memory_budget is {o.memory_budget}: it must be a number of bytes, or 0 for the default"
        )


def _summarise(tiles: Tiles, indices: Indices, o: Options) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Step 1. Returns the summaries (B, T, U+1, entries), their targets, and the tiles' links."""
    g, cells = tiles.gradient, tiles.gradient.cells
    links: list[Tensor] = []
    for tile, logits, link in tiles(cells.valid):
        if not links:
            _check_problem((*cells.shape, tiles.width), logits, indices, o)
            g.vocabulary = Vocabulary.of(tiles.width, o)
            bad = cells.bad_labels(g.vocabulary, o.validate)
            g.labels = cells.targets.masked_fill(bad | ~cells.has_label, g.vocabulary.blank).flatten()
        rows = summary.summarise(logits, g.labels[cells.columns(tile)], g.vocabulary)
        if not links:
            summaries = rows.new_zeros(cells.valid.numel(), rows.shape[1])
        summaries[tile] = rows
        links.append(link)
    # Without validation, the library gives a NaN cost to an utterance with the label -1.
    targets = torch.where(bad, -1, summary.LABEL)
    targets = functional.pad(targets, (0, indices[TARGETS].shape[1] - targets.shape[1]))
    return summaries.view(*cells.shape, -1), targets, links


def fit_to_columns(indices: list[Any], columns: int) -> list[Any]:
    """With ranges the library takes U from the targets, which must then be no wider than the predictor."""
    return [
        t[:, : columns - 1] if i in (TARGETS, WINDOWS) and t is not None else t for i, t in enumerate(indices)
    ]


def _cells_that_matter(grad: Tensor, valid: Tensor, threshold: float) -> Tensor:
    """A summary's gradient has the L1 norm of its whole row's, which is what leaving the cell out loses."""
    matter: Tensor = ~(torch.linalg.vector_norm(grad, 1, dim=-1) < threshold)  # NaN matters
    matter[:, 0, 0] = True  # so that an upstream gradient that is not finite always shows
    return matter & valid


@dispatch.outside_compiler
def _tiled_loss(
    joiner: Joiner, encoder_out: Tensor, predictor_out: Tensor, indices: Indices, o: Options
) -> tuple[Tensor, Tensor]:
    """Returns the loss, and each utterance's number of cells."""
    _check_arguments(encoder_out, predictor_out, indices, o)
    device = encoder_out.device
    moved: list[Any] = [t if t is None else native.to_device(t, device) for t in indices]
    cells = Cells(cell_shape(JOINER, (encoder_out, predictor_out), indices), moved)
    gradient = Gradient(cells, o.clamp)
    tiles = Tiles(
        joiner, encoder_out, predictor_out, gradient, o.memory_budget or _DEFAULT_BUDGETS[device.type]
    )

    seed, before = dispatch.seed_tensor(o), RandomState(device)
    summaries, targets, links = _summarise(tiles, moved, o)
    is_random = before.has_moved()

    moved[TARGETS] = targets
    if moved[RANGES] is not None:
        moved = fit_to_columns(moved, cells.shape[2])
        summaries = cells.within_ranges(summaries)
    arguments = [summaries], *operators.pack(moved, seed, o._replace(blank=-1, clamp=-1.0, reduction="none"))
    costs, state = operators.loss(*arguments)
    if any(link.requires_grad for link in links):
        (grad,) = operators.loss_backward(torch.ones_like(costs), state, [True], *arguments)
        if moved[RANGES] is not None:
            grad = cells.from_ranges(grad)
        gradient.summaries = grad.flatten(0, 2)
        del arguments, summaries, state
        threshold = 2**-24 / cells.shape[2] if o.skip_threshold is None else o.skip_threshold
        # Other tiles would draw other random numbers, and under FSDP all ranks would have to agree on them.
        if threshold > 0 and not is_random and not tiles.groups:
            matter = _cells_that_matter(grad, cells.valid, threshold)
            # In forward passes, a cell costs 3 from here on, and 1 more in a new tile.
            if 4 * int(matter.sum()) < 3 * int(cells.counts.sum()):
                links = [link for _, _, link in tiles(matter)]
        costs = costs + torch.stack(links).sum(0)

    if o.reduction == "none":
        return costs, cells.counts
    divisors = {"sum": 1, "mean": len(costs), "mean_volume": cells.label_counts.sum().clamp(min=1)}
    return costs.sum() / divisors[o.reduction], cells.counts


# fmt: off
@overload
def tiled_rnnt_loss(
    joiner: Joiner, encoder_out: Tensor, predictor_out: Tensor, targets: Tensor, logit_lengths: Tensor,
    target_lengths: Tensor, *, return_report: Literal[False] = ..., **options: Unpack[TiledOptions],
) -> Tensor: ...
@overload
def tiled_rnnt_loss(
    joiner: Joiner, encoder_out: Tensor, predictor_out: Tensor, targets: Tensor, logit_lengths: Tensor,
    target_lengths: Tensor, *, return_report: Literal[True], **options: Unpack[TiledOptions],
) -> tuple[Tensor, Report]: ...
# fmt: on
@takes_options
def tiled_rnnt_loss(
    joiner: Joiner,
    encoder_out: Tensor,
    predictor_out: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    *,
    return_report: bool = False,
    **options: Unpack[TiledOptions],
) -> Tensor | tuple[Tensor, Report]:
    """The loss of any joiner, whose logits are computed tile by tile and never stored.

    The cost is over every cell. Backward may leave out a cell whose gradient has an L1 norm below
    ``skip_threshold``, unless the joiner draws random numbers. ``memory_budget`` covers a tile's activations,
    logits and gradients, and is by default 64 MiB on the CPU and 1 GiB on a GPU. The other tensors are those
    of :class:`JointBatch`.

    Args:
        joiner: Takes encoder rows (N, H1) and predictor rows (N, H2) to logits (N, V), each row by itself.
            It is called on every valid cell, and again for backward. Whatever it uses gets gradients.
        encoder_out: (B, T, H1).
        predictor_out: (B, U+1, H2).
        return_report: Return the loss and a :class:`Report` of the cells that were computed.

    Raises:
        RuntimeError: If the joiner mixes rows, or gives other values when it is called again. Its random
            numbers must come from PyTorch's default generators, which give the same ones both times.
    """
    check_names("tiled_rnnt_loss", options)
    if not callable(joiner):
        raise TypeError(
            f"joiner, the first argument, is of type {type(joiner).__name__}, but must be a function of "
            "encoder rows and predictor rows"
        )
    encoder_out, logit_lengths = (for_each_transcript(t, predictor_out) for t in (encoder_out, logit_lengths))
    indices = indices_of(targets, logit_lengths, target_lengths, options)
    record = for_operators({"reduction": OPTIONS["reduction"].default, **options})
    loss, cells = _tiled_loss(joiner, encoder_out, predictor_out, indices, record)
    return (loss, Report(cells, cells.clone(), loss.new_zeros(len(cells)))) if return_report else loss
