"""What a store, a run or a caption file holds. Nothing here imports torch."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from captioner.data.caption_files import CaptionFile
from captioner.data.caption_files.reader import read_captions
from captioner.runs import RunFolder
from captioner.runs.images import RunImages
from captioner.text.tokenizer import tokenize
from extract.base.errors import SettingsError
from extract.base.paths import PathLike
from extract.base.progress import counted
from extract.store import FeatureStore
from extract.store.manifest import MANIFEST_NAME


def describe(
    path: PathLike, *, image_column: str | None = None, caption_column: str | None = None
) -> dict[str, Any]:
    """A summary, whose `kind` is "store", "run" or "captions"."""
    opened = _open(Path(path), image_column, caption_column)
    if isinstance(opened, FeatureStore):
        return _store(opened)
    return _run(opened) if isinstance(opened, RunFolder) else _captions(opened)


def list_contents(
    path: PathLike, *, image_column: str | None = None, caption_column: str | None = None
) -> Iterator[dict[str, Any]]:
    """An entry for each image of a store, or each caption of a caption file."""
    opened = _open(Path(path), image_column, caption_column)
    if isinstance(opened, RunFolder):
        raise SettingsError(f"{path}: is a run; --list takes a store or a caption file")
    if isinstance(opened, FeatureStore):
        return (_stored_image(opened, key) for key in opened)
    return (
        {"image": image.name, "split": image.split, "caption": text, "tokens": tokenize(text)}
        for image in opened.images
        for text in image.captions
    )


def _open(
    path: Path, image_column: str | None, caption_column: str | None
) -> FeatureStore | RunFolder | CaptionFile:
    is_store = (path / MANIFEST_NAME).is_file()
    if not (is_store or RunFolder.exists(path)):
        return read_captions(path, image_column=image_column, caption_column=caption_column)
    if image_column or caption_column:
        raise SettingsError(f"{path}: is not a caption file, and so has no columns to choose")
    return FeatureStore(path) if is_store else RunFolder(path)


def _store(store: FeatureStore) -> dict[str, Any]:
    views = {}
    for view, info in store.views.items():
        entries = store.entries(view).values()
        rows, shards = [entry.rows for entry in entries], {entry.shard for entry in entries}
        views[view] = {
            "images": len(rows),
            "stale": len(store.stale.get(view, ())),
            "rows": _spread(rows),
            "shards": len(shards),
            "bytes": sum((store.path / shard).stat().st_size for shard in shards),
            **info.to_json(),
        }
    sources = [str(source) for source in store.sources]
    return {"kind": "store", "images": len(store), "sources": sources, "views": views}


def _stored_image(store: FeatureStore, key: str) -> dict[str, Any]:
    width, height = store.image_size(key)
    rows = {view: entry.rows for view in store.views if (entry := store.entries(view).get(key))}
    regions = next((rows[view] for view in rows if store.views[view].kind == "regions"), None)
    return {"image": key, "width": width, "height": height, "regions": regions, "rows": rows}


def _run(run: RunFolder) -> dict[str, Any]:
    known = RunImages.read(run.path)
    counts = {"training": len(known.train), "validation": len(known.val)} if known.train else {}
    return run.describe() | {"seen": counts | {"unchecked": list(known.unrecorded)}}


def _captions(file: CaptionFile) -> dict[str, Any]:
    images = counted(file.images, "Splitting captions into words")
    sentences = [tokenize(text) for image in images for text in image.captions]
    return {
        "kind": "captions",
        "format": file.format,
        "columns": file.columns,
        "images": len(file.images),
        "splits": dict(Counter(image.split or "none" for image in file.images)),
        "captions": len(sentences),
        "words": _spread([len(sentence) for sentence in sentences]),
        "distinct_words": len({word for sentence in sentences for word in sentence}),
    }


def _spread(counts: list[int]) -> dict[str, float]:
    if not counts:
        return {}
    return {"min": min(counts), "mean": round(sum(counts) / len(counts), 2), "max": max(counts)}
