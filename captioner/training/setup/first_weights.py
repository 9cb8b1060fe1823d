"""The weights before the first step: new ones that know the training split, or another run's."""

import logging

import numpy as np
import torch

from captioner.data.features import load_batches
from captioner.models import CaptionModel
from captioner.text.encoded import EncodedCaptions
from captioner.training.parameters import check_layer_names
from captioner.training.schedules import shuffled_batches
from captioner.training.setup.plan import Plan
from captioner.training.setup.warm_start import take_weights
from extract.base.bulk import changes, sorted_pairs
from extract.base.errors import SettingsError

logger = logging.getLogger(__name__)

_BATCHES, _BATCH_SIZE = 20, 25  # enough images for a mean


def first_model(plan: Plan) -> CaptionModel:
    run, dataset, settings = plan.run, plan.dataset, plan.run.settings
    torch.manual_seed(settings.seed)
    model = run.new_model()
    check_layer_names(model, settings)
    if settings.decode.direction not in ("all", *model.directions):
        direction = settings.decode.direction
        raise SettingsError(f"decode.direction: this model has no {direction} decoder")
    if run.state_path(next(iter(settings.stages))).exists():
        return model  # about to be restored
    batches = shuffled_batches(dataset.keys, _BATCH_SIZE, [0])[:_BATCHES]
    cpu = torch.device("cpu")
    model.set_feature_means(load_batches(plan.records, batches, model.stored_views, cpu))

    targets, size = dataset.corpus.targets(run.codec), len(run.vocabulary)
    counts = torch.from_numpy(np.bincount(targets.tokens, minlength=size))  # [vocabulary]
    counts[run.codec.special.end] += len(targets.lengths)
    if plan.base:  # whose choice of words stands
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
    if plan.base:
        take_weights(model, run, plan.base, plan.base_stage)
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
