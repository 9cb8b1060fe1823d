import base64
import io
import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from captioner import Captioner, CaptionerError, FeatureStore, evaluate, write_report
from captioner.data.caption_files import CaptionedImage
from captioner.metrics.significance import bootstrap_intervals
from extract.extractor import Extractor
from extract.store import StoreWriter, ViewInfo, ViewRecord
from pipelines.commands import main
from pipelines.extraction import extract_features
from pipelines.report import gallery
from pipelines.report.curves import chart_runs, round_ticks
from pipelines.report.gallery import Pictures, evenly_spaced
from tests.support.pages import MARKUP, report_data
from tests.support.tiny import (
    GRID_SETTINGS,
    WIDTH,
    make_image_run,
    make_images,
    make_run,
    train_tiny,
)


@pytest.fixture(scope="module")
def image_run(tmp_path_factory):
    return make_image_run(tmp_path_factory.mktemp("extracted"))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two models on imported features, whose folders have one name."""
    folder = tmp_path_factory.mktemp("imported")
    first = make_run(folder / "first", scst__epochs=1)
    data = first.parent / "features", first.parent / "captions.jsonl"
    return [first, train_tiny(*data, folder / "second/run", "updown", model__views="regions").run]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "report.html"


def report(*arguments):
    return CliRunner().invoke(main, ["report", *map(str, arguments)])


def picture_of(card):
    return Image.open(io.BytesIO(base64.b64decode(card["picture"].partition(",")[2])))


def test_scores_intervals_and_captions_are_those_of_the_validation_split(runs, out):
    result = report("--run", runs[0], "--run", runs[1], "--out", out, "--json")
    assert result.exit_code == 0, result.output
    summary, data, page = json.loads(result.stdout), report_data(out), out.read_text("utf-8")
    assert data["runs"] == ["first/run", "second/run"]
    for number, (name, run) in enumerate(zip(data["runs"], runs, strict=True)):
        expected = evaluate(run, "val")
        assert summary["scores"][name] == expected.scores.overall
        cider = bootstrap_intervals(expected.scores)["CIDEr"]
        assert f"{100 * cider.low:.1f} to {100 * cider.high:.1f}" in page
        shown = {card["name"]: card["runs"][number] for card in data["cards"]}
        assert {image: entry["caption"] for image, entry in shown.items()} == expected.captions
        for image, entry in shown.items():
            assert entry["score"] == expected.scores.per_image[image]["CIDEr"]
    assert "against first/run" in page
    assert len(re.findall("<polyline", page)) == 2 * 2 + 2  # one run has a self-critical stage
    both, one = ([c["direction"] for c in run["candidates"]] for run in data["cards"][0]["runs"])
    assert (sorted(both), one) == (["backward", "forward"], ["forward"])


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_stored_attention_equals_that_of_the_raw_image(image_run, out, direction, monkeypatch):
    settings = {"decode.direction": direction}
    with monkeypatch.context() as patch:
        patch.setattr(Extractor, "load", None)  # extracting would now fail
        write_report(image_run, out, split="train", settings=settings)
    captioner = Captioner.load(image_run, settings=settings)
    for card in report_data(out)["cards"]:
        fresh = captioner.caption(image_run.parent / "images" / card["name"], attention=True)
        (shown,) = card["runs"]
        assert shown["caption"] == fresh.text
        np.testing.assert_allclose(shown["attention"]["boxes"], fresh.attention.boxes, atol=0.06)
        np.testing.assert_allclose(
            shown["attention"]["weights"], fresh.attention.weights, atol=2e-4
        )
        assert list(picture_of(card).size) == card["size"]


def test_the_gallery_is_limited_but_the_scores_are_not(runs, out):
    whole = write_report(runs[0], out, split="train")
    scores = [card["runs"][0]["score"] for card in report_data(out)["cards"]]
    limited = write_report(runs[0], out, split="train", gallery=2)
    assert (limited.images, limited.shown, limited.scores) == (24, 2, whole.scores)
    assert [c["runs"][0]["score"] for c in report_data(out)["cards"]] == [max(scores), min(scores)]
    assert write_report(runs[0], out, gallery=0).shown == 0


def test_evenly_spaced_images_are_distinct():
    for total in range(1, 30):
        for limit in range(32):
            assert len(set(evenly_spaced(range(total), limit))) == min(total, limit)


def test_moved_images_become_blanks_until_their_folder_is_named(tmp_path, out):
    run = make_image_run(tmp_path / "work")
    moved = (tmp_path / "work/images").rename(tmp_path / "moved")
    result = report("--run", run, "--out", out)
    assert result.exit_code == 0
    assert re.search(r"2 image\(s\) are shown as blanks .* --images", result.stderr)
    assert all(not c["picture"] and c["runs"][0]["attention"] for c in report_data(out)["cards"])
    assert write_report(run, out, images=moved).without_picture == 0
    (moved / "008.png").write_bytes(b"damaged")
    assert write_report(run, out, images=moved).without_picture == 1


def test_a_changed_picture_gets_a_warning_in_place_of_its_boxes(tmp_path, out):
    run = make_image_run(tmp_path)
    shutil.copy(tmp_path / "images/000.png", tmp_path / "images/008.png")
    (tmp_path / "images/009.png").touch()
    result = report("--run", run, "--out", out)
    assert "1 image(s) have changed since they were extracted (008.png)" in result.stderr
    shown = {card["name"]: card["runs"][0] for card in report_data(out)["cards"]}
    assert (shown["008.png"]["changed"], "attention" in shown["008.png"]) == (True, False)
    assert (shown["009.png"]["changed"], "attention" in shown["009.png"]) == (False, True)


def test_a_changed_picture_is_known_under_another_run_s_key(tmp_path, out):
    run, store = make_image_run(tmp_path, "att2in"), tmp_path / "other-features"
    shutil.copytree(tmp_path / "images", tmp_path / "more/inner")
    Image.new("RGB", (64, 48)).save(tmp_path / "more/inner/008.png")
    options = {"preset": "light", "settings": GRID_SETTINGS, "workers": 0, "device": "cpu"}
    extract_features(tmp_path / "more", store, views="grid", **options)
    other = train_tiny(store, tmp_path / "captions.jsonl", tmp_path / "other", "att2in").run
    write_report([run, other], out)
    [card] = (card for card in report_data(out)["cards"] if card["name"] == "008.png")
    assert [shown["changed"] for shown in card["runs"]] == [False, True]


def test_images_seen_in_training_are_counted_and_flagged(runs, tmp_path, out):
    assert write_report(runs[0], out).seen["run"]["training"] == 0
    page = out.read_text("utf-8")
    assert "0 seen in training, 6 in validation" in page and "too high" not in page
    captions = tmp_path / "leaking.jsonl"
    captions.write_text(json.dumps({"image": "000.jpg", "caption": "a red dog"}))
    arguments = ["--run", runs[0], "--out", out, "--captions", captions, "--split", "test"]
    assert "--allow-seen" in report(*arguments).stderr
    assert "run: 1 seen in training" in report(*arguments, "--allow-seen").stdout
    assert "<b>run:</b> the scores are too high" in out.read_text("utf-8")


def test_imported_records_find_their_images_and_get_thumbnails(runs, tmp_path, out):
    for path in make_images(tmp_path / "photos/val", 36)[24:30]:
        Image.open(path).resize((1600, 1200)).save(path)
    assert write_report(runs[0], out, images=tmp_path / "photos").without_picture == 0
    store = FeatureStore(runs[0].parent / "features")
    for card in report_data(out)["cards"]:
        (shown,) = card["runs"]
        assert picture_of(card).size == (384, 288)
        assert (shown["width"], shown["height"]) == (64, 48)  # the frame that the boxes are in
        assert shown["attention"]["boxes"] == store[card["name"]].boxes.tolist()
    make_images(tmp_path / "others", 2)
    with pytest.raises(CaptionerError, match="holds none of the split's images"):
        write_report(runs[0], out, images=tmp_path / "others")


def test_moved_namesakes_are_told_apart_by_their_folders(tmp_path):
    names = {"001.png": "train", "val/001.png": "val"}
    for width, folder in enumerate(names.values(), 10):
        (tmp_path / folder).mkdir()
        Image.new("RGB", (width, 10)).save(tmp_path / folder / "001.png")
    store = SimpleNamespace(image_path=lambda key: Path("/gone", names[key], "001.png"))
    found, images = Pictures(tmp_path), [CaptionedImage(key, key, "val", ()) for key in names]
    assert [found.read(store, image.name, image)[1][0] for image in images] == [10, 11]


def test_a_picture_is_read_once_for_all_runs_and_attention_may_be_absent(
    image_run, out, monkeypatch
):
    data = image_run.parent / "features", image_run.parent / "captions.jsonl"
    other = train_tiny(*data, out.parent / "other", "lstm-a", model__views="grid", xe__epochs=1).run
    read, real = [], gallery.load_image
    monkeypatch.setattr(gallery, "load_image", lambda *given: read.append(given[0]) or real(*given))
    assert write_report([image_run, other], out).shown == len(read) == len(set(read)) == 2
    for card in report_data(out)["cards"]:
        assert ["attention" in shown for shown in card["runs"]] == [True, False]


@pytest.mark.parametrize("boxes", [None, np.array([[0, 0, 30, 20], [5, 5, 90, 60]])])
def test_imported_records_may_lack_sizes_and_boxes(runs, tmp_path, out, boxes):
    with StoreWriter(tmp_path / "bare") as writer:
        writer.ensure_view("regions", ViewInfo(WIDTH, "float16", {"imported": "test"}))
        records = [ViewRecord(f"{n:03d}.jpg", np.ones((2, WIDTH)), boxes) for n in range(36)]
        writer.add_shard("regions", records)
    write_report(runs[1], out, features=tmp_path / "bare")
    (shown,) = report_data(out)["cards"][0]["runs"]
    assert ("attention" in shown) == (boxes is not None)
    assert boxes is None or (shown["width"], shown["height"]) == (90, 60)


def test_images_without_references_are_shown_unscored(runs, tmp_path, out):
    captions = tmp_path / "test_info.json"
    images = [{"id": n, "file_name": f"{n:03d}.jpg"} for n in range(3)]
    captions.write_text(json.dumps({"images": images, "annotations": []}))
    result = write_report(runs, out, captions=captions)
    assert (result.shown, result.scores["first/run"]) == (3, {})
    assert "no references" in out.read_text("utf-8")


def test_users_text_is_never_markup(runs, tmp_path, out):
    run = shutil.copytree(runs[1], tmp_path / "<i>run")
    captions = tmp_path / "captions.jsonl"
    captions.write_text(json.dumps({"image": "000.jpg", "caption": MARKUP}))
    write_report([run, runs[0]], out, captions=captions)
    page = out.read_text("utf-8")
    assert "<img" not in page and "<i>" not in page
    assert report_data(out)["cards"][0]["references"] == [MARKUP]


def test_refusals_are_one_line_and_lose_nothing(runs, image_run, tmp_path, out):
    captions = runs[0].parent / "captions.jsonl"
    before = captions.read_bytes()
    write_report(runs[0], out, gallery=0)
    earlier = out.read_bytes()
    (edited := tmp_path / "edited.html").write_bytes(earlier + b"<p>A note")
    for arguments, status, message in [
        (["--out", captions], 2, "would be overwritten"),
        (["--out", edited], 2, "would be overwritten"),
        (["--out", tmp_path], 2, "is a folder"),
        (["--out", runs[0] / "tensorboard/a.html"], 2, "belongs to the run"),
        (["--run", runs[0]], 2, "named twice"),
        (["--run", tmp_path], 1, "not a run"),
        (["--run", runs[1], "--stage", "scst"], 1, "no scst weights"),
        (["--run", image_run], 1, "choose one file with --captions"),
        (["--images", tmp_path / "nowhere"], 1, "no such file or folder"),
    ]:
        result = report("--run", runs[0], "--out", out, *arguments)
        assert (result.exit_code, result.stdout) == (status, "")
        assert message in result.stderr.splitlines()[-1]
    assert (captions.read_bytes(), out.read_bytes()) == (before, earlier)


def test_curves_are_placed_against_their_ticks_and_thinned():
    def log(kind, name, points):
        return [{"stage": "xe", "kind": kind, "epoch": x, name: y} for x, y in points]

    (chart,) = chart_runs([[], log("val", "CIDEr", [(1, 0.2), (2, float("nan")), (4, 0.6)])])
    assert [*chart.lines] == [1]
    assert chart.lines[1] == [
        (chart.x_ticks["1"], chart.y_ticks["20"]),
        (chart.x_ticks["4"], chart.y_ticks["60"]),
    ]
    assert chart.y_ticks["60"] < chart.y_ticks["20"]
    (chart,) = chart_runs([log("train", "loss", [(n / 100, 3.0) for n in range(5000)])])
    assert len(chart.lines[0]) == 200


@pytest.mark.parametrize("span", [(0, 0), (2.5, 2.5), (-3, 0.2), (0.001, 0.0042), (7, 12345)])
def test_ticks_are_few_and_enclose_the_range(span):
    ticks = round_ticks(*span)
    assert ticks[0] <= span[0] and span[1] <= ticks[-1]
    assert 2 <= len(ticks) <= 7
