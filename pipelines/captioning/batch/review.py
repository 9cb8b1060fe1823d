"""A finished job as a person checks it: its captions, its pictures, and their corrections."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path

from extract.archives.reading import sources_of
from extract.base.errors import CaptionerError
from extract.base.formats import Json
from extract.base.outputs import claim_output
from extract.base.paths import PathLike
from extract.store.origins import is_unchanged, locate
from pipelines.captioning.batch.journal import journal_path, written_rows
from pipelines.captioning.batch.results import write_rows
from pipelines.captioning.output import Layout, Row, is_marked


class Review:
    """The file is read afresh for every call, since a job or an editor may have changed it."""

    def __init__(self, path: PathLike, format: str | None = None) -> None:
        self.path = Path(path)
        if not (self.path.is_file() and journal_path(self.path).is_file()):
            cause = "has no journal beside it" if self.path.exists() else "no such file"
            raise CaptionerError(f"{path}: {cause}; `caption --out` writes a file to review")
        format = "coco" if self.path.read_bytes().startswith(b'[{"image_id"') else format
        self._layout = partial(Layout, format, has_scores=False, out=self.path)
        if self._layout().format == "text":
            raise CaptionerError(f"{path}: has no column for a review; write .csv or .jsonl")
        self.cards()

    def cards(self) -> list[Json]:
        """One for each image, in the file's order."""
        layout = self._layout()
        self._known = {layout.text(layout.image(w[0])): w[1:] for w in written_rows(self.path)}
        cards = []
        for image, (first, *_) in _by_image(layout.read(self.path), layout).items():
            entry = self._entry(image)
            marks = {key: is_marked(entry | first, key) for key in ("reviewed", "needs_review")}
            offers = {key: entry.get(key) for key in ("confidence", "candidates", "names")}
            cards.append(
                {"image": image, "caption": layout.text(first["caption"])} | marks | offers
            )
        return cards

    def picture(self, image: str) -> Path | bytes:
        """Only the very one that the job captioned."""
        if not ((known := self._known.get(image)) and (place := locate(known[0]))):
            raise CaptionerError("the picture is not where it was captioned")
        if not is_unchanged(place, known[1]):
            raise CaptionerError("the picture has changed; run `caption` again")
        [source] = sources_of([place])
        return source

    def save(self, corrections: Mapping[str, tuple[str, str]]) -> dict[str, str | None]:
        """Takes each image's caption as the person saw it, and as they accepted it.

        Returns those that somebody else has changed meanwhile, which stay; None has no row.
        """
        layout, conflicts = self._layout(), {}

        def corrected() -> Iterator[Row]:
            images = _by_image(rows := [*layout.read(self.path)], layout)
            for image, (seen, text) in corrections.items():
                now = layout.text(images[image][0]["caption"]) if image in images else None
                if now in (seen, text):
                    _accept(images[image], text, layout, self._entry(image))
                else:
                    conflicts[image] = now
            layout.add_columns(["reviewed"])
            yield from filter(None, rows)

        with claim_output(self.path):
            write_rows(self.path, layout, corrected())
        return conflicts

    def _entry(self, image: str) -> Json:
        return self._known[image][2] if image in self._known else {}


def _by_image(rows: Iterable[Row], layout: Layout) -> dict[str, list[Row]]:
    images: dict[str, list[Row]] = {}
    for row in rows:
        images.setdefault(layout.text(row[layout.image_key]), []).append(row)
    return images


def _accept(rows: list[Row], text: str, layout: Layout, entry: Json) -> None:
    """The model's other sentences go, or `train` would learn them. A row that goes is emptied."""
    (first, *others), yes = rows, 1 if layout.format == "csv" else True
    if text != layout.text(first["caption"]):
        first["caption"] = layout.cell(text)
        for stale in layout.own_keys & {"words", "probabilities"}:
            first.pop(stale, None)
    if "needs_review" in first:
        first["needs_review"] = type(yes)()
    first["reviewed"] = first["reviewed"] if is_marked(first, "reviewed") else yes
    offered = {found["caption"] for found in entry.get("candidates", ())}
    for row in (row for row in others if layout.text(row["caption"]) in offered):
        row["caption"] = ""
        if not any(row[key] for key in row.keys() - layout.own_keys):
            row.clear()
