"""A report from start to end: decode, score, gather the gallery, write the page."""

from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Unpack

from captioner.evaluation.evaluator import Evaluation, Evaluator
from captioner.evaluation.leakage import describe_seen
from captioner.evaluation.loading import EvaluateOptions, files_named
from captioner.evaluation.predictor import Predictor
from captioner.metrics.scoring import FEW_IMAGES_FOR_CIDER, METRICS
from captioner.runs.folder import RunFolder, RunPaths, run_paths
from extract.base.errors import SettingsError
from extract.base.outputs import claim_results, replacing
from extract.base.paths import PathLike
from extract.base.progress import activity
from pipelines.pages import render
from pipelines.report.curves import chart_runs
from pipelines.report.gallery import LABELS, Gallery, Pictures
from pipelines.scoring.comparison import for_each_run, side_by_side

_STAGE_NAMES = {"xe": "cross-entropy", "scst": "self-critical"}


@dataclass(frozen=True)
class ReportResult:
    path: Path
    split: str
    images: int  # captioned and scored
    shown: int  # in the gallery
    without_picture: int  # of those shown
    scores: dict[str, dict[str, float]]  # by the run's name in the report
    failures: list[str]  # why a Java metric that was asked for has no score
    seen: dict[str, dict[str, Any]]  # by run: the images it has seen
    leakage: dict[str, str | None]  # by run: why its scores are, or may be, too high


def write_report(
    runs: RunPaths,
    out: PathLike,
    *,
    split: str = "val",
    gallery: int = 200,
    images: PathLike | None = None,
    **options: Unpack[EvaluateOptions],
) -> ReportResult:
    """Caption a split with each run, and set them side by side against the first.

    The scores are of the whole split, and `gallery` limits how many of its images are shown.
    `images` is their folder, if they have moved or their features were imported.
    """
    paths, metrics, captions = run_paths(runs), options.get("metrics", ()), options.get("captions")
    names = _short_names(paths)
    if gallery < 0:
        raise SettingsError("--gallery must not be negative")
    if not isinstance(metrics, str) and any(name not in METRICS for name in metrics):
        raise SettingsError(f"a report's metrics are {', '.join(METRICS)}")
    pictures = Pictures(images)
    shown = Gallery(gallery, pictures)
    facts: list[list[str]] = []

    def add_run(evaluator: Evaluator) -> Evaluation:
        if not facts:
            pictures.check(evaluator.store, evaluator.images)
        facts.append(_facts(evaluator.predictor))  # now, since training may yet replace the weights
        shown.add_run(evaluator, evaluation := evaluator.evaluate())
        return evaluation

    inputs = [path for run in paths for path in RunFolder(run).stored.inputs.values()]
    with claim_results(out, inputs=[captions, *files_named(options), *inputs]):
        done = dict(zip(names, for_each_run(paths, split, add_run, **options), strict=True))
        pictures.warn()
        result = ReportResult(
            Path(out),
            split,
            images=len(done[names[0]].captions),
            shown=len(shown.cards),
            without_picture=len(pictures.missing),
            scores={name: found.scores.overall for name, found in done.items()},
            failures=[why for found in done.values() for why in found.scores.failures.values()],
            seen={name: found.record["seen"] for name, found in done.items()},
            leakage={name: found.record["leakage"] for name, found in done.items()},
        )
        compared = side_by_side([{name: found} for name, found in done.items()])
        values: dict[str, Any] = {
            "runs": compared,
            "facts": facts,
            "describe_seen": describe_seen,
            "metrics": {k: v for k, v in LABELS.items() if any(k in c.scores for c in compared)},
            "charts": chart_runs([RunFolder(run).log() for run in paths]),
            "other_captions": captions and Path(captions).name,
            "too_few": result.images < FEW_IMAGES_FOR_CIDER,
            "sort_metric": LABELS.get(shown.metric),
            "version": version("captioner"),
        }
        with activity("Writing the report"), replacing(result.path) as partial:
            data = {"runs": names, "cards": [*shown.cards.values()]}
            partial.write_bytes(render("report", data, **vars(result), **values))
    return result


def _facts(predictor: Predictor) -> list[str]:
    run, model, decoding = predictor.runs[0], predictor.models[0], predictor.settings
    stage = run.choose_stage(predictor.stages[0])
    return [
        f"{run.record.model}, {run.record.size} size",
        f"{sum(parameter.numel() for parameter in model.parameters()):,} parameters",
        " and ".join(model.views),
        f"{_STAGE_NAMES[stage]} weights of epoch {run.stages()[stage]['epoch']:.4g}",
        f"beam {decoding.beam}" if decoding.method == "beam" else f"{decoding.method} decoding",
    ]


def _short_names(runs: list[Path]) -> list[str]:
    """The fewest last folders that tell the runs apart."""
    parts = [run.resolve().parts for run in runs]
    if len(set(parts)) < len(parts):
        raise SettingsError("a run is named twice")
    depth = 1
    while len({path[-depth:] for path in parts}) < len(parts):
        depth += 1
    return [Path(*path[-depth:]).as_posix() for path in parts]
