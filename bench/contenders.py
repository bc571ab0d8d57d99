"""This project's losses and joiner, and the peers', each called as its own users call it.

A contender takes a batch, does what a training script would do once, and returns the function that gives
the mean cost. One whose package is not installed raises ModuleNotFoundError.
"""

import math
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import gornnt
import torch
from torch import Tensor
from torch.nn import functional
from workloads import Batch, Workload

Forward = Callable[[], Tensor]
Contender = Callable[[Batch], Forward]
Loss = Callable[[Tensor], Tensor]  # from logits to the mean cost


class Refused(Exception):
    """The contender cannot take the workload, and trying would tell nothing."""


def _refuse_past_32_bits(logits: int) -> None:
    if logits >= 2**31:
        raise Refused("2^31 logits or more")


def _gornnt(b: Batch) -> Loss:
    w = b.workload
    if w.durations:
        return lambda logits: gornnt.tdt_loss(logits, *b.indices, blank=w.blank, durations=w.durations)
    return lambda logits: gornnt.rnnt_loss(logits, *b.indices, blank=w.blank)


def _torchaudio(b: Batch) -> Loss:
    loss: Callable[..., Tensor] = import_module("torchaudio.functional").rnnt_loss
    _refuse_past_32_bits(math.prod(b.workload.lattice) * b.workload.vocab)
    return lambda logits: loss(logits, *b.indices, blank=b.workload.blank)


def _warp_rnnt(b: Batch) -> Loss:
    loss: Callable[..., Tensor] = import_module("warp_rnnt").rnnt_loss
    return lambda x: loss(
        x.log_softmax(-1), *b.indices, reduction="mean", blank=b.workload.blank, gather=True
    )


def _k2() -> Any:
    """k2, or fast_rnnt, which is its transducer losses alone."""
    return import_module("k2" if find_spec("k2") else "fast_rnnt")


def _k2_indices(b: Batch) -> tuple[Tensor, Tensor]:
    """The symbols and the boundary."""
    return b.targets.long(), torch.stack([0 * b.labels, 0 * b.frames, b.labels, b.frames], 1).long()


def _k2_loss(b: Batch) -> Loss:
    loss: Callable[..., Tensor] = _k2().rnnt_loss
    symbols, boundary = _k2_indices(b)
    return lambda logits: loss(logits, symbols, b.workload.blank, boundary, reduction="mean")


def _apex_loss(b: Batch) -> Loss:
    loss: Callable[..., Tensor] = import_module("apex.contrib.transducer").TransducerLoss()
    return lambda logits: loss(logits, *b.indices, b.workload.blank).mean()


def _transformers_tdt(b: Batch) -> Loss:
    loss: Callable[..., Tensor] = import_module("transformers.loss.loss_tdt").tdt_loss
    w, indices = b.workload, [t.long() for t in b.indices]
    parts = [w.vocab - len(w.durations), len(w.durations)]
    return lambda x: loss(
        *torch.split(x, parts, -1), *indices, w.blank, list(w.durations), reduction="none"
    ).mean()


def _alone(loss: Callable[[Batch], Loss], b: Batch) -> Forward:
    return partial(loss(b), b.inputs[0])


def stored_logits(b: Batch, encoder: Tensor, predictor: Tensor) -> Tensor:
    """PyTorch's own joiner."""
    units = getattr(functional, b.workload.activation)(encoder + predictor)
    return functional.linear(functional.dropout(units, b.workload.dropout), *b.inputs[2:])


def _unfused(loss: Callable[[Batch], Loss], b: Batch) -> Forward:
    cost = loss(b)
    return lambda: cost(stored_logits(b, b.inputs[0][:, :, None], b.inputs[1][:, None]))


def fused(b: Batch, **options: Any) -> Callable[[], Any]:
    w = b.workload
    options |= {"activation": w.activation, "blank": w.blank, "dropout": w.dropout}
    if w.adapter_dropout:
        options["adapter_dropout"] = w.adapter_dropout
    loss: Callable[..., Any] = gornnt.joint_rnnt_loss
    return partial(loss, *b.inputs, *b.indices, durations=w.durations or None, **options)


def aligned(b: Batch) -> Forward:
    """Its result is minus the best path's score."""
    w = b.workload
    joint_align: Callable[..., Any] = gornnt.joint_align
    align = partial(joint_align, *b.inputs, *b.indices, blank=w.blank)
    return lambda: -align(activation=w.activation, durations=w.durations or None).scores.mean()


def _dense_forward(b: Batch) -> Forward:
    """Forward alone, over every cell."""
    return torch.no_grad()(fused(b, skip_threshold=0))


