"""The captions of a whole split in a few arrays, so that each token is looked up once."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count, pairwise
from typing import Any

import numpy as np

from captioner.text.vocabulary import Vocabulary
from extract.base.bulk import changes, sorted_pairs

ORDERS = 4  # the longest n-gram of BLEU and CIDEr-D


@dataclass(frozen=True)
class EncodedCaptions:
    """Token ids, by image, then sentence, then position."""

    tokens: np.ndarray  # [tokens]
    lengths: np.ndarray  # [sentences], in tokens
    counts: np.ndarray  # [images], in sentences

    @classmethod
    def of(cls, images: Iterable[Sequence[Sequence[Any]]]) -> tuple["EncodedCaptions", list[Any]]:
        """With ids that point into the list of distinct tokens that comes with it."""
        ids: defaultdict[Any, int] = defaultdict(count().__next__)
        tokens, lengths, counts = array("i"), array("i"), array("i")
        for sentences in images:
            tokens.fromlist([*map(ids.__getitem__, chain.from_iterable(sentences))])
            lengths.fromlist([*map(len, sentences)])
            counts.append(len(sentences))
        return cls(np.array(tokens), np.array(lengths), np.array(counts)), list(ids)

    @property
    def images(self) -> int:
        return len(self.counts)

    def first(self, images: int) -> "EncodedCaptions":
        counts = self.counts[:images]
        lengths = self.lengths[: counts.sum()]
        return EncodedCaptions(self.tokens[: lengths.sum()], lengths, counts)

    def trimmed(self, spelt: Sequence[str], vocabulary: Vocabulary, most: int) -> "EncodedCaptions":
        """In the vocabulary's ids, with `most` tokens at most, and rare ones as `<unk>`."""
        tokens = np.array(vocabulary.encode(spelt), np.int32)[self.tokens]
        kept = self.positions() < most
        return EncodedCaptions(tokens[kept], np.minimum(self.lengths, most), self.counts)

    def as_references(self, words: Sequence[str], vocabulary: Vocabulary) -> "EncodedCaptions":
        """Whole, with the end token. Each rare word has an id of its own, past the vocabulary's."""
        ids = np.array(vocabulary.encode(words), np.int32)
        rare = sorted(np.flatnonzero(ids == vocabulary.unknown).tolist(), key=words.__getitem__)
        ids[rare] = len(vocabulary) + np.arange(len(rare))
        tokens = np.insert(ids[self.tokens], self.lengths.cumsum(), vocabulary.special.end)
        return EncodedCaptions(tokens, self.lengths + 1, self.counts)

    def split(self, words: Sequence[str]) -> "EncodedCaptions":
        """With each of the `words` cut at any spaces within it, and the parts numbered afresh."""
        parts, _ = self.of([[word.split() for word in words]])
        sizes = parts.lengths[self.tokens]  # [tokens], in parts
        starts = np.r_[0, sizes.cumsum()]  # [tokens + 1]
        shifts = (parts.lengths.cumsum() - parts.lengths)[self.tokens] - starts[:-1]
        tokens = parts.tokens[np.arange(starts[-1]) + shifts.repeat(sizes)]
        lengths = np.diff(starts[self.lengths.cumsum()], prepend=0)
        return EncodedCaptions(tokens, lengths, self.counts)

    def frequencies(self) -> Iterator[tuple[list[int], int]]:
        """Each n-gram that occurs in more than one image, with the number of those images."""
        tokens, distinct = self.tokens, int(self.tokens.max()) + 1
        image = np.arange(self.images, dtype=np.int32).repeat(self.counts).repeat(self.lengths)
        last = np.zeros(len(tokens), bool)  # of its sentence
        last[self.lengths.cumsum() - 1] = True
        ends = np.arange(len(tokens))  # where each n-gram ends that may yet prove common
        keys = tokens.astype(np.int64)  # equal for equal n-grams
        for order in range(1, ORDERS + 1):
            keys, ends = sorted_pairs(keys, ends, len(tokens))  # so by image within an n-gram
            first = changes(keys)
            grams = first.cumsum() - 1
            images = np.bincount(grams[first | changes(image[ends])])  # [distinct n-grams]
            common = images > 1
            spelt = tokens[ends[first][common, None] + np.arange(1 - order, 1)]
            yield from zip(spelt.tolist(), images[common].tolist(), strict=True)
            if order < ORDERS:
                going = common[grams] & ~last[ends]
                ends = ends[going] + 1
                keys = grams[going] * distinct + tokens[ends]

    def positions(self) -> np.ndarray:
        """[tokens], from 0 in each sentence."""
        firsts = self.lengths.cumsum() - self.lengths
        return np.arange(len(self.tokens)) - np.repeat(firsts, self.lengths)


class SentencesByKey(Mapping[str, list[tuple[int, ...]]]):
    """Each image's sentences, cut from the arrays when they are asked for."""

    def __init__(self, keys: Sequence[str], captions: EncodedCaptions) -> None:
        self._numbers, self._tokens = dict(zip(keys, count())), captions.tokens
        self._sentences = np.r_[0, captions.counts.cumsum()]  # [images + 1]: where each begins
        self._starts = np.r_[0, captions.lengths.cumsum()]  # [sentences + 1]

    def __getitem__(self, key: str) -> list[tuple[int, ...]]:
        number = self._numbers[key]
        starts = self._starts[self._sentences[number] : self._sentences[number + 1] + 1].tolist()
        return [tuple(self._tokens[start:end].tolist()) for start, end in pairwise(starts)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)
