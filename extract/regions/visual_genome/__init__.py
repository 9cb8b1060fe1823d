"""The bottom-up attention detector: a ResNet-101 Faster R-CNN trained on Visual Genome.

Anderson et al. 2018, "Bottom-Up and Top-Down Attention for Image Captioning and Visual Question
Answering". docs/explanation/models.md lists the checkpoints, and what has been checked.
"""

import functools
import importlib.util
from pathlib import Path

import torch

from extract.base.errors import ExtractError
from extract.base.fetch import fetch
from extract.base.paths import cache_folder
from extract.networks.hub import Repository
from extract.networks.weights import Weights
from extract.regions.visual_genome.checkpoint import (
    MILVLG,
    Checkpoint,
    read_checkpoint,
    seeded_state,
)
from extract.regions.visual_genome.detector import BottomUpDetector, input_size
from extract.settings import Precision, RegionSettings

# MILVLG's conversion of the Caffe model behind the released 10-100 features. It has no
# published checksum.
FILE_NAME = "bua-caffe-frcn-r101-k10-100.pth"
HOME_PAGE = "https://github.com/MILVLG/bottom-up-attention.pytorch"
URL = (
    "https://awma1-my.sharepoint.com/:u:/g/personal/yuz_l0_tn/"
    "EaXvCC3WjtlLvvEfLr3oa8UBLA21tcLh4L8YLbYXl6jgjg?download=1"
)

# LXMERT's conversion. Its features differ from the default's, so it is offered and never assumed.
HUB_NAME, HUB_FILE = "unc-nlp/frcnn-vg-finetuned", "pytorch_model.bin"

_GFLOP_PER_MEGAPIXEL = 312.5  # backbone and proposal head
_GFLOP_PER_PROPOSAL = 5.86  # res5


def find_weights(settings: RegionSettings) -> Weights:
    if settings.backend == "detectron2" and not importlib.util.find_spec("detectron2"):
        raise ExtractError(
            "regions.backend=detectron2 needs detectron2 0.6, which conda-forge has; "
            "regions.backend=native gives the same result without it"
        )
    if settings.weights == HUB_NAME:
        weights = Repository(HUB_NAME, settings.revision).weights(HUB_FILE)
    else:
        weights = Weights.named(settings.weights or _published_checkpoint())
    _check_once(weights, settings.anchors)
    return weights


def build(settings: RegionSettings, device: torch.device, precision: Precision) -> BottomUpDetector:
    if path := find_weights(settings).path:
        checkpoint = read_checkpoint(path, settings.anchors)
    else:
        checkpoint = Checkpoint(MILVLG, seeded_state(MILVLG))
    return BottomUpDetector(checkpoint, settings, device, precision)


def gflop(settings: RegionSettings) -> float:
    height, width, _ = input_size(480, 640, settings)
    return _GFLOP_PER_MEGAPIXEL * height * width / 1e6 + _GFLOP_PER_PROPOSAL * settings.proposals


@functools.cache
def _check_once(weights: Weights, anchors: str) -> None:
    if weights.path:
        read_checkpoint(weights.path, anchors)


def _published_checkpoint() -> Path:
    path = cache_folder() / FILE_NAME
    if path.exists():
        return path
    # File-sharing sites answer a dead link with a web page: only a checkpoint enters the cache.
    unchecked = path.with_suffix(".unchecked")
    try:
        read_checkpoint(fetch(URL, unchecked))
        unchecked.replace(path)
    except (ExtractError, FileNotFoundError) as error:
        cause = f"{URL} sent something other than the checkpoint" if unchecked.exists() else error
        unchecked.unlink(missing_ok=True)
        if not path.exists():  # Otherwise another process has just put it there.
            raise ExtractError(
                f"could not download the Visual Genome detector: {cause}. Get {FILE_NAME} from "
                f"{HOME_PAGE} and pass --set regions.weights=FILE, or take the hub's other "
                f"conversion with --set regions.weights={HUB_NAME}; or use --preset light"
            ) from error
    return path
