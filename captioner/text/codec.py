"""Between a caption's text and a model's token ids."""

import copy
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import ClassVar, NamedTuple, Self

import regex

from captioner.text.languages import ENGLISH, tokenizer_for
from captioner.text.tokenizer import tokenize
from captioner.text.tokenizer.rules import BRACKETS
from captioner.text.vocabulary import SpecialIds, TokenIds, Vocabulary

WORDS, SUBWORDS = "words", "subwords"
OF_MODEL = "model"  # subwords, as the model's own language model cuts them

_BRACKET_OF = {name: bracket for bracket, name in BRACKETS.items()}
_BRACKET_NAME = re.compile("|".join(_BRACKET_OF))

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
UNSPACED = regex.compile(_UNSPACED)
_WORD_START = regex.compile(rf"\s|{_UNSPACED}|(?<={_UNSPACED}\p{{P}}*)[\p{{L}}\p{{N}}]")
_UNIT = regex.compile(rf"[\w--{_UNSPACED}]+|\S", regex.V1)


def in_units(text: str) -> str:
    """Caseless, with a space around each word and sign, so that `in` finds only whole ones."""
    return " ".join(["", *_UNIT.findall(unicodedata.normalize("NFC", text).casefold()), ""])


class Word(NamedTuple):
    text: str
    tokens: slice  # of the ids that were decoded


class Name(NamedTuple):
    """A thing that is written as one token, whether or not the vocabulary has its words."""

    text: str
    plural: str
    article: str  # what stands before one of them: "a", "an", "a pair of", "the" or nothing
    broader: str = ""  # another name, which is said when this one is unsure
    gloss: str = ""  # what SigLIP reads, if not the text
    prior: float = 0.0  # a logit, by which an everyday word is chosen before a rare one
    preferred: bool = False  # as a user's names are

    @property
    def forms(self) -> tuple[str, str]:
        return self.text, self.plural


class Codec(ABC):
    """Cuts text into tokens, and writes tokens as text. Each token is whole characters."""

    unit: ClassVar[str]  # what its tokens are called
    verbatim: ClassVar[bool]  # it keeps case and punctuation; if not, its tokens are the metrics'
    special: SpecialIds = Vocabulary.special
    vocabulary = Vocabulary(())
    names: Sequence[Name] = ()  # each has two ids past the vocabulary's: singular and plural

    @abstractmethod
    def split(self, text: str) -> list[str]:
        """The tokens of a caption, whether or not the vocabulary has them."""

    @abstractmethod
    def spell(self, token: str) -> str:
        """As it is written, with any space that goes before it."""

    @property
    def writes_words(self) -> bool:
        """Whether each id is one of the words that metrics count."""
        return not (self.verbatim or self.names)

    def with_tokens(self, tokens: Sequence[str]) -> Self:
        codec = copy.copy(self)
        codec.vocabulary = Vocabulary(tokens, self.special)
        return codec

    def with_names(self, names: Sequence[Name]) -> Self:
        codec = copy.copy(self)
        codec.names = names
        return codec

    def spellings(self) -> dict[int, str]:
        """By id, but for the special ones."""
        tokens = self.vocabulary.words
        return dict(zip(self.vocabulary.encode(tokens), map(self.spell, tokens), strict=True))

    def to_json(self) -> str:
        """How it cuts, where a run must keep that."""
        return ""

    def encode(self, text: str) -> list[int]:
        return self.vocabulary.encode(self.split(text))

    def decode(self, ids: Iterable[int]) -> str:
        """The ids are in reading order."""
        return "".join(self._spelt(ids)).lstrip()

    def words(self, ids: Sequence[int]) -> list[Word]:
        """What stands between spaces. In a script that has none, each token is a word."""
        spelt = self._spelt(ids)
        text, position, starts = "".join(spelt), 0, list[int]()
        for index, token in enumerate(spelt):
            if token and (not starts or _WORD_START.match(text, position)):
                starts.append(index)
            position += len(token)
        spans = [slice(*ends) for ends in pairwise([*starts, len(spelt)])]
        # The words of a name share its one token.
        return [Word(word, s) for s in spans for word in "".join(spelt[s]).lstrip().split(" ")]

    def _spelt(self, ids: Iterable[int]) -> list[str]:
        """Each id's text. The article before a name is made to agree with it, and may vanish."""
        spelt: list[str] = []
        for token in ids:
            place, plural = divmod(token - len(self.vocabulary), 2)
            if place < 0:
                spelt += map(self.spell, self.vocabulary.decode([token]))
                continue
            name = self.names[place]
            before = spelt[-1] if spelt else ""
            if before.lower() in (" a", " an"):  # Without its space, it is the end of a word.
                article = "" if plural and name.plural != name.text else name.article
                spelt[-1] = f" {article.capitalize() if before[1] == 'A' else article}".rstrip()
            spelt.append(f" {name.forms[plural]}")
        return spelt


class WordCodec(Codec):
    """The words that the metrics count: lower case, and without punctuation."""

    unit, verbatim = WORDS, False

    def __init__(self, language: str = ENGLISH, keeps_currency: bool = True) -> None:
        """Unless it `keeps_currency`, English spells that as the scorer does: € as $."""
        tokenizer = tokenizer_for(language)
        keeps_currency = keeps_currency and tokenizer.name == "ptb"
        self._split = partial(tokenize, keep_currency=True) if keeps_currency else tokenizer.split
        self._space = "" if tokenizer.name == "characters" else " "

    def split(self, text: str) -> list[str]:
        return self._split(text)

    def spell(self, token: str) -> str:
        return self._space + _BRACKET_NAME.sub(lambda name: _BRACKET_OF[name[0]], token)


class Lexicon:
    """The words that rewards count, whatever pieces a model writes them in."""

    def __init__(self, codec: Codec, words: Sequence[str] = (), language: str = ENGLISH) -> None:
        """`words` are needed only where the codec's own tokens are not words."""
        self.codec, self._language = codec, language
        self.vocabulary = codec.vocabulary if codec.writes_words else Vocabulary(words)

    def as_words(self, sentences: Sequence[TokenIds]) -> Sequence[TokenIds]:
        """From the codec's ids to those of the words that a metric would find in their text."""
        if self.vocabulary is self.codec.vocabulary:
            return sentences
        texts = map(self.codec.decode, sentences)
        return self.vocabulary.encode_apart(map(tokenizer_for(self._language), texts))
