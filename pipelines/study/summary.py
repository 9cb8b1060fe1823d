"""The figures of a study's tables: means over seeds, their spread, and what is significant."""

from dataclasses import dataclass
from statistics import fmean, stdev
from typing import NamedTuple

from captioner.evaluation.leakage import joined_leakage
from captioner.metrics.significance import Difference, paired_test
from extract.base.formats import Json
from pipelines.study.folder import RowResult, StudyFolder
from pipelines.study.plan import Row

_SAMPLES = 10_000  # The seeds' t distribution has long tails.


class Gain(NamedTuple):
    """In CIDEr-D, of one row over another."""

    rows: tuple[str, str]
    difference: Difference
    by_seed: list[float]  # where the two have the same seeds
    counts_seeds: bool  # False if each has one, so that only the images' noise is known

    @property
    def sign(self) -> int:
        """0 unless it is past both kinds of noise."""
        if self.difference.within_noise or not self.counts_seeds:
            return 0
        return 1 if self.difference.value > 0 else -1


@dataclass(frozen=True)
class Summary:
    split: str
    rows: list[Json]  # every figure, unrounded, and not times 100
    baseline: str | None  # its title
    gains: dict[str, Gain]  # over the baseline, by row
    claims: dict[str, list[Gain]]  # those whose rows are all complete
    missing: list[str]  # rows that are not


def summarise(folder: StudyFolder, split: str) -> Summary:
    plan = folder.plan
    results = {name: found for name, row in plan.rows.items() if (found := folder.result(row))}
    scores = {name: found.seeds[split] for name, found in results.items() if found.seeds[split]}

    def gain(name: str, other: str) -> Gain:
        ours, theirs = scores[name], scores[other]
        paired = plan.rows[name].seeds == plan.rows[other].seeds and len(ours) == len(theirs) > 1
        pairs = zip(ours, theirs, strict=True) if paired else ()
        return Gain(
            (name, other),
            paired_test(theirs, ours, paired=paired, samples=_SAMPLES)["CIDEr"],
            [first.overall["CIDEr"] - second.overall["CIDEr"] for first, second in pairs],
            len(ours) + len(theirs) > 2,
        )

    base = plan.baseline if plan.baseline in scores else None
    gains = {name: gain(name, base) for name in scores if base and name != base}
    rows = [_figures(plan.rows[name], results[name], split, gains.get(name)) for name in scores]
    claims = {
        claim: [gain(*pair) for pair in pairs]
        for claim, pairs in plan.claims.items()
        if all(name in scores for pair in pairs for name in pair)
    }
    missing = [name for name in plan.rows if name not in scores]
    return Summary(split, rows, base and plan.rows[base].title, gains, claims, missing)


def _figures(row: Row, result: RowResult, split: str, gain: Gain | None) -> Json:
    seeds, title = result.seeds[split], ", ".join(filter(None, [row.title, _said(result.chosen)]))
    found: Json = {"row": row.name, "title": title, "split": split, "seeds": len(seeds)}
    # With what the evaluation counted, such as the share of broken endings.
    for key, first in seeds[0].summary.items():
        if type(first) in (int, float):
            values = [one.summary[key] for one in seeds]
            found |= {key: fmean(values), f"{key}_deviation": stdev(values) if seeds[1:] else None}
    if gain:
        change = gain.difference
        found |= {"gain": change.value, "gain_low": change.low, "gain_high": change.high}
        found |= {"p_value": change.p_value, "significant": bool(gain.sign)}
    tried = zip(row.choices, result.tried, strict=True)
    return found | {
        "validation_CIDEr": max(result.tried),
        "minutes": result.minutes,
        "sweep": "; ".join(f"{_said(choice)}: {score:.4f}" for choice, score in tried if choice),
        "leakage": joined_leakage(one.summary for one in (*seeds, *result.seeds["val"])),
    }


def _said(choice: Json) -> str:
    said = (f"{key.removeprefix('decode.')} {value}" for key, value in choice.items())
    return ", ".join(said).replace("lookahead", "λ =")
