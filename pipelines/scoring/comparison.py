"""Runs, other captioners and results files, scored on the same images, side by side."""

import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from captioner.data.caption_files import CaptionFile
from captioner.data.caption_files.reader import read_captions
from captioner.evaluation.leakage import UNKNOWN_MAKER, joined_leakage
from captioner.evaluation.loading import EvaluateOptions, LoadOptions, ScoringOptions
from captioner.metrics.results import ScoredResults, read_results, score_results
from captioner.metrics.scoring import DEFAULT_METRICS, check_metrics, needs_references
from captioner.metrics.significance import (
    SAMPLES,
    Difference,
    Interval,
    bootstrap_intervals,
    paired_test,
)
from captioner.runs import RunFolder
from captioner.text.languages import ENGLISH
from extract.base.errors import CaptionerError, SettingsError, examples
from extract.base.paths import PathLike
from extract.base.progress import counted
from pipelines.captioning.captioner import reads_pictures
from pipelines.captioning.engines.interface import refuse_prompt

if TYPE_CHECKING:
    from captioner.evaluation.evaluator import Evaluator
    from pipelines.scoring.evaluation import PictureEvaluator

logger = logging.getLogger(__name__)

Found = TypeVar("Found")


@dataclass(frozen=True)
class Compared:
    name: str
    record: dict[str, Any]  # of its first member, but for `leakage`, which is of them all
    scores: dict[str, Interval]
    differences: dict[str, Difference]  # from the first system, for which this is empty
    failures: dict[str, str]
    members: list[str]  # its runs or files: several if they were grouped


def compare(
    systems: Sequence[PathLike],
    *,
    split: str | None = None,
    samples: int = SAMPLES,
    seed: int = 0,
    group: bool = False,
    results_column: str | None = None,
    **options: Unpack[ScoringOptions],
) -> list[Compared]:
    """Score runs, other captioners and results files on the same images.

    Runs decode `split`, by default test. Results files are scored against the first run's
    references if there is a run, and otherwise against `captions`. All are scored in one
    `language`, by default the first run's.

    With `group`, runs that differ only in their seed are one system, and so are the results files
    of one folder. Intervals and tests then count the seeds' noise as well as the images'.
    """
    if unknown := options.keys() - ScoringOptions.__optional_keys__:  # No run may see them.
        raise TypeError(f"compare() got an unexpected keyword argument {min(unknown)!r}")
    metrics, language = options.get("metrics", DEFAULT_METRICS), options.get("language") or ENGLISH
    check_metrics(metrics, language)
    if isinstance(systems, str | os.PathLike) or not systems:
        raise SettingsError("give a list of runs and results files")
    paths = [Path(system) for system in systems]
    engines = [*filter(reads_pictures, dict.fromkeys(paths))]
    runs = [path for path in dict.fromkeys(paths) if RunFolder.exists(path) and path not in engines]
    files = [path for path in dict.fromkeys(paths) if path not in runs + engines]

    scored: dict[Path, ScoredResults] = {}
    source, features = None, options.get("features")
    if all(map(RunFolder.exists, engines)):
        refuse_prompt(options.get("prompt"))
    if runs or engines:
        for path in files:
            read_results(path, results_column, metrics)  # to refuse a bad one before any decoding
        split = split or "test"
        done, sources = zip(*_evaluate_all(runs, engines, split, options), strict=True)
        scored, source = dict(zip(runs + engines, done, strict=True)), sources[0]
        features, language = done[0].record["features"], done[0].record["language"]
    elif captions := options.get("captions"):
        image, caption = options.get("image_column"), options.get("caption_column")
        source = read_captions(Path(captions), image_column=image, caption_column=caption)
    elif any(map(needs_references, metrics)):
        raise SettingsError("to compare results files, give their references with --captions")
    score = partial(score_results, captions=source, split=split, metrics=metrics, language=language)
    for path in files:
        scored[path] = score(path, features=features, results_column=results_column)
        scored[path].record["leakage"] = UNKNOWN_MAKER
    images = {path: dict.fromkeys(found.scores.per_image) for path, found in scored.items()}
    for path in paths:
        _check_alike(images[paths[0]], images[path], f"{paths[0]} and {path}")
    groups = [{str(path): scored[path] for path in its} for its in _grouped(paths, runs, group)]
    return side_by_side(groups, samples, seed)


