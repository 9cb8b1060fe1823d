"""A study's summary as Markdown, LaTeX and CSV. A user's titles stay text in each."""

import io
import re
import unicodedata
from csv import DictWriter

from extract.base.formats import Json
from extract.base.safe_text import spreadsheet_text, terminal_text
from pipelines.study.layout import Cell, Grid, grids
from pipelines.study.summary import Summary

# For a character that LaTeX's own fonts lack. XeLaTeX and LuaLaTeX take it from the document's.
CODE_POINT = r'\providecommand{\codepoint}[1]{\ifdefined\Umathcode\char"#1\relax\else{[U+#1]}\fi}'
# A table that is too wide shrinks to fit, in a document that has graphicx.
_FIT = r"\providecommand{\resizebox}[3]{#3}"
_FIT += r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"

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
    return "\n".join(map(_markdown_table, grids(summary).values()))


def latex(summary: Summary) -> str:
    """It needs the booktabs package."""
    return "\n".join(_latex_table(*named) for named in grids(summary).items())


def forecast(costs: list[Json], gains: dict[str, float]) -> str:
    """What a dry run found, as Markdown."""
    lines = []
    for cost in costs:
        epochs = ", ".join(f"{stage} {count}" for stage, count in cost["epochs"].items())
        texts = cost["row"], str(cost["runs"]), epochs, f"{cost['hours']:,.2f}"
        lines.append([*map(Cell, texts)])
    runs, hours = (sum(cost[key] for cost in costs) for key in ("runs", "hours"))
    said = [f"{runs} run(s) to train: about {hours:,.1f} hours on this device, one after another."]
    for size, gain in gains.items():
        least = f"about {100 * gain:.1f} in CIDEr-D"
        said.append(f"With {size}, the smallest gain to be detected is {least}.")
    return _markdown_table(Grid(" ".join(said), ["Row", "Runs", "Epochs", "Hours"], {"": lines}))


def csv(summary: Summary) -> str:
    rows, text = summary.rows, io.StringIO()
    writer = DictWriter(text, [*dict.fromkeys(key for row in rows for key in row)] or ["row"])
    writer.writeheader()
    for row in rows:
        writer.writerow({k: spreadsheet_text(v) if type(v) is str else v for k, v in row.items()})
    return text.getvalue()


def _markdown_table(grid: Grid) -> str:
    def written(cell: Cell) -> str:
        text = _markdown_text(cell.text)
        return (f"**{text}**" if cell.bold else text) + f" [@{cell.cite}]" * bool(cell.cite)

    lines, width = [[*map(Cell, grid.header)]], len(grid.header)
    if grid.blocks:
        rest = [""] * ((width - 1) // len(grid.blocks) - 1)
        titles = [Cell(text) for title in grid.blocks for text in (title, *rest)]
        lines.insert(0, [Cell(""), *titles])
    for title, its in grid.groups.items():
        lines += [[Cell(title, bold=True), *[Cell("")] * (width - 1)]] * bool(title) + its
    first, *others = (f"| {' | '.join(map(written, line))} |" for line in lines)
    return "\n".join([first, "|" + "---|" * width, *others, "", _markdown_text(grid.caption), ""])


def _latex_table(name: str, grid: Grid) -> str:
    def written(cell: Cell) -> str:
        text = re.sub(r"(?<![^ (])-(?=\d)", "$-$", latex_text(cell.text))
        cite = rf"~\cite{{{cell.cite}}}" if cell.cite else ""
        return (rf"\textbf{{{text}}}" if cell.bold else text) + cite

    width, body = len(grid.header), []
    if grid.blocks:
        each = (width - 1) // len(grid.blocks)
        spans = (rf" & \multicolumn{{{each}}}{{c}}{{{latex_text(title)}}}" for title in grid.blocks)
        rules = (rf"\cmidrule(lr){{{n}-{n + each - 1}}}" for n in range(2, width + 1, each or 1))
        body += ["".join(spans) + r" \\", "".join(rules)]
    body.append(" & ".join(map(latex_text, grid.header)) + r" \\")
    for title, its in grid.groups.items():
        heading = rf"\multicolumn{{{width}}}{{l}}{{\emph{{{latex_text(title)}}}}} \\"
        body += [r"\midrule", *[heading] * bool(title)]
        body += [" & ".join(map(written, line)) + r" \\" for line in its]
    kind = "table*" if grid.blocks else "table"
    caption = rf"\caption{{{latex_text(grid.caption)}}}" + rf"\label{{tab:{name}}}" * bool(name)
    start = [rf"\begin{{{kind}}}", CODE_POINT, r"\centering", caption, _FIT]
    start += [rf"\begin{{tabular}}{{l{'r' * (width - 1)}}}", r"\toprule"]
    return "\n".join([*start, *body, r"\bottomrule", r"\end{tabular}}", rf"\end{{{kind}}}", ""])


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
