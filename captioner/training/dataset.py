"""The training split as token ids, and its order."""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from captioner.data.caption_files import CaptionedImage, Columns
from captioner.data.dataset import find_features, read_splits, with_split
from captioner.data.features import RecordSource
from captioner.data.glove import read_glove
from captioner.data.graphs.relations import Linker, RelatedStore, RelationsFile
from captioner.data.unpaired import read_unpaired
from captioner.decoding.settings import MAX_WORDS
from captioner.recipes import TrainSettings
from captioner.runs import Run
from captioner.text.codec import CODEC_VERSION, WORDS, Codec, WordCodec
from captioner.text.directions import TokenIds
from captioner.text.encoded import EncodedCaptions, SentencesByKey
from captioner.text.languages import check_segmented, tokenizer_for
from captioner.text.subwords import SubwordCodec
from captioner.text.vocabulary import END, UNKNOWN, Vocabulary
from extract.base.bulk import changes, collector_paused, sorted_pairs
from extract.base.errors import CaptionerError
from extract.base.progress import activity, counted
from extract.store import FeatureStore

logger = logging.getLogger(__name__)

_CROWDED = 100  # captions of one image; the most in a well-known data set is 50
_as_json = json.JSONEncoder(check_circular=False).encode


class TrainingSet:
    """A caption file joined to a store, checked before any training."""

    @collector_paused()
    def __init__(
        self,
        inputs: Mapping[str, Path],
        settings: TrainSettings,
        columns: Columns | None = None,
        codec_version: int = CODEC_VERSION,
    ) -> None:
        self.source, self._settings = inputs["captions"], settings.data
        self.glove = inputs.get("glove")
        self._vectors: dict[str, np.ndarray] | None = None
        with activity(f"Opening {inputs['features'].name}"):
            self.store = FeatureStore(inputs["features"])
        with activity("Dividing the images into splits"):
            splits = read_splits(inputs, settings.data.split_seed, columns=columns, explain=True)
        with activity("Finding each image's features"):
            self.images = images = find_features(
                with_split(splits),
                self.store,
                settings.model.stored_views,
                self.source,
                skip_missing=settings.data.skip_missing,
            )
        self.validation: dict[str, CaptionedImage] = {
            key: image for key, image in images.items() if image.split == "val" and image.captions
        }
        self.listed = len(splits["train"])  # images, before any is dropped
        self.word_codec = WordCodec(self._settings.language, codec_version)
        self._tokenizer = tokenizer_for(self._settings.language)
        used = (image for image in images.values() if image.split != "test")
        self._check_segmented(chain.from_iterable(i.captions for i in used), self.source)
        self._texts: list[Sequence[str]] = []  # by image or group, for subwords to be cut from
        self._pieces: dict[str, tuple[EncodedCaptions, list[str]]] = {}  # by how they were cut
        self.keys: list[str] = []
        self.text_keys: list[str] = []  # of the groups of sentences that have no image
        self._digest = hashlib.sha256(b"[")  # of a JSON list: each image's captions, then the rest
        text = self._tokenized_text(inputs.get("text"), with_split(splits))
        self._captions, self._words = EncodedCaptions.of(chain(self._tokenized(), text))
        held_out = sorted(image.captions for image in self.validation.values())
        self._digest.update(f"{json.dumps(held_out)}]".encode())
        for split, found in {"training": self.keys, "validation": self.validation}.items():
            if not found:
                raise CaptionerError(f"{self.source}: no captioned image is left for {split}")
        self._related: RelatedStore | None = None
        self.relations = {}
        if path := inputs.get("relations"):
            self.relations = RelationsFile(path).of_stored(
                self.store, [*self.keys, *self.validation]
            )

    def records(self, run: Run) -> RecordSource[str]:
        """The store, with the relations if there are any."""
        if self.relations and not self._related:
            linker = Linker(run.record.inputs["relations"], run.record.labels["predicates"])
            view = run.settings.model.view_names[0]
            self._related = RelatedStore(self.store, view, self.relations, linker)
        return self._related or self.store

    def digest(self) -> str:
        """Of the training and validation captions, as read."""
        return self._digest.hexdigest()

    def crowding(self) -> str | None:
        """What to say of an image with so many captions that a step may not fit in memory."""
        counts = self._captions.counts[: len(self.keys)]
        if counts.max() <= _CROWDED:
            return None
        return (
            f"{self.keys[counts.argmax()]} has {counts.max():,} captions in {self.source}, and "
            "one step takes all of an image's at once"
        )

    def texts(self) -> Iterator[str]:
        """Every sentence that subwords are learned from."""
        return chain.from_iterable(self._texts)

    @collector_paused()
    def tokens(self, codec: Codec) -> tuple[EncodedCaptions, list[str]]:
        """The sentences, whole, with ids that point into the distinct tokens beside them."""
        if not isinstance(codec, SubwordCodec):
            return self._captions, self._words
        if (cutting := codec.to_json()) not in self._pieces:
            groups = counted(self._texts, "Cutting captions into subwords")
            self._pieces[cutting] = EncodedCaptions.of([*map(codec.split, g)] for g in groups)
        return self._pieces[cutting]

    def length(self, codec: Codec) -> int:
        """The most tokens that a sentence keeps. Unless it is set, only an outlier has more."""
        lengths = self.tokens(codec)[0].lengths
        usual = np.percentile(lengths, 99, method="lower")
        return self._settings.max_words or min(int(lengths[lengths <= 2 * usual].max()), MAX_WORDS)

    def lexicon(self, codec: Codec) -> Vocabulary:
        """The words that rewards count; see `Run.lexicon`."""
        return codec.vocabulary if isinstance(codec, WordCodec) else Vocabulary(self._words)

    def word_vectors(self, vocabulary: Vocabulary) -> dict[str, np.ndarray]:
        """The file is streamed once: a new run keeps just the words that were found."""
        assert self.glove
        if self._vectors is None:
            with activity(f"Reading {self.glove.name}"):
                self._vectors = read_glove(self.glove, vocabulary.words)
        if not self._vectors:
            raise CaptionerError(f"{self.glove}: has none of the captions' words")
        return self._vectors

    def sentences(self, codec: Codec) -> Mapping[str, list[TokenIds]]:
        """What cross-entropy trains on: trimmed, with rare words as `<unk>`."""
        return SentencesByKey(self.keys + self.text_keys, self._trimmed(codec))

    def token_counts(self, codec: Codec) -> np.ndarray:
        """[vocabulary]: how often each token is a target of cross-entropy."""
        captions = self._trimmed(codec)
        counts = np.bincount(captions.tokens, minlength=len(codec.vocabulary))
        counts[END] += len(captions.lengths)
        return counts

    def image_shares(self, codec: Codec) -> np.ndarray:
        """[vocabulary]: the share of the training images that have each token in a caption."""
        captions, size, images = self._trimmed(codec), len(codec.vocabulary), len(self.keys)
        owners = np.arange(captions.images).repeat(captions.counts).repeat(captions.lengths)
        ours = owners < images
        owners, tokens = sorted_pairs(owners[ours], captions.tokens[ours], size)
        return np.bincount(tokens[changes(owners) | changes(tokens)], minlength=size) / images

    def validation_sentences(self, codec: Codec) -> Mapping[str, list[TokenIds]]:
        """In the form of `sentences`."""
        most = self.length(codec)
        return {
            key: [tuple(codec.encode(caption)[:most] or [UNKNOWN]) for caption in image.captions]
            for key, image in self.validation.items()
        }

    def references(self, vocabulary: Vocabulary) -> Mapping[str, list[TokenIds]]:
        """What rewards compare with: untrimmed, with the end token, and each rare word distinct."""
        references = self._captions.as_references(self._words, vocabulary)
        return SentencesByKey(self.keys + self.text_keys, references)

    def document_frequencies(self, vocabulary: Vocabulary) -> EncodedCaptions:
        """The references of the images alone, in the form that counts their n-grams."""
        references = self._captions.as_references(self._words, vocabulary)
        counts = references.counts[: len(self.keys)]
        lengths = references.lengths[: counts.sum()]
        return EncodedCaptions(references.tokens[: lengths.sum()], lengths, counts)

    def epoch_length(self, text_ratio: float) -> int:
        """Every image, and this many groups of sentences for each, but none twice."""
        return len(self.keys) + min(round(text_ratio * len(self.keys)), len(self.text_keys))

    def epoch_keys(self, text_ratio: float, seed: list[int], epoch: int) -> list[str]:
        """Each epoch takes up the text where the last one left it."""
        count = self.epoch_length(text_ratio) - len(self.keys)
        order = np.random.default_rng(seed).permutation(len(self.text_keys))
        taken = np.roll(order, -epoch * count)[:count]
        return self.keys + [self.text_keys[number] for number in taken]

    def _tokenized(self) -> Iterator[list[list[str]]]:
        """Each training image's words, noted in `keys` and the digest as they pass."""
        # Sorted by name, so that the order of the file's rows does not change a run.
        train = sorted((i.name, key) for key, i in self.images.items() if i.split == "train")
        for _, key in counted(train, "Splitting captions into words"):
            if sentences := self._take(self.images[key].captions, ", "):
                self.keys.append(key)
                yield sentences
        if wordless := len(train) - len(self.keys):
            logger.warning("%s: %d training image(s) have no words", self.source, wordless)

    def _tokenized_text(
        self, path: Path | None, images: Iterable[CaptionedImage]
    ) -> Iterator[list[list[str]]]:
        """The same for each group of sentences in `path`."""
        if path is None:
            return
        groups = sorted(read_unpaired(path, images))
        self._check_segmented(chain.from_iterable(groups), path)
        for group in counted(groups, f"Splitting {path.name} into words"):
            if sentences := self._take(group, "; "):
                self.text_keys.append(f"<text {len(self.text_keys)}>")
                yield sentences
        if not self.text_keys:
            raise CaptionerError(f"{path}: its sentences have no words")
        if wordless := len(groups) - len(self.text_keys):
            logger.warning("%s: %d group(s) of sentences have no words", path, wordless)

    def _take(self, texts: Sequence[str], separator: str) -> list[list[str]]:
        """The words of each text that gives the model any token. The digest notes what it reads."""
        if self._settings.codec == WORDS:
            read: Sequence[object]
            read = sentences = [*filter(None, map(self.word_codec.split, texts))]
        else:
            read, sentences = texts, [*map(self._tokenizer, texts)]
            self._texts += [texts] if texts else []
        if sentences:
            self._digest.update(f"{_as_json(read)}{separator}".encode())
        return sentences

    def _check_segmented(self, texts: Iterable[str], source: Path) -> None:
        check_segmented(texts, self._tokenizer, source, "--set data.language=")

    def _trimmed(self, codec: Codec) -> EncodedCaptions:
        captions, tokens = self.tokens(codec)
        return captions.trimmed(tokens, codec.vocabulary, self.length(codec))


def epoch_batches(keys: list[str], batch_size: int, seed: list[int]) -> list[list[str]]:
    """Every image once. The seed alone fixes the order, so resuming needs no saved sampler."""
    order = [keys[index] for index in np.random.default_rng(seed).permutation(len(keys))]
    return [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
