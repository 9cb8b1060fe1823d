"""Captions as text, JSON, JSON Lines, CSV or COCO results."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from extract.base.errors import CaptionerError, SettingsError
from extract.base.paths import printable
from extract.store.matching import coco_id

if TYPE_CHECKING:
    from pipelines.captioning.caption import Caption

Entry = dict[str, Any]  # a caption as JSON, with every candidate

FORMATS = ("text", "jsonl", "json", "csv", "coco")
_BY_SUFFIX = {".txt": "text", ".tsv": "text", ".jsonl": "jsonl", ".json": "json", ".csv": "csv"}
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def entry_of(caption: "Caption") -> Entry:
    distinct: dict[str, Entry] = {}  # Both directions may have written the same sentence.
    for found in caption.candidates:
        about = {"caption": found.text, "logprob": found.logprob, "direction": found.direction}
        distinct.setdefault(found.text, about)
    return {
        **distinct[caption.text],
        "confidence": caption.confidence,
        "words": [*caption.words],
        "probabilities": [round(probability, 4) for probability in caption.probabilities],
        "candidates": [*distinct.values()],
    }


@dataclass(frozen=True)
class Layout:
    format: str = "text"
    n_best: int = 1
    min_confidence: float | None = None

    @classmethod
    def of(
        cls, format: str | None, out: Path | None, n_best: int, min_confidence: float | None
    ) -> "Layout":
        """The format is by default that of the file's suffix."""
        format = format or (_BY_SUFFIX.get(out.suffix.lower()) if out else "text")
        if format not in FORMATS:
            raise SettingsError(f"{out}: name its --format, which is one of {', '.join(FORMATS)}")
        if n_best < 1 or not 0 <= (min_confidence or 0) <= 1:
            raise SettingsError("--n-best must be at least 1, and --min-confidence from 0 to 1")
        if out and format == "text" and min_confidence is not None:
            raise SettingsError(f"{out}: has no column for --min-confidence; write .csv or .jsonl")
        if format == "coco" and n_best > 1:
            raise SettingsError(f"--n-best {n_best} is above the 1 on offer; COCO results hold one")
        return cls(format, n_best, min_confidence)

    def check_candidates(self, most: int) -> None:
        if self.n_best > most:
            raise SettingsError(
                f"--n-best {self.n_best} is above the {most} on offer; "
                "raise decode.beam or decode.samples"
            )

    def check_names(self, names: Iterable[str]) -> None:
        seen = set()
        for image in map(_image_id, names if self.format == "coco" else ()):
            if image in seen:
                raise CaptionerError(f"two images have the COCO id {image}; use --format jsonl")
            seen.add(image)

    def flags(self, entry: Entry) -> bool:
        return self.min_confidence is not None and entry["confidence"] < self.min_confidence

    def lines(self, entries: Iterable[tuple[str, Entry]]) -> Iterator[str]:
        """The output, piece by piece. `entries` come with their images' names."""
        flagging, listed = self.min_confidence is not None, self.format in ("json", "coco")
        if self.format == "csv":
            yield "image,caption,logprob" + ",confidence,needs_review" * flagging + "\n"
        before = "["
        for given, entry in entries:
            name, flagged = printable(given), self.flags(entry)
            if listed:
                yield before + json.dumps(self._as_json(name, entry))
                before = ", "
            elif self.format == "jsonl":
                yield json.dumps(self._as_json(name, entry)) + "\n"
            for found in entry["candidates"][: self.n_best]:
                if self.format == "text":
                    yield f"{name}\t{found['caption']}" + "\tneeds review" * flagged + "\n"
                elif self.format == "csv":
                    more = [round(entry["confidence"], 4), int(flagged)] if flagging else []
                    yield _csv_row([name, found["caption"]], [round(found["logprob"], 4), *more])
        if listed:
            yield "[]\n" if before == "[" else "]\n"

    def _as_json(self, name: str, entry: Entry) -> Entry:
        shown = {"image": name, **entry, "candidates": entry["candidates"][: self.n_best]}
        if self.n_best == 1:
            del shown["candidates"]
        if self.format == "coco":
            shown = {"image_id": _image_id(name), "caption": entry["caption"]}
        return shown | ({} if self.min_confidence is None else {"needs_review": self.flags(entry)})


def spreadsheet_text(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running a cell as a formula."""
    return f"'{text}" if text.lstrip(" ").startswith(_FORMULA_STARTS) else text


def _csv_row(texts: list[str], numbers: list[float]) -> str:
    row = io.StringIO()
    csv.writer(row, quoting=csv.QUOTE_NONNUMERIC).writerow(
        [*map(spreadsheet_text, texts), *numbers]
    )
    return row.getvalue().removesuffix("\r\n") + "\n"


def _image_id(name: str) -> int | str:
    """The number in its COCO file name, or else its name."""
    number = coco_id(PurePath(name).stem)
    return name if number is None else number
