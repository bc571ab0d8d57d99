"""The transducer losses of transformers.

A model calls its ``loss_function``, which may be a user's, and that ends in ``tdt_loss`` or ``rnnt_loss``
of ``transformers.loss``. Only those two are replaced, so their arguments hold whatever a subclass, a partial
or a wrapper has passed on the way.
"""

import contextlib
import functools
import importlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from .._joints import hooks
from .._ops.dispatch import outside_compiler
from .._options import PatchOptions, names
from .step import REDUCTIONS, Step, reduced
from .support import check_tdt_width

PACKAGE = "transformers."
CALL_OPTIONS = (*names(PatchOptions), "windows")
STEP = "_gornnt_step"
"""The attribute in which a model has its step and the keywords of its forward, while the step runs."""

_FUNCTIONS = {"transformers.loss.loss_rnnt": "rnnt_loss", "transformers.loss.loss_tdt": "tdt_loss"}
# A release whose function takes any other argument keeps its own.
_ARGUMENTS = {
    *("logits", "token_logits", "duration_logits", "targets", "logit_lengths", "target_lengths"),
    *("blank_token_id", "durations", "sigma", "reduction"),
}

_signature = functools.cache(inspect.signature)
_replacing = threading.RLock()
_active = threading.local()


def _reduced_costs(step: Step, given: dict[str, Any], passed: dict[str, Any]) -> Tensor:
    if (reduction := given["reduction"]) not in REDUCTIONS:
        raise ValueError(f"reduction is {reduction!r}, but must be one of {', '.join(REDUCTIONS)}")
    options = {"blank": given["blank_token_id"]}
    if "logits" in given:
        parts = [given["logits"]]
    else:
        parts = [given["token_logits"], given["duration_logits"]]
        options |= {"durations": given["durations"], "sigma": given["sigma"]}
        check_tdt_width(sum(part.shape[-1] for part in parts), parts[0].shape[-1], given["durations"])
    # The models squeeze away the one column of a batch that has no labels.
    parts = [part if part.ndim == 4 else part[:, :, None] for part in parts]
    indices = [given[name] for name in ("targets", "logit_lengths", "target_lengths")]
    return reduced(step.costs(parts, indices, options, passed), given["target_lengths"], reduction)


def _replacement(stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    step: Step | None = getattr(_active, "step", None)
    if step is None:  # another thread's model, which is not patched
        return stock(*args, **kwargs)
    bound = _signature(stock).bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    step.is_summed = given["reduction"] == "sum"
    if step.is_in_new_checkpoint():
        step.refuse_division_by_zero(given["target_lengths"], given["reduction"])
        return stock(*args, **kwargs)
    # The caller, such as ParakeetForTDTLoss, passes on only what it knows. Our options stay in its **kwargs.
    caller = sys._getframe(1)
    unknown = caller.f_locals.get("kwargs", {}) if caller.f_globals["__name__"].startswith(PACKAGE) else {}
    return _reduced_costs(step, given, {n: unknown[n] for n in CALL_OPTIONS if unknown.get(n) is not None})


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


def without_partials(function: Any) -> tuple[Any, dict[str, Any]]:
    keywords: dict[str, Any] = {}
    while isinstance(function, functools.partial):
        function, keywords = function.func, function.keywords | keywords
    return function, keywords


def is_the_users(function: Any) -> bool:
    return function is not None and not hooks.is_from(without_partials(function)[0], PACKAGE)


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
def _call(
    step: Step, model: Any, function: Any, forwarded: dict[str, Any], /, *args: Any, **given: Any
) -> Any:
    """Calls the model's loss function. `forwarded` is the keyword arguments of its forward."""
    if function is None:
        losses = importlib.import_module("transformers.loss.loss_utils").LOSS_MAPPING
        function = losses["ParakeetForTDT" if "token_logits" in given else "ParakeetForRNNT"]
    if "encoder_outputs" in given and not is_the_users(function):
        given |= _nemotrons_lengths(model.config, given["labels"], given.pop("encoder_outputs"))
        given |= {"reduction": forwarded["reduction"]} if "reduction" in forwarded else {}
    step.has_logits = True
    with _computed_by(step):
        loss = function(*args, **given)
    step.check_options_were_used()
    return loss


class _LossFunction:
    """A patched model's loss_function: the one that it had, which during a step ends in our loss."""

    def _hidden(self, kind: type) -> Any:
        """The attribute that this one hides: a property of transformers, or whatever a subclass has."""
        found = [vars(base)["loss_function"] for base in kind.__mro__ if "loss_function" in vars(base)]
        return found[found.index(self) + 1]

    def _stock(self, model: Any) -> Any:
        hidden = self._hidden(type(model))
        own = vars(model).get("loss_function")
        if own is not None and getattr(own, "func", None) is not _call:
            return own
        return hidden.__get__(model, type(model)) if hasattr(hidden, "__get__") else hidden

    def configured(self, model: Any) -> Any:
        """None for the Nemotron models, and for subclasses with new names, which have no transducer loss."""
        is_the_frameworks = hooks.is_from(getattr(self._hidden(type(model)), "fget", None), PACKAGE)
        has_one = getattr(model, "loss_type", None) is not None or "_loss_function" in vars(model)
        return self._stock(model) if has_one or not is_the_frameworks else None

    def __get__(self, model: Any, owner: type) -> Any:
        if model is None:
            return self
        if STEP not in vars(model):
            return self._stock(model)
        step, forwarded = vars(model)[STEP]
        return functools.partial(_call, step, model, self.configured(model), forwarded)

    def shadows(self, model: Any, step: Step, forwarded: dict[str, Any]) -> dict[str, Any]:
        """What a step must put on the model, if a subclass that was made after the patch hides this."""
        if type(model).loss_function is self or STEP in vars(model):
            return {}
        return {"loss_function": functools.partial(_call, step, model, model.loss_function, forwarded)}

    def __set__(self, model: Any, value: Any) -> None:
        hidden = self._hidden(type(model))
        if hasattr(hidden, "__set__"):
            hidden.__set__(model, value)
        else:
            vars(model)["loss_function"] = value


LOSS_FUNCTION = _LossFunction()
