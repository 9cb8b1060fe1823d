"""Scoring the model during training. Each process takes its own share of the images."""

from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from captioner.data.features import load_batches
from captioner.decoding.ensemble import encode
from captioner.decoding.generation import token_log_probs
from captioner.decoding.ranking import Hypothesis, confidence
from captioner.evaluation.evaluator import Evaluator
from captioner.evaluation.predictor import Predictor
from captioner.metrics import bleu, chair
from captioner.metrics.scoring import DEFAULT_METRICS, check_metrics
from captioner.models import CaptionModel
from captioner.recipes.settings import PretrainingSettings, TrainSettings
from captioner.runs.folder import MIXED_SCORE
from captioner.training.objectives.cross_entropy import CrossEntropy
from captioner.training.objectives.loss import BatchLoss, count_terms
from captioner.training.setup.plan import Plan
from extract.base.errors import SettingsError
from extract.base.plugins import names_a_file
from extract.base.settings import parse_mix

_SAMPLE_CAPTIONS = 8
_REVIEWED, _REVIEW_SAMPLE = 0.2, 1000  # the share of captions to flag, and the most to go by
_KEYS = ("CIDEr", *bleu.KEYS, "ROUGE_L", *chair.KEYS)


class Validation(NamedTuple):
    score: float  # a stage keeps the weights that have the highest
    newer_wins_ties: bool
    scores: dict[str, float]
    summary: str
    captions: dict[str, str]  # of a few images, by key
    review_below: float | None = None  # the confidence under which the least sure captions lie


def validate(plan: Plan, stage: str, model: CaptionModel) -> Validation | None:
    """None if a signal cut it short."""
    settings = plan.run.settings.stages[stage]
    if not settings.own_loss:
        return by_captions(plan, stage, model)
    if model.own_losses[settings.own_loss].reads_graphs:  # which would give the captions away
        return Validation(0, True, {}, "not validated", {})
    return by_loss(plan, plan.run.settings.pretrain[stage], model)


def validation_metrics(settings: TrainSettings) -> list[str]:
    """The usual ones, and those that `best_by` needs. It raises if one cannot be had."""
    names, language = parse_mix(settings.best_by, "best_by"), settings.data.language
    files = [*filter(names_a_file, names)]
    if unknown := [name for name in names if name not in (*_KEYS, *files)]:
        raise SettingsError(
            f"best_by: no score is called {unknown[0]!r}; "
            f"choose from {', '.join(_KEYS)}, or name a .py file"
        )
    metrics = [*DEFAULT_METRICS, *["chair"] * any(key in names for key in chair.KEYS), *files]
    check_metrics(metrics, language)
    return metrics


def by_captions(plan: Plan, stage: str, model: CaptionModel) -> Validation | None:
    run, dataset, group = plan.run, plan.dataset, plan.group
    images, settings = dataset.validation, run.settings
    predictor = Predictor([run], [model], run.recipe_decoding(stage))
    metrics, language = validation_metrics(settings), settings.data.language
    evaluator = Evaluator(
        predictor, dataset.store, plan.records, images, settings, metrics, language=language
    )
    ours = evaluator.decode([*images][group.rank :: group.size], lambda: group.stop_signal)
    parts = group.gather({key: candidates[:1] for key, candidates in ours.items()})
    best = {key: candidates for part in parts for key, candidates in part.items()}
    if len(best) < len(images):
        return None
    found = evaluator.score(best)
    figures = {key: value for key, value in found.record.items() if isinstance(value, int | float)}
    scores = found.scores.overall | figures
    mix = parse_mix(settings.best_by, "best_by")
    score = sum(weight * scores[Path(name).name] for name, weight in mix.items())
    split = "validation" if dataset.holds_out else "training"
    summary = f"{split} CIDEr-D {100 * scores['CIDEr']:.1f}, BLEU-4 {100 * scores['Bleu_4']:.1f}"
    if mix != {"CIDEr": 1}:
        scores[MIXED_SCORE] = score
        summary += f", {','.join(settings.best_by)} gives {100 * score:.1f}"
    return Validation(
        score,
        # CIDEr-D is blind to case and punctuation, which subwords may yet be learning.
        run.codec.verbatim,
        scores,
        summary,
        {key: predictor.text(best[key][0]) for key in [*images][:_SAMPLE_CAPTIONS]},
        _review_threshold(plan, predictor, {key: best[key][0] for key in images}),
    )


def _review_threshold(plan: Plan, predictor: Predictor, best: dict[str, Hypothesis]) -> float:
    keys = [*best][:: len(best) // _REVIEW_SAMPLE + 1]
    size = predictor.batch_size(plan.run.settings.runtime.decode_batch_size)
    sure: list[float] = []
    for batch, features in predictor.batches(plan.records, keys, size):
        captions = [best[key] for key in batch]
        log_probs = token_log_probs(encode(predictor.models, features), captions)
        sure += map(confidence, captions, log_probs, repeat(plan.run.codec))
    return round(float(np.quantile(sure, _REVIEWED)), 4)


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
