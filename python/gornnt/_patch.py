"""Makes a framework's model train through the fused joiner, or give up its joiner's batch.

A patched model gets a subclass of its own class, in which the methods that compute the loss are wrapped.
Nothing refers back to the instance, so its copies and DataParallel's replicas are patched in their own right.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from torch.nn import Module
from typing_extensions import Unpack

from ._binding import abi
from ._frameworks import espnet, nemo, transformers
from ._frameworks.replace import shadowed, twin_class
from ._frameworks.step import Settings
from ._frameworks.support import Framework, unsupported
from ._joint_batch import JointBatch
from ._options import PatchOptions, for_operators
from ._signatures import check_names, overridden, takes_overrides

Model = TypeVar("Model", bound=Module)

_ATTRIBUTE = "_gornnt_patch"


class _Patch(NamedTuple):
    settings: Settings
    # Methods that a library such as Accelerate had already set on the instance, where they hide the class's.
    instance_methods: dict[str, Callable[..., Any]]


@takes_overrides
def patch(
    model: Model, *, return_logits: bool = False, zero_infinity: bool = False, **options: Unpack[PatchOptions]
) -> Model:
    """Makes a transducer of transformers, NeMo or ESPnet compute its loss without its logits, in place.

    The loss and its gradient stay those of the stock model, with its hooks, subclasses and configuration.
    Where those need the logits, the model computes them, and one warning names the cause. Parameters,
    checkpoints, decoding and export are untouched. An option that is given here replaces the framework's own,
    and a second call replaces the options of the first.

    Args:
        model: The transducer, or a module that holds it, such as PEFT's or DistributedDataParallel.
        return_logits: A model of transformers also computes and returns its logits beside a loss.

    Returns:
        ``model``.

    Raises:
        TypeError: If the model is not supported. The message lists what is, and the model is left as it was.
    """
    check_names("patch", options)
    chosen = overridden({"zero_infinity": True} if zero_infinity else {}, options)
    abi.template(for_operators(chosen))  # names an option of the wrong type now, and not at the first step
    found = _transducers(model)
    unpatch(model)
    for module, framework in found:
        _install(module, framework, Settings(chosen, return_logits))
    return model


def unpatch(model: Model) -> Model:
    """Undoes :func:`patch`, and returns the model. One that is not patched is left alone."""
    for module in _modules(model):
        _uninstall(module)
    return model


def joint_batch(model: Module, /, *args: Any, **kwargs: Any) -> JointBatch:
    """Runs a model's encoder and predictor on a batch, and returns what its joint would be given.

    The result holds the model's own activation, blank, durations and other options, and its loss is
    differentiable down to the model's parameters. The model runs in the mode that it is in, so call
    ``eval()`` first to align.

    Args:
        model: One that :func:`patch` takes, patched or not. The options of the patch do not apply.
        args, kwargs: The framework's own batch. That is ``**processor(audio, text=...)`` for transformers,
            and the audio, its lengths, the labels and their lengths for NeMo and ESPnet. One recording may
            come with several transcripts.

    Raises:
        TypeError: If the model is not supported or its joint cannot be fused. The message names the cause.
    """
    found = _transducers(model)
    if len(found) > 1:
        raise TypeError(f"{type(model).__name__} holds {len(found)} transducers: pass the one that is meant")
    ((module, framework),) = found
    batches: list[JointBatch] = []
    settings, state = Settings({}, batches=batches), vars(module).get(_ATTRIBUTE)
    if state is not None:
        with shadowed(module, **{_ATTRIBUTE: state._replace(settings=settings)}):
            framework.run_batch(model, module, settings, *args, **kwargs)
    else:
        _install(module, framework, settings)
        try:
            framework.run_batch(model, module, settings, *args, **kwargs)
        finally:
            _uninstall(module)
    if len(batches) != 1:
        raise TypeError(
            f"a step of {type(module).__name__} called its framework's transducer loss {len(batches)} times, "
            "and not once, so there is no JointBatch of it"
        )
    return batches[0]


def _modules(model: object) -> list[Module]:
    if not isinstance(model, Module):
        raise unsupported(f"{type(model).__name__} is not a torch.nn.Module")
    return list(model.modules())


def _transducers(model: Module) -> list[tuple[Module, Framework]]:
    found = [(m, framework) for m in _modules(model) if (framework := _framework(type(m)))]
    if not found:
        raise unsupported(f"{type(model).__name__} is not a known transducer, and holds none")
    for module, framework in found:
        for name in framework.methods:
            if not hasattr(module, name):
                raise unsupported(f"{type(module).__name__} has no method {name}")
        framework.check(module)
    return found


def _framework(cls: type) -> Framework | None:
    """Goes by names, so that no framework is imported."""
    for base in cls.__mro__:
        for framework in transformers.FRAMEWORK, nemo.FRAMEWORK, espnet.ASR, espnet.TRANSDUCER:
            if base.__module__.startswith(framework.package) and base.__name__.endswith(framework.classes):
                return framework
    return None


def _install(module: Module, framework: Framework, settings: Settings) -> None:
    attributes = vars(module)
    hiding = {name: attributes[name] for name in framework.methods if name in attributes}
    attributes[_ATTRIBUTE] = _Patch(settings, hiding)
    if not isinstance(module, _Patched):
        module.__class__ = _patched_class(type(module))  # type: ignore[arg-type]
    for name, method in hiding.items():
        attributes[name] = _like(method, functools.partial(_call, framework.methods[name], module, method))
        attributes[name].__wrapped__ = getattr(type(module), name)


def _uninstall(module: Module) -> None:
    _restore(vars(module))
    # FSDP adds a subclass of its own. Beneath that ours has to stay, and does nothing without settings.
    if _Patched in type(module).__bases__:
        module.__class__ = type(module).__bases__[1]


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


def _overrides(stock: type, wrappers: Mapping[str, Callable[..., Any]]) -> dict[str, Any]:
    def override(name: str, wrapper: Callable[..., Any]) -> Any:
        def method(self: Module, *args: Any, **kwargs: Any) -> Any:
            return _call(wrapper, self, functools.partial(getattr(stock, name), self), *args, **kwargs)

        return _like(getattr(stock, name), method)

    return {name: override(name, wrapper) for name, wrapper in wrappers.items()}


@functools.cache
def _patched_class(stock: type) -> type:
    framework = _framework(stock)
    assert framework is not None
    bases: tuple[type, ...] = _Patched, stock
    own = next(base for base in stock.__mro__ if base.__module__.startswith(framework.package))
    if framework.base_methods and own is not stock:
        bases += (twin_class(own, (own,), _overrides(own, framework.base_methods)),)
    return twin_class(stock, bases, _overrides(stock, framework.methods) | dict(framework.attributes))
