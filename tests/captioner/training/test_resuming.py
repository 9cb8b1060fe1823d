"""A run goes on only with the content that it began with."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from captioner import CaptionerError, FeatureStore
from captioner.runs import RunFolder
from extract.store import StoreWriter
from tests.support.tiny import make_data, train_tiny


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_data(tmp_path_factory.mktemp("data"))


def train(data, out, model="att2in", changes=None, **options):
    changes = {"xe__epochs": 1, "data__max_lost": 1} | (changes or {})
    return train_tiny(*data, out, model, options=options, **changes).run


@pytest.fixture(scope="module")
def parents(data, tmp_path_factory):
    """Two of one name, with other weights."""
    folder = tmp_path_factory.mktemp("parents")
    return [train(data, folder / f"{seed}" / "run", changes={"seed": seed}) for seed in (0, 1)]


def assert_refused(cause, data, run, *arguments, **options):
    before = {file: file.read_bytes() for file in run.glob("*.*")}
    with pytest.raises(CaptionerError, match=f"was started otherwise .*{cause}"):
        train(data, run, *arguments, **options)
    assert {file: file.read_bytes() for file in run.glob("*.*")} == before


def without_digests(run):
    """As a run of version 3 has them."""
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | {"sources": {}}))


def test_the_weights_of_init_are_known_by_their_content(data, parents, tmp_path):
    parent = shutil.copytree(parents[0], tmp_path / "parent")
    run = train(data, tmp_path / "run", init=parent)
    assert_refused("the weights of --init differ", data, run, init=parents[1])
    assert_refused("--init was", data, run, init=tmp_path / "misspelt")
    train(data, run, init=parents[0])
    shutil.copy(parents[1] / "xe.safetensors", parent)
    assert_refused("the weights of --init differ", data, run, init=parent)


def test_a_run_outlives_its_parent(data, parents, tmp_path):
    parent = shutil.copytree(parents[0], tmp_path / "parent")
    run = train(data, tmp_path / "run", init=parent)
    shutil.rmtree(parent)
    train(data, run, changes={"xe__epochs": 2}, init=parent)
    assert RunFolder(run).log()[-1]["epoch"] == 2


def test_without_its_digest_a_parent_is_known_by_its_place(data, parents, tmp_path):
    without_digests(run := train(data, tmp_path / "run", init=parents[0]))
    for _ in range(2):
        assert_refused("--init was", data, run, init=parents[1])
        train(data, run, init=parents[0])


def test_an_edited_model_is_refused(data, tmp_path):
    model = tmp_path / "mine.py"
    shutil.copy(Path(__file__).parents[2] / "released" / "manual" / "mine.py.txt", model)
    run = train(data, tmp_path / "run", model)
    model.write_text(model.read_text().replace("self.output(output)", "2 * self.output(output)"))
    assert_refused("the model's code has changed", data, run, model)


def test_other_word_vectors_are_refused(data, tmp_path):
    (glove := tmp_path / "glove.txt").write_text("a 1 2\ndog 3 4\n")
    run = train(data, tmp_path / "run", glove=glove)
    glove.write_text("a 1 2\ndog 3 5\n")
    assert_refused("the file of --glove differs", data, run, glove=glove)


@pytest.mark.parametrize(
    ("view", "key", "digests"),
    [("grid", "003.jpg", True), ("regions", "025.jpg", True), ("grid", "003.jpg", False)],
)
def test_a_changed_record_in_the_store_is_refused(data, tmp_path, view, key, digests):
    data, changes = (shutil.copytree(data[0], tmp_path / "store"), data[1]), {"model__views": view}
    run = train(data, tmp_path / "run", changes=changes)
    if not digests:
        without_digests(run)
    record = FeatureStore(data[0]).read_view(key, view)
    with StoreWriter(data[0]) as writer:
        writer.add_shard(view, [replace(record, features=record.features + 1)])
    assert_refused("training or validation images differ", data, run, changes=changes)


def test_a_stage_is_not_lengthened_once_the_next_has_begun(data, tmp_path):
    run = train(data, tmp_path / "run", changes={"scst__epochs": 1})
    assert_refused(
        "xe.epochs was 1, not 2", data, run, changes={"scst__epochs": 1, "xe__epochs": 2}
    )
