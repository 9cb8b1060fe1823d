"""A copy of a run that says nothing of the machine or the pictures that made it."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from captioner.decoding.settings import DecodeSettings
from captioner.runs.folder import (
    ADDED_NAMES,
    FREQUENCIES_NAME,
    OVERLAPS_NAME,
    SUBWORDS_NAME,
    VOCABULARY_NAME,
)
from captioner.runs.images import RunImages
from captioner.runs.run import Run
from extract.base.settings import flatten, with_changes


def copy_record(run: Run, folder: Path, stage: str, decoding: DecodeSettings) -> None:
    """A run for other people: without its command, its inputs' places or its pictures' names.

    It copies all but the weights. That stage's will be decoded with `decoding`.
    """
    for name in (VOCABULARY_NAME, FREQUENCIES_NAME, SUBWORDS_NAME, OVERLAPS_NAME, "MODEL_CARD.md"):
        if (run.path / name).exists():
            shutil.copyfile(run.path / name, folder / name)
    RunImages.read(run.path).write(folder)
    if run.own_names and run.names:
        run.own_names.write(folder)
        if run.names is not run.own_names:
            (folder / ADDED_NAMES).mkdir()
            run.names.write(folder / ADDED_NAMES)
    usual = flatten(run.recipe_decoding(stage))
    tuned = {key: value for key, value in flatten(decoding).items() if value != usual[key]}
    record = replace(run.record, inputs={}, command=[], tuned={stage: tuned} if tuned else {})
    views = {
        name: replace(info, provenance=_without_paths(info.provenance))
        for name, info in record.views.items()
    }
    origin = {k: Path(v).name if k == "file" else v for k, v in record.origin.items()}
    mixes = record.settings.mixes
    names: dict[str, Any] = {key: [Path(item).name for item in mix] for key, mix in mixes.items()}
    names["data.codec"] = Path(record.settings.data.codec).name
    if (place := Path(record.settings.model.pretrained)).is_absolute() and not record.origin:
        names["model.language_model"] = place.name
    settings = with_changes(record.settings, names)
    replace(record, views=views, origin=origin, settings=settings).write(folder)


def _without_paths(facts: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in facts.items() if not (isinstance(v, str) and Path(v).is_absolute())}
