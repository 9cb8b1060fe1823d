"""What both back ends share: preprocessing, regions in chunks, labels and the 10-100 rule."""

import functools
from collections.abc import Sequence
from typing import Protocol

import torch
from PIL.Image import Image
from torchvision.ops import clip_boxes_to_image

from extract.inference import at_precision, exact_inference
from extract.regions.detector import Regions, select_regions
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


class BottomUpDetector:
    def __init__(
        self,
        network: Network,
        heads: LabelHeads,
        settings: RegionSettings,
        device: torch.device,
        precision: Precision = "float32",
    ) -> None:
        self.network = network
        # Only convolutions are reduced: bfloat16 would move a box's corners by pixels.
        self._reduced = functools.partial(at_precision, device=device, precision=precision)
        self._heads = heads
        self._settings = settings
        self._device = device

    def __call__(self, images: Sequence[Image]) -> list[Regions]:
        # One image at a time: padding a batch would change the features.
        with exact_inference():
            return [self._detect(image) for image in images]

    def _detect(self, image: Image) -> Regions:
        settings = self._settings
        pixels, scale = preprocess(image, settings.min_size, settings.max_size)
        height, width = pixels.shape[2:]
        feature_map = self._reduced(self.network.feature_map)(pixels.to(self._device))
        proposals, _ = self.network.propose(feature_map, (height, width), scale)
        if not len(proposals):  # Caffe's size filter leaves nothing of an image under 16 pixels.
            proposals = proposals.new_tensor([[0, 0, image.width, image.height]]) * scale
        features = self._describe(feature_map, proposals)

        boxes = proposals.cpu() / scale
        if min(height, width) == SMALLEST_SIDE:  # a strip that preprocessing may have widened
            boxes = clip_boxes_to_image(boxes, (image.height, image.width))
        probabilities = self._heads.objects(features).cpu()
        confidence = box_confidence(boxes, probabilities, settings.threshold, settings.min_boxes)
        keep = select_regions(confidence, settings)
        attribute_ids = self._heads.attribute_ids(features[keep])
        return Regions(
            features=features[keep].cpu().numpy(),
            boxes=boxes[keep].numpy(),
            scores=confidence[keep].numpy(),
            class_ids=probabilities[keep].argmax(dim=1).numpy(),
            attribute_ids=None if attribute_ids is None else attribute_ids.cpu().numpy(),
        )

    def _describe(self, feature_map: torch.Tensor, proposals: torch.Tensor) -> torch.Tensor:
        # RoIPool rounds corners to cells, so proposals that round alike are computed once.
        cells = (proposals.double() / STRIDE + 0.5).floor().float()
        windows, window_of_proposal = cells.unique(dim=0, return_inverse=True)
        chunks = (windows * STRIDE).split(_CPU_CHUNK if self._device.type == "cpu" else _GPU_CHUNK)
        feature_map = feature_map.contiguous()  # RoIPool would copy it for every chunk.
        describe = self._reduced(self.network.describe)
        features = torch.cat([describe(feature_map, chunk) for chunk in chunks])
        return features[window_of_proposal]
