"""What a framework's adapter is, and what the adapters share."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import Module

from .._joints import hooks, route
from .._ops.dispatch import outside_compiler
from .._tiled import sharding
from .replace import StandIn, shadowed
from .step import Step

_SUPPORTED = """gornnt.patch and gornnt.joint_batch support
  transformers 5.17: ParakeetForTDT, ParakeetForRNNT, NemotronAsrStreamingForRNNT, Nemotron3_5AsrForRNNT
  NeMo 3.0: EncDecRNNTModel and its subclasses (RNN-T, TDT, multi-blank, HAT, hybrid CTC)
  ESPnet 202511: ESPnetASRTransducerModel, and ESPnetASRModel with a joint network
and other releases whose code still fits. SpeechBrain has gornnt.speechbrain. For any other model, such as
torchaudio's RNNT, call gornnt.joint_rnnt_loss or gornnt.tiled_rnnt_loss."""


def unsupported(reason: str) -> TypeError:
    return TypeError(f"{reason}.\n{_SUPPORTED}")


class Framework(NamedTuple):
    package: str
    classes: tuple[str, ...]
    """How the names of its transducers end."""
    check: Callable[[Any], None]
    """Raises if the model is not a transducer after all."""
    methods: Mapping[str, Callable[..., Any]]
    """Each is called in place of the model's method, as f(model, stock method, settings, *args, **kwargs)."""
    run_batch: Callable[..., Any]
    """Takes a batch through the joint and the loss, as f(holder, model, settings, *args, **kwargs)."""
    base_methods: Mapping[str, Callable[..., Any]] = {}
    """As `methods`, but in place of the framework's method beneath a user's subclass, which super() calls."""
    attributes: Mapping[str, Any] = {}
    """What the patched class has besides."""


def check_tdt_width(width: int, tokens: int, durations: Sequence[int]) -> None:
    if width != tokens + len(durations):
        raise RuntimeError(
            f"the joint's output layer has {width} outputs, but the model's configuration needs "
            f"{tokens + len(durations)}: {tokens} tokens with the blank, and {len(durations)} durations"
        )


def _refuse_call(*args: Any, **kwargs: Any) -> None:
    raise TypeError("the joint calls a part that the adapter does not know")


_formulas: dict[tuple[object, ...], bool] = {}


def has_formula(
    joint: Module,
    parts: dict[str, Any],
    run: Callable[[Tensor, Tensor], Tensor],
    formula: Callable[..., Tensor],
) -> bool:
    """Whether this release's joint still combines its parts as the adapter assumes.

    The joint's code runs on a few numbers with simple functions for its parts, so no parameter is read.
    ``run`` takes (B, T, H) and (B, U+1, H), and ``formula`` takes them as (B, T, 1, H) and (B, 1, U+1, H).
    """
    key = type(joint), joint.training, *joint._modules
    if key not in _formulas:
        values = torch.linspace(-3, 3, 40, dtype=torch.float32, device="cpu").view(2, 5, 4)
        encoder_out, predictor_out = values[:, :3], values[:, 3:].flip(0)
        try:
            with shadowed(joint, **dict.fromkeys(joint._modules, _refuse_call) | parts):
                got = run(encoder_out, predictor_out)
            torch.testing.assert_close(got, formula(encoder_out[:, :, None], predictor_out[:, None]))
        except Exception:
            _formulas[key] = False
        else:
            _formulas[key] = all(hasattr(joint, part) for part in parts)
    return _formulas[key]


def other_formula(joint: Module, package: str) -> str:
    name = type(joint).__name__
    if hooks.runs_code_of(joint, package):
        return f"in this release {name} does not compute what it used to"
    return f"{name} has a forward of its own"


def _are_lattice_sides(encoder: object, predictor: object) -> bool:
    """Whether these are (B or 1, T, 1, H1) and (B, 1, U+1, H2)."""
    if not (
        isinstance(encoder, Tensor) and isinstance(predictor, Tensor) and encoder.ndim == predictor.ndim == 4
    ):
        return False
    broadcasts = encoder.shape[2] == predictor.shape[1] == 1 and len(encoder) in (1, len(predictor))
    return broadcasts and encoder.numel() > 0 and predictor.numel() > 0


def _called_by_peft(joint: Any, args: Any, kwargs: Any) -> Module:
    """The joint, or if it is among PEFT's modules_to_save, the copy to which the wrapper hands this call."""
    is_wrapper = hooks.class_name(type(joint)) == "peft.ModulesToSaveWrapper" and hooks.runs_code_of(
        joint, "peft."
    )
    if not is_wrapper or hooks.users_hook([joint]) or sharding.is_unit(joint):
        return cast(Module, joint)
    with contextlib.ExitStack() as stack:
        for copy in (joint.original_module, *joint.modules_to_save.values()):
            stack.enter_context(shadowed(copy, _compiled_call_impl=lambda *_, copy=copy, **__: copy))
        called: Module = joint.forward(*args, **kwargs)
    return called


def broadcasting_joint(
    step: Step,
    joint: Module,
    package: str,
    sides: tuple[str, str],
    order: tuple[str, str],
    split_known: Callable[[Any, Tensor, Tensor], tuple[Tensor, Tensor, route.Joint] | None],
) -> StandIn:
    """Stands in for a joint that takes the encoder's and the predictor's outputs with axes to broadcast.

    Args:
        sides: The names of its arguments for the encoder and the predictor.
        order: The same, in the order of its signature.
        split_known: Splits the framework's own joint, or gives None for any other.
    """

    def split(joint: Module, /, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, route.Joint]:
        given = dict(zip(order, args, strict=False)) | kwargs
        encoder, predictor = (given[name] for name in sides)
        if known := split_known(joint, encoder, predictor):
            return known

        def call(*tensors: Tensor) -> Tensor:
            named = dict(zip(sides, tensors, strict=True))
            positional = [named.pop(name) for name in order[: len(args)]]
            logits: Tensor = joint.forward(*positional, **named)
            return logits

        return encoder[:, :, 0], predictor[:, 0], route.Joint(call, [joint], other_formula(joint, package))

    def call_joint(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(order, args, strict=False)) | kwargs
        if not _are_lattice_sides(*map(given.get, sides)):
            return joint(*args, **kwargs)
        if len(args) + len(kwargs) > 2:
            return step.own_code(
                joint, f"{type(joint).__name__} is given more than its two inputs", *args, **kwargs
            )
        called = _called_by_peft(joint, args, kwargs)
        return step.logits(called, functools.partial(split, called), *args, **kwargs)

    return StandIn(joint, outside_compiler(call_joint))
