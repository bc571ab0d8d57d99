"""The losses as functions."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, overload

from torch import Tensor

from ._binding.forms import JOINER, LOGITS, SCORES
from ._ops import dispatch, script
from ._options import Options, optional_list, required_list


class Report(NamedTuple):
    """What a joiner's forward pass computed. Each tensor is (B)."""

    cells: Tensor
    """The valid cells, in int64."""
    computed: Tensor
    """Those whose whole row of logits was computed."""
    error_bound: Tensor
    """The proven bound on how far leaving out the others has lowered the cost."""


def rnnt_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank: int = -1,
    clamp: float = -1,
    reduction: str = "mean",
    fused_log_softmax: bool = True,
    *,
    validate: bool = True,
    zero_infinity: bool = False,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    rnnt_type: str = "regular",
    hat: bool = False,
    windows: Tensor | None = None,
    ranges: Tensor | None = None,
    inplace: bool = False,
) -> Tensor:
    """The RNN-Transducer loss, called as ``torchaudio.functional.rnnt_loss`` is.

    Args:
        logits: (B, T, U+1, V) in float32, float16, bfloat16 or float64. Or packed as (N, V): each
            utterance's T (U+1) valid cells, frame by frame.
        targets: (B, U) in int32 or int64. What the padding of any tensor holds never matters.
        logit_lengths: (B), the frames of each utterance.
        target_lengths: (B), the labels of each utterance.
        blank: The blank's entry. A negative one counts from the end.
        clamp: If positive, limits each gradient entry before the upstream gradient and the reduction.
        reduction: "none", "sum", "mean" (over B) or "mean_volume" (over the summed label counts).
        fused_log_softmax: If false, ``logits`` is taken as log-probabilities.
        validate: If false, a bad length, label, window or range gives its utterance a NaN cost and zero
            gradient instead of an error, and the host never waits for the GPU.
        zero_infinity: An utterance with no path costs 0 instead of infinity.
        fastemit_lambda: Scales the label's term of the gradient by 1 + lambda. The cost is unchanged.
        delay_penalty: A label at frame t of T gains this times ((T - 1) / 2 - t).
        rnnt_type: "regular"; "modified", in which a label also advances a frame; or "constrained",
            in which it also pays for the next blank.
        hat: Scores the blank with a sigmoid, and the labels with a softmax that leaves it out.
        windows: (B, U, 2), the first and last frame at which each label may be emitted.
        ranges: (B, T, S), the consecutive columns of each frame that paths may visit. ``logits`` is then
            (B, T, S, V).
        inplace: Backward writes the gradient over ``logits``. A later use of them by autograd, or a second
            backward, raises an error. A compiled or checkpointed call still allocates its gradient.

    Returns:
        The cost, or (B) costs, in float32, or in float64 for such logits.

    Raises:
        ValueError: For an unknown ``reduction`` or ``rnnt_type``.
        RuntimeError: For a bad tensor, value or combination. The message names it.
    """
    options = Options(
        blank=blank,
        clamp=clamp,
        reduction=reduction,
        fused_log_softmax=fused_log_softmax,
        validate=validate,
        zero_infinity=zero_infinity,
        fastemit_lambda=fastemit_lambda,
        delay_penalty=delay_penalty,
        rnnt_type=rnnt_type,
        hat=hat,
    )
    indices = targets, logit_lengths, target_lengths, windows, ranges
    return dispatch.loss(LOGITS, (logits,), indices, options, False, inplace)[0]


rnnt_loss.__prepare_scriptable__ = lambda: script.rnnt_loss  # type: ignore[attr-defined]


def tdt_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    *,
    durations: Sequence[int],
    blank: int = -1,
    sigma: float = 0.0,
    omega: float = 0.0,
    clamp: float = -1,
    reduction: str = "mean",
    fused_log_softmax: bool = True,
    validate: bool = True,
    zero_infinity: bool = False,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    rnnt_type: str = "regular",
    hat: bool = False,
    windows: Tensor | None = None,
    ranges: Tensor | None = None,
    inplace: bool = False,
) -> Tensor:
    """The token-and-duration transducer loss. The other arguments are those of :func:`rnnt_loss`.

    Args:
        durations: The frames that a token may advance. The last ``len(durations)`` entries of a row are
            a second softmax over them, and ``blank`` indexes the entries before.
        sigma: Subtracted from each arc, which favours long durations.
        omega: The probability, drawn from PyTorch's CPU generator, that this call computes the regular
            loss of the token entries instead.
    """
    options = Options(
        blank=blank,
        clamp=clamp,
        reduction=reduction,
        fused_log_softmax=fused_log_softmax,
        validate=validate,
        zero_infinity=zero_infinity,
        fastemit_lambda=fastemit_lambda,
        delay_penalty=delay_penalty,
        rnnt_type=rnnt_type,
        hat=hat,
        durations=required_list("durations", durations),
        sigma=sigma,
        omega=omega,
    )
    indices = targets, logit_lengths, target_lengths, windows, ranges
    return dispatch.loss(LOGITS, (logits,), indices, options, False, inplace)[0]


