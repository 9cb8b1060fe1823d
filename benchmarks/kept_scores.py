"""A plan's tables from the test scores kept in `scores/`: `python -m benchmarks.kept_scores PLAN`.

A study stays on the machine that made its store. Its scores are small, so seeds can be trained
on several machines and then judged together.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import click

from captioner.metrics.contract import Scores
from extract.base.formats import Json
from pipelines.study import tables
from pipelines.study.folder import RowResult, StudyFolder
from pipelines.study.plan import Plan, Row, read_plan
from pipelines.study.summary import summarise

PLANS, KEPT = Path(__file__).parent / "plans", Path(__file__).parent / "scores"
_RECORDED = ("parameters", "chair_mentions", "tokens", "leakage")


def keep(study: StudyFolder, path: Path) -> None:
    """Add a line for each row and seed that the study has scored, unless one is there."""
    kept = {(line["row"], line["seed"]) for line in _read(path)}
    new = [line for line in _lines(study) if (line["row"], line["seed"]) not in kept]
    with path.open("a") as file:
        file.write("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in new))


def _lines(study: StudyFolder) -> Iterator[Json]:
    """Only an interval needs each image's score, and hundredths are enough for it."""
    claims = [claim for its in study.plan.claims.values() for claim in its]
    for name, row in study.plan.rows.items():
        keys = sorted({"CIDEr", *(claim.score for claim in claims if name in claim[:2])})
        result = study.result(row)
        seeds = result.seeds.get("test", []) if result else []
        for seed, scores in zip(row.seeds, seeds, strict=False):
            images = [scores.per_image[image] for image in sorted(scores.per_image)]
            yield {
                "row": name,
                "seed": seed,
                "overall": scores.overall,
                "record": {key: scores.summary[key] for key in _RECORDED if key in scores.summary},
                "images": {key: [round(100 * image[key]) for image in images] for key in keys},
            }


def _read(path: Path) -> list[Json]:
    return [*map(json.loads, path.read_text().splitlines())] if path.exists() else []


class KeptStudy(StudyFolder):
    """Each row has the seeds that were kept of it."""

    def __init__(self, plan: Plan, path: Path) -> None:
        self._kept: dict[str, dict[int, Json]] = {name: {} for name in plan.rows}
        for line in sorted(_read(path), key=lambda line: line["seed"]):
            self._kept[line["row"]][line["seed"]] = line
        rows = {name: replace(row, seeds=(*self._kept[name],)) for name, row in plan.rows.items()}
        super().__init__(replace(plan, rows=rows), path, test=True)

    def result(self, row: Row) -> RowResult | None:
        seeds = [*map(_scores, self._kept[row.name].values())]
        return RowResult({}, [], {"test": seeds}, [], 0) if seeds else None


def _scores(line: Json) -> Scores:
    by_key = line["images"]
    images = [
        {key: value / 100 for key, value in zip(by_key, values, strict=True)}
        for values in zip(*by_key.values(), strict=True)
    ]
    overall = line["overall"]
    return Scores(overall, dict(enumerate(images)), summary=overall | line["record"])


@click.command()
@click.argument("plan", type=click.Choice(sorted(path.stem for path in KEPT.glob("*.jsonl"))))
def main(plan: str) -> None:
    """Print the tables and verdicts of PLAN. It needs no data."""
    read = read_plan(PLANS / f"{plan}.toml", {"features": "unread", "captions": "unread"})
    click.echo(tables.markdown(summarise(KeptStudy(read, KEPT / f"{plan}.jsonl"))))


if __name__ == "__main__":
    main()
