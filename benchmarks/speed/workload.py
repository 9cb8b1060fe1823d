"""The data that every side is given: COCO's captions or their likeness, and random features."""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from benchmarks.coco_text import coco_captions
from benchmarks.speed.contestant import Done, Setup, Work
from captioner.data.caption_files.reader import read_captions
from captioner.text.tokenizer import tokenize

TOKENS = 9488
FEATURE_WIDTH = 2048
BATCH = 10  # images
SENTENCES = 5  # for each image
MAX_WORDS = 16  # as the peer trims COCO
BEAM = 3
DECODED_WORDS = 20  # at most
READ_IMAGES = 500
_TRAINING_IMAGES = 113_287

Words = tuple[int, ...]


def captions(setup: Setup) -> list[list[Words]]:
    """Five sentences of ids from 2 for each image."""
    if not setup.scoring:
        random = np.random.default_rng(0)
        lengths = (7 + random.gamma(2.2, 1.8, (1000, SENTENCES))).astype(int).clip(max=MAX_WORDS)
        return [
            [tuple((1 + random.zipf(1.2, n) % (TOKENS - 2) + 1).tolist()) for n in image]
            for image in lengths
        ]
    images = read_captions(Path(setup.scoring) / "references.json").images
    return _numbered(image.captions for image in images)


def training_set(setup: Setup) -> list[list[Words]]:
    """The same, for as many of COCO's images as Karpathy's split trains on."""
    if setup.tiny:
        return captions(setup)
    by_image = defaultdict(list)
    for split in ("train2014", "val2014"):
        for note in json.loads(coco_captions(split))["annotations"]:
            by_image[note["image_id"]].append(note["caption"])
    return _numbered([*by_image.values()][:_TRAINING_IMAGES])


def _numbered(images: Iterable[Sequence[str]]) -> list[list[Words]]:
    words = [[tokenize(text)[:MAX_WORDS] for text in image[:SENTENCES]] for image in images]
    counts = Counter(word for image in words for sentence in image for word in sentence)
    ids = {word: min(2 + rank, TOKENS - 1) for rank, (word, _) in enumerate(counts.most_common())}
    return [[tuple(ids[w] for w in s) for s in image] for image in words if len(image) == SENTENCES]


def batch_of(number: int) -> range:
    """The images of a round's batch."""
    return range(number * BATCH, (number + 1) * BATCH)


def regions(image: int) -> np.ndarray:
    """[10 to 54, 2048], half of them zeros, as after a ReLU."""
    random = np.random.default_rng(image)
    return random.standard_normal((random.integers(10, 55), FEATURE_WIDTH), np.float32).clip(0)


def sampled_lengths(images: list[list[Words]], samples: int) -> list[int]:
    """Untrained models never stop, so each sample is made to end where a reference does."""
    return [len(words) for image in images for words in image[:samples]]


def beam_lengths(images: list[list[Words]]) -> list[int]:
    """A search runs until its last hypothesis ends: here, as late as the longest of three."""
    return [max(map(len, image[:BEAM])) for image in images for _ in range(BEAM)]


def candidates(image: list[Words]) -> list[Words]:
    """Five samples and a greedy sentence that overlap the references as a trained model's do."""
    return [a[:4] + b[5:] for a, b in zip(image + image[:1], image[1:] + image[2:4], strict=True)]


def at_best_batch_size(setup: Setup, decode: Callable[[range], list[int]]) -> Work:
    """`decode` captions some images, and returns the captions' lengths."""
    total = 600 if setup.device != "cpu" else 6 if setup.tiny else 60

    def run(size: int) -> Done:
        lengths = [n for at in range(0, total, size) for n in decode(range(at, at + size))]
        return Done(total, [sum(lengths)], {"batch size": size})

    def seconds(size: int) -> float:
        start = time.perf_counter()
        run(size)
        return time.perf_counter() - start

    decode(range(2))
    best = min((total // 6, total // 3, total), key=seconds)
    return lambda _: run(best)
