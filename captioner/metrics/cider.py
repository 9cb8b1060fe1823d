"""CIDEr-D (Vedantam, Zitnick and Parikh 2015), which coco-caption reports as "CIDEr".

`corpus_cider` scores a whole split at once against its own frequencies. `CiderD` scores
candidates against fixed ones, on any hashable tokens, such as ids for a reward.
"""

import math
import sys
import threading
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from itertools import chain, repeat
from typing import Any, Generic, TypeVar

import numpy as np

from captioner.metrics.ngram_index import NgramIndex
from captioner.text.encoded import ORDERS, EncodedCaptions
from extract.base.bulk import changes, sorted_pairs
from extract.base.errors import CaptionerError

Token = TypeVar("Token", bound=Hashable)
Frequencies = Iterable[tuple[Sequence[Token], int]]  # n-grams, each with its number of images

_NAMING = threading.Lock()
_SIGMA = 6.0
_SCALE = 10.0
_CODE_BITS = sys.maxunicode.bit_length()


def corpus_cider(corpus: NgramIndex) -> np.ndarray:
    """[images] scores."""
    sentences = len(corpus.lengths)
    candidate = corpus.candidates[corpus.image]  # [sentences]
    similarity = np.zeros(sentences)
    weights = np.log(corpus.images / np.arange(corpus.images + 1).clip(1)) ** 2  # by frequency
    for grams in corpus.ngrams:
        weighted = weights[grams.frequency] * grams.count
        norms = np.sqrt(np.bincount(grams.sentence, weighted * grams.count, sentences))
        norms[norms == 0] = 1
        products = weighted[grams.shared] * grams.matched
        dots = np.bincount(grams.sentence[grams.shared], products, sentences)
        similarity += dots / (norms * norms[candidate])
    # The official length penalty counts bigrams, so no word is as long as one word.
    lengths = np.maximum(1, corpus.lengths)
    similarity *= _length_penalty(lengths - lengths[candidate])
    references = np.bincount(corpus.image) - 1
    return _SCALE * np.bincount(corpus.image, similarity) / (ORDERS * references)


def _length_penalty(differences: np.ndarray) -> np.ndarray:
    return np.exp(-(differences**2) / (2 * _SIGMA**2))


class Alphabet(dict[Token, str]):
    """Gives each token a character when it is first met, so that n-grams are short strings."""

    def __missing__(self, token: Token) -> str:
        if len(self) >= sys.maxunicode:
            raise CaptionerError(f"cannot score more than {sys.maxunicode:,} different words")
        with _NAMING:  # An ONNX bundle ranks in several threads.
            return self.setdefault(token, chr(len(self) + 1))

    def spell(self, sentence: Iterable[Token]) -> str:
        return "".join(map(self.__getitem__, sentence))


def count_ngrams(references: Iterable[Sequence[Sequence[Any]]]) -> tuple[Frequencies[Any], int]:
    """The n-grams that several images have, and the number of images. An item is one image's."""
    encoded, tokens = EncodedCaptions.of(references)
    counted = encoded.frequencies() if tokens else ()
    return (([tokens[at] for at in gram], n) for gram, n in counted), encoded.images


