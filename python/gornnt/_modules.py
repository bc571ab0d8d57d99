"""The losses as modules. Each option is an attribute, which may be changed between steps."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from typing_extensions import Unpack

from ._joints.loss import layer_loss
from ._losses import joint_rnnt_loss, multiblank_loss, rnnt_loss, tdt_loss
from ._ops import script
from ._options import JointLossOptions, MultiblankOptions, RNNTOptions, TDTOptions

_REQUIRED = inspect.Parameter.empty
# The first two belong to a batch, and the third is read from the output layer.
_NOT_KEPT = "windows", "ranges", "adapter_dropout"


def _option_defaults(function: Callable[..., object]) -> dict[str, Any]:
    """The arguments of a function that its module keeps, in alphabetical order."""
    return {
        name: p.default
        for name, p in sorted(inspect.signature(function).parameters.items())
        if (p.default is not _REQUIRED or p.kind is p.KEYWORD_ONLY) and name not in _NOT_KEPT
    }


def _is_default(value: object, default: object) -> bool:
    return isinstance(value, int | float | str | None) and value == default


class _Loss(torch.nn.Module):
    _defaults: ClassVar[dict[str, Any]]

    def __init__(self, **options: Any) -> None:
        super().__init__()
        if unknown := sorted(options.keys() - self._defaults.keys()):
            raise TypeError(f"{type(self).__name__} has no option {unknown[0]!r}")
        for name, value in (self._defaults | options).items():
            setattr(self, name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle lacks the options that were added since, and those of 0.1.0 hold the class's own tables.
        state = {
            name: value for name, value in state.items() if name not in ("_defaults", "_names", "_function")
        }
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        for name, default in self._defaults.items():
            if not hasattr(self, name):
                setattr(self, name, default)

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in type(self)._defaults}

    def extra_repr(self) -> str:
        options = self._options().items()
        return ", ".join(
            f"{n}={value!r}" for n, value in options if not _is_default(value, self._defaults[n])
        )


# TorchScript compiles forward, but only its first branch, and takes no keyword-only argument.
class _LogitsLoss(_Loss):
    _function: ClassVar[Callable[..., Tensor]]

    def forward(
        self,
        logits: Tensor,
        targets: Tensor,
        logit_lengths: Tensor,
        target_lengths: Tensor,
        windows: Tensor | None = None,
        ranges: Tensor | None = None,
    ) -> Tensor:
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return self._scripted(logits, targets, logit_lengths, target_lengths, windows, ranges)
        else:
            return self._eager((logits, targets, logit_lengths, target_lengths), windows, ranges)

    def _eager(self, tensors: Sequence[Tensor], windows: Tensor | None, ranges: Tensor | None) -> Tensor:
        return type(self)._function(*tensors, windows=windows, ranges=ranges, **self._options())

    def _scripted(
        self,
        logits: Tensor,
        targets: Tensor,
        logit_lengths: Tensor,
        target_lengths: Tensor,
        windows: Tensor | None,
        ranges: Tensor | None,
    ) -> Tensor:
        raise RuntimeError("of the transducer losses only RNNTLoss runs in TorchScript: use torch.export")


class RNNTLoss(_LogitsLoss):
    """:func:`rnnt_loss` with its options, called as ``torchaudio.transforms.RNNTLoss`` is."""

    _function, _defaults = rnnt_loss, _option_defaults(rnnt_loss)

    def __init__(
        self,
        blank: int = -1,
        clamp: float = -1.0,
        reduction: str = "mean",
        fused_log_softmax: bool = True,
        **options: Unpack[RNNTOptions],
    ) -> None:
        super().__init__(
            blank=blank, clamp=clamp, reduction=reduction, fused_log_softmax=fused_log_softmax, **options
        )

    _scripted = script.loss_method(list(_defaults))


class TDTLoss(_LogitsLoss):
    """:func:`tdt_loss` with its options."""

    _function, _defaults = tdt_loss, _option_defaults(tdt_loss)

    def __init__(self, durations: Sequence[int], **options: Unpack[TDTOptions]) -> None:
        super().__init__(durations=tuple(durations), **options)


class MultiblankLoss(_LogitsLoss):
    """:func:`multiblank_loss` with its options."""

    _function, _defaults = multiblank_loss, _option_defaults(multiblank_loss)

    def __init__(self, big_blank_durations: Sequence[int], **options: Unpack[MultiblankOptions]) -> None:
        super().__init__(big_blank_durations=tuple(big_blank_durations), **options)


class JointRNNTLoss(_Loss):
    """:func:`joint_rnnt_loss` with its options and its output layer. Dropout applies only in training.

    Attributes:
        linear: The layer from ``hidden_size`` units to ``vocab_size`` logits, which count the blanks
            and any durations. A decoder applies it to the activation of one frame and one prediction.
            It may be wrapped, hooked or replaced. While it is affine and has no hooks it is fused.
            Otherwise one warning says why the loss is tiled, or computed from stored logits.
    """

    _defaults = _option_defaults(joint_rnnt_loss)

    def __init__(
        self,
        hidden_size: int,
        vocab_size: int,
        bias: bool = True,
        *,
        return_report: bool = False,
        **options: Unpack[JointLossOptions],
    ) -> None:
        super().__init__(return_report=return_report, **options)
        self.linear = torch.nn.Linear(hidden_size, vocab_size, bias)

    def forward(
        self,
        encoder_out: Tensor,
        predictor_out: Tensor,
        targets: Tensor,
        logit_lengths: Tensor,
        target_lengths: Tensor,
        windows: Tensor | None = None,
        ranges: Tensor | None = None,
    ) -> Any:
        """Returns the loss, or with ``return_report`` the loss and a :class:`Report`."""
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            raise RuntimeError("of the transducer losses only RNNTLoss runs in TorchScript: use torch.export")
        else:
            return self._eager(
                (encoder_out, predictor_out, targets, logit_lengths, target_lengths), windows, ranges
            )

    def _eager(self, tensors: Sequence[Tensor], windows: Tensor | None, ranges: Tensor | None) -> Any:
        options = self._options()
        if not self.training:
            options["dropout"] = 0.0
        return layer_loss(self.linear, *tensors, windows=windows, ranges=ranges, **options)
