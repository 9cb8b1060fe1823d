"""Captioning many images: resumable, and on Ray if asked. See docs/captioning.md."""

from pipelines.captioning.batch.job import CaptioningResult, caption_images
from pipelines.captioning.batch.streaming import stream_captions

__all__ = ["CaptioningResult", "caption_images", "stream_captions"]
