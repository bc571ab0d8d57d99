"""gornnt-align."""

import argparse
import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from .files import InputError, check_writable, read_text, replacing
from .loading import DEFAULT_MODEL, choose_device, load
from .words import SUSPECT_BELOW, missing_extra

if TYPE_CHECKING:
    from .aligner import Aligner

_PLOT_ENDINGS = ".png", ".svg", ".pdf"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "gornnt-align",
        usage="%(prog)s AUDIO TRANSCRIPT [-o FILE] [options]\n"
        "       %(prog)s --manifest FILE -o FILE [options]",
        description="Finds when each word of a transcript is said, and how sure that is. "
        f"A word with a confidence below {SUSPECT_BELOW:g} was probably not said.",
        epilog="example: gornnt-align talk.mp3 talk.txt -o talk.srt",
    )
    add = parser.add_argument
    add("audio", nargs="?", type=Path, metavar="AUDIO", help="a WAV, FLAC, MP3 or Ogg file")
    add("transcript", nargs="?", type=Path, metavar="TRANSCRIPT", help="a text file in UTF-8")
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="ends in .json, .srt, .vtt, .ctm or .TextGrid (default: JSON on standard output)",
    )
    add(
        "--plot",
        type=Path,
        metavar="FILE",
        help="draw the words over the audio, in a .png, .svg or .pdf file",
    )
    add("--manifest", type=Path, metavar="FILE", help="align a corpus, from NeMo's JSON lines to JSON lines")
    add(
        "--model",
        default=DEFAULT_MODEL,
        metavar="NAME_OR_PATH",
        help="a transducer's name on Hugging Face, its folder or its .nemo file (default: %(default)s)",
    )
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    given = parser.parse_intermixed_args(arguments)
    if given.manifest is None and given.transcript is None:
        parser.error("give AUDIO and TRANSCRIPT, or --manifest")
    if given.manifest and (given.audio or given.plot or not given.output):
        parser.error("--manifest needs -o, and takes no AUDIO, TRANSCRIPT or --plot")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            return _align_corpus(given) if given.manifest else _align_recording(given)
    except ModuleNotFoundError as error:
        _say(missing_extra(error))
    except (InputError, OSError) as error:
        _say(error)
    except (MemoryError, torch.cuda.OutOfMemoryError) as error:
        _say(f"out of memory: cut the recording and its text into shorter parts. {error}")
    except KeyboardInterrupt:
        _say("interrupted" + ". The same command goes on from here" * bool(given.manifest))
        return 130
    return 1


def _say(message: object) -> None:
    print(f"gornnt-align: {message}", file=sys.stderr)


def _aligner(name: str, device: torch.device) -> "Aligner":
    from .aligner import Aligner
    from .models import adapt

    # NeMo logs to standard output, where the result may go.
    with contextlib.redirect_stdout(sys.stderr):
        model = load(name, device)
    try:
        aligner = Aligner(adapt(model))
        _ = aligner.sample_batch
    except TypeError as error:
        raise InputError(f"cannot align with {name}: {error}") from error
    return aligner


def _align_recording(given: argparse.Namespace) -> int:
    from . import formats
    from .aligner import check_amount
    from .audio import Recording

    if given.output and given.output.suffix.lower() not in formats.WRITERS:
        raise InputError(f"the output {given.output} must end in .json, .srt, .vtt, .ctm or .TextGrid")
    if given.plot and given.plot.suffix.lower() not in _PLOT_ENDINGS:
        raise InputError(f"the plot {given.plot} must end in .png, .svg or .pdf")
    recording, device = Recording(given.audio), choose_device(given.device)
    seconds, text = recording.seconds(), read_text(given.transcript)
    check_amount(text, seconds)
    for path in filter(None, (given.output, given.plot)):
        check_writable(path, given.audio, given.transcript)

    aligner = _aligner(given.model, device)
    samples, rate = recording.samples(aligner.model.rate), aligner.model.rate
    words = aligner.words(samples, text, show_progress=True)
    result = formats.Result(given.audio.stem, len(samples) / rate, text, words)
    if given.output:
        with replacing(given.output) as scratch:
            formats.WRITERS[given.output.suffix.lower()](scratch, result)
    else:
        sys.stdout.buffer.write(formats.as_json(words).encode())
    if given.plot:
        from . import plot

        with replacing(given.plot) as scratch:
            plot.draw(scratch, result, samples, rate)
    suspect = sum(word.confidence < SUSPECT_BELOW for word in words)
    _say(f"{len(words):,} words, {suspect:,} of them with a confidence below {SUSPECT_BELOW:g}")
    return 0


def _align_corpus(given: argparse.Namespace) -> int:
    from . import corpus

    if given.output.suffix.lower() in (".srt", ".vtt", ".ctm", ".textgrid"):
        raise InputError(f"a corpus is written as JSON lines, so {given.output} should end in .jsonl")
    device = choose_device(given.device)
    if device == torch.device("cuda") and "LOCAL_RANK" in os.environ:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    check_writable(given.output, given.manifest)
    load_aligner = functools.partial(_aligner, given.model, device)
    return int(corpus.align(given.manifest, given.output, given.model, load_aligner) > 0)
