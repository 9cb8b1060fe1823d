"""The figures of a study's tables: means over seeds, their spread, and what is significant."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import product
from statistics import fmean, stdev
from typing import NamedTuple

from captioner.evaluation import likelihood
from captioner.evaluation.leakage import joined_leakage
from captioner.metrics.contract import Scores
from captioner.metrics.scoring import LOWER_IS_BETTER
from captioner.metrics.significance import Difference, paired_test, student_quantile
from extract.base.formats import Json
from pipelines.study.folder import RowResult, StudyFolder
from pipelines.study.plan import Claim, Plan, Row

_SAMPLES = 10_000
_RUNS_APART = 0.55  # the deviation of two runs' difference in CIDEr-D on an image of coco7k


class Gain(NamedTuple):
    """Of one row over another."""

    claim: Claim
    split: str
    difference: Difference
    by_seed: list[float]  # where the two have the same seeds
    counts_seeds: bool  # False if each has one, so that only the images' noise is known

    @property
    def significant(self) -> bool:
        return self.counts_seeds and not self.difference.within_noise

    @property
    def verdict(self) -> str:
        change, better = self.difference, direction(self.claim.score)
        if self.significant:
            return "Supported" if better * change.value > 0 else "Contradicted"
        most = math.ceil(1000 * max(better * change.low, better * change.high)) / 10
        return f"Any gain is under {most}" if self.counts_seeds else "Cannot tell"


@dataclass(frozen=True)
class Summary:
    plan: Plan
    test: bool
    rows: list[Json]  # on each split: every figure, unrounded, and not times 100
    scores: list[str]  # the keys of those that are scores
    gains: dict[tuple[str, str], Gain]  # over the baseline, by row and split
    claims: dict[str, list[Gain]]  # where both rows are complete
    lacking: dict[str, list[str]]  # rows and metrics, by what a caption says of them

    def notes(self, rows: Collection[str]) -> Iterator[str]:
        """For the caption of a table of those rows."""
        for why, names in self.lacking.items():
            if its := [n for n in dict.fromkeys(names) if n in rows or n not in self.plan.rows]:
                yield f"{why}: {', '.join(its)}."


def direction(score: str) -> int:
    """1 where more is better, and -1 where less is."""
    return -1 if score in LOWER_IS_BETTER else 1


def summarise(folder: StudyFolder) -> Summary:
    plan, splits = folder.plan, ["test", *folder.plan.tests, "val"]
    results = {name: found for name, row in plan.rows.items() if (found := folder.result(row))}
    scores = {(n, split): its for n in results for split, its in results[n].seeds.items()}
    tokens = {at: found for at, its in scores.items() if (found := its[0].summary.get("tokens"))}
    unlike = [at for at in tokens if tokens[at] != next(iter(tokens.values()))]
    scores |= {at: [*map(_without_likelihood, scores[at])] for at in unlike}

    def gains(claim: Claim) -> list[Gain]:
        sides = {split: [scores.get((name, split)) for name in claim[:2]] for split in splits}
        paired = plan.rows[claim.row].seeds == plan.rows[claim.other].seeds
        return [
            _gain(claim, split, ours, theirs, paired and len(ours) == len(theirs) > 1)
            for split, (ours, theirs) in sides.items()
            if ours and theirs and (split != "val") == folder.test
            if claim.score in ours[0].overall and claim.score in theirs[0].overall
        ]

    others = [Claim(n, plan.baseline) for n in results if plan.baseline and n != plan.baseline]
    over = {(claim.row, gain.split): gain for claim in others for gain in gains(claim)}
    rows, missing = [], []
    for split, (name, row) in product(splits, plan.rows.items()):
        if seeds := scores.get((name, split)):
            rows.append(_figures(row, results[name], split, seeds, over.get((name, split))))
        elif split in folder.splits_of(row) and name not in folder.left_out:
            rows += [_quoted(row, split)] if row.quoted else []
            missing += [] if row.quoted else [name]
    keys = [key for seeds in scores.values() for key in seeds[0].overall]
    keys += [key for row in plan.rows.values() for its in row.quoted.values() for key in its]
    lacking = {"Left out": folder.left_out, "Not complete": missing}
    lacking["Of another vocabulary, and so without a likelihood"] = [name for name, _ in unlike]
    for read in (name for name in plan.optional if name not in plan.inputs):
        readers = [n for n in results if any(read in its.reads for its in plan.rows[n].needs)]
        lacking[f"Without the input {read}"] = readers
    keys = [key for key in dict.fromkeys(keys) if key != "parameters"]
    claims = {text: [g for claim in its for g in gains(claim)] for text, its in plan.claims.items()}
    return Summary(plan, folder.test, rows, keys, over, claims, lacking)


def detectable_gains(folder: StudyFolder) -> dict[str, float]:
    """The least gain in CIDEr-D that four studies in five would find, by size of comparison."""
    plan, found = folder.plan, {}
    images = len(folder.contents.references("test" if folder.test else "val").images)
    pairs = [claim[:2] for claims in plan.claims.values() for claim in claims]
    for pair in pairs or [(name, plan.baseline or name) for name in plan.rows]:
        rows = [plan.rows[name] for name in pair]
        counts = [len(row.seeds) if row.trainers and not row.all_seeds else 1 for row in rows]
        paired = rows[0].seeds == rows[1].seeds and min(counts) > 2
        freedom = (counts[0] - 1 if paired else sum(counts) - 2) or math.inf
        error = _RUNS_APART * math.sqrt(fmean(1 / count for count in counts) / images)
        size = f"{images:,} images and {counts[0]} seed(s) against {counts[1]}"
        found[size] = error * (student_quantile(freedom, 0.95) + student_quantile(freedom, 0.6))
    return found


def _gain(claim: Claim, split: str, ours: list[Scores], theirs: list[Scores], paired: bool) -> Gain:
    key = claim.score
    sides = ([replace(s, overall={key: s.overall[key]}) for s in side] for side in (theirs, ours))
    pairs = zip(ours, theirs, strict=True) if paired else ()
    by_seed = [first.overall[key] - second.overall[key] for first, second in pairs]
    difference = paired_test(*sides, paired=paired, samples=_SAMPLES)[key]
    return Gain(claim, split, difference, by_seed, len(ours) + len(theirs) > 2)


def _without_likelihood(scores: Scores) -> Scores:
    overall, summary = (
        {key: value for key, value in its.items() if key != likelihood.KEY}
        for its in (scores.overall, scores.summary)
    )
    return replace(scores, overall=overall, summary=summary)


def _quoted(row: Row, split: str) -> Json:
    """Papers print millions of parameters, and scores times 100."""
    found = {k: v * 1e6 if k == "parameters" else v / 100 for k, v in row.quoted[split].items()}
    return {"row": row.name, "title": row.title, "split": split, **found, "quoted": True}


def _figures(
    row: Row, result: RowResult, split: str, seeds: list[Scores], gain: Gain | None
) -> Json:
    title = ", ".join(filter(None, [row.title, _said(result.chosen)]))
    found: Json = {"row": row.name, "title": title, "split": split, "seeds": len(seeds)}
    # With what the evaluation counted, such as the share of broken endings.
    for key, first in seeds[0].summary.items():
        if type(first) in (int, float):
            values = [one.summary[key] for one in seeds]
            found |= {key: fmean(values), f"{key}_deviation": stdev(values) if seeds[1:] else None}
    if gain:
        change = gain.difference
        found |= {"gain": change.value, "gain_low": change.low, "gain_high": change.high}
        found |= {"p_value": change.p_value, "significant": gain.significant}
    tried = zip(row.choices, result.tried, strict=False)
    return found | {
        "validation_CIDEr": max(result.tried, default=None),
        "minutes": result.minutes if row.trainers else None,
        "chosen": _said(result.chosen),
        "sweep": "; ".join(f"{_said(choice)}: {score:.4f}" for choice, score in tried if choice),
        "leakage": joined_leakage(one.summary for one in (*seeds, *result.validated)),
    }


def _said(choice: Json) -> str:
    keys = ("λ =" if key == "decode.lookahead" else key.removeprefix("decode.") for key in choice)
    return ", ".join(map("{} {}".format, keys, choice.values()))