def _flash(b: Batch) -> Forward:
    w, (encoder, predictor, weight, bias) = b.workload, b.inputs
    loss: Callable[..., Tensor] = import_module("nemo.collections.asr.losses.flash_rnnt").FlashRNNTLoss(
        w.blank
    )
    # What the loss reads of NeMo's RNNTJoint. The inputs are already projected.
    joint = SimpleNamespace(
        joint_net=[SimpleNamespace(weight=weight, bias=bias, out_features=w.vocab)],
        project_encoder=lambda x: x,
        project_prednet=lambda x: x,
        activation=w.activation,
        dropout=w.dropout,
        training=True,
        num_classes_with_blank=w.vocab,
        num_extra_outputs=0,
        log_softmax=False,
        temperature=1.0,
        masking_prob=0.0,
        is_adapter_available=lambda: False,
    )
    indices = [t.long() for t in b.indices]
    return lambda: loss(joint, encoder, predictor, *indices).mean()


def _turbo(b: Batch) -> Forward:
    """NeMo's turbo_transducer, with its fused output layer, which takes the stored hidden activations.

    Its kernels multiply every type but bfloat16 as float32, so the inputs are cast to that.
    """
    package, w = "nemo.collections.asr.parts.turbo_transducer.", b.workload
    log_probs = import_module(package + "rnnt_joint_fused_vocab").rnnt_joint_fused_vocab
    loss: Callable[..., Tensor] = (
        import_module(package + "rnnt_loss").TurboRnntLoss(w.blank).forward_from_logprobs
    )

    def forward() -> Tensor:
        encoder, predictor, weight, bias = (t.bfloat16() for t in b.inputs)
        hidden = getattr(functional, w.activation)(encoder[:, :, None] + predictor[:, None])
        scores = log_probs(
            functional.dropout(hidden, w.dropout), b.targets, b.labels, b.frames, weight, bias, w.blank
        )
        return loss(*scores, b.frames, b.labels).mean()

    return forward


def _apex_packed(b: Batch) -> Forward:
    apex, w, (encoder, predictor, weight, bias) = (
        import_module("apex.contrib.transducer"),
        b.workload,
        b.inputs,
    )
    if w.activation != "relu":
        raise Refused("ReLU only")
    joint = apex.TransducerJoint(pack_output=True, relu=True, dropout=w.dropout > 0, dropout_prob=w.dropout)
    loss: Callable[..., Tensor] = apex.TransducerLoss(packed_input=True)
    columns, cells = b.labels + 1, w.valid_cells
    ends = (b.frames.long() * columns).cumsum(0)

    def forward() -> Tensor:
        logits = functional.linear(joint(encoder, predictor, b.frames, columns, ends, cells), weight, bias)
        return loss(logits, *b.indices, w.blank, ends, encoder.shape[1]).mean()

    return forward


def _pruned(k2: Any, b: Batch, joiner: str = "float32") -> Forward:
    """icefall's recipe, in which an additive joiner, with a loss of its own, chooses five columns a frame.

    icefall casts the pruned logits to "float32". They may also stay "as they are", or be "fused".
    """
    (symbols, boundary), w, (encoder, predictor, _, _) = _k2_indices(b), b.workload, b.inputs
    am, lm = (torch.nn.Linear(w.hidden, w.vocab, device=encoder.device, dtype=w.dtype) for _ in range(2))
    b.auxiliary.extend([*am.parameters(), *lm.parameters()])
    cast = Tensor.float if joiner == "float32" else lambda t: t

    def forward() -> Tensor:
        simple, occupancies = k2.rnnt_loss_smoothed(
            cast(lm(predictor)),
            cast(am(encoder)),
            symbols,
            w.blank,
            lm_only_scale=0.25,
            am_only_scale=0.0,
            boundary=boundary,
            return_grad=True,
        )
        ranges = k2.get_rnnt_prune_ranges(*occupancies, boundary, 5)
        if joiner == "fused":
            pruned: Tensor = fused(b, ranges=ranges)()
        else:
            logits = stored_logits(b, *k2.do_rnnt_pruning(encoder, predictor, ranges))
            pruned = k2.rnnt_loss_pruned(cast(logits), symbols, ranges, w.blank, boundary)
        return pruned.add(simple, alpha=0.5)

    return forward


def _k2_pruned(b: Batch) -> Forward:
    return _pruned(_k2(), b)


RECIPES: dict[str, Contender] = {
    "k2 pruned": _k2_pruned,
    "gornnt.k2": lambda b: _pruned(gornnt.k2, b),
    "gornnt.k2, no casts": lambda b: _pruned(gornnt.k2, b, "as they are"),
    "gornnt.k2, fused": lambda b: _pruned(gornnt.k2, b, "fused"),
}


