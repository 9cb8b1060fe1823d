"""The sentences that a run learns from, as tokens."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain

import numpy as np

from captioner.decoding.settings import MAX_WORDS
from captioner.names.best import BestNames
from captioner.recipes.settings import DataSettings
from captioner.text.codec import WORDS, Codec, Lexicon, WordCodec
from captioner.text.encoded import EncodedCaptions, SentencesByKey
from captioner.text.languages import tokenizer_for
from captioner.text.vocabulary import TokenIds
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
        keeps_currency: bool = True,
    ) -> None:
        self.image_keys: list[str] = []
        self.text_keys: list[str] = []
        self.texts: dict[str, Sequence[str]] = {}  # by either kind of key, in that order
        self.rehearsed: dict[str, list[str]] = {}  # by key: captions that the run of --init keeps
        self._settings, self.word_codec = settings, WordCodec(settings.language, keeps_currency)
        self._digest = hashlib.sha256(b"[")  # of each image's captions, then of each group
        self._subwords: tuple[EncodedCaptions, list[str]] | None = None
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
        """Of the sentences as read, and of the validation images' captions."""
        digest = self._digest.copy()
        digest.update(f"{json.dumps(sorted(held_out))}]".encode())
        return digest.hexdigest()

    @collector_paused()
    def tokens(self, codec: Codec) -> tuple[EncodedCaptions, list[str]]:
        """The sentences, whole, with ids that point into the distinct tokens beside them.

        A run cuts in one way, whatever its vocabulary comes to be, so they are cut once.
        """
        if not codec.verbatim:
            return self.words, self.distinct_words
        if not self._subwords:
            groups = counted(self.texts.values(), "Cutting captions into subwords")
            self._subwords = EncodedCaptions.of([*map(codec.split, group)] for group in groups)
        return self._subwords

    def length(self, codec: Codec) -> int:
        """The most tokens that a sentence keeps. Unless it is set, only an outlier has more."""
        lengths = self.tokens(codec)[0].lengths
        usual = np.percentile(lengths, 99, method="lower")
        return self._settings.max_words or min(int(lengths[lengths <= 2 * usual].max()), MAX_WORDS)

    def targets(self, codec: Codec) -> EncodedCaptions:
        """What cross-entropy trains on: the codec's ids, trimmed, with rare tokens as `<unk>`."""
        captions, tokens = self.tokens(codec)
        return captions.trimmed(tokens, codec.vocabulary, self.length(codec))

    def named_targets(self, codec: Codec) -> Callable[[str, BestNames], list[TokenIds]]:
        """`targets`, for a key and its names. A name is found even where its words are too rare."""
        captions, tokens = self.tokens(codec)
        sentences, most = self.by_key(captions), self.length(codec)
        return lambda key, names: (
            [names.find_in(codec.split(text), codec) for text in self.rehearsed.get(key, ())]
            or [names.find_in([tokens[n] for n in ids], codec)[:most] for ids in sentences[key]]
        )

    def new_ids(self, codec: Codec) -> list[int]:
        """Of the captions' tokens, all but the plain words that are rehearsed as well."""
        old = {*chain(*map(codec.split, chain(*self.rehearsed.values())))}
        new = (token for token in self.tokens(codec)[1] if not (token in old and token.islower()))
        return sorted({*codec.vocabulary.encode(new)})

    def references(self, lexicon: Lexicon) -> EncodedCaptions:
        """What rewards compare with: untrimmed, with the end token, and each rare word distinct."""
        return self.words.as_references(self.distinct_words, lexicon.vocabulary)

    def by_key(self, sentences: EncodedCaptions) -> Mapping[str, list[TokenIds]]:
        return SentencesByKey([*self.texts], sentences)

    def _take(
        self, items: Iterable[tuple[str, Sequence[str]]], keys: list[str], separator: str
    ) -> Iterator[list[list[str]]]:
        """The words of each item that gives the model any token, noting it in `keys`."""
        verbatim = self._settings.codec != WORDS
        split = tokenizer_for(self._settings.language) if verbatim else self.word_codec.split
        for key, texts in items:
            sentences = [*map(split, texts)] if verbatim else [*filter(None, map(split, texts))]
            if sentences:
                read = texts if verbatim else sentences  # all that the model can tell apart
                self._digest.update(f"{_as_json(read)}{separator}".encode())
                self.texts[key] = texts
                keys.append(key)
                yield sentences
