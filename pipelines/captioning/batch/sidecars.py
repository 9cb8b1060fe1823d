"""A caption in a `.txt` beside its image. A journal in each folder says which of them are ours."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from captioner.data.caption_files.shapes.sidecars import pair
from extract.base.errors import SettingsError
from extract.base.files import PARTIAL_SUFFIX, atomic_write
from extract.base.formats import Format, Json
from extract.base.outputs import OutputError
from extract.base.paths import stamp_of
from extract.store.origins import Version
from pipelines.captioning.batch.items import Item, Outcome, Tally
from pipelines.captioning.batch.journal import Journal, open_database

JOURNAL_NAME = ".sidecars.journal"
SIDECARS = Format("captioner-sidecars", remedy="remove it, and these sidecars count as your own")

_SCHEMA = "CREATE TABLE sidecars (image BLOB PRIMARY KEY, record TEXT);"
_PLAIN = ("txt", "text", "caption")
_HOLDS_A_CAPTION = re.compile(rb'"(caption|text)\w*"\s*:', re.IGNORECASE)
_OPEN_FOLDERS = 32  # A list from `find` returns to each folder after those below it.
_MOST_BLANK = 8  # bytes in a file that may be no more than a byte-order mark and line breaks


class _Record(NamedTuple):
    captions: tuple[str, ...] = ()  # ours; two while one is replacing the other
    version: Version = Version()  # of the image
    model: str = ""  # a digest of the job's fingerprint
    stamp: int = 0  # of the sidecar
    figures: str = ""  # the folder in which one was drawn with the caption


class Sidecars:
    def __init__(self, fingerprint: Json, overwrite: bool, tally: Tally) -> None:
        said = sorted(fact for fact in fingerprint.items() if fact[1])
        self._model = hashlib.sha256(json.dumps(said).encode()).hexdigest()[:16]
        self._overwrite, self._tally = overwrite, tally
        self._folder = lru_cache(_OPEN_FOLDERS)(_Folder)

    def checked(self, items: Iterable[Item], journal: Journal | None) -> Iterator[Item]:
        """Those that can have one. A `journal` that is new is told what the folders' own know."""
        for item in items:
            if item.image and item.image.fault:  # It is skipped, and a.txt is not for a.dng.
                yield item
                continue
            if not item.image or item.image.member or item.path.suffix == ".txt":
                raise SettingsError(f"{item.name}: --sidecar needs a plain image file to be beside")
            folder, image = self._folder(item.path.parent), item.path.name
            if twins := folder.twins.get(folder.sidecar(image).name):
                raise SettingsError(
                    f"{item.path.parent}: {' and '.join(twins)} would share a sidecar; rename one"
                )
            record = folder.records.get(image, _Record())
            if record.model == self._model:
                if journal:
                    known = {"caption": record.captions[0], "figures": record.figures}
                    journal.put(Outcome(item, record.version, known))
            elif (text := folder.text(image, record)) in record.captions:
                if record.model and not self._overwrite:
                    raise OutputError(
                        f"{folder.sidecar(image)}: is from another model or other settings; pass "
                        "--overwrite to caption again all that nobody has corrected"
                    )
            elif journal and text != "" and "sidecars" not in self._tally.discard:
                self._tally.keeps("sidecars")
                continue
            yield item

    def write(self, outcomes: Iterable[Outcome]) -> None:
        for place, group in groupby(outcomes, lambda outcome: outcome.item.path.parent):
            self._write(self._folder(place), group)

    def _write(self, folder: "_Folder", outcomes: Iterable[Outcome]) -> None:
        due, settled = {}, {}
        for item, version, entry, _, is_current, *_ in outcomes:
            image, captions = item.path.name, (entry["caption"],) if entry else ()
            # Without a record, a sidecar that has the caption in the job's journal is ours.
            record = folder.records.get(image, _Record(captions))
            new = _Record(captions, version, self._model, figures=(entry or {}).get("figures", ""))
            text = folder.text(image, record)
            if not is_current:
                settled[image] = record
            elif not entry:
                if text in record.captions:  # of a picture that is no longer there
                    folder.sidecar(image).unlink()
            elif text in captions:
                settled[image] = new._replace(stamp=folder.stamp(image))
            elif text in ("", *record.captions) or not self._tally.keeps("sidecars"):
                due[image], settled[image] = _Record(captions + record.captions), new
            else:
                settled[image] = new
                if record.version.digest not in ("", version.digest):
                    self._tally.outdated.add(str(item.path))
        folder.note(due)  # first, so that after a kill both the old and the new are known as ours
        for image, record in due.items():
            with atomic_write(folder.sidecar(image)) as file:
                file.write(f"{record.captions[0]}\n".encode())
            settled[image] = settled[image]._replace(stamp=folder.stamp(image))
        folder.note(settled)


class _Folder:
    """Its captions as `train` would find them, which may be `a.jpg.txt` or `a.json` too."""

    def __init__(self, path: Path) -> None:
        for partial in path.glob(f".*.????????{PARTIAL_SUFFIX}"):  # what a killed job left
            if partial.name.split(".")[-3] in _PLAIN:
                partial.unlink(missing_ok=True)
        self.path, names = path, sorted(entry.name for entry in path.iterdir())
        pairs = [(image, name, f) for name, (images, f) in pair(names).items() for image in images]
        self._plain = {image: name for image, name, field in pairs if field in _PLAIN}
        self._json = {image: name for image, name, field in pairs if field == "json"}
        possible = pair([*names, *(f"{Path(name).stem}.txt" for name in names)])
        self.twins = {name: images for name, (images, _) in possible.items() if len(images) > 1}
        self.records: dict[str, _Record] = {}  # by image
        if JOURNAL_NAME in names:
            with open_database(path / JOURNAL_NAME, SIDECARS, _SCHEMA) as database:
                for image, text in database.execute("SELECT image, record FROM sidecars"):
                    captions, version, *rest = json.loads(text)
                    record = _Record(tuple(captions), Version(*version), *rest)
                    self.records[os.fsdecode(image)] = record

    def sidecar(self, image: str) -> Path:
        return self.path / self._plain.get(image, f"{Path(image).stem}.txt")

    def stamp(self, image: str) -> int:
        return stamp_of(self.sidecar(image).stat())

    def text(self, image: str, record: _Record) -> str | None:
        """Its caption, or "" for none. None is one that cannot be ours, and is left unread."""
        if not (path := self.sidecar(image)).is_file():
            beside = (self.path / self._json[image]).read_bytes() if image in self._json else b""
            return None if os.path.lexists(path) or _HOLDS_A_CAPTION.search(beside) else ""
        if record.stamp == self.stamp(image):
            return record.captions[0]
        if record.captions or path.stat().st_size <= _MOST_BLANK:
            return path.read_text("utf-8-sig", "replace").strip()
        return None

    def note(self, records: dict[str, _Record]) -> None:
        if new := {i: r for i, r in records.items() if r != self.records.get(i, _Record())}:
            with open_database(self.path / JOURNAL_NAME, SIDECARS, _SCHEMA) as database, database:
                rows = ((os.fsencode(image), json.dumps(r)) for image, r in new.items())
                database.executemany("REPLACE INTO sidecars VALUES (?, ?)", rows)
            self.records |= new
