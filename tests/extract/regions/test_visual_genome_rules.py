"""The rules around the network, and the inputs that the reference cases do not reach."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

from extract.regions import select_regions, visual_genome
from extract.regions.visual_genome.checkpoint import MILVLG, Checkpoint
from extract.regions.visual_genome.detector import BottomUpDetector, box_confidence, input_size
from extract.regions.visual_genome.proposals import (
    caffe_anchors,
    caffe_proposals,
    detectron2_proposals,
)
from extract.settings import RegionSettings

SMALL = RegionSettings(weights="random", min_size=64, max_size=96, proposals=4, min_boxes=2)


def test_caffe_anchors():
    corners = caffe_anchors()[[0, 3, 4, 11]].tolist()
    assert corners == [
        [-38, -16, 53, 31],
        [-360, -184, 375, 199],
        [-24, -24, 39, 39],
        [-168, -344, 183, 359],
    ]


@pytest.mark.parametrize(
    "size, resized",
    [
        ((480, 640), (600, 800)),
        ((300, 900), (333, 1000)),
        ((1200, 1201), (600, 600)),
        ((1, 5000), (3, 1000)),
    ],
)
def test_input_size(size, resized):
    assert input_size(*size, RegionSettings())[:2] == resized


def test_both_axes_share_one_scale_even_if_one_keeps_its_size(monkeypatch):
    monkeypatch.setattr(visual_genome.detector, "NativeNetwork", lambda *_: None)
    settings = RegionSettings(min_size=60, max_size=100)
    detector = BottomUpDetector(Checkpoint(MILVLG, {}), settings, torch.device("cpu"), "float32")
    stripes = np.zeros((40, 101, 3), np.uint8)
    stripes[::2, :, 0] = 255
    pixels, scale, *_ = detector.prepare(Image.fromarray(stripes))
    assert (pixels.shape, scale) == ((1, 3, 40, 100), 100 / 101)
    red = np.interp((np.arange(40) + 0.5) / scale - 0.5, np.arange(40), stripes[:, 0, 0])
    np.testing.assert_allclose(pixels[0, 2, :, 50], red - 122.7717, atol=1e-3)


def test_each_layouts_box_rules():
    anchors = torch.tensor([[0.0, 0, 9, 9], [50, 50, 120, 120], [200, 0, 260, 40]])
    inputs = anchors, torch.tensor([0.9, 0.8, 0.7]), torch.zeros(3, 4), (100, 110)
    assert caffe_proposals(*inputs, 1, 10)[0].tolist() == [[50, 50, 109, 99]]
    assert caffe_proposals(*inputs, 11 / 16, 10)[0].tolist() == [[0, 0, 10, 10], [50, 50, 109, 99]]
    assert detectron2_proposals(*inputs, 10)[0].tolist() == [[0, 0, 9, 9], [50, 50, 110, 100]]


def confidence_from_every_class(boxes, probabilities):
    inclusive = boxes + torch.tensor([0, 0, 1, 1])
    overlaps = (box_iou(inclusive, inclusive) > 0.3).numpy()
    confidence = np.zeros(len(boxes), np.float32)
    for scores in probabilities.T.numpy():
        kept = []
        for box in np.argsort(-scores, kind="stable"):
            if not overlaps[box, kept].any():
                kept.append(box)
        confidence[kept] = np.maximum(confidence[kept], scores[kept])
    return torch.from_numpy(confidence)


@pytest.mark.parametrize("seed", range(30))
def test_skipping_classes_never_changes_the_selection(seed):
    random = torch.Generator().manual_seed(seed)
    count, sharpness = [4, 25, 40][seed % 3], [0.3, 1, 1.5, 2, 5][seed % 5]
    corners = 60 * torch.rand(count, 2, generator=random)
    boxes = torch.cat([corners, corners + 10 + 60 * torch.rand(count, 2, generator=random)], dim=1)
    probabilities = (sharpness * torch.randn(count, 40, generator=random)).softmax(dim=1)
    settings = RegionSettings(min_boxes=8, max_boxes=20)
    expected = confidence_from_every_class(boxes, probabilities)
    found = box_confidence(boxes, probabilities, settings)
    keep = select_regions(expected, settings)
    assert torch.equal(select_regions(found, settings), keep)
    assert torch.equal(found[keep], expected[keep])


def test_the_work_of_one_photograph():
    assert visual_genome.gflop(RegionSettings()) == pytest.approx(132 + 18 + 1757, rel=0.01)


@torch.inference_mode()
def detect(settings, images):
    detector = visual_genome.build(
        replace(settings, weights="random"), torch.device("cpu"), "float32"
    )
    return detector.run([*map(detector.prepare, images)])


def noise(width, height):
    pixels = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


AWKWARD = [(1, 1), (3000, 1), (2, 700), (12, 9), (80, 60)]


def test_any_image_has_regions_whatever_else_is_in_the_batch():
    *found, again = detect(SMALL, [noise(*size) for size in [*AWKWARD, AWKWARD[-1]]])
    for (width, height), regions in zip(AWKWARD, found, strict=True):
        assert 1 <= len(regions.boxes) == len(regions.features) <= SMALL.proposals
        assert np.isfinite(regions.features).all() and regions.features.any()
        assert (regions.boxes >= 0).all()
        assert (regions.boxes <= np.array([width, height] * 2) + 1e-3).all()
    assert found[0].boxes.tolist() == [[0, 0, 1, 1]]
    np.testing.assert_equal(vars(again), vars(found[-1]))


@pytest.mark.detectron2
def test_the_back_ends_agree_without_reference_data():
    images = [noise(*size) for size in AWKWARD]
    others = detect(replace(SMALL, backend="detectron2"), images)
    for native, other in zip(detect(SMALL, images), others, strict=True):
        for name, array in vars(native).items():
            if array is None:
                assert getattr(other, name) is None
            else:
                np.testing.assert_allclose(getattr(other, name), array, atol=0.003, err_msg=name)
