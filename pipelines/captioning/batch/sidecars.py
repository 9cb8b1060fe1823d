"""A caption in a file beside its image. A journal in each folder says which of them are ours."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby, tee
from pathlib import Path
from typing import NamedTuple

from captioner.data.caption_files.shapes.sidecars import pair
from extract.base.errors import SettingsError
from extract.base.files import PARTIAL_SUFFIX, atomic_write
from extract.base.formats import Format, Json
from extract.base.outputs import OutputError
from extract.store.origins import Version
from pipelines.captioning.batch.items import Item, Outcome, Tally, stamp_if_any
from pipelines.captioning.batch.journal import Journal, open_database

SIDECARS = Format("captioner-sidecars", remedy="remove it, and these sidecars count as your own")

_SCHEMA = "CREATE TABLE sidecars (image BLOB PRIMARY KEY, record TEXT);"
_PLAIN = ("txt", "text", "caption")
_HOLDS_A_CAPTION = re.compile(rb'"(caption|text)\w*"\s*:', re.IGNORECASE)
_OPEN_FOLDERS = 32  # A list from `find` returns to each folder after those below it.
_MOST_BLANK = 8  # bytes in a file that may be no more than a byte-order mark and line breaks


class Record(NamedTuple):
    captions: tuple[str, ...] = ()  # ours; two while one is replacing the other
    version: Version = Version()  # of the image
    model: str = ""  # a digest of the job's fingerprint
    stamp: int = 0  # of the sidecar
    figures: str = ""  # the folder in which one was drawn with the caption
    is_correction: bool = False  # whether the caption is a person's, from the file of `--out`


class Sidecars:
    def __init__(
        self, kinds: Sequence[type["Folder"]], fingerprint: Json, overwrite: bool, tally: Tally
    ) -> None:
        said = sorted(fact for fact in fingerprint.items() if fact[1])
        self._model = hashlib.sha256(json.dumps(said).encode()).hexdigest()[:16]
        self._overwrite, self._tally = overwrite, tally
        self._folders = lru_cache(_OPEN_FOLDERS)(lambda path: [kind(path) for kind in kinds])
        self.corrections: dict[str, str] = {}  # by image; they take the place of our captions

    def checked(self, items: Iterable[Item], journal: Journal | None) -> Iterator[Item]:
        """Those that can have one. A `journal` that is new is told what the folders' own know."""
        for item in items:
            if item.image and item.image.fault:  # It is skipped, and a.txt is not for a.dng.
                yield item
                continue
            if not item.image or item.image.member or item.path.suffix in (".txt", ".xmp"):
                raise SettingsError(f"{item.name}: a sidecar needs a plain image file to be beside")
            wanted = [self._wants(its, item, journal) for its in self._folders(item.path.parent)]
            if any(wanted):
                yield item
            else:
                self._tally.kept["sidecars"] += len(wanted)

    def _wants(self, folder: "Folder", item: Item, journal: Journal | None) -> bool:
        image, record = item.path.name, self._record(folder, item, Record())
        if twins := folder.twins.get(folder.sidecar(image).name):
            raise SettingsError(
                f"{item.path.parent}: {' and '.join(twins)} would share a sidecar; rename one"
            )
        if record.model == self._model:
            if journal:
                known = {"caption": record.captions[0], "figures": record.figures}
                journal.put(Outcome(item, record.version, known))
        elif (text := folder.text(image, record)) not in record.captions:
            return not journal or text == "" or "sidecars" in self._tally.discard
        elif record.model and not self._overwrite:
            raise OutputError(
                f"{folder.sidecar(image)}: is from another model or other settings; pass "
                "--overwrite to caption again all that nobody has corrected"
            )
        return True

    def _record(self, folder: "Folder", item: Item, default: Record) -> Record:
        """A correction that we delivered is ours to replace only by another, or if given up."""
        record = folder.records.get(item.path.name, default)
        may_go = item.name in self.corrections or "corrections" in self._tally.discard
        return Record() if record.is_correction and not may_go else record

    def write(self, outcomes: Iterable[Outcome]) -> None:
        for place, group in groupby(outcomes, lambda outcome: outcome.item.path.parent):
            folders = self._folders(place)
            for folder, its in zip(folders, tee(group, len(folders)), strict=True):
                self._write(folder, its)

    def _write(self, folder: "Folder", outcomes: Iterable[Outcome]) -> None:
        due, settled = {}, {}
        for item, version, entry, _, is_current, *_ in outcomes:
            image, captions = item.path.name, (entry["caption"],) if entry else ()
            # Without a record, a sidecar that has the caption in the job's journal is ours.
            record = self._record(folder, item, Record(captions))
            if (theirs := self.corrections.get(item.name)) is not None:
                captions = (theirs,) if theirs else ()
            figures = (entry or {}).get("figures", "")
            new = Record(captions, version, self._model, 0, figures, bool(theirs))
            text = folder.text(image, record)
            if not is_current:
                settled[image] = record
            elif not captions:
                if text in record.captions:  # of a picture or a row that is no longer there
                    folder.put(image, "")
            elif text in captions:
                settled[image] = new._replace(stamp=stamp_if_any(folder.sidecar(image)))
            elif text in ("", *record.captions) or not self._tally.keeps("sidecars"):
                due[image] = Record(captions + record.captions, is_correction=bool(theirs))
                settled[image] = new
            else:
                settled[image] = new
                if record.version.digest not in ("", version.digest):
                    self._tally.outdated.add(str(item.path))
        folder.note(due)  # first, so that after a kill both the old and the new are known as ours
        for image, record in due.items():
            folder.put(image, record.captions[0])
            settled[image] = settled[image]._replace(stamp=stamp_if_any(folder.sidecar(image)))
        folder.note(settled)


