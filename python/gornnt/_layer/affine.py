"""Gets the weight and bias of an output layer as it computes, whatever wraps it.

LoRA, weight and spectral norm, pruning, weight quantisation and FSDP all act when the layer is called. An
affine layer gives up its effective weight and bias, with their gradients, when it is called on the identity
and a row of zeros.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn.modules import module as torch_module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .._ops.dispatch import autocast_dtype

_TEST_ROWS = 4
_FLOAT_TYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64
_RANDOM = "draws random numbers for each cell, as dropout does"
_OWN_GRADIENT = "cuts or changes its input's gradient, as detach, no_grad and an autograd.Function do"
_HOOKED = "has a backward hook, which must see each cell's gradient"

# ATen's operators that are affine in all of their tensors at once, and those that are in one factor.
_SUMS = frozenset(
    "add add_ sub sub_ rsub neg cat stack clone copy_ _to_copy alias view _unsafe_view _reshape_alias expand "
    "t transpose permute squeeze squeeze_ unsqueeze select slice split split_with_sizes unbind".split()
)
_PRODUCTS = frozenset("mm bmm addmm addmm_ mkldnn_linear mul mul_ div div_".split())


class NotAffine(Exception):
    """The message completes "the layer ..."."""


class _Watcher(TorchDispatchMode):
    """Follows the probe through the layer, and notes the first operator that is not affine in it.

    Values alone cannot tell. An adapter that starts from zero is affine in value but not in its gradient,
    and 8-bit activations are as close to affine as bfloat16's rounding is.
    """

    def __init__(self, layer: Callable[[Tensor], Tensor], probe: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.layer, self.rows = layer, len(probe)
        # By id. Holding the tensors keeps the ids unique.
        self.dependent: dict[int, Tensor] = {id(probe): probe}
        self.detached: set[int] = set()
        self.wants_gradients = torch.is_grad_enabled()
        self.fault: str | None = None
        self.buffers: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        takes_only_shapes = name.endswith("_like") or name.startswith("new_")
        operands = [
            t for t in tree_leaves((args, kwargs)) if id(t) in self.dependent and not takes_only_shapes
        ]
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if self.fault is None and operands:
            # Under inference_mode, composite operators such as linear arrive whole.
            if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
                with self:
                    return func.decompose(*args, **kwargs)
            if name != "detach" and any(map(self.is_cut_off, operands)):
                self._note(_OWN_GRADIENT)
            elif not self._is_affine(name, operands, args, kwargs):
                self._note(_RANDOM if is_random else f"applies {name} to its input")
        result = func(*args, **kwargs)
        outputs = {id(t): t for t in tree_leaves(result) if isinstance(t, Tensor)}
        # Noise on the weights is drawn once a call, and is the same for every cell.
        if self.fault is None and is_random and any(t.numel() % self.rows == 0 for t in outputs.values()):
            self._note(_RANDOM)
        if operands:
            self.dependent |= outputs
            if name == "detach" or (self.wants_gradients and not torch.is_grad_enabled()):
                self.detached |= outputs.keys()
        return result

    def is_cut_off(self, t: Tensor) -> bool:
        """Whether autograd did not record how t was computed. FSDP's own Function changes no gradient."""
        return id(t) in self.detached and type(t.grad_fn).__name__ != "RegisterPostBackwardFunctionBackward"

    def _is_affine(self, name: str, operands: list[Tensor], args: Any, kwargs: dict[str, Any]) -> bool:
        if name == "detach":  # harmless until the result is used, and autograd does it to what it saves
            return True
        if kwargs.get("dtype") not in (None, *_FLOAT_TYPES):
            return False
        if name in ("div", "div_"):
            return id(args[1]) not in self.dependent and not kwargs.get("rounding_mode")
        if name in ("addmm", "addmm_"):
            return id(args[1]) not in self.dependent or id(args[2]) not in self.dependent
        return name in _SUMS or (name in _PRODUCTS and len(operands) == 1)

    def _note(self, fault: str) -> None:
        self.fault = fault
        if isinstance(self.layer, torch.nn.Module):
            self.buffers = [(buffer, buffer.detach().clone()) for buffer in self.layer.buffers()]

    def restore_buffers(self) -> None:
        """A quantiser's observer or a batch norm must not keep statistics of the probe."""
        for buffer, before in self.buffers:
            buffer.data = before


