"""The two routes of docs/guides/studies.md, on the `paper` networks under seeded weights."""

import json

import numpy as np
import pytest
from PIL import Image

from extract.store import FeatureStore
from tests.support.commands import error_of, run_command
from tests.support.published_features import write_tsv

pytestmark = pytest.mark.slow

SPLITS = {9: "train", 25: "train", 30: "restval", 42: "restval", 73: "val", 74: "val", 133: "test"}
GRID = ["--set", "grid.weights=random", "--set", "grid.size=64"]
REGIONS = [
    f"--set=regions.{setting}"
    for setting in ("weights=random", "min_size=64", "max_size=96", "proposals=4", "min_boxes=2")
]
TRAINING = [
    f"--set={setting}"
    for setting in ("model.width=32", "data.min_word_count=1", "xe.epochs=1", "scst.epochs=1")
]


def run(*arguments):
    lines = run_command(*arguments).stdout.splitlines()
    return [json.loads(line) for line in lines if line.startswith("{")]


def folder_and_name(image_id):
    folder = "train2014" if SPLITS[image_id] == "train" else "val2014"
    return folder, f"COCO_{folder}_{image_id:012d}.jpg"


@pytest.fixture(scope="module")
def coco(tmp_path_factory):
    """A small copy of what `download coco` leaves."""
    root = tmp_path_factory.mktemp("coco")
    images = []
    for number, (image_id, split) in enumerate(SPLITS.items()):
        folder, name = folder_and_name(image_id)
        (root / "images" / folder).mkdir(parents=True, exist_ok=True)
        blocks = np.random.default_rng(image_id).integers(256, size=(3, 4, 3), dtype=np.uint8)
        Image.fromarray(blocks).resize((640, 480)).save(root / "images" / folder / name)
        texts = [f"a {('dog', 'cat')[number % 2]} on the {place}" for place in ("grass", "sofa")]
        sentences = [{"raw": text, "tokens": text.split()} for text in texts]
        place = {"filepath": folder, "filename": name, "imgid": number, "cocoid": image_id}
        images.append({**place, "split": split, "sentences": sentences})
    (root / "dataset_coco.json").write_text(json.dumps({"dataset": "coco", "images": images}))
    return root


@pytest.fixture(scope="module")
def extracted(coco):
    store = coco / "features"
    run("extract", coco / "images", "--out", store, "--workers", 0, *GRID, *REGIONS)
    return FeatureStore(store)


def train_and_evaluate(coco, store, out):
    """BiTMulV's caption for the test image, from its stored features."""
    data = ["--features", store, "--captions", coco / "dataset_coco.json"]
    run("train", *data, "--model", "bitmulv", "--size", "small", "--out", out, *TRAINING)
    run("evaluate", "--run", out, "--split", "test", "--out", out / "test.json")
    (result,) = json.loads((out / "test.json").read_text())
    assert result["image_id"] == 133
    return result["caption"]


def caption_command(coco, out):
    return [
        "caption",
        coco.joinpath("images", *folder_and_name(133)),
        "--run",
        out,
        "--format=jsonl",
    ]


def test_from_images(coco, extracted, tmp_path):
    assert extracted.views["regions"].identity["detector"] == "visual-genome"
    for record in extracted.values():
        assert record.grid.shape == (49, 2048)
        assert record.regions.shape == (len(record.attribute_ids), 2048)
    from_store = train_and_evaluate(coco, extracted.path, tmp_path / "run")
    (from_pixels,) = run(*caption_command(coco, tmp_path / "run"))
    assert from_pixels["caption"] == from_store


def test_from_published_regions(coco, extracted, tmp_path):
    records = {image_id: extracted["/".join(folder_and_name(image_id))] for image_id in SPLITS}
    rows = {
        image_id: {"features": record.regions.astype(np.float32), "boxes": record.boxes}
        for image_id, record in records.items()
    }
    store = tmp_path / "features"
    run("import", write_tsv(tmp_path / "karpathy.tsv.0", rows), "--out", store)
    run("extract", coco / "images", "--out", store, "--views", "grid", "--workers", 0, *GRID)
    completed = FeatureStore(store)
    assert len(completed) == len(SPLITS)
    for image_id, record in records.items():
        np.testing.assert_array_equal(completed[str(image_id)].regions, record.regions)
        np.testing.assert_allclose(completed[str(image_id)].grid, record.grid, rtol=2e-3, atol=1e-3)

    from_store = train_and_evaluate(coco, store, tmp_path / "run")
    command = caption_command(coco, tmp_path / "run")
    unnamed = error_of(*command)
    assert "were imported" in unnamed and "--preset" in unnamed
    (from_pixels,) = run(*command, "--preset", "paper", *REGIONS)
    assert from_pixels["caption"] == from_store
