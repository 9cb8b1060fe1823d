"""ROUGE-L (Lin 2004), as coco-caption computes it."""

import numpy as np

from captioner.metrics.ngram_index import NgramIndex

_BETA_SQUARED = 1.2**2
_INT64_BITS = 62  # leaving room for a carry and the sign


def rouge_l(corpus: NgramIndex) -> np.ndarray:
    """[images] F-scores of the best precision and the best recall, perhaps of two references."""
    # coco-caption splits an empty caption into one empty word.
    lengths, empty = np.maximum(1, corpus.lengths), corpus.lengths == 0
    both_empty = corpus.is_reference & empty & empty[corpus.candidates][corpus.image]
    common = _common_subsequences(corpus) + both_empty  # [sentences]
    precision = np.maximum.reduceat(common, corpus.candidates) / lengths[corpus.candidates]
    recall = np.maximum.reduceat(common / lengths, corpus.candidates)
    divisor = np.where(recall > 0, recall + _BETA_SQUARED * precision, 1)
    return (1 + _BETA_SQUARED) * precision * recall / divisor


def _common_subsequences(corpus: NgramIndex) -> np.ndarray:
    """[sentences]: the length of each reference's longest with its candidate; 0 for a candidate.

    A row of the usual table is the bits of one integer (Hyyrö 2004), and every reference takes
    its next word at once.
    """
    width = int(corpus.lengths[corpus.candidates].max())
    bits = np.array([1 << n for n in range(width)], np.int64 if width <= _INT64_BITS else object)
    masks, sentence = _matches(corpus, bits)
    counts = np.bincount(sentence, minlength=len(corpus.lengths))
    starts, live = counts.cumsum() - counts, np.arange(len(counts))
    rows, common = np.full(len(counts), bits.sum(), bits.dtype), np.zeros_like(counts)
    for step in range(counts.max()):
        going = counts[live] > step
        live, rows = live[going], rows[going]
        matched = rows & masks[starts[live] + step]
        rows = (rows + matched) | (rows - matched)
        common[live] += rows >> width > 0  # The subsequence grows where the sum carries over.
        rows &= (1 << width) - 1
    return common


def _matches(corpus: NgramIndex, bits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of each reference word that its candidate has: its places there as bits, and its sentence."""
    keys = corpus.image[corpus.sentence].astype(np.int64) << 32 | corpus.words  # [words]
    in_reference = corpus.is_reference[corpus.sentence]
    own = np.flatnonzero(~in_reference)
    known, which = np.unique(keys[own], return_inverse=True)
    masks = np.zeros(len(known), bits.dtype)
    positions = own - (corpus.lengths.cumsum() - corpus.lengths)[corpus.sentence[own]]
    np.bitwise_or.at(masks, which, bits[positions])
    found = np.searchsorted(known, keys)
    shared = in_reference & (np.append(known, -1)[found] == keys)
    return masks[found[shared]], corpus.sentence[shared]