def has_backward_hooks(layer: torch.nn.Module) -> bool:
    if layer._backward_pre_hooks or layer._backward_hooks:
        return True
    return bool(torch_module._global_backward_pre_hooks) or bool(torch_module._global_backward_hooks)


def _has_users_hooks(t: Tensor) -> bool:
    """Those of FSDP and FlopCounterMode only note that backward has come this far."""
    hooks = (getattr(hook, "func", hook) for hook in (t._backward_hooks or {}).values())
    modules = (str(getattr(hook, "__module__", "")) for hook in hooks)
    return any(not module.startswith(("torch.distributed.", "torch.autograd.")) for module in modules)


def _probe(like: Tensor) -> tuple[Tensor, float]:
    """The scaled identity, a row of zeros and the test rows; and the scale."""
    hidden = like.shape[-1]
    # The scale is a power of two. It keeps the bias from rounding away the weights, and float16 finite.
    in_bfloat16 = (autocast_dtype(like) or like.dtype) == torch.bfloat16 and like.dtype != torch.float16
    scale = 2.0**20 if in_bfloat16 else 2.0**10
    probe = like.new_zeros(hidden + 1 + _TEST_ROWS, hidden)
    probe[:hidden].fill_diagonal_(scale)
    # These look random, but leave the generator alone.
    probe[hidden + 1 :] = (
        torch.arange(_TEST_ROWS * hidden, device=like.device).square().sin().view(-1, hidden)
    )
    # A layer may hook its input only if that has a gradient. It is no leaf, as a layer may work in place.
    return probe.requires_grad_(torch.is_grad_enabled()).clone(), scale


def _is_trained(logits: Tensor, probe_node: Node | None) -> bool:
    """Whether the gradient of these logits reaches any leaf but the probe's."""
    pending, seen = [logits.grad_fn], {probe_node}
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        if not node.next_functions:
            return True
        seen.add(node)
        pending += [before for before, _ in node.next_functions]
    return False


def _predicts(weight: Tensor, bias: Tensor, rows: Tensor, logits: Tensor, eps: float) -> bool:
    """Whether the weight and bias give these logits. This catches a layer that mixes rows or skips ATen."""
    with torch.no_grad(), torch.autocast(rows.device.type, enabled=False):
        error = torch.addmm(bias, rows.to(weight.dtype), weight.T) - logits
        tolerance = 8 * eps * (weight.norm(dim=1) + bias.abs())
        return bool(((error.abs() <= tolerance) & tolerance.isfinite()).all())


def weight_and_bias(layer: Callable[[Tensor], Tensor], like: Tensor) -> tuple[Tensor, Tensor]:
    """Calls the layer once, on rows of the width, type and device of `like`. Raises NotAffine."""
    if isinstance(layer, torch.nn.Module) and any(map(has_backward_hooks, layer.modules())):
        raise NotAffine(_HOOKED)
    probe, scale = _probe(like)
    probe_node = probe.grad_fn  # a layer that works in place replaces it
    with _Watcher(layer, probe) as watcher:
        logits = layer(probe)
    if watcher.fault is not None:
        watcher.restore_buffers()
        raise NotAffine(watcher.fault)
    if not isinstance(logits, Tensor) or logits.dim() != 2 or len(logits) != len(probe):
        raise NotAffine("does not return a row of logits for each row of its input")
    if id(logits) not in watcher.dependent:
        raise NotAffine("computes outside PyTorch's operators")
    if watcher.is_cut_off(logits):
        raise NotAffine(_OWN_GRADIENT)
    if any(map(_has_users_hooks, watcher.dependent.values())):
        raise NotAffine(_HOOKED)
    if not _is_trained(logits, probe_node):
        logits = logits.detach()  # spares the joiner a frozen layer's weight gradient

    hidden = like.shape[-1]
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    columns, bias, tests = wide.split([hidden, 1, _TEST_ROWS])  # type: ignore[no-untyped-call]
    weight, bias = ((columns - bias) / scale).T, bias[0]
    # TF32 rounds a float32 GEMM's inputs as float16 does.
    eps = max(torch.finfo(t).eps for t in (logits.dtype, autocast_dtype(like) or like.dtype, torch.float16))
    if not _predicts(weight, bias, probe[hidden + 1 :], tests, eps):
        raise NotAffine("gives logits that no finite weight and bias give")
    # A layer under mixed precision may take or return a wider type than it computes in.
    dtype = min(logits.dtype, like.dtype, key=lambda t: t.itemsize)
    return weight.to(dtype).contiguous(), bias.to(dtype)
