"""A bundle says what it is, and whose terms go with it."""

import shutil

import pytest

from captioner import RunFolder, write_bundle
from captioner.runs.folder import FOLDERS
from captioner.runs.images import RunImages
from pipelines.bundles.notes import write_notes
from tests.support.tiny import make_image_run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return make_image_run(tmp_path_factory.mktemp("notes"))


def notes(folder):
    return [(folder / name).read_text("utf-8") for name in ("MODEL_CARD.md", "TERMS.md")]


def test_a_run_without_notes_gets_them_from_its_record(run, tmp_path):
    card, terms = notes(write_bundle(run, tmp_path / "bundle").path)
    score = max(stage["scores"]["CIDEr"] for stage in RunFolder(run).stages().values())
    assert "Training images: 8\n" in card and f"CIDEr-D: {100 * score:.1f}," in card
    assert "`test_resnet" in terms and "publisher's terms" in terms and "COCO" not in terms


@pytest.mark.parametrize(("parent", "data"), [("everyday", "COCO"), ("starter", "Flickr8k")])
def test_a_bundled_models_terms_go_with_it_and_with_its_descendants(run, tmp_path, parent, data):
    write_notes(bundled := RunFolder(parent), bundled.choose_stage(), tmp_path)
    card, terms = notes(tmp_path)
    assert card.startswith(f"# The {parent} model") and "](../" not in card
    assert data in terms and "Apache-2.0" in terms and "publisher's" not in terms

    child = shutil.copytree(run, tmp_path / "child")
    (RunImages.read(FOLDERS[parent]) | RunImages.read(child)).write(child)
    (child / "MODEL_CARD.md").write_text("Ours")
    write_notes(RunFolder(child), "xe", tmp_path)
    card, terms = notes(tmp_path)
    assert card == "Ours" and data in terms and "non-commercial" in terms
