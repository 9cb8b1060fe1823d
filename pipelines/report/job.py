"""A report from start to end: decode, score, gather the gallery, write the page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from captioner.evaluation.comparison import relations_by_run
from captioner.evaluation.evaluator import Evaluator
from captioner.evaluation.leakage import Seen
from captioner.metrics import DEFAULT_METRICS, METRICS, check_metrics
from captioner.metrics.scoring import FEW_IMAGES_FOR_CIDER
from captioner.runs.folder import ModelFiles, RunFolder, RunPaths, run_paths
from extract.base.errors import CaptionerError, SettingsError
from extract.base.files import atomic_write
from extract.base.outputs import claim_output
from extract.base.paths import PathLike
from extract.base.progress import activity
from pipelines.pages import render
from pipelines.report import curves, scores
from pipelines.report.gallery import Gallery
from pipelines.report.pictures import Pictures


@dataclass(frozen=True)
class ReportResult:
    path: Path
    split: str
    images: int  # captioned and scored
    shown: int  # in the gallery
    without_picture: int  # of those shown
    scores: dict[str, dict[str, float]]  # by the run's name in the report
    failures: list[str]  # why a Java metric that was asked for has no score
    seen: dict[str, Seen] = field(default_factory=dict)  # by run: the images it has seen


def write_report(
    runs: RunPaths,
    out: PathLike,
    *,
    split: str = "val",
    gallery: int = 200,
    images: PathLike | None = None,
    captions: PathLike | None = None,
    features: PathLike | None = None,
    stage: str | None = None,
    metrics: Sequence[str] = DEFAULT_METRICS,
    device: str = "auto",
    settings: Mapping[str, Any] | None = None,
    allow_seen: bool = False,
    model_file: ModelFiles = None,
    image_column: str | None = None,
    caption_column: str | None = None,
    language: str | None = None,
    relations: PathLike | None = None,
) -> ReportResult:
    """Caption a split with each run, and set them side by side against the first.

    The scores are of the whole split, and `gallery` limits how many of its images are shown.
    `images` is their folder, if they have moved or their features were imported.
    `relations` is for those of the runs that read any.
    """
    out = Path(out)
    paths = run_paths(runs)
    _check_request(paths, out, gallery, stage)
    if not isinstance(metrics, str) and any(name not in METRICS for name in metrics):
        raise SettingsError(f"a report's metrics are {', '.join(METRICS)}")
    check_metrics(metrics)
    pictures = Pictures(images)
    shown = Gallery(gallery, pictures)
    open_run = partial(
        Evaluator.open,
        split=split,
        captions=captions,
        features=features,
        stage=stage,
        metrics=metrics,
        device=device,
        settings=settings,
        allow_seen=allow_seen,
        model_file=model_file,
        image_column=image_column,
        caption_column=caption_column,
        language=language,
    )
    inputs = [path for run in paths for path in RunFolder(run).stored.inputs.values()]
    relations_of = relations_by_run(paths, relations)
    with claim_output(out, inputs=[captions, relations, *inputs]):
        entrants: list[scores.Entrant] = []
        for name, path in zip(_short_names(paths), paths, strict=True):
            its = relations_of[path]
            entrants.append(_enter(name, open_run(path, relations=its), entrants, shown, pictures))
        pictures.warn()
        result = ReportResult(
            out,
            split,
            images=len(entrants[0].evaluation.captions),
            shown=len(shown.cards),
            without_picture=len(pictures.missing),
            scores={run.name: run.evaluation.scores.overall for run in entrants},
            failures=[why for run in entrants for why in run.evaluation.scores.failures.values()],
            seen={run.name: run.evaluation.record["seen"] for run in entrants},
        )
        with activity("Writing the report"), atomic_write(out) as file:
            file.write(_page(result, entrants, shown, captions))
    return result


def _enter(
    name: str,
    evaluator: Evaluator,
    earlier: Sequence[scores.Entrant],
    gallery: Gallery,
    pictures: Pictures,
) -> scores.Entrant:
    predictor = evaluator.predictor
    facts = scores.facts_of(predictor)  # now, since training may yet replace the weights
    if earlier:
        scores.check_comparable(earlier[0], name, evaluator.images.values())
    else:
        pictures.locate(evaluator.store, evaluator.images)
    evaluation = evaluator.evaluate()
    gallery.add_run(evaluator, evaluation)
    return scores.Entrant(name, facts, evaluation, predictor.runs[0].log())


def _page(
    result: ReportResult,
    entrants: Sequence[scores.Entrant],
    gallery: Gallery,
    captions: PathLike | None,
) -> bytes:
    return render(
        "report",
        {"runs": [run.name for run in entrants], "cards": gallery.cards},
        runs=entrants,
        table=scores.tabulate(entrants),
        charts=curves.chart_runs([run.log for run in entrants]),
        split=result.split,
        other_captions=Path(captions).name if captions else None,
        total=result.images,
        too_few=result.images < FEW_IMAGES_FOR_CIDER,
        shown=result.shown,
        sort_metric=gallery.metric and scores.LABELS[gallery.metric],
        failures=result.failures,
        version=version("captioner"),
    )


def _check_request(runs: list[Path], out: Path, gallery: int, stage: str | None) -> None:
    if len({run.resolve() for run in runs}) < len(runs):
        raise SettingsError("a run is named twice")
    if gallery < 0:
        raise SettingsError("--gallery must not be negative")
    if out.is_file() and out.suffix.lower() not in (".html", ".htm"):
        raise CaptionerError(f"{out}: would be overwritten, and is not an .html file")
    for run in runs:  # so that a bad last run does not waste the others' decoding
        RunFolder(run).choose_stage(stage)


def _short_names(runs: list[Path]) -> list[str]:
    """The fewest last folders that tell the runs apart."""
    parts = [run.resolve().parts for run in runs]
    depth = 1
    while len({path[-depth:] for path in parts}) < len(parts):
        depth += 1
    return [Path(*path[-depth:]).as_posix() for path in parts]
