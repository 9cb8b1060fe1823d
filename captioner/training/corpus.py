"""The sentences that a run learns from, as tokens."""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

import numpy as np

from captioner.decoding.settings import MAX_WORDS
from captioner.recipes.settings import DataSettings
from captioner.text.codec import WORDS, Codec, WordCodec
from captioner.text.directions import TokenIds
from captioner.text.encoded import EncodedCaptions, SentencesByKey
from captioner.text.languages import tokenizer_for
from captioner.text.lexicon import Lexicon
from extract.base.bulk import collector_paused
from extract.base.progress import counted

logger = logging.getLogger(__name__)

_as_json = json.JSONEncoder(check_circular=False).encode


class Corpus:
    """The training images' captions, and then any groups of sentences that have no image."""

    def __init__(
        self,
        captions: Mapping[str, Sequence[str]],
        groups: Sequence[Sequence[str]],
        settings: DataSettings,
        word_codec: WordCodec,
    ) -> None:
        self.image_keys: list[str] = []
        self.text_keys: list[str] = []
        self.texts: dict[str, Sequence[str]] = {}  # by either kind of key, in that order
        self._max_tokens, self._verbatim = settings.max_words, settings.codec != WORDS
        self._split = tokenizer_for(settings.language) if self._verbatim else word_codec.split
        self._digest = hashlib.sha256(b"[")  # of each image's captions, then of each group
        self._pieces: dict[str, tuple[EncodedCaptions, list[str]]] = {}  # by how they were cut
        named = ((f"<text {len(self.text_keys)}>", group) for group in groups)
        parts = chain(
            self._take(captions.items(), self.image_keys, ", "),
            self._take(named, self.text_keys, "; "),
        )
        total = len(captions) + len(groups)
        # As the metrics count them. The ids point into `distinct_words`.
        self.words, self.distinct_words = EncodedCaptions.of(counted(parts, "Tokenizing", total))
        if wordless := len(captions) - len(self.image_keys):
            logger.warning("%d training image(s) have no words, and are left out", wordless)
        if wordless := len(groups) - len(self.text_keys):
            logger.warning("%d group(s) of --text have no words, and are left out", wordless)

    def digest(self, held_out: Iterable[Sequence[str]]) -> str:
        """Of all that the model can tell apart in it, and of the validation images' captions."""
        digest = self._digest.copy()
        digest.update(f"{json.dumps(sorted(held_out))}]".encode())
        return digest.hexdigest()

    @collector_paused()
    def tokens(self, codec: Codec) -> tuple[EncodedCaptions, list[str]]:
        """The sentences, whole, with ids that point into the distinct tokens beside them."""
        if not self._verbatim:
            return self.words, self.distinct_words
        if (cutting := codec.to_json()) not in self._pieces:
            groups = counted(self.texts.values(), "Cutting captions into subwords")
            self._pieces[cutting] = EncodedCaptions.of([*map(codec.split, g)] for g in groups)
        return self._pieces[cutting]

    def length(self, codec: Codec) -> int:
        """The most tokens that a sentence keeps. Unless it is set, only an outlier has more."""
        lengths = self.tokens(codec)[0].lengths
        usual = np.percentile(lengths, 99, method="lower")
        return self._max_tokens or min(int(lengths[lengths <= 2 * usual].max()), MAX_WORDS)

    def targets(self, codec: Codec) -> EncodedCaptions:
        """What cross-entropy trains on: the codec's ids, trimmed, with rare tokens as `<unk>`."""
        captions, tokens = self.tokens(codec)
        return captions.trimmed(tokens, codec.vocabulary, self.length(codec))

    def references(self, lexicon: Lexicon) -> EncodedCaptions:
        """What rewards compare with: untrimmed, with the end token, and each rare word distinct."""
        return self.words.as_references(self.distinct_words, lexicon.vocabulary)

    def by_key(self, sentences: EncodedCaptions) -> Mapping[str, list[TokenIds]]:
        return SentencesByKey([*self.texts], sentences)

    def _take(
        self, items: Iterable[tuple[str, Sequence[str]]], keys: list[str], separator: str
    ) -> Iterator[list[list[str]]]:
        """The words of each item that gives the model any token, noting it in `keys`."""
        for key, texts in items:
            sentences = [words for words in map(self._split, texts) if words or self._verbatim]
            if sentences:
                read = _as_json(texts if self._verbatim else sentences)
                self._digest.update(f"{read}{separator}".encode())
                self.texts[key] = texts
                keys.append(key)
                yield sentences
