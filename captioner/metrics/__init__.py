"""Scores of text against text: coco-caption's, CHAIR and diversity. See docs/evaluation.md."""

from captioner.metrics.chair import Chair
from captioner.metrics.contract import Scores
from captioner.metrics.diversity import Diversity
from captioner.metrics.scoring import DEFAULT_METRICS, METRICS, check_metrics, score_captions

__all__ = [
    "DEFAULT_METRICS",
    "METRICS",
    "Chair",
    "Diversity",
    "Scores",
    "check_metrics",
    "score_captions",
]
