"""A score says how many of its images the run has seen, under whatever name and in any store."""

import json
import shutil
from dataclasses import replace

import pytest

from captioner import CaptionerError, FeatureStore, compare, evaluate, save_evaluation, sweep
from captioner.runs.folder import FOLDERS
from captioner.runs.images import IMAGES_NAME, RunImages
from extract.store import StoreWriter, ViewRecord
from tests.support.commands import error_of, run_command
from tests.support.tiny import make_data, make_image_run, train_tiny

TRAIN, VAL, TEST = (
    [f"{number:03d}.jpg" for number in numbers]
    for numbers in (range(24), range(24, 30), range(30, 36))
)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_data(tmp_path_factory.mktemp("data"))


def train(features, captions, out, epochs=1, **options):
    return train_tiny(features, captions, out, "updown", options=options, xe__epochs=epochs).run


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return train(*data, tmp_path_factory.mktemp("trained") / "run")


@pytest.fixture
def old_run(run, tmp_path):
    left_out = shutil.ignore_patterns(IMAGES_NAME, "results")
    return shutil.copytree(run, tmp_path / "old", ignore=left_out)


def seen(training, validation, namesakes=0, unchecked=()):
    counts = {"training": training, "validation": validation, "namesakes": namesakes}
    return counts | {"unchecked": list(unchecked)}


def caption_file(path, unsplit=(), **splits):
    rows = [{"image": key, "caption": "a dog"} for key in unsplit]
    for split, keys in splits.items():
        rows += [{"image": key, "caption": "a dog", "split": split} for key in keys]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def copy_store(source, out, keys, shift=0.0):
    """`keys` gives each new key's old one. A `shift` makes them other pictures."""
    store = FeatureStore(source)
    with StoreWriter(out) as writer:
        for view, info in store.views.items():
            writer.ensure_view(view, info)
            made = [ViewRecord(new, getattr(store[old], view) + shift) for new, old in keys.items()]
            writer.add_shard(view, made)
    return out


def test_each_of_a_runs_own_splits_says_what_was_seen(run, caplog):
    found = {split: evaluate(run, split).record["seen"] for split in ("train", "val", "test")}
    assert found == {"train": seen(24, 0), "val": seen(0, 6), "test": seen(0, 0)}
    assert "has seen" not in caplog.text


def test_an_altered_copy_of_a_file_without_splits_is_not_a_test_split(data, tmp_path):
    captions = caption_file(tmp_path / "captions.jsonl", TRAIN + VAL + TEST)
    run = train(data[0], captions, tmp_path / "run")  # 28 to train on, and 4 to validate
    (copy := tmp_path / "copy.jsonl").write_text(captions.read_text() + "\n")
    command = ["evaluate", "--run", run, "--captions", copy, "--split", "test"]
    message = error_of(*command)
    assert all(part in message for part in ("28 in training", "4 in validation", "--allow-seen"))
    assert not (run / "results").exists()

    printed = run_command(*command, "--allow-seen").stdout.splitlines()[0]
    assert "36 images of the test split" in printed
    assert "28 seen in training, 4 in validation" in printed
    report = json.loads(run_command(*command, "--allow-seen", "--json").stdout)
    [stored] = (run / "results").glob("*.scores.json")
    assert report["seen"] == json.loads(stored.read_text())["seen"] == seen(28, 4)


def test_validation_images_are_no_test_images(run, tmp_path):
    with pytest.raises(CaptionerError, match=r"1 in validation \(024.jpg\)"):
        evaluate(run, "test", captions=caption_file(tmp_path / "c.jsonl", [VAL[0], *TEST]))


def test_features_are_known_under_another_name_in_another_store(run, data, tmp_path):
    keys = {"a.jpg": TRAIN[3], "b.jpg": VAL[0], "c.jpg": TEST[0]}
    features = copy_store(data[0], tmp_path / "store", keys)
    other = {"features": features, "captions": caption_file(tmp_path / "c.jsonl", keys)}
    assert evaluate(run, "test", allow_seen=True, **other).record["seen"] == seen(1, 1)


def test_a_photograph_is_known_by_its_file(tmp_path):
    from captioner import extract_features
    from tests.support.tiny import EXTRACT_SETTINGS

    run = make_image_run(tmp_path, xe__epochs=1)
    (folder := tmp_path / "renamed").mkdir()
    shutil.copy(tmp_path / "images" / "002.png", folder / "trained.png")
    shutil.copy(tmp_path / "images" / "011.png", folder / "002.png")
    options = {"preset": "light", "settings": EXTRACT_SETTINGS, "workers": 0, "device": "cpu"}
    extract_features(folder, tmp_path / "store", views=["grid"], **options)
    captions = caption_file(tmp_path / "c.jsonl", ["trained.png", "002.png"])
    with pytest.raises(CaptionerError, match=r"1 in training \(trained.png\);"):
        evaluate(run, "test", features=tmp_path / "store", captions=captions)


def test_a_shared_key_counts_only_with_the_same_captions(run, data, tmp_path):
    features = copy_store(data[0], tmp_path / "store", {key: key for key in TRAIN}, shift=0.5)
    unrelated = caption_file(tmp_path / "c.jsonl", TRAIN[:5])
    command = ["evaluate", "--run", run, "--split", "test", "--features", features, "--captions"]
    assert "0 seen in training, 0 in validation; 5 other" in run_command(*command, unrelated).stdout

    resized = tmp_path / "resized.jsonl"
    rows = map(json.loads, data[1].read_text().splitlines())
    kept = [row | {"split": "test"} for row in rows if row["image"] in TRAIN[:5]]
    resized.write_text("\n".join(map(json.dumps, reversed(kept))))
    assert "5 in training" in error_of(*command, resized)


