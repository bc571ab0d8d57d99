"""The steps as PyTorch custom operators, which is how torch.compile and torch.export see them.

Every operator of a step ends with the same arguments: the inputs, then the `rest`, which `pack` makes
of the indices, the seed and the options. Saved programs name these operators, so each may only gain arguments
that have a default, at the end.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._binding import native, steps
from .._binding.forms import INDEX_NAMES, JOINER, LOGITS, RANGES, SCORES, Form, Indices, check_ranks
from .._options import OPERATOR_DEFAULTS, Options, draws_omega

# The ranges joined the operators when these had 19 options, so later options follow them.
_EARLY_OPTIONS = 19
_SEED = RANGES
_RANGES = _SEED + 1 + _EARLY_OPTIONS


def declaration(name: str, default: object) -> str:
    if default is None:
        return f"float? {name}=None"
    if isinstance(default, tuple):
        return f"int[] {name}=[]"
    return f"{type(default).__name__} {name}={default!r}"


def _arguments(form: Form) -> str:
    options = [declaration(name, default) for name, default in OPERATOR_DEFAULTS.items()]
    options.insert(_EARLY_OPTIONS, "Tensor? ranges=None")
    return (
        f"Tensor[] inputs, Tensor{'?' * form.is_scores} targets, Tensor logit_lengths, "
        f"Tensor target_lengths, Tensor? windows, Tensor? seed, {', '.join(options)}"
    )


def pack(indices: Indices, seed: Tensor | None, o: Options) -> tuple[Any, ...]:
    options = tuple(o)
    return *indices[:RANGES], seed, *options[:_EARLY_OPTIONS], indices[RANGES], *options[_EARLY_OPTIONS:]


def _indices(rest: Sequence[Any]) -> Indices:
    """PyTorch leaves out the last arguments if they have their defaults."""
    return *rest[:RANGES], rest[_RANGES] if len(rest) > _RANGES else None


def _options(rest: Sequence[Any]) -> Options:
    values = *rest[_SEED + 1 : _RANGES], *rest[_RANGES + 1 :]
    return Options(*[tuple(value) if isinstance(value, list) else value for value in values])


def _problem(form: Form, inputs: Sequence[Tensor], rest: Sequence[Any]) -> native.Problem:
    problem = native.Problem(form, inputs, _indices(rest), _options(rest))
    if rest[_SEED] is not None:
        problem.struct.seed = int(rest[_SEED])
    return problem


def check_fake(form: Form, inputs: Sequence[Tensor], indices: Indices) -> None:
    """The library checks all else, but it does not run while a graph is traced."""
    # One meta tensor among real ones leads here too, and the outputs would be real but unwritten.
    for name, t in (*zip(form.names, inputs, strict=False), *zip(INDEX_NAMES, indices, strict=True)):
        if t is not None and t.is_meta and not inputs[0].is_meta:
            raise RuntimeError(f"{name} is on meta, but {form.names[0]} is on {inputs[0].device}")
    check_ranks(form, inputs, indices)


def _forward(form: Form, reports: bool, inputs: list[Tensor], *rest: Any) -> tuple[Tensor, ...]:
    problem, report = _problem(form, inputs, rest), steps.empty_report(inputs) if reports else ()
    problem.set_report(report)
    # An operator's outputs must depend on its arguments alone, down to the unused bytes.
    return *steps.forward(problem, inputs, zero_state=True), *report


def _fake_forward(form: Form, reports: bool, inputs: list[Tensor], *rest: Any) -> tuple[Tensor, ...]:
    check_fake(form, inputs, _indices(rest))
    indices, o = _indices(rest), _options(rest)
    state = inputs[0].new_empty(steps.state_bytes(form, inputs, indices, o), dtype=torch.uint8)
    return steps.empty_loss(inputs, indices, o), state, *(steps.empty_report(inputs) if reports else ())


def _backward(
    form: Form, upstream: Tensor, state: Tensor, wanted: list[bool], inputs: list[Tensor], *rest: Any
) -> list[Tensor]:
    grads = steps.backward(_problem(form, inputs, rest), inputs, state, upstream, wanted)
    return [g for g in grads if g is not None]


def _fake_backward(
    upstream: Tensor, state: Tensor, wanted: list[bool], inputs: list[Tensor], *rest: Any
) -> list[Tensor]:
    return [steps.empty_gradient(t) for t, want in zip(inputs, wanted, strict=True) if want]


def _align(form: Form, inputs: list[Tensor], *rest: Any) -> tuple[Tensor, ...]:
    return steps.align(_problem(form, inputs, rest), inputs)


def _fake_align(form: Form, inputs: list[Tensor], *rest: Any) -> tuple[Tensor, ...]:
    check_fake(form, inputs, _indices(rest))
    return steps.empty_alignment(form, inputs, rest[0])


def _posteriors(form: Form, inputs: list[Tensor], *rest: Any) -> tuple[Tensor, Tensor]:
    return steps.posteriors(_problem(form, inputs, rest), inputs)


def _fake_posteriors(form: Form, inputs: list[Tensor], *rest: Any) -> tuple[Tensor, Tensor]:
    check_fake(form, inputs, _indices(rest))
    return steps.empty_posteriors(form, inputs, _indices(rest))


def refuse_second_derivative(*_: Any) -> NoReturn:
    raise RuntimeError("the transducer loss cannot be differentiated twice")


def refuse_other_seed() -> NoReturn:
    raise RuntimeError(
        "checkpointing computed the loss again with other random numbers, so the gradient would not be that "
        "of the loss: with dropout or omega, leave preserve_rng_state=True"
    )


def refuse_batched(upstream: Tensor) -> None:
    if not torch.compiler.is_compiling() and torch._C._functorch.is_legacy_batchedtensor(upstream):
        raise RuntimeError(
            "the transducer loss does not work with is_grads_batched=True or vectorize=True: take one "
            "gradient at a time"
        )


def check_seed(saved: Tensor | None, original: Tensor | None) -> None:
    """Checkpointing saves the seed of its second forward pass."""
    if type(saved) is Tensor and original is not None and saved is not original and not saved.equal(original):
        refuse_other_seed()


def no_gradients(needs_input_grad: Sequence[Any]) -> list[Any]:
    """PyTorch wants gradients in the arguments' structure, in which an empty list is a list of tensors."""
    return [[] if isinstance(other, list) else None for other in needs_input_grad]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    # Checkpointing may run forward through an operator and again directly, and both must save the same
    # tensors. So the indices, whose values backward takes from the state, are not among them.
    tensors, ctx.indices, ctx.seed, ctx.options = inputs[0], inputs[1:5], inputs[5], inputs[6:]
    ctx.save_for_backward(output[1], ctx.seed, *tensors)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def gradients(
    operator: Any,
    upstream: Tensor,
    state: Tensor,
    wanted: Sequence[bool],
    inputs: Sequence[Tensor],
    *rest: Any,
) -> list[Tensor | None]:
    """Calls a backward operator, and gives None for each input whose gradient is not wanted."""
    refuse_batched(upstream)
    grads = iter(operator(upstream, state, list(wanted), list(inputs), *rest))
    return [next(grads) if want else None for want in wanted]


