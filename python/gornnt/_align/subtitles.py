"""Groups words into subtitles, and writes them as SRT or WebVTT."""

import html
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import pysubs2
import regex  # type: ignore[import-untyped]

from .words import Word

LINE_COLUMNS = 42  # and a subtitle has at most two lines
LONGEST_SECONDS = 7.0
SHORTEST_SECONDS = 1.0
PAUSE_SECONDS = 0.8

_CLOSING = r"""[\p{Pe}\p{Pf}\p{Pi}"']*$"""
_SENTENCE_END = regex.compile(r"[\p{Sentence_Terminal}…]" + _CLOSING)
_CLAUSE_END = regex.compile(r"[\p{Terminal_Punctuation}–—]" + _CLOSING)
# An initial, letters with stops such as "e.g.", or a title.
_ABBREVIATION = regex.compile(r"\W*(\p{Lu}|(\p{L}\.)+\p{L}|Mr|Mrs|Ms|Dr|Prof|St)\.")


class _Text:
    """Words with what stood before each in the transcript: a space, or nothing in a script that has none."""

    def __init__(self, words: Sequence[Word], transcript: str) -> None:
        self.words, self.spaced, position = words, [], 0
        for word in words:
            start = transcript.index(word.text, position)
            self.spaced.append(" " * (start > position) + word.text)
            position = start + len(word.text)

    def line(self, first: int, end: int) -> str:
        return "".join(self.spaced[first:end]).lstrip()

    def lines(self, first: int, end: int) -> list[str]:
        """One line if it fits, and otherwise the two that are most alike in length."""
        if end - first == 1 or _columns(self.line(first, end)) <= LINE_COLUMNS:
            return [self.line(first, end)]
        pairs = ([self.line(first, cut), self.line(cut, end)] for cut in range(first + 1, end))
        return min(pairs, key=lambda pair: max(map(_columns, pair)))

    def fits(self, first: int, end: int) -> bool:
        return end - first == 1 or (
            self.words[end - 1].end - self.words[first].start <= LONGEST_SECONDS
            and _columns(self.line(first, end)) <= 2 * LINE_COLUMNS + 1
            and max(map(_columns, self.lines(first, end))) <= LINE_COLUMNS
        )

    def sentences(self) -> Iterator[tuple[int, int]]:
        """The ranges of words between the ends of sentences and the long pauses."""
        first = 0
        for i, (word, following) in enumerate(zip(self.words, self.words[1:], strict=False), 1):
            ends = _SENTENCE_END.search(word.text) and not _ABBREVIATION.fullmatch(word.text)
            if following.start - word.end >= PAUSE_SECONDS or (ends and not following.text[0].islower()):
                yield first, i
                first = i
        yield first, len(self.words)

    def subtitles(self, first: int, end: int) -> Iterator[tuple[int, int]]:
        """Cuts a long sentence, at a comma or a breath if it can, and leaves no word or two alone."""
        while first < end:
            most = first + 1
            while most < end and self.fits(first, most + 1):
                most += 1
            if most < end:
                cuts = range((first + most + 1) // 2, most + 1)
                most = max(cuts, key=lambda cut: (end - cut > 2, self._break_before(cut), cut))
            yield first, most
            first = most

    def _break_before(self, i: int) -> float:
        pause = self.words[i].start - self.words[i - 1].end
        return round(pause, 1) + bool(_CLAUSE_END.search(self.words[i - 1].text))


def _columns(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") - bool(unicodedata.combining(c)) for c in text)


def _escape_vtt(line: str) -> str:
    """pysubs2 would read a backslash as the start of a code of SubStation's."""
    return html.escape(line, quote=False).replace("\\", "&#92;")


def _escape_srt(line: str) -> str:
    """SRT has no escapes, so an invisible word joiner goes into what a reader would take for markup."""
    return str(regex.sub(r"<(?=[/\p{L}])|\{(?=\\|\w:)|\\|--(?=>)", "\\g<0>\u2060", line))


def write(path: Path, words: Sequence[Word], transcript: str, seconds: float) -> None:
    """The path ends in .srt or .vtt."""
    kind, text, file = path.suffix.lower()[1:], _Text(words, transcript), pysubs2.SSAFile()
    escape = _escape_srt if kind == "srt" else _escape_vtt
    for sentence in text.sentences():
        for first, end in text.subtitles(*sentence):
            start, following = words[first].start, words[end].start if end < len(words) else seconds
            stop = max(words[end - 1].end, min(start + SHORTEST_SECONDS, following))
            lines = "\\N".join(map(escape, text.lines(first, end)))
            # Words that were not said may have under a millisecond, and a subtitle must end after it starts.
            shown = max(round(1000 * start), file[-1].end if file else 0)
            file.append(pysubs2.SSAEvent(start=shown, end=max(round(1000 * stop), shown + 1), text=lines))
    file.save(str(path), format_=kind, keep_ssa_tags=True)
