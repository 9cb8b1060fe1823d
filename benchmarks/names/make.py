"""Writes the bundled list of names: `python -m benchmarks.names.make SOURCES_FOLDER`.

The folder holds lvis.csv and the three lists of `PLAIN_SOURCES`. selection.txt says what is kept.
"""

import argparse
import csv
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import inflect

SELECTION = Path(__file__).with_name("selection.txt")
OUTPUT = Path(__file__).parents[2] / "captioner" / "names" / "names.tsv"
PLAIN_SOURCES = ["open-images-boxable.txt", "open-images-v1.txt", "ram.txt"]
CREDIT = """\
# Written by benchmarks/names/make.py. Selected, merged and grouped by a language model from:
# LVIS v1's categories (Gupta, Dollar and Girshick 2019; CC BY 4.0),
# Open Images' class names (Google; CC BY 4.0),
# Recognize Anything's tags (Zhang et al. 2023; Apache-2.0).
"""
ENTRY = re.compile(
    r"(?P<unsourced>\+)?(?P<name>[^~&>^(|]+?)(?:(?P<number>[~&])|>(?P<plural>[^^(|]+?))?"
    r"(?:(?P<qualified>\^)| \((?P<gloss>[^)]+)\))?(?:\|(?P<also>[^~&>^(]+))?"
)
ENGLISH = inflect.engine()


class Row(NamedTuple):
    name: str
    plural: str
    article: str
    broader: str
    gloss: str
    also: str
    sources: str = ""  # how many have it; a kind of picture that none has counts as common

    @property
    def synonyms(self) -> list[str]:
        return self.also.split("|") if self.also else []


def spelling(word: str) -> str:
    """The word without its case, accents, spaces, punctuation and parenthesis."""
    return re.sub(r"\(.*\)|[^a-z0-9]", "", unicodedata.normalize("NFKD", word.lower()))


def source_names(folder: Path) -> list[set[str]]:
    with (folder / "lvis.csv").open(encoding="utf-8") as file:
        names = [name for row in csv.DictReader(file) for name in row["synonyms"].split("|")]
    plain = [(folder / source).read_text(encoding="utf-8").splitlines() for source in PLAIN_SOURCES]
    return [{*map(spelling, listed)} for listed in (names, *plain)]


def selection() -> Iterator[tuple[Row, bool]]:
    """Each row, and whether it is marked as being in no source."""
    broader = ""
    for line in SELECTION.read_text(encoding="utf-8").splitlines():
        if line.startswith("["):
            broader = line.strip("[]")
        elif line and not line.startswith("#"):
            for text in line.split(", "):
                entry = ENTRY.fullmatch(text) or sys.exit(f"{SELECTION}: cannot read {text!r}")
                yield row_of(entry, broader), bool(entry["unsourced"])


def row_of(entry: re.Match[str], broader: str) -> Row:
    name = entry["name"]
    if entry["number"]:
        plural, article = name, "a pair of" if entry["number"] == "&" else ""
    else:
        plural, article = entry["plural"] or ENGLISH.plural_noun(name), ENGLISH.a(name).split()[0]
    gloss = f"{name} {broader}" if entry["qualified"] else entry["gloss"] or ""
    return Row(name, plural, article, broader, gloss, entry["also"] or "")


def in_sources(row: Row, sources: set[str]) -> bool:
    words = [row.name, row.plural, ENGLISH.singular_noun(row.name) or row.name, row.gloss]
    return any(spelling(word) in sources for word in words + row.synonyms if word)


def faults(entries: list[tuple[Row, bool]], sources: set[str]) -> Iterator[str]:
    rows = [row for row, _ in entries]
    for row, marked in entries:
        if marked == in_sources(row, sources):
            yield f"{row.name}: " + ("marked, but a source has it" if marked else "in no source")
    # Two senses of a word are told apart by their glosses.
    uses = Counter(
        word for row in rows for word in set(map(spelling, [row.gloss or row.name, *row.synonyms]))
    )
    yield from (f"{word}: listed {count} times" for word, count in uses.items() if count > 1)
    tops = Counter(row.name for row in rows if not row.broader)
    for broader in sorted({row.broader for row in rows if row.broader}):
        if tops[broader] != 1:
            yield f"[{broader}]: needs exactly one entry, with no broader name of its own"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", type=Path)
    lists = source_names(parser.parse_args().sources)
    sources = set().union(*lists)
    entries = list(selection())
    if found := list(faults(entries, sources)):
        sys.exit("\n".join(f"{SELECTION.name}: {fault}" for fault in found))
    rows = sorted((row for row, _ in entries), key=lambda row: (row.name.lower(), row.gloss))
    rows = [r._replace(sources=str(sum(in_sources(r, its) for its in lists) or 3)) for r in rows]
    lines = ["\t".join(row) + "\n" for row in [Row._fields, *rows]]
    OUTPUT.write_text(CREDIT + "".join(lines), encoding="utf-8")
    print(
        f"{len(sources)} candidates, {len(rows)} kept, "
        f"{sum(bool(row.broader) for row in rows)} with a broader name, "
        f"{sum(marked for _, marked in entries)} in no source"
    )


if __name__ == "__main__":
    main()
