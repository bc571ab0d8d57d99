"""NeMo's transducers. Each step looks up the joint and the loss, since change_vocabulary() replaces both."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._joints import hooks
from .._ops.dispatch import outside_compiler
from . import nemo_joint
from .known_losses import KnownLoss, taken_over
from .nemo_joint import PACKAGE
from .replace import StandIn, Uncompiled, method_of_base, shadowed
from .step import Settings, Step, reduced
from .support import Framework, check_tdt_width, unsupported


def _numba(*options: str) -> KnownLoss:
    return KnownLoss((*options, "fastemit_lambda", "clamp"), scales_with_fastemit=True)


def _pytorch(*options: str) -> KnownLoss:
    return KnownLoss(options, mean_is_over_batch=False)


_LOSSES = {
    "nemo.RNNTLossNumba": _numba("blank"),
    "nemo.RNNTLossPytorch": _pytorch("blank"),
    "nemo.GraphRnntLoss": _pytorch("blank"),
    "warprnnt_pytorch.RNNTLoss": KnownLoss(("blank",)),
    "nemo.MultiblankRNNTLossNumba": _numba("blank", "big_blank_durations", "sigma"),
    "nemo.MultiblankRNNTLossPytorch": _pytorch("blank", "big_blank_durations", "sigma"),
    # TDT's blank is the last token, as in decoding. After change_vocabulary() the loss's own is a duration.
    "nemo.TDTLossNumba": _numba("durations", "sigma", "omega"),
    "nemo.TDTLossPytorch": _pytorch("durations", "sigma"),
}


def _check(model: Any) -> None:
    if missing := [name for name in ("joint", "loss") if not hasattr(model, name)]:
        raise unsupported(f"In this release {type(model).__name__} has no {missing[0]}")


def _check_width(joint: Any, logits: Tensor, options: dict[str, Any]) -> None:
    if "durations" in options and hasattr(joint, "_vocab_size"):
        check_tdt_width(logits.shape[-1], joint._vocab_size + 1, options["durations"])


def _reduce(step: Step, loss: Any, stock: Callable[..., Tensor], losses: Any, target_lengths: Any) -> Tensor:
    if loss.reduction not in ("mean", "mean_volume"):
        return stock(losses, target_lengths)
    if isinstance(losses, list):  # the sub-batches of fuse_loss_wer
        losses, target_lengths = torch.cat(losses), torch.cat(target_lengths)
    if step.is_in_new_checkpoint():
        step.refuse_division_by_zero(target_lengths, loss.reduction)
    return reduced(losses, target_lengths, loss.reduction)


def _logits(step: Step, joint: Any, encoder_outputs: Tensor, decoder_outputs: Tensor) -> Any:
    split = functools.partial(nemo_joint.split, joint)
    return step.logits(joint, split, encoder_outputs=encoder_outputs, decoder_outputs=decoder_outputs)


def _sub_batches_matter(joint: Module) -> bool:
    """Whether anything could tell fuse_loss_wer's sub-batches from one batch: a user's code, or a buffer."""
    modules = [m for name, m in joint.named_modules() if not name.startswith("_wer")]
    is_known = all(hooks.is_known(m, PACKAGE, "warprnnt") and not m._buffers for m in modules)
    is_known &= hooks.has_method_from(joint, "joint_after_projection", PACKAGE)
    return not is_known or hooks.users_hook(modules) is not None


def _loss_in_joint(step: Step, joint: Any, size: int, inputs: dict[str, Any]) -> Any:
    """The loss of fuse_loss_wer, on sub-batches of this size that are trimmed to their own lengths."""
    names = "encoder_outputs", "decoder_outputs", "encoder_lengths", "transcripts", "transcript_lengths"
    costs, counts = [], []
    for encoded, decoded, frames, targets, lengths in zip(
        *(inputs[n].split(size) for n in names), strict=True
    ):
        longest = int(lengths.max())
        logits = _logits(step, joint, encoded[..., : int(frames.max())], decoded[..., : longest + 1])
        with shadowed(joint.loss, reduction=None):
            indices = {"targets": targets[:, :longest], "input_lengths": frames, "target_lengths": lengths}
            costs.append(joint.loss(log_probs=logits, **indices))
        counts.append(lengths)
    return joint.loss.reduce(costs, counts)


@outside_compiler
def _call_joint(step: Step, joint: Any, /, *args: Any, **inputs: Any) -> Any:
    """Stands in for the joint's forward, which with fuse_loss_wer returns the loss and the error rate."""
    if args or inputs.get("decoder_outputs") is None:
        return joint(*args, **inputs)
    if reason := nemo_joint.obstacle(joint) or step.obstacle(joint):
        return step.own_code(joint, reason, **inputs)
    if not joint.fuse_loss_wer:
        return _logits(step, joint, inputs["encoder_outputs"], inputs["decoder_outputs"])
    # The sub-batches are there to save memory, which deferred logits do not need. Decoding keeps them.
    size = joint.fused_batch_size if _sub_batches_matter(joint) else len(inputs["transcripts"])
    loss = _loss_in_joint(step, joint, size, inputs)
    if not inputs.get("compute_wer"):
        return loss, None, None, None
    return loss, *joint(**inputs | {"decoder_outputs": None})[1:]


@contextlib.contextmanager
def _in_step(model: Any, settings: Settings) -> Iterator[Step]:
    step, joint = Step(settings), model._modules["joint"]
    losses = [loss for loss in (model.loss, getattr(joint, "_loss", None)) if isinstance(loss, Module)]
    # SampledRNNTJoint renumbers the tokens, and may give a label the blank's number, which only NeMo accepts.
    known = {} if hasattr(joint, "n_samples") else _LOSSES
    with contextlib.ExitStack() as stack:
        if not stack.enter_context(taken_over(step, losses, known, functools.partial(_check_width, joint))):
            name = type(getattr(model.loss, "_loss", model.loss)).__name__
            step.suspect = f"the model's loss, {name}, is not a known one"
        for module in dict.fromkeys(m for loss in losses for m in loss.modules()):
            # NeMo's RNNTLoss trims the logits, calls the loss that was chosen, and reduces the costs.
            if base := hooks.known_base(module, ["nemo.RNNTLoss"], "reduce"):
                stack.enter_context(
                    method_of_base(module, base, "reduce", functools.partial(_reduce, step, module))
                )
        stack.enter_context(
            shadowed(model, joint=StandIn(joint, functools.partial(_call_joint, step, joint)))
        )
        yield step
    step.check_options_were_used()


def _step(model: Any, stock: Callable[..., Any], settings: Settings, /, *args: Any, **kwargs: Any) -> Any:
    with Uncompiled(_in_step(model, settings)):
        return stock(*args, **kwargs)


def _run_batch(
    holder: Any,
    model: Any,
    settings: Settings,
    /,
    input_signal: Tensor,
    input_signal_length: Tensor,
    targets: Tensor,
    target_lengths: Tensor,
    **kwargs: Any,
) -> None:
    encoded, frames = holder(input_signal=input_signal, input_signal_length=input_signal_length, **kwargs)
    decoded = model.decoder(targets=targets, target_length=target_lengths)[0]
    joint = model.joint
    with _in_step(model, settings) as step:
        if reason := nemo_joint.obstacle(joint):
            step.own_code(joint, reason)
        logits = _logits(step, joint, encoded, decoded)
        model.loss(log_probs=logits, targets=targets, input_lengths=frames, target_lengths=target_lengths)


FRAMEWORK = Framework(
    PACKAGE, ("EncDecRNNTModel",), _check, {"training_step": _step, "validation_pass": _step}, _run_batch
)
