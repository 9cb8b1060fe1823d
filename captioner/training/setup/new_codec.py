"""The codec of a new run: from its captions, and from the run that it starts from."""

import logging
from itertools import chain
from pathlib import Path

import numpy as np

from captioner.recipes.settings import DataSettings, TrainSettings
from captioner.runs import Run
from captioner.text.codec import SUBWORDS, WORDS, Codec
from captioner.text.subwords import SubwordCodec
from captioner.training.setup.dataset import TrainingSet
from extract.base.errors import CaptionerError
from extract.base.progress import activity

logger = logging.getLogger(__name__)


def new_codec(dataset: TrainingSet, settings: TrainSettings, base: Run | None) -> Codec:
    """It extends the vocabulary of `base`, unless one has words and the other subwords."""
    data, corpus = settings.data, dataset.corpus
    if base and not settings.xe.epochs:  # Nothing would teach the model a new token.
        return base.codec
    if data.codec == WORDS:
        codec: Codec = corpus.word_codec
        least, barred = data.min_word_count, {"<end>", "<unk>"}
    else:  # A piece is kept however rare it is, or some caption could not be written.
        codec, least, barred = _subwords(dataset, data, base), 1, set()
    captions, tokens = corpus.tokens(codec)
    counts = dict(zip(tokens, np.bincount(captions.tokens).tolist(), strict=True))
    found = [token for token in counts if counts[token] >= least and token not in barred]
    found.sort(key=lambda token: (-counts[token], token))
    if base and base.codec.unit == codec.unit:
        found = [*dict.fromkeys([*base.vocabulary.words, *found])]
    if not found:
        raise CaptionerError(
            f"{dataset.source}: no word occurs {data.min_word_count} times; "
            "lower data.min_word_count, or use --size own"
        )
    if vectors := dataset.word_vectors(found):
        if lost := len(found) - len(vectors):
            logger.info("%s lacks %d words, which leave the vocabulary", dataset.glove, lost)
        found = [word for word in found if word in vectors]
    return codec.with_tokens(found)


def _subwords(dataset: TrainingSet, data: DataSettings, base: Run | None) -> Codec:
    if data.codec != SUBWORDS:
        path = Path(data.codec).expanduser()
        inherited = base is not None and base.settings.data.codec == data.codec
        return base.codec if base and inherited and not path.exists() else SubwordCodec.read(path)
    # What the other run can write already stays one piece, and so keeps its weights.
    known = [*base.codec.spellings().values()] if base else []
    known += [token.title() for token in known]
    with activity("Learning subwords"):
        texts = chain.from_iterable(dataset.corpus.texts.values())
        return SubwordCodec.learn(texts, data.subwords, data.min_word_count, known)
