"""The official scorer's tokenizer, without Java: Stanford's PTB rules, then a punctuation filter.

Training and scoring share it, so a model learns the very words that it is scored on.
"""

import re
import unicodedata

from captioner.data.tokenizer.characters import shape_of
from captioner.data.tokenizer.rules import RULES
from captioner.data.tokenizer.word_lists import ABBREVIATIONS, FUSED_WORDS

__all__ = ["TOKENIZER_VERSION", "tokenize"]

# Runs and stored frequencies record this. Raise it whenever any text is split differently.
TOKENIZER_VERSION = 1

# The official filter also lists brackets, but in upper case, so it never meets one.
_PUNCTUATION = frozenset(["''", "'", "``", "`", ".", "?", "!", ",", ":", "-", "--", "...", ";", ""])
_PLAIN_CAPTION = re.compile(r"([A-Za-z ,]*+)\.? *")
_PLAIN_WORD = re.compile(r"\s*+(?:([A-Za-z]++(?:-[A-Za-z]++)*+),?[ \n])?")


def tokenize(text: str) -> list[str]:
    """The lower-case tokens of one caption."""
    if plain := _PLAIN_CAPTION.fullmatch(text):  # Nine captions in ten.
        words = plain[1].lower().replace(",", " ").split()
        if not words or (words[-1] not in ABBREVIATIONS and FUSED_WORDS.isdisjoint(words)):
            return words
    return _scan(unicodedata.normalize("NFC", text) + "\n")


def _scan(text: str) -> list[str]:
    shape = shape_of(text)
    tokens = []
    position = 0
    while plain := _PLAIN_WORD.match(shape, position):
        if plain[1] and (word := plain[1].lower()) not in FUSED_WORDS:
            tokens.append(word)
            position = plain.end()
            continue
        position = plain.start(1) if plain[1] else plain.end()
        if position == len(text):
            break
        token, position = _next_token(text, shape, position)
        if token not in _PUNCTUATION:
            tokens.append(token)
    return tokens


def _next_token(text: str, shape: str, start: int) -> tuple[str, int]:
    """The token at `start`, and its end. The rule that sees furthest wins; on a tie, the first."""
    token, end, furthest = "", start + 1, start
    for match, spell in RULES:
        if (found := match(shape, start)) and found.end() > furthest:
            end, furthest = found.end(1), found.end()
            token = spell(text[start:end])
    return token.lower(), end
