"""The bottom-up attention detector: a ResNet-101 Faster R-CNN trained on Visual Genome.

Anderson et al. 2018, "Bottom-Up and Top-Down Attention for Image Captioning and Visual Question
Answering". docs/detector.md lists the checkpoints and the evidence that the outputs are exact.
"""

import functools
import importlib.util
import logging
from collections.abc import Callable

import torch

from extract.base.errors import ExtractError
from extract.networks.hub import Repository
from extract.networks.weights import Weights
from extract.regions.visual_genome.checkpoint import Checkpoint, read_checkpoint
from extract.regions.visual_genome.detector import BottomUpDetector, Network
from extract.regions.visual_genome.layouts import ANCHORS_KEY, MILVLG
from extract.regions.visual_genome.native import NativeNetwork
from extract.regions.visual_genome.preprocess import input_size
from extract.regions.visual_genome.published import HUB_FILE, HUB_NAME, published_checkpoint
from extract.regions.visual_genome.seeded import seeded_state
from extract.settings import Precision, RegionSettings

_GFLOP_PER_MEGAPIXEL = 312.5  # backbone and proposal head
_GFLOP_PER_PROPOSAL = 5.86  # res5

logger = logging.getLogger(__name__)


def find_weights(settings: RegionSettings) -> Weights:
    _network_type(settings)  # A missing back end is reported before any download.
    if settings.weights == HUB_NAME:
        weights = Repository(HUB_NAME, settings.revision).weights(HUB_FILE)
    elif settings.weights:
        weights = Weights.named(settings.weights)
    else:
        weights = Weights.from_file(published_checkpoint())
    if weights.path is not None:
        _check_once(weights)
    return weights


@functools.lru_cache(maxsize=4)
def _check_once(weights: Weights) -> None:
    assert weights.path
    checkpoint = read_checkpoint(weights.path)
    if ANCHORS_KEY not in checkpoint.tensors and not checkpoint.layout.caffe_rules:
        logger.warning(
            "%s stores no anchors; using detectron2's, so boxes may differ from published ones",
            weights.path,
        )


def build(settings: RegionSettings, device: torch.device, precision: Precision) -> BottomUpDetector:
    path = find_weights(settings).path
    checkpoint = read_checkpoint(path) if path else Checkpoint(MILVLG, seeded_state(MILVLG))
    network = _network_type(settings)(checkpoint, settings.proposals, device)
    return BottomUpDetector(network, checkpoint, settings, device, precision)


def gflop(settings: RegionSettings) -> float:
    height, width, _ = input_size(480, 640, settings.min_size, settings.max_size)
    return _GFLOP_PER_MEGAPIXEL * height * width / 1e6 + _GFLOP_PER_PROPOSAL * settings.proposals


def _network_type(settings: RegionSettings) -> Callable[[Checkpoint, int, torch.device], Network]:
    if settings.backend == "native":
        return NativeNetwork
    if importlib.util.find_spec("detectron2") is None:
        raise ExtractError(
            "regions.backend=detectron2 needs detectron2 0.6, which conda-forge has "
            "(see docs/detector.md); regions.backend=native gives the same result without it"
        )
    from extract.regions.visual_genome.on_detectron2 import Detectron2Network

    return Detectron2Network