class CiderD(Generic[Token]):
    """Scores against the frequencies of n-grams among so many images, as from `count_ngrams`."""

    def __init__(self, frequencies: Frequencies[Token], images: int) -> None:
        if images < 1:
            raise CaptionerError("CIDEr-D needs the captions of at least one image")
        self.images = images
        self._alphabet: Alphabet[Token] = Alphabet()
        # Only squared weights are ever needed. An n-gram of one image weighs the same as one of
        # none, and most n-grams are such, so they are not kept.
        weigh = cache(lambda n: math.log(images / n) ** 2)
        self._rare_weight = weigh(1)
        ordered = sorted(frequencies, key=lambda pair: -pair[1])  # for the processor's cache
        self._weights = {self._alphabet.spell(gram): weigh(n) for gram, n in ordered}

    @classmethod
    def from_corpus(cls, references: Iterable[Sequence[Sequence[Token]]]) -> "CiderD[Token]":
        return cls(*count_ngrams(references))

    def score(self, candidate: Sequence[Token], references: Sequence[Sequence[Token]]) -> float:
        """Of one candidate. For several, `score_batch` is much faster."""
        return float(self.score_batch([[candidate]], [references])[0])

    def score_batch(
        self,
        candidates: Sequence[Sequence[Sequence[Token]]],
        references: Sequence[Sequence[Sequence[Token]]],
    ) -> np.ndarray:
        """Each image's candidates against its references: [candidates] scores, from 0 to 10.

        Tokens are plain values: pass `tensor.tolist()`, not a tensor.
        """
        if not all(references):
            raise CaptionerError("CIDEr-D needs at least one reference for each image")
        groups = [*candidates, *references]
        sizes = np.array([*map(len, groups)])
        image = np.repeat(np.arange(len(groups)) % len(references), sizes)  # [sentences]
        lengths = np.array([*map(len, chain(*groups))])  # [sentences]
        scored, sentences = sizes[: len(candidates)].sum(), len(lengths)
        text = self._alphabet.spell(chain.from_iterable(chain(*groups)))
        words = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")  # [words]
        sentence, starts = np.repeat(np.arange(sentences), lengths), np.arange(len(words))
        words_left, lengths = np.cumsum(lengths)[sentence] - starts, np.maximum(1, lengths)
        penalties = _length_penalty(np.arange(lengths.max()))  # by difference
        grams, totals = image[sentence], np.zeros(scored)
        common = np.ones(len(words) + 1, bool)  # whether the last order's n-gram from there is
        for order in range(ORDERS):
            # Number each image's n-grams, each of which is a shorter one and a word.
            fits = words_left[starts] > order
            starts = starts[fits]
            pairs = grams[fits] << _CODE_BITS | words[starts + order]
            pairs, starts = sorted_pairs(pairs, starts, len(words))  # so its references come last
            first = changes(pairs)
            grams = first.cumsum() - 1
            # An n-gram is no more frequent than its beginning or its end, so few need looking up.
            heads = starts[first]
            asked = common[heads] & common[heads + 1]
            weights = np.full(len(asked), self._rare_weight)
            weights[asked] = self._weigh(words[heads[asked, None] + np.arange(order + 1)])
            common[starts] = (weights != self._rare_weight)[grams]
            # One entry for each n-gram of each sentence.
            owners = sentence[starts]
            begins = first | changes(owners)
            gram, owner, counts = grams[begins], owners[begins], np.bincount(begins.cumsum())[1:]
            weighted = weights[gram] * counts
            norms = np.sqrt(np.bincount(owner, weighted * counts, sentences))
            norms[norms == 0] = 1
            # Pair each of a candidate's entries with the references' entries of that n-gram.
            own = np.flatnonzero(owner < scored)
            ends = np.bincount(gram).cumsum()[gram[own]]
            matches = np.bincount(gram[owner >= scored], minlength=len(weights))[gram[own]]
            own = own.repeat(matches)
            theirs = np.arange(len(own)) + (ends - matches.cumsum()).repeat(matches)
            one, other = owner[own], owner[theirs]
            products = weighted[theirs] * np.minimum(counts[own], counts[theirs])
            products *= penalties[abs(lengths[one] - lengths[other])]
            totals += np.bincount(one, products / norms[other], scored) / norms[:scored]
        return _SCALE * totals / (ORDERS * sizes[len(candidates) :][image[:scored]])

    def _weigh(self, grams: np.ndarray) -> list[float]:
        """The squared weights of [n-grams, n] code points."""
        spelled = grams.view(f"<U{grams.shape[1]}")[:, 0].tolist()
        return [*map(self._weights.get, spelled, repeat(self._rare_weight))]
