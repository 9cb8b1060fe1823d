"""Scored systems side by side, each tested against the first."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from captioner.evaluation.leakage import joined_leakage
from captioner.evaluation.loading import EvaluateOptions
from captioner.metrics.results import ScoredResults
from captioner.metrics.significance import (
    SAMPLES,
    Difference,
    Interval,
    bootstrap_intervals,
    paired_test,
)
from captioner.runs import RunFolder
from extract.base.errors import CaptionerError, examples
from extract.base.progress import counted

if TYPE_CHECKING:
    from captioner.evaluation.evaluator import Evaluator


Found = TypeVar("Found")


@dataclass(frozen=True)
class Compared:
    name: str
    record: dict[str, Any]  # of its first member, but for `leakage`, which is of them all
    scores: dict[str, Interval]
    differences: dict[str, Difference]  # from the first system, for which this is empty
    failures: dict[str, str]
    members: list[str]  # its runs or files: several if they were grouped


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
        check_alike(first := first or references, references, f"{runs[0]} and {run}")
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


def check_alike(first: Mapping[Any, object], second: Mapping[Any, object], names: str) -> None:
    """Each holds its images' references."""
    if unshared := sorted(first.keys() ^ second.keys(), key=str):
        cause = f"do not caption the same images: {len(unshared):,} are in only one"
    elif unshared := [image for image in first if first[image] != second[image]]:
        cause = f"have different references for {len(unshared):,} image(s)"
    if unshared:
        raise CaptionerError(
            f"{names} {cause} ({examples(unshared)}); for runs, choose one file with --captions"
        )
