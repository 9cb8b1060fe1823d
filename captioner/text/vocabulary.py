"""Tokens and their ids, and sentences as ids, in reading order or in a decoder's."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import count
from typing import Literal, NamedTuple

Direction = Literal["forward", "backward"]
TokenIds = tuple[int, ...]  # a sentence, without its start and end tokens


def oriented(ids: TokenIds, direction: Direction) -> TokenIds:
    """From reading order to a decoder's order, or back."""
    return ids if direction == "forward" else ids[::-1]


class SpecialIds(NamedTuple):
    """The ids that spell no text. They may be any, and one id may both start and end."""

    start: int
    end: int
    unknown: int | None  # None where every text can be spelt

    @property
    def never_written(self) -> list[int]:
        return [token for token in (self.start, self.unknown) if token not in (None, self.end)]


class Vocabulary:
    special = SpecialIds(start=0, end=0, unknown=1)

    def __init__(self, words: Sequence[str], special: SpecialIds = special) -> None:
        """The `words`, or subwords, take in order the ids that `special` leaves free."""
        assert special.unknown is not None
        self.words, self.special, self.unknown = tuple(words), special, special.unknown
        self._tokens = [*words]
        names = {special.start: "<start>", special.end: "<end>", special.unknown: "<unk>"}
        for index in sorted(names):
            self._tokens.insert(index, names[index])
        self._ids = {word: index for index, word in enumerate(self._tokens) if index not in names}

    def __len__(self) -> int:
        return len(self._tokens)

    def __contains__(self, word: str) -> bool:
        return word in self._ids

    def encode(self, words: Iterable[str]) -> list[int]:
        return [self._ids.get(word, self.unknown) for word in words]

    def encode_apart(self, sentences: Iterable[Iterable[str]]) -> list[tuple[int, ...]]:
        """Each unknown word gets an id of its own, past the vocabulary's, for this call alone."""
        rare: defaultdict[str, int] = defaultdict(count(len(self)).__next__)
        ids = self._ids
        return [tuple(ids[w] if w in ids else rare[w] for w in words) for words in sentences]

    def decode(self, ids: Iterable[int]) -> list[str]:
        return [self._tokens[index] for index in ids]
