"""Turns text as people write it into a model's labels, and remembers which labels belong to each word."""

import functools
import itertools
import unicodedata
from collections.abc import Callable, Iterator
from typing import NamedTuple

import regex  # type: ignore[import-untyped]

WORD_START = "▁"  # SentencePiece's mark for a space

_CHARACTER = regex.compile(r"\X")  # a letter with its accents
# Punctuation and invisible characters are not said, apart from the signs that are read aloud.
_SILENT = regex.compile(r"(?V1)[[\p{P}\p{Z}\p{Cc}\p{Cf}\p{Cs}´`▁]--[&#@%‰§]]*")
_INVISIBLE = regex.compile(r"[\p{Z}\p{Cc}\p{Cf}\p{Cs}▁]")
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}\p{Tibetan}ー]")
_OPENING = regex.compile(r"[\p{Ps}\p{Pi}]")
_BYTE = regex.compile(r"<0x[0-9A-F]{2}>")
_PLAIN = str.maketrans({"’": "'", "ʼ": "'", "´": "'", "‐": "-", "‑": "-"})


class Token(NamedTuple):
    label: int
    text: str


class Spelling(NamedTuple):
    """A word of the text."""

    text: str
    spoken: list[int]
    """The places in the transcript's labels of those that are heard: not its spaces and punctuation."""
    known: bool
    """Whether the vocabulary has all that is heard of it."""


class Transcript(NamedTuple):
    labels: list[int]
    words: list[Spelling]


def split(text: str) -> list[str]:
    """A byte-order mark is left in the middle when files are joined."""
    return text.replace("\ufeff", " ").split()


class Speller:
    def __init__(self, tokens: Callable[[str], list[Token] | None]) -> None:
        self._tokens = functools.lru_cache(1 << 16)(tokens)

    def transcript(self, text: str) -> Transcript:
        pieces, result = split(text), Transcript([], [])
        # A model learned from ordinary prose, to which a run of words in capitals is nothing alike.
        capitals = [piece.isupper() for piece in pieces]
        for i, piece in enumerate(pieces):
            shouted = capitals[i] and (len(pieces) == 1 or sum(capitals[max(i - 1, 0) : i + 2]) > 1)
            for word, tokens, known in self._words(piece, lower=shouted and sum(map(str.isupper, piece)) > 1):
                spoken = [
                    u for u, token in enumerate(tokens, len(result.labels)) if not _is_silent(token.text)
                ]
                result.words.append(Spelling(word, spoken, known))
                result.labels.extend(token.label for token in tokens)
        return result

    def _character(self, written: str) -> str:
        """The nearest form in the vocabulary, if any: as it is, in the other case or without accents."""
        plain = _INVISIBLE.sub("", unicodedata.normalize("NFKC", written.translate(_PLAIN)))
        bare = "".join(c for c in unicodedata.normalize("NFD", plain) if not unicodedata.combining(c))
        forms = (
            form for base in (plain, bare) for form in (base, base.lower(), base.upper(), base.casefold())
        )
        return next((form for form in forms if form and self._tokens(form)), "")

    def _words(self, piece: str, lower: bool) -> Iterator[tuple[str, list[Token], bool]]:
        """One word, or in a script without spaces one for each token."""
        written = _CHARACTER.findall(piece)
        spelled = [self._character(c.lower() if lower else c) for c in written]
        tokens = (self._tokens("".join(spelled)) if any(spelled) else None) or []
        # Characters and tokens meet at the same count of bytes, even where a token is a part of a character.
        character_starts = list(itertools.accumulate((len(c.encode()) for c in spelled), initial=0))
        tokens_before = {0: 0}
        for count, end in enumerate(itertools.accumulate(map(_bytes_in, tokens)), 1):
            tokens_before.setdefault(end, count)
        cuts = [
            (i, tokens_before[character_starts[i]])
            for i in range(1, len(written))
            if character_starts[i] in tokens_before
            and (spelled[i - 1] or spelled[i])
            and _may_part(written[i - 1], written[i])
        ]
        for (first, first_token), (end, end_token) in itertools.pairwise(
            [(0, 0), *cuts, (len(written), len(tokens))]
        ):
            known = all((spelled[i] and tokens) or _is_silent(written[i]) for i in range(first, end))
            yield "".join(written[first:end]), tokens[first_token:end_token], known


def _is_silent(text: str) -> bool:
    return bool(_SILENT.fullmatch(text))


def _bytes_in(token: Token) -> int:
    return 1 if _BYTE.fullmatch(token.text) else len(token.text.replace(WORD_START, "").encode())


def _may_part(before: str, after: str) -> bool:
    """Whether a word may end between two characters with no space. Punctuation stays with its word."""
    if _OPENING.match(before) or (_is_silent(after) and not _OPENING.match(after)):
        return False
    return bool(_UNSPACED.match(before) or _UNSPACED.match(after))
