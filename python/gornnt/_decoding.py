"""Alignments and posteriors, which have no gradient."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from ._binding.forms import JOINER, LOGITS, Form, Indices, check_tensors
from ._ops import dispatch, operators
from ._options import Options, optional_list


class Alignment(NamedTuple):
    frames: Tensor
    """(B, U) in int64: the frame at which each label is emitted, and -1 in padding or with no path."""
    scores: Tensor
    """(B): the path's log-probability."""


class Posteriors(NamedTuple):
    blank: Tensor
    """(B, T, U+1), or (N) for packed logits: the probability that a path leaves each cell by any blank."""
    label: Tensor
    """The same for the cell's label."""


def _decode(
    operator: Callable[..., Sequence[Tensor]],
    form: Form,
    inputs: Sequence[Tensor],
    indices: Indices,
    o: Options,
) -> Sequence[Tensor]:
    check_tensors(form, inputs, indices)
    return dispatch.call_operator(operator, form, [t.detach() for t in inputs], indices, o)


def align(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank: int = -1,
    *,
    fused_log_softmax: bool = True,
    validate: bool = True,
    delay_penalty: float = 0.0,
    rnnt_type: str = "regular",
    hat: bool = False,
    windows: Tensor | None = None,
    ranges: Tensor | None = None,
    durations: Sequence[int] | None = None,
    big_blank_durations: Sequence[int] | None = None,
    sigma: float = 0.0,
) -> Alignment:
    """Each utterance's best (Viterbi) path, in the lattice of the loss that has the same arguments."""
    options = Options(
        blank=blank,
        fused_log_softmax=fused_log_softmax,
        validate=validate,
        delay_penalty=delay_penalty,
        rnnt_type=rnnt_type,
        hat=hat,
        durations=optional_list("durations", durations),
        big_blank_durations=optional_list("big_blank_durations", big_blank_durations),
        sigma=sigma,
    )
    indices = targets, logit_lengths, target_lengths, windows, ranges
    frames, scores = _decode(operators.align, LOGITS, [logits], indices, options)
    return Alignment(frames.long(), scores)


def posteriors(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank: int = -1,
    *,
    fused_log_softmax: bool = True,
    validate: bool = True,
    delay_penalty: float = 0.0,
    rnnt_type: str = "regular",
    hat: bool = False,
    windows: Tensor | None = None,
    ranges: Tensor | None = None,
    durations: Sequence[int] | None = None,
    big_blank_durations: Sequence[int] | None = None,
    sigma: float = 0.0,
) -> Posteriors:
    """Each arc's probability, in the lattice of the loss that has the same arguments."""
    options = Options(
        blank=blank,
        fused_log_softmax=fused_log_softmax,
        validate=validate,
        delay_penalty=delay_penalty,
        rnnt_type=rnnt_type,
        hat=hat,
        durations=optional_list("durations", durations),
        big_blank_durations=optional_list("big_blank_durations", big_blank_durations),
        sigma=sigma,
    )
    indices = targets, logit_lengths, target_lengths, windows, ranges
    return Posteriors(*_decode(operators.posteriors, LOGITS, [logits], indices, options))


def joint_align(
    encoder_out: Tensor,
    predictor_out: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    *,
    activation: str = "tanh",
    negative_slope: float = 0.01,
    blank: int = -1,
    skip_threshold: float | None = None,
    memory_budget: int | None = None,
    validate: bool = True,
    delay_penalty: float = 0.0,
    rnnt_type: str = "regular",
    hat: bool = False,
    windows: Tensor | None = None,
    ranges: Tensor | None = None,
    durations: Sequence[int] | None = None,
    big_blank_durations: Sequence[int] | None = None,
    sigma: float = 0.0,
) -> Alignment:
    """:func:`align` of a joiner's logits, which are never stored. See :func:`joint_rnnt_loss`."""
    options = Options(
        blank=blank,
        validate=validate,
        delay_penalty=delay_penalty,
        rnnt_type=rnnt_type,
        hat=hat,
        durations=optional_list("durations", durations),
        big_blank_durations=optional_list("big_blank_durations", big_blank_durations),
        sigma=sigma,
        activation=activation,
        skip_threshold=skip_threshold,
        memory_budget=memory_budget or 0,
        negative_slope=negative_slope,
    )
    inputs = dispatch.joiner_inputs(encoder_out, predictor_out, weight, bias)
    indices = targets, logit_lengths, target_lengths, windows, ranges
    frames, scores = _decode(operators.joint_align, JOINER, inputs, indices, options)
    return Alignment(frames.long(), scores)


def joint_posteriors(
    encoder_out: Tensor,
    predictor_out: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    *,
    activation: str = "tanh",
    negative_slope: float = 0.01,
    blank: int = -1,
    skip_threshold: float | None = None,
    memory_budget: int | None = None,
    validate: bool = True,
    delay_penalty: float = 0.0,
    rnnt_type: str = "regular",
    hat: bool = False,
    windows: Tensor | None = None,
    ranges: Tensor | None = None,
    durations: Sequence[int] | None = None,
    big_blank_durations: Sequence[int] | None = None,
    sigma: float = 0.0,
) -> Posteriors:
    """:func:`posteriors` of a joiner's logits, which are never stored. See :func:`joint_rnnt_loss`.

    They count the paths through computed cells, so a cell that was left out gets 0.
    """
    options = Options(
        blank=blank,
        validate=validate,
        delay_penalty=delay_penalty,
        rnnt_type=rnnt_type,
        hat=hat,
        durations=optional_list("durations", durations),
        big_blank_durations=optional_list("big_blank_durations", big_blank_durations),
        sigma=sigma,
        activation=activation,
        skip_threshold=skip_threshold,
        memory_budget=memory_budget or 0,
        negative_slope=negative_slope,
    )
    inputs = dispatch.joiner_inputs(encoder_out, predictor_out, weight, bias)
    indices = targets, logit_lengths, target_lengths, windows, ranges
    return Posteriors(*_decode(operators.joint_posteriors, JOINER, inputs, indices, options))