class Folder:
    """Its captions as `train` would find them, which may be `a.jpg.txt` or `a.json` too."""

    journal_name = ".sidecars.journal"
    suffixes: tuple[str, ...] = _PLAIN

    def __init__(self, path: Path) -> None:
        for partial in path.glob(f".*.????????{PARTIAL_SUFFIX}"):  # what a killed job left
            if partial.name.split(".")[-3] in self.suffixes:
                partial.unlink(missing_ok=True)
        self.path, names = path, sorted(entry.name for entry in path.iterdir())
        self.twins: dict[str, list[str]] = {}  # images that would share a sidecar, by its name
        self.records: dict[str, Record] = {}  # by image
        self.pair(names)
        if self.journal_name in names:
            with open_database(path / self.journal_name, SIDECARS, _SCHEMA) as database:
                for image, text in database.execute("SELECT image, record FROM sidecars"):
                    captions, version, *rest = json.loads(text)
                    record = Record(tuple(captions), Version(*version), *rest)
                    self.records[os.fsdecode(image)] = record

    def pair(self, names: list[str]) -> None:
        pairs = [(image, name, f) for name, (images, f) in pair(names).items() for image in images]
        self._plain = {image: name for image, name, field in pairs if field in _PLAIN}
        self._json = {image: name for image, name, field in pairs if field == "json"}
        possible = pair([*names, *(f"{Path(name).stem}.txt" for name in names)])
        self.twins = {name: images for name, (images, _) in possible.items() if len(images) > 1}

    def sidecar(self, image: str) -> Path:
        return self.path / self._plain.get(image, f"{Path(image).stem}.txt")

    def text(self, image: str, record: Record) -> str | None:
        """Its caption, or "" for none. None is one that cannot be ours, and is left unread."""
        if not (path := self.sidecar(image)).is_file():
            beside = (self.path / self._json[image]).read_bytes() if image in self._json else b""
            return None if os.path.lexists(path) or _HOLDS_A_CAPTION.search(beside) else ""
        if record.stamp == stamp_if_any(path):
            return record.captions[0]
        if record.captions or path.stat().st_size <= _MOST_BLANK:
            return path.read_text("utf-8-sig", "replace").strip()
        return None

    def put(self, image: str, caption: str) -> None:
        """An empty `caption` takes ours away."""
        if not caption:
            self.sidecar(image).unlink()
            return
        with atomic_write(self.sidecar(image)) as file:
            file.write(f"{caption}\n".encode())

    def note(self, records: dict[str, Record]) -> None:
        if new := {i: r for i, r in records.items() if r != self.records.get(i, Record())}:
            journal = self.path / self.journal_name
            with open_database(journal, SIDECARS, _SCHEMA) as database, database:
                rows = ((os.fsencode(image), json.dumps(r)) for image, r in new.items())
                database.executemany("REPLACE INTO sidecars VALUES (?, ?)", rows)
            self.records |= new
