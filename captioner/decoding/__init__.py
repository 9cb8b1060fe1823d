"""Search, sampling, ranking and ensembles, written once for all models."""

from captioner.decoding.generate import generate
from captioner.decoding.hypotheses import Hypothesis
from captioner.decoding.settings import DecodeSettings

__all__ = ["DecodeSettings", "Hypothesis", "generate"]
