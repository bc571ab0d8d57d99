"""ESPnet's two transducers: the ASR task's model with a joint network, and the transducer task's."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._joints import hooks, route
from .._modules import RNNTLoss
from .._ops.dispatch import outside_compiler
from .._options import JointOptions, names
from .known_losses import KnownLoss, taken_over
from .replace import StandIn, Uncompiled, shadowed
from .step import Settings, Step
from .support import Framework, broadcasting_joint, has_formula, unsupported

_PACKAGE = "espnet2."
_SIDES = "enc_out", "dec_out"

_LOSSES = {
    "warprnnt_pytorch.RNNTLoss": KnownLoss(("blank", "fastemit_lambda")),
    "gornnt.RNNTLoss": KnownLoss(tuple(name for name in names(JointOptions) if name in RNNTLoss._defaults)),
    "espnet2.RNNTLossNumba": KnownLoss(("blank", "fastemit_lambda", "clamp"), scales_with_fastemit=True),
    "espnet2.MultiblankRNNTLossNumba": KnownLoss(
        ("blank", "big_blank_durations", "sigma", "fastemit_lambda", "clamp"), scales_with_fastemit=True
    ),
}


def _check(model: Any) -> None:
    if getattr(model, "joint_network", None) is None:
        raise unsupported(f"This {type(model).__name__} has no joint network, so it is not a transducer")
    if getattr(model, "use_k2_pruned_loss", False):
        raise unsupported("k2's pruned loss is another objective: set use_k2_pruned_loss to false")


def _split_known(joint: Any, encoder: Tensor, predictor: Tensor) -> tuple[Tensor, Tensor, route.Joint] | None:
    if not hooks.runs_code_of(joint, _PACKAGE) or not has_formula(
        joint,
        {"lin_enc": torch.cos, "lin_dec": torch.atan, "joint_activation": torch.sin, "lin_out": torch.exp},
        lambda e, p: type(joint).forward(joint, e[:, :, None], p[:, None]),
        lambda e, p: (e.cos() + p.atan()).sin().exp(),
    ):
        return None
    activation, layer = joint.joint_activation, joint.lin_out
    is_swish = hooks.class_name(type(activation)) == "espnet2.Swish" and hooks.runs_code_of(
        activation, _PACKAGE
    )
    # Swish holds torch's SiLU, unless its beta is above 1.
    form = route.additive(activation.swish if is_swish else activation, layer)
    parts = [part for part in (activation, layer) if isinstance(part, torch.nn.Module)]
    cells = route.Joint(lambda e, p: layer(activation(e + p)), parts, form)
    return joint.lin_enc(encoder)[:, :, 0], joint.lin_dec(predictor)[:, 0], cells


@contextlib.contextmanager
def _in_step(model: Any, settings: Settings) -> Iterator[None]:
    step, criterion = Step(settings), model.criterion_transducer
    with contextlib.ExitStack() as stack:
        if criterion is None:  # the transducer task's model would import warp-transducer at its first step
            criterion = RNNTLoss(blank=0, fastemit_lambda=model.fastemit_lambda)
            stack.enter_context(shadowed(model, criterion_transducer=criterion))
        if not stack.enter_context(taken_over(step, [criterion], _LOSSES)):
            step.suspect = f"the model's criterion_transducer, {type(criterion).__name__}, is not a known one"
        joint = model._modules["joint_network"]
        deferring = broadcasting_joint(step, joint, _PACKAGE, _SIDES, _SIDES, _split_known)

        @outside_compiler
        def call_joint(*args: Any, **kwargs: Any) -> Any:
            if (
                not model.training
            ):  # the search for the error rate, which comes next, keeps the joint that it finds
                vars(model).pop("joint_network", None)
            return deferring(*args, **kwargs)

        stack.enter_context(shadowed(model, joint_network=StandIn(joint, call_joint)))
        yield
    step.check_options_were_used()


def _step(model: Any, stock: Callable[..., Any], settings: Settings, /, *args: Any, **kwargs: Any) -> Any:
    with Uncompiled(_in_step(model, settings)):
        return stock(*args, **kwargs)


def _run_batch(
    holder: Any,
    model: Any,
    settings: Settings,
    /,
    speech: Tensor,
    speech_lengths: Tensor,
    text: Tensor,
    text_lengths: Tensor,
    **kwargs: Any,
) -> None:
    replaced: dict[str, Any] = {"error_calculator_trans": None, "report_cer": False, "report_wer": False}
    if len(speech) == 1 < len(text):  # the model wants a recording for each transcript, but one pass will do
        encode, count = model.encode, len(text)

        def repeated(t: Any) -> Any:
            return t.expand(count, *t.shape[1:]) if isinstance(t, Tensor) else repeated(t[0])

        replaced["encode"] = lambda *_: tuple(map(repeated, encode(speech[:1], speech_lengths[:1])))
        speech, speech_lengths = repeated(speech), repeated(speech_lengths)
    with shadowed(model, **replaced):
        holder(speech, speech_lengths, text, text_lengths, **kwargs)


ASR = Framework(_PACKAGE, ("ESPnetASRModel",), _check, {"_calc_transducer_loss": _step}, _run_batch)
TRANSDUCER = Framework(_PACKAGE, ("ESPnetASRTransducerModel",), _check, {"forward": _step}, _run_batch)
