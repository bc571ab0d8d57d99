"""Times the three steps of aligning an hour: the encoder, the predictor and the best path.

The model has the full size and random weights, so nothing is downloaded. The best path's cost depends on the
weights, so it is found on a trained joiner's inputs, from bench/capture.py, repeated to the same length.
"""

import argparse
import itertools
import json
import sys
import time
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import transformers  # type: ignore[import-not-found]
from transformers.audio_utils import mel_filter_bank  # type: ignore[import-not-found]
from transformers.models.parakeet.feature_extraction_parakeet import (  # type: ignore[import-not-found]
    ParakeetFeatureExtractor,
)

sys.path.insert(0, str(Path(__file__).parents[1] / "python"))
import gornnt
from gornnt._align import encoder, loading, models
from parakeet import LABELS_PER_SECOND, full_size

RATE = 16000
FRAMES_PER_SECOND = 12.5


class Processor(ParakeetFeatureExtractor):  # type: ignore[misc]
    """Parakeet's features without librosa, which only makes the filters, and a tokenizer with no tokens."""

    def __init__(self, mels: int) -> None:
        transformers.SequenceFeatureExtractor.__init__(self, mels, RATE, padding_value=0.0)
        self.hop_length, self.n_fft, self.win_length, self.preemphasis = 160, 512, 400, 0.97
        filters = mel_filter_bank(257, mels, 0, RATE / 2, RATE, norm="slaney", mel_scale="slaney")
        self.mel_filters = torch.from_numpy(filters.T).float()
        self.feature_extractor = self
        self.tokenizer = types.SimpleNamespace(unk_token_id=0, get_vocab=dict)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs, return_tensors="pt")


def trained_batch(path: Path, seconds: float, device: torch.device) -> gornnt.JointBatch:
    """The file's recordings end to end, in float32 as gornnt-align computes."""
    tensors = safetensors.torch.load_file(path, str(device))
    with safetensors.safe_open(path, "pt") as file:
        options = json.loads(file.metadata()["options"])
    lengths = enumerate(
        zip(tensors["logit_lengths"].tolist(), tensors["target_lengths"].tolist(), strict=True)
    )
    frames, rows, targets, total = [], [], [], 0
    for b, (t, u) in itertools.cycle(lengths):
        frames.append(tensors["encoder_out"][b, :t])
        rows.append(tensors["predictor_out"][b, :u])
        targets.append(tensors["targets"][b, :u])
        if (total := total + t) >= seconds * FRAMES_PER_SECOND:
            rows.append(tensors["predictor_out"][b, u : u + 1])
            break
    labels = torch.cat(targets)
    return gornnt.JointBatch(
        torch.cat(frames)[None].float(),
        torch.cat(rows)[None].float(),
        tensors["weight"].float(),
        tensors["bias"].float(),
        labels[None],
        torch.tensor([total], device=device),
        torch.tensor([len(labels)], device=device),
        **options,
    )


def run(model: models.Transducer, seconds: float, trained: Path) -> dict[str, tuple[float, float]]:
    """Each step's seconds, and the GiB that PyTorch has at its peak on the GPU, with the weights."""
    on_gpu, results = model.device.type == "cuda", {}

    def timed(name: str, step: Callable[[], Any]) -> Any:
        if on_gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        start, output = time.perf_counter(), step()
        if on_gpu:
            torch.cuda.synchronize()
        results[name] = (
            time.perf_counter() - start,
            torch.cuda.max_memory_allocated() / 2**30 if on_gpu else 0,
        )
        return output

    random, config = np.random.default_rng(0), model.module.config
    samples = random.standard_normal(int(seconds * RATE), np.float32)
    labels = random.integers(3, config.blank_token_id, int(seconds * LABELS_PER_SECOND))  # type: ignore
    with models.evaluating(model.module):
        encoded = timed("features and encoder", lambda: encoder.encode(model, [samples], lambda _: None))
        timed("predictor", lambda: model.joint_batch(encoded, [labels.tolist()]))
        path = timed("best path", trained_batch(trained, seconds, model.device).align)
    if not path.scores.isfinite().all():
        raise SystemExit("there is no path")
    times, peaks = zip(*results.values(), strict=True)
    return results | {"together": (sum(times), max(peaks))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trained", type=Path, help="a file of bench/capture.py")
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--config", help="a model's folder, for another size")
    arguments = parser.parse_args()

    device = loading.choose_device(None)
    config = transformers.AutoConfig.from_pretrained(arguments.config) if arguments.config else full_size()
    with device:
        module = transformers.ParakeetForTDT(config)
    model = models.adapt(module, Processor(config.encoder_config.num_mel_bins))
    run(model, min(60, 6 * arguments.minutes), arguments.trained)  # to load the kernels
    results = run(model, 60 * arguments.minutes, arguments.trained)
    name = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU"
    print(f"{arguments.minutes:g} minutes on {name}\n\n| step | s | peak GiB on the GPU |\n|---|---|---|")
    for step, (seconds, peak) in results.items():
        print(f"| {step} | {seconds:.2f} | {peak:.1f} |")


if __name__ == "__main__":
    main()
