"""The losses as functions."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, overload

from torch import Tensor
from typing_extensions import Unpack

from ._binding.forms import LOGITS, SCORES, Form, indices_of
from ._joint_batch import JointBatch
from ._ops import dispatch, script
from ._options import (
    OPTIONS,
    JointLossOptions,
    LatticeLossOptions,
    MultiblankOptions,
    RNNTOptions,
    TDTOptions,
    for_operators,
)
from ._results import Report
from ._signatures import check_names, takes_options

_REDUCTION: str = OPTIONS["reduction"].default


def stored_loss(
    form: Form, inputs: Sequence[Tensor], indices: Sequence[Any], options: Mapping[str, Any]
) -> Tensor:
    """Any variant's loss of stored logits or scores. `indices` is the targets and the two lengths."""
    record = for_operators({"reduction": _REDUCTION, **options})
    every_index = indices_of(indices[0], indices[1], indices[2], options)
    return dispatch.loss(form, inputs, every_index, record, False, options.get("inplace", False))[0]


def _not_empty(name: str, values: Sequence[int]) -> dict[str, Sequence[int]]:
    if len(values) == 0:
        raise ValueError(f"{name} is empty: for the regular loss, call rnnt_loss")
    return {name: values}


@takes_options
def rnnt_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank: int = -1,
    clamp: float = -1,
    reduction: str = "mean",
    fused_log_softmax: bool = True,
    **options: Unpack[RNNTOptions],
) -> Tensor:
    """The RNN-Transducer loss, called as ``torchaudio.functional.rnnt_loss`` is.

    Args:
        logits: (B, T, U+1, V) in float32, float16, bfloat16 or float64. Or packed as (N, V): each
            utterance's T (U+1) valid cells, frame by frame.
        targets: (B, U) in int32 or int64. What the padding of any tensor holds never matters.
        logit_lengths: (B), the frames of each utterance.
        target_lengths: (B), the labels of each utterance.

    Returns:
        The cost, or (B) costs, in float32, or in float64 for such logits.

    Raises:
        ValueError: For an unknown ``reduction`` or ``rnnt_type``.
        RuntimeError: For a bad tensor, value or combination. The message names it.
    """
    check_names("rnnt_loss", options)
    chosen = {
        "blank": blank,
        "clamp": clamp,
        "reduction": reduction,
        "fused_log_softmax": fused_log_softmax,
        **options,
    }
    return stored_loss(LOGITS, (logits,), (targets, logit_lengths, target_lengths), chosen)


rnnt_loss.__prepare_scriptable__ = lambda: script.loss_function(rnnt_loss)  # type: ignore[attr-defined]


@takes_options
def tdt_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    *,
    durations: Sequence[int],
    **options: Unpack[TDTOptions],
) -> Tensor:
    """The token-and-duration transducer loss. The tensors are those of :func:`rnnt_loss`."""
    check_names("tdt_loss", options)
    chosen = {**options, **_not_empty("durations", durations)}
    return stored_loss(LOGITS, (logits,), (targets, logit_lengths, target_lengths), chosen)


@takes_options
def multiblank_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    *,
    big_blank_durations: Sequence[int],
    **options: Unpack[MultiblankOptions],
) -> Tensor:
    """The multi-blank transducer loss. The tensors are those of :func:`rnnt_loss`."""
    check_names("multiblank_loss", options)
    chosen = {**options, **_not_empty("big_blank_durations", big_blank_durations)}
    return stored_loss(LOGITS, (logits,), (targets, logit_lengths, target_lengths), chosen)


@takes_options
def lattice_loss(
    blank_scores: Tensor,
    label_scores: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    **options: Unpack[LatticeLossOptions],
) -> Tensor:
    """Minus the log of the sum over paths, on scores of the arcs that the caller computed.

    Scores are any real numbers or -inf, and need not be normalised. The gradient of a cost in a score is
    minus the probability that a path takes that arc. The lengths are those of :func:`rnnt_loss`.

    Args:
        blank_scores: (B, T, U+1), the score of the blank that leaves each cell.
        label_scores: (B, T, U), that of its label, in the same floating-point type.
    """
    check_names("lattice_loss", options)
    return stored_loss(SCORES, (blank_scores, label_scores), (None, logit_lengths, target_lengths), options)


# fmt: off
@overload
def joint_rnnt_loss(
    encoder_out: Tensor, predictor_out: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor,
    logit_lengths: Tensor, target_lengths: Tensor, *, return_report: Literal[False] = ...,
    **options: Unpack[JointLossOptions],
) -> Tensor: ...
@overload
def joint_rnnt_loss(
    encoder_out: Tensor, predictor_out: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor,
    logit_lengths: Tensor, target_lengths: Tensor, *, return_report: Literal[True],
    **options: Unpack[JointLossOptions],
) -> tuple[Tensor, Report]: ...
# fmt: on
@takes_options
def joint_rnnt_loss(
    encoder_out: Tensor,
    predictor_out: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    *,
    return_report: bool = False,
    **options: Unpack[JointLossOptions],
) -> Tensor | tuple[Tensor, Report]:
    """The loss of a joiner's logits, which are never stored. They are

    ``linear(dropout(activation(encoder_out[:, :, None] + predictor_out[:, None])), weight, bias)``.

    The tensors are those of :class:`JointBatch`.

    Args:
        return_report: Return the loss and a :class:`Report` of the cells that were computed.
    """
    check_names("joint_rnnt_loss", options)
    rest: dict[str, Any] = {name: value for name, value in options.items() if name != "reduction"}
    batch = JointBatch(
        encoder_out, predictor_out, weight, bias, targets, logit_lengths, target_lengths, **rest
    )
    return batch.loss(options.get("reduction", _REDUCTION), return_report=return_report)  # type: ignore[call-overload,no-any-return]
