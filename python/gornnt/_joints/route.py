"""Chooses how a joint's loss is computed: fused, tiled, or from its stored logits.

A faster way is taken only where it is known to give what the joint's own code would.
"""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, functional

from .._joint_batch import JointBatch
from .._ops import dispatch
from .._options import OPTIONS, Options, check_choices
from .._tiled import tiled_rnnt_loss
from . import affine, hooks, trial
from .trial import Call

# By exact class, since a subclass may compute something else.
_ACTIVATION_MODULES = {
    "torch.Identity": "identity",
    "torch.LeakyReLU": "leaky_relu",
    "torch.ReLU": "relu",
    "torch.Sigmoid": "sigmoid",
    "torch.SiLU": "silu",
    "torch.Tanh": "tanh",
    "torch.GELU": "gelu",
    "transformers.GELUActivation": "gelu",
    "transformers.GELUTanh": "gelu_tanh",
    "transformers.LinearActivation": "identity",
    "transformers.NewGELUActivation": "gelu_tanh",
    "transformers.SiLUActivation": "silu",
}


class Additive(NamedTuple):
    """A joint of the form ``finish(layer(dropout(activation(encoder_out + predictor_out))))``."""

    layer: Module
    options: Mapping[str, Any]
    """The fused joiner's: the activation, any dropout, and ``hat``."""
    finish: Callable[[Tensor], Tensor] | None = None
    """A normalisation, which the loss does not need since it normalises itself."""


class Joint(NamedTuple):
    """The part of a model that turns a frame and a prediction into a cell's logits."""

    call: Call
    """The model's own code."""
    parts: Sequence[Module]
    """The modules that it calls."""
    additive: Additive | str
    """Its form, or a sentence that says why it has none that can be fused."""

    def modules(self) -> list[Module]:
        return list(dict.fromkeys(module for part in self.parts for module in part.modules()))


def additive(activation: Any, layer: Any, **options: Any) -> Additive | str:
    """The form of a joint whose activation is a module."""
    if not isinstance(layer, Module):
        return "the joiner's output layer is not a module"
    name = _ACTIVATION_MODULES.get(hooks.class_name(type(activation)))
    if name is None or not hooks.runs_code_of(activation, ("torch.", "transformers.")):
        return f"the joint's activation, {type(activation).__name__}, is not a known one"
    if name == "leaky_relu":
        options["negative_slope"] = activation.negative_slope
    options["activation"] = "gelu_tanh" if getattr(activation, "approximate", "") == "tanh" else name
    return Additive(layer, options)


def hidden_activations(encoder: Tensor, predictor: Tensor, options: Mapping[str, Any]) -> Tensor:
    """What the fused joiner gives its output layer, in plain PyTorch."""
    name, slope = (options.get(key, OPTIONS[key].default) for key in ("activation", "negative_slope"))
    check_choices(Options(activation=name))
    activations: dict[str, Callable[[Tensor], Tensor]] = {
        "tanh": torch.tanh,
        "relu": torch.relu,
        "sigmoid": torch.sigmoid,
        "gelu": functional.gelu,
        "gelu_tanh": partial(functional.gelu, approximate="tanh"),
        "silu": functional.silu,
        "leaky_relu": partial(functional.leaky_relu, negative_slope=slope),
        "identity": lambda x: x,
    }
    hidden = functional.dropout(activations[name](encoder + predictor), options.get("dropout", 0.0))
    if options.get("adapter_dropout"):
        return torch.cat([hidden, functional.dropout(hidden, options["adapter_dropout"])], -1)
    return hidden


class Fused(NamedTuple):
    """A joint as plain tensors, which no later change to its modules can reach."""

    encoder_out: Tensor
    predictor_out: Tensor
    weight: Tensor
    """(V, H), or (V, 2H) with ``adapter_dropout``."""
    bias: Tensor | None
    options: Mapping[str, Any]
    finish: Callable[[Tensor], Tensor] | None

    def batch(self, *indices: Tensor, **options: Any) -> JointBatch:
        encoder_out, predictor_out = self.encoder_out, self.predictor_out
        if self.options.get("adapter_dropout"):
            encoder_out, predictor_out = (torch.cat([t, t], -1) for t in (encoder_out, predictor_out))
        options = {**self.options, **options}
        return JointBatch(encoder_out, predictor_out, self.weight, self.bias, *indices, **options)

    def call(self, encoder: Tensor, predictor: Tensor) -> Tensor:
        logits = functional.linear(
            hidden_activations(encoder, predictor, self.options), self.weight, self.bias
        )
        return logits if self.finish is None else self.finish(logits)