def for_each_run(
    runs: Sequence[Path],
    split: str,
    work: Callable[["Evaluator"], Found],
    **options: Unpack[EvaluateOptions],
) -> list[Found]:
    """Open each in turn, on the first one's images and in its language, and `work` with it."""
    from captioner.evaluation.evaluator import Evaluator  # Only runs need torch.

    folders = [*map(RunFolder, runs)]
    for folder in folders:  # so that a bad last run does not waste the others' decoding
        folder.choose_stage(options.get("stage"))
    # The file goes to those that read it, so that they can stand beside others.
    relations = options.get("relations")
    relating = ["predicates" in folder.stored.labels for folder in folders]
    found, first = [], None
    for run, relates in zip(runs, relating, strict=True):
        options["relations"] = relations if relates or not any(relating) else None
        evaluator = Evaluator.open(run, split, **options)
        options["language"] = evaluator.language
        references = {i.image_id: sorted(i.captions) for i in evaluator.images.values()}
        _check_alike(first := first or references, references, f"{runs[0]} and {run}")
        found.append(work(evaluator))
        del evaluator  # Two models may not fit in memory.
    return found


def side_by_side(
    systems: Sequence[Mapping[str, ScoredResults]], samples: int = SAMPLES, seed: int = 0
) -> list[Compared]:
    """Each system is its seeds' results, by name."""
    compared: list[Compared] = []
    baseline = [found.scores for found in systems[0].values()]
    for members in counted(systems, "Resampling", unit="systems"):
        (name, first), *more = members.items()
        seeds = [found.scores for found in members.values()]
        leakage = joined_leakage(found.record for found in members.values())
        compared.append(
            Compared(
                f"{name} and {len(more)} more" if more else name,
                first.record | {"leakage": leakage},
                bootstrap_intervals(seeds, samples=samples, seed=seed),
                paired_test(baseline, seeds, samples=samples, seed=seed) if compared else {},
                {metric: why for scores in seeds for metric, why in scores.failures.items()},
                [*members],
            )
        )
    return compared


def _check_alike(first: Mapping[Any, object], second: Mapping[Any, object], names: str) -> None:
    """Each holds its images' references."""
    if unshared := sorted(first.keys() ^ second.keys(), key=str):
        cause = f"do not caption the same images: {len(unshared):,} are in only one"
    elif unshared := [image for image in first if first[image] != second[image]]:
        cause = f"have different references for {len(unshared):,} image(s)"
    if unshared:
        raise CaptionerError(
            f"{names} {cause} ({examples(unshared)}); for runs, choose one file with --captions"
        )


def _evaluate_all(
    runs: list[Path], engines: list[Path], split: str, options: Mapping[str, Any]
) -> list[tuple[ScoredResults, CaptionFile]]:
    """The `engines` get the first run's images, and are checked before any run decodes."""
    from pipelines.scoring.evaluation import PictureEvaluator

    for_runs = {key: value for key, value in options.items() if key != "prompt"}
    for_bundles: Any = for_runs | {"like": runs[0] if runs else None}
    if runs:
        for_bundles |= dict.fromkeys(LoadOptions.__optional_keys__ - {"device", "settings"})
    for_others = for_bundles | {"prompt": options.get("prompt")}
    waiting = [
        PictureEvaluator(name, split, **(for_bundles if RunFolder.exists(name) else for_others))
        for name in engines
    ]
    found = for_each_run(runs, split, _evaluate, **for_runs)
    while waiting:  # Two models may not fit in memory.
        found.append(_evaluate(waiting.pop(0)))
    return found


def _evaluate(evaluator: "Evaluator | PictureEvaluator") -> tuple[ScoredResults, CaptionFile]:
    """With the images that were scored, under the names that results files may give them."""
    done = evaluator.evaluate()
    run, split = done.record["runs"][0], done.record["split"]
    if not done.references and any(map(needs_references, evaluator.metrics)):
        raise CaptionerError(f"{run}: its {split} split has no references to score against")
    images = [i for i in evaluator.images.values() if i.image_id in done.scores.per_image]
    name = Path(f"the {split} split of {run}")
    return done, CaptionFile(name, "run", [replace(image, split=split) for image in images])


def _grouped(paths: Sequence[Path], runs: Sequence[Path], group: bool) -> list[list[Path]]:
    kinds: dict[object, list[Path]] = {}
    met: Counter[object] = Counter()
    for path in dict.fromkeys(paths):
        kind: object = (path,) if reads_pictures(path) else path.parent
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
    sources, base = {**record.sources}, record.inputs.get("init")
    if base and depth and RunFolder.exists(base):  # whose weights differ with its own seed
        sources["init"] = _but_for_seed(base, depth - 1)
    elif base:
        sources.setdefault("init", str(base))
    made = [record.model, record.origin.get("sha256"), record.data_digest, sources]
    views = {name: info.identity for name, info in record.views.items()}
    return json.dumps([settings, made, record.word_vectors, views], sort_keys=True)
