"""A reversible codec: a caption is its pieces, joined.

A tokenizer only says where to cut, and the pieces are taken from the caption itself. So even one
that folds case loses nothing, and one that works on bytes cannot break a character in two.
"""

import functools
import json
import re
from collections.abc import Iterable
from itertools import chain, pairwise
from pathlib import Path

import regex
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

from captioner.text.codec import SUBWORDS, UNSPACED, Codec
from extract.base.errors import CaptionerError
from extract.base.text_files import read_text

_SPACED = re.compile(r"\s+\S+")
_GRAPHEME = regex.compile(r"\X")
# What a learned piece stays within: a Han character, other letters, digits, or one sign.
_UNIT = r"\s*(?:\p{Han}|[\p{L}\p{M}&&\P{Han}]+|\p{N}+|\S)"
# Where no word is too rare to be one piece, it keeps the signs before it and within it. So no piece
# is part of a word, and no model can join two into a non-word.
_LETTERS = rf"[\p{{L}}\p{{M}}\p{{N}}&&[^{UNSPACED.pattern}]]+"
_SIGNS = r"[\p{P}\p{S}]+"
_WORD = rf"\s*(?:(?:(?<!\S){_SIGNS})?{_LETTERS}(?:{_SIGNS}{_LETTERS})*|\S)"
_UNSEEN = "<unk>"
_SURROGATE = re.compile(r"[\ud800-\udfff]")  # half an emoji, as JSON can hold


class SubwordCodec(Codec):
    unit, verbatim = SUBWORDS, True

    def __init__(self, tokenizer: Tokenizer, source: object = "the subwords") -> None:
        self._tokenizer, self._source = tokenizer, source
        tokenizer.no_padding()
        tokenizer.no_truncation()
        if isinstance(tokenizer.model, models.BPE):
            tokenizer.model.dropout = None  # A resumed run must cut as it did.
        self._pieces = functools.cache(self._cut)

    @classmethod
    def learn(
        cls, texts: Iterable[str], size: int, min_count: int, whole: Iterable[str] = ()
    ) -> "SubwordCodec":
        """Byte-pair encoding (Sennrich et al. 2016) on characters, up to `size` pieces.

        A word in `whole`, spelt with its space, is never cut, however rare it is.
        """
        tokenizer = Tokenizer(models.BPE(unk_token=_UNSEEN))
        unit = Regex(_UNIT if min_count > 1 else _WORD)
        tokenizer.pre_tokenizer = pre_tokenizers.Split(unit, "isolated")
        trainer = trainers.BpeTrainer(
            vocab_size=size, min_frequency=min_count, special_tokens=[_UNSEEN], show_progress=False
        )
        tokenizer.train_from_iterator(map(_spaced, texts), trainer)
        stored = json.loads(tokenizer.to_str())
        known = stored["model"]["vocab"]
        for word in whole:
            known.setdefault(word, len(known))
        stored["model"]["ignore_merges"] = True
        return cls(Tokenizer.from_str(json.dumps(stored)))

    @classmethod
    def read(cls, path: Path) -> "SubwordCodec":
        text = read_text(path)
        try:
            return cls(Tokenizer.from_str(text), path)
        except Exception as error:  # The library raises nothing narrower.
            raise CaptionerError(
                f"{path}: not a tokenizer.json of the `tokenizers` library ({error})"
            ) from error

    def to_json(self) -> str:
        return self._tokenizer.to_str()

    def split(self, text: str) -> list[str]:
        return [*chain.from_iterable(map(self._pieces, _SPACED.findall(_spaced(text))))]

    def spell(self, token: str) -> str:
        return token

    def _cut(self, word: str) -> list[str]:
        """The spaces before a word stay with its first piece, so that no piece is blank."""
        try:
            offsets = self._tokenizer.encode(word, add_special_tokens=False).offsets
        except Exception as error:
            raise CaptionerError(f"{self._source}: cannot cut {word[:40]!r} ({error})") from error
        graphemes = _GRAPHEME.finditer(word, len(word) - len(word.lstrip()))
        cuts = {start for start, _ in offsets} & {found.end() for found in graphemes}
        return [word[start:end] for start, end in pairwise(sorted({0, *cuts, len(word)}))]


def _spaced(text: str) -> str:
    """So that a caption's first word is cut like any other."""
    return " " + _SURROGATE.sub("\ufffd", text.strip())
