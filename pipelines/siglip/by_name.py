"""Metrics from their names, among them those that read pixels, which `captioner` cannot make."""

from collections.abc import Mapping
from typing import Any

from captioner.metrics.contract import Metric
from captioner.metrics.scoring import FURTHER, READ_PIXELS


def build_metrics(options: Mapping[str, Mapping[str, Any]], device: str) -> list[str | Metric]:
    """`options` has the arguments of each metric's class, by the metric's name."""
    return [_build(name, own, device) for name, own in options.items()]


def _build(name: str, options: Mapping[str, Any], device: str) -> str | Metric:
    if name not in READ_PIXELS:
        return FURTHER[name](**options) if options else name
    from pipelines.siglip import agreement, clip_score  # They import torch.

    return (clip_score.Clip if name == "clip" else agreement.Siglip)(**options, device=device)
