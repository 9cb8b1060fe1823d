"""Writing the folder of a new run."""

import json
import logging
import math
from dataclasses import replace

from captioner.recipes import TrainSettings
from captioner.runs import RunRecord
from captioner.runs.folder import (
    FREQUENCIES_NAME,
    OVERLAPS,
    OVERLAPS_NAME,
    SUBWORDS_NAME,
    VOCABULARY_NAME,
)
from captioner.runs.record import RECORD_NAME
from captioner.text.codec import Codec
from captioner.text.lexicon import Lexicon
from captioner.training.corpus import Corpus
from captioner.training.schedules import Epochs
from captioner.training.setup.coverage import report_coverage
from captioner.training.setup.dataset import TrainingSet
from captioner.training.setup.new_codec import new_codec
from captioner.training.setup.request import Request
from captioner.training.setup.warm_start import check_base
from extract.base.bulk import collector_paused
from extract.base.errors import SettingsError
from extract.base.files import atomic_write
from extract.base.progress import activity
from extract.base.settings import with_changes

logger = logging.getLogger(__name__)

_MOST_FITTED_EPOCHS = 100


def create_run(request: Request, record: RunRecord[TrainSettings], dataset: TrainingSet) -> None:
    """`run.json` comes last: a folder without it is not yet a run."""
    out, base, corpus = request.out, request.base, dataset.corpus
    (out / RECORD_NAME).unlink(missing_ok=True)
    if base:
        check_base(base, record)
    codec = new_codec(dataset, record.settings, base)
    if base and codec.vocabulary.words == base.vocabulary.words:
        changed = record.settings.xe.word_prior != base.settings.xe.word_prior
        if changed and "xe.word_prior" in request.recipe.named:
            raise SettingsError(
                f"xe.word_prior would be ignored: {base.path} has weights for every token; drop it"
            )
    report_coverage(dataset, codec, record.settings, may_stop=True)
    labels, sources = dataset.side_inputs.prepare(out, request.recipe, codec, corpus.texts)
    dataset.seen().write(out)
    overlaps = {"copies": dataset.overlaps.copies, "used": dataset.overlaps.used}
    (out / OVERLAPS_NAME).unlink(missing_ok=True)
    if any(overlaps.values()):
        OVERLAPS.write(out / OVERLAPS_NAME, overlaps, indent=None)
    for name, text in _codec_files(codec, corpus).items():
        with atomic_write(out / name) as file:
            file.write(text.encode())
    vectors = dataset.word_vectors(codec.vocabulary.words)
    replace(
        record,
        settings=_fitted(request, corpus, codec),
        word_vectors=base.record.word_vectors if base else len(next(iter(vectors.values()), ())),
        labels=labels | (base.record.labels if base else {}),
        sources=record.sources | sources,
    ).write(out)


@collector_paused()
def _codec_files(codec: Codec, corpus: Corpus) -> dict[str, str]:
    """The n-grams' frequencies are of the images' captions alone, in the lexicon's ids."""
    lexicon, images = Lexicon(codec, corpus.distinct_words), len(corpus.image_keys)
    with activity("Counting the captions' n-grams"):
        references = corpus.references(lexicon).first(images)
        frequencies = {"images": images, "ngrams": sorted(references.frequencies())}
    compact = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
    files = {VOCABULARY_NAME: compact(codec.vocabulary.words)}
    if cutting := codec.to_json():
        frequencies["words"], files[SUBWORDS_NAME] = corpus.distinct_words, cutting
    return files | {FREQUENCIES_NAME: compact(frequencies)}


def _fitted(request: Request, corpus: Corpus, codec: Codec) -> TrainSettings:
    """With those settings filled in that were left to the captions."""
    xe = request.settings.xe
    epochs = min(math.ceil(xe.min_steps / Epochs(corpus, xe).steps), _MOST_FITTED_EPOCHS)
    fitted = {"decode.max_words": corpus.length(codec), "xe.epochs": max(xe.epochs, epochs)}
    if changes := {key: fitted[key] for key in request.to_fit}:
        logger.info("to suit the captions, %s", ", ".join(f"{k}={v}" for k, v in changes.items()))
    return with_changes(request.settings, changes)
