"""A study's summary as Markdown, LaTeX and CSV. A user's titles stay text in each."""

import io
import re
from collections.abc import Callable, Iterator
from csv import DictWriter
from typing import Any

from pipelines.captioning.output import spreadsheet_text
from pipelines.study.summary import Figure, Gain, Line, Summary

_COLUMNS = {
    "Bleu_4": "BLEU-4",
    "METEOR": "METEOR",
    "ROUGE_L": "ROUGE-L",
    "SPICE": "SPICE",
    "CHAIRs": "CHAIRs",
    "CIDEr": "CIDEr-D",
}
_VERDICTS = {1: "Supported", -1: "Contradicted", 0: "Cannot tell"}
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "λ": r"$\lambda$",
    "²": "$^2$",
    "†": r"$\dagger$",
    "‡": r"$\ddagger$",
}


def markdown(summary: Summary) -> str:
    lines = [*_markdown_table(_cells(summary)), "", _markdown_text(_caption(summary))]
    if summary.claims:
        rows = [["Claim", "Rows", "CIDEr-D (95% interval)", "By seed", "Verdict"]]
        for claim, gains in summary.claims.items():
            for gain in gains:
                by_seed = ", ".join(f"{100 * value:+.1f}" for value in gain.by_seed)
                first = claim * (gain is gains[0])
                rows.append(
                    [first, " − ".join(gain.rows), _gain(gain), by_seed, _VERDICTS[gain.sign]]
                )
        lines += ["", *_markdown_table(rows)]
    return "\n".join([*lines, ""])


def latex(summary: Summary) -> str:
    """It needs the booktabs package."""
    header, *rows = _rows(_cells(summary), _latex_text, "{} \\\\", " & ")
    columns = "l" + "r" * (len(_cells(summary)[0]) - 1)
    lines = [r"\begin{table}", r"\centering", rf"\caption{{{_latex_text(_caption(summary))}}}"]
    lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


def csv(summary: Summary) -> str:
    rows, text = records(summary), io.StringIO()
    writer = DictWriter(text, [*dict.fromkeys(key for row in rows for key in row)] or ["row"])
    writer.writeheader()
    for row in rows:
        writer.writerow({k: spreadsheet_text(v) if type(v) is str else v for k, v in row.items()})
    return text.getvalue()


def records(summary: Summary) -> list[dict[str, Any]]:
    """Every figure, unrounded, and not times 100."""
    found = []
    for line in summary.lines:
        row = line.result.row
        record = {"row": row.name, "title": _title(line), "split": summary.split}
        numbers: dict[str, Any] = {"seeds": len(line.result.validation)}
        for key, (mean, deviation) in line.scores.items():
            numbers |= {key: mean, f"{key}_deviation": deviation}
        if line.gain:
            change = line.gain.difference
            numbers |= {"gain": change.value, "gain_low": change.low, "gain_high": change.high}
            numbers |= {"p_value": change.p_value, "significant": bool(line.gain.sign)}
        numbers |= {"validation_CIDEr": line.validation, "minutes": line.result.minutes}
        choices = zip(row.choices, line.result.tried, strict=True)
        sweep = "; ".join(
            f"{_settings(choice)}: {score:.4f}" for choice, score in choices if choice
        )
        found.append(record | numbers | {"sweep": sweep})
    return found


def _cells(summary: Summary) -> list[list[str]]:
    keys = [key for key in _COLUMNS if any(key in line.scores for line in summary.lines)]
    columns: dict[str, Callable[[Line], str]] = {"Model": _title}
    columns["Seeds"] = lambda line: str(len(line.result.validation))
    for key in keys:
        columns[_COLUMNS[key]] = lambda line, key=key: _figure(line.scores[key])  # type: ignore[misc]
    if summary.baseline:
        columns["Gain (95% interval)"] = lambda line: _gain(line.gain) if line.gain else ""
    if summary.split == "test":
        columns["Validation"] = lambda line: f"{100 * line.validation:.1f}"
    columns["Minutes"] = lambda line: f"{line.result.minutes:.0f}"
    return [[*columns], *([cell(line) for cell in columns.values()] for line in summary.lines)]


def _caption(summary: Summary) -> str:
    split = "test" if summary.split == "test" else "validation"
    parts = [
        f"Scores times 100 on the {split} split: the mean ± the standard deviation over seeds."
    ]
    if summary.baseline:
        parts.append(f"A gain is in CIDEr-D, over {summary.baseline}.")
    if summary.baseline or summary.claims:
        parts.append(
            "Its interval counts both images and seeds, and † marks one that leaves out 0. "
            "With one seed on each side (‡), it counts only the images."
        )
    if summary.missing:
        parts.append(f"Not complete: {', '.join(summary.missing)}.")
    return " ".join(parts)


def _title(line: Line) -> str:
    return ", ".join(filter(None, [line.result.row.title, _settings(line.result.chosen)]))


def _settings(choice: dict[str, Any]) -> str:
    said = (f"{key.removeprefix('decode.')} {value}" for key, value in choice.items())
    return ", ".join(said).replace("lookahead", "λ =")


def _figure(figure: Figure) -> str:
    spread = "" if figure.deviation is None else f" ± {100 * figure.deviation:.1f}"
    return f"{100 * figure.mean:.1f}{spread}"


def _gain(gain: Gain) -> str:
    change = gain.difference
    value, low, high = (f"{100 * x:+.1f}" for x in (change.value, change.low, change.high))
    return f"{value} ({low} to {high})" + (" †" if gain.sign else "" if gain.counts_seeds else " ‡")


def _rows(cells: list[list[str]], text: Callable[[str], str], form: str, gap: str) -> Iterator[str]:
    return (form.format(gap.join(map(text, row))) for row in cells)


def _markdown_table(cells: list[list[str]]) -> list[str]:
    header, *rows = _rows(cells, _markdown_text, "| {} |", " | ")
    return [header, "|" + "---|" * len(cells[0]), *rows]


def _markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(text.split()))


def _latex_text(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in " ".join(text.split()))
