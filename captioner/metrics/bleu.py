"""BLEU-1 to 4 (Papineni et al. 2002), as coco-caption computes them.

A corpus score comes from its images' summed statistics, not from the mean of their scores.
"""

from collections.abc import Sequence

import numpy as np

from captioner.metrics.ngrams import BOUNDARY, ORDERS, ngrams, occurrences, tally

KEYS = ("Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4")

# coco-caption's guards against zero, and its only smoothing.
_ADDED_ABOVE = 1e-15
_ADDED_BELOW = 1e-9


def bleu_statistics(candidate: str, references: Sequence[str]) -> list[int]:
    """Four clipped matches, four totals, the length, and the closest reference's length.

    Sentences are spelt in one `Alphabet`.
    """
    joined = BOUNDARY.join(references)
    matches, totals = [], []
    for grams in ngrams(candidate):
        counts = tally(grams)
        matched = 0
        for gram in filter(joined.__contains__, counts):
            if (count := counts[gram]) > 1:
                count = min(count, max(occurrences(reference, gram) for reference in references))
            matched += count
        matches.append(matched)
        totals.append(len(grams))
    length = len(candidate)
    _, closest = min((abs(len(reference) - length), len(reference)) for reference in references)
    return [*matches, *totals, length, closest]


def bleu_from_statistics(statistics: np.ndarray) -> np.ndarray:
    """[..., 10] statistics of an image, or summed over images, to [..., 4] scores."""
    matches, totals = statistics[..., :ORDERS], statistics[..., ORDERS:-2]
    length, reference_length = statistics[..., -2:-1], statistics[..., -1:]
    precisions = (matches + _ADDED_ABOVE) / (totals + _ADDED_BELOW)
    geometric_means = np.cumprod(precisions, axis=-1) ** (1 / np.arange(1, ORDERS + 1))
    ratio = (length + _ADDED_ABOVE) / (reference_length + _ADDED_BELOW)
    return geometric_means * np.exp(np.minimum(0, 1 - 1 / ratio))
