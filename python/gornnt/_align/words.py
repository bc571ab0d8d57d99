"""The public face of word alignment. It imports the extra's packages only when it is called."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from torch.nn import Module

SUSPECT_BELOW = 0.001
"""The confidence below which a word was probably not said. docs/guides/align.md has its error rates."""


class Word(NamedTuple):
    """A word of a transcript, with its place in the recording."""

    text: str
    """As it was written."""
    start: float
    """In seconds."""
    end: float
    confidence: float
    """From 0 to 1. Below 0.001, the word was probably not said."""


Word.__module__ = "gornnt"  # so that a pickle does not depend on this package's layout


def missing_extra(error: ModuleNotFoundError) -> ModuleNotFoundError:
    message = (
        f'aligning words needs {error.name}, which the align extra installs: pip install "gornnt[align]"'
    )
    return ModuleNotFoundError(message, name=error.name)


def align_words(
    model: Module | str | os.PathLike[str],
    audio: Any,
    text: str,
    *,
    processor: Any = None,
    sampling_rate: float | None = None,
    progress: bool = True,
) -> list[Word]:
    """Finds when each word of a text is said in a recording of any length, and how sure that is.

    Args:
        model: A transducer of transformers or NeMo, which runs on its own device and without dropout. Or its
            name on Hugging Face, its folder or its .nemo file, which is loaded on a GPU if there is one.
        audio: The path of a WAV, FLAC, MP3 or Ogg file, or an array of samples. Channels are averaged.
        text: What is said, with any capitals, punctuation and line ends.
        processor: That of a model of transformers. By default it is loaded from where the model was.
        sampling_rate: That of the samples. A file has its own.
        progress: Show a bar on standard error once the call has taken two seconds.

    Returns:
        A :class:`Word` for each piece of the text between white space, or for each token in a script that is
        written without spaces. They are in order, do not overlap, and lie within the recording. Words that
        the model cannot spell have a confidence of 0, and one warning names them.

    Raises:
        ValueError: If the audio cannot be read, or the text is empty or more than the audio can hold.
        TypeError: If the model is not supported.
    """
    if not isinstance(text, str):
        raise TypeError(f"text must be a str with the words themselves, not a {type(text).__name__}")
    is_path = isinstance(audio, str | os.PathLike)
    if not is_path and sampling_rate is None:
        raise ValueError("samples need their sampling_rate")
    try:
        from . import aligner, loading, models
        from .audio import Recording, from_array
    except ModuleNotFoundError as error:
        raise missing_extra(error) from error

    if is_path:
        aligner.check_amount(text, Recording(Path(audio)).seconds())
    if isinstance(model, str | os.PathLike):
        model = loading.load(os.fspath(model), loading.choose_device(None))
    transducer = models.adapt(model, processor)
    if is_path:
        samples = Recording(Path(audio)).samples(transducer.rate)
    else:
        samples = from_array(audio, sampling_rate or 0, transducer.rate)
    return aligner.Aligner(transducer).words(samples, text, progress)
