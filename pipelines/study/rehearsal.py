"""What a study finds out before anything trains: what would fail, and what it would cost."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from captioner.data.caption_files import Columns
from captioner.data.matching import find_features
from captioner.evaluation import likelihood
from captioner.metrics.contract import ImageSet
from captioner.metrics.naming import Naming
from captioner.metrics.scoring import check_metrics, score_lists
from captioner.recipes import TrainSettings
from captioner.training.setup.request import Request, resolve_request
from captioner.training.timing import try_run
from extract.base.errors import CaptionerError, Error, SettingsError
from extract.base.formats import Json
from extract.base.progress import logging_to
from extract.base.settings import with_changes
from extract.store import FeatureStore
from pipelines.study.folder import StudyFolder
from pipelines.study.plan import FIGURES, SLOW_METRICS, Plan, Row, known
from pipelines.study.tasks import built

logger = logging.getLogger(__name__)

_TRIED = 8  # images, on which each metric is run


def rehearse(
    folder: StudyFolder, names: Sequence[str], timed_on: str | None
) -> tuple[list[Row], list[Json]]:
    """The rows to work on: those named, or else all but the optional ones that cannot be made.

    With a device, also each row that has yet to train: its runs, epochs by stage, and hours.
    """
    plan, costs = folder.plan, []
    wanted = [
        plan.rows[known(name, plan.rows, str(plan.path), "row")] for name in names or plan.rows
    ]
    for name in [name for name in folder.metrics if name in SLOW_METRICS]:
        with _trying(folder, "metrics", name, optional=name in plan.optional):
            check_metrics([name])
    with logging_to(lambda _: None, propagate=False):
        _check_scores(folder)
    needed = {need.name for row in wanted for need in row.needs}
    for row in (row for row in plan.rows.values() if row.name in needed):
        if any(need.name in folder.left_out for need in row.needs):
            folder.left_out.append(row.name)
            continue
        with _trying(folder, "rows", row.name, optional=row.name in plan.optional and not names):
            _check_scoring(folder, row)
            if runs := folder.untrained(row):
                costs.append(_try_training(folder, row, runs, timed_on))
    return [row for row in wanted if row.name not in folder.left_out], costs


@contextmanager
def _trying(folder: StudyFolder, kind: str, name: str, *, optional: bool) -> Iterator[None]:
    """Quietly, since the work itself will give the same warnings."""
    try:
        with logging_to(lambda _: None, propagate=False):
            yield
    except Error as error:
        if not optional:
            kind_of_error = SettingsError if isinstance(error, SettingsError) else CaptionerError
            raise kind_of_error(f"{folder.plan.path}: {kind}.{name}: {error}") from None
        folder.left_out.append(name)
        logger.warning("%s is left out: %s", name, error)


def _check_scoring(folder: StudyFolder, row: Row) -> None:
    for trainer, choice in product(row.trainers, row.choices):
        _check_stage(row, trainer, with_changes(trainer.recipe.settings, row.settings | choice))
    for task in () if row.trainers else folder.unscored(row):
        task.open("cpu")


def _check_stage(row: Row, trainer: Row, settings: TrainSettings) -> None:
    if row.stage == "scst" and not settings.scst.epochs:
        raise SettingsError(f"its stage is scst, and {trainer.name} has no scst.epochs")


def _try_training(folder: StudyFolder, row: Row, runs: int, timed_on: str | None) -> Json:
    with TemporaryDirectory() as scratch:
        request = _request(folder.plan, row, Path(scratch, "run"))
        _check_stage(
            row, row, request.settings
        )  # `train` may choose another size than its recipe's.
        own, views = FeatureStore(request.inputs["features"]), request.settings.model.stored_views
        for split, inputs in folder.plan.tests.items() if folder.test else ():
            store, skip = FeatureStore(inputs["features"]), request.settings.data.skip_missing
            images = folder.contents.references(split).images
            find_features(images, store, views, inputs["captions"], skip_missing=skip)
            if unlike := [view for view in views if store.views[view].differences(own.views[view])]:
                raise CaptionerError(
                    f"{store.path}: its {unlike[0]} view is from another extractor"
                )
        stages = try_run(request, timed_on)
    if not row.recipe.settings.xe.epochs:
        stages.pop("xe", None)
    hours = runs * sum(seconds for _, seconds in stages.values()) / 3600
    epochs = {stage: count for stage, (count, _) in stages.items()}
    return {"row": row.name, "runs": runs, "epochs": epochs, "hours": hours}


def _request(plan: Plan, row: Row, out: Path) -> Request:
    """As `train` would be asked. A run that starts from another row's starts afresh here."""
    earlier = {key: value for step in row.lineage[:-1] for key, value in step.settings.items()}
    settings = {key: value for key, value in earlier.items() if key.startswith(("model.", "data."))}
    if row.base:
        settings |= {f"pretrain.{name}.epochs": 0 for name in row.recipe.settings.pretrain}
    settings |= row.settings | {"runtime.log_steps": 1}
    if row.base and not row.recipe.settings.xe.epochs:
        settings["xe.epochs"] = 1
    inputs = {name.removesuffix("_captions"): at for name, at in plan.inputs_of(row).items()}
    return resolve_request(
        out, {**inputs, "init": row.lineage[0].init}, Columns(), row.model, row.size, None, settings
    )


def _check_scores(folder: StudyFolder) -> None:
    """Run the metrics on a few references, which shows what a column or a claim may name."""
    plan, references = folder.plan, folder.contents.references("test" if folder.test else "val")
    scored = ImageSet(references.images[:_TRIED], plan.language, plan.inputs["features"])
    captions = {image.image_id: image.captions[:1] for image in scored.images}
    metrics = built(plan.metric_options(folder.metrics, "val"), "cpu")
    check_metrics(metrics, plan.language)
    scores = score_lists(captions, scored, metrics, (references.path, references.path))
    if scores.failures:
        raise CaptionerError("; ".join(scores.failures.values()))
    splits = [split for row in plan.rows.values() for split in folder.splits_of(row)]
    splits += ["val" for row in plan.rows.values() if row.trainers]
    for split in dict.fromkeys(splits) if "naming" in plan.metrics else ():
        labels = plan.metric_options(["naming"], split)["naming"]
        Naming(**labels).prepare(ImageSet(folder.contents.references(split).images))  # all of them
    others = SLOW_METRICS | {likelihood.NAME: likelihood.KEY}
    keys = [*scores.overall, *(key for name, key in others.items() if name in plan.metrics)]
    for text, claims in plan.claims.items():
        for claim in claims:
            known(claim.score, keys, f"{plan.path}: claims.{text!r}", "score")
    keys += [*scores.summary, *FIGURES]
    keys += [key for row in plan.rows.values() for its in row.quoted.values() for key in its]
    for column in (column for table in plan.tables.values() for column in table.columns):
        known(column, keys, f"{plan.path}: columns", "figure")
