"""Feature networks on their own, and the plain ways to run them. Only SigLIP has its weights."""

from collections.abc import Callable, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from torchvision import models, ops, transforms

from benchmarks.speed.contestant import Done, Setup, Work
from benchmarks.speed.photographs import photographs
from extract import grid, regions
from extract.base.memory import keep_freed_memory
from extract.extractor import Extractor
from extract.kernels.convolution import pack_convolutions
from extract.networks.inference import exact_inference, fold_batch_norm
from extract.regions import select_regions
from extract.regions.detr import IMAGENET_MEAN, IMAGENET_STD
from extract.regions.visual_genome.detector import CLASS_IOU
from extract.regions.visual_genome.proposals import with_end_pixel
from extract.settings import DEFAULT_BATCH_SIZES, PRESETS, Precision, RegionSettings
from extract.spec import ExtractorSpec

_SHARE_TIMED = 8  # a steady rate needs only part of the images; the warm-up, far fewer


def plain_loop(setup: Setup) -> Work:
    """torchvision's ResNet-101 on one JPEG at a time, into .npy files."""
    network = torch.nn.Sequential(*list(models.resnet101().children())[:-2])
    network.eval().to(setup.device)
    steps = transforms.Resize((224, 224)), transforms.ToTensor()
    prepare = transforms.Compose([*steps, transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)])
    return _one_at_a_time(setup, lambda image: network(prepare(image)[None].to(setup.device)))


def plain_siglip(setup: Setup) -> Work:
    """`transformers`' own processor and model, in the same way."""
    from transformers import SiglipImageProcessor, SiglipVisionModel

    name = PRESETS["modern"]["siglip"]["backbone"]
    processor = SiglipImageProcessor.from_pretrained(name)
    network = SiglipVisionModel.from_pretrained(name).to(setup.device)
    return _one_at_a_time(
        setup, lambda image: network(**processor(image, return_tensors="pt").to(setup.device))[0]
    )


def _one_at_a_time(setup: Setup, features_of: Callable[[Image.Image], torch.Tensor]) -> Work:
    paths = photographs(setup)

    def work(number: int) -> Done:
        some = paths[::_SHARE_TIMED] if number else paths[:2]
        for path in some:
            with exact_inference():
                features = features_of(Image.open(path).convert("RGB"))
                np.save(Path(setup.scratch) / path.stem, features[0].cpu().numpy())
        return Done(len(some))

    return work


def bare_network(setup: Setup) -> Work:
    """The ResNet-101 that `extract` runs, on batches that are already tensors."""
    keep_freed_memory()
    network = timm.create_model("resnet101", num_classes=0, global_pool="")
    network = pack_convolutions(fold_batch_norm(network).to(setup.device))
    pixels = torch.randn(8 if setup.device == "cpu" else 64, 3, 224, 224, device=setup.device)
    pixels = pixels.contiguous(memory_format=torch.channels_last)
    return _on_one_batch(setup, network, pixels)


def bare_siglip(setup: Setup, precision: Precision) -> Work:
    keep_freed_memory()
    spec = ExtractorSpec.resolve(["siglip"], preset="modern")
    _, settings = spec.extractors["siglip"].open("siglip")
    network = grid.build(settings, torch.device(setup.device), precision)
    pixels = network.prepare(Image.open(photographs(setup)[0]))
    return _on_one_batch(setup, network.run, [pixels] * DEFAULT_BATCH_SIZES[setup.device])


def _on_one_batch(setup: Setup, network: Callable[[Any], Any], batch: Sized) -> Work:
    def work(number: int) -> Done:
        batches = max(1, setup.image_count // _SHARE_TIMED // len(batch)) if number else 1
        with exact_inference():
            for _ in range(batches):
                network(batch)
        return Done(batches * len(batch))

    return work


def detector(setup: Setup) -> Work:
    keep_freed_memory()
    spec = ExtractorSpec.resolve(["regions"], {"regions": _settings(setup)})
    extractor = Extractor(spec, torch.device(setup.device))
    return _detecting(setup, lambda image: extractor("regions", {"image": image})[0].features)


def stock_detector(setup: Setup) -> Work:
    """detectron2's modules as they come: all proposals through res5, and an NMS for each class."""
    settings, device = replace(_settings(setup), backend="detectron2"), torch.device(setup.device)
    built: Any = regions.build(settings, device, "float32")
    network = built.network

    @exact_inference()
    def detect(image: Image.Image) -> np.ndarray:
        pixels, scale, *_ = built.prepare(image)
        feature_map = network.feature_map(pixels.to(device))
        proposals, _ = network.propose(feature_map, (pixels.shape[2], pixels.shape[3]), scale)
        features, boxes = (
            network.describe(feature_map, proposals),
            with_end_pixel(proposals / scale),
        )
        confidence = features.new_zeros(len(boxes))
        for scores in built.labels(features)[0].T:
            kept = ops.nms(boxes, scores, CLASS_IOU)
            confidence[kept] = torch.maximum(confidence[kept], scores[kept])
        return features[select_regions(confidence, settings)].cpu().numpy()

    return _detecting(setup, detect)


def _settings(setup: Setup) -> RegionSettings:
    if setup.tiny:
        return RegionSettings(weights="random", min_size=64, max_size=96, proposals=10)
    return RegionSettings(weights="random")


def _detecting(setup: Setup, detect: Callable[[Image.Image], np.ndarray]) -> Work:
    paths = photographs(setup)

    def work(number: int) -> Done:
        image = Image.open(paths[number % len(paths)]).convert("RGB")
        features = detect(image if number else image.resize((400, 16)))  # a strip warms up
        return Done(1, [len(features), float(features.sum(dtype=np.float64))])

    return work
