"""The transducers of Hugging Face's transformers."""

import collections
import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._joints import hooks, route
from .._ops.dispatch import outside_compiler
from . import deferred, transformers_loss
from .replace import Uncompiled, shadowed
from .step import Settings, Step
from .support import Framework, broadcasting_joint, has_formula, unsupported
from .transformers_loss import CALL_OPTIONS, LOSS_FUNCTION, PACKAGE
from .transformers_trainer import ACCEPTS_LOSS_KWARGS, ITEMS, Division, keep_the_sum, users_forwards

_SIDES = "encoder_hidden_states", "decoder_hidden_states"


def _check(model: Any) -> None:
    if not hasattr(model, "joint"):
        raise unsupported(f"In this release {type(model).__name__} has no joint")


def _split_known(joint: Any, encoder: Tensor, predictor: Tensor) -> tuple[Tensor, Tensor, route.Joint] | None:
    def call(*sides: Tensor) -> Tensor:
        logits: Tensor = type(joint).forward(joint, **dict(zip(_SIDES, sides, strict=True)))
        return logits

    if not hooks.runs_code_of(joint, PACKAGE) or not has_formula(
        joint,
        {"activation": torch.sin, "head": torch.exp},
        lambda e, p: call(e[:, :, None], p[:, None]),
        lambda e, p: (e + p).sin().exp(),
    ):
        return None
    parts = [part for part in (joint.activation, joint.head) if isinstance(part, torch.nn.Module)]
    return (
        encoder[:, :, 0],
        predictor[:, 0],
        route.Joint(call, parts, route.additive(joint.activation, joint.head)),
    )


@contextlib.contextmanager
def _in_step(
    model: Any, settings: Settings, options: dict[str, Any], kwargs: dict[str, Any], has_labels: bool = True
) -> Iterator[Step]:
    """Begins a step, or goes on with the one that a subclass's forward has begun."""
    step: Step = vars(model).get(transformers_loss.STEP, (None,))[0] or Step(settings)
    replaced: dict[str, Any] = {transformers_loss.STEP: (step, kwargs)}
    replaced |= LOSS_FUNCTION.shadows(model, step, kwargs)
    if has_labels or model.training:  # otherwise this is most likely decoding, which wants the logits
        replaced["joint"] = broadcasting_joint(
            step, model._modules["joint"], PACKAGE, _SIDES, _SIDES[::-1], _split_known
        )
    if transformers_loss.is_the_users(LOSS_FUNCTION.configured(model)):
        step.suspect = "the model's loss_function is not the one of transformers, and uses the joint's logits"
    with shadowed(model, **replaced), step.entered(options):
        yield step
        if has_labels:
            step.check_options_were_used()


def _labels(stock: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # labels is far down the list of arguments, so decoding is spared the signature.
    if "labels" in kwargs or len(args) <= 3:
        return kwargs.get("labels")
    return dict(zip(_parameters(stock), args, strict=False)).get("labels")


def _parameters(stock: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(stock).parameters)


def _with_labels(
    model: Any, stock: Callable[..., Any], settings: Settings, /, *args: Any, **kwargs: Any
) -> tuple[Any, Step]:
    # A subclass may have an argument of its own with the name of one of our options.
    ours = [name for name in CALL_OPTIONS if name in kwargs and name not in _parameters(stock)]
    options = {name: value for name in ours if (value := kwargs.pop(name)) is not None}
    with Uncompiled(_in_step(model, settings, options, kwargs)) as step:
        output = stock(*args, **kwargs)
    return output, step


def _base_forward(
    model: Any, stock: Callable[..., Any], settings: Settings, /, *args: Any, **kwargs: Any
) -> Any:
    """The framework's forward, which a subclass reaches through super(). With labels it runs in a step."""
    return_logits = kwargs.pop("return_logits", False)
    if _labels(stock, args, kwargs) is None:
        return stock(*args, **kwargs)
    output, _ = _with_labels(model, stock, settings, *args, **kwargs)
    return _replace_deferred(output, keep=True) if return_logits else output


@outside_compiler
def _replace_deferred(output: Any, keep: bool) -> Any:
    """Puts real logits in the place of deferred ones, or else leaves out those that nothing has computed."""

    def is_dropped(value: object) -> bool:
        return not keep and deferred.pending(value) is not None

    if type(output) is tuple:
        return tuple(deferred.computed(value, None) for value in output if not is_dropped(value))
    if isinstance(output, collections.OrderedDict):  # as a ModelOutput is
        for key, value in list(output.items()):
            if is_dropped(value):
                collections.OrderedDict.__delitem__(output, key)
                vars(output)[key] = None
            elif isinstance(value, deferred.DeferredLogits):
                output[key] = deferred.computed(value, None)
    return output


def _may_read_output(model: Any, output: Any) -> bool:
    """Whether code that belongs to the model gets the output after the patch has, and may want its logits."""
    forwards = users_forwards(model)
    if forwards and (type(output) is tuple or type(model).forward is forwards[0]):
        return True
    wrapper = vars(model).get("forward")
    # Accelerate's wrappers, which keep the method that they wrap, only move and cast the output.
    if wrapper is not None and not vars(model).keys() & {"_original_forward", "_old_forward"}:
        if not hooks.is_from(getattr(wrapper, "func", wrapper), "gornnt."):
            return True
    return hooks.users_hook([model]) is not None


@outside_compiler
def _settled(model: Any, output: Any, return_logits: bool) -> Any:
    if return_logits or not _may_read_output(model, output):
        return _replace_deferred(output, keep=return_logits)
    return output


def _without_labels(
    model: Any, stock: Callable[..., Any], settings: Settings, /, *args: Any, **kwargs: Any
) -> Any:
    """Calls a subclass's forward, which may have its labels under another name."""
    with Uncompiled(_in_step(model, settings, {}, kwargs, has_labels=False)) as step:
        output = stock(*args, **kwargs)
    return output if step.has_loss else _replace_deferred(output, keep=True)


def _forward(model: Any, stock: Callable[..., Any], settings: Settings, /, *args: Any, **kwargs: Any) -> Any:
    return_logits = kwargs.pop("return_logits", settings.return_logits)
    labels = _labels(stock, args, kwargs)
    if labels is None:
        # Compiled or exported decoding must stay one graph.
        if (torch.compiler.is_compiling() and not model.training) or not users_forwards(model):
            return stock(*args, **kwargs)
        return _settled(model, _without_labels(model, stock, settings, *args, **kwargs), return_logits)
    division = None if kwargs.get(ITEMS) is None else Division(model, kwargs)
    output, step = _with_labels(model, stock, settings, *args, **kwargs)
    if step.is_summed:
        keep_the_sum(model)
    elif division is not None:
        output = division.applied(output, labels)
    return _settled(model, output, return_logits)


def _run_batch(holder: Any, model: Any, settings: Settings, /, *args: Any, **kwargs: Any) -> None:
    if not args and kwargs.get("labels") is None:
        raise TypeError("joint_batch needs the labels, which the processor returns when it is given text")
    holder(*args, **kwargs)


FRAMEWORK = Framework(
    PACKAGE,
    ("ForRNNT", "ForTDT"),
    _check,
    {"forward": _forward},
    _run_batch,
    base_methods={"forward": _base_forward},
    attributes={"accepts_loss_kwargs": ACCEPTS_LOSS_KWARGS, "loss_function": LOSS_FUNCTION},
)
