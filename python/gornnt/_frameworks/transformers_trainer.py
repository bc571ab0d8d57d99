"""Makes gradient accumulation under transformers' Trainer give the update of one batch.

Trainer takes any forward with ``**kwargs`` to divide its loss by ``num_items_in_batch``, the count of labels
in all the accumulated steps, and then sums those steps. The transducers never divide by it.
"""

import inspect
import sys
import threading
import traceback
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .._joints import hooks
from .._ops.dispatch import outside_compiler
from . import transformers_loss

ITEMS = "num_items_in_batch"


def users_forwards(model: Any) -> list[Any]:
    """The forward methods of the user's subclasses, from the outermost in."""
    forwards = (vars(kind).get("forward") for kind in type(model).__mro__)
    return [
        f for f in forwards if f and not hooks.is_from(f, (transformers_loss.PACKAGE, "torch.", "gornnt."))
    ]


def _names_the_count(model: Any) -> bool:
    """Whether a subclass or a loss function of the user's names the count, and so may need it."""
    for function in (*users_forwards(model), transformers_loss.without_partials(_loss_function(model))[0]):
        code = getattr(function, "__code__", None)
        if code is not None and (ITEMS in code.co_varnames or ITEMS in code.co_consts):
            return True
    return False


def _loss_function(model: Any) -> Any:
    return transformers_loss.LOSS_FUNCTION.configured(model)


def _sums(model: Any) -> bool:
    """Whether the loss is configured as a sum, whose steps add up to one batch's as they are."""
    return transformers_loss.without_partials(_loss_function(model))[1].get("reduction") == "sum"


def _declared(kind: type) -> Any:
    """What a class of the user's or of the framework says in accepts_loss_kwargs, if one has it."""
    values = (vars(base).get("accepts_loss_kwargs") for base in kind.__mro__)
    return next((value for value in values if value not in (None, ACCEPTS_LOSS_KWARGS)), None)


class _Averages(int):
    """False, in a form by which a Trainer shows that it averages because of the patch."""


class _AcceptsLossKwargs:
    """The attribute that Trainer reads when it is made. If it is false, Trainer averages the steps."""

    def __get__(self, model: Any, owner: type) -> Any:
        if (value := _declared(owner)) is not None:
            return value
        if model is None or "_gornnt_patch" not in vars(model):
            raise AttributeError("accepts_loss_kwargs")
        if _names_the_count(model):
            return True
        if all(p.kind is not p.VAR_KEYWORD for p in inspect.signature(model.forward).parameters.values()):
            return False  # as Trainer finds for the stock model
        return _sums(model) or _Averages()


ACCEPTS_LOSS_KWARGS = _AcceptsLossKwargs()


@outside_compiler
def keep_the_sum(model: Any) -> None:
    """Has the Trainer that is calling the model sum this step, if it averages only because of the patch.

    This is for a loss whose reduction turns out to be "sum", long after Trainer has read accepts_loss_kwargs.
    A model has no other way to reach its Trainer than the call stack.
    """
    if not torch.is_grad_enabled():  # the sum is not what is trained on
        return
    innermost = sys._getframe()
    if getattr(model, "_is_replica", False):  # DataParallel calls its replicas on threads of their own
        innermost = sys._current_frames().get(threading.main_thread().ident or 0, innermost)
    callers = {
        frame.f_code.co_name: frame
        for frame, _ in traceback.walk_stack(innermost)
        if frame.f_globals.get("__name__") == "transformers.trainer"
    }
    if "training_step" not in callers:
        return
    trainer = callers["training_step"].f_locals["self"]
    is_the_users_choice = getattr(trainer, "loss_is_scaled_for_ga", None) is not None
    if type(trainer.model_accepts_loss_kwargs) is _Averages and not is_the_users_choice:
        # For the stock model, Trainer's own compute_loss also undoes the mean over the devices.
        sums_devices = trainer.args.average_tokens_across_devices and "compute_loss" in callers
        devices = max(trainer.accelerator.num_processes, trainer.args.n_gpu) if sums_devices else 1
        # Trainer only divides the loss by this, and sets it anew for each update.
        trainer.current_gradient_accumulation_steps = 1 / devices


class _WatchedCount(Tensor):
    """Trainer's count, which notes whether anything has computed with it."""

    uses: list[str]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        (count, *_) = (t for t in tree_leaves((args, kwargs)) if type(t) is cls)
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        if name in ("to", "detach"):  # wrappers move every argument to their device
            return _watched(result, count.uses)
        if name not in ("__get__", "is_floating_point", "size", "dim"):
            count.uses.append(name)
        return result


def _watched(count: Tensor, uses: list[str]) -> _WatchedCount:
    watched = count.as_subclass(_WatchedCount)
    watched.uses = uses
    return watched


class Division:
    """Divides one call's loss, if Trainer has passed the count and the user's code does not use it.

    That happens if the Trainer was made before the patch, or if a subclass names the count only to drop it.
    """

    @outside_compiler
    def __init__(self, model: Any, kwargs: dict[str, Any]) -> None:
        is_the_users_choice = "accepts_loss_kwargs" in vars(model) or _declared(type(model)) is not None
        self._count = None if is_the_users_choice or _sums(model) else torch.as_tensor(kwargs[ITEMS])
        self._uses: list[str] = []
        if self._count is not None and _names_the_count(model):
            kwargs[ITEMS] = _watched(self._count, self._uses)

    def applied(self, output: Any, labels: Tensor) -> Any:
        if self._count is None or self._uses:
            return output
        share = labels.ne(-100).sum() / self._count.to(labels.device).sum().clamp(min=1)  # as Trainer counts
        if isinstance(output, Tensor):
            return output * share.to(output.device)
        if isinstance(output, Mapping):
            output["loss"] = output["loss"] * share.to(output["loss"].device)  # type: ignore[index]
            return output
        return output[0] * share.to(output[0].device), *output[1:]
