"""From the probabilities of a path's labels to the confidences of its words."""

import itertools
from collections.abc import Sequence

from .spelling import Spelling


def of_words(words: Sequence[Spelling], frames: Sequence[int], probabilities: Sequence[float]) -> list[float]:
    """A word is as doubtful as its least likely label. A lone dash has none, and claims nothing."""
    confidences = [
        min((probabilities[u] for u in word.spoken), default=1.0) if word.known else 0.0 for word in words
    ]
    # A passage that was not said is squeezed into one frame, where the predictor alone makes some words
    # likely. So the words that start in a frame, all but the last, share their lowest confidence.
    heard = [i for i, word in enumerate(words) if word.spoken and word.known]
    for _, group in itertools.groupby(heard, lambda i: frames[words[i].spoken[0]]):
        squeezed = list(group)[:-1]
        lowest = min((confidences[i] for i in squeezed), default=1.0)
        for i in squeezed:
            confidences[i] = lowest
    return confidences
