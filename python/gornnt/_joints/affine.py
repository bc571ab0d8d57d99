"""Gets the weight and bias of an output layer as it computes, whatever wraps it.

LoRA, weight and spectral norm, pruning, weight quantisation and FSDP all act when the layer is called. An
affine layer gives up its effective weight and bias, with their gradients, when it is called on the identity
and a row of zeros.

LoRA with dropout computes W h + b + BA (m * h) for a mask m. That is affine in h and m * h together, so the
probe gets twice the columns, and its second half stands in for the dropout's output.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn import Module, functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .._ops.dispatch import autocast_dtype
from .._tiled.state import Snapshot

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
_COPIES = frozenset("clone _to_copy alias detach view".split())
_PRODUCTS = frozenset("mm bmm addmm addmm_ mkldnn_linear mul mul_ div div_".split())

# The autograd Functions of FSDP and DeepSpeed, whose gradients are the true ones.
_FAITHFUL_NODES = (
    "RegisterPostBackwardFunctionBackward",
    "PreBackwardFunctionForModuleBackward",
    "PostBackwardFunctionModuleBackward",
    "LinearFunctionForZeroStage3Backward",
)


class NotAffine(Exception):
    """The message completes "the layer ..."."""


class _Watcher(TorchDispatchMode):
    """Follows the probe through the layer, and notes the first operator that is not affine in it.

    Values alone cannot tell. An adapter that starts from zero is affine in value but not in its gradient,
    and 8-bit activations are as close to affine as bfloat16's rounding is.
    """

    def __init__(self, probe: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.rows = len(probe)
        # By id. Holding the tensors keeps the ids unique.
        self.dependent: dict[int, Tensor] = {id(probe): probe}
        self.copies = {id(probe)}
        self.detached: set[int] = set()
        self.wants_gradients = torch.is_grad_enabled()
        self.fault: str | None = None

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
                self.fault = _OWN_GRADIENT
            elif not self._is_affine(name, operands, args, kwargs):
                self.fault = _RANDOM if is_random else f"applies {name} to its input"
        result = func(*args, **kwargs)
        outputs = {id(t): t for t in tree_leaves(result) if isinstance(t, Tensor)}
        # Noise on the weights is drawn once a call, and is the same for every cell.
        if self.fault is None and is_random and any(t.numel() % self.rows == 0 for t in outputs.values()):
            self.fault = _RANDOM
        if operands:
            self.dependent |= outputs
            if name in _COPIES and id(args[0]) in self.copies and result.shape == args[0].shape:
                self.copies.add(id(result))
            if name == "detach" or (self.wants_gradients and not torch.is_grad_enabled()):
                self.detached |= outputs.keys()
        return result

    def is_cut_off(self, t: Tensor) -> bool:
        """Whether autograd did not record how t was computed."""
        return id(t) in self.detached and type(t.grad_fn).__name__ not in _FAITHFUL_NODES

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


class _DropoutReplacer(TorchFunctionMode):
    """Gives the first dropout of the layer's whole input the probe's second half for its output."""

    def __init__(self, watcher: _Watcher, second_half: Tensor | None) -> None:
        super().__init__()
        self.watcher, self.second_half = watcher, second_half
        self.probability = 0.0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, watcher = kwargs or {}, self.watcher
        if func is functional.dropout and id(args[0]) in watcher.copies and not watcher.is_cut_off(args[0]):
            drops = kwargs["training"] and 0 < kwargs["p"] <= 1 and not kwargs["inplace"]
            if drops and not self.probability:
                self.probability = kwargs["p"]
                if self.second_half is not None:
                    watcher.dependent[id(self.second_half)] = self.second_half
                    return self.second_half.to(args[0])
        return func(*args, **kwargs)


def _has_users_hooks(t: Tensor) -> bool:
    """Those of FSDP and FlopCounterMode only note that backward has come this far."""
    hooks = (getattr(hook, "func", hook) for hook in (t._backward_hooks or {}).values())
    modules = (str(getattr(hook, "__module__", "")) for hook in hooks)
    return any(not module.startswith(("torch.distributed.", "torch.autograd.")) for module in modules)


class _Probe:
    """The rows that the layer is called on: the scaled identity, a row of zeros and the test rows.

    The scale, a power of two, keeps the bias from rounding away the weights. But it divides their gradient on
    its way into the layer, where float16 would flush the small entries to zero. So in float16 the gradient
    takes two more blocks of rows, +1/2 and -1/2 times the identity, whose difference has no bias in it.
    """

    def __init__(self, like: Tensor, width: int) -> None:
        dtype = autocast_dtype(like) or like.dtype
        self.width, self.in_float16 = width, torch.float16 in (dtype, like.dtype)
        self.scale = 2.0**20 if dtype == torch.bfloat16 and not self.in_float16 else 2.0**10
        self.sizes = [width, 1, _TEST_ROWS] + [width, width] * self.in_float16
        rows = like.new_zeros(sum(self.sizes), width)
        identity, _, self.tests, *halves = rows.split(self.sizes)  # type: ignore[no-untyped-call]
        for block, value in zip([identity, *halves], (self.scale, 0.5, -0.5), strict=False):
            block.fill_diagonal_(value)
        # These look random, but leave the generator alone.
        self.tests.copy_(torch.arange(_TEST_ROWS * width, device=like.device).square().sin().view(-1, width))
        # A layer may hook its input only if that has a gradient. It is no leaf, as a layer may work in place.
        sides = torch.split(rows, like.shape[-1], 1)
        leaves = [side.detach().requires_grad_(torch.is_grad_enabled()) for side in sides]
        self.halves: list[Tensor] = [leaf.clone(memory_format=torch.contiguous_format) for leaf in leaves]
        self.nodes = {half.grad_fn for half in self.halves}

    def read(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The weight, the bias and the test rows' logits, in float32 or wider."""
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        columns, bias, tests, *halves = wide.split(self.sizes)  # type: ignore[no-untyped-call]
        columns = (columns - bias) / self.scale
        if halves:
            difference = halves[0] - halves[1]
            columns = columns.detach() + (difference - difference.detach())
        return columns.T, bias[0], tests


