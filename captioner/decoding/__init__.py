"""Search, sampling, ranking and ensembles, written once for all models.

Importing the package imports no torch, which an ONNX bundle does without.
"""

from captioner.decoding.ranking import Hypothesis
from captioner.decoding.settings import DecodeSettings

__all__ = ["DecodeSettings", "Hypothesis"]