def _differentiate(backward: Any, ctx: Any, upstream: Tensor, *_: None) -> tuple[Any, ...]:
    state, seed, *inputs = ctx.saved_tensors
    check_seed(seed, ctx.seed)
    wanted, *others = ctx.needs_input_grad
    grads = gradients(backward, upstream, state, wanted, inputs, *ctx.indices, seed, *ctx.options)
    return grads, *no_gradients(others)


def define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any], host: bool) -> Any:
    """`host` marks an operator that works on the host too, and so stays out of compiled CUDA graphs."""
    tags = (torch.Tag.cudagraph_unsafe,) if host and hasattr(torch.Tag, "cudagraph_unsafe") else ()
    torch.library.define(f"gornnt::{name}", schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    torch.library.impl(f"gornnt::{name}", "default", real)
    torch.library.register_fake(f"gornnt::{name}", fake)
    return getattr(torch.ops.gornnt, name).default


def _define_backward(name: str, form: Form, host: bool) -> Any:
    schema = f"(Tensor upstream, Tensor state, bool[] wanted, {_arguments(form)}) -> Tensor[]"
    backward = define(name, schema, partial(_backward, form), _fake_backward, host)
    torch.library.register_autograd(f"gornnt::{name}", refuse_second_derivative)
    return backward


def _define_loss(name: str, form: Form, backward: Any, host: bool, reports: bool = False) -> Any:
    """Defines an operator that returns the costs, the state and any report."""
    schema = f"({_arguments(form)}) -> ({', '.join(['Tensor'] * (5 if reports else 2))})"
    real, fake = partial(_forward, form, reports), partial(_fake_forward, form, reports)
    forward = define(name, schema, real, fake, host)
    torch.library.register_autograd(f"gornnt::{name}", partial(_differentiate, backward), setup_context=_save)
    return forward


def _define_decoder(name: str, form: Form, outputs: int, real: Any, fake: Any) -> Any:
    """Defines an operator that returns the first few of a decoding step's outputs."""

    def leading(step: Callable[..., Sequence[Tensor]]) -> Callable[..., Sequence[Tensor]]:
        return lambda *arguments: step(form, *arguments)[:outputs]

    schema = f"({_arguments(form)}) -> ({', '.join(['Tensor'] * outputs)})"
    return define(name, schema, leading(real), leading(fake), host=form.is_joiner)


loss_backward = _define_backward("loss_backward", LOGITS, host=False)
loss = _define_loss("loss", LOGITS, loss_backward, host=False)

# The host reads the seed, to choose a lattice.
_seeded_backward = _define_backward("seeded_loss_backward", LOGITS, host=True)
seeded_loss = _define_loss("seeded_loss", LOGITS, _seeded_backward, host=True)

_joint_backward = _define_backward("joint_loss_backward", JOINER, host=True)
joint_loss = _define_loss("joint_loss", JOINER, _joint_backward, host=True)
joint_loss_and_report = _define_loss(
    "joint_loss_and_report", JOINER, _joint_backward, host=True, reports=True
)

_lattice_backward = _define_backward("lattice_loss_backward", SCORES, host=False)
lattice_loss = _define_loss("lattice_loss", SCORES, _lattice_backward, host=False)


def backward_operator(form: Form, o: Options) -> Any:
    if form.is_joiner:
        return _joint_backward
    if form.is_scores:
        return _lattice_backward
    return _seeded_backward if draws_omega(o) else loss_backward


posteriors = _define_decoder("posteriors", LOGITS, 2, _posteriors, _fake_posteriors)
joint_posteriors = _define_decoder("joint_posteriors", JOINER, 2, _posteriors, _fake_posteriors)
align_labels = _define_decoder("align_labels", LOGITS, 4, _align, _fake_align)
joint_align_labels = _define_decoder("joint_align_labels", JOINER, 7, _align, _fake_align)
# Saved programs name these two, which return the frames and the scores alone.
_define_decoder("align", LOGITS, 2, _align, _fake_align)
_define_decoder("joint_align", JOINER, 2, _align, _fake_align)

# Inductor takes an operator's device from its first tensor.
to_device_of = define(
    "to_device_of",
    "(Tensor other, Tensor index) -> Tensor",
    lambda other, index: native.to_device(index, other.device).contiguous(),
    lambda other, index: other.new_empty(index.shape, dtype=index.dtype),
    host=True,
)
