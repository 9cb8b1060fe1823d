"""What both back ends share: preprocessing, regions in chunks, labels and the 10-100 rule."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol

import torch
from PIL.Image import Image
from torchvision.ops import clip_boxes_to_image

from extract.interface import Regions
from extract.networks.inference import at_precision
from extract.regions.detector import select_regions
from extract.regions.visual_genome.checkpoint import Checkpoint
from extract.regions.visual_genome.confidence import box_confidence
from extract.regions.visual_genome.labels import LabelHeads
from extract.regions.visual_genome.layouts import STRIDE
from extract.regions.visual_genome.preprocess import SMALLEST_SIDE, preprocess
from extract.settings import Precision, RegionSettings

# Regions that pass through res5 together; each takes about 5 MB there.
_CPU_CHUNK = 8
_GPU_CHUNK = 100


class Network(Protocol):
    """What a back end provides. Boxes are in pixels of the network's input."""

    def feature_map(self, pixels: torch.Tensor) -> torch.Tensor:
        """[1, 3, H, W] to res4, [1, 1024, h, w]."""

    def propose(
        self, feature_map: torch.Tensor, size: tuple[int, int], scale: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Boxes [P, 4] and their objectness [P], best first."""

    def describe(self, feature_map: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        """[n, 4] to features [n, 2048]."""


class _Input(NamedTuple):
    pixels: torch.Tensor  # [1, 3, H, W]
    scale: float
    width: int  # of the picture itself
    height: int


class _Proposals(NamedTuple):
    """All that the network says of an image, on the CPU."""

    boxes: torch.Tensor  # [P, 4], in pixels of the network's input
    features: torch.Tensor  # [P, 2048]
    probabilities: torch.Tensor  # [P, 1600]
    attribute_ids: torch.Tensor | None  # [P]


class BottomUpDetector:
    def __init__(
        self,
        network: Network,
        checkpoint: Checkpoint,
        settings: RegionSettings,
        device: torch.device,
        precision: Precision = "float32",
    ) -> None:
        self.network = network
        # Only convolutions are reduced: bfloat16 would move a box's corners by pixels.
        self._reduced = functools.partial(at_precision, device=device, precision=precision)
        self._heads = LabelHeads(checkpoint, device)
        self._settings = settings
        self._device = device

    def prepare(self, image: Image) -> _Input:
        pixels, scale = preprocess(image, self._settings.min_size, self._settings.max_size)
        return _Input(pixels, scale, *image.size)

    def run(self, inputs: Sequence[_Input]) -> list[Regions]:
        """One image at a time, since padding a batch would change the features.

        The NMS of each class is the CPU's work, done while the network has the next image.
        """
        with ThreadPoolExecutor(1) as pool:
            selections = [pool.submit(self._select, self._propose(i), i) for i in inputs]
        return [selection.result() for selection in selections]

    def _propose(self, image: _Input) -> _Proposals:
        _, _, height, width = image.pixels.shape
        feature_map = self._reduced(self.network.feature_map)(image.pixels.to(self._device))
        boxes = self.network.propose(feature_map, (height, width), image.scale)[0].cpu()
        if not len(boxes):  # Caffe's size filter leaves nothing of an image under 16 pixels.
            boxes = boxes.new_tensor([[0, 0, image.width, image.height]]) * image.scale
        # RoIPool rounds corners to cells, so proposals that round alike are computed once.
        cells = (boxes.double() / STRIDE + 0.5).floor().float()
        windows, window_of_box = cells.unique(dim=0, return_inverse=True)
        features = self._describe(feature_map, (windows * STRIDE).to(self._device))
        parts = [features, self._heads.objects(features)]
        if (attribute_ids := self._heads.attribute_ids(features)) is not None:
            parts.append(attribute_ids[:, None].float())
        together = torch.cat(parts, 1).cpu()[window_of_box]  # one copy, and so one wait
        features, probabilities, *ids = together.split([part.shape[1] for part in parts], 1)
        return _Proposals(boxes, features, probabilities, ids[0][:, 0].long() if ids else None)

    def _describe(self, feature_map: torch.Tensor, windows: torch.Tensor) -> torch.Tensor:
        chunks = windows.split(_CPU_CHUNK if self._device.type == "cpu" else _GPU_CHUNK)
        feature_map = feature_map.contiguous()  # RoIPool would copy it for every chunk.
        describe = self._reduced(self.network.describe)
        return torch.cat([describe(feature_map, chunk) for chunk in chunks])

    @torch.inference_mode()
    def _select(self, found: _Proposals, image: _Input) -> Regions:
        settings, boxes = self._settings, found.boxes / image.scale
        if min(image.pixels.shape[2:]) == SMALLEST_SIDE:  # a strip that may have been widened
            boxes = clip_boxes_to_image(boxes, (image.height, image.width))
        confidence = box_confidence(
            boxes, found.probabilities, settings.threshold, settings.min_boxes
        )
        keep = select_regions(confidence, settings)
        ids = found.attribute_ids
        return Regions(
            features=found.features[keep].numpy(),
            boxes=boxes[keep].numpy(),
            scores=confidence[keep].numpy(),
            class_ids=found.probabilities[keep].argmax(dim=1).numpy(),
            attribute_ids=None if ids is None else ids[keep].numpy(),
        )