def _nemo_tdt(b: Batch) -> Forward:
    """The Numba loss in float32, on sub-batches of four that are cut to their own lengths."""
    w, indices, size = b.workload, [t.long() for t in b.indices], 4
    numba = import_module("nemo.collections.asr.parts.numba.rnnt_loss")
    loss: Callable[..., Tensor] = numba.TDTLossNumba(w.blank, list(w.durations), reduction="none")
    _refuse_past_32_bits(size * math.prod(w.lattice[1:]) * w.vocab)

    def costs(first: int) -> Tensor:
        part = slice(first, first + size)
        t, u = map(max, zip(*w.lengths[part], strict=True))
        targets, frames, labels = (index[part] for index in indices)
        logits = stored_logits(b, b.inputs[0][part, :t, None], b.inputs[1][part, None, : u + 1])
        return loss(logits.float(), targets[:, :u].contiguous(), frames, labels)

    return lambda: torch.cat([costs(first) for first in range(0, len(w.lengths), size)]).mean()


class _Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x + x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient + gradient


def control(device: torch.device) -> Callable[[], object]:
    """The least that a loss can cost: an autograd.Function that launches one trivial kernel each way."""
    x, double = torch.ones((), device=device, requires_grad=True), _Double.apply
    return lambda: torch.autograd.grad(double(x), x)  # type: ignore[no-untyped-call]


def of(w: Workload, on_gpu: bool) -> dict[str, Contender]:
    """The contenders that have the workload's loss, on this kind of device and in its type."""
    regular, single, brain = not w.durations, w.dtype == torch.float32, w.dtype == torch.bfloat16
    table: list[tuple[str, Contender, bool]]
    if not w.hidden:
        table = [
            ("gornnt", partial(_alone, _gornnt), True),
            ("Apex", partial(_alone, _apex_loss), on_gpu and not brain),
            ("torchaudio", partial(_alone, _torchaudio), not brain),
            ("warp-rnnt", partial(_alone, _warp_rnnt), on_gpu and single),
            ("k2", partial(_alone, _k2_loss), single),
        ]
    else:
        table = [
            ("gornnt", fused, True),
            ("forward over every cell", _dense_forward, w.trained is not None),
            ("unfused, gornnt", partial(_unfused, _gornnt), on_gpu or not w.trained),
            ("unfused, torchaudio", partial(_unfused, _torchaudio), regular and not brain and not w.trained),
            ("Flash RNN-T", _flash, on_gpu and regular),
            ("NeMo turbo, in bfloat16", _turbo, on_gpu and regular),
            ("Apex", _apex_packed, on_gpu and regular and not brain),
            ("k2 pruned", _k2_pruned, regular),
            ("NeMo", _nemo_tdt, on_gpu and not regular),
            ("transformers", partial(_unfused, _transformers_tdt), on_gpu and not regular),
        ]
    return {name: c for name, c, applies in table if applies and (w.peers or name == "gornnt")}


def _variant(loss: Callable[..., Tensor], b: Batch, **options: Any) -> Forward:
    return partial(loss, b.inputs[0], *b.indices, **options)


def _windows(b: Batch) -> Forward:
    """Each label may be 20 frames from where an even pace would put it."""
    pace = torch.arange(b.targets.shape[1]).to(b.frames) * b.frames[:, None] // b.labels[:, None].clamp(1)
    return _variant(gornnt.rnnt_loss, b, windows=torch.stack([pace - 20, pace + 20], -1))


# Each variant, and the entries that it adds to a row.
VARIANTS: dict[str, tuple[Contender, int]] = {
    "regular": (partial(_variant, gornnt.rnnt_loss), 0),
    "fastemit": (partial(_variant, gornnt.rnnt_loss, fastemit_lambda=0.01), 0),
    "delay penalty": (partial(_variant, gornnt.rnnt_loss, delay_penalty=0.003), 0),
    "modified": (partial(_variant, gornnt.rnnt_loss, rnnt_type="modified"), 0),
    "constrained": (partial(_variant, gornnt.rnnt_loss, rnnt_type="constrained"), 0),
    "hat": (partial(_variant, gornnt.rnnt_loss, hat=True), 0),
    "windows": (_windows, 0),
    "multi-blank": (partial(_variant, gornnt.multiblank_loss, big_blank_durations=[2, 4, 8], sigma=0.05), 0),
    "tdt": (partial(_variant, gornnt.tdt_loss, durations=[0, 1, 2, 3, 4], sigma=0.05), 5),
}
