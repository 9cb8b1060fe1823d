"""What a call of `train` asks for, with all that it left unsaid filled in."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from captioner.data.caption_files import Columns
from captioner.models import ModelSettings
from captioner.models.interface import POOLED
from captioner.recipes import (
    OWN,
    STAGES,
    Recipe,
    TrainSettings,
    load_recipe,
    model_name,
    model_names,
)
from captioner.recipes.settings import CAPTIONS
from captioner.runs import Run, RunFolder
from captioner.runs.record import RECORD_NAME
from captioner.text.codec import CODEC_VERSION, SUBWORDS, WORDS
from captioner.text.languages import ENGLISH, tokenizer_for
from extract.base.errors import CaptionerError, SettingsError
from extract.base.paths import PathLike
from extract.base.plugins import names_a_file
from extract.base.settings import flatten, read_settings_file, with_changes
from extract.store import VIEWS, ViewInfo
from extract.store.manifest import Manifest

logger = logging.getLogger(__name__)

DEFAULT_MODEL, DEFAULT_SIZE = "bitmulv", "paper"


@dataclass(frozen=True)
class Request:
    out: Path
    model: str  # its name
    size: str
    recipe: Recipe  # with every change made
    inputs: dict[str, Path]  # as `RunRecord.inputs`
    columns: Columns
    base: Run | None  # the run to start from
    model_file: str | None
    named: set[str]  # the settings that the caller gave
    to_fit: list[str]  # those that a new run takes from its captions
    codec_version: int


def default_folder(model: PathLike | None, init: PathLike | None) -> Path:
    if model is None and init and RunFolder.exists(init):
        return Path("runs") / RunFolder(init).stored.model
    return Path("runs") / model_name(model or DEFAULT_MODEL)


def begun_run(out: Path) -> RunFolder | None:
    """With no weights yet, there is nothing to continue."""
    return RunFolder(out.absolute()) if any(out.glob("*.safetensors")) else None


def resolve_request(
    out: Path,
    inputs: Mapping[str, PathLike | None],
    *,
    model: PathLike | None,
    size: str | None,
    config: PathLike | None,
    changes: Mapping[str, Any],
    columns: Columns,
) -> Request:
    """The settings are the recipe's, then the base run's, then the file's, then `changes`."""
    paths = {name: Path(path).resolve() for name, path in inputs.items() if path}
    model = os.fspath(model) if model else None
    model_file = model if model and names_a_file(model) else None
    begun = begun_run(out) if (out / RECORD_NAME).exists() else None
    if begun and begun.bundled:
        name = begun.path.name
        raise SettingsError(f"{out}: comes with the package; start from it with --init {name}")
    base = None
    if init := inputs.get("init"):
        # Once it has a state, a run no longer needs the one that it started from.
        orphaned = begun and begun.has_state and not RunFolder.exists(init)
        base = Run(out.absolute() if orphaned else init, model_file=model_file)
        paths["init"] = paths["init"] if orphaned else base.path.resolve()
        model, size = model or _model_of(base), size or (begun or base).stored.size
    model, size = model or DEFAULT_MODEL, size or DEFAULT_SIZE

    recipe = load_recipe(model, size)
    settings = unchanged = _inherited(base, recipe, model, size) if base else recipe.settings
    from_file = read_settings_file(Path(config)) if config else {}
    settings = with_changes(with_changes(settings, from_file, config), changes)
    named = {*from_file, *flatten(changes)}
    chosen = named | recipe.named
    tokenizer_for(settings.data.language)  # refuses an unknown one
    if unchanged.data.codec == WORDS != settings.data.codec and "data.max_words" not in chosen:
        settings = with_changes(settings, {"data.max_words": 0})  # It was a count of words.
    learns_tokens = settings.xe.epochs and settings.data.codec in (WORDS, SUBWORDS)
    if base and base.bundled and learns_tokens and "data.min_word_count" not in named:
        # Its own suits all of COCO's text, and would lose most of a user's new words.
        least = recipe.settings.data.min_word_count
        settings = with_changes(settings, {"data.min_word_count": least})
    if settings.data.max_words and "decode.max_words" not in chosen:
        settings = with_changes(settings, {"decode.max_words": settings.data.max_words})
    open_ended = {
        "decode.max_words": not settings.data.max_words,
        "xe.epochs": settings.xe.min_steps,
    }
    to_fit = [key for key, left in open_ended.items() if left and key not in chosen]
    if begun:
        stored = flatten(begun.stored.settings)
        settings = with_changes(settings, {key: stored[key] for key in to_fit})
    else:
        _refuse_ignored(settings, unchanged, base, "glove" in paths)
    if not (settings.xe.epochs or base):
        raise SettingsError(
            "xe.epochs is 0, so there are no weights to start from; raise it, or pass --init RUN"
        )
    stages = settings.stages.values()
    if "text" in paths and not any(stage.epochs and stage.text_ratio for stage in stages):
        raise SettingsError("--text would not be used: raise xe.text_ratio or scst.text_ratio")

    offered = Manifest.read(Path(inputs["features"] or ".")).views
    if begun and _follows(begun, model, size, recipe):
        settings = _as_begun(settings, named, begun)
    elif not (base or "model.views" in named):
        settings = replace(settings, model=_with_usual_views(settings.model, offered))
    _check_views(settings.model, offered, paths["features"])
    if begun:
        was = begun.stored.columns
        columns = Columns(columns.image or was.image, columns.caption or was.caption)
    recipe = replace(recipe, settings=settings)
    _check_side_inputs(recipe, paths, offered)
    # A vocabulary that cannot grow goes on being spelt as it was.
    speller = begun or (None if settings.xe.epochs else base)
    version = speller.stored.codec_version if speller else CODEC_VERSION
    return Request(
        out,
        model_name(model),
        size,
        recipe,
        paths,
        columns,
        base,
        model_file,
        named,
        to_fit,
        version,
    )


