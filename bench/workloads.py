"""The standard workloads, and their inputs: random, or captured from a trained model."""

import json
import math
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

Lengths = list[tuple[int, int]]  # each utterance's frames and labels


@dataclass(frozen=True)
class Batch:
    """What a contender is given."""

    inputs: list[Tensor]  # logits; or encoder_out, predictor_out, weight and bias
    targets: Tensor
    frames: Tensor
    labels: Tensor
    workload: "Workload"
    auxiliary: list[Tensor] = field(default_factory=list)  # parameters that the contender adds

    @property
    def indices(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.targets, self.frames, self.labels


@dataclass(frozen=True)
class Trained:
    """A trained joiner's inputs, without padding."""

    utterances: list[tuple[Tensor, Tensor, Tensor]]  # encoder_out, predictor_out and targets
    weight: Tensor
    bias: Tensor


@dataclass(frozen=True)
class Workload:
    name: str
    lengths: Lengths
    vocab: int  # the entries of a row, with TDT's durations
    dtype: torch.dtype = torch.float32
    hidden: int = 0  # 0 for the loss alone
    blank: int = 0
    activation: str = "relu"
    durations: tuple[int, ...] = ()
    dropout: float = 0.0
    adapter_dropout: float = 0.0
    layout: str = ""  # of logits: "packed", "sliced", or by default padded and contiguous
    trained: Trained | None = None
    peers: bool = True  # whether they are measured too
    one_thread: bool = False  # whether backward runs on the calling thread

    @property
    def title(self) -> str:
        words = {self.layout: self.layout, "tdt": self.durations, f"dropout {self.dropout}": self.dropout}
        dtype = str(self.dtype).removeprefix("torch.") + " one-thread" * self.one_thread
        return " ".join([self.name, *(word for word, applies in words.items() if applies), dtype])

    @property
    def lattice(self) -> tuple[int, int, int]:
        return len(self.lengths), max(t for t, _ in self.lengths), max(u for _, u in self.lengths) + 1

    @property
    def valid_cells(self) -> int:
        return sum(t * (u + 1) for t, u in self.lengths)

    @property
    def floor_bytes(self) -> int:
        """Two reads of the valid logits, and one write of the gradient, with any padding."""
        rows = self.valid_cells if self.layout == "packed" else math.prod(self.lattice)
        return (2 * self.valid_cells + rows) * self.vocab * self.dtype.itemsize

    def cut(self, batch: int | None) -> "Workload":
        return replace(self, lengths=self.lengths[:batch])

    def batch(self, device: torch.device) -> Batch:
        """The same inputs each time. Random labels avoid the entries of blanks and durations."""
        torch.manual_seed(0)
        size, steps, columns = self.lattice
        targets = torch.randint(1, self.vocab - 9, (size, columns - 1))
        if self.trained:
            encoder, predictor, targets = (
                torch.nn.utils.rnn.pad_sequence(list(part), batch_first=True)
                for part in zip(*self.trained.utterances[:size], strict=True)
            )
            inputs = [encoder, predictor, self.trained.weight[: self.vocab], self.trained.bias[: self.vocab]]
        elif self.hidden:
            layer = torch.nn.Linear(self.hidden, self.vocab, device=device)
            inputs = [torch.randn(size, n, self.hidden, device=device) for n in (steps, columns)]
            inputs += [layer.weight, layer.bias]
        elif self.layout == "sliced":  # from frames and a vocabulary that were rounded up
            shape = size, steps + 3, columns, self.vocab + 12
            inputs = [torch.randn(shape, dtype=self.dtype, device=device)[:, :steps, :, : self.vocab]]
        else:
            inputs = [torch.randn(*self.lattice, self.vocab, dtype=self.dtype, device=device)]
        if self.layout == "packed":
            cells = zip(inputs[0], self.lengths, strict=True)
            inputs = [torch.cat([logits[:t, : u + 1].flatten(0, 1) for logits, (t, u) in cells])]
        inputs = [t.detach().to(device, self.dtype).requires_grad_() for t in inputs]
        frames, labels = torch.tensor(self.lengths, dtype=torch.int32, device=device).T.contiguous()
        return Batch(inputs, targets.to(device, torch.int32), frames, labels, self)


@cache
def standard_lengths(name: str, batch: int, shapes: Path | None = None) -> Lengths:
    """The lengths that `rnnt bench` draws for a workload, or for libri those that it reads from a file."""
    command = ["rnnt", "bench", "--lengths", f"--workloads={name}"]
    command += [f"--shapes={shapes}"] if shapes else []
    try:
        done = subprocess.run([*command, f"--batch={batch}"], stdout=subprocess.PIPE, check=True, text=True)
    except FileNotFoundError:
        raise SystemExit("the lengths come from the rnnt command, which `pip install .` installs") from None
    except subprocess.CalledProcessError as error:  # it has said why
        raise SystemExit(error.returncode) from None
    return [(frames, labels) for frames, labels in json.loads(done.stdout)[name]]


def loss_workloads(libri: Lengths) -> list[Workload]:
    return [
        *(Workload("libri", libri, 500, dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16)),
        Workload("libri-1025", libri, 1025, torch.bfloat16),
        Workload("vocab", [(150, 20)] * 32, 5000),
        Workload("long", [(1500, 300)] * 16, 52),
        Workload("chars", [(150, 40)] * 32, 28),
    ]


def joiner_workloads(libri: Lengths, dtypes: Sequence[torch.dtype], activation: str) -> list[Workload]:
    """Untrained joiners, with the peers in the first type."""
    shapes = [
        ("small", [(150, 30)] * 8, 500, 512),
        ("libri", libri, 500, 512),
        ("medium", standard_lengths("medium", 128), 1024, 640),
        ("large", standard_lengths("large", 128), 1024, 640),
    ]
    return [
        Workload(name, lengths, vocab, dtype, hidden, vocab - 1, activation, peers=dtype == dtypes[0])
        for name, lengths, vocab, hidden in shapes
        for dtype in dtypes
    ]


def trained_workloads(paths: Sequence[Path], dtypes: Sequence[torch.dtype]) -> list[Workload]:
    """From files of capture.py. The peers run the regular loss in the first type, and TDT in the last."""
    capture, workloads = _Capture(paths), []
    for suffix, size, joined in _TRAINED_SIZES:
        regular, *tdt = capture.workloads("parakeet" + suffix, capture.recordings(), size, joined)
        workloads += [replace(regular, dtype=dtype, peers=dtype == dtypes[0]) for dtype in dtypes]
        workloads += [replace(w, dtype=dtype, peers=dtype == dtypes[-1]) for w in tdt for dtype in dtypes]
        if joined == 1:
            own = replace((regular, *tdt)[-1], dtype=dtypes[-1], peers=False)  # the model's own loss
            workloads += [replace(own, dropout=0.2), _with_adapter(own, 0.05)]
    return workloads


def hard_workloads(paths: Sequence[Path], dtype: torch.dtype) -> list[Workload]:
    """The trained joiner where the bound from two logits is loose: on wrong words, and when it is unsure."""
    capture = _Capture(paths)
    clean = capture.recordings()
    kinds = {}
    if capture.has_noisy_text:
        noisy = capture.recordings(text="_noisy")
        kinds = {
            "few-errors": replace(clean, utterances=[*clean.utterances, noisy.utterances[0]]),
            "noisy": noisy,
        }
    for name, scale in ("unsure", 0.35), ("untrained", 0.01):
        kinds[name] = replace(clean, weight=scale * clean.weight, bias=scale * clean.bias)
    return [
        replace(w, dtype=dtype, peers=False)
        for suffix, size, joined in _TRAINED_SIZES
        for kind, recordings in kinds.items()
        for w in capture.workloads(f"parakeet{suffix}-{kind}", recordings, size, joined)
    ]


def recording_workloads(paths: Sequence[Path], dtype: torch.dtype, on_gpu: bool) -> list[Workload]:
    """One long utterance each, without SpecAugment."""
    capture = _Capture(paths)
    lengths = {"ten-minutes": 42} | ({"hour": 250, "three-hours": 750} if on_gpu else {})
    texts = {"": ""} | ({"-noisy": "_noisy"} if capture.has_noisy_text else {})
    return [
        replace(w, dtype=dtype, peers=False)
        for name, joined in lengths.items()
        for suffix, text in texts.items()
        for w in capture.workloads(name + suffix, capture.recordings("", text), 1, joined)
    ]


_TRAINED_SIZES = ("", 32, 1), ("-long", 16, 5)  # a name's suffix, the utterances, and the recordings in each


class _Capture:
    """The tensors and options of capture.py, which may be spread over several files."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.tensors: dict[str, Tensor] = {}
        metadata: dict[str, str] = {}
        try:
            for path in paths:
                self.tensors |= safetensors.torch.load_file(path)
                with safetensors.safe_open(path, "pt") as file:
                    metadata |= file.metadata() or {}
            self.options: dict[str, Any] = json.loads(metadata["options"])
            self.recordings()
        except (OSError, KeyError, safetensors.SafetensorError) as error:
            raise SystemExit(f"{path}: not a file of bench/capture.py: {error!r}") from None
        self.has_noisy_text = "targets_noisy" in self.tensors

    def recordings(self, audio: str = "_augmented", text: str = "_restyled") -> Trained:
        """By default with augmented audio and restyled text, where there are such: so fine-tuning starts."""
        tensors = self.tensors
        encoder = tensors.get("encoder_out" + audio, tensors["encoder_out"])
        predictor, targets, labels = (
            tensors.get(name + text, tensors[name]) for name in ("predictor_out", "targets", "target_lengths")
        )
        lengths = enumerate(zip(tensors["logit_lengths"], labels, strict=True))
        utterances = [(encoder[b, :t], predictor[b, : u + 1], targets[b, :u]) for b, (t, u) in lengths]
        return Trained(utterances, tensors["weight"], tensors["bias"])

    def workloads(self, name: str, recordings: Trained, size: int, joined: int) -> list[Workload]:
        """That of the regular loss, and then that of TDT if the model has durations."""
        rows, hidden = recordings.weight.shape
        durations = tuple(self.options.get("durations") or ())
        utterances = [_join(recordings, first, joined) for first in range(size)]
        regular = Workload(
            name,
            [(len(encoder), len(targets)) for encoder, _, targets in utterances],
            rows - len(durations),
            hidden=hidden,
            blank=self.options["blank"],
            activation=self.options["activation"],
            trained=replace(recordings, utterances=utterances),
        )
        return [regular, replace(regular, vocab=rows, durations=durations)] if durations else [regular]


def _with_adapter(w: Workload, dropout: float) -> Workload:
    """The joiner with a LoRA adapter of rank 8 on its output layer, as the fused joiner takes one."""
    assert w.trained
    weight, generator = w.trained.weight, torch.Generator().manual_seed(0)
    up, down = (0.02 * torch.randn(n, 8, generator=generator) for n in weight.shape)
    utterances = [(e.repeat(1, 2), p.repeat(1, 2), targets) for e, p, targets in w.trained.utterances]
    trained = Trained(utterances, torch.cat([weight, (up @ down.T).to(weight)], 1), w.trained.bias)
    return replace(w, name=w.name + "-lora", hidden=2 * w.hidden, adapter_dropout=dropout, trained=trained)


def _join(recordings: Trained, first: int, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Recordings end to end. The predictor's row after one's last label gives way to the next one's first."""
    chosen = [recordings.utterances[(first + i) % len(recordings.utterances)] for i in range(count)]
    encoders, predictors, targets = zip(*chosen, strict=True)
    return (
        torch.cat(encoders),
        torch.cat([*(p[:-1] for p in predictors), predictors[-1][-1:]]),
        torch.cat(targets),
    )
