"""The one place where columns get their roles. A role has one clear column, or reading stops."""

import re
from collections.abc import Iterable, Sequence
from pathlib import PureWindowsPath

from captioner.data.caption_files import Columns
from captioner.data.caption_files.cells import EntryError, split_called
from captioner.data.caption_files.collector import Collector
from captioner.data.caption_files.columns import REJECTION_FLAGS, Column, Roles

KEY = "(key)"  # The column that a reader adds for the key under which it found a record.
_MOST_LISTED = 12

# Headings are matched in lower case, without spaces or punctuation. Earlier patterns win.
_IMAGE = "(image|img|photo|picture|pic)"
_PATH = f"{_IMAGE}?(file|full|rel|relative)?path|sourcefile"
_NAME = (_PATH, f"{_IMAGE}?file(name)?|{_IMAGE}name", f"{_IMAGE}s?")
_FOLDER = (f"{_IMAGE}?(sub)?(dir|directory|folder)(name|path)?",)
_URL = (f"{_IMAGE}?url",)
_ID = ("cocoid", f"{_IMAGE}id")
_VAGUE_NAME = ("name", f"{_IMAGE}key", "id|key")
_SPLIT = ("(data)?split", "subset|partition|set")
_CAPTION = (rf"{_IMAGE}?captions?(text|str)?\d*",)
_SYNONYMS = (
    rf"{_IMAGE}?(sentence|description|comment|reference)s?\d*|raw",
    r"(alt)?texts?\d*|alt|desc|annotations?",
)
_LAST_RESORT = ("title|label",)
_PREDICTION = (r"(pred(ict(ion|ed))?|generated|hypothesis|hyp|output)(caption|text)?s?",)

# Single words of a longer heading, such as "English caption" or "annotations.result.value.text".
_SAYS_CAPTION = {"caption", "captions"}
_SAYS_TEXT = _SAYS_CAPTION | {"cap", "caps", "text", "texts", "txt", "description", "descriptions"}
_SAYS_TEXT |= {"sentence", "sentences", "report", "conversation", "conversations", "messages"}
_ONLY_ABOUT_IT = {"id", "type", "source", "model", "author", "language", "tokens", "tokenized"}
_SAYS_REFERENCE = {"reference", "references", "ref", "refs", "gt", "truth", "target", "label"}


class NoSuchColumnError(EntryError):
    """The user named a column that the file lacks."""


def choose_roles(columns: list[Column], into: Collector, usual: Columns | None = None) -> Roles:
    """What the user named, else the format's `usual` columns, else what leaves no doubt."""
    usual = usual or Columns()
    captions = choose_captions(columns, into, usual.caption)
    rest = [column for column in columns if column not in captions]
    ids, splits, folder = _matching(_ID, rest), _matching(_SPLIT, rest), None
    splits = splits or [*filter(_holds_splits, rest)]
    if names := _chosen(columns, into.chosen.image or usual.image, "image"):
        ids = ids if len(ids) == 1 else []
    else:
        names, folder = _images(rest, ids)
        if len(names) == 1 and not folder and (fuller := _telling_apart(names[0], rest)):
            names, folder = ([fuller], None) if fuller.kind == "file" else (names, fuller)
    if not (names or ids) and into.needs_images:
        raise _doubt("no column is clearly the image", rest, "image", into)
    for role, found in (("image", names), ("image", ids), ("split", splits)):
        if len(found) > 1:
            raise _doubt(f"more than one column could be the {role}", found, role, into)
    name, image_id, split = (next(iter(found), None) for found in (names, ids, splits))
    image, is_named = name or image_id, into.chosen.caption or usual.caption
    if image and captions[0].kind and not (is_named or image.kind) and image.words > 1:
        raise _doubt("the columns seem to be swapped", [image, *captions], "caption", into)
    flags = [column for column in rest if column.name in REJECTION_FLAGS]
    return Roles(captions, name, image_id, split, folder, flags)


def choose_captions(
    columns: list[Column], into: Collector, usual: str | None = None
) -> list[Column]:
    role = "results" if into.results else "caption"
    return _chosen(columns, into.chosen.caption or usual, role) or _captions(columns, into)


def names_an_image(heading: str, *, vaguely: bool = False) -> bool:
    return _fits((*_NAME, *_URL, *_ID, *(_VAGUE_NAME if vaguely else ())), heading)


def names_a_caption(heading: str, *, vaguely: bool = False) -> bool:
    exactly = _fits((*_CAPTION, *_SYNONYMS, *_LAST_RESORT, *_PREDICTION), heading)
    return exactly or (vaguely and bool(_words(heading) & {*_SAYS_TEXT, "prompt"}))


def names_a_prediction(heading: str) -> bool:
    return _fits(_PREDICTION, heading)


def _chosen(columns: list[Column], name: str | None, role: str) -> list[Column]:
    """By its heading or dotted path, or by its position in a table, counted from 1."""
    if not name:
        return []
    found = [column for column in columns if column.name == name]
    found = found or [c for c in columns if c.name.casefold() == name.strip().casefold()]
    if not found and name.isdecimal():
        found = [column for column in columns if column.keys == (int(name) - 1,)]
    if not found and columns:  # A path may hold a number, which picks an item of a list.
        path = Column(name, tuple(name.split(".")), columns[0].records)
        found = [path] if path.sample else []
    if not found:
        raise NoSuchColumnError(f"--{role}-column {name!r} is not among {_listed(columns)}")
    return found


