"""captioner's training, decoding, reward and reading, through the code that its commands use."""

import functools
import itertools
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.speed import workload
from benchmarks.speed.contestant import Done, Setup, Work
from captioner.data.features import Features, load_batches, stack_features, to_device
from captioner.decoding.generation import generate
from captioner.decoding.search import Search
from captioner.decoding.settings import DecodeSettings
from captioner.metrics.cider import CiderD
from captioner.models import CaptionModel, Sizes
from captioner.recipes import TrainSettings, load_recipe
from captioner.text.codec import Lexicon, WordCodec
from captioner.text.vocabulary import Vocabulary
from captioner.training.objectives.cross_entropy import CrossEntropy
from captioner.training.objectives.loss import Objective
from captioner.training.objectives.self_critical import SelfCritical
from captioner.training.process_group import ProcessGroup
from captioner.training.rewards import CiderReward, Samples
from captioner.training.updater import Updater
from extract.base.memory import keep_freed_memory
from extract.base.settings import with_changes
from extract.store import FeatureStore, StoreWriter, ViewInfo, ViewRecord

LEXICON = Lexicon(WordCodec().with_tokens([f"w{n}" for n in range(workload.TOKENS - 2)]))


def training(setup: Setup, model: str, stage: str, precision: str, size: str = "paper") -> Work:
    """One update, with its batch read from a store."""
    network, settings = _model(setup, model, size)
    captions, device = workload.captions(setup), torch.device(setup.device)
    spent: Counter[str] = Counter()
    objective: Objective = CrossEntropy(settings.xe, {str(n): c for n, c in enumerate(captions)})
    if stage == "scst":
        decode = DecodeSettings(max_words=workload.DECODED_WORDS)
        reward: Any = _clocked(spent, "reward share")(reward_of(captions))
        objective = SelfCritical(settings.scst, decode, reward, LEXICON, {})
    updater = Updater(network, getattr(settings, stage), precision, ProcessGroup(device))
    keys = [[str(n) for n in workload.batch_of(number)] for number in range(20)]
    store = store_of(setup, len(keys) * workload.BATCH)
    batches = load_batches(store, itertools.cycle(keys), network.views, device)
    lengths, tokens = _force_lengths(), [0]

    def count_tokens(_decoder: Any, arguments: Any) -> None:
        tokens[0] = len(arguments[1].targets)

    network.decoders[0].register_forward_pre_hook(count_tokens)

    def step(number: int) -> Done:
        spent.clear()
        start, chosen = time.perf_counter(), keys[number % len(keys)]
        images = [captions[int(key)] for key in chosen]
        samples_then_greedy = [[*image, image[0]] for image in images]
        slots = workload.SENTENCES + 1
        lengths[slots] = workload.sampled_lengths(samples_then_greedy, slots)
        with _clocked(spent, "waiting share"):
            features = next(batches)
        updater.step(objective, [(chosen, features)], 0, 1e-6).loss.item()
        notes = {name: part / (time.perf_counter() - start) for name, part in spent.items()}
        return Done(len(chosen), [tokens[0]], notes)

    return step


def beam_search(setup: Setup, model: str) -> Work:
    network, _ = _model(setup, model)
    captions, lengths = workload.captions(setup), _force_lengths()
    settings = DecodeSettings(beam=workload.BEAM, max_words=workload.DECODED_WORDS)

    @functools.cache
    def features(images: range) -> Features:
        arrays = {view: [_features(view, n) for n in images] for view in network.views}
        return to_device(stack_features(arrays), torch.device(setup.device))

    def decode(images: range) -> list[int]:
        lengths[workload.BEAM] = workload.beam_lengths([captions[n] for n in images])
        return [
            len(found[0].ids) for found in generate([network.eval()], features(images), settings)
        ]

    return workload.at_best_batch_size(setup, decode)


def reward(setup: Setup) -> Work:
    """Ten images at a time, as a step has them."""
    captions = workload.training_set(setup)
    score = reward_of(captions)
    found = [workload.candidates(image) for image in captions[:500]]

    def work(_: int) -> Done:
        batches = map(workload.batch_of, range(len(found) // workload.BATCH))
        rewards = [
            score(Samples([*map(str, batch)], (), {}, [found[n] for n in batch], LEXICON.codec))
            for batch in batches
        ]
        by_image = np.reshape(rewards, (len(found), -1))
        return Done(len(found), [float(np.abs(by_image - by_image[:, -1:]).sum())])

    return work


def reading(setup: Setup) -> Work:
    keep_freed_memory()
    store = store_of(setup, workload.READ_IMAGES)

    def work(number: int) -> Done:
        order = np.random.default_rng(number).permutation(list(store)).reshape(-1, workload.BATCH)
        batches = load_batches(store, order.tolist(), ["regions"], torch.device("cpu"))
        return Done(len(store), [sum(len(batch["regions"].rows) for batch in batches)])

    return work


def _model(setup: Setup, name: str, size: str = "paper") -> tuple[CaptionModel, TrainSettings]:
    keep_freed_memory()
    recipe = load_recipe(name, size)
    # As the peer trains: samples against greedy, dropout in the gradient's pass, clipped values.
    changes: dict[str, Any] = {"scst.baseline": "greedy", "scst.dropout": True}
    changes |= {"xe.clip_value": 0.1, "scst.clip_value": 0.1}
    settings = with_changes(recipe.settings, changes | ({"model.width": 32} if setup.tiny else {}))
    views = dict.fromkeys(("grid", "regions"), ViewInfo(workload.FEATURE_WIDTH, "float32", {}))
    sizes = Sizes(workload.TOKENS, views)
    model = replace(recipe, settings=settings).new_model(sizes)
    return model.to(setup.device), settings


def _features(view: str, image: int) -> np.ndarray:
    regions = workload.regions(image)
    return regions if view == "regions" else np.resize(regions, (49, workload.FEATURE_WIDTH))


def store_of(setup: Setup, images: int) -> FeatureStore:
    path = Path(setup.scratch) / f"store-{images}"
    if not path.exists():
        with StoreWriter(path) as writer:
            for view in ("grid", "regions"):
                info = ViewInfo(workload.FEATURE_WIDTH, "float16", {"imported": "synthetic"})
                writer.ensure_view(view, info)
                records = (ViewRecord(str(n), _features(view, n)) for n in range(images))
                writer.add_shard(view, records)
    return FeatureStore(path)


def reward_of(captions: list[list[workload.Words]]) -> CiderReward:
    ended = {
        str(n): [(*words, Vocabulary.special.end) for words in image]
        for n, image in enumerate(captions)
    }
    return CiderReward(LEXICON, ended, CiderD.from_corpus(ended.values()))


@contextmanager
def _clocked(spent: Any, name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    spent[name] += time.perf_counter() - start


def _force_lengths() -> dict[int, list[int]]:
    """Returns a table to fill: for k hypotheses an image, the words in each of [images x k]."""
    lengths: dict[int, list[int]] = {}
    plain = Search.next_log_probs

    def next_log_probs(search: Search, parents: torch.Tensor | None = None) -> torch.Tensor:
        log_probs, rows = plain(search, parents), search.state.rows
        wanted = torch.tensor(lengths[rows.slots]).to(rows.index.device, non_blocking=True)
        ending = search.position >= wanted[rows.index % len(wanted)]  # in each direction alike
        log_probs.sub_(100 * ending[:, None])[:, Vocabulary.special.end] = torch.where(
            ending, 0, -1e4
        )
        return log_probs

    Search.next_log_probs = next_log_probs  # type: ignore[assignment, method-assign]
    return lengths
