"""The record of a joiner's batch, on which every use of the fused joiner is built."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, overload

from torch import Tensor
from typing_extensions import Unpack

from ._binding.forms import JOINER, Indices, for_each_transcript, indices_of
from ._ops import dispatch, operators
from ._options import OPTIONS, JointDecodingOptions, JointOptions, for_operators, names
from ._results import Alignment, Posteriors, Report, alignment
from ._signatures import check_names, overridden, takes_options, takes_overrides

_DECODING_OPTIONS = names(JointDecodingOptions)


class JointBatch:
    """A joiner's inputs for one batch, with the transcripts and the options that describe the model.

    It stands for these logits, which are never stored:

    ``linear(dropout(activation(encoder_out[:, :, None] + predictor_out[:, None])), weight, bias)``

    :func:`joint_batch` makes one from a model of transformers, NeMo or ESPnet. The tensors and the options
    can be read as attributes.
    """

    @takes_options
    def __init__(
        self,
        encoder_out: Tensor,
        predictor_out: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        logit_lengths: Tensor,
        target_lengths: Tensor,
        **options: Unpack[JointOptions],
    ) -> None:
        """Holds the tensors, and computes nothing.

        Args:
            encoder_out: (B, T, H). One of batch size 1 serves every transcript, as in an N-best list.
            predictor_out: (B, U+1, H).
            weight: (V, H). The four tensors have one type, or under autocast are cast as ``linear`` casts.
            bias: (V) or None.
            targets: (B, U) in int32 or int64. What the padding of any tensor holds never matters.
            logit_lengths: (B), the frames of each utterance, or (1) for all of them.
            target_lengths: (B), the labels of each utterance.
        """
        check_names("JointBatch.__init__", options)
        self.encoder_out, self.predictor_out = encoder_out, predictor_out
        self.weight, self.bias = weight, bias
        self.targets, self.logit_lengths, self.target_lengths = targets, logit_lengths, target_lengths
        self._options: Mapping[str, Any] = options

    @overload
    def loss(
        self, reduction: str = ..., *, return_report: Literal[False] = ..., **options: Unpack[JointOptions]
    ) -> Tensor: ...
    @overload
    def loss(
        self, reduction: str = ..., *, return_report: Literal[True], **options: Unpack[JointOptions]
    ) -> tuple[Tensor, Report]: ...
    @takes_overrides
    def loss(
        self, reduction: str = "mean", *, return_report: bool = False, **options: Unpack[JointOptions]
    ) -> Tensor | tuple[Tensor, Report]:
        """The transducer loss, as :func:`joint_rnnt_loss` gives it. An option here replaces the batch's.

        Args:
            return_report: Return the loss and a :class:`Report` of the cells that were computed.
        """
        check_names("JointBatch.loss", options)
        chosen = overridden(self._options, options)
        chosen["reduction"] = reduction
        inputs, indices = self._tensors(chosen)
        loss, report = dispatch.loss(JOINER, inputs, indices, for_operators(chosen), return_report)
        return (loss, Report(*report)) if return_report else loss

    @takes_overrides
    def align(self, **options: Unpack[JointDecodingOptions]) -> Alignment:
        """Each utterance's best (Viterbi) path, without dropout. An option here replaces the batch's."""
        check_names("JointBatch.align", options)
        return alignment(self._decode(operators.joint_align_labels, options))

    @takes_overrides
    def posteriors(self, **options: Unpack[JointDecodingOptions]) -> Posteriors:
        """Each arc's probability, without dropout. An option here replaces the batch's."""
        check_names("JointBatch.posteriors", options)
        return Posteriors(*self._decode(operators.joint_posteriors, options))

    def _decode(self, operator: Any, options: Mapping[str, Any]) -> Any:
        own = {name: value for name, value in self._options.items() if name in _DECODING_OPTIONS}
        chosen = overridden(own, options)
        return dispatch.decode(operator, JOINER, *self._tensors(chosen), for_operators(chosen))

    def _tensors(self, options: Mapping[str, Any]) -> tuple[list[Tensor], Indices]:
        inputs = dispatch.joiner_inputs(self.encoder_out, self.predictor_out, self.weight, self.bias)
        inputs[0] = for_each_transcript(inputs[0], inputs[1])
        frames = for_each_transcript(self.logit_lengths, inputs[1])
        return inputs, indices_of(self.targets, frames, self.target_lengths, options)

    def __repr__(self) -> str:
        tensors = {name: t for name, t in vars(self).items() if name != "_options"} | dict(self._options)
        shown = (
            f"{n}={f'<{tuple(v.shape)}>' if isinstance(v, Tensor) else repr(v)}" for n, v in tensors.items()
        )
        return f"JointBatch({', '.join(shown)})"

    if TYPE_CHECKING:

        def __getattr__(self, option: str) -> Any: ...


def _option_attribute(name: str) -> property:
    return property(
        lambda batch: batch._options.get(name, OPTIONS[name].default), doc=OPTIONS[name].description
    )


for _name in names(JointOptions):
    setattr(JointBatch, _name, _option_attribute(_name))
