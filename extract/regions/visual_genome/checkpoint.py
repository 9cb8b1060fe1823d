"""Checkpoints in the two published layouts: told apart by content, and checked key by key."""

import math
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from extract.base.errors import ExtractError, examples
from extract.base.pickles import read_plain_pickle
from extract.networks.weights import Tensors, as_state_dict, read_state_dict
from extract.regions.visual_genome.proposals import NUM_ANCHORS, caffe_anchors, detectron2_anchors

WIDTH = 2048
RPN_WIDTH = 512
NUM_OBJECTS = 1600
NUM_ATTRIBUTES = 400

ANCHORS_KEY = "proposal_generator.anchor_generator.cell_anchors.0"
RPN_HEAD = "proposal_generator.rpn_head."
PREDICTOR = "roi_heads.box_predictor."
_ZIP_MAGIC = b"PK\x03\x04"
_OLD_TORCH_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")

# Name, blocks, input width, output width. A block's inner width is a quarter of its output.
STAGES = (
    ("backbone.res2", 3, 64, 256),
    ("backbone.res3", 4, 256, 512),
    ("backbone.res4", 23, 512, 1024),
    ("roi_heads.res5", 3, 1024, WIDTH),
)

Shapes = dict[str, tuple[int, ...]]
# Seeded weights keep activations in range through 101 layers, and spread the scores.
_GAINS = {
    "stem.conv1.weight": 1 / 64,
    "objectness_logits.weight": 0.25,
    "anchor_deltas.weight": 0.15,
    "cls_score.weight": 4,
    "bbox_pred.weight": 0.1,
}


class Layout(NamedTuple):
    name: str
    # Caffe's conventions: objectness as pairs of logits, box sides that count both end pixels,
    # the background first. Otherwise detectron2's: one logit, plain sides, the background last.
    caffe_rules: bool
    attribute_layers: tuple[str, str, str]  # class embedding, hidden layer, output layer

    def shapes(self) -> Shapes:
        """Every key of a complete checkpoint."""
        box_rows = 4 * (NUM_OBJECTS + self.caffe_rules)
        objectness = 2 * NUM_ANCHORS if self.caffe_rules else NUM_ANCHORS
        return {
            **_resnet_shapes(),
            ANCHORS_KEY: (NUM_ANCHORS, 4),
            **_with_bias(RPN_HEAD + "conv", RPN_WIDTH, 1024, 3, 3),
            **_with_bias(RPN_HEAD + "objectness_logits", objectness, RPN_WIDTH, 1, 1),
            **_with_bias(RPN_HEAD + "anchor_deltas", 4 * NUM_ANCHORS, RPN_WIDTH, 1, 1),
            **_with_bias(PREDICTOR + "cls_score", NUM_OBJECTS + 1, WIDTH),
            **_with_bias(PREDICTOR + "bbox_pred", box_rows, WIDTH),
            **self.attribute_shapes(),
        }

    def attribute_shapes(self) -> Shapes:
        embedding, hidden, output = (PREDICTOR + name for name in self.attribute_layers)
        return {
            f"{embedding}.weight": (NUM_OBJECTS + 1, 256),
            **_with_bias(hidden, 512, WIDTH + 256),
            **_with_bias(output, NUM_ATTRIBUTES + 1, 512),
        }


MILVLG = Layout("milvlg", True, ("cls_embed", "attr_linear1", "attr_linear2"))
AIRSPLAY = Layout("airsplay", False, ("cls_embedding", "fc_attr", "attr_score"))
LAYOUTS = (MILVLG, AIRSPLAY)


class Checkpoint(NamedTuple):
    layout: Layout
    tensors: Tensors  # float32


def read_checkpoint(path: Path, anchors: str = "") -> Checkpoint:
    """`anchors` is the setting of that name. Stored ones override it, as in the ports."""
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
    layout, tensors = check_state(state, path)
    if ANCHORS_KEY not in tensors:
        if not (anchors or layout.caffe_rules):
            raise ExtractError(
                f"{path}: stores no anchors, and its boxes depend on them; set anchors=detectron2 "
                "for those of airsplay's configuration, or anchors=caffe for the original's"
            )
        is_caffes = layout.caffe_rules or anchors == "caffe"
        tensors[ANCHORS_KEY] = caffe_anchors() if is_caffes else detectron2_anchors()
    return Checkpoint(layout, tensors)


