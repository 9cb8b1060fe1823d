"""How much of the captions a model will see, said before the first step."""

import logging

from captioner.recipes import TrainSettings
from captioner.text.codec import Codec
from captioner.training.setup.dataset import TrainingSet
from extract.base.errors import CaptionerError

logger = logging.getLogger(__name__)

# The shares past which it warns.
_MANY_UNKNOWN, _MANY_TRIMMED, _MANY_DROPPED = 0.05, 0.1, 0.05
_CROWDED = 100  # captions of one image; the most in a well-known data set is 50


def report_coverage(
    dataset: TrainingSet, codec: Codec, settings: TrainSettings, *, may_stop: bool
) -> None:
    """A run that has begun is never stopped for what it loses."""
    source, unit, length = dataset.source, codec.unit, dataset.corpus.length(codec)
    captions, tokens = dataset.corpus.tokens(codec)
    is_unknown, is_cut = captions.unknown(tokens, codec.vocabulary), captions.positions() >= length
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
