"""Choosing decoding settings on the validation split."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from captioner.evaluation.evaluator import Evaluation, Evaluator
from captioner.runs import Run, RunFolder
from captioner.runs.folder import ModelFiles
from extract.base.errors import SettingsError
from extract.base.outputs import claim_output
from extract.base.paths import PathLike
from extract.base.progress import counted


def sweep(
    run: PathLike,
    values: Mapping[str, Sequence[Any]],
    *,
    stage: str | None = None,
    save: bool = False,
    captions: PathLike | None = None,
    features: PathLike | None = None,
    device: str = "auto",
    model_file: ModelFiles = None,
    image_column: str | None = None,
    caption_column: str | None = None,
    language: str | None = None,
    relations: PathLike | None = None,
) -> list[tuple[dict[str, Any], Evaluation]]:
    """Try every combination of decoding settings on the validation split; best CIDEr-D first.

    `save` makes the best the stage's default from now on.
    """
    if save and (folder := RunFolder(run)).bundled:
        raise SettingsError(
            f"the {run} model is not changed in place; sweep a copy of {folder.path}"
        )
    evaluator = Evaluator.open(
        run,
        "val",
        captions=captions,
        features=features,
        stage=stage,
        device=device,
        model_file=model_file,
        image_column=image_column,
        caption_column=caption_column,
        language=language,
        relations=relations,
    )
    predictor, opened = evaluator.predictor, evaluator.predictor.runs[0]
    chosen = opened.choose_stage(predictor.stages[0])
    names = [name.removeprefix("decode.") for name in values]
    grid = [dict(zip(names, row, strict=True)) for row in itertools.product(*values.values())]
    trials = [opened.decoding(chosen, changes) for changes in grid]  # all checked before any runs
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
        with claim_output(opened.path, kind="folder"):
            record = Run(run, model_file=model_file).record  # training may have rewritten it
            tuned = {**record.tuned, chosen: record.tuned.get(chosen, {}) | results[0][0]}
            replace(record, tuned=tuned).write(opened.path)
    return results
