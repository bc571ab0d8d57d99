"""Draws the words over the waveform, coloured by confidence."""

import math
import warnings
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MultipleLocator

from .formats import Result
from .models import Samples
from .words import SUSPECT_BELOW

ROW_SECONDS = 10  # at the most
MOST_ROWS = 8

# The threshold is in the middle of a logarithmic scale, from red to blue.
_LOWEST = SUSPECT_BELOW**2
_COLOURS = ScalarMappable(
    LogNorm(_LOWEST, 1, clip=True),
    LinearSegmentedColormap.from_list(
        "confidence", [(0, "#b2182b"), (0.499, "#f08a4b"), (0.5, "#c9dceb"), (1, "#4a90c8")]
    ),
)


def draw(path: Path, result: Result, samples: Samples, rate: int) -> None:
    """A long recording gets an overview, and the rows that have the most suspect words."""
    suspects = np.zeros(math.ceil(result.seconds / ROW_SECONDS))
    row_seconds = result.seconds / len(suspects)
    for word in result.words:
        suspects[int(word.start // row_seconds)] += word.confidence < SUSPECT_BELOW
    chosen = sorted(np.argsort(-suspects, kind="stable")[:MOST_ROWS].tolist())
    rows = [(row * row_seconds, (row + 1) * row_seconds) for row in chosen]
    has_overview = len(rows) < len(suspects)

    figure = Figure(figsize=(13, 1.1 + 1.5 * (len(rows) + has_overview)), layout="constrained")
    axes = list(figure.subplots(len(rows) + has_overview, squeeze=False)[:, 0])
    title = f"{result.name}: {len(result.words):,} words, {suspects.sum():,.0f} suspect"
    figure.suptitle(_printable(title), parse_math=False)
    if has_overview:
        _draw_overview(axes[0], result, rows)
    for row, panel in zip(rows, axes[has_overview:], strict=True):
        _draw_row(panel, result, samples, rate, *row)
    label = f"confidence (suspect below {SUSPECT_BELOW:g})"
    figure.colorbar(_COLOURS, ax=axes, location="bottom", label=label, shrink=0.4, aspect=40, pad=0.02)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(path, dpi=120)


def _draw_overview(axes: Axes, result: Result, rows: list[tuple[float, float]]) -> None:
    confidences = np.array([max(word.confidence, _LOWEST) for word in result.words])
    axes.scatter([word.start for word in result.words], confidences, s=6, c=_COLOURS.to_rgba(confidences))
    for row in rows:
        axes.axvspan(*row, color="0.85", zorder=0)
    axes.set(xlim=(0, result.seconds), yscale="log", ylabel="confidence")
    axes.set_title(
        "The whole recording. The grey stretches have the most suspect words, and follow.", size=10
    )
    axes.xaxis.set_major_formatter(FuncFormatter(_clock))


def _draw_row(axes: Axes, result: Result, samples: Samples, rate: int, start: float, end: float) -> None:
    shown, step = samples[round(start * rate) : round(end * rate)], rate // 200
    columns = np.pad(shown, (0, step - len(shown) % step)).reshape(-1, step)
    columns = columns / max(float(np.abs(columns).max()), 1e-6)
    times = start + np.arange(len(columns)) * step / rate
    axes.fill_between(times, columns.min(1), columns.max(1), color="0.2", linewidth=0.3, zorder=2)
    for i, word in enumerate(word for word in result.words if word.end > start and word.start < end):
        colour = tuple(_COLOURS.to_rgba(np.array([max(word.confidence, _LOWEST)]))[0])
        axes.axvspan(word.start, word.end, ymax=0.62, facecolor=colour, edgecolor="white", alpha=0.8)
        # Neighbours take turns on two lines, so that their texts do not collide.
        centre, height = (max(word.start, start) + min(word.end, end)) / 2, 1.2 + 0.55 * (i % 2)
        ink = "#b2182b" if word.confidence < SUSPECT_BELOW else "black"
        axes.text(centre, height, _printable(word.text), ha="center", size=9, color=ink, parse_math=False)
    axes.set(xlim=(start, end), ylim=(-1.05, 2.3), yticks=[])
    axes.spines[["top", "left", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MultipleLocator(1))
    axes.xaxis.set_major_formatter(FuncFormatter(_clock))


def _clock(seconds: float, _: object) -> str:
    return f"{int(seconds // 60)}:{int(seconds % 60):02}"


def _printable(text: str) -> str:
    """XML does not allow control characters, and a very long word would squeeze the rows."""
    return "".join(c for c in text[:100] if c.isprintable())
