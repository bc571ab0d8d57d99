"""A small transducer over words: a convolutional encoder, and a predictor that sees the last two words."""

from importlib import import_module
from pathlib import Path

import gornnt
import torch
import torchaudio  # type: ignore[import-untyped]
from corpus import MELS, Batch
from torch import Tensor, nn

BLANK = 0
STRIDE = 4  # feature frames in an encoder frame
WIDTH = 128
PRUNE_RANGE = 5
K2_MODULES = {"pruned": "gornnt.k2", "fast-rnnt": "fast_rnnt"}  # the recipe differs in nothing else


def _convolution(inputs: int, width: int, stride: int = 1, dilation: int = 1) -> nn.Module:
    layer = nn.Conv1d(inputs, width, 5, stride, padding=2 * dilation, dilation=dilation, bias=False)
    return nn.Sequential(layer, nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.1))


def _halves(joint: gornnt.JointBatch) -> tuple[gornnt.JointBatch, gornnt.JointBatch]:
    """The two views in a batch, which went through the encoder together."""
    tensors = joint.encoder_out, joint.predictor_out, joint.targets, joint.logit_lengths, joint.target_lengths
    first, second = (
        gornnt.JointBatch(encoded, predicted, joint.weight, joint.bias, *labels, blank=BLANK)
        for encoded, predicted, *labels in zip(*(t.chunk(2) for t in tensors), strict=True)
    )
    return first, second


