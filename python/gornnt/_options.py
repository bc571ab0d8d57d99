"""Every option of the losses, declared once with its type, default and description.

The options stand in small groups. A function takes a union of groups as ``**options: Unpack[Group]``, which
editors and type checkers read. The signatures that ``help`` shows, the modules' attributes, the operators'
schema and the TorchScript forms are all generated from these declarations.
"""

import operator
from collections import namedtuple
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeAlias, TypedDict, get_args

from torch import Tensor


class Option(NamedTuple):
    place: int | None
    """Its position among the operators' options, or None if it is not one of them. Saved programs pass
    options by position, so a place never changes, and a new option takes the next free one."""
    default: Any
    description: str
    operator_default: Any = None
    """The operators' default, where it is not ``default``."""


# fmt: off
class _Blank(TypedDict, total=False):
    blank: Annotated[int, Option(0, -1,
        "The blank's entry. A negative one counts from the end of the tokens.")]


class _Clamp(TypedDict, total=False):
    clamp: Annotated[float, Option(1, -1.0,
        "If positive, limits each gradient entry before the upstream gradient and the reduction.")]


class _Reduction(TypedDict, total=False):
    reduction: Annotated[str, Option(2, "mean",
        '"none", "sum", "mean" (over B) or "mean_volume" (over the summed label counts).', "none")]


class _Softmax(TypedDict, total=False):
    fused_log_softmax: Annotated[bool, Option(3, True,
        "If false, the logits are taken as log-probabilities.")]


class _ZeroInfinity(TypedDict, total=False):
    zero_infinity: Annotated[bool, Option(5, False,
        "An utterance with no path costs 0 instead of infinity.")]


class _FastEmit(TypedDict, total=False):
    fastemit_lambda: Annotated[float, Option(6, 0.0,
        "Scales the label's term of the gradient by 1 + lambda. The cost is unchanged.")]


class _Delay(TypedDict, total=False):
    delay_penalty: Annotated[float, Option(7, 0.0,
        "A label at frame t of T gains this times ((T - 1) / 2 - t), which favours early labels.")]


class _Validate(TypedDict, total=False):
    validate: Annotated[bool, Option(4, True,
        "If false, a bad length, label, window or range gives its utterance a NaN cost and zero gradient "
        "instead of an error, and the host does not wait for a GPU to check them.")]


class _Lattice(_Delay, _Validate, total=False):
    rnnt_type: Annotated[str, Option(8, "regular",
        '"regular"; "modified", in which a label also advances a frame; or "constrained", in which it also '
        "pays for the next blank.")]
    windows: Annotated[Tensor | None, Option(None, None,
        "(B, U, 2), the first and last frame at which each label may be emitted.")]


class _Rows(_Lattice, total=False):
    hat: Annotated[bool, Option(9, False,
        "Scores the blank with a sigmoid, and the labels with a softmax that leaves the blank out.")]
    ranges: Annotated[Tensor | None, Option(None, None,
        "(B, T, S), the consecutive columns of each frame that paths may visit. Logits are then "
        "(B, T, S, V), and a joiner computes no other cells.")]


class _Sigma(TypedDict, total=False):
    sigma: Annotated[float, Option(12, 0.0,
        "Subtracted from each arc of a TDT or multi-blank lattice, which favours long arcs.")]


class _Durations(_Sigma, total=False):
    durations: Annotated[Sequence[int] | None, Option(10, None,
        "Selects TDT: the frames that a token may advance. The last len(durations) entries of a row are a "
        "second softmax over them, and blank indexes the entries before.", ())]
    big_blank_durations: Annotated[Sequence[int] | None, Option(11, None,
        "Selects the multi-blank loss: entry blank - 1 - i is a blank that advances this many frames.", ())]


class _Omega(TypedDict, total=False):
    omega: Annotated[float, Option(13, 0.0,
        "The probability, drawn from PyTorch's CPU generator, that a TDT call computes the regular loss of "
        "the token entries instead.")]


class ActivationOptions(TypedDict, total=False):
    activation: Annotated[str, Option(14, "tanh",
        '"tanh", "relu", "sigmoid", "gelu", "gelu_tanh", "silu", "leaky_relu" or "identity".')]
    negative_slope: Annotated[float, Option(18, 0.01,
        'The slope of "leaky_relu" below 0.')]


class DropoutOptions(TypedDict, total=False):
    dropout: Annotated[float, Option(15, 0.0,
        "The probability that a hidden unit is zeroed. The mask's seed is from PyTorch's CPU generator.")]
    adapter_dropout: Annotated[float, Option(19, 0.0,
        "For LoRA with dropout. If it is positive, the second half of the hidden units is an adapter's copy "
        "of the first: it shares their dropout mask, and is also dropped with this probability.")]


