"""The state that a call of a joiner reads or leaves behind, so that the call can be repeated or undone."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._ops.dispatch import autocast_dtype
from .sharding import is_fsdp1

# A module's parameters, children and hooks. FSDP changes them at each call, and keeps track of that itself.
_REGISTRIES = frozenset(vars(Module())) - {"training", "_buffers"}


class RandomState:
    """That of PyTorch's default generators, for the CPU and for a device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._states = [torch.get_rng_state()]
        if device.type == "cuda":
            self._states.append(torch.cuda.get_rng_state(device))

    def has_moved(self) -> bool:
        return not all(map(torch.equal, self._states, RandomState(self._device)._states))

    def restore(self) -> None:
        torch.set_rng_state(self._states[0])
        if self._device.type == "cuda":
            torch.cuda.set_rng_state(self._states[1], self._device)

    @contextlib.contextmanager
    def replayed(self) -> Iterator[None]:
        """Draws the same numbers again, and then goes on from where the generators were."""
        now = RandomState(self._device)
        self.restore()
        try:
            yield
        finally:
            now.restore()


class Modes:
    """Autograd's and autocast's modes on a tensor's device, as they are now."""

    def __init__(self, like: Tensor) -> None:
        self._kind, self._dtype, self._grad = like.device.type, autocast_dtype(like), torch.is_grad_enabled()

    @contextlib.contextmanager
    def entered(self, and_grad_mode: bool = False) -> Iterator[None]:
        """With `and_grad_mode`, a no_grad of the caller's holds too."""
        grad = self._grad and (torch.is_grad_enabled() or not and_grad_mode)
        # With autocast's cache, the gradients that several calls give a weight would be summed in 16 bits.
        autocast = torch.autocast(self._kind, self._dtype, self._dtype is not None, cache_enabled=False)
        with torch.set_grad_enabled(grad), autocast:
            yield


def _is_container(value: object) -> bool:
    return isinstance(value, list | dict | set)


def _is_same(now: Any, before: Any) -> bool:
    """Tensors count as the same: weight norm and pruning set the weight anew at each call."""
    if isinstance(now, Tensor) and isinstance(before, Tensor):
        return True
    if _is_container(now) and type(now) is type(before):
        return len(now) == len(before)
    return now is before or (
        isinstance(now, int | float | str) and type(now) is type(before) and now == before
    )


class Snapshot:
    """The attributes and buffers of some modules, and the random generators."""

    def __init__(self, modules: Sequence[Module], device: torch.device) -> None:
        self._random = RandomState(device)
        # FullyShardedDataParallel keeps its own state in the attributes of the modules that it wraps.
        plain = () if any(map(is_fsdp1, modules)) else modules
        self._attributes = [(m, {n: v for n, v in vars(m).items() if n not in _REGISTRIES}) for m in plain]
        self._contents = {
            id(value): (value, copy.copy(value))
            for _, attributes in self._attributes
            for value in attributes.values()
            if _is_container(value)
        }
        self._buffers = [
            (f"{type(m).__name__}.{name}", buffer, buffer.detach().clone())
            for m in modules
            for name, buffer in m.named_buffers(recurse=False)
        ]

    def changed(self) -> str | None:
        """The name of a buffer or an attribute that has changed, if one has."""
        for name, buffer, before in self._buffers:
            if buffer.shape != before.shape or bool(((buffer != before) & (before == before)).any()):
                return name
        for module, attributes in self._attributes:
            for name in vars(module).keys() - _REGISTRIES:
                value = attributes.get(name)
                value = self._contents[id(value)][1] if _is_container(value) else value
                if not _is_same(vars(module)[name], value):
                    return f"{type(module).__name__}.{name}"
        return None

    def restore_attributes(self) -> None:
        for module, attributes in self._attributes:
            for name in vars(module).keys() - _REGISTRIES - attributes.keys():
                del vars(module)[name]
            vars(module).update(attributes)
        for container, before in self._contents.values():
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(before)

    def restore(self) -> None:
        self._random.restore()
        self.restore_attributes()
        for _, buffer, before in self._buffers:
            if buffer.shape == before.shape:
                buffer.data.copy_(before)
            else:  # a quantiser's observer takes its size from its first input
                buffer.data = before


def tolerance(dtypes: Sequence[torch.dtype]) -> float:
    """How far, relative to its norm, rounding may move a result that was computed in these types.

    Equal bits cannot be demanded: some kernels sum in an order that changes from call to call.
    """
    eps = max((torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point), default=0.0)
    return max(eps, float(eps**0.5) / 8 if eps < 1e-4 else 0)


def agree(got: Tensor, want: Tensor, within: float) -> Tensor:
    """Whether each vector along the last dimension is close to its twin, and not finite where that is not."""
    wide = torch.promote_types(want.dtype, torch.float32)
    same_gaps = (got.isfinite() == want.isfinite()).all(-1)
    got, want = (t.detach().to(wide).nan_to_num(0, 0, 0) for t in (got, want))
    close: Tensor = torch.linalg.vector_norm(got - want, dim=-1) <= within * torch.linalg.vector_norm(
        want, dim=-1
    )
    return close & same_gaps
