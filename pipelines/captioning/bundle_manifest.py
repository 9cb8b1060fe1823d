"""`bundle.json`: what a bundle holds besides its run. Needs no torch."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from extract.base.errors import CaptionerError

FORMAT = "captioner-bundle"
VERSION = 1
MANIFEST_NAME = "bundle.json"
ENCODER_NAME = "encoder.onnx"


@dataclass(frozen=True)
class Graphs:
    """What is needed to drive the ONNX files."""

    stage: str
    precision: str  # of the backbones
    decode: dict[str, Any]  # the settings, whole
    views: dict[str, dict[str, Any]]  # the `size` and `filter` of each; the first is attended to
    directions: list[str]
    rows: int  # hypotheses in one step
    predicts_ahead: bool  # so that a search's step is not the plain one
    attention_note: str = ""


@dataclass(frozen=True)
class Bundle:
    path: Path
    settings: dict[str, Any] = field(default_factory=dict)  # of the extractor, as `VIEW.NAME`
    files: dict[str, str] = field(default_factory=dict)  # those that name a place in the bundle
    graphs: Graphs | None = None

    @classmethod
    def at(cls, folder: Path) -> "Bundle | None":
        if not (path := folder / MANIFEST_NAME).is_file():
            return None
        try:
            data = json.loads(path.read_bytes())
            if not isinstance(data, dict) or data.get("format") != FORMAT:
                return None  # It is the user's own file.
            if data["version"] > VERSION:
                raise CaptionerError(f"{path}: written by a later release of captioner; upgrade")
            graphs = data["graphs"] and Graphs(**data["graphs"])
            bundle = cls(folder, dict(data["settings"]), dict(data["files"]), graphs)
            if code := [key for key in bundle.extractor_settings() if key.endswith("extractor")]:
                raise ValueError(f"{code[0]} would run code")
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise CaptionerError(f"{path}: damaged ({error}); make the bundle again") from error
        return bundle

    def extractor_settings(self) -> dict[str, Any]:
        return self.settings | {key: str(self.path.absolute() / n) for key, n in self.files.items()}

    def write(self) -> None:
        content = {k: v for k, v in asdict(self).items() if k != "path"}
        text = json.dumps({"format": FORMAT, "version": VERSION, **content}, indent=2)
        (self.path / MANIFEST_NAME).write_text(text + "\n", "utf-8")


def exported_among(runs: Iterable[Path]) -> Bundle | None:
    """The first that is an ONNX bundle."""
    return next((bundle for run in runs if (bundle := Bundle.at(run)) and bundle.graphs), None)


def backbone_name(view: str) -> str:
    return f"backbone.{view}.onnx"


def step_name(direction: str, ahead: bool) -> str:
    return f"step.{direction}{'.ahead' * ahead}.onnx"
