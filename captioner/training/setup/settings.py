"""A run's settings: the recipe's, then those of the run of --init, then the caller's."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from captioner.models import ModelSettings
from captioner.models.interface import POOLED
from captioner.recipes import OWN, Recipe, TrainSettings, load_recipe, model_names, teaching_changes
from captioner.runs import Run, RunFolder
from captioner.runs.record import RECORD_NAME
from captioner.stages import STAGES
from captioner.text.codec import WORDS
from captioner.text.languages import is_english
from extract.base.errors import CaptionerError, SettingsError
from extract.base.settings import flatten, with_changes
from extract.store import VIEWS, ViewInfo

logger = logging.getLogger(__name__)


def inherited(recipe: Recipe, base: Run) -> TrainSettings:
    """The recipe's, with the other run's `model.*` and `data.*` but for what was asked anew."""
    ours, theirs, record = recipe.settings, base.settings, base.record
    changes: dict[str, Any] = {"data.max_lost": ours.data.max_lost}
    changes["data.drop_worst"] = ours.data.drop_worst
    changes |= {f"pretrain.{name}.epochs": 0 for name in ours.pretrain}  # It has had those.
    if recipe.name != record.model:  # a variant: whatever sets the two recipes apart
        if not recipe.builds(record):
            raise SettingsError(
                f"{base.path}: is a run of {record.model}, not of {recipe.name} or a variant of it"
            )
        if kin := [name for name in (record.model, record.architecture) if name in model_names()]:
            apart = changed_settings(load_recipe(kin[0], recipe.size).settings, ours)
            changes |= {key: now for key, (_, now) in apart.items() if key.startswith("model.")}
    if recipe.size == OWN != record.size:
        keys = ["max_words", *["codec"] * (theirs.data.codec == WORDS)]
        changes |= {f"data.{key}": getattr(ours.data, key) for key in keys}
    if recipe.size == OWN:
        own = {key: value for key, value in flatten(ours).items() if key in recipe.named}
        changes |= {key: own.get(key, value) for key, value in teaching_changes().items()}
    return with_changes(replace(ours, model=theirs.model, data=theirs.data), changes)


def implied(
    asked: TrainSettings, unchanged: TrainSettings, named: Collection[str]
) -> tuple[TrainSettings, list[str]]:
    """With the lengths that nobody named following the rest; and the keys left to the captions."""
    length = asked.data.max_words
    if unchanged.data.codec == WORDS != asked.data.codec and "data.max_words" not in named:
        length = 0  # It was a count of words.
    changes: dict[str, Any] = {
        "data.max_words": length,
        "decode.max_words": length or asked.decode.max_words,
    }
    if not is_english(asked.data.language):
        changes["model.names"] = ""  # They are English.
    open_ended = {"decode.max_words": not length, "xe.epochs": asked.xe.min_steps}
    open_ended["xe.learning_rate"] = unchanged.xe.rehearsal > 0  # as the recipe of fine-tuning has
    return (
        with_changes(asked, {key: value for key, value in changes.items() if key not in named}),
        [key for key, left in open_ended.items() if left and key not in named],
    )


def as_begun(
    settings: TrainSettings, run: RunFolder, named: Collection[str], fitted: Collection[str]
) -> TrainSettings:
    """What nobody names stays as it was, though a default, our recipe or the store has changed."""
    old = with_changes(settings, run.stored.settings, run.path / RECORD_NAME)
    refused = refused_changes(run, old, settings)
    if kept := [key for key in refused if key not in (*named, *fitted)]:
        own = ", ".join(f"{key}={refused[key][0]}" for key in kept)
        logger.info("%s keeps the settings that it began with: %s", run.path, own)
    return with_changes(settings, {k: v for k, v in flatten(old).items() if k in (*kept, *fitted)})


def refuse_ignored(
    settings: TrainSettings, unchanged: TrainSettings, base: Run | None, glove: bool
) -> None:
    codec, changed = settings.data.codec, changed_settings(unchanged, settings)
    causes = dict.fromkeys(settings.data.unused, f"data.codec is {codec}")
    if base and not settings.xe.epochs:
        changed = changed_settings(base.settings, settings)
        fixed = f"with xe.epochs=0, the vocabulary stays that of {base.path}"
        causes = dict.fromkeys(("data.codec", "data.min_word_count", "data.subwords"), fixed)
    for key, cause in causes.items():
        if key in changed:
            raise SettingsError(f"{key}={changed[key][1]} would be ignored: {cause}")
    if glove and codec != WORDS:
        raise SettingsError("--glove has vectors of words; drop it, or --set data.codec=words")


def changed_settings(old: TrainSettings, new: TrainSettings) -> dict[str, tuple[Any, Any]]:
    """By key, what each was and what it is. `both` and `regions,grid` are one value."""
    was, now = (flatten(s) | {"model.views": ",".join(s.model.view_names)} for s in (old, new))
    pairs = {key: (was.get(key), now.get(key)) for key in was | now}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def refused_changes(
    run: RunFolder, old: TrainSettings, new: TrainSettings
) -> dict[str, tuple[Any, Any]]:
    """The present stage may be lengthened, and a later one may be changed freely."""
    order = [*(old.pretrain | new.pretrain), *STAGES]
    keys = [name if name in STAGES else f"pretrain.{name}" for name in order]
    reached = max(
        (n for n, name in enumerate(order, 1) if run.state_path(name).exists()), default=0
    )
    free = ("runtime.", *(f"{key}." for key in keys[reached:]))
    lengthened = {f"{key}.epochs" for key in keys[reached - 1 : reached]}
    return {
        key: (was, now)
        for key, (was, now) in changed_settings(old, new).items()
        if not key.startswith(free)
        and not (key == "data.max_lost" or key in (f"{stage}.accumulation" for stage in keys))
        and not (key in lengthened and (now or 0) > (was or 0))
    }


def with_usual_views(settings: ModelSettings, offered: Mapping[str, ViewInfo]) -> ModelSettings:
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


def check_views(settings: ModelSettings, offered: Mapping[str, ViewInfo], store: Path) -> None:
    for name in settings.stored_views:
        if name not in offered:
            listed = ", ".join(f"{view} ({info.kind})" for view, info in offered.items())
            fact = f"{store}: has no {name} features; its views are {listed or 'none'}"
            if name in VIEWS:
                raise CaptionerError(
                    f"{fact}. Choose with --set model.views, or run `extract --views {name}`"
                )
            raise SettingsError(f"{fact}. Choose with --set model.views")
        if (name + POOLED in settings.view_names or name == settings.names) and not offered[
            name
        ].pooled:
            raise SettingsError(
                f"{store}: its {name} view has no pooled vectors; extract one with "
                f"--set {name}.pooled=true, or choose others with --set model.views"
            )
