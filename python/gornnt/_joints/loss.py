"""The loss of a joint that is given as modules, by the fastest route that is right for it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._binding import native
from .._binding.forms import (
    JOINER,
    LOGITS,
    RANGES,
    cell_shape,
    check_ranks,
    check_tensors,
    for_each_transcript,
    indices_of,
)
from .._losses import joint_rnnt_loss, stored_loss
from .._ops import dispatch
from .._options import ActivationOptions, DropoutOptions, names
from .._results import Report
from .._tiled.loss import fit_to_columns
from .._tiled.tiles import Cells
from . import route
from .trial import Call

_FORM_OPTIONS = names(ActivationOptions) + names(DropoutOptions)


def _loss_of_all_logits(
    call: Call,
    encoder_out: Tensor,
    predictor_out: Tensor,
    given: Sequence[Tensor],
    options: dict[str, Any],
) -> Any:
    device, columns = encoder_out.device, predictor_out.shape[1]
    encoder_out, frames = (for_each_transcript(t, predictor_out) for t in (encoder_out, given[1]))
    indices: list[Any] = [
        t if t is None else native.to_device(t, device)
        for t in indices_of(given[0], frames, given[2], options)
    ]
    cells = Cells(cell_shape(JOINER, (encoder_out, predictor_out), indices), indices)
    # Padding has no gradient, but a NaN in it would still reach the parameters'.
    encoder = encoder_out.where(cells.valid.any(2)[..., None] | encoder_out.isfinite(), 0)[:, :, None]
    predictor = predictor_out.where(cells.valid.any(1)[..., None] | predictor_out.isfinite(), 0)[:, None]
    if indices[RANGES] is not None:
        indices, predictor = fit_to_columns(indices, columns), cells.within_ranges(predictor)
    options |= {"windows": indices[3], "ranges": indices[RANGES]}
    loss = stored_loss(LOGITS, [call(encoder, predictor)], indices, options)
    report = Report(cells.counts, cells.counts.clone(), loss.new_zeros(len(cells.counts)))
    return (loss, report) if options.get("return_report") else loss


@dispatch.outside_compiler
def joint_loss(
    owner: Module,
    joint: route.Joint,
    encoder_out: Tensor,
    predictor_out: Tensor,
    *indices: Tensor,
    **options: Any,
) -> Any:
    """Takes the options of the tiled loss. A joint that is not fused is reported once for each `owner`."""
    check_tensors(
        JOINER, (encoder_out, predictor_out), indices_of(indices[0], indices[1], indices[2], options)
    )
    check_ranks(JOINER, (encoder_out, predictor_out))
    dispatch.refuse_func_transforms()
    chosen = route.choose(joint, encoder_out, predictor_out)
    if isinstance(chosen, route.Fused):
        return chosen.batch(*indices).loss(**options)
    route.warn(owner, chosen)
    if chosen.can_be_tiled:
        return route.tiled_loss(joint.call, joint.parts, encoder_out, predictor_out, *indices, **options)
    return _loss_of_all_logits(joint.call, encoder_out, predictor_out, indices, options)


@dispatch.outside_compiler
def _wrapped_layer_loss(layer: Module, *tensors: Tensor, **options: Any) -> Any:
    form = {name: options.pop(name) for name in _FORM_OPTIONS if name in options}

    def call(encoder: Tensor, predictor: Tensor) -> Tensor:
        hidden = route.hidden_activations(encoder, predictor, form)
        logits: Tensor = layer(hidden.flatten(0, 2))
        return torch.unflatten(logits, 0, hidden.shape[:3])

    return joint_loss(layer, route.Joint(call, [layer], route.Additive(layer, form)), *tensors, **options)


def layer_loss(
    layer: Module, encoder_out: Tensor, predictor_out: Tensor, *indices: Tensor, **options: Any
) -> Any:
    """:func:`joint_rnnt_loss`, with a layer from rows (N, H) to logits (N, V) for its weight and bias."""
    parameters = route.plain_parameters(layer, encoder_out)
    if parameters is None:
        return _wrapped_layer_loss(layer, encoder_out, predictor_out, *indices, **options)
    return joint_rnnt_loss(encoder_out, predictor_out, *parameters, *indices, **options)
