"""A whole split in arrays: its words for ROUGE-L, and its n-grams for BLEU and CIDEr-D."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from captioner.text.encoded import ORDERS, EncodedCaptions
from extract.base.bulk import changes, sorted_pairs


@dataclass(frozen=True)
class NgramCounts:
    """One entry for each distinct n-gram of each sentence, sorted by n-gram and then sentence."""

    sentence: np.ndarray  # [entries]
    count: np.ndarray  # [entries]
    frequency: np.ndarray  # [entries]: how many images have the n-gram in their references
    shared: np.ndarray  # [matches]: the references' entries whose n-gram their candidate has too
    own: np.ndarray  # [matches]: the candidate's entry
    matched: np.ndarray  # [matches]: the lesser of the two counts


class NgramIndex:
    def __init__(self, captions: EncodedCaptions) -> None:
        """Each image has its candidate, and then one or more references."""
        self.words, self.images = captions.tokens, captions.images
        self.lengths = captions.lengths.astype(np.int64)  # [sentences]
        self.candidates = captions.counts.cumsum() - captions.counts  # [images]: which sentences
        self.image = np.arange(self.images, dtype=np.int32).repeat(captions.counts)  # [sentences]
        self.sentence = np.arange(len(self.lengths), dtype=np.int32).repeat(self.lengths)  # [words]
        self.is_reference = np.ones(len(self.lengths), dtype=bool)  # [sentences]
        self.is_reference[self.candidates] = False

    @cached_property
    def ngrams(self) -> list[NgramCounts]:
        """For each order, from single words up."""
        words, distinct = self.words, int(self.words.max(initial=0)) + 1
        goes_on = np.append(~changes(self.sentence)[1:], False)  # [words]: not its sentence's last
        keys, ends = words.astype(np.int64), np.arange(len(words))  # of each occurrence
        counts = []
        for order in range(1, ORDERS + 1):
            keys, ends = sorted_pairs(keys, ends, len(words))
            first = changes(keys)
            counts.append(self._count(first, self.sentence[ends]))
            if order < ORDERS:
                # An n-gram is a shorter one and a word. Renumbering keeps the product small.
                going = goes_on[ends]
                ends = ends[going] + 1
                keys = first.cumsum()[going] * distinct + words[ends]
        return counts

    def _count(self, first: np.ndarray, sentences: np.ndarray) -> NgramCounts:
        """Of occurrences sorted by n-gram and then sentence. `first` marks each new n-gram."""
        entries = np.flatnonzero(first | changes(sentences))
        counts = np.diff(entries, append=len(first)).astype(np.int32)
        first, sentence = first[entries], sentences[entries]
        is_reference = self.is_reference[sentence]
        # A group is the entries of one n-gram in one image. Its candidate, if there, comes first.
        begins = first | changes(self.image[sentence])
        gram = first.cumsum() - 1
        frequency = np.bincount(gram, is_reference & np.roll(begins, -1)).astype(np.int32)[gram]
        later = np.flatnonzero(~begins)
        leader = np.maximum.accumulate((later - 1) * begins[later - 1])
        led = ~is_reference[leader]
        shared, own = later[led], leader[led]
        matched = np.minimum(counts[shared], counts[own])
        return NgramCounts(sentence, counts, frequency, shared, own, matched)


def split_joined(tokens: list[str]) -> list[str]:
    """The official BLEU and CIDEr, but not ROUGE-L, split "2 1/2" at its no-break space."""
    return " ".join(tokens).split() if "\xa0" in "".join(tokens) else tokens
