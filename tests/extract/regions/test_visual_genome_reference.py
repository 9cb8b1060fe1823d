"""The detector against outputs of the original implementations under seeded weights."""

import json
import os
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from extract.regions import visual_genome
from extract.regions.visual_genome.checkpoint import (
    AIRSPLAY,
    LAYOUTS,
    MILVLG,
    seeded_state,
    seeded_tensor,
)
from extract.settings import RegionSettings

PIXELS, FEATURES, BOXES, SCORES = 0.01, 0.003, 0.2, 0.001  # absolute tolerances


@pytest.fixture(scope="module")
def reference(shared_data):
    return shared_data / "detector"


@pytest.fixture(scope="module")
def weights_setting(tmp_path_factory):
    """Each layout in the container that it is published in."""
    folder = tmp_path_factory.mktemp("checkpoints")

    def setting(layout):
        path = folder / layout.name
        if not path.exists() and layout is MILVLG:
            torch.save({"model": seeded_state(layout)}, path)
        elif not path.exists():
            arrays = {key: tensor.numpy() for key, tensor in seeded_state(layout).items()}
            path.write_bytes(pickle.dumps({"model": arrays, "__author__": "tests"}))
        return str(path)

    yield setting
    for path in folder.iterdir():
        path.unlink()


class Recorder:
    """Stands in for a network and keeps what passes through it."""

    def __init__(self, network):
        self.network, self.describe = network, network.describe

    def feature_map(self, pixels):
        self.pixels, self.res4 = pixels, self.network.feature_map(pixels)
        return self.res4

    def propose(self, feature_map, size, scale):
        self.proposals, self.scores = self.network.propose(feature_map, size, scale)
        return self.proposals, self.scores


def pair_by_box(found, expected):
    """For each expected box, the row of `found` that holds it. Near ties may swap rows."""
    assert found.shape == expected.shape
    rows = np.abs(expected[:, None] - found[None]).max(axis=2).argmin(axis=1)
    assert sorted(rows) == list(range(len(found)))
    return rows


def check_case(reference, case, layout, settings, device="cpu"):
    limits = json.loads((reference / "cases.json").read_text())[case]
    expected = np.load(reference / f"{case}{'.milvlg' if layout is MILVLG else ''}.npz")
    settings = replace(
        settings,
        min_size=limits["min_size"],
        max_size=limits["max_size"],
        proposals=limits["post_nms_topk"],
    )
    detector = visual_genome.build(settings, torch.device(device), "float32")
    seen = detector.network = Recorder(detector.network)
    with Image.open(reference / limits["image"]) as image, torch.inference_mode():
        (regions,) = detector.run([detector.prepare(image.convert("RGB"))])

    errors = {}

    def close(name, found, tolerance):
        np.testing.assert_allclose(found, expected[name], rtol=0, atol=tolerance, err_msg=name)
        errors[name] = f"{np.abs(found - expected[name]).max():.1e}"

    assert list(seen.pixels.shape[2:]) == list(expected["input_hw"])
    close("input_sample", seen.pixels[0, :, ::16, ::16].cpu().numpy(), PIXELS)
    assert list(seen.res4.shape[1:]) == list(expected["res4_shape"])
    close("res4_sample", seen.res4[0, ::32, ::3, ::3].cpu().numpy(), FEATURES)

    proposals, objectness = seen.proposals.cpu().numpy(), seen.scores.cpu().numpy()
    rows = pair_by_box(proposals, expected["proposals"])
    close("proposals", proposals[rows], BOXES)
    close("proposal_scores", objectness[rows], SCORES)
    close("proposal_scores", objectness, SCORES)  # Unpaired, this checks the order.

    rows = pair_by_box(regions.boxes, expected["boxes"])
    close("boxes", regions.boxes[rows], BOXES)
    close("features", regions.features[rows], FEATURES)
    close("conf", regions.scores[rows], SCORES)
    np.testing.assert_array_equal(regions.class_ids[rows], expected["class_ids"])
    np.testing.assert_array_equal(regions.attribute_ids[rows], expected["attr_ids"])

    in_proposal_order = expected["num_above"] == len(rows)
    order = expected["proposal_scores"][expected["keep"]] if in_proposal_order else expected["conf"]
    np.testing.assert_allclose(order[rows], order, rtol=0, atol=SCORES)
    print("largest errors:", errors)


each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.name)
# `many` has the production settings and is costly: `make test-detector-reference` adds it.
CASES = os.environ.get("DETECTOR_CASES", "few mid").split()


def test_random_weights_are_those_of_the_reference(reference):
    check_case(reference, "few", MILVLG, RegionSettings(weights="random"))


@pytest.mark.slow
@each_layout
@pytest.mark.parametrize("case", CASES)
def test_native(reference, weights_setting, case, layout):
    check_case(reference, case, layout, RegionSettings(weights=weights_setting(layout)))


@pytest.mark.detectron2
@each_layout
@pytest.mark.parametrize("case", CASES)
def test_on_detectron2(reference, weights_setting, case, layout):
    settings = RegionSettings(weights=weights_setting(layout), backend="detectron2")
    check_case(reference, case, layout, settings)


@pytest.mark.gpu
@each_layout
def test_on_a_gpu(reference, weights_setting, layout):
    check_case(reference, "many", layout, RegionSettings(weights=weights_setting(layout)), "cuda")


@pytest.mark.parametrize("layout, name", [(AIRSPLAY, "keys"), (MILVLG, "keys_milvlg")])
def test_layouts_have_the_keys_of_the_ports(reference, layout, name):
    keys = json.loads((reference / f"{name}.json").read_text())
    assert {key: list(shape) for key, shape in layout.shapes().items()} == keys


def test_seeded_tensors(reference):
    shapes = AIRSPLAY.shapes()
    for key, check in json.loads((reference / "weight_checks.json").read_text()).items():
        values = seeded_tensor(key, shapes[key]).double().flatten()
        assert values[:3].tolist() == pytest.approx(check["first"], rel=1e-6)
        assert values.abs().sum().item() == pytest.approx(check["abs_sum"], rel=1e-6)
