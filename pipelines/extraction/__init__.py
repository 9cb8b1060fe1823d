"""Images to a feature store, in this process or on Ray."""

from pipelines.extraction.job import ExtractionResult, extract_features

__all__ = ["ExtractionResult", "extract_features"]