@pytest.fixture(scope="module")
def swapped(data, tmp_path_factory):
    """Trains on the first run's test images, and tests on two of its training images."""
    folder = tmp_path_factory.mktemp("swapped")
    return caption_file(folder / "c.jsonl", train=TEST, val=VAL, test=TRAIN[:2])


def test_a_parents_images_count_after_it_is_gone(run, data, swapped, tmp_path, caplog):
    parent = shutil.copytree(run, tmp_path / "parent")
    child = train(data[0], swapped, tmp_path / "child", init=parent)
    assert "has seen 2 of the test images (000.jpg, 001.jpg)" in caplog.text
    shutil.rmtree(parent)
    assert evaluate(child, "test", allow_seen=True).record["seen"] == seen(2, 0)


def test_captions_that_were_learned_as_text_count_as_seen(data, tmp_path):
    (text := tmp_path / "text.txt").write_text("A zebra, asleep.\na red dog sleeps\n")
    run = train(*data, tmp_path / "run", text=text)
    assert evaluate(run, "test").record["leakage"] is None
    (other := tmp_path / "c.jsonl").write_text(
        json.dumps({"image": TEST[0], "caption": "a zebra asleep"})
    )
    assert evaluate(run, "test", captions=other, allow_seen=True).record["seen"] == seen(1, 0)
    replace(RunImages.read(run), text=[]).write(run)
    child = train(*data, tmp_path / "child", init=run, text=text)
    for doubtful in (run, child):
        assert "whether run read these captions as" in evaluate(doubtful, "test").record["leakage"]
    assert RunImages.read(FOLDERS["everyday"]).text


def test_any_member_of_an_ensemble_counts(run, old_run, tmp_path):
    other = shutil.copytree(run, tmp_path / "other")
    images = RunImages.read(run)
    replace(images, train=images.val[:2], val=[]).write(other)
    assert evaluate([run, other]).record["seen"] == seen(2, 4)
    assert evaluate([old_run, other]).record["seen"] == seen(2, 0, unchecked=["old"])


def test_sweep_and_compare_check_too(run, tmp_path, caplog):
    captions = caption_file(tmp_path / "c.jsonl", [*TRAIN[:3], *TEST])
    [(_, found)] = sweep(run, {"beam": [1]}, captions=captions)
    assert found.record["seen"] == seen(3, 0)
    assert "3 in training (000.jpg, 001.jpg, 002.jpg); the scores are too high" in caplog.text
    swept = run_command("sweep", "--run", run, "--captions", captions, "beam=1")
    assert "3 seen in training, 0 in validation; the scores are too high" in swept.stdout

    with pytest.raises(CaptionerError, match="--allow-seen"):
        compare([run], captions=captions)
    command = ["compare", run, "--captions", captions, "--allow-seen", "--samples", 100]
    assert f"{run}: 3 seen in training" in run_command(*command).stdout
    [system] = json.loads(run_command(*command, "--json").stdout)["systems"]
    assert system["record"]["seen"] == seen(3, 0)


@pytest.mark.parametrize(
    "command", ["evaluate --run", "sweep beam=1 --run", "report --run", "compare"]
)
def test_every_table_tells_of_leakage(command, run, old_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run, "run", ignore=shutil.ignore_patterns("results"))
    leaking = "--captions", caption_file(tmp_path / "c.jsonl", [TRAIN[0], *TEST])
    allowed = ["--split", "test", "--allow-seen"] * ("sweep" not in command)
    for arguments, said in [
        (["run", *leaking, *allowed], "too high, since 1 of the images"),
        ([old_run], "cannot check for images seen by old"),
    ]:
        for form in ([], ["--json"]):
            assert said in run_command(*command.split(), *arguments, *form).stdout
        for written in [
            *tmp_path.glob("*.html"),
            *(tmp_path / arguments[0]).glob("results/*.scores.json"),
        ]:
            assert said in written.read_text("utf-8")
    clean = run_command(*command.split(), "run").stdout
    assert "too high" not in clean and "cannot check" not in clean


def test_compare_tells_of_every_member_and_of_results_files(run, old_run, tmp_path):
    record = json.loads((old_run / "run.json").read_text())
    record["settings"]["seed"] = 1
    (old_run / "run.json").write_text(json.dumps(record))
    results = save_evaluation(evaluate(run, "test"), tmp_path / "results.json")
    seeds, file = compare([run, old_run, results], group=True, samples=100)
    assert len(seeds.members) == 2 and "seen by old" in seeds.record["leakage"]
    assert "cannot check" in file.record["leakage"]


def test_a_run_without_a_record_says_so_and_does_not_gain_one(old_run, data, swapped, tmp_path):
    train(*data, old_run, epochs=2)
    result = run_command("evaluate", "--run", old_run, "--split", "test")
    assert "cannot check" in result.stdout and "cannot check" in result.stderr
    assert evaluate(old_run).record["seen"] == seen(None, None, None, ["old"])
    child = train(data[0], swapped, tmp_path / "child", init=old_run)
    assert evaluate(child, "train").record["seen"] == seen(6, 0, unchecked=["old"])


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"version": 99}, "later release"), ({"train": [["a.jpg"]]}, "damaged"), (None, "damaged")],
)
def test_a_record_that_cannot_be_read_is_an_error(run, old_run, change, cause):
    text = (run / IMAGES_NAME).read_text()
    (old_run / IMAGES_NAME).write_text(
        json.dumps(json.loads(text) | change) if change else text[:99]
    )
    with pytest.raises(CaptionerError, match=rf"images\.json: .*{cause}"):
        evaluate(old_run)
