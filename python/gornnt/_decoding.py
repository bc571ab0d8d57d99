"""Alignments and posteriors as functions. They have no gradient."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from ._binding.forms import LOGITS, indices_of
from ._joint_batch import JointBatch
from ._ops import dispatch, operators
from ._options import DecodingOptions, JointDecodingOptions, for_operators
from ._results import Alignment, Posteriors, alignment
from ._signatures import check_names, takes_options


def _decode(
    operator: Any, logits: Tensor, indices: tuple[Tensor, Tensor, Tensor], options: Mapping[str, Any]
) -> Sequence[Tensor]:
    return dispatch.decode(operator, LOGITS, [logits], indices_of(*indices, options), for_operators(options))


@takes_options
def align(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank: int = -1,
    **options: Unpack[DecodingOptions],
) -> Alignment:
    """Each utterance's best (Viterbi) path, in the lattice of the loss that has the same arguments."""
    check_names("align", options)
    indices = targets, logit_lengths, target_lengths
    return alignment(_decode(operators.align_labels, logits, indices, {**options, "blank": blank}))


@takes_options
def posteriors(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank: int = -1,
    **options: Unpack[DecodingOptions],
) -> Posteriors:
    """Each arc's probability, in the lattice of the loss that has the same arguments."""
    check_names("posteriors", options)
    indices = targets, logit_lengths, target_lengths
    return Posteriors(*_decode(operators.posteriors, logits, indices, {**options, "blank": blank}))


@takes_options
def joint_align(
    encoder_out: Tensor,
    predictor_out: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    **options: Unpack[JointDecodingOptions],
) -> Alignment:
    """:func:`align` of a joiner's logits, which are never stored. See :class:`JointBatch`."""
    check_names("joint_align", options)
    indices = targets, logit_lengths, target_lengths
    return JointBatch(encoder_out, predictor_out, weight, bias, *indices, **options).align()


@takes_options
def joint_posteriors(
    encoder_out: Tensor,
    predictor_out: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    **options: Unpack[JointDecodingOptions],
) -> Posteriors:
    """:func:`posteriors` of a joiner's logits, which are never stored. See :class:`JointBatch`.

    They count the paths through computed cells, so a cell that was left out gets 0.
    """
    check_names("joint_posteriors", options)
    indices = targets, logit_lengths, target_lengths
    return JointBatch(encoder_out, predictor_out, weight, bias, *indices, **options).posteriors()
