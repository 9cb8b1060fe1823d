"""Judging the model during training. Each process takes its own share of the images."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from captioner.data.features import load_batches
from captioner.evaluation.evaluator import Evaluator
from captioner.evaluation.predictor import Predictor
from captioner.models import CaptionModel
from captioner.runs import Run
from captioner.text.codec import WORDS
from captioner.training.dataset import TrainingSet
from captioner.training.loss import BatchLoss, Objective, count_terms
from captioner.training.process_group import ProcessGroup

_SAMPLE_CAPTIONS = 8


class Verdict(NamedTuple):
    merit: float  # a stage keeps the weights that have the most
    newer_wins_ties: bool
    scores: dict[str, float]
    summary: str
    captions: dict[str, str]  # of a few images, by key


Judge = Callable[[CaptionModel], Verdict | None]  # None if a signal cut it short


def by_captions(
    run: Run, stage: str, dataset: TrainingSet, group: ProcessGroup, model: CaptionModel
) -> Verdict | None:
    images, settings = dataset.validation, run.settings
    predictor = Predictor([run], [model], run.recipe_decoding(stage))
    evaluator = Evaluator(
        predictor,
        dataset.store,
        images,
        settings,
        language=settings.data.language,
        related=dataset.records(run),
    )
    ours = evaluator.decode([*images][group.rank :: group.size], lambda: group.stop_signal)
    parts = group.gather({key: candidates[:1] for key, candidates in ours.items()})
    best = {key: candidates for part in parts for key, candidates in part.items()}
    if len(best) < len(images):
        return None
    found = evaluator.score(best)
    scores = {**found.scores.overall, **found.record}
    return Verdict(
        scores["CIDEr"],
        # CIDEr-D is blind to case and punctuation, which subwords may yet be learning.
        settings.data.codec != WORDS,
        scores,
        f"validation CIDEr-D {100 * scores['CIDEr']:.1f}, BLEU-4 {100 * scores['Bleu_4']:.1f}",
        {key: predictor.text(best[key][0]) for key in [*images][:_SAMPLE_CAPTIONS]},
    )


@torch.no_grad()
def by_loss(
    objective: Objective,
    batch_size: int,
    run: Run,
    dataset: TrainingSet,
    group: ProcessGroup,
    model: CaptionModel,
) -> Verdict:
    """`objective` is one of the model's own, on the validation captions."""
    keys = [*dataset.validation][group.rank :: group.size]
    batches = [keys[start : start + batch_size] for start in range(0, len(keys), batch_size)]
    loaded = load_batches(dataset.records(run), batches, model.stored_views, group.device)
    sums = {"loss": 0.0, "terms": 0.0}
    for features, batch in zip(loaded, batches, strict=True):
        examples = objective.prepare(model, batch, features, 0)
        sums["loss"] += BatchLoss(model)(examples, {"own": 1}).item()
        sums["terms"] += count_terms(model, [examples])["own"]
    sums = group.total(sums)
    loss = sums["loss"] / sums["terms"]
    return Verdict(-loss, False, {"loss": loss}, f"validation loss {loss:.4f}", {})


def keeping_the_last(_model: CaptionModel) -> Verdict:
    """For a loss that reads sentence graphs: a validation image's would give its captions away."""
    return Verdict(0, True, {}, "not validated", {})
