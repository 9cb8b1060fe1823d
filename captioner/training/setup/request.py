"""What a call of `train` asks for, with all that it left unsaid filled in. No caption is read."""

import os
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from captioner.data.caption_files import Columns
from captioner.recipes import OWN, Recipe, TrainSettings, load_recipe, model_name, model_names
from captioner.runs import Run, RunFolder
from captioner.runs.record import RECORD_NAME, input_path
from captioner.text.languages import tokenizer_for
from captioner.training.rehearsal import REHEARSAL_NAME
from captioner.training.setup.settings import (
    as_begun,
    check_views,
    implied,
    inherited,
    refuse_ignored,
    with_usual_views,
)
from captioner.training.setup.side_inputs import check_side_inputs
from extract.base.errors import SettingsError
from extract.base.paths import PathLike
from extract.base.plugins import names_a_file
from extract.base.settings import flatten, read_settings_file, with_changes
from extract.store.manifest import Manifest

DEFAULT_MODEL, DEFAULT_SIZE = "bitmulv", "paper"


@dataclass(frozen=True)
class Request:
    out: Path
    inputs: dict[str, Path]  # as `RunRecord.inputs`
    columns: Columns
    recipe: Recipe  # with every change made; `named` has the settings that the caller chose
    to_fit: list[str]  # the settings that a new run takes from its captions
    model_file: str | None
    base: Run | None  # the run to start from
    base_stage: str | None
    begun: RunFolder | None  # the run in `out`, once it has any weights

    @property
    def settings(self) -> TrainSettings:
        return self.recipe.settings

    @property
    def keeps_currency(self) -> bool:
        """A vocabulary that cannot grow goes on being spelt as it was."""
        speller = self.begun or (None if self.settings.xe.epochs else self.base)
        return speller.stored.keeps_currency if speller else True


def default_folder(model: PathLike | None, init: PathLike | None) -> Path:
    if model is None and init and RunFolder.exists(init):
        return Path("runs") / RunFolder(init).stored.model
    return Path("runs") / model_name(model or DEFAULT_MODEL)


def resolve_request(
    out: Path,
    inputs: Mapping[str, PathLike | None],
    columns: Columns,
    model: PathLike | None = None,
    size: str | None = None,
    config: PathLike | None = None,
    changes: Mapping[str, Any] | None = None,
    base_stage: str | None = None,
) -> Request:
    paths = {name: input_path(path) for name, path in inputs.items() if path}
    model_file = os.fspath(model) if model and names_a_file(os.fspath(model)) else None
    begun, base = _begun_run(out), None
    from_file = read_settings_file(Path(config)) if config else {}
    given = from_file | flatten(changes or {})
    if begun:
        was = begun.stored.columns
        columns = Columns(columns.image or was.image, columns.caption or was.caption)
    if init := inputs.get("init"):
        # Once it has a state, a run no longer needs the one that it started from.
        orphaned = (
            begun and any(out.glob(begun.state_path("*").name)) and not RunFolder.exists(init)
        )
        # The new run learns and validates in the code as it is now, and records that.
        base = Run(out.absolute() if orphaned else init, model_file=model_file, allow_edited=True)
        paths["init"] = paths["init"] if orphaned else base.path.resolve()
        is_ready = base.bundled or (base.path / REHEARSAL_NAME).exists()
        is_taught = is_ready and not begun and str(given.get("xe.epochs")) != "0"
        model = model or _model_of(base)
        size = size or (OWN if is_taught else (begun or base).stored.size)
    recipe = load_recipe(model or DEFAULT_MODEL, size or DEFAULT_SIZE)

    unchanged = inherited(recipe, base) if base else recipe.settings
    asked = with_changes(with_changes(unchanged, from_file, config), changes or {})
    named = recipe.named | {*given}
    settings, to_fit = implied(asked, unchanged, named)
    learns_tokens = settings.xe.epochs and "data.min_word_count" not in settings.data.unused
    if base and base.bundled and learns_tokens and "data.min_word_count" not in named:
        settings = with_changes(settings, {"data.min_word_count": 1})  # Its own suits all of COCO.
    follows = begun and recipe.made(begun.stored)
    if not begun:
        refuse_ignored(settings, unchanged, base, "glove" in paths)
    elif follows:
        settings = as_begun(settings, begun, {*given} | (named - {"model.views"}), to_fit)
    _check_use(settings, paths, base_stage)
    _refuse_unnamed_code(out, settings, named)

    offered = Manifest.read(Path(inputs["features"] or ".")).views
    if not (follows or base or "model.views" in given):
        settings = replace(settings, model=with_usual_views(settings.model, offered))
    check_views(settings.model, offered, paths["features"])
    recipe = replace(recipe, settings=settings, named=named)
    check_side_inputs(recipe, paths, offered)
    return Request(out, paths, columns, recipe, to_fit, model_file, base, base_stage, begun)


def _begun_run(out: Path) -> RunFolder | None:
    if not ((out / RECORD_NAME).exists() and any(out.glob("*.safetensors"))):
        return None
    if (run := RunFolder(out.absolute())).bundled:
        raise SettingsError(f"{out}: comes with the package; start from it with --init {out.name}")
    return run


def _model_of(base: Run) -> str:
    if (theirs := base.record.model) not in model_names():
        raise SettingsError(f"{base.path}: its recipe is not installed; name {theirs} with --model")
    return theirs


def _refuse_unnamed_code(out: Path, settings: TrainSettings, named: Collection[str]) -> None:
    """A run that is resumed keeps its settings, and those may name files."""
    for key, mix in settings.mixes.items():
        if key in settings.code and key not in named:
            raise SettingsError(
                f"{out}: its {key} names a Python file, and a run executes nothing unasked; "
                f"if you trust that code, pass --set {shlex.quote(f'{key}=' + ','.join(mix))}"
            )


def _check_use(settings: TrainSettings, paths: Mapping[str, Path], base_stage: str | None) -> None:
    tokenizer_for(settings.data.language)  # refuses an unknown one
    if "init" in paths and "glove" in paths:
        raise SettingsError("--init brings its own words and vectors; drop --glove")
    if "init" not in paths and base_stage:
        raise SettingsError(
            "--stage chooses among the weights of --init, which is not given; "
            "to train by cross-entropy alone, pass --set scst.epochs=0"
        )
    if "init" not in paths and not settings.xe.epochs:
        raise SettingsError(
            "xe.epochs is 0, so there are no weights to start from; raise it, or pass --init RUN"
        )
    if "init" not in paths and next(iter(settings.stages.values())).drift_penalty:
        raise SettingsError(
            "drift_penalty would hold the first stage to random weights; pass --init"
        )
    if "init" not in paths and settings.xe.rehearsal:
        raise SettingsError("xe.rehearsal takes its pictures from another run; pass --init")
    if "text" in paths and not any(s.epochs and s.text_ratio for s in settings.stages.values()):
        raise SettingsError("--text would not be used: raise xe.text_ratio or scst.text_ratio")
