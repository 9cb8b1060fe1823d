"""The official scorer's tokenizer, without Java: Stanford's PTB rules, then a punctuation filter.

Training and scoring share it, so a model learns the very words that it is scored on.
"""

import re
import unicodedata

from captioner.text.tokenizer.classes import ABBREVIATIONS, FUSED_WORDS, shape_of
from captioner.text.tokenizer.rules import RULES

# Runs and stored frequencies record this. Raise it whenever any text is split differently.
TOKENIZER_VERSION = 1

# The official filter also lists brackets, but in upper case, so it never meets one.
_PUNCTUATION = frozenset(["''", "'", "``", "`", ".", "?", "!", ",", ":", "-", "--", "...", ";", ""])

# Two short cuts past the rules: nine captions in ten are plain, and so is most of the tenth.
_PLAIN_CAPTION = re.compile(r"([A-Za-z ,]*+)\.? *")
_PLAIN_RUN = re.compile(
    r"\s*+((?:[A-Za-z]++(?:-[A-Za-z]++)*+,?\s++){,50}+(?:[A-Za-z]*+(?=\.\s*\Z))?)(?:\.\s*\Z)?"
)


def tokenize(text: str, keep_currency: bool = False) -> list[str]:
    """The lower-case tokens of one caption.

    Without `keep_currency`, currency signs are respelt (€ as $, £ as #) or dropped, as officially.
    """
    if (plain := _PLAIN_CAPTION.fullmatch(text)) and (words := _plain_words(plain[1])):
        return words
    return _scan(unicodedata.normalize("NFC", text) + "\n", keep_currency)


def _plain_words(text: str) -> list[str] | None:
    """The words of plain text, or None if one of them may need a rule."""
    words = text.lower().replace(",", " ").split()
    if not FUSED_WORDS.isdisjoint(words):
        return None
    return None if text[-1:].isalpha() and words[-1] in ABBREVIATIONS else words


def _scan(text: str, keep_currency: bool) -> list[str]:
    shape = shape_of(text)
    tokens = []
    position = 0
    while position < len(text):
        plain = _PLAIN_RUN.match(shape, position)
        assert plain  # It can be empty.
        if plain.end() > position and (words := _plain_words(plain[1])) is not None:
            tokens += words
            position = plain.end()
        else:
            start = plain.start(1)
            token, position = _next_token(text, shape, start)
            if keep_currency and position == start + 1 <= len(text):
                token = text[start] if unicodedata.category(text[start]) == "Sc" else token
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
