"""Logits that are not computed until something other than the loss uses them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_leaves, tree_map_only

from .._joints import route, trial
from .._ops.dispatch import outside_compiler
from .._tiled.state import Modes, Snapshot, agree, tolerance
from .replace import within


class Source:
    """One call of a joint, from which either its loss or its logits can be computed later."""

    inputs: tuple[Tensor, Tensor]
    """(B or 1, T, H1) and (B, U+1, H2)."""
    tensors: Sequence[Tensor]
    """Those that the logits' gradient goes to."""
    width: int
    dtype: torch.dtype

    def __init__(self, owner: Module, inputs: tuple[Tensor, Tensor]) -> None:
        self.owner, self.inputs, self.modes = owner, inputs, Modes(inputs[0])
        self.logits: Tensor | None = None
        self.has_loss = False
        """Whether a loss has been computed without the logits, so that its gradient will not pass them."""
        self.suspect: str | None = None
        """What the warning should name if the logits are used, where the step knows better than the use."""

    def real(self, use: str | None) -> Tensor:
        """All the logits. `use` names what needs them, and is None if the user has asked for them."""
        if self.logits is None:
            if use is not None:
                route.warn(self.owner, route.Unfused(self.suspect or f"the joint's logits are used by {use}"))
            with self.modes.entered():
                self.logits = self._compute(self.inputs[0][:, :, None], self.inputs[1][:, None])
        return self.logits

    def _compute(self, encoder: Tensor, predictor: Tensor) -> Tensor:
        raise NotImplementedError

    def costs(self, frames: int, indices: Sequence[Tensor], options: Mapping[str, Any]) -> Tensor:
        """Each utterance's cost, on the first so many frames."""
        raise NotImplementedError

    def backward(self, logits: Tensor, grad: Tensor) -> Sequence[Tensor | None]:
        """The gradients of `tensors`, from that of some of the real logits."""
        raise NotImplementedError


class FusedSource(Source):
    def __init__(self, owner: Module, fused: route.Fused) -> None:
        # With nodes of their own, none of these lies on another's way to a parameter that they share.
        own = [t if t is None else t.view_as(t) for t in fused[:4]]
        self.fused = route.Fused(*own, fused.options, fused.finish)  # type: ignore[arg-type,call-arg]
        super().__init__(owner, self.fused[:2])
        self.tensors = [t for t in own if t is not None]
        self.width, self.dtype = len(fused.weight), fused.weight.dtype
        if fused.finish is not None:
            self.dtype = fused.finish(fused.weight.new_empty(0, self.width)).dtype

    def _compute(self, encoder: Tensor, predictor: Tensor) -> Tensor:
        return self.fused.call(encoder, predictor)

    def trimmed(self, frames: int) -> route.Fused:
        encoder_out = self.fused.encoder_out
        return (
            self.fused
            if frames == encoder_out.shape[1]
            else self.fused._replace(encoder_out=encoder_out[:, :frames])
        )

    def costs(self, frames: int, indices: Sequence[Tensor], options: Mapping[str, Any]) -> Tensor:
        fused = self.trimmed(frames)
        if fused.finish is None or options.get("clamp", 0) <= 0:
            return fused.batch(*indices, **options).loss("none")
        reason = "the joint applies a log-softmax, whose gradient the loss clamps"
        route.warn(self.owner, route.Unfused(reason, can_be_tiled=True))
        costs: Tensor = route.tiled_loss(fused.call, [], *fused[:2], *indices, reduction="none", **options)
        return costs

    def backward(self, logits: Tensor, grad: Tensor) -> Sequence[Tensor | None]:
        wanted = [t for t in self.tensors if t.requires_grad]
        grads = iter(torch.autograd.grad(logits, wanted, grad, retain_graph=True))
        return [next(grads) if t.requires_grad else None for t in self.tensors]


