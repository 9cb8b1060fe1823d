"""A run's tokens: which ones a new run gets, and how much of the captions they cover."""

import logging
from itertools import chain
from pathlib import Path

import numpy as np

from captioner.names.lists import NameList, bundled_names
from captioner.recipes.settings import TrainSettings
from captioner.runs import Run, RunFolder, RunRecord
from captioner.runs.folder import DEFAULT_RUN, FOLDERS
from captioner.text.codec import OF_MODEL, SUBWORDS, WORDS, Codec
from captioner.text.subwords import SubwordCodec
from captioner.training.setup.dataset import TrainingSet
from extract.base.errors import CaptionerError
from extract.base.progress import activity
from extract.networks.pretrained import Pretrained

logger = logging.getLogger(__name__)

# The shares past which it warns.
_MANY_UNKNOWN, _MANY_TRIMMED, _MANY_DROPPED = 0.05, 0.1, 0.05
_CROWDED = 100  # captions of one image; the most in a well-known data set is 50


def new_codec(dataset: TrainingSet, settings: TrainSettings, base: Run | None) -> Codec:
    """It extends the vocabulary of `base`, but subwords become no words, nor another language's."""
    data, corpus = settings.data, dataset.corpus
    if base and not settings.xe.epochs:  # Nothing would teach the model a new token.
        return base.codec
    if data.codec == WORDS:
        codec: Codec = corpus.word_codec
        least, barred = data.min_word_count, {"<end>", "<unk>"}
    else:  # A piece is kept however rare it is, or some caption could not be written.
        codec, least, barred = _subwords(dataset, settings, base), 1, set()
    captions, tokens = corpus.tokens(codec)
    counts = dict(zip(tokens, np.bincount(captions.tokens).tolist(), strict=True))
    found = [token for token in counts if counts[token] >= least and token not in barred]
    found.sort(key=lambda token: (-counts[token], token))
    if base and base.codec.unit == codec.unit:
        found = [*base.vocabulary.words, *found]
    elif base and data.codec == SUBWORDS and (corpus.rehearsed or not dataset.is_foreign):
        found = [*base.codec.spellings().values(), *found]
    # A name that the vocabulary lacks stays a name: as a word, it would be its own stand-in.
    again, known = chain(*map(codec.split, chain(*corpus.rehearsed.values()))), {*found}
    found += (token for token in again if not settings.model.names or token.lower() in known)
    found = [*dict.fromkeys(found)]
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


def first_names(record: RunRecord[TrainSettings], base: Run | None) -> NameList | None:
    """The list of `base`, or else the bundled one, whose vectors `everyday` has for its SigLIP."""
    if not (view := record.views.get(record.settings.model.names)):
        return None
    for run in filter(None, [base, RunFolder(FOLDERS[DEFAULT_RUN])]):
        theirs = run.stored.views.get(run.stored.settings["model"]["names"])
        if theirs and theirs.identity["weights"] == view.identity.get("weights"):
            return run.own_names
    return NameList.encoded(bundled_names(), view)


def _subwords(dataset: TrainingSet, settings: TrainSettings, base: Run | None) -> Codec:
    if (data := settings.data).codec == OF_MODEL:
        source = Pretrained.named(base.pretrained if base else settings.model.pretrained)
        return SubwordCodec(source.open("AutoTokenizer").backend_tokenizer, source.place)
    if data.codec != SUBWORDS:
        path = Path(data.codec).expanduser()
        inherited = base is not None and base.settings.data.codec == data.codec
        return base.codec if base and inherited and not path.exists() else SubwordCodec.read(path)
    # What the other run can write already stays one piece, and so keeps its weights.
    known = [*base.codec.spellings().values()] if base else []
    known += [token.title() for token in known]
    with activity("Learning subwords"):
        texts = chain(*dataset.corpus.texts.values(), *dataset.corpus.rehearsed.values())
        return SubwordCodec.learn(texts, data.subwords, data.min_word_count, known)


def report_coverage(
    dataset: TrainingSet, codec: Codec, settings: TrainSettings, *, may_stop: bool
) -> None:
    """A run that has begun is never stopped for what it loses."""
    source, unit, length = dataset.source, codec.unit, dataset.corpus.length(codec)
    captions, tokens = dataset.corpus.tokens(codec)
    is_unknown = np.array([token not in codec.vocabulary for token in tokens])[captions.tokens]
    is_cut = captions.positions() >= length
    unknown, cut_off, lost = is_unknown.mean(), is_cut.mean(), (is_unknown | is_cut).mean()
    trimmed, dropped = (captions.lengths > length).mean(), 1 - len(dataset.keys) / dataset.listed
    facts = [
        f"{unknown:.1%} of the training {unit} are unknown",
        f"{trimmed:.1%} of the captions are trimmed to {length} {unit}, "
        f"which cuts off {cut_off:.1%} of the {unit}",
        f"{dropped:.1%} of the training images are dropped",
    ]
    logger.info("%s: %s", source, "; ".join(facts))

    know, keep = _cure_for_unknown(dataset, settings), _cure_for_trimming(settings)
    if may_stop and lost > settings.data.max_lost:
        cures = {know: unknown, keep: cut_off}
        needed = [cure for cure, share in cures.items() if share >= min(_MANY_UNKNOWN, lost / 2)]
        raise CaptionerError(
            f"{source}: {lost:.0%} of the training {unit} would be unknown or cut off, so "
            f"the model could not write such captions; {'; '.join(needed)}; "
            "to train all the same, --set data.max_lost=1"
        )
    if unknown > _MANY_UNKNOWN:
        logger.warning("%s, and the model will never write them; %s", facts[0], know)
    if trimmed > _MANY_TRIMMED:
        logger.warning("%s; %s", facts[1], keep)
    if dropped > _MANY_DROPPED:
        logger.warning("%s; %s", facts[2], _cure_for_dropping(dataset))
    if (counts := captions.counts[: len(dataset.keys)]).max() > _CROWDED:
        logger.warning(
            "%s has %s captions in %s; one step takes them all, which needs much memory",
            *(dataset.keys[counts.argmax()], f"{counts.max():,}", source),
        )


def _cure_for_unknown(dataset: TrainingSet, settings: TrainSettings) -> str:
    if not settings.xe.epochs:
        return "with xe.epochs above 0, the vocabulary of --init grows by the new ones"
    others = ["drop --glove"] * bool(dataset.glove)
    if (least := settings.data.min_word_count) > 1:
        others.append(f"lower data.min_word_count, which is {least}")
    return ", or ".join([*others, "use --size own or --set data.codec=subwords to keep every word"])


def _cure_for_trimming(settings: TrainSettings) -> str:
    if settings.data.max_words:
        return "--set data.max_words=0 takes the length from the captions"
    return "shorten the longest captions, or have fewer pieces with a higher data.subwords"


def _cure_for_dropping(dataset: TrainingSet) -> str:
    if 2 * (dataset.listed - dataset.stored) >= dataset.listed - len(dataset.keys):
        return "`extract` their features, which data.skip_missing lets them lack"
    return "give them captions, or --set data.codec=subwords if theirs are all signs or emoji"
