"""What alignment needs of a transducer, from transformers and from NeMo."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module
from torch.nn.utils.rnn import pad_sequence

from .._frameworks import nemo, transformers
from .._frameworks.replace import shadowed
from .._joint_batch import JointBatch
from .._patch import _transducers, joint_batch
from .spelling import WORD_START, Token

Samples = NDArray[np.float32]


class Transducer(Protocol):
    module: Module
    device: torch.device
    rate: int
    """The sampling rate."""
    stride: int
    """The samples from one of the encoder's frames to the next."""
    vocabulary: dict[str, int]
    """The label of each token."""

    def tokens(self, word: str) -> list[Token] | None:
        """The tokens of a word that follows a space, or None if the vocabulary lacks a part of it."""

    def encode(self, pieces: Sequence[Samples]) -> list[Tensor]:
        """The encoder's output for each piece of audio, as (frames, features)."""

    def joint_batch(self, encoded: Sequence[Tensor], labels: Sequence[Sequence[int]]) -> JointBatch:
        """Runs the predictor on each transcript, and pairs it with what `encode` returned."""


def adapt(model: Module, processor: Any = None) -> Transducer:
    (module, framework), *others = _transducers(model)
    if others:
        raise TypeError(f"{type(model).__name__} holds several transducers: pass the one that is meant")
    if framework is transformers.FRAMEWORK:
        return _Transformers(module, processor)
    if framework is nemo.FRAMEWORK:
        return _NeMo(module)
    raise TypeError(
        f"words are aligned with models of transformers and NeMo, which {type(module).__name__} is not"
    )


@contextlib.contextmanager
def evaluating(module: Module) -> Iterator[None]:
    """Turns dropout and gradients off for a while, and leaves each part in the mode that it had."""
    modes = {part: part.training for part in module.modules()}
    try:
        with torch.no_grad():
            module.eval()
            yield
    finally:
        for part, training in modes.items():
            part.training = training


def _padded(rows: Sequence[Any], device: torch.device, value: int = 0) -> tuple[Tensor, Tensor]:
    """The rows as one tensor, and their lengths."""
    tensors = [torch.as_tensor(row, device=device) for row in rows]
    lengths = torch.tensor([len(row) for row in rows], device=device)
    return pad_sequence(tensors, batch_first=True, padding_value=value), lengths


class _Transformers:
    def __init__(self, model: Any, processor: Any) -> None:
        if processor is None:
            if not model.name_or_path:
                raise TypeError(
                    "this model was not loaded by name or from a folder, so pass its processor too"
                )
            from transformers import AutoProcessor  # type: ignore[import-not-found]

            processor = AutoProcessor.from_pretrained(model.name_or_path)
        self.module, self.device, self._processor = model, model.device, processor
        self.rate = processor.feature_extractor.sampling_rate
        self.stride = processor.feature_extractor.hop_length * model.config.encoder_config.subsampling_factor
        self.vocabulary = processor.tokenizer.get_vocab()
        self._reserved = {
            processor.tokenizer.unk_token_id,
            model.config.pad_token_id,
            model.config.blank_token_id,
        }

    def tokens(self, word: str) -> list[Token] | None:
        tokenizer = self._processor.tokenizer
        labels = tokenizer.encode(word, add_special_tokens=False, split_special_tokens=True)
        if self._reserved.intersection(labels):
            return None
        return list(map(Token, labels, tokenizer.convert_ids_to_tokens(labels)))

    def encode(self, pieces: Sequence[Samples]) -> list[Tensor]:
        inputs = self._processor(list(pieces), sampling_rate=self.rate).to(self.device, self.module.dtype)
        output = self.module.get_audio_features(**inputs)
        self._output_class = type(output)  # in which the model expects its frames back
        lengths = output.attention_mask.sum(-1).tolist()
        return [row[:length] for row, length in zip(output.pooler_output, lengths, strict=True)]

    def joint_batch(self, encoded: Sequence[Tensor], labels: Sequence[Sequence[int]]) -> JointBatch:
        config = self.module.config
        features, frames = _padded(encoded, self.device)
        mask = torch.arange(features.shape[1], device=self.device) < frames[:, None]
        # The models count the labels that differ from their padding, which for all but TDT is the blank.
        padding = config.pad_token_id if hasattr(config, "durations") else config.blank_token_id
        targets, _ = _padded(labels, self.device, padding)
        output = self._output_class(pooler_output=features, attention_mask=mask)
        return joint_batch(
            self.module,
            encoder_outputs=output,
            decoder_input_ids=torch.nn.functional.pad(targets, (1, 0), value=config.blank_token_id),
            labels=targets,
        )


class _NeMo:
    def __init__(self, model: Any) -> None:
        encoder, tokenizer = model.encoder, getattr(model, "tokenizer", None)
        if hasattr(tokenizer, "tokenizers_dict"):
            raise TypeError(
                "this model has a tokenizer for each language, and cannot be told the text's language"
            )
        self.module, self.device, self._tokenizer = model, model.device, tokenizer
        self.vocabulary = {token: label for label, token in enumerate(model.joint.vocabulary)}
        self.rate = model.preprocessor._sample_rate
        subsampling = getattr(encoder, "subsampling_factor", None) or model.cfg.encoder.get(
            "subsampling_factor", 4
        )
        if reduction := getattr(encoder, "reduction_subsampling", None):
            subsampling *= reduction.reduction_factor
        self.stride = model.preprocessor.featurizer.hop_length * subsampling

    def tokens(self, word: str) -> list[Token] | None:
        if self._tokenizer is None:
            if not self.vocabulary.keys() >= set(word):
                return None
            space = [Token(self.vocabulary[" "], WORD_START)] if " " in self.vocabulary else []
            return space + [Token(self.vocabulary[character], character) for character in word]
        labels = self._tokenizer.text_to_ids(word)
        if self._tokenizer.unk_id in labels:
            return None
        return list(map(Token, labels, self._tokenizer.ids_to_tokens(labels)))

    def encode(self, pieces: Sequence[Samples]) -> list[Tensor]:
        signal, samples = _padded(pieces, self.device)
        output, lengths = self.module(input_signal=signal, input_signal_length=samples)
        return [row[:length] for row, length in zip(output.mT, lengths.tolist(), strict=True)]

    def joint_batch(self, encoded: Sequence[Tensor], labels: Sequence[Sequence[int]]) -> JointBatch:
        features, frames = _padded(encoded, self.device)
        # A NeMo model's forward is its encoder, which has already run.
        with shadowed(self.module, forward=lambda **_: (features.mT, frames)):
            return joint_batch(self.module, None, None, *_padded(labels, self.device))
