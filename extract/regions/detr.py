"""The light detector: DETR's boxes, with features pooled from its own ResNet-50 map.

DETR: Carion et al., "End-to-End Object Detection with Transformers", 2020.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL.Image import Image
from torch import nn
from torch.nn import functional
from torchvision.ops import box_convert, roi_align

from extract.images.pixels import resized
from extract.interface import Regions
from extract.networks.hub import Repository
from extract.networks.inference import at_precision, fold_batch_norm, normalised
from extract.networks.weights import Weights, load_pretrained, quiet_transformers
from extract.regions import select_regions
from extract.settings import Precision, RegionSettings

REPOSITORY = "facebook/detr-resnet-50"
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_COCO_CLASSES = 91


def find_weights(settings: RegionSettings) -> Weights:
    if settings.weights:
        return Weights.named(settings.weights)
    return Repository(REPOSITORY, settings.revision).weights()


def gflop(settings: RegionSettings) -> float:
    return 3 + 24 * (settings.min_size / 320) ** 2


class _Input(NamedTuple):
    pixels: np.ndarray  # [H, W, 3]
    size: tuple[int, int]  # the picture's own width and height


class Detr:
    def __init__(
        self, settings: RegionSettings, device: torch.device, precision: Precision
    ) -> None:
        self._settings, self._device = settings, device
        self._network = build_network(find_weights(settings))
        encoder = self._network.model.backbone
        encoder.model = fold_batch_norm(_with_plain_batch_norm(encoder.model))
        encoder.model.forward = at_precision(encoder.model.forward, device, precision)
        encoder.model.register_forward_hook(self._keep_last_map)
        self._network.to(device)

    def prepare(self, image: Image) -> _Input:
        settings = self._settings
        scale = min(settings.min_size / min(image.size), settings.max_size / max(image.size))
        size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
        return _Input(resized(image, size), image.size)

    def run(self, inputs: Sequence[_Input]) -> list[Regions]:
        # Padding would change the result, so only images of one input size share a batch.
        by_size = defaultdict(list)
        for index, image in enumerate(inputs):
            by_size[image.pixels.shape].append(index)
        found: dict[int, Regions] = {}
        for indices in by_size.values():
            batch = [inputs[index] for index in indices]
            pixels = torch.from_numpy(np.stack([i.pixels for i in batch])).to(self._device)
            output = self._network(normalised(pixels, IMAGENET_MEAN, IMAGENET_STD))
            regions = self._regions(output.logits, output.pred_boxes, [i.size for i in batch])
            found.update(zip(indices, regions, strict=True))
        return [found[index] for index in range(len(inputs))]

    def _keep_last_map(self, _module: nn.Module, _input: Any, maps: list[torch.Tensor]) -> None:
        self._map = maps[-1]  # [B, 2048, H / 32, W / 32]

    def _regions(
        self, logits: torch.Tensor, centres: torch.Tensor, sizes: list[tuple[int, int]]
    ) -> list[Regions]:
        """logits [B, 100, 92], the last being "no object"; centres [B, 100, 4], from 0 to 1.

        Boxes are chosen on the CPU, so that a GPU is waited for by the batch and not by the image.
        """
        outputs = torch.cat([centres.float(), logits.float().softmax(-1)[..., :-1]], -1).cpu()
        confidence, classes = outputs[..., 4:].max(-1)
        kept = [select_regions(scores, self._settings) for scores in confidence]
        corners = box_convert(outputs[..., :4], "cxcywh", "xyxy").clamp(0, 1)
        height, width = self._map.shape[2:]
        on_map = corners * torch.tensor([width, height] * 2)
        numbered = [functional.pad(on_map[n, keep], (1, 0), value=n) for n, keep in enumerate(kept)]
        # A fixed number of samples keeps a feature continuous in its box.
        windows = torch.cat(numbered).to(self._device)
        pooled = roi_align(self._map.float(), windows, 1, sampling_ratio=7, aligned=True)
        features = pooled.flatten(1).cpu().split([len(keep) for keep in kept])
        return [
            Regions(
                features=features[n].numpy(),
                boxes=(corners[n, keep] * torch.tensor(sizes[n] * 2)).numpy(),
                scores=confidence[n, keep].numpy(),
                class_ids=classes[n, keep].numpy(),
            )
            for n, keep in enumerate(kept)
        ]


build = Detr


def build_network(weights: Weights) -> Any:
    """The plain network, as transformers defines it."""
    transformers = quiet_transformers()
    config = transformers.DetrConfig(num_labels=_COCO_CLASSES)
    return load_pretrained(transformers.DetrForObjectDetection, config, weights, REPOSITORY)


def _with_plain_batch_norm(backbone: nn.Module) -> nn.Module:
    """Swap DETR's frozen batch norms for torch's own, which can be folded."""
    for name, module in list(backbone.named_modules()):
        if type(module).__name__ == "DetrFrozenBatchNorm2d":
            state = module.state_dict()
            plain = nn.BatchNorm2d(len(state["weight"]))
            plain.load_state_dict(state, strict=False)
            backbone.set_submodule(name, plain)
    return backbone
