"""A progress bar that counts seconds of audio."""

import contextlib
import sys

from tqdm import tqdm


class Progress(contextlib.AbstractContextManager["Progress"]):
    """Appears on standard error once the work has taken two seconds. In a log file it is redrawn seldom."""

    def __init__(self, seconds: float, show: bool = True) -> None:
        self._seconds = seconds
        self._bar = tqdm(
            desc="aligning",
            total=seconds,
            bar_format="{l_bar}{bar}| {n:.0f}/{total:.0f} s of audio [{elapsed}<{remaining}]",
            disable=not show,
            delay=2,
            miniters=0,
            mininterval=0.1 if sys.stderr.isatty() else 10,
        )

    def advance(self, seconds: float) -> None:
        """A batch that is tried again counts twice, so this stops at the end."""
        self._bar.update(min(seconds, self._seconds - self._bar.n))

    def announce(self, step: str) -> None:
        """Names a last step, whose progress cannot be counted."""
        self._bar.set_description(step, refresh=False)
        self._bar.mininterval = 0
        self._bar.update(0)

    def __exit__(self, *_: object) -> None:
        self._bar.close()