class Transducer(nn.Module):
    def __init__(self, vocabulary_size: int, loss: str, width: int = WIDTH, consistency: float = 0.0) -> None:
        super().__init__()
        self.loss, self.vocabulary_size, self.consistency = loss, vocabulary_size, consistency
        self.durations = [0, 1, 2, 3, 4] if loss == "tdt" else []
        self.report: gornnt.Report | None = None  # of the last fused loss
        self.subsample = nn.Sequential(
            _convolution(MELS, width, stride=2), _convolution(width, width, stride=2)
        )
        self.blocks = nn.ModuleList(_convolution(width, width, dilation=d) for d in (1, 2, 1, 2))
        self.project = nn.Linear(width, width)
        self.predictor = nn.Sequential(
            nn.Embedding(vocabulary_size, 64), nn.Flatten(-2), nn.Dropout(0.3), nn.Linear(2 * 64, width)
        )
        # Last, and with no random bias, so that TDT's extra rows change no other initial weight.
        self.output = nn.Linear(width, vocabulary_size + len(self.durations))
        nn.init.zeros_(self.output.bias)
        if loss in K2_MODULES:
            with torch.random.fork_rng([]):  # so that dropout draws what it does with the other losses
                self.simple_am, self.simple_lm = (nn.Linear(width, vocabulary_size) for _ in range(2))

    def forward(self, batch: Batch, teacher: gornnt.JointBatch | None = None) -> Tensor:
        """The mean cost of the batch. `teacher` is another model's joiner on the same batch."""
        if self.loss == "fused":
            return self.fused_loss(self.joint_batch(batch), teacher)
        encoded, lengths = self.encode(batch)
        predicted = self.predict(batch.targets)
        labels = batch.targets, lengths, batch.target_lengths
        if self.loss in K2_MODULES:
            return self.pruned_loss(encoded, predicted, *labels)
        logits = self.join(encoded[:, :, None], predicted[:, None])
        if self.loss == "plain":
            return gornnt.rnnt_loss(logits, *labels, blank=BLANK)
        if self.loss == "tdt":
            return gornnt.tdt_loss(logits, *labels, durations=self.durations, blank=BLANK)
        # torchaudio takes no bfloat16.
        cost: Tensor = torchaudio.functional.rnnt_loss(logits.float(), *labels, blank=BLANK)
        return cost

    def joint_batch(self, batch: Batch) -> gornnt.JointBatch:
        encoded, lengths = self.encode(batch)
        joiner = encoded, self.predict(batch.targets), self.output.weight, self.output.bias
        return gornnt.JointBatch(*joiner, batch.targets, lengths, batch.target_lengths, blank=BLANK)

    def fused_loss(self, joint: gornnt.JointBatch, teacher: gornnt.JointBatch | None) -> Tensor:
        cost, self.report = joint.loss(return_report=True)
        if self.consistency:
            cost = cost + self.consistency * gornnt.joint_kl_loss(*_halves(joint), symmetric=True)
        if teacher is not None:
            cost = cost + gornnt.joint_kl_loss(joint, teacher)
        return cost

    def pruned_loss(
        self, encoded: Tensor, predicted: Tensor, targets: Tensor, frames: Tensor, labels: Tensor
    ) -> Tensor:
        """icefall's objective: half the loss of an additive joiner, and the real one's near its paths."""
        k2, symbols = import_module(K2_MODULES[self.loss]), targets.long()
        boundary = torch.stack([0 * labels, 0 * frames, labels, frames], 1).long()
        lm, am = self.simple_lm(predicted).float(), self.simple_am(encoded).float()
        with torch.autocast(am.device.type, enabled=False):  # only fast-rnnt needs this and the casts
            simple, occupancies = k2.rnnt_loss_smoothed(
                lm, am, symbols, BLANK, 0.25, 0.0, boundary=boundary, return_grad=True
            )
        ranges = k2.get_rnnt_prune_ranges(*occupancies, boundary, PRUNE_RANGE)
        logits = self.join(*k2.do_rnnt_pruning(encoded, predicted, ranges))
        cost: Tensor = 0.5 * simple + k2.rnnt_loss_pruned(logits.float(), symbols, ranges, BLANK, boundary)
        return cost

    def encode(self, batch: Batch) -> tuple[Tensor, Tensor]:
        lengths = (batch.feature_lengths + STRIDE - 1) // STRIDE
        frames = int(lengths.max())  # torchaudio takes no padding past the longest
        x = self.subsample(batch.features.mT)
        for block in self.blocks:
            x = x + block(x)
        return self.project(x.mT[:, :frames]), lengths

    def predict(self, targets: Tensor) -> Tensor:
        predicted: Tensor = self.predictor(nn.functional.pad(targets, (2, 0), value=BLANK).unfold(1, 2, 1))
        return predicted

    def join(self, encoded: Tensor, predicted: Tensor) -> Tensor:
        logits: Tensor = self.output(torch.tanh(encoded + predicted))
        return logits

    def decode(self, batch: Batch) -> list[list[int]]:
        """Greedy search of the whole batch at once. Each utterance keeps its own frame."""
        encoded, lengths = self.encode(batch)
        rows, frames = torch.arange(len(lengths)).to(lengths), torch.zeros_like(lengths)
        context = torch.full((len(lengths), 2), BLANK, device=lengths.device)
        emitted = []
        for _ in range(2 * encoded.shape[1]):  # an untrained model may never leave a frame
            logits = self.join(encoded[rows, frames.minimum(lengths - 1)], self.predictor(context))
            words = logits[:, : self.vocabulary_size].argmax(1).where(frames < lengths, BLANK)
            emitted.append(words)
            blank = words == BLANK
            context = context.where(blank[:, None], torch.stack([context[:, 1], words], 1))
            advance = blank.int()
            if self.durations:  # each duration is its own index
                advance = advance.maximum(logits[:, self.vocabulary_size :].argmax(1))
            frames = frames + advance
        return [[word for word in row if word != BLANK] for row in torch.stack(emitted, 1).tolist()]


def save(model: Transducer, vocabulary: list[str], path: Path) -> None:
    sizes = {"vocabulary": vocabulary, "loss": model.loss, "width": model.output.in_features}
    torch.save(sizes | {"weights": model.state_dict()}, path)


def load_teacher(path: Path, vocabulary: list[str]) -> Transducer:
    """A model that `save` has written. Raises ValueError if it cannot teach one with this vocabulary."""
    with path.open("rb") as file:
        try:
            saved = torch.load(file, "cpu", weights_only=True)
            teacher = Transducer(len(saved["vocabulary"]), saved["loss"], saved["width"])
            teacher.load_state_dict(saved["weights"])
        except Exception as error:  # torch.load raises many kinds
            raise ValueError(f"{path} is not a model.pt that this example wrote") from error
    if saved["vocabulary"] != vocabulary:
        raise ValueError(f"{path} was trained on a corpus with other words")
    if teacher.durations:
        raise ValueError(f"{path} is a TDT model, and the student has no durations")
    return teacher.eval().requires_grad_(False)
