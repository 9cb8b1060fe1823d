"""Making a new run, or checking that a request continues an old one."""

import logging
import math
import sys
from collections.abc import Mapping
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from captioner.data.caption_files import source_digest
from captioner.data.graphs.relations import commonest_predicates
from captioner.recipes import TrainSettings
from captioner.runs import Run, RunRecord
from captioner.runs.folder import (
    FREQUENCIES_NAME,
    GRAPHS_NAME,
    LOG_NAME,
    SUBWORDS_NAME,
    VOCABULARY_NAME,
)
from captioner.runs.images import IMAGES_NAME, record_images, update_images
from captioner.runs.record import RECORD_NAME
from captioner.text.codec import Codec
from captioner.text.subwords import SubwordCodec
from captioner.text.tokenizer import TOKENIZER_VERSION
from captioner.training.coverage import report_coverage
from captioner.training.dataset import TrainingSet
from captioner.training.log import TENSORBOARD_FOLDER
from captioner.training.new_codec import new_codec
from captioner.training.request import Request, begun_run, refused_changes
from captioner.training.scene_graphs import keep_graphs
from captioner.training.warm_start import unfit_settings
from extract.base.errors import CaptionerError, SettingsError
from extract.base.files import remove_partial_files
from extract.base.paths import sha256_of
from extract.base.progress import activity
from extract.base.settings import with_changes
from extract.store import ViewInfo

logger = logging.getLogger(__name__)

Record = RunRecord[TrainSettings]

_MOST_FITTED_EPOCHS = 100
_SIDE_INPUTS = ("relations", "graphs")
_LEFT_BY_A_KILLED_START = {
    VOCABULARY_NAME,
    SUBWORDS_NAME,
    FREQUENCIES_NAME,
    GRAPHS_NAME,
    IMAGES_NAME,
    LOG_NAME,
    TENSORBOARD_FOLDER,
}


def check_folder(out: Path) -> None:
    if (out / "bundle.json").exists():
        raise CaptionerError(f"{out}: is a bundle, which is not trained; name a new folder")
    if out.exists() and not (out / RECORD_NAME).exists():
        names = {child.name for child in out.iterdir()} if out.is_dir() else {out.name}
        if any(name[0] != "." for name in names - _LEFT_BY_A_KILLED_START):
            raise CaptionerError(f"{out}: exists and is not a run; name a new folder")


def open_or_create(request: Request, dataset: TrainingSet) -> None:
    """Call it holding the folder's lock."""
    remove_partial_files(request.out)
    settings = request.recipe.settings
    record = RunRecord(
        model=request.model,
        size=request.size,
        architecture=request.recipe.architecture,
        settings=settings,
        views={view: dataset.store.views[view] for view in settings.model.stored_views},
        inputs=request.inputs,
        captions_digest=source_digest(request.inputs["captions"]),
        data_digest=dataset.digest(),
        tokenizer_version=TOKENIZER_VERSION,
        origin=request.recipe.origin,
        columns=request.columns,
        command=list(sys.argv),
        package_version=_package_version(),
        codec_version=request.codec_version,
        sources={n: sha256_of(path) for n, path in request.inputs.items() if n in _SIDE_INPUTS},
    )
    if begun := begun_run(request.out):
        if begun.stored.model != record.model:
            raise _started_otherwise(
                request.out, [f"the model was {begun.stored.model}, not {record.model}"]
            )
        run = Run(request.out, model_file=request.model_file)
        if request.recipe.reads_graphs and "graphs" not in run.record.sources:
            raise _started_otherwise(run.path, ["no stage learned from sentence graphs"])
        _continue(run, record)
        report_coverage(dataset, run.codec, settings, may_stop=False)
        update_images(request.out, dataset.store, dataset.images)
    else:
        _create(request, record, dataset)


def _create(request: Request, record: Record, dataset: TrainingSet) -> None:
    (request.out / RECORD_NAME).unlink(missing_ok=True)
    if base := request.base:
        _check_base(base, record)
    codec = new_codec(dataset, record.settings, base)
    if base and codec.vocabulary.words == base.vocabulary.words:
        _check_word_prior(request, base)
    report_coverage(dataset, codec, record.settings, may_stop=True)
    word_vectors = base.record.word_vectors if base else 0
    if dataset.glove:
        word_vectors = len(dataset.word_vectors(codec.vocabulary)[codec.vocabulary.words[0]])
    record = replace(record, settings=_fitted(request, dataset, codec), word_vectors=word_vectors)
    record = _with_labels(request, record, dataset, codec)
    record_images(request.out, dataset.store, dataset.images, base.path if base else None)
    with activity("Counting the captions' n-grams"):
        lexicon = dataset.lexicon(codec)
        Run.create(
            request.out,
            record,
            codec.vocabulary,
            dataset.document_frequencies(lexicon),
            model_file=request.model_file,
            subwords=codec if isinstance(codec, SubwordCodec) else None,
            lexicon=lexicon,
        )


