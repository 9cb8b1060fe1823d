"""BLEU-1 to 4 (Papineni et al. 2002), as coco-caption computes them.

A corpus score comes from its images' summed statistics, not from the mean of their scores.
"""

import numpy as np

from captioner.metrics.ngram_index import NgramIndex
from captioner.text.encoded import ORDERS
from extract.base.bulk import changes

KEYS = ("Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4")

# coco-caption's guards against zero, and its only smoothing.
_ADDED_ABOVE = 1e-15
_ADDED_BELOW = 1e-9


def bleu_statistics(corpus: NgramIndex) -> np.ndarray:
    """[images, 10]: four clipped matches, four totals, the length, the closest reference's."""
    matches = []
    for grams in corpus.ngrams:
        starts = np.flatnonzero(changes(grams.own))
        best = np.maximum.reduceat(grams.matched, starts)  # of the references
        image = corpus.image[grams.sentence[grams.own[starts]]]
        matches.append(np.bincount(image, best, corpus.images))
    length = corpus.lengths[corpus.candidates]
    totals = [np.maximum(0, length - order) for order in range(ORDERS)]
    # The least distance wins, and then the shorter reference.
    base = corpus.lengths.max() + 1
    distance = np.where(corpus.is_reference, abs(corpus.lengths - length[corpus.image]), base)
    closest = np.minimum.reduceat(distance * base + corpus.lengths, corpus.candidates) % base
    return np.column_stack([*matches, *totals, length, closest]).astype(np.int64)


def bleu_from_statistics(statistics: np.ndarray) -> np.ndarray:
    """[..., 10] statistics of an image, or summed over images, to [..., 4] scores."""
    matches, totals = statistics[..., :ORDERS], statistics[..., ORDERS:-2]
    length, reference_length = statistics[..., -2:-1], statistics[..., -1:]
    precisions = (matches + _ADDED_ABOVE) / (totals + _ADDED_BELOW)
    geometric_means = np.cumprod(precisions, axis=-1) ** (1 / np.arange(1, ORDERS + 1))
    ratio = (length + _ADDED_ABOVE) / (reference_length + _ADDED_BELOW)
    return geometric_means * np.exp(np.minimum(0, 1 - 1 / ratio))