class BudgetOptions(TypedDict, total=False):
    skip_threshold: Annotated[float | None, Option(16, None,
        "Cells that paths visit with a lower probability may be left out, and 0 keeps every cell. The "
        "default, 2**-24 / (U+1), loses less than float32's rounding error in each frame. A higher one "
        "affects only the gradient.")]
    memory_budget: Annotated[int | None, Option(17, None,
        "The bytes that tiles of the logits may take at a time.", 0)]


class _InPlace(TypedDict, total=False):
    inplace: Annotated[bool, Option(None, False,
        "Backward writes the gradient over the logits. A later use of them by autograd, or a second "
        "backward, raises an error. A compiled or checkpointed call still allocates its gradient.")]


# What each function takes by keyword.
class LatticeLossOptions(_Reduction, _Lattice, _ZeroInfinity, _FastEmit): ...
class RNNTOptions(_Rows, _ZeroInfinity, _FastEmit, _InPlace): ...
class MultiblankOptions(_Blank, _Sigma, _Clamp, _Reduction, _Softmax, RNNTOptions): ...
class TDTOptions(MultiblankOptions, _Omega): ...
class DecodingOptions(_Softmax, _Rows, _Durations): ...
class _JoinerOptions(_Blank, _Rows, _Durations, BudgetOptions): ...
class _TrainingOptions(_Clamp, _ZeroInfinity, _FastEmit, _Omega): ...
class TiledOptions(_Reduction, _JoinerOptions, _TrainingOptions): ...
class JointDecodingOptions(ActivationOptions, _JoinerOptions): ...
class JointOptions(JointDecodingOptions, DropoutOptions, _TrainingOptions): ...
class JointLossOptions(_Reduction, JointOptions): ...
class PatchOptions(BudgetOptions, _FastEmit, _Delay, _Clamp): ...
class DivergenceOptions(BudgetOptions, _Validate): ...
class _Everything(JointLossOptions, TDTOptions): ...
# fmt: on


def names(group: type) -> tuple[str, ...]:
    return tuple(group.__annotations__)


TYPES: dict[str, Any] = {name: get_args(hint)[0] for name, hint in _Everything.__annotations__.items()}
OPTIONS: dict[str, Option] = {name: get_args(hint)[1] for name, hint in _Everything.__annotations__.items()}

# In the order of their numbers in rnnt.h.
CHOICES = {
    "reduction": ("none", "sum", "mean", "mean_volume"),
    "rnnt_type": ("regular", "modified", "constrained"),
    "activation": ("tanh", "relu", "sigmoid", "gelu", "gelu_tanh", "silu", "leaky_relu", "identity"),
}

# The divergence's own choices, with their numbers in rnnt.h.
DIVERGENCE_CHOICES = {
    "weights": {"occupancy": 0, "uniform": 1},
    "reduction": {"none": 0, "sum": 1, "mean": 2, "mean_cell": 4},
}

_PLACES = {option.place: name for name, option in OPTIONS.items() if option.place is not None}
OPERATOR_DEFAULTS: dict[str, Any] = {
    name: OPTIONS[name].default if OPTIONS[name].operator_default is None else OPTIONS[name].operator_default
    for name in (_PLACES[place] for place in range(len(_PLACES)))
}
_LISTS = tuple(name for name, default in OPERATOR_DEFAULTS.items() if default == ())

# The options as the operators and the library take them: a named tuple in the order of their places.
if TYPE_CHECKING:
    Options: TypeAlias = Any
else:
    Options = namedtuple("Options", OPERATOR_DEFAULTS, defaults=OPERATOR_DEFAULTS.values())


def for_operators(options: Mapping[str, Any]) -> Options:
    """The record of a call's keyword arguments. Those that the operators do not take are left out."""
    values: dict[str, Any] = {}
    for name, value in options.items():
        if name in _LISTS:
            values[name] = _integers(name, value)
        elif name == "memory_budget":
            values[name] = value or 0
        elif name in OPERATOR_DEFAULTS:
            values[name] = value
    return Options(**values)


def _integers(name: str, values: Sequence[int] | None) -> tuple[int, ...]:
    if values is None:
        return ()
    values = tuple(values)
    try:
        return tuple([v if isinstance(v, int) else operator.index(v) for v in values])
    except TypeError:
        raise TypeError(f"{name} is {values!r}, but must be a list of 64-bit integers") from None


def draws_omega(o: Options) -> bool:
    """Whether the seed chooses between the TDT lattice and the regular one."""
    return bool(0 < o.omega < 1)


def needs_seed(o: Options) -> bool:
    return bool(o.dropout > 0 or o.adapter_dropout > 0 or draws_omega(o))


def check_choice(name: str, value: object, allowed: Collection[str]) -> None:
    if value not in tuple(allowed):
        raise ValueError(f"{name} is {value!r}, but should be one of {', '.join(allowed)}")


def check_choices(o: Options) -> None:
    for name, allowed in CHOICES.items():
        check_choice(name, getattr(o, name), allowed)
