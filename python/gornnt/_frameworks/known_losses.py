"""The loss modules of NeMo and ESPnet that are known, so that a step can compute them in their place."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from .._joints import hooks
from .replace import method_of_base
from .step import Step, reduced, with_gradient_of


class KnownLoss(NamedTuple):
    """A framework's module that takes logits, labels and the two lengths, and runs the loss's kernel."""

    options: tuple[str, ...]
    """Its attributes that are our options of the same name."""
    scales_with_fastemit: bool = False
    """Whether it reports the cost times 1 + lambda."""
    mean_is_over_batch: bool = True


@contextlib.contextmanager
def taken_over(
    step: Step,
    roots: Iterable[object],
    known: Mapping[str, KnownLoss],
    check: Callable[..., None] | None = None,
) -> Iterator[bool]:
    """Has the step compute the known losses among these modules and their children, and tells if any is.

    `check` is given each call's logits and options.
    """
    modules = dict.fromkeys(m for root in roots if isinstance(root, Module) for m in root.modules())
    found = [(m, base) for m in modules if (base := _known_base(m, known))]
    with contextlib.ExitStack() as stack:
        for module, base in found:
            forward = functools.partial(_module_loss, step, module, known[hooks.class_name(base)], check)
            stack.enter_context(method_of_base(module, base, "forward", forward))
        yield bool(found)


def _module_loss(
    step: Step,
    module: Any,
    known: KnownLoss,
    check: Any,
    stock: Callable[..., Tensor],
    /,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    order = "acts", "labels", "act_lens", "label_lens"
    given = dict(zip(order, args, strict=False)) | kwargs
    reductions = {None: "none", "none": "none", "sum": "sum"}
    if known.mean_is_over_batch:
        reductions |= {"mean": "mean_batch", "mean_volume": "mean_volume"}
    is_usual = len(args) <= 4 and given.keys() == set(order) and getattr(module, "fused_log_softmax", True)
    if not is_usual or module.reduction not in reductions or step.is_in_new_checkpoint():
        return stock(*args, **kwargs)
    options = {name: getattr(module, name) for name in known.options}
    logits, *indices = (given[name] for name in order)
    if check is not None:
        check(logits, options)
    costs = step.costs([logits], indices, options, {})
    fastemit_lambda = (options | step.options).get("fastemit_lambda")
    if known.scales_with_fastemit and fastemit_lambda:
        costs = with_gradient_of(costs * (1 + fastemit_lambda), costs)
    return reduced(costs, given["label_lens"], reductions[module.reduction])


def _known_base(module: Module, known: Mapping[str, KnownLoss]) -> type | None:
    """The class from which a module inherits a known loss, if its code and attributes are still as known."""
    base = hooks.known_base(module, known, "forward")
    if base is None:
        return None
    attributes = *known[hooks.class_name(base)].options, "reduction"
    return base if all(hasattr(module, name) for name in attributes) else None
