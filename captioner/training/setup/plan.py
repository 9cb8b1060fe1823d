"""From a request to a plan: the data is read, and the run's folder is made or checked."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from captioner.data.caption_files.reader import source_digest
from captioner.data.features import RecordSource
from captioner.recipes import TrainSettings
from captioner.runs import Run, RunFolder, RunRecord
from captioner.runs.record import RECORD_NAME
from captioner.text.tokenizer import TOKENIZER_VERSION
from captioner.training.process_group import ProcessGroup
from captioner.training.setup.dataset import TrainingSet
from captioner.training.setup.new_run import create_run
from captioner.training.setup.request import Request
from captioner.training.setup.resuming import resume_run
from extract.base.errors import CaptionerError
from extract.base.files import remove_partial_files
from extract.base.memory import explaining_memory
from extract.base.outputs import claim_output
from extract.base.own_files import OWN_NAMES
from extract.base.paths import PathLike, sha256_of

_KNOWN_BY_FILE = {"glove", "relations", "graphs"}


@dataclass(frozen=True)
class Plan:
    """All that the stages need."""

    run: Run  # its folder, settings and codec
    dataset: TrainingSet
    records: RecordSource[str]  # each image's features, with any side input
    group: ProcessGroup
    base: Run | None = None  # the run that gives the first weights
    base_stage: str | None = None


@contextmanager
def open_plan(request: Request, group: ProcessGroup, config: PathLike | None) -> Iterator[Plan]:
    """The leader holds the folder's lock for as long as the plan is open."""
    _check_folder(request.out)
    claim = claim_output(request.out, kind="folder", inputs=[*request.inputs.values(), config])
    with ExitStack() as stack:
        with explaining_memory(f"{request.inputs['captions']} has too many captions"):
            dataset = TrainingSet(request)
            group.by_leader(lambda: stack.enter_context(claim))
            group.by_leader(lambda: _prepare_folder(request, dataset))
        run = Run(request.out, model_file=request.model_file)
        records = dataset.side_inputs.records(run)
        yield Plan(run, dataset, records, group, request.base, request.base_stage)


def _check_folder(out: Path) -> None:
    if (out / "bundle.json").exists():
        raise CaptionerError(f"{out}: is a bundle, which is not trained; name a new folder")
    if out.exists() and not (out / RECORD_NAME).exists():
        names = {child.name for child in out.iterdir()} if out.is_dir() else {out.name}
        if any(name[0] != "." for name in names - {*OWN_NAMES["run"]}):  # left by a killed start
            raise CaptionerError(f"{out}: exists and is not a run; name a new folder")


def _prepare_folder(request: Request, dataset: TrainingSet) -> None:
    remove_partial_files(request.out)
    if request.begun:
        resume_run(request.begun, request, _record(request, dataset), dataset)
    elif any(request.out.glob("*.safetensors")):
        raise CaptionerError(f"{request.out}: another process has begun it; run this again")
    else:
        create_run(request, _record(request, dataset), dataset)


def _record(request: Request, dataset: TrainingSet) -> RunRecord[TrainSettings]:
    recipe, inputs, base, version = request.recipe, request.inputs, request.base, ""
    with suppress(metadata.PackageNotFoundError):  # run from a checkout
        version = metadata.version("captioner")
    files = {name: path for name, path in inputs.items() if name in _KNOWN_BY_FILE}
    if base and RunFolder.exists(inputs["init"]):
        files["init"] = base.weights_path(base.choose_stage(request.base_stage))
    codec = Path(recipe.settings.data.codec).expanduser()
    if codec.suffix and codec.is_file():
        files["codec"] = codec
    sources = {name: sha256_of(path) for name, path in files.items()}
    return RunRecord(
        model=recipe.name,
        size=recipe.size,
        architecture=recipe.architecture,
        settings=recipe.settings,
        views={view: dataset.store.views[view] for view in recipe.settings.model.stored_views},
        inputs=inputs,
        captions_digest=source_digest(inputs["captions"]),
        data_digest=dataset.corpus.digest(image.captions for image in dataset.validation.values()),
        tokenizer_version=TOKENIZER_VERSION,
        origin=recipe.origin,
        columns=request.columns,
        command=list(sys.argv),
        package_version=version,
        keeps_currency=request.keeps_currency,
        sources=sources | {"features": dataset.features_digest()},
    )