def _model_of(base: Run) -> str:
    if (theirs := base.record.model) not in model_names():
        raise SettingsError(f"{base.path}: its recipe is not installed; name {theirs} with --model")
    return theirs


def _inherited(base: Run, recipe: Recipe, model: str, size: str) -> TrainSettings:
    """The recipe's, with the other run's `model.*` and `data.*` but for what was asked anew."""
    ours, theirs, record = recipe.settings, base.settings, base.record
    changes: dict[str, Any] = {"data.max_lost": ours.data.max_lost}
    changes |= {f"pretrain.{name}.epochs": 0 for name in ours.pretrain}  # It has had those.
    if model_name(model) != record.model:  # a variant: whatever sets the two recipes apart
        if (recipe.architecture, bool(recipe.origin)) != (record.architecture, bool(record.origin)):
            raise SettingsError(
                f"{base.path}: is a run of {record.model}, not of {model_name(model)} "
                "or a variant of it"
            )
        kin = next((m for m in (record.model, record.architecture) if m in model_names()), model)
        differences = changed_settings(load_recipe(kin, size).settings, ours)
        changes |= {key: now for key, (_, now) in differences.items() if key.startswith("model.")}
    if size == OWN != record.size:
        keys = ["max_words", *(["codec", "min_word_count"] * (theirs.data.codec == WORDS))]
        changes |= {f"data.{key}": getattr(ours.data, key) for key in keys}
    return with_changes(replace(ours, model=theirs.model, data=theirs.data), changes)


def _refuse_ignored(
    settings: TrainSettings, unchanged: TrainSettings, base: Run | None, glove: bool
) -> None:
    codec, changed = settings.data.codec, changed_settings(unchanged, settings)
    causes = {}
    if codec != SUBWORDS:
        causes["data.subwords"] = f"data.codec is {codec}, so none are learned"
    if codec not in (WORDS, SUBWORDS):
        causes["data.min_word_count"] = f"{codec} decides the pieces"
    if base and not settings.xe.epochs:
        changed = changed_settings(base.settings, settings)
        fixed = f"with xe.epochs=0, the vocabulary stays that of {base.path}"
        causes = dict.fromkeys(("data.codec", "data.min_word_count", "data.subwords"), fixed)
    for key, cause in causes.items():
        if key in changed:
            raise SettingsError(f"{key}={changed[key][1]} would be ignored: {cause}")
    if glove and codec != WORDS:
        raise SettingsError("--glove has vectors of words; drop it, or --set data.codec=words")


def _check_side_inputs(
    recipe: Recipe, paths: Mapping[str, Path], offered: Mapping[str, ViewInfo]
) -> None:
    """The stages' losses, and the files that only some models read."""
    settings, losses = recipe.settings, recipe.model_type.own_losses
    for name, stage in settings.pretrain.items():
        if stage.loss not in (known := [CAPTIONS, *losses]):
            raise SettingsError(
                f"pretrain.{name}.loss is {stage.loss!r}; choose from {', '.join(known)}"
            )
        if stage.text_ratio and stage.loss in losses and losses[stage.loss].reads_graphs:
            raise SettingsError(f"pretrain.{name}.text_ratio must be 0: --text brings no graphs")
    if "graphs" in paths and not recipe.reads_graphs:
        raise SettingsError("--graphs would not be used: no stage of this recipe learns from them")
    if recipe.reads_graphs and "graphs" not in paths and settings.data.language != ENGLISH:
        raise SettingsError(
            "the parser reads only English; give sentence graphs with --graphs FILE"
        )
    if "relations" in paths and not settings.model.predicate_count:
        raise SettingsError(
            "--relations would not be used: this model reads none; gcn-lstm does, "
            "with --set model.graph=semantic"
        )
    if settings.model.predicate_count and "relations" not in paths:
        raise SettingsError("this model reads each image's relations; pass --relations FILE")
    if "relations" in paths and offered[view := settings.model.view_names[0]].kind != "regions":
        raise SettingsError(f"--relations joins regions, and the view {view} is a grid")


