"""The public names are a promise: change one here only on purpose, and in the manual."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import captioner
from tests.support.tiny import make_image_run, make_images

MANUAL = Path(__file__).resolve().parents[2] / "docs/reference/python-api.md"

NAMES = """
    Attention Candidate Caption Captioner CaptionerError Compaction Compared Diagnosis Error
    Evaluation ExportResult ExtractError ExtractionResult FeatureStore Finding ImageError
    ImportResult ModelCheckError ReportResult RunFolder ScoredResults Scores SettingsError
    TrainingResult Verification check_extractor check_model compact_store compare describe doctor
    draw_attention evaluate export_features extract_features import_features list_contents
    read_captions save_evaluation score_captions score_results sweep train verify_store
    write_frequencies write_report Chair Diversity Siglip StudyResult TrainingEvent run_study
    Clip Naming
    BundleResult CaptioningResult caption_images write_bundle
"""


def test_the_names_are_pinned_and_documented():
    assert sorted(captioner.__all__) == dir(captioner) == sorted(NAMES.split())
    manual = MANUAL.read_text("utf-8")
    assert [name for name in captioner.__all__ if not re.search(rf"\b{name}\b", manual)] == []
    assert not hasattr(captioner, "Captoiner")


def test_every_name_can_be_imported():
    assert [getattr(captioner, name).__name__ for name in captioner.__all__] == captioner.__all__


def test_the_errors_have_one_root():
    assert issubclass(captioner.SettingsError, captioner.CaptionerError)
    assert issubclass(captioner.ImageError, captioner.ExtractError)
    assert captioner.CaptionerError.__base__ is captioner.ExtractError.__base__ is captioner.Error


def test_help_and_scoring_import_nothing_heavy():
    script = """
import sys
from captioner import CaptionerError, compare, describe, score_captions, score_results, verify_store
from pipelines.commands import main
main(["--help"], standalone_mode=False)
sys.exit(", ".join({"torch", "ray", "fastapi"} & sys.modules.keys()) or 0)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "report" in done.stdout and "serve" in done.stdout


@pytest.mark.slow
def test_the_manual_s_examples_run(tmp_path, monkeypatch):
    """With the `light` preset's real weights."""
    make_image_run(tmp_path / "demo-output")
    photos = make_images(tmp_path / "photos", 4)
    Image.open(photos[0]).save(tmp_path / "photo.jpg")
    rows = [{"image": p.name, "caption": f"a dog runs {n}"} for p in photos for n in range(5)]
    (tmp_path / "captions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in re.findall(r"```python\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL):
        exec(compile(example, str(MANUAL), "exec"), names)
    assert names["extracted"].extracted == len(photos)
    assert (tmp_path / "attention.png").exists() and (tmp_path / "report.html").exists()
