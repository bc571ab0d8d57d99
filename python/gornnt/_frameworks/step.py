"""One step of a patched model: what its joint returns, and what its loss computes from that."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .._binding.forms import LOGITS, for_each_transcript
from .._joint_batch import JointBatch
from .._joints import hooks, route, trial
from .._losses import stored_loss
from .._ops import dispatch
from .._options import BudgetOptions, names
from . import deferred
from .deferred import DeferredLogits, FusedSource, Source, TiledSource
from .replace import within

Split = Callable[..., tuple[Tensor, Tensor, route.Joint]]
"""Takes a joint's arguments, runs what it does before it adds them, and returns the two sides, (B, T, H1) and
(B, U+1, H2), with the part that is left to run on each cell."""

REDUCTIONS = "mean_volume", "mean_batch", "mean", "sum", "none"
"""As NeMo and transformers name them. Their "mean" divides each cost by its count of labels first."""


class Settings(NamedTuple):
    """The arguments of ``patch``."""

    options: dict[str, Any]
    """They replace the framework's own."""
    return_logits: bool = False
    batches: list[JointBatch] | None = None
    """For ``joint_batch``: the step adds its batches to this list, and computes no loss."""


def with_gradient_of(value: Tensor, source: Tensor) -> Tensor:
    """For the frameworks that report one thing and differentiate another."""
    return (value.detach() + (source - source.detach())).where(source.isfinite(), source)


def reduced(costs: Tensor, label_counts: Tensor, reduction: str) -> Tensor:
    """One of REDUCTIONS. An empty transcript counts as one label, where the frameworks would divide by 0."""
    match reduction:
        case "mean":
            return (costs / label_counts.to(costs.device).clamp(min=1)).mean()
        case "mean_volume":
            return costs.sum() / label_counts.to(costs.device).sum().clamp(min=1)
        case "mean_batch":
            return costs.mean()
        case "sum":
            return costs.sum()
    return costs


def _checkpoints() -> tuple[bool, bool]:
    """Whether this may be in a checkpoint: under saved-tensor hooks, or in an autograd.Function's forward."""
    in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    return dispatch.may_be_checkpointed(), in_function


