"""The table of scores: each run's intervals, and its differences from the first run."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from captioner.data.caption_files import CaptionedImage
from captioner.evaluation.evaluator import Evaluation
from captioner.evaluation.leakage import describe_seen
from captioner.evaluation.predictor import Predictor
from captioner.metrics.significance import Difference, Interval, bootstrap_intervals, paired_test
from extract.base.errors import CaptionerError, examples

LABELS = {
    "CIDEr": "CIDEr-D",
    "Bleu_4": "BLEU-4",
    "Bleu_3": "BLEU-3",
    "Bleu_2": "BLEU-2",
    "Bleu_1": "BLEU-1",
    "ROUGE_L": "ROUGE-L",
    "METEOR": "METEOR",
    "SPICE": "SPICE",
}
STAGE_NAMES = {"xe": "cross-entropy", "scst": "self-critical"}


@dataclass(frozen=True)
class Entrant:
    """What the page needs of a run, without its model: many of those would not fit in memory."""

    name: str
    facts: list[str]
    evaluation: Evaluation
    log: list[dict[str, Any]]

    @property
    def seen(self) -> str:
        return describe_seen(self.evaluation.record["seen"])

    @property
    def leaks(self) -> bool:
        """Whether it has seen images that the split's name says it has not."""
        record = self.evaluation.record
        barred = {"train": (), "val": ("training",), "test": ("training", "validation")}
        return any(record["seen"][use] for use in barred[record["split"]])


def facts_of(predictor: Predictor) -> list[str]:
    run, model, decoding = predictor.runs[0], predictor.models[0], predictor.settings
    stage = run.choose_stage(predictor.stages[0])
    return [
        f"{run.record.model}, {run.record.size} size",
        f"{sum(parameter.numel() for parameter in model.parameters()):,} parameters",
        " and ".join(model.views),
        f"{STAGE_NAMES[stage]} weights of epoch {run.stages()[stage]['epoch']:.4g}",
        f"beam {decoding.beam}" if decoding.method == "beam" else f"{decoding.method} decoding",
    ]


@dataclass(frozen=True)
class Table:
    metrics: dict[str, str]  # each key's label
    intervals: list[dict[str, Interval]]  # for each run
    differences: list[dict[str, Difference]]  # none for the first


def tabulate(runs: Sequence[Entrant]) -> Table:
    scored = [run.evaluation.scores for run in runs]
    metrics = {k: label for k, label in LABELS.items() if any(k in s.overall for s in scored)}
    if not metrics:
        return Table({}, [], [])
    differences = [{}, *(paired_test(scored[0], scores) for scores in scored[1:])]
    return Table(metrics, [bootstrap_intervals(scores) for scores in scored], differences)


def check_comparable(first: Entrant, name: str, images: Collection[CaptionedImage]) -> None:
    ours = {image.image_id: sorted(image.captions) for image in images}
    theirs = {
        image: sorted(first.evaluation.references.get(image, ()))
        for image in first.evaluation.captions
    }
    if unlike := [image for image in theirs | ours if ours.get(image) != theirs.get(image)]:
        raise CaptionerError(
            f"{first.name} and {name} differ in {len(unlike):,} image(s) of the split or their "
            f"references ({examples(unlike)}); choose one file with --captions"
        )
