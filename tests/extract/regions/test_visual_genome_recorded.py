"""The detector against its own earlier outputs under seeded weights: it needs no reference data.

They were recorded from code that passed test_visual_genome_reference.py. Record them again only
from code that does, and only for a change of the cases or of the seeded weights:

    python -m tests.extract.regions.test_visual_genome_recorded

The images were chosen for having no near ties, so that every CPU makes the same choices: scores
that are compared, and overlaps and their limits, differ by 0.0009 or more, and no corner is within
0.4 pixels of rounding to another cell. A new case needs the same care.
"""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from extract.regions.visual_genome.checkpoint import AIRSPLAY, MILVLG, Checkpoint, seeded_tensor
from extract.regions.visual_genome.detector import BottomUpDetector
from extract.settings import RegionSettings

RECORDED = Path(__file__).with_name("visual_genome_recorded.json")
# The image's seed, and min_boxes. In the first case the threshold decides, and in the second too
# few boxes reach it. In each, a box is lost only because a better one of its class overlaps it.
CASES = {MILVLG: (2, 2), AIRSPLAY: (0, 6)}
TOLERANCES = {"boxes": 0.05, "scores": 0.001, "features": 0.003, "class_ids": 0, "attribute_ids": 0}


def detect_each_case():
    cpu, seeded = torch.device("cpu"), functools.cache(seeded_tensor)  # They share the ResNet.
    found = {}
    for layout, (seed, min_boxes) in CASES.items():
        settings = RegionSettings(min_size=144, proposals=8, min_boxes=min_boxes)
        checkpoint = Checkpoint(layout, {k: seeded(k, s) for k, s in layout.shapes().items()})
        detector = BottomUpDetector(checkpoint, settings, cpu, "float32")
        squares = np.random.default_rng(seed).integers(0, 256, (9, 12, 3), np.uint8)
        with torch.inference_mode():
            [regions] = detector.run(
                [detector.prepare(Image.fromarray(squares.repeat(20, 0).repeat(20, 1)))]
            )
        found[layout.name] = vars(regions) | {"features": regions.features[:, ::128]}
    return found


@pytest.fixture(scope="module")
def found():
    return detect_each_case()


@pytest.mark.parametrize("layout", [layout.name for layout in CASES])
def test_the_regions_are_those_that_were_recorded(found, layout):
    expected = json.loads(RECORDED.read_text())[layout]
    for name, tolerance in TOLERANCES.items():
        np.testing.assert_allclose(
            found[layout][name], expected[name], rtol=0, atol=tolerance, err_msg=name
        )


if __name__ == "__main__":
    outputs = {
        layout: {name: arrays[name].astype(float).round(4).tolist() for name in TOLERANCES}
        for layout, arrays in detect_each_case().items()
    }
    RECORDED.write_text(json.dumps(outputs) + "\n")
