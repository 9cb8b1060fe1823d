"""What a row times. Each function goes over all its batches once to warm up, and then again."""

import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks.speed import ours, workload
from benchmarks.speed.contestant import Setup
from benchmarks.speed.photographs import photographs
from captioner.data.features import load_batches
from captioner.decoding.generation import generate
from captioner.devices import seed_generators
from captioner.evaluation.predictor import Predictor
from captioner.metrics.scoring import score_captions
from captioner.models import CaptionModel, Sizes
from captioner.models.layers.embedding import WordScores
from captioner.recipes import TrainSettings, load_recipe
from captioner.runs.tensors import write_tensors
from captioner.stages import Stage
from captioner.text.vocabulary import Vocabulary
from captioner.training.objectives.cross_entropy import CrossEntropy
from captioner.training.objectives.loss import Objective
from captioner.training.objectives.self_critical import SelfCritical
from captioner.training.process_group import ProcessGroup
from captioner.training.updater import Updater
from extract.base.settings import flatten, with_changes
from extract.extractor import Extractor
from extract.jobs.planning import PlannedImage
from extract.jobs.shard_jobs import ShardJob, ShardWorker
from extract.spec import ExtractorSpec
from extract.store import FeatureStore, ViewInfo

STEPS = 50
IMAGES = 1000

_TINY = {"model.width": 16, "xe.batch_size": 2, "scst.batch_size": 2, "decode.max_words": 3}
_TINY_NETWORKS: dict[str, dict[str, Any]] = {
    "grid": {"grid.backbone": "test_resnet", "grid.size": 64},
    "regions": {"regions.min_size": 64, "regions.max_size": 96, "regions.proposals": 10},
}


@dataclass
class Timing:
    """Of the second pass. A unit is a step, an image or a save."""

    units: int
    images: int
    seconds: float
    warm_up_seconds: float
    megabytes: float
    notes: list[str] = field(default_factory=list)

    @property
    def seconds_each(self) -> float:
        return self.seconds / self.units


def steps(
    setup: Setup, model: str, stage: Stage, changes: Mapping[str, Any], cudnn: bool = False
) -> Timing:
    """Updates at the recipe's batch size and baseline, their batches read from a store."""
    network, settings = _model(setup, model, changes)
    device, captions = torch.device(setup.device), workload.captions(setup)
    if settings.runtime.compile:
        network.compile_blocks()
    objective: Objective = CrossEntropy(settings.xe, {str(n): c for n, c in enumerate(captions)})
    if stage == "scst":
        reward, decode = ours.reward_of(captions), settings.decode
        objective = SelfCritical(settings.scst, decode, reward, ours.LEXICON, {})
    chosen = getattr(settings, stage)
    updater = Updater(network, chosen, settings.runtime.precision, ProcessGroup(device))
    store, random = _store(setup), np.random.default_rng(0)
    count = 2 if setup.tiny else STEPS
    keys = [random.choice([*store], chosen.batch_size, False).tolist() for _ in range(count)]
    batches, waits = load_batches(store, keys * 2, network.views, device), []

    def train() -> None:
        losses = []
        for number, batch in enumerate(keys):
            start = time.perf_counter()
            pieces = [(batch, next(batches))]
            waits.append(time.perf_counter() - start)
            seed_generators(number, device)
            losses.append(updater.step(objective, pieces, 0, 1e-6).loss)
        if not torch.stack(losses).isfinite().all():
            raise FloatingPointError("a loss is not finite")

    # Our layers switch cuDNN's attention off around each call, unless their switch is taken away.
    with mock.patch("torch.backends.cuda.enable_cudnn_sdp") if cudnn else nullcontext():
        timing = _timed(device, train, count, count * chosen.batch_size)
    timing.notes.append(f"{sum(waits[count:]) / timing.seconds:.1%} waiting for batches")
    return timing


