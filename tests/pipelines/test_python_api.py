"""The public names are a promise: change one here only on purpose, and in docs/python-api.md."""

import dataclasses
import inspect
import json
import operator
import re
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import pipelines
from tests.support.tiny import make_image_run, make_images

MANUAL = Path(__file__).resolve().parents[2] / "docs/python-api.md"

METRICS = "metrics=('bleu', 'rouge', 'cider')"
SIGNATURES = {
    "Captioner.load": "(run='starter', *, stage=None, device='auto', preset=None, settings=None)",
    "Captioner.caption": "(self, image, *, attention=False)",
    "Captioner.caption_all": "(self, images, *, attention=False)",
    "FeatureStore": "(path)",
    "draw_attention": "(image, caption, *, title='', font=None)",
    "extract_features": "(paths, out, *, preset='paper', views=('grid', 'regions'), settings=None, "
    "workers=None, device='auto', address=None, gpus_per_worker=None)",
    "train": "(features, captions, out, *, model='bitmulv', size='paper', config=None, "
    "settings=None, val_captions=None, test_captions=None, glove=None, init=None, "
    "init_stage=None, device='auto')",
    "evaluate": "(run, split='val', *, captions=None, features=None, stage=None, "
    f"{METRICS}, device='auto', settings=None)",
    "score_captions": f"(candidates, references, {METRICS}, *, frequencies=None, timeout=None)",
    "write_report": "(runs, out, *, split='val', gallery=200, images=None, captions=None, "
    f"features=None, stage=None, {METRICS}, device='auto', settings=None)",
}
FIELDS = {
    "Attention": "view boxes weights",
    "Candidate": "text logprob direction",
    "Caption": "text logprob direction candidates attention",
    "Evaluation": "captions references scores record keys candidates",
    "ExtractionResult": "store extracted unchanged skipped",
    "ReportResult": "path split images shown without_picture scores failures",
    "Scores": "overall per_image failures statistics",
    "TrainingResult": "run best_stage stages",
}
ERRORS = {
    "CaptionerError": "Exception",
    "SettingsError": "CaptionerError",
    "ExtractError": "Exception",
    "ImageError": "ExtractError",
}


def test_the_names_are_pinned_and_documented():
    names = sorted({name.partition(".")[0] for name in [*SIGNATURES, *FIELDS, *ERRORS]})
    assert sorted(pipelines.__all__) == dir(pipelines) == names
    manual = MANUAL.read_text("utf-8")
    assert [name for name in names if not re.search(rf"\b{name}\b", manual)] == []
    assert not hasattr(pipelines, "Captoiner")


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures_are_pinned_and_typed(name):
    signature = inspect.signature(operator.attrgetter(name)(pipelines))
    parameters = signature.parameters.values()
    assert all(p.annotation is not p.empty for p in parameters if p.name != "self")
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    assert str(bare) == SIGNATURES[name]


def test_results_and_errors_are_pinned():
    for name, fields in FIELDS.items():
        assert " ".join(f.name for f in dataclasses.fields(getattr(pipelines, name))) == fields
    assert {name: getattr(pipelines, name).__base__.__name__ for name in ERRORS} == ERRORS


def test_help_and_scoring_import_nothing_heavy():
    script = """
import sys
from pipelines import CaptionerError, score_captions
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
