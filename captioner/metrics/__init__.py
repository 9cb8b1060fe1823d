"""coco-caption's metrics. BLEU, ROUGE-L and CIDEr-D need no Java. See docs/evaluation.md."""

from captioner.metrics.scoring import (
    DEFAULT_METRICS,
    METRICS,
    Scores,
    check_metrics,
    score_captions,
)

__all__ = ["DEFAULT_METRICS", "METRICS", "Scores", "check_metrics", "score_captions"]