def validation(setup: Setup, model: str, changes: Mapping[str, Any]) -> Timing:
    """Reading, the recipe's search at the batch size that the device is given, and scoring."""
    network, settings = _model(setup, model, changes)
    store, vocabulary = _store(setup), _vocabulary()
    predictor = Predictor([], [network.eval()], settings.decode)
    keys, size = [*store], predictor.batch_size(settings.runtime.decode_batch_size)
    captions = workload.captions(setup)
    references = {key: [" ".join(vocabulary.decode(c)) for c in captions[int(key)]] for key in keys}

    def validate() -> None:
        batches = [keys[start : start + size] for start in range(0, len(keys), size)]
        texts = [
            " ".join(vocabulary.decode(found[0].ids))
            for features in load_batches(store, batches, network.views, predictor.device)
            for found in generate([network], features, settings.decode)
        ]
        score_captions(dict(zip(keys, texts, strict=True)), references)

    timing = _timed(predictor.device, validate, len(keys), len(keys))
    timing.notes.append(f"batches of {size}")
    return timing


def saving(setup: Setup, model: str) -> Timing:
    """A state to resume from: the weights, and Adam's two moments of each."""
    network, _ = _model(setup, model, {})
    state = {f"{n}/{name}": p for name, p in network.state_dict().items() for n in range(3)}
    path = Path(setup.scratch) / "state.safetensors"

    def save() -> None:
        write_tensors(path, {name: tensor.clone() for name, tensor in state.items()}, {})

    timing = _timed(torch.device(setup.device), save, 1, 0)
    timing.notes.append(f"{path.stat().st_size / 1e6:,.0f} MB")
    path.unlink()
    return timing


def extraction(setup: Setup, view: str, precision: str, images: int) -> Timing:
    """One worker of the `paper` preset, with random weights, from JPEGs to a committed shard."""
    device = torch.device(setup.device)
    changes = {f"{view}.weights": "random", "precision": precision}
    spec = ExtractorSpec.resolve([view], changes | (_TINY_NETWORKS[view] if setup.tiny else {}))
    worker = ShardWorker(Extractor(spec, device), setup.threads)
    paths = photographs(setup)
    count = 1 if setup.tiny else images
    planned = [PlannedImage(str(n), paths[n % len(paths)], 0, str(n)) for n in range(count)]
    jobs = iter([planned[:32], planned])  # The pictures are of one size, so a batch warms up.

    def extract() -> None:
        shard = Path(setup.scratch) / "shard.lmdb"
        shard.unlink(missing_ok=True)
        if skipped := worker.run(ShardJob(view, next(jobs), shard)):
            raise ValueError(f"skipped {skipped}")

    return _timed(device, extract, count, count)


def _timed(device: torch.device, work: Callable[[], None], units: int, images: int) -> Timing:
    on_card, seconds = device.type == "cuda", []
    for _ in ("warming up", "timed"):
        if on_card:
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        work()
        if on_card:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    megabytes = torch.cuda.max_memory_allocated() / 1e6 if on_card else 0
    return Timing(units, images, seconds[1], seconds[0], megabytes)


def _model(
    setup: Setup, name: str, changes: Mapping[str, Any]
) -> tuple[CaptionModel, TrainSettings]:
    """Untrained, and barred from ending a sentence early: every search is the longest possible."""
    recipe = load_recipe(name, "paper")
    settings = with_changes(recipe.settings, changes)
    if setup.tiny:
        shallow = {key: 1 for key in flatten(settings) if key.endswith("_layers")}
        settings = with_changes(settings, _TINY | shallow)
    views = dict.fromkeys(("grid", "regions"), ViewInfo(workload.FEATURE_WIDTH, "float32", {}))
    sizes = Sizes(workload.TOKENS, views)
    torch.manual_seed(0)
    model = replace(recipe, settings=settings).new_model(sizes)
    for layer in model.modules():
        if isinstance(layer, WordScores):
            layer.bias.data[Vocabulary.special.end] = -30
    return model.to(setup.device), settings


def _store(setup: Setup) -> FeatureStore:
    return ours.store_of(setup, 4 if setup.tiny else IMAGES)


def _vocabulary() -> Vocabulary:
    return Vocabulary([f"w{n}" for n in range(workload.TOKENS - 2)])
