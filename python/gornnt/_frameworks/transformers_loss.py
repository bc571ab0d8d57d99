"""The transducer losses of transformers.

A model calls its ``loss_function``, which may be a user's, and that ends in ``tdt_loss`` or ``rnnt_loss``
of ``transformers.loss``. Only those two are replaced, so their arguments hold whatever a subclass, a partial
or a wrapper has passed on the way.
"""

import contextlib
import functools
import importlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from .._joints import hooks
from .._ops.dispatch import outside_compiler
from .._options import PatchOptions, names
from .step import Step, per_label
from .support import check_tdt_width

PACKAGE = "transformers."
CALL_OPTIONS = (*names(PatchOptions), "windows")

_FUNCTIONS = {"transformers.loss.loss_rnnt": "rnnt_loss", "transformers.loss.loss_tdt": "tdt_loss"}
# A release whose function takes any other argument keeps its own.
_ARGUMENTS = {
    *("logits", "token_logits", "duration_logits", "targets", "logit_lengths", "target_lengths"),
    *("blank_token_id", "durations", "sigma", "reduction"),
}
_REDUCTIONS = "mean_volume", "mean_batch", "mean", "sum", "none"

_signature = functools.cache(inspect.signature)
_replacing = threading.RLock()
_active = threading.local()


def _reduced_costs(step: Step, given: dict[str, Any]) -> Tensor:
    if (reduction := given["reduction"]) not in _REDUCTIONS:
        raise ValueError(f"reduction is {reduction!r}, but must be one of {', '.join(_REDUCTIONS)}")
    options = {"blank": given["blank_token_id"]}
    if "logits" in given:
        parts = [given["logits"]]
    else:
        parts = [given["token_logits"], given["duration_logits"]]
        options |= {"durations": given["durations"], "sigma": given["sigma"]}
        check_tdt_width(sum(part.shape[-1] for part in parts), parts[0].shape[-1], given["durations"])
    costs = step.costs(
        parts, [given[name] for name in ("targets", "logit_lengths", "target_lengths")], **options
    )
    if reduction in ("mean", "mean_volume"):
        return per_label(costs, given["target_lengths"], reduction)
    return costs.mean() if reduction == "mean_batch" else costs.sum() if reduction == "sum" else costs


def _replacement(stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    if getattr(_active, "step", None) is None:  # another thread's model, which is not patched
        return stock(*args, **kwargs)
    given = _signature(stock).bind(*args, **kwargs)
    given.apply_defaults()
    return _reduced_costs(_active.step, given.arguments)


@contextlib.contextmanager
def _computed_by(step: Step) -> Iterator[None]:
    """Replaces the two functions in their modules, for this thread."""
    with _replacing, contextlib.ExitStack() as stack:
        stack.callback(setattr, _active, "step", getattr(_active, "step", None))
        _active.step = step
        for path, name in _FUNCTIONS.items():
            module = importlib.import_module(path)
            stock: Any = getattr(module, name, None)
            if hooks.is_from(stock, PACKAGE) and _signature(stock).parameters.keys() <= _ARGUMENTS:
                stack.callback(setattr, module, name, stock)
                setattr(module, name, functools.partial(_replacement, stock))
        yield


def _without_partials(function: Any) -> tuple[Any, dict[str, Any]]:
    keywords: dict[str, Any] = {}
    while isinstance(function, functools.partial):
        function, keywords = function.func, function.keywords | keywords
    return function, keywords


def configured(model: Any) -> Any:
    """The model's loss function. The Nemotron models, and subclasses with new names, have none."""
    has_one = getattr(model, "loss_type", None) is not None or "_loss_function" in vars(model)
    return model.loss_function if has_one else None


def is_the_users(function: Any) -> bool:
    return function is not None and not hooks.is_from(_without_partials(function)[0], PACKAGE)


def _our_options(keywords: dict[str, Any]) -> dict[str, Any]:
    return {name: keywords[name] for name in CALL_OPTIONS if keywords.get(name) is not None}


def _nemotrons_lengths(config: Any, labels: Tensor, encoder_outputs: Any) -> dict[str, Any]:
    """Parakeet's models count frames and labels themselves, each by its own padding. Nemotron's do not."""
    if encoder_outputs.attention_mask is None:
        raise ValueError("The loss needs attention_mask, which the processor returns")
    real = (labels != config.blank_token_id) & (labels != config.pad_token_id)
    up_to_the_last = real.flip(-1).cumsum(-1) > 0
    lengths = {
        "logit_lengths": encoder_outputs.attention_mask.sum(-1),
        "label_lengths": up_to_the_last.sum(-1),
    }
    return lengths | {"blank_token_id": config.blank_token_id}


@outside_compiler
def call(
    step: Step, model: Any, function: Any, forwarded: dict[str, Any], /, *args: Any, **given: Any
) -> Any:
    """Stands in for the model's loss function. `forwarded` is the keyword arguments of its forward."""
    if function is None or (step.batches is not None and is_the_users(function)):
        losses = importlib.import_module("transformers.loss.loss_utils").LOSS_MAPPING
        function = losses["ParakeetForTDT" if "token_logits" in given else "ParakeetForRNNT"]
    if not is_the_users(function):
        if "encoder_outputs" in given:
            given |= _nemotrons_lengths(model.config, given["labels"], given.pop("encoder_outputs"))
            given |= {"reduction": forwarded["reduction"]} if "reduction" in forwarded else {}
        step.options = _our_options(_without_partials(function)[1]) | step.options | _our_options(given)
    with _computed_by(step):
        return function(*args, **given)
