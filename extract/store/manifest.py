"""`store.json`: the image folders, and what a store or a run records of each view."""

import json
import keyword
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from extract.base.errors import SettingsError, StoreError
from extract.base.formats import Format, Json
from extract.store.records import ViewRecord

MANIFEST_NAME = "store.json"
VIEWS = ("grid", "regions")  # the two kinds, and the views that are named after them

_NAME = re.compile(r"[a-z][a-z0-9_]{0,39}")  # it becomes a folder, and part of a setting's key
_RESERVED = ("both", "damaged", "decode", "store", "precision", "batch_size")


@dataclass(frozen=True)
class ViewInfo:
    """A view's shape, and the extractor that made it."""

    width: int
    dtype: str
    identity: dict[str, Any]  # whatever decides the values: compared
    provenance: dict[str, Any] = field(default_factory=dict)  # how to find and run it again
    kind: str = field(default="", compare=False)  # "grid" or "regions"
    shape: tuple[int, int] | None = field(default=None, compare=False)  # a grid's rows and columns
    pooled: int = 0  # the width of each image's pooled vector, if there is one

    def __post_init__(self) -> None:
        if self.shape is not None:  # An extractor or a file may give a list.
            object.__setattr__(self, "shape", tuple(self.shape))

    @property
    def brightens(self) -> bool:
        """False if it began with dim 16-bit pictures left dark, which it then keeps to."""
        return bool(self.provenance.get("brightens"))

    def named(self, name: str) -> "ViewInfo":
        """As the view of this name. `grid` and `regions` are of those kinds."""
        check_view_name(name)
        kind = self.kind or name
        if kind not in VIEWS or (name in VIEWS and kind != name):
            kinds = name if name in VIEWS else " or ".join(VIEWS)
            raise SettingsError(f"the view {name!r} must be of the kind {kinds}")
        return replace(self, kind=kind)

    def differences(self, other: "ViewInfo") -> list[str]:
        """How the other's features differ in kind from these; empty if they are alike."""
        ours, theirs = (
            {**v.identity, "width": v.width, "the pooled width": v.pooled} for v in (self, other)
        )
        for name in ("kind", "shape"):
            if getattr(self, name) and getattr(other, name):
                ours[name], theirs[name] = getattr(self, name), getattr(other, name)
        if any(view.provenance.get("holds_dim_pictures") for view in (self, other)):
            name = "the brightening of dim 16-bit pictures"
            ours[name], theirs[name] = ("on" if v.brightens else "off" for v in (self, other))
        hubs = [view.provenance.get("backbone") for view in (self, other)]
        if all(hubs) and hubs[0] != hubs[1] and ours.get("weights") != theirs.get("weights"):
            return [f"backbone is {hubs[0]}, not {hubs[1]}"]  # All else follows from that.
        return [
            f"{name} is {ours.get(name, 'unset')}, not {theirs.get(name, 'unset')}"
            for name in {**ours, **theirs}
            if ours.get(name) != theirs.get(name)
        ]

    def misfit(self, record: ViewRecord) -> str | None:
        """How a record differs from what this view holds, if it does."""
        shape = list(record.features.shape)
        rows = self.shape[0] * self.shape[1] if self.shape else shape[0]
        if shape != [rows, self.width]:
            return f"features of shape {shape}, not {[rows, self.width]}"
        pooled = [0] if record.pooled is None else list(record.pooled.shape)
        if pooled != [self.pooled]:
            return f"a pooled vector of shape {pooled}, not {[self.pooled]}"
        return None

    def as_read_back(self) -> "ViewInfo":
        """With tuples as lists, and so on, to compare with a view that was read from a file."""
        identity, provenance = json.loads(json.dumps([self.identity, self.provenance], default=str))
        return replace(self, identity=identity, provenance=provenance)

    def to_json(self) -> dict[str, Any]:
        keys = "width", "dtype", "kind", "shape", "pooled", "identity", "provenance"
        return {key: getattr(self, key) for key in keys}

    @classmethod
    def from_json(cls, name: str, data: Mapping[str, Any]) -> "ViewInfo":
        """A ValueError, KeyError or TypeError means damage."""
        rows, columns = data["shape"] or (0, 0)
        info = cls(
            width=int(data["width"]),
            dtype=str(data["dtype"]),
            identity=dict(data["identity"]),
            provenance=dict(data["provenance"]),
            kind=data["kind"],
            shape=(int(rows), int(columns)) if rows else None,
            pooled=int(data["pooled"]),
        )
        try:
            return info.named(name)
        except SettingsError as error:
            raise ValueError(str(error)) from error


def with_kind(name: str, view: dict[str, Any]) -> dict[str, Any]:
    """A view of a version 1 store or run: its name was its kind, and an extracted grid was 7x7."""
    shape = (7, 7) if name == "grid" and "preprocessing" in view["identity"] else None
    return {"kind": name, "shape": shape, "pooled": 0, "provenance": {}} | view


def check_view_name(name: str) -> None:
    if name in _RESERVED or keyword.iskeyword(name):
        raise SettingsError(f"a view cannot be called {name!r}, which has another meaning")
    if not _NAME.fullmatch(name):
        raise SettingsError(
            f"a view cannot be called {name!r}; use up to 40 lower-case letters, digits and _"
        )


def _with_kinds(manifest: Json) -> Json:
    views = {name: with_kind(name, view) for name, view in manifest["views"].items()}
    return manifest | {"views": views}


_STORE = Format("captioner-store", [_with_kinds], error=StoreError)


@dataclass
class Manifest:
    views: dict[str, ViewInfo] = field(default_factory=dict)
    sources: list[str] = field(default_factory=list)  # absolute paths of the image folders

    @classmethod
    def read(cls, store: Path) -> "Manifest":
        path = store / MANIFEST_NAME
        if not path.is_file():
            cause = f"it has no {MANIFEST_NAME}" if store.exists() else "no such folder"
            raise StoreError(f"{store}: not a feature store ({cause}); `extract` makes one")
        with _STORE.reading(path) as data:
            views = {name: ViewInfo.from_json(name, v) for name, v in data["views"].items()}
            return cls(views, list(data["sources"]))

    def write(self, store: Path) -> None:
        views = {name: info.to_json() for name, info in self.views.items()}
        _STORE.write(store / MANIFEST_NAME, {"views": views, "sources": self.sources})
