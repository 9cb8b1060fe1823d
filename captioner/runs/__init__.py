"""A run: the folder that training writes and everything else reads. See docs/formats.md."""

from captioner.runs.record import RunRecord
from captioner.runs.run import Run

__all__ = ["Run", "RunRecord"]
