"""What TorchScript compiles in place of rnnt_loss, whose keyword-only arguments it does not accept."""

import torch
from torch import Tensor


def rnnt_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank: int = -1,
    clamp: float = -1.0,
    reduction: str = "mean",
    fused_log_softmax: bool = True,
    validate: bool = True,
    zero_infinity: bool = False,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    rnnt_type: str = "regular",
    hat: bool = False,
    windows: Tensor | None = None,
    ranges: Tensor | None = None,
    inplace: bool = False,
) -> Tensor:
    costs: Tensor = torch.ops.gornnt.loss(
        [logits],
        targets,
        logit_lengths,
        target_lengths,
        windows,
        seed=None,
        blank=blank,
        clamp=clamp,
        reduction=reduction,
        fused_log_softmax=fused_log_softmax,
        validate=validate,
        zero_infinity=zero_infinity,
        fastemit_lambda=fastemit_lambda,
        delay_penalty=delay_penalty,
        rnnt_type=rnnt_type,
        hat=hat,
        ranges=ranges,
    )[0]
    return costs
