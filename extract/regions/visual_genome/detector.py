"""What both back ends share: preprocessing, regions in chunks, their labels and confidence."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn.functional import linear
from torchvision.ops import clip_boxes_to_image, nms

from extract.interface import Regions
from extract.networks.inference import at_precision
from extract.regions import select_regions
from extract.regions.visual_genome.checkpoint import PREDICTOR, Checkpoint
from extract.regions.visual_genome.native import NativeNetwork
from extract.regions.visual_genome.proposals import STRIDE, with_end_pixel
from extract.settings import Precision, RegionSettings

CLASS_IOU = 0.3
_BGR_MEANS = (102.9801, 115.9465, 122.7717)
_SMALLEST_SIDE = 3  # The stem leaves nothing of a thinner strip.
# Regions that pass through res5 together; each takes about 5 MB there.
_CPU_CHUNK = 8
_GPU_CHUNK = 100


class _Input(NamedTuple):
    pixels: Tensor  # [1, 3, H, W]
    scale: float
    width: int  # of the picture itself
    height: int


class BottomUpDetector:
    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: RegionSettings,
        device: torch.device,
        precision: Precision,
    ) -> None:
        back_end: Any = NativeNetwork
        if settings.backend == "detectron2":
            from extract.regions.visual_genome.on_detectron2 import Detectron2Network as back_end
        self.network: NativeNetwork = back_end(checkpoint, settings.proposals, device)
        # Only convolutions are reduced: bfloat16 would move a box's corners by pixels.
        self._reduced = functools.partial(at_precision, device=device, precision=precision)
        self._settings, self._device, self._layout = settings, device, checkpoint.layout
        # The box head is not used: features belong to the proposals.
        self._heads = {
            key.removeprefix(PREDICTOR): tensor.to(device)
            for key, tensor in checkpoint.tensors.items()
            if key.startswith(PREDICTOR) and ".bbox_pred." not in key
        }

    def prepare(self, image: Image) -> _Input:
        """As the Caffe network saw it: BGR, minus the means, resized as OpenCV does."""
        height, width, scale = input_size(image.height, image.width, self._settings)
        pixels = torch.from_numpy(np.array(image))  # [h, w, 3] uint8
        pixels = _resample(_resample(pixels, 0, height, scale), 1, width, scale)
        pixels = pixels.flip(2) - torch.tensor(_BGR_MEANS)
        return _Input(pixels[None].permute(0, 3, 1, 2), scale, *image.size)

    def run(self, inputs: Sequence[_Input]) -> list[Regions]:
        """One image at a time, since padding a batch would change the features.

        The NMS of each class is the CPU's work, done while the network has the next image.
        """
        with ThreadPoolExecutor(1) as pool:
            selections = [pool.submit(self._select, i, *self._propose(i)) for i in inputs]
        return [selection.result() for selection in selections]

    def labels(self, features: Tensor) -> list[Tensor]:
        """[P, 2048] to probabilities [P, 1600], and perhaps the likeliest attribute [P]."""
        foreground = slice(1, None) if self._layout.caffe_rules else slice(None, -1)
        logits = self._linear("cls_score", features)
        probabilities = logits.softmax(dim=1)[:, foreground]
        embedding, hidden, output = self._layout.attribute_layers
        if (table := self._heads.get(f"{embedding}.weight")) is None:
            return [probabilities]
        joined = torch.cat([features, table[logits.argmax(dim=1)]], dim=1)  # The background counts.
        attributes = self._linear(output, self._linear(hidden, joined).relu())
        return [probabilities, attributes[:, foreground].argmax(dim=1)]

    def _linear(self, layer: str, inputs: Tensor) -> Tensor:
        return linear(inputs, self._heads[f"{layer}.weight"], self._heads[f"{layer}.bias"])

    def _propose(self, image: _Input) -> list[Tensor]:
        """Boxes [P, 4] in the picture's pixels, features [P, 2048] and their labels, on the CPU."""
        _, _, height, width = image.pixels.shape
        res4 = self._reduced(self.network.feature_map)(image.pixels.to(self._device))
        boxes = self.network.propose(res4, (height, width), image.scale)[0].cpu()
        if not len(boxes):  # Caffe's size filter leaves nothing of an image under 16 pixels.
            boxes = boxes.new_tensor([[0, 0, image.width, image.height]]) * image.scale
        # RoIPool rounds corners to cells, so proposals that round alike are computed once.
        cells = (boxes.double() / STRIDE + 0.5).floor().float()
        windows, window_of_box = (cells * STRIDE).unique(dim=0, return_inverse=True)
        chunk_size = _CPU_CHUNK if self._device.type == "cpu" else _GPU_CHUNK
        chunks = windows.to(self._device).split(chunk_size)
        res4 = res4.contiguous()  # RoIPool would copy it for every chunk.
        describe = self._reduced(self.network.describe)
        features = torch.cat([describe(res4, chunk) for chunk in chunks])
        parts = [part.cpu()[window_of_box] for part in (features, *self.labels(features))]
        return [boxes / image.scale, *parts]

    @torch.inference_mode()
    def _select(
        self, image: _Input, boxes: Tensor, features: Tensor, objects: Tensor, *attributes: Tensor
    ) -> Regions:
        if min(image.pixels.shape[2:]) == _SMALLEST_SIDE:  # a strip that may have been widened
            boxes = clip_boxes_to_image(boxes, (image.height, image.width))
        confidence = box_confidence(boxes, objects, self._settings)
        keep = select_regions(confidence, self._settings)
        parts = features, boxes, confidence, objects.argmax(dim=1), *attributes
        return Regions(*(part[keep].numpy() for part in parts))


