"""ROUGE-L (Lin 2004), as coco-caption computes it."""

from collections.abc import Hashable, Sequence

_BETA_SQUARED = 1.2**2


def rouge_l(candidate: Sequence[Hashable], references: Sequence[Sequence[Hashable]]) -> float:
    """The F-score of the best precision and the best recall, which may be of two references."""
    # coco-caption splits an empty caption into one empty word.
    candidate = candidate or [""]
    positions: dict[Hashable, int] = {}
    for position, token in enumerate(candidate):
        positions[token] = positions.get(token, 0) | 1 << position
    longest, recall = 0, 0.0
    for reference in references:
        reference = reference or [""]
        common = _common_subsequence(positions, len(candidate), reference)
        longest, recall = max(longest, common), max(recall, common / len(reference))
    if not longest:
        return 0.0
    precision = longest / len(candidate)
    return (1 + _BETA_SQUARED) * precision * recall / (recall + _BETA_SQUARED * precision)


def _common_subsequence(
    positions: dict[Hashable, int], length: int, other: Sequence[Hashable]
) -> int:
    """The longest one's length, with a row of the usual table in one integer (Hyyrö 2004)."""
    row = every_position = (1 << length) - 1
    for mask in filter(None, map(positions.get, other)):
        matched = row & mask
        row = (row + matched) | (row - matched)
    return length - (row & every_position).bit_count()