def _captions(columns: list[Column], into: Collector) -> list[Column]:
    texts = [column for column in columns if column.kind not in ("file", "url")]
    if into.results:
        texts = _matching(_PREDICTION, texts) or [
            column for column in texts if not _words(column.name) & _SAYS_REFERENCE
        ]
    found = _caption_candidates(texts, (*_PREDICTION, *_CAPTION) if into.results else _CAPTION)
    if not found:
        prose = [column for column in columns if column.words > 1]
        raise _doubt("no column is clearly the caption", prose or columns, "caption", into)
    # Several columns are several captions only if they differ in no more than a last number.
    plain = {_plain(column.name) for column in found}
    numbered = all(name[-1:].isdigit() or names_a_caption(name) for name in plain)
    if len(plain) > 1 and not (numbered and len({n.rstrip("0123456789") for n in plain}) == 1):
        raise _doubt("more than one column could be the caption", found, "caption", into)
    return found


def _caption_candidates(texts: list[Column], best: Sequence[str]) -> list[Column]:
    """The columns with the best headings, and any whose contents put those in doubt."""
    prose = [c for c in texts if c.words > 1 and not _words(c.name) & _ONLY_ABOUT_IT]
    not_numbers = [column for column in texts if column.kind != "number"]
    if named := _matching(best, not_numbers):
        return named
    hinted = [column for column in prose if _words(column.name) & _SAYS_TEXT]
    outspoken = [column for column in hinted if _words(column.name) & _SAYS_CAPTION]
    if named := _matching(_SYNONYMS, not_numbers):
        rivals = outspoken if any(column.words > 1 for column in named) else prose
        return named + [column for column in rivals if column not in named]
    titles = _matching(_LAST_RESORT, prose)
    if hinted:
        return hinted if outspoken else hinted + titles
    if titles:
        return [column for column in prose if column in titles or column.words > titles[0].words]
    if len(prose) == 1 and "prompt" in _words(prose[0].name):  # Beside other text it asks for it.
        return prose
    # Numbers are captions, as of meter readings, only where there are no words to be had.
    return [] if any(c.words > 1 for c in texts) else _matching((*best, *_SYNONYMS), texts)


def _images(columns: list[Column], ids: list[Column]) -> tuple[list[Column], Column | None]:
    """The candidates for the image's name, and any column that holds its folder."""
    files = [column for column in columns if column.kind == "file"]
    if names := _matching(_NAME, columns):
        better = _matching(_NAME, files)
        if names[0] in files or not better or _agree(names[0], better[0]):
            return names, None
        return better, names[0] if _fits([_PATH], names[0].name) else None
    labels = ids or _matching(_VAGUE_NAME, [c for c in columns if c.name != KEY])
    labels = labels or [column for column in columns if column.name == KEY]
    if urls := _matching(_URL, columns):
        # Beside a file's name, an address only says where the file once came from.
        use_label = labels and labels[0] in files and not _agree(labels[0], urls[0])
        return labels if use_label else urls, None
    if labels and labels[0] not in files:
        # An id that the file names do not bear out only numbers the rows.
        numbered = labels[0].kind == "number"
        files = [column for column in files if numbered or "://" not in column.sample[0]]
        if files and not any(_agree(labels[0], column) for column in files):
            return files, None
    return [] if ids else labels or files, None


def _holds_splits(column: Column) -> bool:
    """Whatever its heading, it names several splits and nothing else."""
    if not all(map(split_called, column.sample)):
        return False
    values = (value for record in column.records for value in column.values(record))
    splits = {split_called(str(value).strip()) for value in values if value}
    return len(splits) > 1 and None not in splits


def _telling_apart(name: Column, columns: list[Column]) -> Column | None:
    """A column of folders or of whole paths, by which one file name means several images."""
    paths = [c for c in columns if c is not name and c.kind == name.kind == "file"]
    for other in [c for c in paths if _agree(name, c)] + _matching(_FOLDER, columns):
        pairs = {(str(name.values(record)), str(other.values(record))) for record in name.records}
        if len(pairs) > len(dict(pairs)):
            return other
    return None


def _agree(first: Column, second: Column) -> bool:
    """Whether the two columns name the same image in every record."""

    def stems(column: Column) -> Iterable[list[str]]:
        for record in column.records:
            stems = (PureWindowsPath(str(value).strip()).stem for value in column.values(record))
            yield [re.sub(r"^(COCO_\w+_)?0*", "", stem) for stem in stems]

    return all(ours == theirs for ours, theirs in zip(stems(first), stems(second), strict=True))


def _matching(patterns: Sequence[str], columns: list[Column]) -> list[Column]:
    for pattern in patterns:
        if found := [column for column in columns if _fits([pattern], column.name)]:
            return found
    return []


def _fits(patterns: Sequence[str], heading: str) -> bool:
    plain = _plain(heading)
    return any(re.fullmatch(pattern, plain) for pattern in patterns)


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def _words(heading: str) -> set[str]:
    return {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", heading)}


def _doubt(cause: str, candidates: list[Column], role: str, into: Collector) -> EntryError:
    if role == "split":
        remedy = "rename one"
    elif into.results and role == "image":
        remedy = "in a results file, name the right one 'image'"
    else:
        remedy = f"choose with --{'results' if into.results else role}-column"
    return EntryError(f"{cause}: {_listed(candidates)}; {remedy}")


def _listed(columns: list[Column]) -> str:
    shown = [
        repr(column.name) + (f" (such as {column.sample[0][:40]!r})" if column.sample else "")
        for column in columns[:_MOST_LISTED]
    ]
    return ", ".join(shown + ["..."] * (len(columns) > _MOST_LISTED)) or "there is none"
