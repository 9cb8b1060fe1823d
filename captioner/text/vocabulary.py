"""Words and their ids."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import NamedTuple

END = 0  # also starts a sentence
UNKNOWN = 1
_SPECIAL_TOKENS = ("<end>", "<unk>")


class SpecialIds(NamedTuple):
    """The ids that spell no text. They may be any, and one id may both start and end."""

    start: int
    end: int
    unknown: int | None  # None where every text can be spelt

    @property
    def never_written(self) -> list[int]:
        return [token for token in (self.start, self.unknown) if token not in (None, self.end)]


class Vocabulary:
    special = SpecialIds(start=END, end=END, unknown=UNKNOWN)

    def __init__(self, words: Sequence[str]) -> None:
        self.words = tuple(words)
        self._tokens = (*_SPECIAL_TOKENS, *words)
        self._ids = {word: index for index, word in enumerate(words, len(_SPECIAL_TOKENS))}

    @classmethod
    def from_sentences(cls, sentences: Iterable[Sequence[str]], min_count: int) -> "Vocabulary":
        return cls.from_counts(Counter(word for words in sentences for word in words), min_count)

    @classmethod
    def from_counts(cls, counts: Mapping[str, int], min_count: int) -> "Vocabulary":
        """The words seen at least `min_count` times, commonest first."""
        kept = [w for w, n in counts.items() if n >= min_count and w not in _SPECIAL_TOKENS]
        return cls(sorted(kept, key=lambda word: (-counts[word], word)))

    def __len__(self) -> int:
        return len(self._tokens)

    def __contains__(self, word: str) -> bool:
        return word in self._ids

    def encode(self, words: Iterable[str]) -> list[int]:
        return [self._ids.get(word, UNKNOWN) for word in words]

    def encode_apart(self, sentences: Iterable[Iterable[str]]) -> list[tuple[int, ...]]:
        """Each unknown word gets an id of its own, past the vocabulary's, for this call alone."""
        rare: defaultdict[str, int] = defaultdict(count(len(self)).__next__)
        return [tuple(self._ids.get(word) or rare[word] for word in words) for words in sentences]

    def decode(self, ids: Iterable[int]) -> list[str]:
        return [self._tokens[index] for index in ids]
