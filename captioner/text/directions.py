"""Sentences as ids, in reading order or in a decoder's."""

from typing import Literal

Direction = Literal["forward", "backward"]
TokenIds = tuple[int, ...]  # a sentence, without its start and end tokens


def oriented(ids: TokenIds, direction: Direction) -> TokenIds:
    """From reading order to a decoder's order, or back."""
    return ids if direction == "forward" else ids[::-1]
