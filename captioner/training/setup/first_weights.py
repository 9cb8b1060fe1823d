"""The weights before the first step: new ones that know the training split, or another run's."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from captioner.data.features import RecordSource, load_batches
from captioner.models import CaptionModel, ModelSettings, Sizes
from captioner.recipes import TrainSettings
from captioner.runs import Run, RunRecord
from captioner.text.codec import Codec
from captioner.text.encoded import EncodedCaptions
from captioner.training.schedules import shuffled_batches
from captioner.training.setup.dataset import TrainingSet
from captioner.training.setup.settings import changed_settings
from captioner.training.updater import check_layer_names
from extract.base.bulk import changes, sorted_pairs
from extract.base.errors import CaptionerError, SettingsError

logger = logging.getLogger(__name__)

_BATCHES, _BATCH_SIZE = 20, 25  # enough images for a mean
# They change what every later layer is given, or what a layer's rows stand for.
_FIXED = ("model.width", "model.standardise", "model.common_words", "model.predicates")


def first_model(
    run: Run, dataset: TrainingSet, records: RecordSource[str], base: Run | None, stage: str | None
) -> CaptionModel:
    """`base` is the run of --init, and `stage` chooses among its weights."""
    settings = run.settings
    torch.manual_seed(settings.seed)
    model = run.new_model()
    check_layer_names(model, settings)
    settings.decode.searched(model.directions)  # so that a wrong one is refused before training
    if run.state_path(next(iter(settings.stages))).exists():
        return model  # about to be restored
    batches = shuffled_batches(dataset.keys, _BATCH_SIZE, [0])[:_BATCHES]
    cpu = torch.device("cpu")
    model.set_feature_means(load_batches(records, batches, model.stored_views, cpu))

    targets, size = dataset.corpus.targets(run.codec), len(run.vocabulary)
    counts = torch.from_numpy(np.bincount(targets.tokens, minlength=size))  # [vocabulary]
    counts[run.codec.special.end] += len(targets.lengths)
    if base:  # whose choice of words stands
        model.set_word_counts(0 * counts, 0.0 * counts)
    else:
        model.set_word_counts(counts, _image_shares(targets.first(len(dataset.keys)), size))
    # Without the prior, a high learning rate gets the words' frequencies sooner by making the
    # image's path a constant, and the model may never look at the image again.
    smoothed = counts.double() + 1
    if settings.xe.word_prior and not model.set_word_prior((smoothed / smoothed.sum()).log()):
        logger.warning(
            "xe.word_prior does nothing: %s has no WordScores with a bias, nor a set_word_prior",
            run.record.model,
        )
    if base:
        _take_weights(model, run, base, stage)
    elif vectors := dataset.word_vectors(run.vocabulary.words):
        ids = torch.tensor(run.vocabulary.encode(vectors))
        if not model.set_word_vectors(ids, torch.from_numpy(np.stack([*vectors.values()]))):
            raise SettingsError(
                f"--glove: {run.record.model} has no WordEmbedding, nor its own set_word_vectors"
            )
    return model


def _image_shares(captions: EncodedCaptions, size: int) -> torch.Tensor:
    """[vocabulary]: the share of the images that have each token in a caption."""
    owners = np.arange(captions.images).repeat(captions.counts).repeat(captions.lengths)
    owners, tokens = sorted_pairs(owners, captions.tokens, size)
    images = np.bincount(tokens[changes(owners) | changes(tokens)], minlength=size)
    return torch.from_numpy(images / captions.images)


def check_base(base: Run, record: RunRecord[TrainSettings]) -> None:
    if found := unfit_inputs(base.record, record) or _unfit_settings(base, record):
        raise CaptionerError(f"{base.path}: its weights do not fit ({'; '.join(found)})")


def unfit_inputs(old: RunRecord[Any], new: RunRecord[Any]) -> list[str]:
    """Why weights trained under one record mean nothing under the other."""
    was, now = (f"{'an outside ' * bool(r.origin)}{r.architecture}" for r in (old, new))
    return [f"the architecture was {was}, not {now}"] * (was != now) + [
        f"the store's {view} view is from another extractor: {difference}"
        for view in old.views.keys() & new.views.keys()
        for difference in new.views[view].differences(old.views[view])
    ]


def _unfit_settings(base: Run, record: RunRecord[TrainSettings]) -> list[str]:
    """A fraction, such as dropout, may change. So may whatever adds, drops or resizes a layer.

    Any other change would be ignored, or would give the same weights another meaning.
    """
    new = record.settings.model
    sizes = replace(base.sizes, views=base.record.views | record.views)

    def shapes_a_layer(name: str) -> bool:
        try:
            without = replace(new, **{name: getattr(base.settings.model, name)})
        except ValueError:  # It goes with another change.
            return True
        return _shapes(base, without, sizes) != _shapes(base, new, sizes)

    return [
        f"{key} is {was}, not {now}"
        for key, (was, now) in changed_settings(base.settings, record.settings).items()
        if key.startswith("model.")
        and not isinstance(was, float)
        and (key in _FIXED or not shapes_a_layer(key.split(".")[1]))
    ]


@torch.no_grad()
def _take_weights(model: CaptionModel, run: Run, base: Run, stage: str | None) -> None:
    """`model` is `run`'s. What `base` lacks, a layer or a token's row, stays as it is."""
    ours, theirs = model.saved_weights(), base.load_model(base.choose_stage(stage)).saved_weights()
    rows = _shared_tokens(run.codec, base.codec)
    moved = (run.vocabulary.words, run.codec.special) != (base.vocabulary.words, base.codec.special)
    axes = token_axes(run) if moved else {}
    taken = []
    for name in ours.keys() & theirs.keys():
        new, old = ours[name], theirs[name]
        if name in axes:
            new, old = new.movedim(axes[name], 0), old.movedim(axes[name], 0)
            if new.shape[1:] == old.shape[1:]:
                new[[*rows]] = old[[*rows.values()]]
                taken.append(name)
        elif new.shape == old.shape:
            new.copy_(old)
            taken.append(name)
    if 2 * len(taken) < min(len(ours), len(theirs)):
        raise CaptionerError(
            f"{base.path}: its weights do not fit (only {len(taken)} of its {len(theirs)} do)"
        )
    model.load_saved_weights(ours)

    fresh, left = ours.keys() - taken, theirs.keys() - ours.keys()
    said = [f"took {_layers(taken, ours) if fresh or left else 'every layer'}"]
    if moved:
        known, tokens = len(rows.keys() - {*run.codec.special}), len(run.vocabulary.words)
        said.append(f"it knows {known:,} of the {tokens:,} tokens, and the rest are new")
    if fresh:
        said.append(f"new: {_layers(fresh, ours)}")
    if left:
        said.append(f"left behind: {_layers(left, theirs)}")
    logger.info("from %s: %s", base.path, "; ".join(said))


def _shared_tokens(ours: Codec, theirs: Codec) -> dict[int, int]:
    """For each of our ids that has one, their id of the same spelling, or else in another case."""
    exact = {text: index for index, text in reversed(theirs.spellings().items())}
    folded = {text.lower(): index for text, index in exact.items()}
    pairs = zip(ours.special, theirs.special, strict=True)
    return {new: old for new, old in pairs if new is not None and old is not None} | {
        index: exact.get(text, folded[text.lower()])
        for index, text in ours.spellings().items()
        if text.lower() in folded
    }


def token_axes(run: Run) -> dict[str, int]:
    """Of each weight that has one, the axis with a place for each token.

    It is the one that grows with the vocabulary, so an outside model need not declare it.
    """
    larger = replace(run.sizes, vocabulary=run.sizes.vocabulary + 1)
    before, after = (_shapes(run, run.settings.model, sizes) for sizes in (run.sizes, larger))
    return {
        name: axis
        for name, shape in before.items()
        for axis, size in enumerate(shape)
        if (size, after[name][axis]) == (run.sizes.vocabulary, larger.vocabulary)
    }


def _shapes(run: Run, settings: ModelSettings, sizes: Sizes) -> dict[str, torch.Size]:
    return {name: w.shape for name, w in run.outline(settings, sizes).state_dict().items()}


def _layers(names: Collection[str], weights: Mapping[str, object]) -> str:
    """The fewest modules that hold just the weights `names`."""
    others = [f"{name}." for name in weights if name not in names]

    def outermost(name: str) -> str:
        parts = name.split(".")
        paths = (".".join(parts[:end]) for end in range(1, len(parts) + 1))
        return next(p for p in paths if not any(other.startswith(f"{p}.") for other in others))

    return ", ".join(dict.fromkeys(outermost(name) for name in weights if name in names))
