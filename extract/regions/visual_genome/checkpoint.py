"""Checkpoints: told apart by content, and checked key by key."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from extract.base.errors import ExtractError, examples
from extract.base.pickles import read_plain_pickle
from extract.networks.weights import as_state_dict, read_state_dict
from extract.regions.visual_genome.anchors import caffe_anchors, detectron2_anchors
from extract.regions.visual_genome.layouts import ANCHORS_KEY, LAYOUTS, RPN_HEAD, Layout

_OBJECTNESS_KEY = RPN_HEAD + "objectness_logits.weight"
_ZIP_MAGIC = b"PK\x03\x04"
_OLD_TORCH_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")


@dataclass(frozen=True)
class Checkpoint:
    layout: Layout
    tensors: dict[str, torch.Tensor]  # float32

    @property
    def anchors(self) -> torch.Tensor:
        """[12, 4]. The stored ones override a port's configuration, as in the ports."""
        if ANCHORS_KEY in self.tensors:
            return self.tensors[ANCHORS_KEY]
        return caffe_anchors() if self.layout.caffe_rules else detectron2_anchors()

    @property
    def has_attributes(self) -> bool:
        """One published file, faster_rcnn_from_caffe.pkl, has no attribute head."""
        return not self.tensors.keys().isdisjoint(self.layout.attribute_shapes())


def read_checkpoint(path: Path) -> Checkpoint:
    if path.suffix == ".caffemodel":
        raise ExtractError(
            f"{path}: Caffe's own files are not read; use their conversion, "
            "bua-caffe-frcn-r101-k10-100.pth"
        )
    with path.open("rb") as file:
        start = file.read(32)
    is_safetensors = start[7:9] == b"\0{"
    if is_safetensors or start.startswith(_ZIP_MAGIC) or _OLD_TORCH_MAGIC in start:
        state = read_state_dict(path)
    else:
        state = as_state_dict(read_plain_pickle(path), path)  # detectron2's model zoo
    return check_state(state, str(path))


def check_state(state: Mapping[str, torch.Tensor], source: str) -> Checkpoint:
    """Accept exactly one of the published layouts, or name what differs."""
    tensors = {
        str(key): tensor.float()
        for key, tensor in state.items()
        if not str(key).endswith(".num_batches_tracked")
    }
    checkpoint = Checkpoint(max(LAYOUTS, key=lambda layout: _likeness(layout, tensors)), tensors)
    if differences := _differences(checkpoint):
        raise ExtractError(
            f"{source}: not the Visual Genome ResNet-101 Faster R-CNN; compared with the "
            f"{checkpoint.layout.name} layout, {'; '.join(differences)}"
        )
    for key, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise ExtractError(f"{source}: {key} holds values that are not finite")
    return checkpoint


def _likeness(layout: Layout, tensors: dict[str, torch.Tensor]) -> tuple[bool, int]:
    """The objectness layer decides; failing that, the nearer layout gives the better message."""
    shapes = layout.shapes()
    fitting = {key for key, tensor in tensors.items() if shapes.get(key) == tensor.shape}
    return _OBJECTNESS_KEY in fitting, len(fitting)


def _differences(checkpoint: Checkpoint) -> list[str]:
    expected, found = checkpoint.layout.shapes(), checkpoint.tensors
    optional = {ANCHORS_KEY}
    if not checkpoint.has_attributes:
        optional.update(checkpoint.layout.attribute_shapes())
    kinds = {
        "missing": [key for key in expected if key not in found and key not in optional],
        "unexpected": [key for key in found if key not in expected],
        "of another shape": [
            f"{key} is {list(found[key].shape)}, not {list(shape)}"
            for key, shape in expected.items()
            if key in found and found[key].shape != shape
        ],
    }
    return [f"{len(keys)} {kind} ({examples(keys)})" for kind, keys in kinds.items() if keys]
