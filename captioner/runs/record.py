"""`run.json`: all that a run knows about itself, bar its words and weights. Needs no torch.

A new field, or a new setting of ours, needs a new step that gives earlier runs its value.
"""

import os
import tomllib
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any, Generic, TypeVar, get_args, get_origin, get_type_hints

from captioner.data.caption_files import Columns
from captioner.stages import STAGES
from extract.base.errors import CaptionerError
from extract.base.formats import Format, Json
from extract.base.paths import PathLike
from extract.base.settings import flatten, nest
from extract.store import ViewInfo
from extract.store.manifest import with_kind

RECORD_NAME = "run.json"

Settings = TypeVar("Settings")


def _to_version_2(record: Json) -> Json:
    """Version 1 knew only the package's own models, and did not say who wrote it."""
    unsaid = {"origin": {}, "command": [], "package_version": "", "word_vectors": 0, "tuned": {}}
    return unsaid | {"columns": {"image": None, "caption": None}} | record


def _to_version_3(record: Json) -> Json:
    """Version 2's only tokens were the scorer's words."""
    return record | {"codec_version": 1}


def _to_version_4(record: Json) -> Json:
    """Version 3 could lack some fields, and any setting. It numbered its codec."""
    table = tomllib.loads((files(__package__) / "version_3_settings.toml").read_text("utf-8"))
    stage, architectures = table.pop("stage"), table.pop("architecture")
    table |= {name: stage | table[name] for name in STAGES}
    pretraining = record["settings"].get("pretrain", ())
    table["pretrain"] = dict.fromkeys(pretraining, stage | table["pretrain"])
    table["model"] |= {} if record["origin"] else architectures.get(record["architecture"], {})
    settings = nest(flatten(table) | flatten(record["settings"]))
    views = {name: with_kind(name, view) for name, view in record["views"].items()}
    record = record | {"keeps_currency": record["codec_version"] > 1}
    return {"labels": {}, "sources": {}} | record | {"settings": settings, "views": views}


RUN = Format("captioner-run", [_to_version_2, _to_version_3, _to_version_4])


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
    origin: dict[str, str] = field(default_factory=dict)  # of an outside model's code
    columns: Columns = field(default_factory=Columns)  # of the caption file, where they were named
    command: list[str] = field(default_factory=list)  # the one that last trained it
    package_version: str = ""  # of captioner, at that time
    keeps_currency: bool = True  # see `WordCodec`
    # The names of a model's "predicates", and of the labels of its "graphs" that are not tokens.
    labels: dict[str, list[str]] = field(default_factory=dict)
    # By input, the digest of what it held; of "graphs" that were parsed, the parser and version.
    sources: dict[str, str] = field(default_factory=dict)
    version: int = RUN.version  # that it was read from; only shown

    def to_json(self, run: Path) -> Json:
        return {
            **{name: getattr(self, name) for name in _PLAIN},
            "settings": nest(flatten(self.settings)),
            "views": {name: info.to_json() for name, info in self.views.items()},
            "inputs": {
                name: {"absolute": str(path), "relative": os.path.relpath(path, run.resolve())}
                for name, path in self.inputs.items()
            },
            "columns": {"image": self.columns.image, "caption": self.columns.caption},
        }

    def write(self, run: Path) -> None:
        RUN.write(run / RECORD_NAME, self.to_json(run))


# The fields that are stored as they are, with their types.
_PLAIN = {
    name: kind
    for name, kind in get_type_hints(RunRecord).items()
    if name not in ("settings", "views", "inputs", "columns", "version")
}


def read_record(run: Path) -> RunRecord[Json]:
    if not (run / RECORD_NAME).is_file():
        cause = f"it has no {RECORD_NAME}" if run.exists() else "no such folder"
        raise CaptionerError(f"{run}: not a run ({cause}); `train` makes one")
    with RUN.reading(run / RECORD_NAME) as data:
        kinds = _PLAIN | {"settings": dict, "views": dict[str, dict], "inputs": dict[str, dict]}
        for name, kind in (kinds | {"columns": dict[str, str | None]}).items():
            if not _is(data[name], kind):
                raise TypeError(f"{name} is of the wrong type")
        return RunRecord(
            **{name: data[name] for name in (*_PLAIN, "settings", "version")},
            views={name: ViewInfo.from_json(name, info) for name, info in data["views"].items()},
            inputs={name: _locate(run, **places) for name, places in data["inputs"].items()},
            columns=Columns(data["columns"]["image"], data["columns"]["caption"]),
        )


def input_path(path: PathLike) -> Path:
    """As a run records it. A link to a file stays one, since what lies beside it is read too."""
    path = Path(path)
    return path.parent.resolve() / path.name if path.is_file() else path.resolve()


def _is(value: object, kind: Any) -> bool:
    if get_origin(kind) not in (list, dict):
        return kind is Any or isinstance(value, kind)
    items: Any = value.values() if isinstance(value, dict) else value
    return type(value) is get_origin(kind) and all(_is(i, get_args(kind)[-1]) for i in items)


def _locate(run: Path, absolute: str, relative: str) -> Path:
    """Where an input was, unless it has moved along with the run."""
    moved = input_path(run.resolve() / relative)
    return moved if not Path(absolute).exists() and moved.exists() else Path(absolute)