def changed_settings(old: TrainSettings, new: TrainSettings) -> dict[str, tuple[Any, Any]]:
    """By key, what each was and what it is. `both` and `regions,grid` are one value."""
    was, now = (flatten(s) | {"model.views": ",".join(s.model.view_names)} for s in (old, new))
    pairs = {key: (was.get(key), now.get(key)) for key in was | now}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def refused_changes(
    run: RunFolder, old: TrainSettings, new: TrainSettings
) -> dict[str, tuple[Any, Any]]:
    """A stage may be lengthened, and one that has not been reached may be changed freely."""
    order = [*(old.pretrain | new.pretrain), *STAGES]
    keys = [name if name in STAGES else f"pretrain.{name}" for name in order]
    reached = max(
        (n for n, name in enumerate(order, 1) if run.state_path(name).exists()), default=0
    )
    free = ("runtime.", *(f"{key}." for key in keys[reached:]))
    lengthened = {f"{key}.epochs" for key in (*STAGES, *keys[reached - 1 : reached])}
    return {
        key: (was, now)
        for key, (was, now) in changed_settings(old, new).items()
        if not key.startswith(free)
        and not (key == "data.max_lost" or key in (f"{stage}.accumulation" for stage in keys))
        and not (key in lengthened and (now or 0) > (was or 0))
    }


def _follows(run: RunFolder, model: str, size: str, recipe: Recipe) -> bool:
    record = run.stored
    was = record.model, record.size, record.architecture, bool(record.origin)
    return was == (model_name(model), size, recipe.architecture, bool(recipe.origin))


def _as_begun(settings: TrainSettings, named: set[str], run: RunFolder) -> TrainSettings:
    """What nobody names stays as it was, though a default, a recipe or the store has changed."""
    old = with_changes(settings, run.stored.settings, run.path / RECORD_NAME)
    refused = refused_changes(run, old, settings)
    kept = {key: value for key, value in flatten(old).items() if key in refused.keys() - named}
    if kept:
        own = ", ".join(f"{key}={refused[key][0]}" for key in kept)
        logger.info("%s keeps the settings that it began with: %s", run.path, own)
    return with_changes(settings, kept)


def _with_usual_views(settings: ModelSettings, offered: Mapping[str, ViewInfo]) -> ModelSettings:
    """Where nobody named the views, the recipe's stand for the store's, if only one way fits."""
    wanted = settings.view_names
    by_kind = {kind: [name for name in offered if offered[name].kind == kind] for kind in VIEWS}
    chosen = tuple(
        by_kind[name][0] if name not in offered and len(by_kind.get(name, ())) == 1 else name
        for name in wanted
    )
    if len(offered) == len(by_kind["grid"]) == 1 and set(wanted) <= set(VIEWS):
        [(name, info)] = offered.items()
        chosen = (name, name + POOLED) if info.pooled and len(wanted) > 1 else (name,)
    if chosen == wanted or any(name.removesuffix(POOLED) not in offered for name in chosen):
        return settings
    alike = len(chosen) == len(wanted) and (
        chosen[-1].endswith(POOLED) or [offered[name].kind for name in chosen] == [*wanted]
    )
    logger.log(
        logging.INFO if alike else logging.WARNING,
        "the recipe reads %s; of this store, the model reads %s",
        *(" and ".join(wanted), " and ".join(chosen)),
    )
    return with_changes(settings, {"views": chosen if len(chosen) > 1 else chosen[0]})


def _check_views(settings: ModelSettings, offered: Mapping[str, ViewInfo], store: Path) -> None:
    for name in settings.stored_views:
        if name not in offered:
            listed = ", ".join(f"{view} ({info.kind})" for view, info in offered.items())
            fact = f"{store}: has no {name} features; its views are {listed or 'none'}"
            if name in VIEWS:
                raise CaptionerError(
                    f"{fact}. Choose with --set model.views, or run `extract --views {name}`"
                )
            raise SettingsError(f"{fact}. Choose with --set model.views")
        if name + POOLED in settings.view_names and not offered[name].pooled:
            raise SettingsError(
                f"{store}: its {name} view has no pooled vectors; extract one with "
                f"--set {name}.pooled=true, or choose others with --set model.views"
            )