class TiledSource(Source):
    def __init__(
        self, owner: Module, joint: route.Joint, inputs: tuple[Tensor, Tensor], first_cell: Tensor
    ) -> None:
        super().__init__(owner, inputs)
        self.joint, self.first_cell = joint, first_cell
        self.snapshot = Snapshot(joint.modules(), first_cell.device)
        self.tensors = [
            *inputs,
            *(p for part in joint.parts for p in part.parameters() if type(p) is torch.nn.Parameter),
        ]
        self.width, self.dtype = len(first_cell), first_cell.dtype

    def _as_it_was(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Calls a function that runs the joint's code, with the modes and adapters of its call."""
        modules = self.joint.modules()

        def checked(*tensors: Tensor) -> Tensor:
            cell = trial.first_cell(self.joint.call, modules, *self.inputs)
            # The same kernels compute it on the same shapes, so 16 bits need no tolerance of their own.
            if (
                cell is None
                or len(cell) != self.width
                or not agree(cell, self.first_cell, tolerance([torch.float32]))
            ):
                raise RuntimeError(
                    f"{type(self.owner).__name__} has changed between its call and the use of its logits, "
                    "which a patched model computes only then. Take logits.clone() before the change"
                )
            return function(*tensors)

        now = Snapshot(modules, self.first_cell.device)
        self.snapshot.restore_attributes()
        try:
            result: Tensor = within(self.owner, checked, *tensors)
        finally:
            now.restore_attributes()
        return result

    def _compute(self, encoder: Tensor, predictor: Tensor) -> Tensor:
        return self._as_it_was(self.joint.call, encoder, predictor)

    def costs(self, frames: int, indices: Sequence[Tensor], options: Mapping[str, Any]) -> Tensor:
        def tiled(*inputs: Tensor) -> Any:
            return route.tiled_loss(
                self.joint.call, self.joint.parts, *inputs, *indices, reduction="none", **options
            )

        return self._as_it_was(tiled, self.inputs[0][:, :frames], self.inputs[1])

    def backward(self, logits: Tensor, grad: Tensor) -> Sequence[Tensor | None]:
        # The joint's code may use any tensor, so only a whole backward pass finds them all.
        if not torch.autograd._is_checkpoint_valid():  # type: ignore[no-untyped-call]
            raise RuntimeError(
                "an autograd.Function was given a patched model's logits before they were computed, which "
                "torch.autograd.grad cannot follow: give it logits.clone()"
            )
        torch.autograd.backward(logits, grad, retain_graph=True)
        return [None] * len(self.tensors)


class View(NamedTuple):
    """A part of a source's logits: all utterances and columns, the first frames, and a run of entries."""

    source: Source
    frames: int
    entries: range
    dtype: torch.dtype
    compute: Callable[[str | None], Tensor]

    @property
    def shape(self) -> tuple[int, int, int, int]:
        batch, columns = self.source.inputs[1].shape[:2]
        return batch, self.frames, columns, len(self.entries)


def _sliced(view: View, index: Any) -> View | None:
    index = list(index) if isinstance(index, tuple) else [index]
    if not all(type(part) is slice or part is Ellipsis for part in index) or index.count(...) > 1:
        return None
    gap = index.index(...) if ... in index else len(index)
    index[gap : gap + 1] = [slice(None)] * (4 - len(index) + (... in index))
    if len(index) != 4:
        return None
    batch, frames, columns, _ = (range(n)[part] for n, part in zip(view.shape, index, strict=True))
    entries = view.entries[index[3]]
    is_whole = (batch, frames, columns) == (range(view.shape[0]), range(len(frames)), range(view.shape[2]))
    return view._replace(frames=len(frames), entries=entries) if is_whole and entries.step == 1 else None


def _narrowed(view: View, dim: int, start: int, length: int) -> View | None:
    return (
        view._replace(frames=int(length)) if dim == 1 and start == 0 and 0 < length <= view.frames else None
    )


# What the frameworks do to logits on their way to the loss. Each gives the new view, if there is one.
_DEFERRED: dict[Any, Callable[..., View | None]] = {
    Tensor.__getitem__: _sliced,
    Tensor.narrow: _narrowed,
    Tensor.float: lambda view, **_: view._replace(dtype=torch.float32),
    Tensor.contiguous: lambda view, **_: view,
}

_PROPERTIES = (
    "shape dtype device ndim layout requires_grad grad_fn is_cuda is_cpu is_meta is_nested is_sparse"
)
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__, Tensor.__hash__),
}


