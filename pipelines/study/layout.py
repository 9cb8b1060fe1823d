"""What stands in each cell of a study's tables, whatever they are then written as."""

from itertools import product
from typing import NamedTuple

from extract.base.formats import Json
from pipelines.study.plan import Table
from pipelines.study.summary import Gain, Summary, direction

_LABELS = {"seeds": "Seeds"} | {f"Bleu_{n}": f"BLEU-{n}" for n in range(1, 5)}
_LABELS |= {key: key.replace("_", "-") for key in ("METEOR", "ROUGE_L", "SPICE", "CHAIRs")}
_LABELS |= {"CIDEr": "CIDEr-D", "log_likelihood": "Log-likelihood", "gain": "Gain (95% interval)"}
_LABELS |= {"validation_CIDEr": "Validation", "minutes": "Minutes", "parameters": "Parameters (M)"}
_LABELS |= {"chair_mentions": "Objects named"}
_ON_REQUEST = ("Bleu_1", "Bleu_2", "Bleu_3", "CHAIRi", "parameters")
# A factor, and decimals.
_UNITS = {"seeds": (1, 0), "minutes": (1, 0), "parameters": (1e-6, 2), "validation_CIDEr": (100, 1)}
_UNITS |= {"chair_mentions": (1, 0)}
_MARKS = {
    "†": "† marks an interval that leaves out 0; it counts both images and seeds.",
    "‡": "‡ has one seed on each side, so its interval counts only the images.",
    "*": "* is quoted, and was not measured here.",
}


class Cell(NamedTuple):
    text: str
    bold: bool = False
    cite: str = ""


class Grid(NamedTuple):
    caption: str
    header: list[str]
    groups: dict[str, list[list[Cell]]]  # by title, which the first may lack
    blocks: tuple[str, ...] = ()  # titles that share out all the columns but the first


def grids(summary: Summary) -> dict[str, Grid]:
    """By name, with that of the claims if there is any to judge."""
    found = {name: _grid(table, summary) for name, table in summary.plan.tables.items()}
    lines = []
    for text, gains in summary.claims.items():
        for gain in gains:
            row, other, score = gain.claim
            rows = f"{row} − {other}" + f", on {gain.split}" * (gain.split in summary.plan.tests)
            by_seed = ", ".join(f"{100 * value:+.1f}" for value in gain.by_seed)
            texts = [text * (gain is gains[0]), rows, _LABELS.get(score, score)]
            lines.append([*map(Cell, [*texts, _gain(gain), by_seed, gain.verdict])])
    header = ["Claim", "Rows", "Score", "Difference (95% interval)", "By seed", "Verdict"]
    compared = [name for its in summary.plan.claims.values() for claim in its for name in claim[:2]]
    caption = " ".join(["Differences times 100.", *_legend(lines), *summary.notes(compared)])
    return found | ({"Claims": Grid(caption, header, {"": lines})} if lines else {})


def _grid(table: Table, summary: Summary) -> Grid:
    splits = table.splits if summary.test else ["val"]
    figures = {(row["row"], row["split"]): row for row in summary.rows}
    shown = [row for at, row in figures.items() if at[0] in table.rows and at[1] in splits]
    columns = table.columns or _usual_columns(summary, shown)
    groups = {}
    for group, lines in table.groups.items():
        # For each line, the figures of each block.
        found = [
            (title, [figures.get((n, s), {}) for s in splits for n in names])
            for title, names in lines
        ]
        groups[group] = [(title, blocks) for title, blocks in found if any(blocks)]
    by_block = [*zip(*(blocks for its in groups.values() for _, blocks in its), strict=True)]

    def line(title: str, blocks: list[Json]) -> list[Cell]:
        pairs = product(zip(blocks, by_block, strict=True), columns)
        cells = (_cell(row, key, rivals, summary) for (row, rivals), key in pairs)
        return [_title(title, [*filter(None, blocks)], summary), *cells]

    cells = {group: [line(*one) for one in its] for group, its in groups.items() if its}
    said = ["validation" if split == "val" else split for split in splits]
    titles = product(said if said[1:] else [""], table.sides)
    has_seeds = any(row.get("seeds", 1) > 1 for row in shown)
    spread = ": the mean ± the standard deviation over seeds" * has_seeds
    parts = [table.title, f"Scores times 100 on the {' and '.join(said)} split{spread}."]
    if "gain" in columns and (baseline := summary.plan.baseline):
        parts.append(f"A gain is in CIDEr-D, over {summary.plan.rows[baseline].title}.")
    parts += _legend([one for its in cells.values() for one in its])
    parts += [f"§ {row['title']}: {row['leakage']}." for row in shown if row.get("leakage")]
    labels = [_LABELS.get(key, key) for key in columns] * len(splits) * len(table.sides)
    return Grid(
        " ".join(dict.fromkeys([*parts, *summary.notes(table.rows)])),
        ["Model", *labels],
        cells,
        tuple(filter(None, (", ".join(filter(None, its)) for its in titles))),
    )


def _usual_columns(summary: Summary, rows: list[Json]) -> list[str]:
    scores = [key for key in dict.fromkeys([*_LABELS, *summary.scores]) if key in summary.scores]
    keys = ["seeds", *scores, "gain", *["validation_CIDEr"] * summary.test, "minutes"]
    return [k for k in keys if k not in _ON_REQUEST and any(row.get(k) is not None for row in rows)]


def _title(title: str, rows: list[Json], summary: Summary) -> Cell:
    chosen = " / ".join(dict.fromkeys(filter(None, (row.get("chosen") for row in rows))))
    cites = filter(None, (summary.plan.rows[row["row"]].cite for row in rows))
    leaks = " §" * any(row.get("leakage") for row in rows)
    return Cell(", ".join(filter(None, [title, chosen])) + leaks, cite=next(cites, ""))


def _cell(row: Json, key: str, rivals: tuple[Json, ...], summary: Summary) -> Cell:
    if not isinstance(row.get(key), int | float):
        return Cell("–")
    if key == "gain":
        return Cell(_gain(summary.gains[row["row"], row["split"]]))
    is_score = key in summary.scores
    factor, decimals = (100, 1) if is_score else _UNITS.get(key, (1, 2))
    text = f"{factor * row[key]:.{decimals}f}"
    if is_score and (deviation := row.get(f"{key}_deviation")) is not None:
        text += f" ± {factor * deviation:.1f}"
    scores = [its[key] for its in (row, *rivals) if is_score and key in its]
    printed = [direction(key) * round(100 * score, 1) for score in scores]
    return Cell(text + "*" * ("quoted" in row), len(printed) > 2 and printed[0] == max(printed))


def _gain(gain: Gain) -> str:
    change = gain.difference
    value, low, high = (f"{100 * x:+.1f}" for x in (change.value, change.low, change.high))
    return f"{value} ({low} to {high})" + " †" * gain.significant + " ‡" * (not gain.counts_seeds)


def _legend(lines: list[list[Cell]]) -> list[str]:
    used = {cell.text[-1:] for line in lines for cell in line[1:]}
    return [meaning for mark, meaning in _MARKS.items() if mark in used]
