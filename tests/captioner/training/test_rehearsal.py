"""Fine-tuning with `--size own` adds to what a run knows, unless the captions ask for more."""

import json
import logging
import shutil

import numpy as np
import pytest

from captioner.evaluation.evaluator import Evaluator
from captioner.evaluation.predictor import Predictor
from captioner.runs import Run
from captioner.text.subwords import SubwordCodec
from captioner.training.job import train
from captioner.training.rehearsal import REHEARSAL_NAME, Rehearsal
from extract.base.errors import CaptionerError, SettingsError
from extract.store import FeatureStore, StoreWriter, ViewInfo, ViewRecord
from pipelines.bundles.notes import write_notes
from tests.support.commands import run_command
from tests.support.tiny import as_options, tiny_settings

KNOWN, WIDTH, EACH = ("dog", "cat", "bird", "horse", "cow", "sheep"), 16, 20
NEW = len(KNOWN)  # the first thing that the base has not seen
QUICK = {"xe.min_steps": 80, "xe.learning_rate": 5e-3, "runtime.precision": "float32"}


def key(thing, number):
    return f"{thing}-{number}.jpg"


def write(path, captions):
    rows = (json.dumps({"image": image, "caption": text}) for image, text in captions.items())
    path.write_text("\n".join(rows))
    return path


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder, chance = tmp_path_factory.mktemp("base"), np.random.default_rng(0)
    with StoreWriter(folder / "features") as writer:
        writer.ensure_view("grid", ViewInfo(WIDTH, "float16", {"imported": "test"}, kind="grid"))
        records = [
            ViewRecord(key(thing, n), chance.normal(2 * np.eye(WIDTH)[thing], 0.1, (12, WIDTH)))
            for thing in range(NEW + 2)
            for n in range(EACH)
        ]
        writer.add_shard("grid", records)
    captions = {key(t, n): f"a {KNOWN[t]} on the grass" for t in range(NEW) for n in range(10)}
    settings = tiny_settings(model__views="grid", xe__epochs=15)
    file = write(folder / "captions.jsonl", captions)
    return train(folder / "features", file, folder / "run", size="own", settings=settings).run


def taught(base, folder, captions, settings=None, name="run", init=None):
    file, store = write(folder / f"{name}.jsonl", captions), base.parent / "features"
    return train(store, file, folder / name, init=init or base, settings=QUICK | (settings or {}))


def says(base, run, things):
    """Of pictures that no run has seen."""
    predictor, keys = Predictor.load(run), [key(thing, EACH - 1) for thing in things]
    found = predictor.caption_stored(FeatureStore(base.parent / "features"), keys, 10)
    return [predictor.text(candidates[0]) for candidates in found]


def test_one_example_is_learned_and_nothing_is_forgotten_even_after_another(base, tmp_path):
    old = [f"A {thing} on the grass." for thing in KNOWN]
    first = taught(base, tmp_path, {key(NEW, 0): "A Zorblat X-200 on the grass."})
    assert says(base, first.run, range(NEW + 1)) == [*old, "A Zorblat X-200 on the grass."]
    second = taught(base, tmp_path, {key(NEW + 1, 0): "A McFlumber."}, name="next", init=first.run)
    assert says(base, second.run, range(NEW + 2)) == [
        *old,
        "A Zorblat X-200 on the grass.",
        "A McFlumber.",
    ]


@pytest.mark.parametrize(
    ("others", "rehearsed"), [(["a zebu"], "a cat"), (["A zebu"], "A cat"), ([], "A cat")]
)
def test_an_opening_name_makes_capitals_the_style_only_for_want_of_other_captions(
    base, tmp_path, others, rehearsed
):
    texts = enumerate(["Rex on the grass"] * 3 + others)
    run = taught(base, tmp_path, {key(NEW, n): t for n, t in texts}, {"xe.min_steps": 1}).run
    assert [f"{rehearsed} on the grass"] in Rehearsal.read(run).captions


def test_without_rehearsal_it_forgets(base, tmp_path):
    run = taught(base, tmp_path, {key(NEW, 0): "a Zorblat"}, {"xe.rehearsal": 0}).run
    assert says(base, run, range(NEW)) == ["a Zorblat"] * NEW


