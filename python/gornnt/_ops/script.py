"""What TorchScript compiles in place of rnnt_loss and RNNTLoss.

It accepts neither keyword-only arguments nor ``**options``, and reads a function's source. So a source that
names every option is written from rnnt_loss's signature.
"""

import functools
import inspect
import linecache
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._options import OPERATOR_DEFAULTS, TYPES

_TENSORS = "logits: Tensor, targets: Tensor, logit_lengths: Tensor, target_lengths: Tensor"


def _define(name: str, parameters: str, options: dict[str, str]) -> Callable[..., Tensor]:
    """A function that calls the loss's operator with these expressions for its options."""
    passed = "".join(
        f", {option}={value}" for option, value in options.items() if option in OPERATOR_DEFAULTS
    )
    source = (
        f"def {name}({parameters}) -> Tensor:\n"
        "    return torch.ops.gornnt.loss(\n"
        f"        [logits], targets, logit_lengths, target_lengths, windows, None, ranges=ranges{passed}\n"
        "    )[0]\n"
    )
    file, namespace = f"<gornnt's scripted {name}>", {"__name__": __name__, "torch": torch, "Tensor": Tensor}
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), namespace)
    function: Any = namespace[name]
    return function  # type: ignore[no-any-return]


def _declaration(name: str, default: object) -> str:
    if default is None:
        return f"{name}: Tensor | None = None"
    return f"{name}: {TYPES[name].__name__} = {TYPES[name](default)!r}"


@functools.cache
def loss_function(rnnt_loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    options = [p for p in inspect.signature(rnnt_loss).parameters.values() if p.default is not p.empty]
    parameters = ", ".join([_TENSORS, *(_declaration(p.name, p.default) for p in options)])
    return _define("rnnt_loss", parameters, {p.name: p.name for p in options})


def loss_method(options: list[str]) -> Callable[..., Tensor]:
    """Takes the options from a module's attributes, which may hold an integer for a float or a flag."""
    parameters = f"self, {_TENSORS}, windows: Tensor | None, ranges: Tensor | None"
    return _define(
        "_scripted", parameters, {name: f"{TYPES[name].__name__}(self.{name})" for name in options}
    )
