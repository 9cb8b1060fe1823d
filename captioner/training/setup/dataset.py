"""A caption file joined to a store, divided so that nothing held out is trained on."""

import hashlib
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from captioner.data.caption_files import CaptionedImage
from captioner.data.glove import read_glove
from captioner.data.matching import find_features
from captioner.data.splits import Listing, Overlaps, tag
from captioner.data.unpaired import Group, read_unpaired
from captioner.recipes import OWN
from captioner.runs import Run
from captioner.runs.images import Fingerprint, RunImages, sentence_digest
from captioner.text.languages import check_segmented, is_english, tokenizer_for
from captioner.training.corpus import Corpus
from captioner.training.rehearsal import KEY, SHOWN, Rehearsal
from captioner.training.setup.agreement import without_worst
from captioner.training.setup.request import Request
from captioner.training.setup.side_inputs import SideInputs
from extract.base.bulk import collector_paused
from extract.base.errors import CaptionerError, examples
from extract.base.progress import activity
from extract.store import FeatureStore

logger = logging.getLogger(__name__)

_KNOWN, _SENTENCE = 1 / 3, 4  # the share of the words; the words in a caption


class TrainingSet:
    @collector_paused()
    def __init__(self, request: Request) -> None:
        inputs, data = request.inputs, request.settings.data
        views, self.source = request.settings.model.stored_views, inputs["captions"]
        with activity(f"Opening {inputs['features'].name}"):
            self.store = store = FeatureStore(inputs["features"])
        with activity("Finding each image's features"):
            listing = Listing(inputs, request.columns)
            found = find_features(
                listing.images, store, views, self.source, skip_missing=data.skip_missing
            )
        with activity("Identifying the images"):
            by_view = [store.digests(found, view) for view in views]
            self._pictures = {key: tuple(by[key] for by in by_view) for key in found}  # as read
            self._contents = store.digests(found) if len(store.views) > 1 else by_view[0]
        base = None if request.begun else request.base
        self._inherited = RunImages.read(base.path) if base else RunImages()
        self.overlaps = request.begun.overlaps if request.begun else self._find_overlaps(found)
        splits = listing.divide(data.split_seed, self.overlaps, data.min_to_split)

        keys = {(image.name, image.location): key for key, image in found.items()}
        train, val = (
            {key: i for i in splits[split] if (key := keys.get((i.name, i.location)))}
            for split in ("train", "val")
        )
        self.listed, self.stored = len(splits["train"]), len(train)  # training images
        self.validation = {key: image for key, image in val.items() if image.captions}
        # Sorted by name, so that the order of the file's rows does not change a run.
        captions = {key: train[key].captions for key in sorted(train, key=lambda k: train[k].name)}
        if data.drop_worst:
            captions = without_worst(captions, store, views, data.drop_worst)
            self.listed, self.stored = self.listed - len(train) + len(captions), len(captions)
        groups = _read_text(request, listing, splits["train"]) if "text" in inputs else []
        tokenizer, used = tokenizer_for(data.language), (*train.values(), *val.values())
        for name, texts in {"captions": [i.captions for i in used], "text": groups}.items():
            check_segmented(chain(*texts), tokenizer, inputs.get(name), "--set data.language=")
        self.corpus = Corpus(captions, groups, data, request.keeps_currency)
        self.keys = self.corpus.image_keys
        self.holds_out = bool(splits["val"]) or self.listed >= data.min_to_split
        if not self.holds_out:
            self.validation = {key: train[key] for key in self.keys}
        if not (self.keys and self.validation):
            lacking = "validation" if self.keys else "training"
            cause = " that the run of --init has not trained on" * bool(self.overlaps.used)
            raise CaptionerError(f"{self.source}: no captioned image{cause} is left for {lacking}")
        if groups and not self.corpus.text_keys:
            raise CaptionerError(f"{inputs['text']}: its sentences have no words")
        self.side_inputs = SideInputs(inputs, store, views[0], self.keys, [*self.validation])
        self.glove = inputs.get("glove")
        self._vectors: dict[str, np.ndarray] = {}
        self.is_foreign = bool(base and self._is_foreign_to(base, data.language))
        self.rehearsal = Rehearsal.read(request.out) if request.begun else self._rehearsal(request)
        numbers = range(SHOWN, self.rehearsal.inherited)
        self.corpus.rehearsed = {f"{KEY}{n}": self.rehearsal.captions[n] for n in numbers}

    def word_vectors(self, words: Sequence[str]) -> dict[str, np.ndarray]:
        """Any of --glove. It is streamed once: a new run keeps just the words that were found."""
        if self.glove and not self._vectors:
            with activity(f"Reading {self.glove.name}"):
                self._vectors = read_glove(self.glove, words)
            if not self._vectors:
                raise CaptionerError(f"{self.glove}: has none of the captions' words")
        return self._vectors

    def features_digest(self) -> str:
        """Of the training images in their order, and of the validation images."""
        train, val = ([self._pictures[k] for k in keys] for keys in (self.keys, self.validation))
        return hashlib.sha256(ascii([train, sorted(val)]).encode()).hexdigest()

    @collector_paused()
    def seen(self) -> RunImages:
        """What a new run will have trained and validated on, its parent's share included."""
        texts, contents = self.corpus.texts, self._contents
        train = [Fingerprint.of(key, contents[key], texts[key]) for key in sorted(self.keys)]
        val = [Fingerprint.of(k, contents[k], i.captions) for k, i in self.validation.items()]
        text = [sentence_digest(text) for key in self.corpus.text_keys for text in texts[key]]
        train, val = ([image.nameless() for image in split] for split in (train, val))
        return self._inherited | RunImages(train, val if self.holds_out else [], text)

    def is_within(self, seen: RunImages) -> bool:
        """Whether every training and validation picture is among those."""
        known = {image.content for image in (*seen.train, *seen.val)}
        keys = (*self.keys, *self.validation)
        return all(known & {self._contents[key], *self._pictures[key]} for key in keys)

    def _is_foreign_to(self, base: Run, language: str) -> bool:
        """Whether the captions are in another language: by name, or as sentences of other words."""
        known = {spelt.strip().lower() for spelt in base.codec.spellings().values()}
        words, theirs = self.corpus.words, base.settings.data.language
        share = np.isin(self.corpus.distinct_words, [*known])[words.tokens].mean()
        is_same = language == theirs or (is_english(language) and is_english(theirs))
        return not is_same or (share < _KNOWN and words.lengths.mean() >= _SENTENCE)

    def _rehearsal(self, request: Request) -> Rehearsal:
        """What a new run keeps: pictures of its own, after any of --init that it is to rehearse."""
        settings, may_take_over = request.settings, "xe.rehearsal" not in request.recipe.named
        if request.recipe.size != OWN and not settings.xe.rehearsal:
            return Rehearsal()
        captions = {key: self.corpus.texts[key] for key in self.keys}
        own = Rehearsal.of(self.store, settings.model.stored_views, captions)
        if self.is_foreign and may_take_over:
            logger.info("the captions are in another language, which takes over")
        elif request.base and settings.xe.rehearsal:
            return own.after(Rehearsal.read(request.base.path), may_take_over)
        return own

    def _find_overlaps(self, images: dict[str, CaptionedImage]) -> Overlaps:
        pictures = self._pictures
        repeated = (picture for picture, count in Counter(pictures.values()).items() if count > 1)
        numbers = {picture: number for number, picture in enumerate(repeated)}
        copies = {tag(images[k]): numbers[p] for k, p in pictures.items() if p in numbers}
        parent, used, spent = self._inherited, {}, []
        for key, image in images.items() if parent.train else ():
            known = Fingerprint.of(key, self._contents[key], image.captions)
            if use := parent.use_of(known, image.captions):
                used[tag(image)] = use
                spent += [key] * (image.split == "test")
        if spent:
            logger.warning(
                "the run of --init has seen %d of the test images (%s), so `evaluate` will refuse "
                "that split",
                *(len(spent), examples(spent)),
            )
        return Overlaps(copies, used)


def _read_text(request: Request, listing: Listing, train: list[CaptionedImage]) -> list[Group]:
    """Every image that is not trained on counts as held out: a dropped copy of one, too."""
    names = {image.name for image in train}
    images = (i if i.name in names else replace(i, split="test") for i in listing.images)
    return sorted(read_unpaired(request.inputs["text"], images, request.columns))
