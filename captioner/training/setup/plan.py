"""From a request to a plan: the data is read, and the run's folder is made or checked."""

import json
import logging
import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

from captioner.data.caption_files.reader import source_digest
from captioner.data.features import RecordSource
from captioner.data.splits import Overlaps
from captioner.decoding.settings import MAX_WORDS
from captioner.recipes import TrainSettings
from captioner.runs import Run, RunFolder, RunRecord
from captioner.runs.folder import (
    FREQUENCIES_NAME,
    OVERLAPS,
    OVERLAPS_NAME,
    PRETRAINED,
    SUBWORDS_NAME,
    VOCABULARY_NAME,
)
from captioner.runs.images import RunImages
from captioner.runs.record import RECORD_NAME
from captioner.text.codec import Codec, Lexicon
from captioner.text.tokenizer import TOKENIZER_VERSION
from captioner.training.corpus import Corpus
from captioner.training.process_group import ProcessGroup
from captioner.training.rehearsal import Rehearsing
from captioner.training.schedules import Epochs
from captioner.training.setup.dataset import TrainingSet
from captioner.training.setup.first_weights import check_base, unfit_inputs
from captioner.training.setup.request import Request
from captioner.training.setup.settings import refused_changes
from captioner.training.setup.tokens import first_names, new_codec, report_coverage
from extract.base.bulk import collector_paused
from extract.base.errors import CaptionerError, SettingsError
from extract.base.files import atomic_write, remove_partial_files
from extract.base.memory import explaining_memory
from extract.base.outputs import claim_output
from extract.base.own_files import OWN_NAMES
from extract.base.paths import PathLike, sha256_of
from extract.base.progress import activity
from extract.base.settings import with_changes
from extract.networks.pretrained import Pretrained

logger = logging.getLogger(__name__)

_KNOWN_BY_FILE = {"glove", "relations", "graphs"}
_OPTIONAL = ("glove", "init", "text", "relations", "graphs")
_FEW_CAPTIONS, _HASTE = 32, 5  # of fine-tuning; the second is the most that its rate is raised by
_DIFFERS = {
    "features": "the store's training or validation images differ",
    "init": "the weights of --init differ",
    "codec": "the file of data.codec differs",
    "scst.reward": "a file of scst.reward differs",
    "best_by": "a file of best_by differs",
}


@dataclass(frozen=True)
class Plan:
    """All that the stages need."""

    run: Run  # its folder, settings and codec
    dataset: TrainingSet
    records: RecordSource[str]  # each image's features, with any side input
    group: ProcessGroup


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
        records = Rehearsing(dataset.side_inputs.records(run), dataset.rehearsal)
        yield Plan(run, dataset, records, group)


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
        _resume_run(request.begun, request, _record(request, dataset), dataset)
    elif any(request.out.glob("*.safetensors")):
        raise CaptionerError(f"{request.out}: another process has begun it; run this again")
    else:
        _create_run(request, _record(request, dataset), dataset)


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
    for key, names in recipe.settings.code.items():
        code = [Path(name).expanduser() for name in names]
        sources[key] = " ".join(sha256_of(at) for at in code if at.is_file())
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


def _create_run(request: Request, record: RunRecord[TrainSettings], dataset: TrainingSet) -> None:
    """`run.json` comes last: a folder without it is not yet a run."""
    out, base, corpus = request.out, request.base, dataset.corpus
    (out / RECORD_NAME).unlink(missing_ok=True)
    if base:
        check_base(base, record)
    codec = new_codec(dataset, record.settings, base)
    if base and codec.vocabulary.words == base.vocabulary.words:
        changed = record.settings.xe.word_prior != base.settings.xe.word_prior
        if changed and "xe.word_prior" in request.recipe.named:
            raise SettingsError(
                f"xe.word_prior would be ignored: {base.path} has weights for every token; drop it"
            )
    report_coverage(dataset, codec, record.settings, may_stop=True)
    names = first_names(record, base)
    codec = codec.with_names(names.names if names else ())
    if names:
        names.write(out)
    labels, sources = dataset.side_inputs.prepare(out, request.recipe, codec, corpus.texts)
    if name := record.settings.model.pretrained:
        version = base.record.sources[PRETRAINED] if base else Pretrained.named(name).version()
        sources = sources | {PRETRAINED: version}
    dataset.seen().write(out)
    dataset.rehearsal.write(out)
    (out / OVERLAPS_NAME).unlink(missing_ok=True)
    if dataset.overlaps != Overlaps():
        OVERLAPS.write(out / OVERLAPS_NAME, vars(dataset.overlaps), indent=None)
    for name, text in _codec_files(codec, corpus).items():
        with atomic_write(out / name) as file:
            file.write(text.encode())
    vectors = dataset.word_vectors(codec.vocabulary.words)
    replace(
        record,
        settings=_fitted(request, corpus, codec),
        word_vectors=base.record.word_vectors if base else len(next(iter(vectors.values()), ())),
        labels=labels | (base.record.labels if base else {}),
        sources=record.sources | sources,
    ).write(out)


@collector_paused()
def _codec_files(codec: Codec, corpus: Corpus) -> dict[str, str]:
    """The n-grams' frequencies are of the images' captions alone, in the lexicon's ids."""
    lexicon, images = Lexicon(codec, corpus.distinct_words), len(corpus.image_keys)
    with activity("Counting the captions' n-grams"):
        references = corpus.references(lexicon).first(images)
        frequencies = {"images": images, "ngrams": sorted(references.frequencies())}
    compact = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
    files = {VOCABULARY_NAME: compact(codec.vocabulary.words)}
    if not codec.writes_words:
        frequencies["words"] = corpus.distinct_words
    if cutting := codec.to_json():
        files[SUBWORDS_NAME] = cutting
    return files | {FREQUENCIES_NAME: compact(frequencies)}


def _fitted(request: Request, corpus: Corpus, codec: Codec) -> TrainSettings:
    """With those settings filled in that were left to the captions."""
    xe = request.settings.xe
    epochs = math.ceil(xe.min_steps / Epochs(corpus, xe).steps)
    kept = (len(codec.split(text)) for texts in corpus.rehearsed.values() for text in texts)
    length = min(max([corpus.length(codec), *kept]), MAX_WORDS)
    fitted: dict[str, float] = {"decode.max_words": length, "xe.epochs": max(xe.epochs, epochs)}
    # A few captions must not move what the model knows. Many have more to teach.
    haste = math.sqrt(len(corpus.words.lengths) / _FEW_CAPTIONS)
    fitted["xe.learning_rate"] = float(f"{xe.learning_rate * min(max(haste, 1), _HASTE):.2g}")
    if changes := {key: fitted[key] for key in request.to_fit}:
        logger.info("to suit the captions, %s", ", ".join(f"{k}={v}" for k, v in changes.items()))
    return with_changes(request.settings, changes)


def _resume_run(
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
    renewed = {"features", *record.settings.mixes}
    sources = old.sources | {name: now for name, now in record.sources.items() if name in renewed}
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
    # Code that has decided nothing yet may still be mended.
    used = {"scst.reward": run.state_path("scst").exists(), "best_by": bool(run.stages())}
    return [_DIFFERS.get(n, f"the file of --{n} differs") for n in changed if used.get(n, True)]


def _started_otherwise(run: RunFolder, differences: list[str]) -> CaptionerError:
    return CaptionerError(
        f"{run.path}: was started otherwise ({'; '.join(differences)}); resume it as it was, "
        "or name a new --out, which may start from this run with --init"
    )