class _InGraph(torch.autograd.Function):
    """Gives deferred logits a place in the graph.

    Every other use goes to the real logits, but a custom autograd.Function takes its input as it is given.
    """

    @staticmethod
    def forward(ctx: Any, view: View, *tensors: Tensor) -> Tensor:
        ctx.view = view
        logits: DeferredLogits = Tensor._make_wrapper_subclass(
            DeferredLogits, view.shape, dtype=view.dtype, device=tensors[0].device
        )
        logits.deferred_view = view
        return logits

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.view.source.backward(ctx.view.compute("an autograd.Function"), grad)


class DeferredLogits(Tensor):
    """A tensor of a joint's logits that has no memory. Any use of its values goes to the real ones."""

    deferred_view: View

    @staticmethod
    def of(view: View) -> "DeferredLogits":
        logits: DeferredLogits = _InGraph.apply(view, *view.source.tensors)  # type: ignore[no-untyped-call]
        return logits

    @staticmethod
    def whole(source: Source) -> "DeferredLogits":
        frames = source.inputs[0].shape[1]
        return DeferredLogits.of(View(source, frames, range(source.width), source.dtype, source.real))

    def _then(self, func: Callable[..., Tensor], args: Any, kwargs: Any) -> "DeferredLogits | None":
        """The deferred result of a method, if it has one."""
        before = self.deferred_view
        result: list[Tensor] = []
        view = _DEFERRED[func](before, *args, **kwargs) if before.source.logits is None else None

        def compute(use: str | None) -> Tensor:
            if not result:
                with before.source.modes.entered():
                    result.append(func(before.compute(use), *args, **kwargs))
            return result[0]

        # Under no_grad the result would be cut off from the graph, which a view does not record.
        if view is None or (self.requires_grad and not torch.is_grad_enabled()):
            return None
        return DeferredLogits.of(view._replace(compute=compute))

    @classmethod
    @outside_compiler
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if args and type(args[0]) is cls:
            # transformers drops the columns of a decoding step so, and those of a batch with no labels too.
            if func is Tensor.squeeze and args[1:] == (2,):
                return args[0]
            if func in (Tensor.register_hook, Tensor.retain_grad) and args[0].deferred_view.source.has_loss:
                raise RuntimeError(
                    f"{func.__name__} came after a patched model had computed its loss without these logits, "
                    "so that loss's gradient will not pass them: call it in a forward hook on the joint"
                )
            if func in _DEFERRED and (result := args[0]._then(func, args[1:], kwargs)) is not None:
                return result
        name = getattr(func, "__name__", str(func))
        use = f"the model's code ({func.__self__.__name__ if name == '__get__' else name})"
        args, kwargs = tree_map_only(cls, lambda t: t.deferred_view.compute(use), (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Compiled code reaches this, below autograd, without passing through __torch_function__."""
        if any(t.deferred_view.source.logits is None for t in tree_leaves((args, kwargs)) if type(t) is cls):
            raise RuntimeError(
                f"a patched model's logits reached {func} before they were computed: pass logits.clone()"
            )
        args, kwargs = tree_map_only(
            cls, lambda t: t.deferred_view.compute(None).detach(), (args, kwargs or {})
        )
        return func(*args, **kwargs)


def pending(logits: object) -> View | None:
    """The view of logits that are still deferred, or None for any other value."""
    if type(logits) is DeferredLogits and logits.deferred_view.source.logits is None:
        return logits.deferred_view
    return None


def computed(logits: Tensor, use: str | None) -> Tensor:
    """The real logits. `use` is as for Source.real."""
    return logits.deferred_view.compute(use) if type(logits) is DeferredLogits else logits
