"""What `train` makes of all that its caller left unsaid."""

import json

import numpy as np
import pytest

from captioner.checks import ModelCheckError, check_model
from captioner.data.caption_files import Columns
from captioner.recipes import load_recipe
from captioner.runs import Run
from captioner.training.job import train
from captioner.training.setup import dataset
from captioner.training.setup.request import resolve_request
from extract.base.errors import CaptionerError, SettingsError
from extract.store import StoreWriter, ViewInfo, ViewRecord
from tests.support.commands import error_of, run_command
from tests.support.tiny import as_options, make_data, make_run, tiny_settings, train_tiny

GRID, REGIONS, POOLED = "grid", "regions", "siglip:pooled"


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    return make_run(tmp_path_factory.mktemp("parent"), "transformer", xe__epochs=1)


def add_views(store, kinds, keys=("a.jpg",), pooled=0):
    with StoreWriter(store) as writer:
        for name, kind in kinds.items():
            info = ViewInfo(6, "float16", {"imported": name}, kind=kind, pooled=pooled)
            writer.ensure_view(name, info)
            features = np.random.default_rng(0).random((len(keys), 4, 6))
            records = [
                ViewRecord(key, rows, pooled=rows[0, :pooled] if pooled else None)
                for key, rows in zip(keys, features, strict=True)
            ]
            writer.add_shard(name, records)
    return store


def request_for(store, model=None, size=None, init=None, **changes):
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    options = {"model": model, "size": size}
    inputs = {"features": store, "init": init}
    return resolve_request(store.parent / "new", inputs, Columns(), changes=changes, **options)


def test_decoding_follows_the_training_length_unless_it_is_set(parent):
    for changes, words in [({}, 50), ({"decode__max_words": 20}, 20)]:
        request = request_for(parent.parent / "features", "lbpf", data__max_words=50, **changes)
        assert request.recipe.settings.decode.max_words == words


@pytest.mark.parametrize(
    ("kinds", "model", "size", "views"),
    [
        ({"siglip": GRID}, "lbpf", "small", "siglip"),
        ({"siglip": GRID}, "lbpf", "paper", "siglip"),
        ({"siglip": GRID}, "bitmulv", "paper", "siglip"),
        ({"siglip": GRID, "detr": REGIONS}, "bitmulv", "paper", ("detr", "siglip")),
        ({"siglip": GRID, "grid": GRID}, "lbpf", "small", "grid"),
        ({"siglip": GRID, "grid": GRID, "regions": REGIONS}, "bitmulv", "small", "both"),
    ],
)
def test_views_need_no_naming_where_one_choice_fits(tmp_path, kinds, model, size, views):
    request = request_for(add_views(tmp_path / "store", kinds), model, size)
    assert request.recipe.settings.model.views == views


def test_a_recipe_that_loses_a_view_says_so(tmp_path, caplog):
    request_for(add_views(tmp_path / "store", {"siglip": GRID}))
    [record] = caplog.records
    assert record.levelname == "WARNING"
    assert "reads regions and grid; of this store, the model reads siglip" in record.message


def test_views_in_doubt_or_unknown_list_the_stores(tmp_path):
    store = add_views(tmp_path / "store", {"siglip": GRID, "resnet": GRID})
    listed = r"its views are siglip \(grid\), resnet \(grid\)"
    with pytest.raises(CaptionerError, match=f"has no grid features; {listed}"):
        request_for(store, "lbpf", "small")
    with pytest.raises(SettingsError, match=f"has no sigilp features; {listed}"):
        request_for(store, model__views="resnet,sigilp")
    with pytest.raises(SettingsError, match="names 2 views, and this model reads at most 1"):
        request_for(store, "lbpf", model__views="resnet,siglip")


def test_bitmulv_takes_any_two_views_and_a_run_keeps_its_own_as_the_store_grows(tmp_path):
    _, captions = make_data(tmp_path)
    keys = [f"{number:03d}.jpg" for number in range(36)]
    store = add_views(tmp_path / "named", {"siglip": GRID}, keys)
    train_tiny(store, captions, tmp_path / "one", xe__epochs=1)
    add_views(store, {"resnet": GRID}, keys)
    assert Run(train_tiny(store, captions, tmp_path / "one").run).new_model().views == ("siglip",)
    two = train_tiny(store, captions, tmp_path / "two", xe__epochs=1, model__views="resnet,siglip")
    model = Run(two.run).load_model("xe")
    assert model.views == tuple(model.projections) == ("resnet", "siglip")


