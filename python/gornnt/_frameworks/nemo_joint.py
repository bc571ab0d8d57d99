"""NeMo's joints, RNNTJoint and HATJoint, and which of them can be fused."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._joints import hooks, route
from .replace import shadowed, within
from .support import has_formula

PACKAGE = "nemo."


def _is_hat(joint: Any) -> bool:
    return hasattr(joint, "blank_pred")


def obstacle(joint: Any) -> str | None:
    """Why the joint's whole forward must run as it is, if it must."""
    name = type(joint).__name__
    # SampledRNNTJoint's forward is NeMo's too, but draws a vocabulary for each batch.
    if not hooks.runs_code_of(joint, PACKAGE) or type(joint).forward.__qualname__ != "RNNTJoint.forward":
        return f"{name} has a forward of its own"
    if not hooks.has_method_from(joint, "joint", PACKAGE):
        return f"{name} has a joint method of its own"
    if getattr(joint, "return_hat_ilm", False):
        return f"{name} returns its internal language model too"
    for adapter in joint.get_enabled_adapters():
        strategy = joint.adapter_layer[adapter].adapter_strategy
        for option in "stochastic_depth", "l2_lambda":
            if getattr(strategy, option, 0):
                return f"the joint's adapter {adapter!r} has {option}, which acts on a whole batch"
    if hooks.has_method_from(joint, "joint_after_projection", PACKAGE) and not _has_formula(joint):
        return f"in this release {name} does not compute what it used to"
    return None


def _has_formula(joint: Any) -> bool:
    parts: dict[str, Any] = {
        "project_encoder": torch.cos,
        "project_prednet": torch.atan,
        "joint_net": torch.sin,
    }
    parts |= {"is_adapter_available": lambda: False, "_fuse_loss_wer": False, "preserve_memory": False}
    parts |= {"training": False, "log_softmax": True, "temperature": 2.0}
    if _is_hat(joint):
        parts["blank_pred"] = lambda x: -x[..., :1].exp()

    def run(encoder_out: Tensor, predictor_out: Tensor) -> Tensor:
        logits: Tensor = joint.forward(encoder_outputs=encoder_out.mT, decoder_outputs=predictor_out.mT)
        return logits

    def formula(encoder_out: Tensor, predictor_out: Tensor) -> Tensor:
        x = encoder_out.cos() + predictor_out.atan()
        return _hat_log_probs(x.sin(), -x[..., :1].exp()) if _is_hat(joint) else (x.sin() / 2).log_softmax(-1)

    return has_formula(joint, parts, run, formula)


def _hat_log_probs(label_logits: Tensor, blank: Tensor) -> Tensor:
    """NeMo keeps the probability of a label above 1e-6."""
    return torch.cat([label_logits.log_softmax(-1) + (1 - blank.exp()).clamp(min=1e-6).log(), blank], -1)


class _OutputLayer(Module):
    """The last layers of some Sequentials side by side, divided by a temperature."""

    def __init__(self, nets: list[Module], layers: list[Module], temperature: float) -> None:
        super().__init__()
        self.nets, self.layers, self.temperature = nets, torch.nn.ModuleList(layers), temperature

    def forward(self, hidden: Tensor) -> Tensor:
        # A Sequential may be the unit that FSDP gathers.
        heads = [within(net, layer, hidden) for net, layer in zip(self.nets, self.layers, strict=True)]
        return torch.cat(heads, -1) / self.temperature


def _is_plain(module: Module, name: str) -> bool:
    return hooks.class_name(type(module)) == f"torch.{name}" and hooks.runs_code_of(module, "torch.")


def _form_of_net(net: Any, *, ends_with: str | None = None) -> route.Additive | None:
    """The form of a Sequential of an activation, maybe a dropout, and a layer."""
    if not isinstance(net, torch.nn.Sequential) or not hooks.runs_code_of(net, "torch."):
        return None
    layers = list(net)
    if ends_with and not _is_plain(layers.pop(), ends_with):
        return None
    dropout = 0.0
    if len(layers) == 3 and _is_plain(layers[1], "Dropout"):
        module: Any = layers.pop(1)
        dropout = module.p if module.training else 0.0
    form = route.additive(layers[0], layers[1], dropout=dropout) if len(layers) == 2 else None
    return form if isinstance(form, route.Additive) else None


def _form(joint: Any, on_gpu: bool) -> route.Additive | str:
    name = type(joint).__name__
    if not hooks.has_method_from(joint, "joint_after_projection", PACKAGE):
        return f"{name} has a joint_after_projection of its own"
    if joint.get_enabled_adapters():
        return f"{name} has adapters"
    form = _form_of_net(joint.joint_net)
    if form is None:
        return f"{name} has a joint_net that is not a plain activation, dropout and layer"
    if _is_hat(joint):
        blank = _form_of_net(joint.blank_pred, ends_with="LogSigmoid")
        if blank is None or blank.options != form.options or form.options["dropout"]:
            return f"{name} has a blank head with its own activation (tanh) or dropout mask"
        return route.Additive(
            _OutputLayer([joint.joint_net, joint.blank_pred], [form.layer, blank.layer], 1.0),
            {**form.options, "hat": True},
            lambda z: _hat_log_probs(z[..., :-1], torch.nn.functional.logsigmoid(z[..., -1:])),
        )
    # NeMo applies the temperature only where the joint normalises.
    normalises = not on_gpu if joint.log_softmax is None else joint.log_softmax
    temperature = joint.temperature if normalises else 1
    if temperature != 1 or hooks.own_hooks(joint.joint_net):
        form = form._replace(layer=_OutputLayer([joint.joint_net], [form.layer], temperature))
    return form._replace(finish=lambda z: z.log_softmax(-1)) if normalises else form


def split(joint: Any, encoder_outputs: Tensor, decoder_outputs: Tensor) -> tuple[Tensor, Tensor, route.Joint]:
    """Takes (B, H, T) and (B, H, U+1), as the joint's forward does."""
    encoder_out, predictor_out = (
        joint.project_encoder(encoder_outputs.mT),
        joint.project_prednet(decoder_outputs.mT),
    )
    # The mask has one value for each column, so it is drawn here and not in each tile.
    masks = hooks.has_method_from(joint, "joint_after_projection", PACKAGE) and not _is_hat(joint)
    if masks and joint.training and joint.masking_prob > 0:
        kept = torch.rand(*predictor_out.shape[:2], 1) > joint.masking_prob
        predictor_out = predictor_out * kept.to(predictor_out.device)

    def call(encoder: Tensor, predictor: Tensor) -> Tensor:
        with shadowed(joint, preserve_memory=False, **({"masking_prob": 0.0} if masks else {})):
            logits: Tensor = joint.joint_after_projection(encoder[:, :, 0], predictor[:, 0])
        return logits

    if hooks.has_method_from(joint, "joint_after_projection", PACKAGE):
        names = "joint_net", "blank_pred", *(["adapter_layer"] if joint.get_enabled_adapters() else [])
        parts = [getattr(joint, name) for name in names if hasattr(joint, name)]
    else:
        parts = [joint]
    return encoder_out, predictor_out, route.Joint(call, parts, _form(joint, encoder_out.is_cuda))
