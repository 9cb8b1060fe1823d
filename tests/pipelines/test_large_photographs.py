"""Memory follows the batch, not the photographs. `pytest -s` prints what each command took."""

import json
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image

from captioner import Captioner
from pipelines.server.app import caption_uploads
from pipelines.server.schema import Extras
from tests.support.commands import run_command
from tests.support.tiny import GRID_SETTINGS, as_options, make_image_run

SIZE = (12000, 9000)
PICTURE_BYTES = 4 * SIZE[0] * SIZE[1]  # as Pillow holds RGB


def peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def memory_taken_by(work):
    try:
        Path("/proc/self/clear_refs").write_text("5")  # The peak becomes the present.
    except OSError:
        pytest.skip("needs Linux's resettable peak of memory")
    before = peak_bytes()
    work()
    return peak_bytes() - before


@pytest.mark.slow
def test_eight_huge_photographs_take_the_memory_of_one(tmp_path):
    run, photos = make_image_run(tmp_path), tmp_path / "photos"
    photos.mkdir()
    Image.new("L", SIZE, 90).convert("RGB").save(tmp_path / "huge.jpg")
    paths = [shutil.copy(tmp_path / "huge.jpg", photos / f"huge-{n}.jpg") for n in range(8)]
    store, captions = tmp_path / "huge", tmp_path / "huge.jsonl"
    captions.write_text("\n".join(json.dumps({"image": p.name, "caption": "a dog"}) for p in paths))
    extraction = ["--out", store, "--views", "grid", "--workers", 0, *as_options(GRID_SETTINGS)]
    report = ["--features", store, "--captions", captions, "--out", tmp_path / "report.html"]
    uploads = [(path.read_bytes(), Extras(attention=True, preview=True)) for path in paths]
    works = {
        "extract": lambda: run_command("extract", photos, *extraction),
        "caption": lambda: run_command(
            "caption", photos, "--run", run, "--attention", photos / "f"
        ),
        "serve": lambda: caption_uploads(Captioner.load(run), uploads),
        "report": lambda: run_command("report", "--run", run, *report),
    }
    taken = {name: memory_taken_by(work) for name, work in works.items()}
    print({name: f"{size / 1e6:.0f} MB" for name, size in taken.items()})
    assert max(taken.values()) < 2 * PICTURE_BYTES
