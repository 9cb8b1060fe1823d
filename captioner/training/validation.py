"""Scoring the model during training. Each process takes its own share of the images."""

from typing import NamedTuple

import torch

from captioner.data.features import load_batches
from captioner.evaluation.evaluator import Evaluator
from captioner.evaluation.predictor import Predictor
from captioner.models import CaptionModel
from captioner.recipes.settings import PretrainingSettings
from captioner.training.objectives.cross_entropy import CrossEntropy
from captioner.training.objectives.loss import BatchLoss, count_terms
from captioner.training.setup.plan import Plan

_SAMPLE_CAPTIONS = 8


class Validation(NamedTuple):
    score: float  # a stage keeps the weights that have the highest
    newer_wins_ties: bool
    scores: dict[str, float]
    summary: str
    captions: dict[str, str]  # of a few images, by key


def validate(plan: Plan, stage: str, model: CaptionModel) -> Validation | None:
    """None if a signal cut it short."""
    settings = plan.run.settings.stages[stage]
    if not settings.own_loss:
        return by_captions(plan, stage, model)
    if model.own_losses[settings.own_loss].reads_graphs:  # which would give the captions away
        return Validation(0, True, {}, "not validated", {})
    return by_loss(plan, plan.run.settings.pretrain[stage], model)


def by_captions(plan: Plan, stage: str, model: CaptionModel) -> Validation | None:
    run, dataset, group = plan.run, plan.dataset, plan.group
    images, settings = dataset.validation, run.settings
    predictor = Predictor([run], [model], run.recipe_decoding(stage))
    language = settings.data.language
    evaluator = Evaluator(
        predictor, dataset.store, plan.records, images, settings, language=language
    )
    ours = evaluator.decode([*images][group.rank :: group.size], lambda: group.stop_signal)
    parts = group.gather({key: candidates[:1] for key, candidates in ours.items()})
    best = {key: candidates for part in parts for key, candidates in part.items()}
    if len(best) < len(images):
        return None
    found = evaluator.score(best)
    scores = {**found.scores.overall, **found.record}
    return Validation(
        scores["CIDEr"],
        # CIDEr-D is blind to case and punctuation, which subwords may yet be learning.
        run.codec.verbatim,
        scores,
        f"validation CIDEr-D {100 * scores['CIDEr']:.1f}, BLEU-4 {100 * scores['Bleu_4']:.1f}",
        {key: predictor.text(best[key][0]) for key in [*images][:_SAMPLE_CAPTIONS]},
    )


@torch.no_grad()
def by_loss(plan: Plan, stage: PretrainingSettings, model: CaptionModel) -> Validation:
    """One of the model's own losses, on the validation captions."""
    group, codec, images = plan.group, plan.run.codec, plan.dataset.validation
    most, unknown = plan.dataset.corpus.length(codec), [codec.vocabulary.unknown]
    keys = [*images][group.rank :: group.size]
    sentences = {
        key: [tuple(codec.encode(text)[:most] or unknown) for text in images[key].captions]
        for key in keys
    }
    objective = CrossEntropy(stage, sentences)
    batch_size = max(1, stage.batch_size // (stage.accumulation * group.size))
    batches = [keys[start : start + batch_size] for start in range(0, len(keys), batch_size)]
    loaded = load_batches(plan.records, batches, model.stored_views, group.device)
    sums = {"loss": 0.0, "terms": 0.0}
    for features, batch in zip(loaded, batches, strict=True):
        examples = objective.prepare(model, batch, features, 0)
        sums["loss"] += BatchLoss(model)(examples, {"own": 1}).item()
        sums["terms"] += count_terms(model, [examples])["own"]
    sums = group.total(sums)
    loss = sums["loss"] / sums["terms"]
    return Validation(-loss, False, {"loss": loss}, f"validation loss {loss:.4f}", {})