def test_bitmulv_reads_a_lone_grids_pooled_vector_as_its_second_view(tmp_path):
    _, captions = make_data(tmp_path)
    keys = [f"{number:03d}.jpg" for number in range(36)]
    store = add_views(tmp_path / "named", {"siglip": GRID}, keys, pooled=5)
    run = Run(train_tiny(store, captions, tmp_path / "run", xe__epochs=1).run)
    assert (run.settings.model.views, [*run.record.views]) == (("siglip", POOLED), ["siglip"])
    assert run.load_model("xe").projections[POOLED][0].in_features == 5
    assert json.loads(run_command("evaluate", "--run", run.path, "--json").stdout)
    with pytest.raises(ModelCheckError) as caught:  # Among one cell, a query has no choice.
        check_model("bitmulv", settings={"model.views": ("siglip", POOLED)})
    assert [*caught.value.failures] == ["every_parameter_learns"]
    assert request_for(store, "lbpf").recipe.settings.model.views == "siglip"
    with pytest.raises(SettingsError, match="cannot come first"):
        request_for(store, model__views=f"{POOLED},siglip")
    with pytest.raises(SettingsError, match="grid view has no pooled vectors"):
        request_for(tmp_path / "features", model__views="grid,grid:pooled")


def test_medium_is_the_small_recipe_with_its_own_changes():
    small, medium = (load_recipe("lbpf", size).settings for size in ("small", "medium"))
    assert medium.model.width > small.model.width and medium.scst.epochs > small.scst.epochs
    assert medium.model.look_back and medium.model.standardise
    assert medium.decode == small.decode


def test_init_brings_its_model_and_size(parent, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = "--features", parent.parent / "features", "--captions", parent.parent / "captions.jsonl"
    run_command("train", *data, "--init", parent, *as_options(tiny_settings(xe__epochs=0)))
    record = Run("runs/transformer").record
    assert (record.model, record.size) == ("transformer", "small")
    assert record.settings.xe.schedule == "cosine"
    assert request_for(data[1], size="paper", init=parent).recipe.settings.xe.schedule == "noam"
    assert request_for(data[1], init="starter").recipe.size == "own"
    assert request_for(data[1], init="starter", xe__epochs=0).recipe.size == "small"
    assert "not of lbpf" in error_of("train", *data, "--init", parent, "--model", "lbpf", status=2)
    assert "is an input" in error_of("train", *data, "--init", parent, "--out", parent, status=2)


def test_a_run_resumes_as_it_began_after_its_recipe_has_changed(tmp_path, caplog):
    data, recipe = make_data(tmp_path), tmp_path / "mine.toml"
    recipe.write_text('extends = "att2in"\n[all.xe]\nschedule = "step"')
    train_tiny(*data, tmp_path / "whole", recipe, xe__epochs=3)
    train_tiny(*data, tmp_path / "run", recipe, xe__epochs=1)
    recipe.write_text('extends = "att2in"\n[all.xe]\nlabel_smoothing = 0.3')
    with pytest.raises(CaptionerError, match=r"\(xe\.label_smoothing was 0\.0, not 0\.3\)"):
        train_tiny(*data, tmp_path / "run", recipe, xe__epochs=2)
    recipe.write_text('extends = "att2in"')
    with caplog.at_level("INFO", "captioner"):
        for epochs in (2, 3):
            train_tiny(*data, tmp_path / "run", recipe, xe__epochs=epochs)
    assert "began with: xe.schedule=step" in caplog.text
    whole, resumed = (Run(tmp_path / name).log()[-2]["loss"] for name in ("whole", "run"))
    assert resumed == whole
    with pytest.raises(CaptionerError, match=r"xe\.label_smoothing was 0\.0, not 0\.3"):
        train_tiny(*data, tmp_path / "run", recipe, xe__epochs=3, xe__label_smoothing=0.3)


def test_the_bundled_run_is_never_trained_in_place(tmp_path):
    with pytest.raises(SettingsError, match="comes with the package"):
        train(tmp_path / "features", tmp_path / "captions.csv", Run("starter").path)


def test_a_stage_without_init_is_a_wrong_call(tmp_path):
    line = error_of("train", "--captions", tmp_path / "any.csv", "--stage", "xe", status=2)
    assert "--stage chooses among the weights of --init" in line


def test_a_run_remembers_its_columns(tmp_path):
    store, captions = make_data(tmp_path)
    rows = map(json.loads, captions.read_text().splitlines())
    lines = [f"{row['image']},{row['caption']},other words here,{row['split']}\n" for row in rows]
    (table := tmp_path / "table.csv").write_text("".join(["image,first,second,split\n", *lines]))
    run = tmp_path / "run"
    train_tiny(store, table, run, "att2in", options={"caption_column": "second"}, xe__epochs=1)
    train_tiny(store, table, run, "att2in")
    assert Run(run).record.columns == Columns(caption="second")
    assert set(Run(run).vocabulary.words) == {"other", "words", "here"}


def test_glove_is_streamed_once(tmp_path, monkeypatch):
    (glove := tmp_path / "glove.txt").write_text("a 1 2\ndog 3 4\n")
    calls, real = [], dataset.read_glove
    monkeypatch.setattr(dataset, "read_glove", lambda *given: calls.append(given) or real(*given))
    make_run(tmp_path, "att2in", options={"glove": glove}, xe__epochs=1, data__max_lost=1)
    assert len(calls) == 1


def test_a_model_too_large_for_memory_names_its_width(tmp_path):
    with pytest.raises(CaptionerError, match=rf"out of memory; .*model\.width, which is {2**44}"):
        train(*make_data(tmp_path), tmp_path / "run", size="small", settings={"model.width": 2**44})
