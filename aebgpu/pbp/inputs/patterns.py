"""`Category.read` as regular expressions, for an exported graph.

ONNX can change the case of text only by the server's locale, and cannot tidy it. So instead of bringing a value to
its category's name, a pattern matches every value that Python would bring to that name.
"""

import functools
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from aebgpu.pbp.inputs.categories import UNSEEN, Category

_PRINTED_GAPS = "nan", "None", "<NA>"  # onnxruntime takes `str` of whatever it is given as text
_CODE_POINTS = 0x30000  # none beyond has a case or a decomposition
_LONGEST_IMAGE = 4
_MOST_PATTERN = 100_000  # characters; RE2 refuses a pattern that needs more than 8 MB
_INTEGER = re.compile(r"-?\d+")


class Term(NamedTuple):
    """A value's number is `UNSEEN` plus the weights of the patterns that match it."""

    pattern: str
    weight: float


def terms(column: Category) -> Iterator[Term]:
    """One for gaps. Then for each run of names, one for the run and one for each bit of a place within it."""
    alphabet = _alphabet(column.keeps_case)
    printed_gaps = [word for word in _PRINTED_GAPS if column.read(np.array([word], object))[0] == UNSEEN]
    yield Term("|".join([f"{alphabet.space}*", *printed_gaps]), math.nan)

    first = 0
    for run in _runs(alphabet.patterns(column.names)):
        yield Term(alphabet.any_of(run), first - UNSEEN)
        for bit in range((len(run) - 1).bit_length()):
            yield Term(alphabet.any_of([each for place, each in enumerate(run) if place >> bit & 1]), 2**bit)
        first += len(run)


def _runs(patterns: Iterator[str]) -> Iterator[list[str]]:
    run = list[str]()
    size = 0
    for pattern in patterns:
        if run and size + len(pattern) > _MOST_PATTERN:
            yield run
            run = []
            size = 0
        run.append(pattern)
        size += len(pattern)
    if run:
        yield run


class _Alphabet:
    """A character's image is what is left of it once its case is folded and its accents are set apart."""

    def __init__(self, keeps_case: bool) -> None:
        self._sources = defaultdict[str, str](str)
        for character in map(chr, range(_CODE_POINTS)):
            image = " " if character.isspace() else _decomposed(character if keeps_case else character.casefold())
            if image != character:
                self._sources[image] += character
        self.space = self._character(" ")

    def patterns(self, names: tuple[str, ...]) -> Iterator[str]:
        """No two of them match the same value."""
        taken = set[str]()
        for image in map(_decomposed, names):
            words = f"{self.space}+".join(map(self._word, image.split(" ")))
            yield r"[^\s\S]" if image in taken else words + r"(?:\.0)?" * bool(_INTEGER.fullmatch(image))
            taken.add(image)

    def any_of(self, patterns: list[str]) -> str:
        """In sorted order, so that RE2 shares what they begin with."""
        return f"{self.space}*(?:{'|'.join(sorted(patterns))}){self.space}*"

    def _word(self, image: str) -> str:
        """It matches the texts with this image. One character may stand for several, as ß does for ss."""
        if len(image) == 1:
            return self._character(image)
        spans = [
            (start, stop)
            for start in range(len(image))
            for stop in range(start + 2, min(start + _LONGEST_IMAGE, len(image)) + 1)
            if image[start:stop] in self._sources
        ]
        crossed = {cut for start, stop in spans for cut in range(start + 1, stop)}
        if cuts := [cut for cut in range(1, len(image)) if cut not in crossed]:
            return "".join(self._word(image[start:stop]) for start, stop in zip([0, *cuts], [*cuts, None], strict=True))
        if not image:
            return ""

        middle = len(image) // 2
        ways = [self._word(image[:middle]) + self._word(image[middle:])]
        for start, stop in spans:
            if start < middle < stop:
                ways.append(self._word(image[:start]) + self._character(image[start:stop]) + self._word(image[stop:]))
        return f"(?:{'|'.join(ways)})"

    def _character(self, image: str) -> str:
        characters = (image if len(image) == 1 else "") + self._sources.get(image, "")
        escaped = "".join(each if each.isalnum() or each > "\x7f" else f"\\x{ord(each):02x}" for each in characters)
        return escaped if len(characters) == 1 else f"[{escaped}]"


_alphabet = functools.cache(_Alphabet)


def _decomposed(text: str) -> str:
    return unicodedata.normalize("NFD", text)