def check_state(state: Tensors, path: Path) -> Checkpoint:
    """Accept exactly one of the published layouts, or name what differs."""
    tensors = {
        str(key): tensor.float()
        for key, tensor in state.items()
        if not str(key).endswith(".num_batches_tracked")
    }
    layout = min(LAYOUTS, key=lambda layout: sum(map(len, _misfits(layout, tensors).values())))
    misfits = _misfits(layout, tensors).items()
    if differences := [f"{len(keys)} {kind} ({examples(keys)})" for kind, keys in misfits if keys]:
        raise ExtractError(
            f"{path}: not the Visual Genome ResNet-101 Faster R-CNN; compared with the "
            f"{layout.name} layout, {'; '.join(differences)}"
        )
    for key, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise ExtractError(f"{path}: {key} holds values that are not finite")
    return Checkpoint(layout, tensors)


def _misfits(layout: Layout, found: Tensors) -> dict[str, list[str]]:
    expected, optional = layout.shapes(), {ANCHORS_KEY}
    if found.keys().isdisjoint(layout.attribute_shapes()):  # as in faster_rcnn_from_caffe.pkl
        optional.update(layout.attribute_shapes())
    return {
        "missing": [key for key in expected if key not in found and key not in optional],
        "unexpected": [key for key in found if key not in expected],
        "of another shape": [
            f"{key} is {list(found[key].shape)}, not {list(shape)}"
            for key, shape in expected.items()
            if key in found and found[key].shape != shape
        ],
    }


def _resnet_shapes() -> Shapes:
    shapes = _with_norm("backbone.stem.conv1", 64, 3, 7)
    for stage, blocks, stage_input, output in STAGES:
        inner = output // 4
        shapes |= _with_norm(f"{stage}.0.shortcut", output, stage_input, 1)
        for block in range(blocks):
            block_input = output if block else stage_input
            shapes |= _with_norm(f"{stage}.{block}.conv1", inner, block_input, 1)
            shapes |= _with_norm(f"{stage}.{block}.conv2", inner, inner, 3)
            shapes |= _with_norm(f"{stage}.{block}.conv3", output, inner, 1)
    return shapes


def _with_norm(name: str, outputs: int, inputs: int, kernel: int) -> Shapes:
    statistics = ("weight", "bias", "running_mean", "running_var")
    return {
        f"{name}.weight": (outputs, inputs, kernel, kernel),
        **{f"{name}.norm.{statistic}": (outputs,) for statistic in statistics},
    }


def _with_bias(name: str, *shape: int) -> Shapes:
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def seeded_state(layout: Layout) -> dict[str, torch.Tensor]:
    """For `regions.weights=random`. Each tensor depends on its key alone."""
    return {key: seeded_tensor(key, shape) for key, shape in layout.shapes().items()}


def seeded_tensor(key: str, shape: tuple[int, ...]) -> torch.Tensor:
    if key == ANCHORS_KEY:
        return caffe_anchors()
    uniform = np.random.default_rng(zlib.crc32(key.encode())).random(shape)
    signed = 2 * uniform - 1
    if key.endswith(".norm.running_var"):
        values = 0.01 * (0.5 + uniform)  # Small, so that a wrong epsilon shows.
    elif key.endswith(".norm.weight"):
        ends_backbone_block = key.startswith("backbone") and ".conv3." in key
        values = (0.04 if ends_backbone_block else 0.1) * (1 + 0.2 * signed)
    elif len(shape) == 1:
        values = 0.05 * signed
    else:
        gain = next((gain for ending, gain in _GAINS.items() if key.endswith(ending)), 1)
        centred = signed - signed.mean(axis=tuple(range(1, len(shape))), keepdims=True)
        values = gain * math.sqrt(6 / math.prod(shape[1:])) * centred
    return torch.from_numpy(values.astype(np.float32))
