"""The divergence between two joiners, for distillation and consistency training."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, overload

from torch import Tensor
from typing_extensions import Unpack

from ._binding.divergence import Divergence, Joiner
from ._binding.forms import JOINER, check_ranks
from ._joint_batch import JointBatch
from ._ops import dispatch, divergence
from ._options import DIVERGENCE_CHOICES, DivergenceOptions, check_choice, for_operators
from ._results import Report
from ._signatures import check_names, overridden, takes_overrides


def _joiner(role: str, batch: JointBatch, overrides: Mapping[str, Any]) -> Joiner:
    if not isinstance(batch, JointBatch):
        raise TypeError(
            f"{role} is of type {type(batch).__name__}, but must be a JointBatch, which gornnt.joint_batch "
            "makes from a model"
        )
    chosen = overridden(batch._options, overrides)
    options = for_operators({name: chosen[name] for name in divergence.OPTION_NAMES if name in chosen})
    inputs, indices = batch._tensors(chosen)
    indices = dispatch.checked_indices(JOINER, inputs, indices, options)
    check_ranks(JOINER, inputs)
    return Joiner(inputs, indices, dispatch.seed_tensor(options), options)


def _trimmed(inputs: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
    """Cuts off the frames and columns that the other joiner lacks. With equal lengths, those are padding."""
    trimmed = list(inputs)
    for i in range(2):
        if inputs[i].shape[1] > others[i].shape[1]:
            trimmed[i] = inputs[i][:, : others[i].shape[1]]
    return trimmed


# fmt: off
@overload
def joint_kl_loss(
    student: JointBatch, teacher: JointBatch, *, weights: str = ..., symmetric: bool = ...,
    temperature: float = ..., reduction: str = ..., return_report: Literal[False] = ...,
    **options: Unpack[DivergenceOptions],
) -> Tensor: ...
@overload
def joint_kl_loss(
    student: JointBatch, teacher: JointBatch, *, weights: str = ..., symmetric: bool = ...,
    temperature: float = ..., reduction: str = ..., return_report: Literal[True],
    **options: Unpack[DivergenceOptions],
) -> tuple[Tensor, Report]: ...
# fmt: on
@takes_overrides
def joint_kl_loss(
    student: JointBatch,
    teacher: JointBatch,
    *,
    weights: str = "occupancy",
    symmetric: bool = False,
    temperature: float = 1.0,
    reduction: str = "mean",
    return_report: bool = False,
    **options: Unpack[DivergenceOptions],
) -> Tensor | tuple[Tensor, Report]:
    """The Kullback-Leibler divergence between two joiners' outputs, whose logits are never stored.

    With p and q the teacher's and the student's softmax in a cell, an utterance costs the sum over its valid
    cells of w KL(p || q). With TDT, the divergence of the durations is added to that of the tokens. An option
    that is given here replaces that of both batches.

    Args:
        student: The joiner that gets the gradient.
        teacher: One with the same transcripts, lengths and vocabulary. Its hidden size, activation, element
            type and padding may differ. Each joiner draws its own dropout mask.
        weights: With "occupancy", w is the probability that the teacher's paths visit the cell, and has no
            gradient. With "uniform" it is 1, as in NeMo's consistency loss.
        symmetric: Take the mean of both directions, in each of which p and w have no gradient. Without it,
            the teacher gets no gradient.
        temperature: Divides the logits behind p and q, but not those behind w. The cost is not multiplied by
            its square.
        reduction: "none", "sum", "mean" (over B) or "mean_cell" (the summed costs over the summed weights).
            With "none", backward computes the logits a second time.
        return_report: Return the loss and a :class:`Report`, whose ``error_bound`` limits the summed weight
            of the cells that were left out.

    Returns:
        The cost, or (B) costs, in float32, or in float64 if either joiner is.

    Raises:
        ValueError: For unknown ``weights`` or an unknown ``reduction``.
        RuntimeError: For a bad tensor or value, or batches that do not match. The message names what differs.
    """
    check_names("joint_kl_loss", options)
    check_choice("weights", weights, DIVERGENCE_CHOICES["weights"])
    check_choice("reduction", reduction, DIVERGENCE_CHOICES["reduction"])
    first, second = _joiner("student", student, options), _joiner("teacher", teacher, options)
    taught_by = second.inputs if symmetric else [t.detach() for t in second.inputs]
    results = divergence.loss(
        Joiner(_trimmed(first.inputs, second.inputs), first.indices, first.seed, first.options),
        Joiner(_trimmed(taught_by, first.inputs), second.indices, second.seed, second.options),
        Divergence(weights, bool(symmetric), temperature, reduction),
    )
    return (results[0], Report(*results[1:])) if return_report else results[0]