class Unfused(NamedTuple):
    reason: str
    """A sentence, without its full stop."""
    can_be_tiled: bool = False


def plain_parameters(layer: object, like: Tensor) -> tuple[Tensor, Tensor | None] | None:
    """The weight and bias of a layer that is known to do nothing but apply them."""
    if not (
        isinstance(layer, torch.nn.Linear)
        and type(layer).forward is _LINEAR_FORWARD
        and type(layer).__call__ is torch.nn.Linear.__call__
        and "forward" not in layer.__dict__
        and not hooks.own_hooks(layer)
        and not hooks.users_hook(())
    ):
        return None
    weight = layer.weight
    # A subclass, such as a quantised tensor, has a linear of its own. A tracer's wraps the input too.
    return (weight, layer.bias) if type(weight) in (torch.nn.Parameter, Tensor, type(like)) else None


_LINEAR_FORWARD = torch.nn.Linear.forward


def _fuse(form: Additive, encoder_out: Tensor, predictor_out: Tensor) -> Fused:
    """Raises affine.NotAffine."""
    layer, options = form.layer, dict(form.options)
    like = encoder_out.new_empty(
        (0, encoder_out.shape[-1]), dtype=torch.result_type(encoder_out, predictor_out)
    )
    if parameters := plain_parameters(layer, like):
        inputs = dispatch.joiner_inputs(encoder_out.to(like.dtype), predictor_out.to(like.dtype), *parameters)
        return Fused(inputs[0], inputs[1], inputs[2], inputs[3] if inputs[3:] else None, options, form.finish)

    modules = list(layer.modules())
    if not all(map(hooks.is_known, modules)):
        rows = encoder_out[:1, :2].flatten(0, 1).to(like.dtype)
        if trial.run(layer, modules, rows).keeps:
            raise affine.NotAffine("would get other rows than the real ones")
    weight, bias, adapter_dropout = affine.weight_and_bias(layer, like)
    if adapter_dropout:
        options["adapter_dropout"] = adapter_dropout
    return Fused(
        encoder_out.to(weight.dtype), predictor_out.to(weight.dtype), weight, bias, options, form.finish
    )


def choose(joint: Joint, encoder_out: Tensor, predictor_out: Tensor) -> Fused | Unfused:
    """Takes the joint's inputs as (B, T, H1) and (B, U+1, H2)."""
    modules = joint.modules()
    # A hook that only stores its arguments cannot be told from any other, so each gets the real ones.
    if reason := hooks.users_hook(modules):
        return Unfused(reason)
    if isinstance(joint.additive, str):
        reason = joint.additive
    else:
        try:
            return _fuse(joint.additive, encoder_out, predictor_out)
        except affine.NotAffine as fault:
            reason = f"the joiner's output layer {fault}"
    if obstacle := trial.why_not_tiled(joint.call, modules, encoder_out, predictor_out):
        return Unfused(f"{reason}, and the joint {obstacle}")
    return Unfused(reason, can_be_tiled=True)


_warned: weakref.WeakKeyDictionary[Module, set[bool]] = weakref.WeakKeyDictionary()


def warn(owner: Module, route: Unfused) -> None:
    """Says once for each module that it is tiled, and once that its logits are stored."""
    said = _warned.setdefault(owner, set())
    if route.can_be_tiled not in said:
        said.add(route.can_be_tiled)
        instead = (
            "The loss calls it on tiles of cells instead, as gornnt.tiled_rnnt_loss does, which is slower."
            if route.can_be_tiled
            else "The model's own code computes all the logits instead, which takes more time and memory."
        )
        warnings.warn(f"{route.reason}, so it cannot be fused. {instead}", stacklevel=1)


class _OnRows(Module):
    """Gives a joint the rows of a tile as utterances of one frame and one column.

    It holds the joint's modules, so that the tiled loss finds those that are sharded.
    """

    def __init__(self, call: Call, parts: Sequence[Module]) -> None:
        super().__init__()
        self.call, self.parts = call, torch.nn.ModuleList(parts)

    def forward(self, encoder_rows: Tensor, predictor_rows: Tensor) -> Tensor:
        return self.call(encoder_rows[:, None, None], predictor_rows[:, None, None])[:, 0, 0]


def tiled_loss(call: Call, parts: Sequence[Module], *tensors: Tensor, **options: Any) -> Any:
    return tiled_rnnt_loss(_OnRows(call, parts), *tensors, **options)
