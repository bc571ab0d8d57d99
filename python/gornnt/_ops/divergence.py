"""The divergence between two joiners as a pair of custom operators.

The library makes the costs and the gradients in one pass over the logits. So for a reduced loss, forward
keeps the gradients, and backward only scales them. With a cost for each utterance, the upstream gradient
weights the utterances within the output layer's gradient, so backward has to make that pass again.

Both operators end with the same arguments: the two joiners' inputs, the divergence's own options, and then
pairs of the student's and the teacher's. Saved programs name the operators, so a new pair goes at the end.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._binding import abi, steps
from .._binding.divergence import (
    Divergence,
    Joiner,
    compute,
    empty_precise_gradient,
    empty_results,
    options_struct,
)
from .._binding.forms import INDEX_NAMES, JOINER, WINDOWS
from .._options import OPERATOR_DEFAULTS, Options
from . import dispatch, operators

# These define a joiner's softmax or its occupancy. The others act only on the transducer loss.
OPTION_NAMES = (
    *("blank", "validate", "delay_penalty", "rnnt_type", "hat", "durations", "big_blank_durations", "sigma"),
    *("activation", "dropout", "skip_threshold", "memory_budget", "negative_slope", "adapter_dropout"),
)
_SEED = len(INDEX_NAMES)
_PAIRS = 2 + len(Divergence._fields)
_RESULTS = 4


def _arguments() -> str:
    def declarations(prefix: str) -> list[str]:
        return [
            *(
                f"Tensor{'?' * (i >= WINDOWS)} {prefix}{name}"
                for i, name in enumerate((*INDEX_NAMES, "seed"))
            ),
            *(operators.declaration(prefix + name, OPERATOR_DEFAULTS[name]) for name in OPTION_NAMES),
        ]

    pairs = map(", ".join, zip(declarations("student_"), declarations("teacher_"), strict=True))
    own = "str weights, bool symmetric, float temperature, str reduction"
    return f"Tensor[] student, Tensor[] teacher, {own}, {', '.join(pairs)}"


def pack(student: Joiner, teacher: Joiner, d: Divergence) -> list[Any]:
    values = [
        [*joiner.indices, joiner.seed, *[getattr(joiner.options, name) for name in OPTION_NAMES]]
        for joiner in (student, teacher)
    ]
    pairs = [side[i] for i in range(len(values[0])) for side in values]
    return [list(student.inputs), list(teacher.inputs), *d, *pairs]


def _unpack(arguments: Sequence[Any]) -> tuple[Joiner, Joiner, Divergence]:
    """PyTorch leaves out the last arguments if they have their defaults."""

    def joiner(side: int) -> Joiner:
        values = arguments[_PAIRS + side :: 2]
        options = (tuple(value) if isinstance(value, list) else value for value in values[_SEED + 1 :])
        named = dict(zip(OPTION_NAMES, options, strict=False))
        return Joiner(arguments[side], values[:_SEED], values[_SEED], Options(**named))

    return joiner(0), joiner(1), Divergence(*arguments[2:_PAIRS])


def _chosen(flags: Sequence[bool], arguments: Sequence[Any]) -> list[Tensor]:
    """Those of the student's inputs and the teacher's whose flag is set."""
    return [t for t, flag in zip((*arguments[0], *arguments[1]), flags, strict=True) if flag]


def _spread(flags: Sequence[bool], tensors: Sequence[Tensor]) -> list[Tensor | None]:
    """Puts the tensors in the places whose flag is set."""
    remaining = iter(tensors)
    return [next(remaining) if flag else None for flag in flags]


def _forward(keep: list[bool], *arguments: Any) -> list[Tensor]:
    """The costs and the report, and then the gradient of each input that `keep` chooses."""
    kept = list(map(empty_precise_gradient, _chosen(keep, arguments)))
    return compute(*_unpack(arguments), None, _spread(keep, kept)) + kept


def _fake_forward(keep: list[bool], *arguments: Any) -> list[Tensor]:
    student, teacher, d = _unpack(arguments)
    for joiner in student, teacher:
        operators.check_fake(JOINER, joiner.inputs, joiner.indices)
    ours, theirs = student.inputs[0].device, teacher.inputs[0].device
    if ours != theirs:
        raise RuntimeError(f"the student is on the device {ours}, but the teacher is on {theirs}")
    return empty_results(student, teacher, d) + list(map(empty_precise_gradient, _chosen(keep, arguments)))


def _fake_backward(upstream: Tensor, kept: list[Tensor], wanted: list[bool], *arguments: Any) -> list[Tensor]:
    return list(map(steps.empty_gradient, _chosen(wanted, arguments)))


def _backward(upstream: Tensor, kept: list[Tensor], wanted: list[bool], *arguments: Any) -> list[Tensor]:
    """`kept` is forward's gradient of each wanted input, or else empty."""
    grads = _fake_backward(upstream, kept, wanted, *arguments)
    if kept:
        for unscaled, grad in zip(kept, grads, strict=True):
            torch.mul(unscaled, upstream, out=grad)
    else:
        compute(*_unpack(arguments), upstream, _spread(wanted, grads))
    return grads


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.keep, student, teacher, *ctx.rest = inputs
    ctx.seeds = [joiner.seed for joiner in _unpack(inputs[1:])[:2]]
    ctx.save_for_backward(*ctx.seeds, *student, *teacher, *output[_RESULTS:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, upstreams: Sequence[Tensor | None]) -> tuple[Any, ...]:
    _, of_student, of_teacher, *others = ctx.needs_input_grad
    if upstreams[0] is None:
        return None, [None] * len(of_student), [None] * len(of_teacher), *operators.no_gradients(others)
    operators.refuse_batched(upstreams[0])
    count, wanted, saved = len(of_student), [*of_student, *of_teacher], ctx.saved_tensors
    for seed, original in zip(saved[:2], ctx.seeds, strict=True):
        operators.check_seed(seed, original)
    inputs, kept = list(saved[2 : 2 + len(wanted)]), list(saved[2 + len(wanted) :])
    if wanted != list(ctx.keep):  # as with no reduction, or in a program that was traced without gradients
        kept = []
    computed = _backward_operator(upstreams[0], kept, wanted, inputs[:count], inputs[count:], *ctx.rest)
    grads = _spread(wanted, computed)
    return None, grads[:count], grads[count:], *operators.no_gradients(others)


_backward_operator = operators.define(
    "joint_kl_loss_backward",
    f"(Tensor upstream, Tensor[] kept, bool[] wanted, {_arguments()}) -> Tensor[]",
    _backward,
    _fake_backward,
    host=True,
)
torch.library.register_autograd("gornnt::joint_kl_loss_backward", operators.refuse_second_derivative)
_forward_operator = operators.define(
    "joint_kl_loss", f"(bool[] keep, {_arguments()}) -> Tensor[]", _forward, _fake_forward, host=True
)
torch.library.register_autograd("gornnt::joint_kl_loss", _differentiate, setup_context=_save)


def _for_backward(joiner: Joiner, d: Divergence) -> Joiner:
    """Copies what autograd cannot save, and any indices that backward reads, which may change before it."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return joiner
    inputs = [t.clone() if t.is_inference() else t for t in joiner.inputs]
    indices = [t.clone() if t is not None and d.reduction == "none" else t for t in joiner.indices]
    return joiner._replace(inputs=inputs, indices=indices)


def loss(student: Joiner, teacher: Joiner, d: Divergence) -> Sequence[Tensor]:
    """The costs, and the three tensors of the report."""
    dispatch.refuse_func_transforms()
    student, teacher = _for_backward(student, d), _for_backward(teacher, d)
    inputs = [*student.inputs, *teacher.inputs]
    dispatch.refuse_tangents(inputs)
    keeps = torch.is_grad_enabled() and d.reduction != "none"
    try:
        outputs: list[Tensor] = _forward_operator(
            [keeps and t.requires_grad for t in inputs], *pack(student, teacher, d)
        )
    except (RuntimeError, TypeError):
        # If an option has the wrong type, one of these names it.
        abi.template(student.options)
        abi.template(teacher.options)
        options_struct(d)
        raise
    return outputs[:_RESULTS]
