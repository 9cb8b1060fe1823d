"""A list of names with SigLIP's vector of each: the bundled one, a user's, and a run's copy."""

import csv
import hashlib
import io
import logging
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from captioner.data.caption_files.markup import list_items
from captioner.text.codec import Name
from extract.base.errors import CaptionerError
from extract.base.files import atomic_write
from extract.base.formats import Format
from extract.base.paths import cache_folder
from extract.base.text_files import read_text
from extract.store import ViewInfo

logger = logging.getLogger(__name__)

NAMES_NAME, VECTORS_NAME = "names.json", "names.npy"
NAMES = Format("captioner-names")

_PER_SOURCE = 0.6  # of a name's prior; the more of the four lists have it, the more everyday it is
_LONGEST = 100  # characters; SigLIP reads 64 tokens


@dataclass(frozen=True, eq=False)
class NameList:
    names: Sequence[Name]
    vectors: np.ndarray  # [names, width], float16, at unit length

    @classmethod
    def read(cls, folder: Path) -> "NameList":
        with NAMES.reading(folder / NAMES_NAME) as data:
            names = [Name(*row) for row in data["names"]]
        try:
            vectors = np.load(folder / VECTORS_NAME)
            if vectors.ndim != 2 or len(vectors) != len(names):
                raise ValueError(f"not one vector for each name of {NAMES_NAME}")
        except (ValueError, EOFError) as error:
            raise CaptionerError(f"{folder / VECTORS_NAME}: damaged ({error})") from error
        return cls(names, vectors)

    def write(self, folder: Path) -> None:
        _write_vectors(folder / VECTORS_NAME, self.vectors)
        NAMES.write(folder / NAMES_NAME, {"names": self.names}, indent=None)

    @classmethod
    def encoded(cls, names: Sequence[Name], view: ViewInfo) -> "NameList":
        """For the pictures of that view."""
        phrases = (f"a photo of {name.article} {name.gloss or name.text}." for name in names)
        prompts = [" ".join(re.sub("[-_]", " ", phrase).split()) for phrase in phrases]
        return cls(names, text_vectors(prompts, view))

    def joined(self, others: "NameList") -> "NameList":
        """With those of `others` that it lacks."""
        ours = {name.text.casefold() for name in self.names}
        kept = [n for n, name in enumerate(others.names) if name.text.casefold() not in ours]
        names = [*self.names, *(others.names[n] for n in kept)]
        return NameList(names, np.concatenate([self.vectors, others.vectors[kept]]))


def bundled_rows() -> Iterator[dict[str, str]]:
    lines = Path(__file__).with_name("names.tsv").read_text("utf-8").splitlines()
    return csv.DictReader((line for line in lines if not line.startswith("#")), delimiter="\t")


def bundled_names() -> list[Name]:
    priors = ((row, _PER_SOURCE * int(row["sources"])) for row in bundled_rows())
    return [
        Name(r["name"], r["plural"], r["article"], r["broader"], r["gloss"], p) for r, p in priors
    ]


def read_names(path: Path) -> list[Name]:
    """A user's file. Each line is `NAME`, or `NAME = what it looks like`."""
    known = {form: name for name in bundled_names() for form in (name.plural, name.text)}
    names: dict[tuple[str, str], Name] = {}
    lines = unicodedata.normalize("NFC", read_text(path)).split("\n")
    for number, line in enumerate(list_items(lines), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        text, _, gloss = (" ".join(part.split()) for part in line.partition("="))
        if "\t" in line.strip() or any(unicodedata.category(c) == "Cc" for c in text + gloss):
            cause = "has a tab or another control character"
        elif not any(map(str.isalnum, text)):
            cause = "has no name"
        elif text.startswith('["') or (text.count(",") > 1 and not (names or any(lines[number:]))):
            cause = "has several names"
        elif len(text) > _LONGEST:
            cause = f"is over {_LONGEST} characters long"
        else:
            names.setdefault((text.casefold(), gloss), _inflected(text, gloss, known))
            continue
        raise CaptionerError(f"{path}: line {number} {cause}; write one name on each line")
    if not names:
        raise CaptionerError(f"{path}: holds no names; write one on each line")
    return [*names.values()]


def _inflected(text: str, gloss: str, known: dict[str, Name]) -> Name:
    """A name with a capital or a digit is proper, and is never respelt as a plural."""
    import inflect

    english, (first, _, rest) = inflect.engine(), text.partition(" ")
    listed = known.get(text.lower())
    if rest and first in ("a", "an", "the", "A", "An"):
        text, article = rest, first.lower()
    elif listed:
        article = listed.article if listed.text == text.lower() else ""
    elif first == "The" or (text[-1] == "s" and not text.endswith(("ss", "us", "is"))):
        article = ""
    else:
        article = english.a(text).split()[0].lower()
    plural = text
    if article in ("a", "an") and text.islower() and not any(map(str.isdigit, text)):
        plural = listed.plural if listed else english.plural_noun(text)
    return Name(text, plural, article, gloss=gloss, prior=4 * _PER_SOURCE, preferred=True)


def pooled_by_siglip(views: Mapping[str, ViewInfo]) -> str | None:
    """The first whose vector of a whole image can be compared with text."""
    fit = (n for n, v in views.items() if v.pooled and v.identity.get("backbone") == "siglip")
    return next(fit, None)


def text_vectors(prompts: Sequence[str], view: ViewInfo) -> np.ndarray:
    """[prompts, width], at unit length. The view's own text tower runs once for each list."""
    digest = hashlib.sha256(ascii([view.identity.get("weights"), prompts]).encode())
    kept = cache_folder() / "names-1" / f"{digest.hexdigest()}.npy"
    try:
        return np.load(kept)
    except (OSError, ValueError, EOFError):
        vectors = _encode(prompts, view)
    try:
        kept.parent.mkdir(parents=True, exist_ok=True)
        _write_vectors(kept, vectors)
    except OSError as error:
        logger.warning("%s: %s, so the text will be encoded again", kept, error.strerror)
    return vectors


def _encode(prompts: Sequence[str], view: ViewInfo) -> np.ndarray:
    from extract.networks.text_tower import TextTower, unit_length

    return unit_length(TextTower.of_view(view)(prompts)).astype(np.float16)


def _write_vectors(path: Path, vectors: np.ndarray) -> None:
    np.save(content := io.BytesIO(), vectors)
    with atomic_write(path) as file:
        file.write(content.getvalue())
