"""Fine-tunes Parakeet on your recordings, and prints the word error rate before and after.

The recordings are a folder in which each audio file has its transcript beside it, as talk.wav has talk.txt,
or a manifest with lines like {"audio_filepath": "talk.wav", "text": "what was said"}.
"""

import argparse
import random
import warnings
from pathlib import Path
from typing import Any

import gornnt
import jiwer  # type: ignore[import-not-found]
import recordings
import torch
import transformers  # type: ignore[import-not-found]
from recordings import Utterance
from tqdm import tqdm

# generate() derives that length from the audio, and would say so for every batch.
warnings.filterwarnings("ignore", "Using the model-agnostic default `max_length`")

# The error rate ignores case and punctuation.
WORDS = jiwer.Compose(
    [jiwer.ToLowerCase(), jiwer.RemovePunctuation(), jiwer.Strip(), jiwer.ReduceToListOfListOfWords()]
)


def collate(processor: Any, utterances: list[Utterance], with_labels: bool = True) -> Any:
    rate = processor.feature_extractor.sampling_rate
    text = [u.text for u in utterances] if with_labels else None
    return processor([u.recording.samples(rate) for u in utterances], text=text, sampling_rate=rate)


def word_error_rate(model: Any, processor: Any, utterances: list[Utterance], batch_size: int) -> float:
    model.eval()
    hypotheses = []
    for start in tqdm(range(0, len(utterances), batch_size), desc="decoding", leave=False):
        batch = collate(processor, utterances[start : start + batch_size], with_labels=False)
        output = model.generate(**batch.to(model.device))
        hypotheses += processor.batch_decode(output.sequences, skip_special_tokens=True)
    return float(jiwer.wer([u.text for u in utterances], hypotheses, WORDS, WORDS))


def warn_of_unknown_characters(tokenizer: Any, utterances: list[Utterance]) -> None:
    characters = sorted({character for u in utterances for character in u.text})
    if unknown := [c for c in characters if tokenizer.unk_token_id in tokenizer(c)["input_ids"]]:
        warnings.warn(f"the model would learn to write {tokenizer.unk_token} for {unknown}", stacklevel=1)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("train", type=Path, help="a folder or a manifest")
    parser.add_argument("--test", type=Path, help="likewise; by default a tenth of train is held out")
    parser.add_argument("--model", default="nvidia/parakeet-tdt-0.6b-v3", help="on Hugging Face, or a folder")
    parser.add_argument("--out", type=Path, default=Path("parakeet-out"), help="a new folder for the result")
    parser.add_argument("--steps", type=positive, default=200)
    parser.add_argument("--batch-size", type=positive, default=16)
    parser.add_argument("--learning-rate", type=float, default=3e-5)
    parser.add_argument("--max-test", type=positive, help="decode only this many utterances, drawn at random")
    parser.add_argument("--freeze-encoder", action="store_true", help="train the predictor and joiner alone")
    arguments = parser.parse_args()

    if (arguments.out / "config.json").exists():
        parser.error(f"{arguments.out} already holds a model: remove it, or choose another --out")
    try:
        train = recordings.read(arguments.train)
        test = recordings.read(arguments.test) if arguments.test else []
    except ValueError as error:
        parser.error(str(error))
    for utterances in train, test:
        random.Random(0).shuffle(utterances)
    if not test:
        if len(train) < 2:
            parser.error("one utterance is too few to hold any out: give --test")
        held_out = max(len(train) // 10, 1)
        train, test = train[held_out:], train[:held_out]
    test = test[: arguments.max_test]

    processor = transformers.AutoProcessor.from_pretrained(arguments.model)
    warn_of_unknown_characters(processor.tokenizer, train)
    model = transformers.ParakeetForTDT.from_pretrained(arguments.model)
    gornnt.patch(model)

    # The loss is already a mean. Trainer would otherwise multiply it by the number of GPUs.
    model.accepts_loss_kwargs = False
    if arguments.freeze_encoder:
        model.encoder.requires_grad_(False)
        # Trainer puts the whole model in training mode, in which batch norm would still learn.
        model.encoder.register_forward_pre_hook(lambda encoder, _: encoder.eval() and None)
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(
            arguments.out,
            max_steps=arguments.steps,
            per_device_train_batch_size=arguments.batch_size,
            learning_rate=arguments.learning_rate,
            warmup_steps=arguments.steps // 10,
            logging_steps=max(arguments.steps // 20, 1),
            bf16=torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False),
            dataloader_pin_memory=torch.cuda.is_available(),
            remove_unused_columns=False,
            save_strategy="no",
            report_to="none",
        ),
        data_collator=lambda utterances: collate(processor, utterances),
        train_dataset=train,
        processing_class=processor,
    )

    before = word_error_rate(model, processor, test, arguments.batch_size)
    print(f"word error rate before: {before:.1%} on {len(test)} utterances", flush=True)
    trainer.train()
    trainer.save_model()
    after = word_error_rate(model, processor, test, arguments.batch_size)
    print(f"word error rate after: {after:.1%}. The model is in {arguments.out}")


if __name__ == "__main__":
    main()
