"""`run.json`: all that a run knows about itself, bar its words and weights. Needs no torch."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from captioner.data.caption_files import Columns
from captioner.runs.versions import RUN
from captioner.text.codec import CODEC_VERSION
from extract.base.errors import CaptionerError
from extract.base.formats import Json
from extract.base.settings import flatten, nest
from extract.store import ViewInfo

RECORD_NAME = "run.json"

Settings = TypeVar("Settings")


@dataclass(frozen=True)
class RunRecord(Generic[Settings]):
    """The settings are nested dictionaries as stored, and typed once the model's code is known."""

    model: str
    size: str
    architecture: str
    settings: Settings
    views: dict[str, ViewInfo]  # the extractors of the views that the model reads
    inputs: dict[str, Path]  # features and captions; perhaps any other file that `train` takes
    captions_digest: str  # of the file, to know it again elsewhere
    data_digest: str  # of the training and validation captions, as read
    tokenizer_version: int
    word_vectors: int = 0  # the width of the GloVe vectors; 0 where the embedding is learned
    tuned: dict[str, dict[str, Any]] = field(default_factory=dict)  # by stage: a sweep's choice
    origin: dict[str, str] = field(default_factory=dict)  # of an outside model's code; only shown
    columns: Columns = field(default_factory=Columns)  # of the caption file, where they were named
    command: list[str] = field(default_factory=list)  # the one that last trained it
    package_version: str = ""  # of captioner, at that time
    codec_version: int = CODEC_VERSION
    # The names of a model's "predicates", and of the labels of its "graphs" that are not tokens.
    labels: dict[str, list[str]] = field(default_factory=dict)
    # Where the "relations" and the "graphs" came from: a file's digest, or a parser and version.
    sources: dict[str, str] = field(default_factory=dict)
    version: int = RUN.version  # that it was read from; only shown

    def with_settings(self, settings: Any) -> "RunRecord[Any]":
        return replace(self, settings=settings)

    def to_json(self, run: Path) -> Json:
        return {
            "package_version": self.package_version,
            "command": self.command,
            "model": self.model,
            "size": self.size,
            "architecture": self.architecture,
            "origin": self.origin,
            "settings": nest(flatten(self.settings)),
            "views": {name: info.to_json() for name, info in self.views.items()},
            "inputs": {
                name: {"absolute": str(path), "relative": os.path.relpath(path, run.resolve())}
                for name, path in self.inputs.items()
            },
            "columns": {"image": self.columns.image, "caption": self.columns.caption},
            "captions_digest": self.captions_digest,
            "data_digest": self.data_digest,
            "tokenizer_version": self.tokenizer_version,
            "codec_version": self.codec_version,
            "word_vectors": self.word_vectors,
            "tuned": self.tuned,
            "labels": self.labels,
            "sources": self.sources,
        }

    def write(self, run: Path) -> None:
        RUN.write(run / RECORD_NAME, self.to_json(run))


def read_record(run: Path) -> RunRecord[Json]:
    if not (run / RECORD_NAME).is_file():
        cause = f"it has no {RECORD_NAME}" if run.exists() else "no such folder"
        raise CaptionerError(f"{run}: not a run ({cause}); `train` makes one")
    with RUN.reading(run / RECORD_NAME) as data:
        views, inputs = _take(data, "views", dict, dict), _take(data, "inputs", dict, dict)
        columns = _take(data, "columns", dict, str | None)
        return RunRecord(
            model=_take(data, "model", str),
            size=_take(data, "size", str),
            architecture=_take(data, "architecture", str),
            settings=_take(data, "settings", dict),
            views={name: ViewInfo.from_json(name, info) for name, info in views.items()},
            inputs={name: _locate(run, **places) for name, places in inputs.items()},
            captions_digest=_take(data, "captions_digest", str),
            data_digest=_take(data, "data_digest", str),
            tokenizer_version=_take(data, "tokenizer_version", int),
            word_vectors=_take(data, "word_vectors", int),
            tuned=_take(data, "tuned", dict, dict),
            origin=_take(data, "origin", dict, str),
            columns=Columns(columns["image"], columns["caption"]),
            command=_take(data, "command", list, str),
            package_version=_take(data, "package_version", str),
            codec_version=_take(data, "codec_version", int),
            labels={k: _take(data["labels"], k, list, str) for k in _take(data, "labels", dict)},
            sources=_take(data, "sources", dict, str),
            version=data["version"],
        )


def _take(data: Json, key: str, kind: type, item_kind: Any = None) -> Any:
    value = data[key]
    items = () if item_kind is None else value.values() if type(value) is dict else value
    if type(value) is not kind or not all(isinstance(item, item_kind) for item in items):
        raise TypeError(f"{key} is of the wrong type")
    return value


def _locate(run: Path, absolute: str, relative: str) -> Path:
    """Where an input was, unless it has moved along with the run."""
    moved = (run.resolve() / relative).resolve()
    return moved if not Path(absolute).exists() and moved.exists() else Path(absolute)
