"""The transducers of Hugging Face's transformers."""

import collections
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .._joints import hooks, route
from .._ops.dispatch import outside_compiler
from . import deferred, transformers_loss
from .replace import Uncompiled, shadowed
from .step import Settings, Step
from .support import Framework, broadcasting_joint, has_formula, unsupported
from .transformers_loss import CALL_OPTIONS, PACKAGE

_SIDES = "encoder_hidden_states", "decoder_hidden_states"
_ITEMS = "num_items_in_batch"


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
    model: Any, settings: Settings, options: dict[str, Any], kwargs: dict[str, Any]
) -> Iterator[None]:
    """Begins a step, or goes on with the one that a subclass's forward has begun."""
    if "_gornnt_step" in vars(model):
        step, function = model._gornnt_step
        step.note_checkpoints()
    else:
        step, function = Step(settings), transformers_loss.configured(model)
    if transformers_loss.is_the_users(function):
        step.suspect = "the model's loss_function is not the one of transformers, and uses the joint's logits"
    joint = broadcasting_joint(step, model._modules["joint"], PACKAGE, _SIDES, _SIDES[::-1], _split_known)
    loss = functools.partial(transformers_loss.call, step, model, function, kwargs)
    before, step.options = step.options, step.options | options
    try:
        with shadowed(model, joint=joint, _loss_function=loss, _gornnt_step=(step, function)):
            yield
        step.check_options_were_used()
    finally:
        step.options = before


def _labels(stock: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # labels is far down the list of arguments, so decoding is spared the signature.
    if "labels" in kwargs or len(args) <= 3:
        return kwargs.get("labels")
    return dict(zip(_parameters(stock), args, strict=False)).get("labels")


def _parameters(stock: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(stock).parameters)


def _with_loss(
    model: Any, stock: Callable[..., Any], settings: Settings, /, *args: Any, **kwargs: Any
) -> Any:
    """Calls a forward, in a step if it is given labels. A subclass's forward reaches this through super()."""
    return_logits = kwargs.pop("return_logits", False)
    if _labels(stock, args, kwargs) is None:
        return stock(*args, **kwargs)
    # A subclass may have an argument of its own with the name of one of our options.
    ours = [name for name in CALL_OPTIONS if name in kwargs and name not in _parameters(stock)]
    options = {name: value for name in ours if (value := kwargs.pop(name)) is not None}
    with Uncompiled(_in_step(model, settings, options, kwargs)):
        output = stock(*args, **kwargs)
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


def _users_forwards(model: Any) -> list[Any]:
    """The forward methods of the user's subclasses, from the outermost in."""
    forwards = (vars(kind).get("forward") for kind in type(model).__mro__)
    return [f for f in forwards if f and not hooks.is_from(f, (PACKAGE, "torch.", "gornnt."))]


def _may_read_output(model: Any, output: Any) -> bool:
    """Whether code that belongs to the model gets the output after the patch has, and may want its logits."""
    forwards = _users_forwards(model)
    if forwards and (type(output) is tuple or type(model).forward is forwards[0]):
        return True
    wrapper = vars(model).get("forward")
    # Accelerate's wrappers, which keep the method that they wrap, only move and cast the output.
    if wrapper is not None and not vars(model).keys() & {"_original_forward", "_old_forward"}:
        if not hooks.is_from(getattr(wrapper, "func", wrapper), "gornnt."):
            return True
    return hooks.users_hook([model]) is not None


def _counts_items_itself(model: Any) -> bool:
    """Whether a subclass or a loss function of the user's names Trainer's count, and so divides by it."""
    function = vars(model).get("_loss_function")
    for code in (*_users_forwards(model), getattr(function, "func", function)):
        code = getattr(code, "__code__", None)
        if code is not None and (_ITEMS in code.co_varnames or _ITEMS in code.co_consts):
            return True
    return False


class _AcceptsLossKwargs:
    """Tells Trainer to divide the loss by the steps of gradient accumulation.

    It takes any forward with ``**kwargs`` to divide by the count of labels in all the steps, which these
    losses never do. A model may still set the attribute itself.
    """

    def __get__(self, model: Any, owner: type) -> Any:
        for kind in owner.__mro__:
            if (value := vars(kind).get("accepts_loss_kwargs", self)) is not self:
                return value
        if model is None or "_gornnt_patch" not in vars(model):
            raise AttributeError("accepts_loss_kwargs")
        return _counts_items_itself(model)


def _with_share_of_items(output: Any, labels: Tensor, items: Any) -> Any:
    """For a Trainer that was made before the patch, and so leaves the division to the model."""
    share = labels.ne(-100).sum() / torch.as_tensor(items, device=labels.device).sum().clamp(min=1)
    if isinstance(output, Tensor):
        return output * share.to(output.device)
    if isinstance(output, Mapping):
        output["loss"] = output["loss"] * share.to(output["loss"].device)  # type: ignore[index]
        return output
    return output[0] * share.to(output[0].device), *output[1:]


@outside_compiler
def _finished(model: Any, output: Any, labels: Tensor | None, items: Any, return_logits: bool) -> Any:
    if items is not None and labels is not None and not model.accepts_loss_kwargs:
        output = _with_share_of_items(output, labels, items)
    if return_logits or not _may_read_output(model, output):
        return _replace_deferred(output, keep=return_logits)
    return output


def _forward(model: Any, stock: Callable[..., Any], settings: Settings, /, *args: Any, **kwargs: Any) -> Any:
    return_logits = kwargs.pop("return_logits", settings.return_logits)
    labels = _labels(stock, args, kwargs)
    output = _with_loss(model, stock, settings, *args, **kwargs)
    # A subclass may have found the labels elsewhere. Compiled decoding must stay one graph.
    if labels is None and (torch.compiler.is_compiling() or not _users_forwards(model)):
        return output
    return _finished(model, output, labels, kwargs.get(_ITEMS), return_logits)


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
    base_methods={"forward": _with_loss},
    attributes={"accepts_loss_kwargs": _AcceptsLossKwargs()},
)