def _with_labels(request: Request, record: Record, dataset: TrainingSet, codec: Codec) -> Record:
    """From the training images alone. A run that starts from another keeps that one's."""
    settings, labels, sources = record.settings, {}, dict(record.sources)
    if count := settings.model.predicate_count:
        relations = [dataset.relations[key] for key in dataset.keys]
        labels["predicates"] = commonest_predicates(relations, count)
    if request.recipe.reads_graphs:
        source = request.inputs.get("graphs"), settings.data.parser
        labels["graphs"], sources["graphs"] = keep_graphs(request.out, dataset, *source, codec)
    inherited = request.base.record.labels if request.base else {}
    return replace(record, labels=labels | inherited, sources=sources)


def _fitted(request: Request, dataset: TrainingSet, codec: Codec) -> TrainSettings:
    """With those settings filled in that were left to the captions."""
    settings, xe = request.recipe.settings, request.recipe.settings.xe
    changes = {}
    if "decode.max_words" in request.to_fit:
        changes["decode.max_words"] = dataset.length(codec)
    if "xe.epochs" in request.to_fit:
        per_epoch = math.ceil(dataset.epoch_length(xe.text_ratio) / xe.batch_size)
        epochs = min(math.ceil(xe.min_steps / per_epoch), _MOST_FITTED_EPOCHS)
        changes["xe.epochs"] = max(xe.epochs, epochs)
    if changes:
        logger.info("to suit the captions, %s", ", ".join(f"{k}={v}" for k, v in changes.items()))
    return with_changes(settings, changes)


def _continue(old: Run, record: Record) -> None:
    if differences := _differences(old, record):
        raise _started_otherwise(old.path, differences)
    for stage in old.settings.stages:
        if old.weights_path(stage).exists() and not old.state_path(stage).exists():
            raise CaptionerError(
                f"{old.path}: has no {old.state_path(stage).name} to resume from; "
                f"start from it with --init {old.path} and a new --out"
            )
    if old.state_path("scst").exists() and record.settings.xe.epochs > old.settings.xe.epochs:
        logger.warning(
            "self-critical training has begun from the earlier weights, and stays on them; "
            "for the new ones, start a run with --init %s --stage xe --set xe.epochs=0",
            old.path,
        )
    kept = ("word_vectors", "tuned", "labels", "sources")
    replace(record, **{name: getattr(old.record, name) for name in kept}).write(old.path)


def _started_otherwise(out: Path, differences: list[str]) -> CaptionerError:
    return CaptionerError(
        f"{out}: was started otherwise ({'; '.join(differences)}); resume it as it was, "
        "or name a new --out"
    )


def _differences(run: Run, new: Record) -> list[str]:
    old = run.record
    if found := _changed_code(old, new):
        return found
    refused = refused_changes(run, old.settings, new.settings)
    found = [f"{key} was {was}, not {now}" for key, (was, now) in refused.items()]
    if not found and old.data_digest != new.data_digest:
        text = ", or the sentences of --text," * ("text" in new.inputs)
        found.append(f"the training or validation captions{text} differ")
    found += [
        f"--{name} was {'given' if name in old.inputs else 'not given'}"
        for name in ("glove", "init", "text", *_SIDE_INPUTS)
        if (name in old.inputs) != (name in new.inputs)
    ]
    found += [
        f"the file of --{name} differs"
        for name, digest in new.sources.items()
        if name in old.inputs and digest != old.sources.get(name)
    ]
    return found + _changed_views(old.views, new.views)


def _changed_code(old: Record, new: Record) -> list[str]:
    if old.tokenizer_version != new.tokenizer_version:
        return [f"the tokenizer was version {old.tokenizer_version}, not {new.tokenizer_version}"]
    was, now = (f"{'an outside ' * bool(r.origin)}{r.architecture}" for r in (old, new))
    return [] if was == now else [f"the architecture was {was}, not {now}"]


def _changed_views(old: Mapping[str, ViewInfo], new: Mapping[str, ViewInfo]) -> list[str]:
    return [
        f"the store's {view} view is from another extractor: {difference}"
        for view in old.keys() & new.keys()
        for difference in new[view].differences(old[view])
    ]


def _check_base(base: Run, record: Record) -> None:
    base.choose_stage()
    found = _changed_code(base.record, record) or unfit_settings(base, record)
    if found := found + _changed_views(base.record.views, record.views):
        raise CaptionerError(f"{base.path}: its weights do not fit ({'; '.join(found)})")


def _check_word_prior(request: Request, base: Run) -> None:
    changed = request.recipe.settings.xe.word_prior != base.settings.xe.word_prior
    if changed and "xe.word_prior" in request.named:
        raise SettingsError(
            f"xe.word_prior would be ignored: {base.path} has weights for every token; drop it"
        )


def _package_version() -> str:
    try:
        return metadata.version("captioner")
    except metadata.PackageNotFoundError:  # run from a checkout
        return ""
