"""The loss with SpeechBrain's conventions, for its recipes' YAML.

Lengths are relative to the padded sizes. The loss that is reported is the mean of cost / T, T being an
utterance's frames, while the gradient is that of the summed costs: the recipes' learning rates rely on it.
"""

from typing import Any

import torch
from torch import Tensor

from ._frameworks.step import with_gradient_of
from ._joints import hooks, route
from ._joints.loss import joint_loss
from ._losses import rnnt_loss

__all__ = ["TransducerJointLoss", "transducer_loss"]


def transducer_loss(
    logits: Tensor,
    targets: Tensor,
    input_lens: Tensor,
    target_lens: Tensor,
    blank_index: int,
    reduction: str = "mean",
    use_torchaudio: bool = False,
    **options: Any,
) -> Tensor:
    """Stands in for ``speechbrain.nnet.losses.transducer_loss``, on any device.

    Args:
        logits: (B, T, U+1, V).
        targets: (B, U).
        input_lens: (B), each utterance's frames as a fraction of T.
        target_lens: (B), each utterance's labels as a fraction of U.
        blank_index: The blank's entry.
        reduction: "mean", "sum" or "none", of cost / T. Neither the mean nor T scales the gradient.
        use_torchaudio: As in SpeechBrain 1.0: the plain mean or sum of the costs, with its true gradient.
        options: The keyword options of :func:`gornnt.rnnt_loss`.
    """
    frames, labels = (
        _absolute("input_lens", input_lens, logits),
        _absolute("target_lens", target_lens, targets),
    )
    costs = rnnt_loss(logits, targets, frames, labels, blank_index, reduction="none", **options)
    return _reduce(costs, frames, reduction, use_torchaudio)


class TransducerJointLoss(torch.nn.Module):
    """A recipe's joint, output layer and :func:`transducer_loss` in one step, which stores no logits.

    List it under ``modules``, so that the Brain moves it and wraps it for DistributedDataParallel. It shares
    the parameters of the two modules, which checkpoints and searchers go on using.

    Args:
        joint: The recipe's ``Transducer_joint``. A sum is fused, and anything else is tiled.
        linear: Its output layer.
        options: The keyword options that :func:`gornnt.joint_rnnt_loss` and :func:`gornnt.tiled_rnnt_loss`
            share. The other arguments are those of :func:`transducer_loss`.
    """

    def __init__(
        self,
        joint: torch.nn.Module,
        linear: torch.nn.Module,
        blank_index: int,
        reduction: str = "mean",
        use_torchaudio: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        self.joint, self.linear = joint, linear
        self.blank_index, self.reduction, self.use_torchaudio = blank_index, reduction, use_torchaudio
        self.options = options

    def forward(
        self,
        encoder_out: Tensor,
        predictor_out: Tensor,
        targets: Tensor,
        input_lens: Tensor,
        target_lens: Tensor,
    ) -> Tensor:
        """Takes the joint's inputs without their added axes, (B, T, H) and (B, U+1, H)."""
        if encoder_out.ndim != 3 or predictor_out.ndim != 3:
            shapes = f"{tuple(encoder_out.shape)} and {tuple(predictor_out.shape)}"
            raise RuntimeError(f"the joint's inputs are {shapes}, but must be (B, T, H) and (B, U+1, H)")
        frames = _absolute("input_lens", input_lens, encoder_out)
        labels = _absolute("target_lens", target_lens, targets)
        joint: Any = self.joint
        linear = self.linear
        is_known = hooks.class_name(type(joint)) == "speechbrain.Transducer_joint"
        is_sum = is_known and hooks.runs_code_of(joint, "speechbrain.") and joint.joint == "sum"
        form = (
            route.additive(joint.nonlinearity, linear)
            if is_sum
            else f"{type(joint).__name__} is not a plain sum"
        )

        def call(encoder: Tensor, predictor: Tensor) -> Tensor:
            shape = len(predictor), encoder.shape[1], predictor.shape[2], -1  # not every joint broadcasts
            logits: Tensor = linear(joint(encoder.expand(shape), predictor.expand(shape)))
            return logits

        cells = route.Joint(call, [joint, linear], form)
        options = self.options | {"blank": self.blank_index, "reduction": "none"}
        each = joint_loss(joint, cells, encoder_out, predictor_out, targets, frames, labels, **options)
        return _reduce(each, frames, self.reduction, self.use_torchaudio)


def _absolute(name: str, relative: Tensor, padded: Tensor) -> Tensor:
    if not relative.is_floating_point():
        raise RuntimeError(f"{name} is {relative.dtype}, but must hold fractions of the padded length")
    return (relative * padded.shape[1]).round().int()


def _reduce(costs: Tensor, frames: Tensor, reduction: str, use_torchaudio: bool) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction is {reduction!r}, but must be one of mean, sum, none")
    if not use_torchaudio:
        scale = len(costs) if reduction == "mean" else 1
        costs = with_gradient_of(costs / frames.to(costs.device), costs * scale)
    return costs.mean() if reduction == "mean" else costs.sum() if reduction == "sum" else costs
