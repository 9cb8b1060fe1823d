"""`captioner.train` itself, on BiTMulV's batches, with the model's work replaced by sleep.

The device finishes each step before the host may start the next, so nothing is hidden by running
ahead. Reading and rewards are real, and whatever of them the device has to wait for is counted.
"""

import json
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import click
import torch

import captioner
from benchmarks.feeding import sleeper
from benchmarks.feeding.clock import DEVICE
from benchmarks.speed import ours, workload
from benchmarks.speed.contestant import Setup
from captioner.training import loop
from captioner.training.objectives import self_critical
from captioner.training.objectives.self_critical import SelfCritical
from captioner.training.rewards import CiderReward, Samples
from captioner.training.updater import Updater
from extract.base.memory import keep_freed_memory
from extract.store import FeatureStore

RATES = {"xe": 1000, "scst": 300}  # images a second
BATCH = 15
# The shares of a step. The backward pass, which has to follow the rewards, takes the rest.
SEARCH, FORWARD = {"xe": 0.0, "scst": 0.7}, {"xe": 1 / 3, "scst": 0.1}


class Harness:
    def __init__(self, latency: float) -> None:
        self._latency = latency
        self.spent: dict[str, Counter[str]] = {stage: Counter() for stage in RATES}
        self._spent: Any = self.spent["xe"]
        self._reading = 0.0
        self._keys: Sequence[str] = ()

    def replacements(self) -> Iterator[Any]:
        for owner, name, wrapper in (
            (Updater, "step", self._step),
            (loop, "load_batches", self._load),
            (FeatureStore, "read_view", self._read),
            (self_critical, "_draw", self._draw),
            (CiderReward, "__call__", self._reward),
        ):
            yield mock.patch.object(owner, name, _wrapped(getattr(owner, name), wrapper))

    def _step(
        self, real: Any, updater: Updater, objective: Any, pieces: Any, *a: Any, **k: Any
    ) -> Any:
        stage = "scst" if isinstance(objective, SelfCritical) else "xe"
        self._keys, self._spent = pieces[0][0], self.spent[stage]
        seconds, start = len(self._keys) / RATES[stage], time.perf_counter()
        DEVICE.forward_seconds, DEVICE.idle_seconds = FORWARD[stage] * seconds, 0.0
        DEVICE.queue(SEARCH[stage] * seconds)
        backward = (1 - SEARCH[stage] - FORWARD[stage]) * seconds
        first = next(updater.model.parameters())
        with first.register_hook(lambda _: DEVICE.queue(backward)):
            result = real(updater, objective, pieces, *a, **k)
        DEVICE.wait()
        self._spent.update(
            images=len(self._keys),
            seconds=time.perf_counter() - start + self._reading,
            reading=self._reading,
            rewards=DEVICE.idle_seconds,
        )
        return result

    def _load(self, real: Any, *arguments: Any) -> Iterator[Any]:
        batches = real(*arguments)
        while True:
            start = time.perf_counter()
            if (features := next(batches, None)) is None:
                return
            self._reading = time.perf_counter() - start
            yield features

    def _read(self, real: Any, *arguments: Any) -> Any:
        if self._latency:
            time.sleep(self._latency)
        return real(*arguments)

    def _draw(self, _real: Any, ensembles: Any, _settings: Any) -> Any:
        DEVICE.wait()
        return {name: [[(2,) * 10] * workload.SENTENCES] * len(self._keys) for name in ensembles}

    def _reward(self, real: Any, reward: CiderReward, drawn: Samples) -> Any:
        """As many sentences as were drawn, but such as a trained model's overlap the references."""
        images = ([words[:-1] for words in reward._references[key]] for key in drawn.keys)
        both = [workload.candidates(image) + workload.candidates(image[::-1]) for image in images]
        found = [sentences[: len(own)] for sentences, own in zip(both, drawn.ids, strict=True)]
        start = time.perf_counter()
        with DEVICE.waiting_for_host():
            rewards = real(reward, drawn._replace(ids=found))
        self._spent["computing rewards"] += time.perf_counter() - start
        return rewards


def _wrapped(real: Any, wrapper: Any) -> Callable[..., Any]:
    return lambda *arguments, **options: wrapper(real, *arguments, **options)


@click.command()
@click.option("--images", type=click.IntRange(60, 1000), default=1000, show_default=True)
@click.option("--latency", default=0.0, help="Milliseconds added to each read of a record.")
def main(images: int, latency: float) -> None:
    """Print how long a device at 1,000 and 300 images a second waits for reading and rewards."""
    keep_freed_memory()
    torch.set_num_threads(1)  # as beside a GPU, where the host has no arithmetic to share out
    harness = Harness(latency / 1000)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        setup, captions = Setup(scratch=scratch, device="cpu", threads=1), Path(scratch, "c.jsonl")
        rows = [
            {
                "image": str(number),
                "caption": " ".join(f"w{word}" for word in words),
                "split": "train" if number >= 10 else "val",
            }
            for number, image in enumerate(workload.captions(setup)[:images])
            for words in image
        ]
        captions.write_text("".join(json.dumps(row) + "\n" for row in rows))
        store = ours.store_of(setup, images).path
        settings = {
            "model.views": "both",
            "xe.epochs": 3,
            "scst.epochs": 1,
            "scst.baseline": "beam",
        }
        settings |= {f"{stage}.batch_size": BATCH for stage in RATES}
        # A vocabulary of a few words keeps the loss free; rewards still tell all words apart.
        settings |= {"data.min_word_count": images, "data.max_lost": 1}
        settings |= {"runtime.precision": "float32"}
        for replacement in harness.replacements():
            stack.enter_context(replacement)
        options: dict[str, Any] = {"model": sleeper.__file__, "settings": settings, "device": "cpu"}
        captioner.train(store, captions, Path(scratch, "run"), **options)
    click.echo(
        "| Stage | Device's images a second | Reached | Waiting for reading | Waiting for rewards "
        "| Computing rewards |\n|---|---|---|---|---|---|"
    )
    for stage, spent in harness.spent.items():
        parts = ("reading", "rewards", "computing rewards")
        shares = " | ".join(f"{spent[part] / spent['seconds']:.1%}" for part in parts)
        rate = spent["images"] / spent["seconds"]
        click.echo(f"| {stage} | {RATES[stage]:,} | {rate:,.0f} | {shares} |")


if __name__ == "__main__":
    main()
