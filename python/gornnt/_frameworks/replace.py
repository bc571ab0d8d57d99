"""Ways to replace a part of a model for the length of a step. None of them touches its state dict."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch.nn import Module

from .._ops.dispatch import outside_compiler


@contextlib.contextmanager
def shadowed(module: Module, **attributes: Any) -> Iterator[None]:
    """Hides attributes, methods or children of a module for a while."""
    own = module.__dict__
    hidden = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name, value in attributes.items():
            if own.get(name) is value:  # otherwise the step has set it anew, and that stands
                del own[name]
                if name in hidden:
                    own[name] = hidden[name]
            elif (
                type(value) is StandIn and vars(module)["_modules"].get(name) is value
            ):  # it has put back what it found
                module._modules[name] = value._stand_in_module


class Uncompiled:
    """Enters and leaves a context outside torch.compile, which still compiles what runs inside it."""

    def __init__(self, context: contextlib.AbstractContextManager[Any]) -> None:
        self._context = context

    @outside_compiler
    def __enter__(self) -> Any:
        return self._context.__enter__()

    @outside_compiler
    def __exit__(self, *error: Any) -> Any:
        return self._context.__exit__(*error)


def within(module: Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function as a module's forward, around which FSDP and DeepSpeed gather its parameters."""
    own_forward = {"forward": module.__dict__["forward"]} if "forward" in module.__dict__ else {}

    def forward(*args: Any, **kwargs: Any) -> Any:
        del module.__dict__["forward"]  # the function may call the real one
        module.__dict__.update(own_forward)
        return function(*args, **kwargs)

    with shadowed(module, forward=forward):
        return module(*args, **kwargs)


class StandIn:
    """Passes for a module, and has its attributes, but a call goes to a function."""

    def __init__(self, module: Module, function: Callable[..., Any]) -> None:
        vars(self).update(_stand_in_module=module, _stand_in_function=function)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._stand_in_module)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_stand_in_module"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._stand_in_module, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._stand_in_module.__reduce_ex__(protocol)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._stand_in_function(*args, **kwargs)


def twin_class(original: type, bases: tuple[type, ...], methods: dict[str, Any]) -> type:
    """A class with another's names, by which checkpoints record it."""
    names = {
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__doc__": original.__doc__,
    }
    return type(original.__name__, bases, methods | names)


@functools.cache
def _class_with_slot(actual: type, base: type, method: str) -> type:
    def call(self: Module, *args: Any, **kwargs: Any) -> Any:
        stock = functools.partial(getattr(base, method), self)
        return self.__dict__[f"_gornnt_{method}"](stock, *args, **kwargs)

    above_base = twin_class(base, (base,), {method: call})
    return above_base if actual is base else twin_class(actual, (actual, above_base), {})


@contextlib.contextmanager
def method_of_base(module: Module, base: type, method: str, function: Callable[..., Any]) -> Iterator[None]:
    """Replaces one base class's method, for this module alone, by ``function(stock method, *arguments)``.

    Whatever a user has put around that method still runs: a subclass's override, a wrapper, or a hook.
    """
    actual = type(module)
    is_nested = f"_gornnt_{method}" in vars(module)
    with shadowed(module, **{f"_gornnt_{method}": function}):
        module.__class__ = actual if is_nested else _class_with_slot(actual, base, method)  # type: ignore[arg-type]
        try:
            yield
        finally:
            module.__class__ = actual
