"""From the frames of a path's labels to the times of its words."""

import itertools
from collections.abc import Sequence

import regex  # type: ignore[import-untyped]

from .spelling import Spelling
from .words import SUSPECT_BELOW

# Times are counted in ticks. A TextGrid cannot hold a word of no length, so each has at least one, and they
# are short so that pages of text that were not said take next to no time from the other words.
TICKS_PER_SECOND = 10_000
SHORTEST = 1
UNHEARD = 3_000  # the most that a word with no label takes from the pause beside it

_OPENING = regex.compile(r"[\p{Ps}\p{Pi}\p{Pd}¿¡]+")  # standing alone, these go with the next word


def word_times(
    words: Sequence[Spelling],
    confidences: Sequence[float],
    frames: Sequence[int],
    durations: Sequence[int],
    frame: float,
    length: int,
) -> list[tuple[int, int]]:
    """Each word's start and end, in order, without overlap and within the recording's `length`.

    A word starts in the frame of its first spoken label. It ends where the arc of its last one does, which is
    a frame later unless the model predicts durations, or else where the next word starts.
    """
    spans: list[tuple[int, int]] = []
    first_heard = next(round(frames[word.spoken[0]] * frame) for word in words if word.spoken)
    for word, next_word in itertools.zip_longest(words, words[1:]):
        if word.spoken:
            first, last = word.spoken[0], word.spoken[-1]
            start, end = frames[first] * frame, (frames[last] + max(durations[last], 1)) * frame
        elif next_word and next_word.spoken and _OPENING.fullmatch(word.text):
            start = end = frames[next_word.spoken[0]] * frame
        else:
            start = spans[-1][1] if spans else max(first_heard - UNHEARD, 0)
            end = start + (SHORTEST if word.known else UNHEARD)
        spans.append((round(start), round(end)))

    # Words that were not heard make way for those that were. Then words that share a frame are spread out.
    starts, limit = [start for start, _ in spans], length
    for i in reversed(range(len(words))):
        heard = words[i].spoken and confidences[i] >= SUSPECT_BELOW
        limit = starts[i] = starts[i] if heard else min(starts[i], limit - SHORTEST)
    starts = list(itertools.accumulate(starts, lambda a, b: max(a + SHORTEST, b), initial=-SHORTEST))[1:]
    starts.append(length)
    for i in reversed(range(len(words))):
        starts[i] = min(starts[i], starts[i + 1] - SHORTEST)
    return [
        (start, min(max(end, start + SHORTEST), following))
        for (start, following), (_, end) in zip(itertools.pairwise(starts), spans, strict=True)
    ]