def input_size(height: int, width: int, settings: RegionSettings) -> tuple[int, int, float]:
    """The resized height and width, and the scale that both axes share."""
    scale = settings.min_size / min(height, width)
    if round(scale * max(height, width)) > settings.max_size:
        scale = settings.max_size / max(height, width)
    height, width = (max(round(side * scale), _SMALLEST_SIDE) for side in (height, width))
    return height, width, scale


def _resample(pixels: Tensor, axis: int, size: int, scale: float) -> Tensor:
    """Linear interpolation without antialiasing, edges replicated.

    torch's own cannot be told both the size and the scale: `interpolate` derives one from the
    other, and the kernel under it ignores the scale on an axis whose size does not change.
    """
    last = pixels.shape[axis] - 1
    source = ((torch.arange(size, dtype=torch.float64) + 0.5) / scale - 0.5).clamp(0, last)
    before = source.long()
    after = (before + 1).clamp(max=last)
    weight = (source - before).float().view(-1, *[1] * (2 - axis))
    start, end = pixels.index_select(axis, before), pixels.index_select(axis, after)
    return torch.lerp(start.float(), end.float(), weight)


def box_confidence(boxes: Tensor, probabilities: Tensor, settings: RegionSettings) -> Tensor:
    """Each box's best probability among the classes in whose NMS it survives.

    [P, 4] and [P, classes] to [P]; exact for every box that the 10-100 rule can keep. A class
    cannot lift any box above its own best probability. So classes are taken best first, until the
    rest can reach neither the threshold nor the `min_boxes` best boxes.
    """
    boxes = with_end_pixel(boxes)
    confidence = probabilities.new_zeros(len(boxes))
    rank = min(settings.min_boxes, len(boxes))
    ceilings, classes = probabilities.amax(dim=0).sort(descending=True)
    for ceiling, class_id in zip(ceilings, classes, strict=True):
        if ceiling < settings.threshold and ceiling < confidence.topk(rank).values[-1]:
            break
        scores = probabilities[:, class_id]
        survivors = nms(boxes, scores, CLASS_IOU)
        confidence[survivors] = torch.maximum(confidence[survivors], scores[survivors])
    return confidence
