"""Runs and results files side by side, each tested against the first."""

import json
import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from captioner.data.caption_files import CaptionFile, read_captions
from captioner.metrics.score_files import ScoredResults, read_for, score_results
from captioner.metrics.scoring import DEFAULT_METRICS, Metrics, check_metrics, needs_references
from captioner.metrics.significance import (
    SAMPLES,
    Difference,
    Interval,
    seeded_intervals,
    seeded_test,
)
from captioner.runs import RunFolder
from captioner.runs.folder import ModelFiles
from captioner.text.languages import ENGLISH
from extract.base.errors import CaptionerError, SettingsError, examples
from extract.base.paths import PathLike
from extract.base.progress import counted

if TYPE_CHECKING:
    from captioner.evaluation.evaluator import Evaluation, Evaluator

__all__ = ["Compared", "compare"]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Compared:
    name: str
    record: dict[str, Any]
    scores: dict[str, Interval]
    differences: dict[str, Difference]
    """From the first system, for which this is empty."""
    failures: dict[str, str]
    members: list[str] = field(default_factory=list)
    """Its runs or files: several if they were grouped. `record` is the first one's."""


def compare(
    systems: Sequence[PathLike],
    *,
    captions: PathLike | None = None,
    split: str | None = None,
    metrics: Metrics = DEFAULT_METRICS,
    features: PathLike | None = None,
    stage: str | None = None,
    device: str = "auto",
    samples: int = SAMPLES,
    seed: int = 0,
    allow_seen: bool = False,
    model_file: ModelFiles = None,
    image_column: str | None = None,
    caption_column: str | None = None,
    language: str | None = None,
    group: bool = False,
    relations: PathLike | None = None,
) -> list[Compared]:
    """Score run folders and results files on the same images.

    Runs decode `split`, by default test. Results files are scored against the first run's
    references if there is a run, and otherwise against `captions`. All are scored in one
    `language`, by default the first run's.

    With `group`, runs that differ only in their seed are one system, and so are the results files
    of one folder. Intervals and tests then count the seeds' noise as well as the images'.
    """
    check_metrics(metrics, language or ENGLISH)
    if isinstance(systems, str | os.PathLike) or not systems:
        raise SettingsError("give a list of runs and results files")
    paths = [Path(system) for system in systems]
    runs = [path for path in dict.fromkeys(paths) if RunFolder.exists(path)]
    files = [path for path in dict.fromkeys(paths) if path not in runs]
    columns: dict[str, Any] = {"image_column": image_column, "caption_column": caption_column}
    relations_of = relations_by_run(runs, relations)

    scored: dict[Path, ScoredResults] = {}
    source = None
    if runs:
        from captioner.evaluation.evaluator import Evaluator  # Only runs need torch.

        for path in files:
            read_for(metrics, path)  # So that a bad file is refused before any run is decoded.
        split = split or "test"
        for run in runs:
            evaluator = Evaluator.open(
                run,
                split,
                captions=captions,
                features=features,
                stage=stage,
                metrics=metrics,
                device=device,
                allow_seen=allow_seen,
                model_file=model_file,
                language=language,
                relations=relations_of[run],
                **columns,
            )
            done = evaluator.evaluate()
            if not done.references and any(map(needs_references, metrics)):
                raise CaptionerError(f"{run}: its {split} split has no references to score against")
            scored[run] = ScoredResults(done.captions, done.references, done.scores, done.record)
            if source is None:
                source, store = _as_caption_file(evaluator, done, split), evaluator.store.path
                language = evaluator.language
            del evaluator  # Two models may not fit in memory.
        features = store
    elif captions:
        source = read_captions(Path(captions), **columns)
    elif any(map(needs_references, metrics)):
        raise SettingsError("to compare results files, give their references with --captions")
    for path in files:
        scored[path] = score_results(
            path,
            source,
            split=split,
            metrics=metrics,
            language=language or ENGLISH,
            features=features,
        )

    groups = _grouped(paths, runs, group)
    compared: list[Compared] = []
    baseline = [scored[path].scores for path in groups[0]]
    for members in counted(groups, "Resampling", unit="systems"):
        for path in members:
            _check_comparable(scored[paths[0]], scored[path], f"{paths[0]} and {path}")
        seeds = [scored[path].scores for path in members]
        compared.append(
            Compared(
                f"{members[0]} and {len(members) - 1} more" if members[1:] else str(members[0]),
                scored[members[0]].record,
                seeded_intervals(seeds, samples=samples, seed=seed),
                seeded_test(baseline, seeds, samples=samples, seed=seed) if compared else {},
                {name: why for scores in seeds for name, why in scores.failures.items()},
                [*map(str, members)],
            )
        )
    return compared


def relations_by_run(runs: Sequence[Path], given: PathLike | None) -> dict[Path, PathLike | None]:
    """The file goes to those that read relations, so that they can stand beside others."""
    relating = [run for run in runs if "predicates" in RunFolder(run).stored.labels]
    if given and not relating:
        raise SettingsError("none of these runs reads relations; drop --relations")
    return {run: given if run in relating else None for run in runs}


def _grouped(paths: Sequence[Path], runs: Sequence[Path], group: bool) -> list[list[Path]]:
    kinds: dict[object, list[Path]] = {}
    met: Counter[object] = Counter()
    for path in dict.fromkeys(paths):
        kind: object = path.parent
        if path in runs:  # Two with one seed differ in some way that their records do not show.
            made = _but_for_seed(path), RunFolder(path).stored.settings["seed"]
            kind = made[0], met[made]
            met[made] += 1
        kinds.setdefault(kind, []).append(path)
    if group:
        return [*kinds.values()]
    for twins in (members for members in kinds.values() if members[1:] and members[0] in runs):
        logger.warning("%s are seeds of one model; --group takes them as one", examples(twins))
    return [[path] for path in paths]


def _but_for_seed(path: Path, depth: int = 8) -> str:
    """All else that made a run, and the runs that it started from."""
    record = RunFolder(path).stored
    settings = {key: v for key, v in record.settings.items() if key not in ("seed", "runtime")}
    made = [record.model, record.origin.get("sha256"), record.data_digest, record.sources]
    base = record.inputs.get("init")
    start = _but_for_seed(base, depth - 1) if base and depth and RunFolder.exists(base) else base
    views = {name: info.identity for name, info in record.views.items()}
    return json.dumps([settings, made, record.word_vectors, views, str(start)], sort_keys=True)


def _as_caption_file(evaluator: "Evaluator", done: "Evaluation", split: Any) -> CaptionFile:
    """The images that a run was scored on, under the names that results files may give them."""
    scored = [i for i in evaluator.images.values() if i.image_id in done.scores.per_image]
    name = Path(f"the {split} split of {evaluator.predictor.runs[0].path}")
    return CaptionFile(name, "run", [replace(image, split=split) for image in scored])


def _check_comparable(first: ScoredResults, second: ScoredResults, names: str) -> None:
    if unshared := sorted(first.scores.per_image.keys() ^ second.scores.per_image.keys(), key=str):
        raise CaptionerError(
            f"{names} do not caption the same images: {len(unshared):,} are in only one "
            f"({examples(unshared)})"
        )
    for image in first.references:
        if sorted(first.references[image]) != sorted(second.references.get(image, ())):
            raise CaptionerError(
                f"{names} have different references for image {image}; choose with --captions"
            )
