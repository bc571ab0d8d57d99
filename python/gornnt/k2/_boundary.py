"""k2's boundary: a rectangle of each utterance's lattice, which the core wants moved to the origin."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._binding import native

BAD_FRAME_COUNT = -2
"""Makes the core give an utterance a NaN cost and zero gradient, even after a frame is added."""


class Boundary(NamedTuple):
    """Each tensor is (B), in int64, on the device of the call."""

    frames: Tensor
    labels: Tensor
    starts: tuple[Tensor, Tensor] | None
    """The first frames and first labels, unless all are 0."""
    rows: list[list[int]] | None
    """The host's copy, if it could have one."""


class Memo:
    """What the host knows of the last GPU tensor that it was told of, for as long as that is unchanged.

    The recipe's functions hand one boundary on, and its ranges. This spares all but the first a wait.
    """

    def __init__(self) -> None:
        self._entry: tuple[weakref.ref[Tensor], int, Any] | None = None

    def set(self, t: Tensor, fact: Any) -> None:
        self._entry = None if t.is_inference() else (weakref.ref(t), t._version, fact)

    def get(self, t: Tensor) -> Any:
        entry = self._entry
        return entry[2] if entry and on_gpu(t) and entry[0]() is t and entry[1] == t._version else None


_last_read = Memo()


def on_gpu(t: Tensor) -> bool:
    return t.is_cuda


def may_wait(t: Tensor, validate: bool) -> bool:
    """Whether the host may read t."""
    return not on_gpu(t) or (validate and not (t.is_cuda and torch.cuda.is_current_stream_capturing()))


def on_device(t: Tensor, device: torch.device) -> Tensor:
    if t.device != device:
        t = native.to_device(t, device)
    return t if t.dtype == torch.int64 else t.long()


def _fault(row: list[int], frames: int, labels: int, min_frames: int, monotonic: bool) -> str | None:
    s_begin, t_begin, s_end, t_end = row
    if not 0 <= s_begin <= s_end <= labels:
        return f"0 <= begin_symbol <= end_symbol <= {labels}"
    if not 0 <= t_begin <= t_end - min_frames <= frames - min_frames:
        return f"0 <= begin_frame {'<' if min_frames else '<='} end_frame <= {frames}"
    if monotonic and s_end - s_begin > t_end - t_begin:
        return 'a frame for each symbol, since rnnt_type is not "regular"'
    return None


def read(
    boundary: Tensor | None,
    device: torch.device,
    shape: tuple[int, int, int],
    validate: bool,
    monotonic: bool = False,
    min_frames: int = 1,
    recall: bool = False,
) -> Boundary:
    """Checks a boundary for a batch of shape (B, T, S). `monotonic` says that each label takes a frame.

    With `recall`, the last call's result may serve, if it had the same tensor, arguments and stream.
    """
    arguments = device, shape, validate, monotonic, min_frames
    if boundary is None:
        return _check(None, [[0, 0, shape[2], shape[1]]] * shape[0], *arguments)
    if not may_wait(boundary, validate):
        return _check(boundary, None, *arguments)
    key = arguments, native.stream(boundary)
    known: tuple[object, Boundary] | None = _last_read.get(boundary) if recall else None
    if known is None or known[0] != key:
        known = key, _check(boundary, boundary.tolist(), *arguments)
        _last_read.set(boundary, known)
    return known[1]


def _check(
    boundary: Tensor | None,
    rows: list[list[int]] | None,
    device: torch.device,
    shape: tuple[int, int, int],
    validate: bool,
    monotonic: bool,
    min_frames: int,
) -> Boundary:
    batch, frames, labels = shape
    # An utterance that is bad goes on to the core as such, which also checks the ends that the host cannot.
    bad, has_starts, monotonic = [], False, monotonic and validate
    for b, (s_begin, t_begin, s_end, t_end) in enumerate(rows or ()):
        if s_begin == t_begin == 0 <= s_end <= labels and (s_end if monotonic else 0) < t_end <= frames:
            continue  # the usual row
        row, has_starts = [s_begin, t_begin, s_end, t_end], has_starts or s_begin != 0 or t_begin != 0
        if fault := _fault(row, frames, labels, min_frames, monotonic):
            if validate:
                raise RuntimeError(f"boundary[{b}] is {row}: utterance {b} must have {fault}")
            bad.append(b)

    if boundary is None:
        frame_ends, label_ends = (torch.full((batch,), n, device=device) for n in (frames, labels))
        return Boundary(frame_ends, label_ends, None, rows)
    if rows and bad:
        rows = [[0, 0, 0, BAD_FRAME_COUNT] if b in bad else row for b, row in enumerate(rows)]
        boundary = torch.tensor(rows, device="cpu")
    first_labels, first_frames, label_ends, frame_ends = on_device(boundary, device).t().contiguous().unbind()
    if rows is None:
        frame_ends = frame_ends.masked_fill((first_labels | first_frames) != 0, BAD_FRAME_COUNT)
    elif has_starts:
        return Boundary(
            frame_ends - first_frames, label_ends - first_labels, (first_frames, first_labels), rows
        )
    return Boundary(frame_ends, label_ends, None, rows)


def within(counts: Tensor, starts: Tensor | None, size: int) -> Tensor:
    """(B, size): which of the padded frames, labels or columns are the utterance's own."""
    places = torch.arange(size, device=counts.device)
    if starts is not None:
        places = places - starts[:, None]
    return (places >= 0) & (places < counts[:, None])


def shift(x: Tensor, frames: Tensor, columns: Tensor, fill: float) -> Tensor:
    """x[b, t + frames[b], u + columns[b]], or `fill` outside x. `columns` may also be (B, T)."""
    batch, height, width = x.shape[:3]
    b, t, u = (torch.arange(n, device=x.device) for n in (batch, height, width))
    t, u = t[:, None] + frames[:, None, None], u + columns.reshape(batch, -1, 1)
    outside = (t < 0) | (t >= height) | (u < 0) | (u >= width)
    moved = x[b[:, None, None], t.clamp(0, height - 1), u.clamp(0, max(width - 1, 0))]
    return moved.masked_fill_(outside.view(*outside.shape, *[1] * (x.dim() - 3)), fill).contiguous()


def add_missed_penalty(costs: Tensor, b: Boundary, delay_penalty: float) -> Tensor:
    """k2 centres the delay penalty as if an utterance began at frame 0, which changes every path alike."""
    if b.starts is None or not delay_penalty:
        return costs
    return costs.add_(b.starts[0] * b.labels, alpha=delay_penalty / 2)
