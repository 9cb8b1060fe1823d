import csv
import io
import json
import shutil
import subprocess
import sys

import pytest
from PIL import Image
from pycocotools.coco import COCO

from pipelines.captioning.captioner import Captioner
from pipelines.demo.scenes import draw_scene
from pipelines.scoring.evaluation import evaluate
from tests.support.commands import error_of, run_command
from tests.support.tiny import make_image_run, make_images, make_run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return make_image_run(tmp_path_factory.mktemp("run"), views=("grid", "regions"), xe__epochs=20)


@pytest.fixture(scope="module")
def grid_run(tmp_path_factory):
    return make_image_run(tmp_path_factory.mktemp("grid"))


def test_a_stored_image_gets_the_caption_that_evaluate_gave(run):
    evaluated = evaluate(run, "train")
    lines = run_command("caption", run.parent / "images", "--run", run, "--format", "jsonl").stdout
    printed = {
        entry["image"].rsplit("/")[-1]: entry for entry in map(json.loads, lines.splitlines())
    }
    assert len(printed) == 12
    assert len({found[0].logprob for found in evaluated.candidates.values()}) == 8
    for image, caption in evaluated.captions.items():
        assert printed[image]["caption"] == caption
        assert printed[image]["logprob"] == pytest.approx(
            evaluated.candidates[image][0].logprob, abs=1e-3
        )


def test_paths_and_pil_images_give_the_same(grid_run):
    captioner, path = Captioner.load(grid_run), grid_run.parent / "images" / "001.png"
    with Image.open(path) as image:
        assert captioner.caption(image.convert("RGBA")) == captioner.caption(str(path))
    assert list(captioner.caption_all(str(path))) == [captioner.caption(path)]


def test_formats_skips_and_awkward_names(grid_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("=SUM(1,2)\u202fAM.png", "COCO_val2014_000000000042.png"):
        shutil.copy(grid_run.parent / "images" / "000.png", name)
    (tmp_path / "broken.jpg").write_text("no")
    command = ["caption", ".", "--run", grid_run]
    result = run_command(*command, "--format", "csv", "--n-best", 2, status=3)
    assert "Skipped broken.jpg: not an image" in result.stderr
    rows = list(csv.DictReader(io.StringIO(result.stdout)))
    assert [row["image"] for row in rows[:2]] == ["'=SUM(1,2)\u202fAM.png"] * 2
    assert rows[0]["caption"] != rows[1]["caption"]
    results = json.loads(run_command(*command, "--format", "coco", status=3).stdout)
    assert results[1] == {"image_id": 42, "caption": rows[2]["caption"]}
    assert "--n-best 7 is above the 6" in error_of(*command, "--n-best", 7, status=2)
    assert "size is 64, not 96" in error_of(*command, "--set", "grid.size=96")
    assert "did you mean" in error_of(*command, "--set", "decode.bean=2", status=2)
    assert "has no scst weights" in error_of(*command, "--stage", "scst")
    assert "not a run" in error_of("caption", ".", "--run", tmp_path)


def test_imported_features_need_their_extractor_named(grid_run, tmp_path):
    message = error_of("caption", grid_run.parent / "images", "--run", make_run(tmp_path))
    assert "were imported" in message
    assert "--preset" in message


def coco_file(path, numbers, captioned):
    images = [{"id": 100 + n, "file_name": f"{n:03d}.png"} for n in numbers]
    annotations = [{"id": n, "image_id": 100 + n, "caption": "A red dog runs."} for n in numbers]
    path.write_text(
        json.dumps({"images": images, **({"annotations": annotations} if captioned else {})})
    )
    return path


def test_results_load_in_pycocotools_and_score_alike(grid_run, tmp_path):
    captions = coco_file(tmp_path / "coco.json", range(5), captioned=True)
    scores = json.loads(
        run_command("evaluate", "--run", grid_run, "--captions", captions, "--json").stdout
    )
    assert (scores["split"], scores["images"], scores["decode"]["beam"]) == ("val", 5, 3)
    assert COCO(captions).loadRes(scores["results"]).getImgIds() == [100, 101, 102, 103, 104]
    again = json.loads(
        run_command("score", scores["results"], "--captions", captions, "--json").stdout
    )
    assert all(again[key] == scores[key] for key in ("Bleu_1", "Bleu_4", "ROUGE_L", "CIDEr"))
    assert "is an input" in error_of(
        "evaluate", "--run", grid_run, "--captions", captions, "--out", captions, status=2
    )


def test_images_without_references_get_results_for_the_test_server(grid_run, tmp_path):
    captions, out = (
        coco_file(tmp_path / "info.json", range(10, 12), captioned=False),
        tmp_path / "out.json",
    )
    run_command(
        "evaluate", "--run", grid_run, "--split", "test", "--captions", captions, "--out", out
    )
    assert [entry["image_id"] for entry in json.loads(out.read_text())] == [110, 111]


def test_inspect_reads_runs_and_caption_files(grid_run):
    summary = json.loads(run_command("inspect", grid_run, "--json").stdout)
    assert (summary["model"], list(summary["stages"])) == ("bitmulv", ["xe"])
    captions = grid_run.parent / "captions.jsonl"
    assert "val: 2" in run_command("inspect", captions).stdout
    first = json.loads(run_command("inspect", captions, "--list").stdout.splitlines()[0])
    assert (first["image"], first["split"], first["tokens"]) == (
        "000.png",
        "train",
        ["a", "red", "dog", "runs"],
    )


def test_light_commands_import_no_torch_and_training_no_ray(grid_run):
    commands = [["--help"], ["train", "--help"], ["verify", str(grid_run.parent / "features")]]
    commands += [
        ["inspect", str(grid_run.parent / name)] for name in ("run", "features", "captions.jsonl")
    ]
    script = f"""
import sys
from pipelines.commands import main
for arguments in {commands!r}:
    main(arguments, standalone_mode=False)
assert "torch" not in sys.modules
import captioner.training.job, captioner.evaluation.evaluator
assert not {{"ray", "detectron2", "timm", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)


@pytest.mark.slow
def test_the_default_model_captions_without_the_slowest_imports(tmp_path):
    [photo] = make_images(tmp_path / "photos", 1)
    script = f"""
import sys
from pipelines.commands import main
main(["caption", {str(photo)!r}, "--device=cpu"], standalone_mode=False)
sys.exit(", ".join({{"torch._dynamo", "ray", "timm", "transformers"}} & sys.modules.keys()) or 0)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_demos_judge_wants_every_colour_on_its_shape():
    scene = next(s for s in map(draw_scene, range(50)) if len({*sum(s.things, ())}) == 4)
    (colour, shape), (other_colour, other_shape) = scene.things
    assert all(map(scene.is_described_by, scene.captions()))
    assert not scene.is_described_by(f"a {colour} {other_shape} next to a {other_colour} {shape}")
    assert not scene.is_described_by(f"a {colour} {shape} on its own")
