"""What `Captioner` asks of an engine."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from PIL.Image import Image

from pipelines.captioning.caption import Caption


class Pending(NamedTuple):
    """What stands for a picture until its batch is full."""

    name: str
    inputs: Any  # from `Engine.prepare`
    size: tuple[int, int]  # width and height of the upright picture


class About(NamedTuple):
    models: list[str]  # one, or an ensemble's
    stages: list[str]
    most_candidates: int
    batch_size: int
    reads_relations: bool = False


class Engine(Protocol):
    about: About

    def prepare(self, picture: Image) -> Any:
        """All that the networks need of it. Any thread may call this."""

    def captions(self, images: Sequence[Pending], attention: bool) -> list[Caption]:
        """Of one batch."""

    def seeded(self, seed: int) -> AbstractContextManager[None]:
        """Sampling inside this is repeatable."""

    def report(self) -> None:
        """Say what has been passed over."""