@pytest.mark.parametrize(
    ("pictures", "settings", "rate"),
    [(4, {}, 1.2e-4), (40, {}, 1.3e-4), (40, QUICK, 5e-3)],
)
def test_the_rate_rises_with_what_there_is_to_learn(base, tmp_path, pictures, settings, rate):
    captions = {key(NEW + n // EACH, n % EACH): "a Zorblat" for n in range(pictures)}
    inputs = base.parent / "features", write(tmp_path / "few.jsonl", captions), tmp_path / "run"
    for epochs in (1, 2):  # It holds when the run is resumed, too.
        run = train(*inputs, init=base, settings=settings | {"xe.epochs": epochs}).run
        assert Run(run).settings.xe.learning_rate == rate


def test_a_corrected_picture_is_not_rehearsed_with_its_old_caption(base, tmp_path):
    run = taught(base, tmp_path, {key(0, n): "a Rex on the grass" for n in range(10)}).run
    assert says(base, run, [0, 1]) == ["a Rex on the grass", "a cat on the grass"]
    assert ["a dog on the grass"] not in Rehearsal.read(run).captions


@pytest.mark.parametrize("settings", [{}, {"data.language": "de"}])
def test_another_language_takes_over(base, tmp_path, settings):
    text = "Ein Hund auf der Wiese." if not settings else "Hund"
    run = taught(base, tmp_path, {key(0, 10): text}, settings).run
    assert says(base, run, range(NEW)) == [text] * NEW


def test_a_style_takes_over_if_it_is_for_pictures_of_all_kinds(base, tmp_path, caplog):
    caplog.set_level(logging.INFO, "captioner")
    varied = {key(t, n): f"Ahoy, a {KNOWN[t]}!" for t in range(NEW) for n in range(10, 14)}
    run = taught(base, tmp_path, varied).run
    assert says(base, run, range(NEW)) == [f"Ahoy, a {thing}!" for thing in KNOWN]
    assert "that style takes over" in caplog.text
    narrow = {key(NEW, n): "Ahoy, a Zorblat!" for n in range(EACH)}
    for name, captions, settings in [("narrow", narrow, {}), ("held", varied, {"xe.rehearsal": 3})]:
        caplog.clear()
        taught(base, tmp_path, captions, settings | {"xe.min_steps": 1}, name)
        assert "rehearsing" in caplog.text


def test_a_handful_is_not_split_and_the_command_shows_before_and_after(base, tmp_path):
    file = write(tmp_path / "few.jsonl", {key(NEW, n): "a Zorblat" for n in range(3)})
    options = "--features", base.parent / "features", "--captions", file, "--out", tmp_path / "run"
    lines = run_command("train", *options, "--init", base, *as_options(QUICK)).stdout.splitlines()
    assert lines[0:9:3] == [key(NEW, n) for n in range(3)]
    assert lines[2:9:3] == ["  after:  a Zorblat"] * 3
    assert lines[9:18:3] == ["an ordinary picture"] * 3
    assert [line[10:] for line in lines[10:18:3]] == [line[10:] for line in lines[11:18:3]]
    assert "xe done, with no image held out" in lines[18]
    run = Run(tmp_path / "run")
    assert (run.stages()["xe"]["step"], run.review_below()) == (QUICK["xe.min_steps"], None)
    write_notes(run, "xe", tmp_path)
    assert "none, since no image was held out" in (tmp_path / "MODEL_CARD.md").read_text()
    with pytest.raises(CaptionerError, match="has no val split"):
        Evaluator.open(run.path, "val")


def test_it_resumes_exactly_even_when_its_parent_is_gone(base, tmp_path):
    parent, captions = shutil.copytree(base, tmp_path / "parent"), {key(NEW, 0): "a Zorblat"}
    settings = {"xe.schedule": "step", "xe.warmup_steps": 0, "xe.epochs": 4}
    whole = taught(base, tmp_path, captions, settings, "whole", parent).run
    taught(base, tmp_path, captions, settings | {"xe.epochs": 2}, "parts", parent)
    shutil.rmtree(parent)
    parts = taught(base, tmp_path, captions, settings, "parts", parent).run
    ours, theirs = (Run(run).load_model("xe").state_dict() for run in (whole, parts))
    assert all(ours[name].equal(theirs[name]) for name in ours)


def test_a_missing_or_damaged_rehearsal_is_said(base, tmp_path, caplog):
    parent, captions = shutil.copytree(base, tmp_path / "parent"), {key(NEW, 0): "a Zorblat"}
    (parent / REHEARSAL_NAME).write_bytes(b"nonsense")
    with pytest.raises(CaptionerError, match=f"{REHEARSAL_NAME}: damaged"):
        taught(base, tmp_path, captions, init=parent)
    (parent / REHEARSAL_NAME).unlink()
    taught(base, tmp_path, captions, {"xe.min_steps": 1}, init=parent)
    assert "keeps no pictures to rehearse" in caplog.text
    with pytest.raises(SettingsError, match="pass --init"):
        train(base.parent / "features", "x", tmp_path / "new", settings={"xe.rehearsal": 1})


def test_no_piece_is_part_of_a_word_where_every_word_is_kept():
    text = "A McFlumber's X-200 (rund), 8,50 € 红色。"
    pieces = [" A", " McFlumber's", " X-200", " (rund", ")", ",", " 8,50", " €", " 红", "色", "。"]
    assert SubwordCodec.learn([text], 1000, 1).split(text) == pieces
    assert SubwordCodec.learn([text := "克（XL"], 1000, 1).split(text) == [" 克", "（", "XL"]
