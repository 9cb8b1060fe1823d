"""Training: one loop, two objectives."""

from captioner.training.job import TrainingResult, train

__all__ = ["TrainingResult", "train"]