def multiblank_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    *,
    big_blank_durations: Sequence[int],
    blank: int = -1,
    sigma: float = 0.0,
    clamp: float = -1,
    reduction: str = "mean",
    fused_log_softmax: bool = True,
    validate: bool = True,
    zero_infinity: bool = False,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    rnnt_type: str = "regular",
    hat: bool = False,
    windows: Tensor | None = None,
    ranges: Tensor | None = None,
    inplace: bool = False,
) -> Tensor:
    """The multi-blank transducer loss. The other arguments are those of :func:`rnnt_loss`.

    Args:
        big_blank_durations: Entry ``blank - 1 - i`` is a blank that advances this many frames.
        sigma: Subtracted from each arc, which favours big blanks.
    """
    options = Options(
        blank=blank,
        clamp=clamp,
        reduction=reduction,
        fused_log_softmax=fused_log_softmax,
        validate=validate,
        zero_infinity=zero_infinity,
        fastemit_lambda=fastemit_lambda,
        delay_penalty=delay_penalty,
        rnnt_type=rnnt_type,
        hat=hat,
        big_blank_durations=required_list("big_blank_durations", big_blank_durations),
        sigma=sigma,
    )
    indices = targets, logit_lengths, target_lengths, windows, ranges
    return dispatch.loss(LOGITS, (logits,), indices, options, False, inplace)[0]


def lattice_loss(
    blank_scores: Tensor,
    label_scores: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    *,
    reduction: str = "mean",
    validate: bool = True,
    zero_infinity: bool = False,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    rnnt_type: str = "regular",
    windows: Tensor | None = None,
) -> Tensor:
    """Minus the log of the sum over paths, on scores of the arcs that the caller computed.

    Scores are any real numbers or -inf, and need not be normalised. The gradient of a cost in a score is
    minus the probability that a path takes that arc. The other arguments are those of :func:`rnnt_loss`.

    Args:
        blank_scores: (B, T, U+1), the score of the blank that leaves each cell.
        label_scores: (B, T, U), that of its label, in the same floating-point type.
    """
    options = Options(
        reduction=reduction,
        validate=validate,
        zero_infinity=zero_infinity,
        fastemit_lambda=fastemit_lambda,
        delay_penalty=delay_penalty,
        rnnt_type=rnnt_type,
    )
    indices = None, logit_lengths, target_lengths, windows, None
    return dispatch.loss(SCORES, (blank_scores, label_scores), indices, options)[0]


@overload
def joint_rnnt_loss(
    encoder_out: Tensor, predictor_out: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor,
    logit_lengths: Tensor, target_lengths: Tensor, *, return_report: Literal[False] = False, **options: Any,
) -> Tensor: ...  # fmt: skip
@overload
def joint_rnnt_loss(
    encoder_out: Tensor, predictor_out: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor,
    logit_lengths: Tensor, target_lengths: Tensor, *, return_report: Literal[True], **options: Any,
) -> tuple[Tensor, Report]: ...  # fmt: skip
def joint_rnnt_loss(  # type: ignore[misc]
    encoder_out: Tensor,
    predictor_out: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    *,
    activation: str = "tanh",
    dropout: float = 0.0,
    blank: int = -1,
    reduction: str = "mean",
    skip_threshold: float | None = None,
    memory_budget: int | None = None,
    clamp: float = -1,
    validate: bool = True,
    zero_infinity: bool = False,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    rnnt_type: str = "regular",
    hat: bool = False,
    windows: Tensor | None = None,
    durations: Sequence[int] | None = None,
    big_blank_durations: Sequence[int] | None = None,
    sigma: float = 0.0,
    omega: float = 0.0,
    negative_slope: float = 0.01,
    ranges: Tensor | None = None,
    return_report: bool = False,
) -> Tensor | tuple[Tensor, Report]:
    """The loss of a joiner's logits, which are never stored. They are

    ``linear(dropout(activation(encoder_out[:, :, None] + predictor_out[:, None])), weight, bias)``.

    The other arguments are those of :func:`rnnt_loss`, :func:`tdt_loss` and :func:`multiblank_loss`.

    Args:
        encoder_out: (B, T, H).
        predictor_out: (B, U+1, H).
        weight: (V, H). The four tensors have one type, or under autocast are cast as ``linear`` casts.
        bias: (V) or None.
        activation: "tanh", "relu", "sigmoid", "gelu", "gelu_tanh", "silu", "leaky_relu" or "identity".
        negative_slope: That of "leaky_relu".
        dropout: The probability that a unit is zeroed. The mask's seed is from PyTorch's CPU generator.
        skip_threshold: Cells that paths visit with a lower probability may be left out; 0 computes every
            cell. The default, 2**-24 / (U+1), loses less than float32's rounding error in each frame. A
            higher one affects only the gradient.
        memory_budget: The bytes that tiles of the logits may take at a time.
        ranges: (B, T, S), the consecutive columns of each frame that paths may visit. No others are computed.
        return_report: Return the loss and a :class:`Report` of the cells that were computed.
    """
    options = Options(
        blank=blank,
        clamp=clamp,
        reduction=reduction,
        validate=validate,
        zero_infinity=zero_infinity,
        fastemit_lambda=fastemit_lambda,
        delay_penalty=delay_penalty,
        rnnt_type=rnnt_type,
        hat=hat,
        durations=optional_list("durations", durations),
        big_blank_durations=optional_list("big_blank_durations", big_blank_durations),
        sigma=sigma,
        omega=omega,
        activation=activation,
        dropout=dropout,
        skip_threshold=skip_threshold,
        memory_budget=memory_budget or 0,
        negative_slope=negative_slope,
    )
    inputs = dispatch.joiner_inputs(encoder_out, predictor_out, weight, bias)
    indices = targets, logit_lengths, target_lengths, windows, ranges
    loss, report = dispatch.loss(JOINER, inputs, indices, options, return_report)
    return (loss, Report(*report)) if return_report else loss