def _is_trained(logits: Tensor, probe_nodes: set[Node | None]) -> bool:
    """Whether the gradient of these logits reaches any leaf but the probe's."""
    pending, seen = [logits.grad_fn], set(probe_nodes)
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


def _check(watcher: _Watcher, logits: object) -> None:
    if watcher.fault is not None:
        raise NotAffine(watcher.fault)
    if not isinstance(logits, Tensor) or logits.dim() != 2 or len(logits) != watcher.rows:
        raise NotAffine("does not return a row of logits for each row of its input")
    if id(logits) not in watcher.dependent:
        raise NotAffine("computes outside PyTorch's operators")
    if watcher.is_cut_off(logits):
        raise NotAffine(_OWN_GRADIENT)
    if any(map(_has_users_hooks, watcher.dependent.values())):
        raise NotAffine(_HOOKED)


class _NeedsSecondHalf(NotAffine):
    """The layer applies dropout to its input, and the probe had no columns for that."""


def _measure(layer: Module, like: Tensor, with_dropout: bool) -> tuple[Tensor, Tensor, float]:
    hidden = like.shape[-1]
    probe = _Probe(like, 2 * hidden if with_dropout else hidden)
    watcher = _Watcher(probe.halves[0])
    replacer = _DropoutReplacer(watcher, probe.halves[1] if with_dropout else None)
    try:
        with watcher, replacer:
            logits = layer(probe.halves[0])
    except Exception as error:  # it may need the whole batch, and any other error will come again with that
        raise NotAffine(f"fails on rows that are not the batch's ({type(error).__name__})") from error
    if replacer.probability and not with_dropout:
        raise _NeedsSecondHalf(_RANDOM)
    _check(watcher, logits)
    if not _is_trained(logits, probe.nodes):
        logits = logits.detach()  # spares the joiner a frozen layer's weight gradient

    weight, bias, tests = probe.read(logits)
    # TF32 rounds a float32 GEMM's inputs as float16 does.
    eps = max(torch.finfo(t).eps for t in (logits.dtype, autocast_dtype(like) or like.dtype, torch.float16))
    if not _predicts(weight, bias, probe.tests, tests, eps):
        raise NotAffine("gives logits that no finite weight and bias give")
    if not replacer.probability:  # the dropout belongs to an adapter that is switched off
        weight = weight[:, :hidden]
    # A layer under mixed precision may take or return a wider type than it computes in.
    dtype = min(logits.dtype, like.dtype, key=lambda t: t.itemsize)
    return weight.to(dtype).contiguous(), bias.to(dtype), replacer.probability


def weight_and_bias(layer: Module, like: Tensor) -> tuple[Tensor, Tensor, float]:
    """Calls the layer on rows of the width, type and device of `like`.

    Also returns the probability of an adapter's dropout. If that is above 0, the weight is [W, BA].

    Raises:
        NotAffine: The layer and the random generators are then as they were, so that a quantiser's observer
            or a batch norm keeps no statistics of the probe.
    """
    modules = list(layer.modules())
    snapshot = Snapshot(modules, like.device)
    has_dropout = any(isinstance(m, torch.nn.Dropout) and m.training and m.p > 0 for m in modules)
    try:
        try:
            return _measure(layer, like, has_dropout)
        except _NeedsSecondHalf:  # the dropout is a function's, which no module gave away
            snapshot.restore()
            return _measure(layer, like, with_dropout=True)
    except NotAffine:
        snapshot.restore()
        raise
