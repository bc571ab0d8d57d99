"""The costs of a framework's joint module: fused where its parts are known, and otherwise tiled."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module, ModuleList

from .._layer.loss import layer_loss, warn_of_tiling
from .._tiling.loss import tiled_rnnt_loss
from .._tiling.tiles import Joiner
from .support import Inputs, shadowed

# By exact class, since a subclass may compute something else.
_ACTIVATIONS = {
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


def class_name(value: object) -> str:
    """The top-level package and the name of a value's class."""
    return f"{type(value).__module__.partition('.')[0]}.{type(value).__name__}"


def is_wrapped(module: Module) -> bool:
    """Whether calling a module does more than its class's forward. FSDP's gathering does not count."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    hooks += [*module._backward_pre_hooks.values(), *module._backward_hooks.values()]
    foreign = (not str(getattr(hook, "__module__", "")).startswith("torch.distributed") for hook in hooks)
    return "forward" in module.__dict__ or any(foreign)


def activation_options(activation: Any) -> dict[str, Any] | None:
    """The fused joiner's options for an activation module, or None if it has none."""
    name = _ACTIVATIONS.get(class_name(activation))
    if name is None or is_wrapped(activation):
        return None
    if name == "leaky_relu":
        return {"activation": name, "negative_slope": activation.negative_slope}
    return {"activation": "gelu_tanh" if getattr(activation, "approximate", "") == "tanh" else name}


class _OnRows(Module):
    """Gives a function of (N, 1, 1, H), utterances of one frame and one column, the rows of a tile.

    It holds the modules that the function calls, so that the tiled loss finds those that FSDP shards.
    """

    def __init__(self, function: Joiner, parts: Iterable[Module]) -> None:
        super().__init__()
        self.function, self.parts = function, ModuleList(parts)

    def forward(self, encoder_rows: Tensor, predictor_rows: Tensor) -> Tensor:
        return self.function(encoder_rows[:, None, None], predictor_rows[:, None, None])[:, 0, 0]


class Costs(NamedTuple):
    """Computes each utterance's cost from the joint's inputs, (B, T, H) and (B, U+1, H), for one batch."""

    joint: Module
    targets: Tensor
    logit_lengths: Tensor
    target_lengths: Tensor
    options: dict[str, Any]

    def _arguments(self, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        return *inputs, self.targets.to(inputs[0].device), self.logit_lengths, self.target_lengths

    def fused(self, inputs: Inputs, layer: Module, **options: Any) -> Tensor:
        options |= self.options
        costs: Tensor = layer_loss(layer, *self._arguments(inputs), reduction="none", **options)
        return costs

    def tiled(self, inputs: Inputs, joiner: Joiner, parts: Iterable[Module], reason: str) -> Tensor:
        warn_of_tiling(self.joint, f"{type(self.joint).__name__} {reason}")
        costs: Tensor = tiled_rnnt_loss(
            _OnRows(joiner, parts), *self._arguments(inputs), reduction="none", **self.options
        )
        return costs

    def additive(self, inputs: Inputs, activation: Any, layer: Module) -> Tensor:
        """For the logits ``layer(activation(encoder_out + predictor_out))``."""
        if options := activation_options(activation):
            return self.fused(inputs, layer, **options)
        parts = [part for part in (activation, layer) if isinstance(part, Module)]
        reason = f"has an activation, {type(activation).__name__}, that is unknown or has hooks"
        return self.tiled(inputs, lambda e, p: layer(activation(e + p)), parts, reason)

    def of_joint(
        self,
        inputs: Inputs,
        call: Callable[[Any, Tensor, Tensor], Tensor],
        from_parts: Callable[[Inputs], Tensor] | None,
    ) -> Tensor:
        """For any joint, which ``call(joint, encoder_out, predictor_out)`` calls as its framework does.

        ``from_parts`` computes the costs from the joint's children. It is None for a user's own forward.
        """
        joint = self.joint
        if is_wrapped(joint):
            return self.tiled(inputs, functools.partial(call, joint), [joint], "has hooks")
        if from_parts is None:
            joiner, reason = functools.partial(call, joint.forward), "has a forward of its own"
            from_parts = functools.partial(self.tiled, joiner=joiner, parts=joint.children(), reason=reason)
        return within(joint, from_parts, inputs)


def within(joint: Module, function: Callable[[Inputs], Tensor], inputs: Inputs) -> Tensor:
    """Runs a function as the joint's forward, around which FSDP gathers and reduces its parameters."""
    with shadowed(joint, forward=lambda *given: function(given)):
        costs: Tensor = joint(*inputs)
    return costs


def with_gradient_of(value: Tensor, source: Tensor) -> Tensor:
    """For the frameworks that report one thing and differentiate another."""
    return (value.detach() + (source - source.detach())).where(source.isfinite(), source)
