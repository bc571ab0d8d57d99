"""The loss of a joiner whose output layer is given as a module: fused if that is affine, and else tiled."""

import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.modules import module as torch_module
from torch.utils.module_tracker import ModuleTracker

from .._binding.forms import JOINER, check_ranks, check_tensors
from .._losses import joint_rnnt_loss
from .._ops import dispatch
from .._options import Options, check_choices
from .._tiling.loss import outside_compiler, tiled_rnnt_loss
from . import affine

_warned: weakref.WeakSet[Callable[[Tensor], Tensor]] = weakref.WeakSet()


def warn_of_tiling(part: Callable[..., Tensor], reason: str) -> None:
    """Warns once for each part of a model that cannot be fused."""
    if part not in _warned:
        _warned.add(part)
        warnings.warn(
            f"{reason}, so it cannot be fused. The loss calls it on tiles of cells instead, as "
            "gornnt.tiled_rnnt_loss does, which is slower.",
            stacklevel=1,
        )


def _has_hooks(layer: torch.nn.Module) -> bool:
    if layer._forward_pre_hooks or layer._forward_hooks or affine.has_backward_hooks(layer):
        return True
    for hooks in (torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks):
        for hook in hooks.values():
            # FlopCounterMode's hooks only note which module is running.
            if not isinstance(getattr(hook, "__self__", None), ModuleTracker):
                return True
    return False


def _plain_parameters(layer: object, encoder_out: Tensor) -> tuple[Tensor, Tensor | None] | None:
    """The weight and bias of a layer that is known to do nothing but apply them."""
    if not (
        isinstance(layer, torch.nn.Linear)
        and type(layer).forward is torch.nn.Linear.forward
        and type(layer).__call__ is torch.nn.Linear.__call__
        and "forward" not in layer.__dict__
        and not _has_hooks(layer)
    ):
        return None
    weight = layer.weight
    # A subclass, such as a quantised tensor, has a linear of its own. A tracer's wraps the input too.
    return (weight, layer.bias) if type(weight) in (torch.nn.Parameter, Tensor, type(encoder_out)) else None


class _UnfusedJoiner(torch.nn.Module):
    """What joint_rnnt_loss computes, for the tiled loss. It is a module so that the layer can be found."""

    def __init__(
        self, layer: Callable[[Tensor], Tensor], activation: str, negative_slope: float, dropout: float
    ) -> None:
        super().__init__()
        check_choices(Options(activation=activation))
        activations: dict[str, Callable[[Tensor], Tensor]] = {
            "tanh": torch.tanh,
            "relu": torch.relu,
            "sigmoid": torch.sigmoid,
            "gelu": functional.gelu,
            "gelu_tanh": partial(functional.gelu, approximate="tanh"),
            "silu": functional.silu,
            "leaky_relu": partial(functional.leaky_relu, negative_slope=negative_slope),
            "identity": lambda x: x,
        }
        self.layer, self.activation, self.dropout = layer, activations[activation], dropout

    def forward(self, encoder: Tensor, predictor: Tensor) -> Tensor:
        return self.layer(functional.dropout(self.activation(encoder + predictor), self.dropout))


@outside_compiler
def _wrapped_layer_loss(
    layer: Callable[[Tensor], Tensor],
    encoder_out: Tensor,
    predictor_out: Tensor,
    *indices: Tensor,
    **options: Any,
) -> Any:
    check_tensors(JOINER, (encoder_out, predictor_out), indices)
    check_ranks(JOINER, (encoder_out, predictor_out))
    dispatch.refuse_func_transforms()
    try:
        weight, bias = affine.weight_and_bias(layer, encoder_out)
    except affine.NotAffine as error:
        fault = str(error)
    else:
        inputs = encoder_out.to(weight.dtype), predictor_out.to(weight.dtype), weight, bias
        return joint_rnnt_loss(*inputs, *indices, **options)

    warn_of_tiling(layer, f"the joiner's output layer {fault}")
    activation, slope = options.pop("activation", "tanh"), options.pop("negative_slope", 0.01)
    joiner = _UnfusedJoiner(layer, activation, slope, options.pop("dropout", 0.0))
    return tiled_rnnt_loss(joiner, encoder_out, predictor_out, *indices, **options)


def layer_loss(
    layer: Callable[[Tensor], Tensor],
    encoder_out: Tensor,
    predictor_out: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    **options: Any,
) -> Any:
    """:func:`joint_rnnt_loss`, with a layer from rows (N, H) to logits (N, V) for its weight and bias.

    The warning that a layer cannot be fused is given once for each layer object.
    """
    indices = targets, logit_lengths, target_lengths
    parameters = _plain_parameters(layer, encoder_out)
    if parameters is None:
        return _wrapped_layer_loss(layer, encoder_out, predictor_out, *indices, **options)
    return joint_rnnt_loss(encoder_out, predictor_out, *parameters, *indices, **options)