class Step:
    def __init__(self, settings: Settings) -> None:
        self.options, self.batches = dict(settings.options), settings.batches
        self.suspect: str | None = None
        """Says that the loss is not the framework's own, which is then the likely user of the logits."""
        self.is_summed = False
        """Whether the last loss of transformers was called with the reduction "sum"."""
        self.has_logits = self.has_loss = self._was_checkpointed = False
        self._of_the_call: dict[str, Any] = {}
        self._checkpoints = _checkpoints()

    @contextlib.contextmanager
    def entered(self, options: dict[str, Any]) -> Iterator[None]:
        """For a call of the model's forward with options of its own, which may lie within another."""
        before = self._of_the_call, self._checkpoints
        self._of_the_call, self._checkpoints = self._of_the_call | options, _checkpoints()
        try:
            yield
        finally:
            self._of_the_call, self._checkpoints = before

    def is_in_new_checkpoint(self) -> bool:
        """Backward runs a checkpoint that began within the step again, when the step has ended.

        That is the stock code, so forward must be too.
        """
        is_new = self._checkpoints != _checkpoints()
        self._was_checkpointed |= is_new
        return is_new

    def refuse_division_by_zero(self, label_counts: Tensor, reduction: object) -> None:
        """For a reduction that the stock code has to make."""
        if (reduction == "mean" and not label_counts.all()) or (
            reduction == "mean_volume" and not label_counts.any()
        ):
            raise RuntimeError(
                "a transcript is empty, and in a checkpoint the framework's own loss would divide by its "
                "count of labels: compute the loss outside the checkpoint"
            )

    def report(self, joint: Module, unfused: route.Unfused) -> None:
        if self.batches is not None:
            raise TypeError(
                f"{unfused.reason}, so it cannot be fused, and there is no JointBatch of this model"
            )
        route.warn(joint, unfused)

    def obstacle(self, joint: Module) -> str | None:
        """Why a call of the joint must return real logits, whatever it computes."""
        if not hooks.is_from(type(joint).__call__, "torch."):
            return f"{type(joint).__name__} has a __call__ of its own"
        if self.is_in_new_checkpoint():
            return f"{type(joint).__name__} is called in a checkpoint or under saved-tensor hooks"
        return hooks.users_hook([joint])

    def own_code(self, joint: Module, reason: str, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the joint as the stock model does."""
        self.has_logits = True
        self.report(joint, route.Unfused(reason))
        return joint(*args, **kwargs)

    @dispatch.outside_compiler
    def logits(self, joint: Module, split: Split, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the joint. Its logits are deferred if it can be fused or tiled, and real otherwise."""
        if reason := self.obstacle(joint):
            return self.own_code(joint, reason, *args, **kwargs)
        self.has_logits = True
        finish: Callable[..., Source] | None = None

        def forward(*args: Any, **kwargs: Any) -> Any:
            # The tensors leave as the joint's outputs, since FSDP and DeepSpeed hang their backward on those.
            nonlocal finish
            encoder_out, predictor_out, cells = split(*args, **kwargs)
            chosen = route.choose(cells, encoder_out, predictor_out)
            if isinstance(chosen, route.Fused):
                finish = functools.partial(_fused_source, joint, chosen)
                # The copies outlast a parameter that is updated, or that FSDP frees after this call.
                return *chosen[:2], *(t.clone() for t in chosen[2:4] if t is not None)
            self.report(joint, chosen)
            inputs = encoder_out, predictor_out
            first_cell = (
                trial.first_cell(cells.call, cells.modules(), *inputs) if chosen.can_be_tiled else None
            )
            if first_cell is None:
                return cells.call(encoder_out[:, :, None], predictor_out[:, None])
            finish = lambda e, p: TiledSource(joint, cells, (e, p), first_cell)  # noqa: E731
            return inputs

        outputs = within(joint, forward, *args, **kwargs)
        if finish is None:
            return outputs
        source = finish(*outputs)
        source.suspect = self.suspect
        return DeferredLogits.whole(source)

    @dispatch.outside_compiler
    def costs(
        self,
        parts: Sequence[Tensor],
        indices: Sequence[Tensor],
        own: Mapping[str, Any],
        passed: Mapping[str, Any],
    ) -> Tensor:
        """Each utterance's cost. The logits are `parts` side by side.

        `own` is the framework's options. Those of the patch replace them, then those that were `passed` to
        its loss function, and then those of the model's call.
        """
        self.has_loss = True
        options = {**own, **self.options, **passed, **self._of_the_call}
        view = _joined([deferred.pending(part) for part in parts])
        if self.batches is not None:
            if view is None or not isinstance(view.source, FusedSource):
                raise TypeError(
                    "the model's code uses or changes its logits, so there is no JointBatch of it"
                )
            self.batches.append(view.source.trimmed(view.frames).batch(*indices, **options))
            # DistributedDataParallel looks at the output's graph to see which parameters will get gradients.
            return torch.stack([t[:0].sum().float() for t in view.source.tensors]).sum().expand(view.shape[0])
        if view is not None:
            view.source.has_loss = True
            with view.source.modes.entered(and_grad_mode=True):
                return view.source.costs(view.frames, indices, options)
        real = [deferred.computed(part, "a loss that takes only a slice of them") for part in parts]
        logits = torch.cat(real, -1) if len(real) > 1 else real[0]
        indices = indices[0], for_each_transcript(indices[1], logits), indices[2]
        return stored_loss(LOGITS, [logits], indices, options | {"reduction": "none"})

    def check_options_were_used(self) -> None:
        """For the end of a step, in which another loss than ours would have ignored them."""
        unused = sorted((self.options | self._of_the_call).keys() - names(BudgetOptions))
        if unused and self.has_logits and not self.has_loss:
            why = "runs in a checkpoint" if self._was_checkpointed else "is not the framework's own"
            raise TypeError(f"{unused[0]} was given, but the model's loss {why}, and so would ignore it")


def _fused_source(
    joint: Module,
    fused: route.Fused,
    encoder_out: Tensor,
    predictor_out: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
) -> Source:
    return FusedSource(
        joint, route.Fused(encoder_out, predictor_out, weight, bias, fused.options, fused.finish)
    )


def _joined(views: Sequence[deferred.View | None]) -> deferred.View | None:
    """The first view, if all are of one source's same frames, and side by side hold its entries in order."""
    first, start = views[0], 0
    for view in views:
        if first is None or view is None or (view.source, view.frames) != (first.source, first.frames):
            return None
        if view.entries.start != start:
            return None
        start += len(view.entries)
    return first if first is not None and start == first.source.width else None
