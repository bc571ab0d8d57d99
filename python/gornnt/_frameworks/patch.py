"""Makes a framework's model train through the fused joiner.

A patched model gets a subclass of its own class, in which the methods that compute the loss are wrapped.
Nothing refers back to the instance, so its copies and DataParallel's replicas are patched in their own right.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch.nn import Module

from . import espnet, nemo, transformers
from .support import Framework, Settings, unsupported

Model = TypeVar("Model", bound=Module)

_ATTRIBUTE = "_gornnt_patch"


class _Patch(NamedTuple):
    settings: Settings
    # Methods that a library such as Accelerate had already set on the instance, where they hide the class's.
    instance_methods: dict[str, Callable[..., Any]]


def patch(
    model: Model,
    *,
    return_logits: bool = False,
    zero_infinity: bool = False,
    skip_threshold: float | None = None,
    memory_budget: int | None = None,
) -> Model:
    """Makes a transducer of transformers, NeMo or ESPnet compute its loss without its logits, in place.

    The loss keeps the framework's definition and configuration. A joiner that cannot be fused goes through
    :func:`tiled_rnnt_loss`, with one warning. Parameters, checkpoints, decoding and export are untouched.
    A second call replaces the options.

    Args:
        model: The transducer, or a module that holds it, such as PEFT's or DistributedDataParallel.
        return_logits: A model of transformers also computes and returns its logits beside a loss.
        zero_infinity, skip_threshold, memory_budget: As in :func:`joint_rnnt_loss`.

    Returns:
        ``model``.

    Raises:
        TypeError: If the model, its loss or its framework's release is not supported. The message lists
            what is, and the model is left as it was.
    """
    found = [(m, framework) for m in _modules(model) if (framework := _framework(type(m)))]
    if not found:
        raise unsupported(f"{type(model).__name__} is not a known transducer, and holds none")
    for module, framework in found:
        for name in framework.methods:
            if not hasattr(module, name):
                raise unsupported(f"{type(module).__name__} has no method {name}")
        framework.check(module)

    options = dict(zero_infinity=zero_infinity, skip_threshold=skip_threshold, memory_budget=memory_budget)
    unpatch(model)
    for module, framework in found:
        attributes = vars(module)
        hiding = {name: attributes[name] for name in framework.methods if name in attributes}
        attributes[_ATTRIBUTE] = _Patch(Settings(options, return_logits), hiding)
        if not isinstance(module, _Patched):
            module.__class__ = _patched_class(type(module))  # type: ignore[arg-type]
        for name, method in hiding.items():
            attributes[name] = _like(
                method, functools.partial(_call, framework.methods[name], module, method)
            )
            attributes[name].__wrapped__ = getattr(type(module), name)
    return model


def unpatch(model: Model) -> Model:
    """Undoes :func:`patch`, and returns the model. One that is not patched is left alone."""
    for module in _modules(model):
        _restore(vars(module))
        # FSDP adds a subclass of its own. Beneath that ours has to stay, and does nothing without settings.
        if _Patched in type(module).__bases__:
            module.__class__ = type(module).__bases__[1]
    return model


def _modules(model: object) -> list[Module]:
    if not isinstance(model, Module):
        raise unsupported(f"{type(model).__name__} is not a torch.nn.Module")
    return list(model.modules())


def _framework(cls: type) -> Framework | None:
    """Goes by names, so that no framework is imported."""
    for base in cls.__mro__:
        for framework in transformers.FRAMEWORK, nemo.FRAMEWORK, espnet.ASR, espnet.TRANSDUCER:
            if base.__module__.startswith(framework.package) and base.__name__.endswith(framework.classes):
                return framework
    return None


def _like(method: Callable[..., Any], wrapper: Any) -> Any:
    """Gives a wrapper the method's name and signature, which Trainer and generate() read.

    Its __wrapped__ must not lead to the method: Accelerate's unwrap_model follows those, and keeps the last.
    """
    functools.update_wrapper(wrapper, method)
    wrapper.__signature__ = inspect.signature(method)
    del wrapper.__wrapped__
    return wrapper


def _restore(attributes: dict[str, Any]) -> None:
    if state := attributes.pop(_ATTRIBUTE, None):
        for name, method in state.instance_methods.items():
            if getattr(attributes.get(name), "func", None) is _call:
                attributes[name] = method


def _call(wrapper: Callable[..., Any], model: Module, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    state = model.__dict__.get(_ATTRIBUTE)
    if state is None:
        return stock(*args, **kwargs)
    return wrapper(model, stock, state.settings, *args, **kwargs)


class _Patched:
    def __reduce_ex__(self, protocol: object) -> Any:
        """Pickles the stock model, which loads without this package."""
        classes = type(self).__mro__
        stock = classes[classes.index(_Patched) + 1]
        state = dict(self.__getstate__())  # type: ignore[call-overload]
        _restore(state)
        return object.__new__, (stock,), state

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin: Any = object.__new__(type(self))
        memo[id(self)] = twin
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin


@functools.cache
def _patched_class(stock: type) -> type:
    def override(name: str, wrapper: Callable[..., Any]) -> Any:
        def method(self: Module, *args: Any, **kwargs: Any) -> Any:
            return _call(wrapper, self, functools.partial(getattr(stock, name), self), *args, **kwargs)

        return _like(getattr(stock, name), method)

    framework = _framework(stock)
    assert framework is not None
    methods = {name: override(name, wrapper) for name, wrapper in framework.methods.items()}
    # Checkpoints record the class by its name and module.
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
    return type(stock.__name__, (_Patched, stock), methods | names)
