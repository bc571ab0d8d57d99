"""Trims the silence from a word's edges.

A transducer's frames are coarse, it may emit a token before the sound, and a TDT duration reaches over the
pause that follows. The waveform shows where that pause is. A word only ever gets shorter here.
"""

import numpy as np

from .models import Samples
from .timing import TICKS_PER_SECOND

_STEP = 10  # milliseconds
_AROUND = 50  # the steps on either side of a word in which the noise level is found
# In decibels. A step is silent if it is near the noise and well below the peak, or else far below that.
_NEAR_NOISE, _WELL_BELOW, _FAR_BELOW = 10, 20, 35


class Loudness:
    def __init__(self, samples: Samples, rate: int) -> None:
        width = rate * _STEP // 1000
        steps = samples[: len(samples) // width * width].reshape(-1, width)
        self._step = TICKS_PER_SECOND * width / rate
        self._decibels = 10 * np.log10(np.einsum("ij,ij->i", steps, steps) + 1e-12)

    def trim(self, start: int, end: int) -> tuple[int, int]:
        """The times are in ticks."""
        first, last = round(start / self._step), round(end / self._step)
        word = self._decibels[first:last]
        if not len(word):
            return start, end
        peak, noise = word.max(), self._decibels[max(first - _AROUND, 0) : last + _AROUND].min()
        sounding = first + np.flatnonzero(
            word >= np.clip(noise + _NEAR_NOISE, peak - _FAR_BELOW, peak - _WELL_BELOW)
        )
        return max(start, round(sounding[0] * self._step)), min(end, round((sounding[-1] + 1) * self._step))
