"""Captures a trained joiner's inputs on your recordings, for the trained table of run.py.

The model is one of transformers' Parakeet transducers, and the transcripts are its own.
"""

import argparse
import json
import random
import string
from importlib import import_module
from pathlib import Path
from typing import Any

import safetensors.torch
import soundfile  # type: ignore[import-untyped]
import torch
import torchaudio  # type: ignore[import-untyped]
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


def read_audio(path: Path, rate: int) -> Tensor:
    try:
        with path.open("rb") as file:
            samples, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
    except (OSError, soundfile.SoundFileError) as error:
        raise SystemExit(f"{path}: {error}") from None
    mono: Tensor = torchaudio.functional.resample(torch.from_numpy(samples).mean(1), own_rate, rate)
    if len(mono) < rate // 10:
        raise SystemExit(f"{path}: the recording is shorter than 0.1 s")
    return mono


def spec_augment(features: Tensor) -> Tensor:
    """Masks two bands of up to 27 mels and ten spans of up to 5% of the frames, in (1, T, mels)."""
    masking = torchaudio.transforms.SpecAugment(10, features.shape[1] // 20, 2, 27, zero_masking=True)
    masked: Tensor = masking(features.mT).mT
    return masked


def corrupt(text: str) -> str:
    """Replaces, drops or adds to 15% of the words. The wrong words come from the text itself."""
    words, rng, out = text.split(), random.Random(0), []
    for word in words:
        other = rng.choice(words)
        out += rng.choice([[other], [], [word, other]]) if rng.random() < 0.15 else [word]
    return " ".join(out)


def capture(model: Any, processor: Any, path: Path) -> dict[str, Tensor]:
    rate = processor.feature_extractor.sampling_rate
    inputs = processor(read_audio(path, rate).numpy(), sampling_rate=rate).to(model.device)
    text = processor.batch_decode(model.generate(**inputs).sequences, skip_special_tokens=True)[0]
    print(f"{path}: {text}")
    restyled = text.lower().translate(str.maketrans("", "", string.punctuation.replace("'", "")))

    tensors = {}
    for suffix, features in ("", inputs.input_features), ("_augmented", spec_augment(inputs.input_features)):
        encoded = model.get_audio_features(features, inputs.attention_mask)
        tensors["logit_lengths"] = encoded.attention_mask.sum()
        tensors["encoder_out" + suffix] = encoded.pooler_output[0, : tensors["logit_lengths"]]
    for suffix, words in ("", text), ("_restyled", restyled), ("_noisy", corrupt(restyled)):
        targets = processor.tokenizer(words, add_special_tokens=False).input_ids
        history = torch.tensor([[model.config.blank_token_id, *targets]], device=model.device)
        tensors["predictor_out" + suffix] = model.decoder(history)[0]
        tensors["targets" + suffix] = history[0, 1:]
        tensors["target_lengths" + suffix] = torch.tensor(len(targets))
    return tensors


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio", nargs="+", type=Path, help="recordings of speech, of about 15 s each")
    parser.add_argument("--model", default="nvidia/parakeet-tdt-0.6b-v3", help="default: %(default)s")
    parser.add_argument("--out", type=Path, default="trained.safetensors", help="default: %(default)s")
    args = parser.parse_args()
    for path in args.audio:  # before the model is downloaded
        read_audio(path, 16000)

    transformers = import_module("transformers")
    config = transformers.AutoConfig.from_pretrained(args.model)
    classes = {"parakeet_tdt": "ParakeetForTDT", "parakeet_rnnt": "ParakeetForRNNT"}
    if config.model_type not in classes:
        parser.error(f"{args.model} is a {config.model_type} model, not one of {', '.join(classes)}")
    model = getattr(transformers, classes[config.model_type]).from_pretrained(args.model, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    processor = transformers.AutoProcessor.from_pretrained(args.model)

    torch.manual_seed(0)
    recordings = [capture(model, processor, path) for path in args.audio]
    tensors = {"weight": model.joint.head.weight, "bias": model.joint.head.bias}
    for name, first in recordings[0].items():
        parts = [recording[name] for recording in recordings]
        tensors[name] = pad_sequence(parts, batch_first=True) if first.dim() else torch.stack(parts)
    tensors = {
        k: t.to("cpu", torch.bfloat16 if t.is_floating_point() else torch.int32) for k, t in tensors.items()
    }
    options = {"activation": config.hidden_act, "blank": config.blank_token_id}
    options["durations"] = getattr(config, "durations", None)
    safetensors.torch.save_file(tensors, args.out, {"options": json.dumps(options), "source": args.model})


if __name__ == "__main__":
    main()
