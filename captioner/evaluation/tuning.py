"""Choosing decoding settings on the validation split."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

from captioner.evaluation.evaluator import Evaluation, Evaluator
from captioner.evaluation.loading import DataOptions
from captioner.runs import RunFolder
from captioner.runs.record import read_record
from extract.base.errors import SettingsError
from extract.base.outputs import claim_output
from extract.base.paths import PathLike
from extract.base.progress import counted
from extract.base.settings import with_changes


def sweep(
    run: PathLike,
    values: Mapping[str, Sequence[Any]],
    *,
    save: bool = False,
    **options: Unpack[DataOptions],
) -> list[tuple[dict[str, Any], Evaluation]]:
    """Try every combination of decoding settings on the validation split; best CIDEr-D first.

    `save` makes the best the stage's default from now on.
    """
    if save and (folder := RunFolder(run)).bundled:
        raise SettingsError(
            f"the {run} model is not changed in place; sweep a copy of {folder.path}"
        )
    evaluator = Evaluator.open(run, "val", **options)
    predictor = evaluator.predictor
    names = [name.removeprefix("decode.") for name in values]
    grid = [dict(zip(names, row, strict=True)) for row in itertools.product(*values.values())]
    trials = [with_changes(predictor.settings, changes) for changes in grid]  # before any runs
    predicts_ahead = any(d.predicts_ahead for d in predictor.models[0].directions.values())
    if names == ["lookahead"] and not predicts_ahead:
        raise SettingsError(
            f"{run}: does not predict forward, so λ changes nothing; name a setting"
        )
    if not trials or not any(image.captions for image in evaluator.images.values()):
        raise SettingsError("a sweep needs values to try, and references to score against")

    results = []
    for trial in counted(trials, "Sweeping", unit="settings"):
        found = replace(evaluator, predictor=replace(predictor, settings=trial)).evaluate()
        results.append(({name: getattr(trial, name) for name in names}, found))
    results.sort(key=lambda result: -result[1].scores.overall["CIDEr"])
    if save:
        path, stage = predictor.runs[0].path, predictor.stages[0]
        with claim_output(path, kind="folder"):
            record = read_record(path)  # anew, since training may have rewritten it
            tuned = {**record.tuned, stage: record.tuned.get(stage, {}) | results[0][0]}
            replace(record, tuned=tuned).write(path)
    return results
