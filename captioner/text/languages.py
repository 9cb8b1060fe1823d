"""How each language's text is split into the tokens that metrics and rewards count."""

import logging
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import regex

from captioner.text.tokenizer import TOKENIZER_VERSION, tokenize
from extract.base.errors import CaptionerError, SettingsError

logger = logging.getLogger(__name__)

ENGLISH = "en"

# ISO 639-1, and the three-letter codes of a few large languages that it lacks.
_CODES = regex.compile(
    "a[abefkmnrsvyz]|b[aegimnors]|c[aehorsuvy]|d[aevz]|e[elnostu]|f[afijory]|g[adlnuv]"
    "|h[aeiortuyz]|i[adegikostu]|j[av]|k[agijklmnorsuvwy]|l[abginotuv]|m[ghiklnrsty]"
    "|n[abdeglnorvy]|o[cjmrs]|p[ailst]|qu|r[mnouw]|s[acdegiklmnoqrstuvw]|t[aeghiklnorstwy]"
    "|u[gkrz]|v[eio]|w[ao]|xh|y[io]|z[ahu]|cmn|fil|yue"
)
_TOKENIZER_OF = {
    ENGLISH: "ptb",
    **dict.fromkeys(["zh", "cmn", "yue", "ja"], "characters"),
    **dict.fromkeys(["th", "lo", "km", "my"], "icu"),
}

_SYMBOL = r"[\p{Sc}%]"
_WORD = regex.compile(
    r"[\p{L}\p{N}](?:[\p{L}\p{M}\p{N}\u200c\u200d]|(?<=\d)[.,](?=\d))*|" + _SYMBOL
)
_CHARACTER = regex.compile(r"[\p{L}\p{N}]\p{M}*|" + _SYMBOL)
_INVISIBLE = regex.compile(r"[\xad\p{Variation_Selector}]")
_SURROGATE = regex.compile(r"\p{Cs}")

_LETTER = regex.compile(r"\p{L}")
_HAN = regex.compile(r"\p{Han}")
_UNSPACED_RUN = regex.compile(
    r"(?:(?=\p{L})[\p{Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
    r"\p{M}*)+"
)
# In Han characters, of which a word has one or two. A letter of the other scripts counts half.
_LONGER_THAN_WORDS = 3
_STRAY_SHARE = 0.05


@dataclass(frozen=True)
class Tokenizer:
    """Scores can be compared only if the name and the version are the same."""

    name: str
    version: int | str
    split: Callable[[str], list[str]] = field(repr=False, compare=False)
    needs_spaces: bool = False

    def __call__(self, text: str) -> list[str]:
        """Lower-case tokens, without punctuation."""
        return self.split(text)


def tokenizer_for(language: str) -> Tokenizer:
    """`language` is a code, such as "de" or "zh-Hant", or the name of a tokenizer."""
    name = language.lower()
    if name not in _TOKENIZERS:
        code = name.replace("_", "-").partition("-")[0]
        if not _CODES.fullmatch(code):
            raise SettingsError(
                f"unknown language {language!r}; give an ISO 639-1 code, such as en, de, zh or "
                f"ja, or a tokenizer: {', '.join(_TOKENIZERS)}"
            )
        name = _TOKENIZER_OF.get(code, "unicode")
    return _TOKENIZERS[name]()


def is_english(language: str) -> bool:
    return tokenizer_for(language).name == "ptb"


def language_record(language: str) -> dict[str, int | str]:
    """What is stored beside a score."""
    found = tokenizer_for(language)
    return {"language": language, "tokenizer": found.name, "tokenizer_version": found.version}


def check_segmented(
    texts: Iterable[str], tokenizer: Tokenizer, source: object, option: str = "--language "
) -> None:
    """Refuse captions without spaces between their words, if `tokenizer` relies on spaces.

    A few strays get a warning. `source` names the captions, and `option` what sets the language.
    """
    if not tokenizer.needs_spaces:
        return
    texts = list(texts)
    if not (found := [text for text in texts if not text.isascii() and _is_unsegmented(text)]):
        return
    fact = (
        f"{source}: {len(found):,} of {len(texts):,} captions have no spaces between their words "
        f"({found[0][:20]!r}), so the {tokenizer.name} tokenizer takes a whole clause for one word"
    )
    if len(found) > _STRAY_SHARE * len(texts):
        raise CaptionerError(f"{fact}; give their language, as in {option}zh, ja or th")
    logger.warning("%s", fact)


def _is_unsegmented(text: str) -> bool:
    """Not so if a segmenter has been over it, or if it only quotes a sign."""
    runs = _UNSPACED_RUN.findall(text)
    joined = "".join(runs)
    letters = len(_LETTER.findall(joined))
    size = (letters + len(_HAN.findall(joined))) / 2
    others = len(_LETTER.findall(text)) - letters
    return bool(runs) and size >= _LONGER_THAN_WORDS * len(runs) and 3 * size > others


def _folded(text: str) -> str:
    """One spelling for full and half widths, for composed accents, and for both cases."""
    lower = unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)).replace("İ", "i").lower()
    return unicodedata.normalize("NFC", lower)


def _unicode_words(text: str) -> list[str]:
    return _WORD.findall(_folded(text))


def _characters(text: str) -> list[str]:
    return _CHARACTER.findall(_folded(text))


def _icu_words(text: str) -> list[str]:
    from icu4py.breakers import WordBreaker

    # Folding comes second: it takes apart a Thai vowel that the dictionary holds whole.
    return _unicode_words(" ".join(WordBreaker(_SURROGATE.sub(" ", text), "und")))


def _icu() -> Tokenizer:
    try:
        import icu4py
    except ImportError:
        raise CaptionerError(
            "the icu tokenizer needs the 'segmenter' extra, or: pip install icu4py; "
            "the characters tokenizer needs nothing"
        ) from None
    return Tokenizer("icu", icu4py.icu_version, _icu_words)  # Its dictionaries change with it.


# Raise a version whenever any text is split differently.
_TOKENIZERS: dict[str, Callable[[], Tokenizer]] = {
    "ptb": lambda: Tokenizer("ptb", TOKENIZER_VERSION, tokenize, needs_spaces=True),
    "unicode": lambda: Tokenizer("unicode", 1, _unicode_words, needs_spaces=True),
    "characters": lambda: Tokenizer("characters", 1, _characters),
    "icu": _icu,
}
