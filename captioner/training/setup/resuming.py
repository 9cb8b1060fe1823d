"""A run goes on only with what it began with. Anything else is refused by name."""

from dataclasses import replace

from captioner.recipes import TrainSettings
from captioner.runs import Run, RunFolder, RunRecord
from captioner.runs.images import RunImages
from captioner.training.setup.coverage import report_coverage
from captioner.training.setup.dataset import TrainingSet
from captioner.training.setup.request import Request
from captioner.training.setup.settings import refused_changes
from captioner.training.setup.warm_start import unfit_inputs
from extract.base.errors import CaptionerError

_OPTIONAL = ("glove", "init", "text", "relations", "graphs")
_DIFFERS = {
    "features": "the store's training or validation images differ",
    "init": "the weights of --init differ",
    "codec": "the file of data.codec differs",
}


def resume_run(
    begun: RunFolder, request: Request, record: RunRecord[TrainSettings], dataset: TrainingSet
) -> None:
    """`record` is what a new run would have."""
    old = begun.stored
    if old.model != record.model:
        raise _started_otherwise(begun, [f"the model was {old.model}, not {record.model}"])
    if old.origin and record.origin and old.origin.get("sha256") != record.origin["sha256"]:
        raise _started_otherwise(begun, ["the model's code has changed"])
    if found := unfit_inputs(old, record):
        raise _started_otherwise(begun, found)
    run = Run(begun.path, model_file=request.model_file)
    if found := _differences(run, request, record) or _changed_data(run, record, dataset):
        raise _started_otherwise(run, found)
    for stage in run.settings.stages:
        if run.weights_path(stage).exists() and not run.state_path(stage).exists():
            raise CaptionerError(
                f"{run.path}: has no {run.state_path(stage).name} to resume from; "
                f"start from it with --init {run.path} and a new --out"
            )
    report_coverage(dataset, run.codec, record.settings, may_stop=False)
    kept = {name: getattr(old, name) for name in ("word_vectors", "tuned", "labels")}
    sources = old.sources | {"features": record.sources["features"]}
    replace(record, sources=sources, **kept).write(run.path)


def _differences(run: Run, request: Request, new: RunRecord[TrainSettings]) -> list[str]:
    old, refused = run.record, refused_changes(run, run.settings, new.settings)
    found = [f"{key} was {was}, not {now}" for key, (was, now) in refused.items()]
    if request.recipe.reads_graphs and "graphs" not in old.sources:
        found.append("no stage learned from sentence graphs")
    for name in _OPTIONAL:
        was, now = old.inputs.get(name), new.inputs.get(name)
        if not (was and now):
            found += [f"--{name} was {'given' if was else 'not given'}"] * bool(was or now)
        elif name != "text" and not (name in old.sources and name in new.sources):
            # With no digest to compare, it must be the same place, or have moved from there.
            moved = not was.exists() or (name == "init" and request.base and request.base.bundled)
            if was != now and not (moved and was.name == now.name):
                found.append(f"--{name} was {was}")
    return found


def _changed_data(run: Run, new: RunRecord[TrainSettings], dataset: TrainingSet) -> list[str]:
    old = run.record
    if old.data_digest != new.data_digest:
        text = ", or the sentences of --text," * ("text" in new.inputs)
        return [f"the training or validation captions{text} differ"]
    if "features" not in old.sources:
        seen = RunImages.read(run.path)
        if seen.train and not dataset.is_within(seen):
            return [_DIFFERS["features"]]
    changed = [name for name, now in new.sources.items() if old.sources.get(name, now) != now]
    return [_DIFFERS.get(name, f"the file of --{name} differs") for name in changed]


def _started_otherwise(run: RunFolder, differences: list[str]) -> CaptionerError:
    return CaptionerError(
        f"{run.path}: was started otherwise ({'; '.join(differences)}); resume it as it was, "
        "or name a new --out, which may start from this run with --init"
    )
