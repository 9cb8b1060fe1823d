"""A study's summary as Markdown, LaTeX and CSV. A user's titles stay text in each."""

import io
import re
import unicodedata
from csv import DictWriter

from extract.base.safe_text import spreadsheet_text, terminal_text
from pipelines.study.summary import Gain, Summary

_COLUMNS = {"Bleu_4": "BLEU-4", "METEOR": "METEOR", "ROUGE_L": "ROUGE-L", "SPICE": "SPICE"}
_COLUMNS |= {"CHAIRs": "CHAIRs", "CIDEr": "CIDEr-D"}
_VERDICTS = {1: "Supported", -1: "Contradicted", 0: "Cannot tell"}

# For a character that LaTeX's own fonts lack. XeLaTeX and LuaLaTeX take it from the document's.
CODE_POINT = r'\providecommand{\codepoint}[1]{\ifdefined\Umathcode\char"#1\relax\else{[U+#1]}\fi}'

_NAMES = {"\\": "textbackslash", "~": "textasciitilde", "^": "textasciicircum", "|": "textbar"}
_NAMES |= {"<": "textless", ">": "textgreater", "§": "S", "ß": "ss", "ø": "o", "ł": "l", "æ": "ae"}
_NAMES |= {"–": "textendash", "—": "textemdash", "’": "textquoteright"}
_MATH = {"±": "pm", "×": "times", "→": "to", "†": "dagger", "‡": "ddagger"}
_MATH |= {c: unicodedata.name(c).split()[-1].lower() for c in "αβγδεζηθικμνξπρστυφχψω"}
_MATH |= {c: unicodedata.name(c).split()[-1].title() for c in "ΓΔΘΞΠΣΦΨΩ"}
_SPELT = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[*"},  # which `\\` would take for options
    **{character: f"\\{name}{{}}" for character, name in _NAMES.items()},
    **{c: f"$\\{name}$" for c, name in (_MATH | {"λ": "lambda", "Λ": "Lambda"}).items()},
    "²": "$^2$",
    "−": "$-$",
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))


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
    cells = _cells(summary)
    header, *rows = (" & ".join(map(latex_text, row)) + r" \\" for row in cells)
    lines = [r"\begin{table}", CODE_POINT, r"\centering"]
    lines += [rf"\caption{{{latex_text(_caption(summary))}}}"]
    columns = "l" + "r" * (len(cells[0]) - 1)
    lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


def csv(summary: Summary) -> str:
    rows, text = summary.rows, io.StringIO()
    writer = DictWriter(text, [*dict.fromkeys(key for row in rows for key in row)] or ["row"])
    writer.writeheader()
    for row in rows:
        writer.writerow({k: spreadsheet_text(v) if type(v) is str else v for k, v in row.items()})
    return text.getvalue()


def _cells(summary: Summary) -> list[list[str]]:
    rows, gains = summary.rows, [summary.gains.get(row["row"]) for row in summary.rows]
    columns = {"Model": [row["title"] + " §" * bool(row["leakage"]) for row in rows]}
    columns["Seeds"] = [str(row["seeds"]) for row in rows]
    for key, label in _COLUMNS.items():
        if rows and key in rows[0]:
            columns[label] = [_figure(row[key], row[f"{key}_deviation"]) for row in rows]
    if summary.baseline:
        columns["Gain (95% interval)"] = [_gain(gain) if gain else "" for gain in gains]
    if summary.split == "test":
        columns["Validation"] = [_figure(row["validation_CIDEr"], None) for row in rows]
    columns["Minutes"] = [f"{row['minutes']:.0f}" for row in rows]
    return [[*columns], *map(list, zip(*columns.values(), strict=True))]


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
    parts += [f"§ {row['title']}: {row['leakage']}." for row in summary.rows if row["leakage"]]
    if summary.missing:
        parts.append(f"Not complete: {', '.join(summary.missing)}.")
    return " ".join(parts)


def _figure(mean: float, deviation: float | None) -> str:
    return f"{100 * mean:.1f}" + ("" if deviation is None else f" ± {100 * deviation:.1f}")


def _gain(gain: Gain) -> str:
    change = gain.difference
    value, low, high = (f"{100 * x:+.1f}" for x in (change.value, change.low, change.high))
    return f"{value} ({low} to {high})" + (" †" if gain.sign else "" if gain.counts_seeds else " ‡")


def _markdown_table(cells: list[list[str]]) -> list[str]:
    header, *rows = (f"| {' | '.join(map(_markdown_text, row))} |" for row in cells)
    return [header, "|" + "---|" * len(cells[0]), *rows]


def _markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", terminal_text(" ".join(text.split())))


def latex_text(text: str) -> str:
    """Any text as ASCII that pdflatex sets with no package."""
    plain = unicodedata.normalize("NFC", terminal_text(" ".join(text.split())))
    return "".join(map(_latex_character, plain))


def _latex_character(character: str) -> str:
    if character.isascii() or character in _SPELT:
        return _SPELT.get(character, character)
    letter, accent = (apart := unicodedata.normalize("NFD", character))[0], apart[1:]
    if letter.isascii() and accent in _ACCENTS:
        return f"\\{_ACCENTS[accent]}{{{letter}}}"
    return f"\\codepoint{{{ord(character):04X}}}"
