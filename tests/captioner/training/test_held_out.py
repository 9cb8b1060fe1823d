"""No val or test picture or caption reaches training, by any route."""

import json
from random import Random
from typing import NamedTuple

import numpy as np
import pytest

from captioner import CaptionerError, evaluate
from captioner.runs import Run
from captioner.runs.sharing import copy_record
from captioner.training.updater import Updater
from extract.store import StoreWriter, ViewInfo, ViewRecord
from tests.support.caption_sources import write_folder, write_parquet, write_tar, write_workbook
from tests.support.tiny import train_tiny

MARKED_WORDS, MARKED_VALUE = {"val": "okapi", "test": "zebra"}, 77
SPLITS = ("train", "val", "test")


class Row(NamedTuple):
    image: str
    caption: str
    split: str | None


def write_store(path, pictures, marked=()):
    """`pictures` gives each name its picture's number."""
    with StoreWriter(path) as writer:
        writer.ensure_view("grid", ViewInfo(6, "float16", {"imported": "test"}))
        records = []
        for name, number in pictures.items():
            features = np.random.default_rng(number).random((4, 6))
            features[:, 0] += MARKED_VALUE * (number in marked)
            records.append(ViewRecord(name, features))
        writer.add_shard("grid", records)
    return path


def written(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def jsonl(folder, rows):
    records = ({key: value for key, value in row._asdict().items() if value} for row in rows)
    return written(folder / "c.jsonl", "\n".join(map(json.dumps, records)))


def table(folder, rows, name="c.csv", separator=","):
    return written(folder / name, "\n".join(map(separator.join, [Row._fields, *rows])))


def karpathy(folder, rows):
    images = [{"filename": i, "split": s, "sentences": [{"raw": c}]} for i, c, s in rows]
    return written(folder / "c.json", json.dumps({"images": images}))


def coco(folder, rows):
    images = [{"id": n, "file_name": row.image} for n, row in enumerate(rows)]
    notes = [{"id": n, "image_id": n, "caption": row.caption} for n, row in enumerate(rows)]
    return written(folder / "c.json", json.dumps({"images": images, "annotations": notes}))


def flickr(folder, rows):
    for split, word in zip(SPLITS, ("train", "dev", "test"), strict=True):
        names = [row.image for row in rows if row.split == split]
        written(folder / f"Flickr_8k.{word}Images.txt", "\n".join(names))
    return written(folder / "tokens.txt", "\n".join(f"{i}#0\t{c}" for i, c, _ in rows))


def hub_cache(folder, rows):
    """Each file is a link to a blob, so the lists lie beside the link alone."""
    path = flickr(folder / "snapshot", rows)
    (folder / "blobs").mkdir()
    for number, file in enumerate([*path.parent.iterdir()]):
        file.symlink_to(file.rename(folder / "blobs" / f"{number:x}"))
    return path


def link(folder, rows):
    """The lists lie beside the file that it leads to."""
    target = flickr(folder / "data", rows)
    (folder / "link.txt").symlink_to(target)
    return folder / "link.txt"


def workbook(folder, rows):
    pytest.importorskip("openpyxl")
    sheets = {s: [Row._fields[:2], *(r[:2] for r in rows if r.split == s)] for s in SPLITS}
    folder.mkdir()
    return write_workbook(folder / "c.xlsx", {s: sheet for s, sheet in sheets.items() if sheet[1:]})


def parquet(folder, rows):
    pytest.importorskip("pyarrow")
    return write_parquet(folder / "c.parquet", [row._asdict() for row in rows])


def sidecars(folder, rows):
    files = {f"{s}/{i}": "" for i, _, s in rows} | {f"{s}/{i[:-4]}.txt": c for i, c, s in rows}
    return write_folder(folder, files)


def metadata(folder, rows):
    for split in {row.split for row in rows}:
        lines = [json.dumps({"file_name": i, "text": c}) for i, c, s in rows if s == split]
        written(folder / split / "metadata.jsonl", "\n".join(lines))
    return folder


def shards(folder, rows):
    for split in {row.split for row in rows}:
        pairs = [{i: "jpeg", f"{i[:-4]}.txt": c} for i, c, s in rows if s == split]
        write_tar(folder / f"{split}-000.tar", {k: v for pair in pairs for k, v in pair.items()})
    return folder


def tsv(folder, rows):
    return table(folder, rows, "c.txt", "\t")


FORMS = [jsonl, table, tsv, karpathy, coco, flickr, hub_cache, link, workbook, parquet]
FORMS += [sidecars, metadata, shards]


def sentence(chance, *words):
    return " ".join(["a", *chance.choices(["red", "big", "old", "wet", "shy"], k=4), *words])


def train(store, captions, out, **options):
    settings = {"xe__epochs": 1, "model__width": 8, "decode__max_words": 2, "decode__beam": 1}
    return Run(train_tiny(store, captions, out, "att2in", options=options, **settings).run)


@pytest.fixture
def largest_values(monkeypatch):
    """Of the features of each step."""
    values, step = [], Updater.step

    def watched(self, objective, pieces, *arguments, **options):
        values.extend(features["grid"].rows.max().item() for _, features in pieces)
        return step(self, objective, pieces, *arguments, **options)

    monkeypatch.setattr(Updater, "step", watched)
    return values


@pytest.mark.parametrize("with_text", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_a_marked_word_and_a_marked_picture_are_never_trained_on(
    tmp_path, form, with_text, largest_values
):
    chance = Random(f"{form.__name__} {with_text}")
    names = [f"{letter}{chance.getrandbits(24):x}.jpg" for letter in "ghijklmnopqrst"]
    splits = ["test"] * 2 + ["val"] * 2 + ["train"] * 10
    pictures = dict(zip(names, [*range(12), 0, 2], strict=True))  # two are copies of held-out ones
    rows = [
        Row(name, sentence(chance, MARKED_WORDS[splits[n]] if n < 4 else "dog"), split)
        for (name, n), split in zip(pictures.items(), splits, strict=True)
    ]
    chance.shuffle(rows)
    store, options = write_store(tmp_path / "store", pictures, marked=range(4)), {}
    if form is coco:  # It has a file for each split.
        files = [coco(tmp_path / s, [row for row in rows if row.split == s]) for s in SPLITS]
        captions, options = files[0], {"val_captions": files[1], "test_captions": files[2]}
    else:
        captions = form(tmp_path / "captions", rows)
    if with_text:  # Under other names, the same captions are all called train.
        texts = [row.caption.capitalize() + "." for row in rows] + [sentence(chance, "sleeps")]
        unpaired = [Row(f"other{n}x.jpg", text, "train") for n, text in enumerate(texts)]
        options["text"] = form(tmp_path / "text", unpaired)

    run = train(store, captions, tmp_path / "run", **options)
    assert 0 < max(largest_values) < MARKED_VALUE / 2
    assert not {*MARKED_WORDS.values()} & {*run.vocabulary.words}
    assert ("sleeps" in run.vocabulary) == with_text and run.cider.images == 8
    found = evaluate(run.path, "test")
    assert len(found.captions) == 2 and found.record["leakage"] is None


def splits_of(run, **options):
    found = {split: evaluate(run.path, split, **options) for split in SPLITS}
    assert found["val"].record["leakage"] is found["test"].record["leakage"] is None
    return {split: evaluation.references for split, evaluation in found.items()}


def test_a_picture_that_is_repeated_for_each_caption_is_one_image(tmp_path, caplog):
    pictures = {f"{n:09d}.jpg": n % 20 for n in range(60)}
    rows = [Row(name, f"picture p{n} as row r{name[7:9]}", None) for name, n in pictures.items()]
    data = write_store(tmp_path / "store", pictures), jsonl(tmp_path, rows)
    run = train(*data, tmp_path / "run")
    assert "40 image(s) repeat a picture, and give it their captions" in caplog.text
    found = splits_of(run)
    assert [len(found[split]) for split in SPLITS] == [16, 2, 2]
    for split, references in found.items():
        for texts in references.values():
            [word] = {text.split()[1] for text in texts}
            assert len(texts) == 3 and (word in run.vocabulary) == (split == "train")

    (shared := tmp_path / "shared").mkdir()
    copy_record(run, shared, "xe", run.decoding("xe"))
    assert Run(shared).splits(data[1], run.record.columns) == run.splits(
        data[1], run.record.columns
    )
    assert ".jpg" not in (shared / "overlaps.json").read_text()


def test_a_benchmarks_split_keeps_every_id(tmp_path):
    pictures = {f"{letter}.jpg": min(n, 6) for n, letter in enumerate("abcdefgh")}
    rows = [Row(name, f"a dog called {name[0]}", None) for name in pictures]
    data = write_store(tmp_path / "store", pictures), coco(tmp_path / "train", rows[:5])
    run = train(*data, tmp_path / "run", val_captions=coco(tmp_path / "val", rows[5:]))
    assert sorted(evaluate(run.path).captions) == [0, 1, 2]


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """It has trained on 16 of the first 20 of 60 pictures, and read of two more."""
    folder = tmp_path_factory.mktemp("parent")
    rows = [Row(f"{n:02d}.jpg", f"a dog called d{n}", None) for n in range(60)]
    store = write_store(folder / "store", {row.image: n for n, row in enumerate(rows)})
    text = written(folder / "text.txt", "A dog called D58.\nA dog called D59.\n")
    return train(store, jsonl(folder, rows[:20]), folder / "run", text=text), store, rows


def test_what_a_parent_has_seen_is_not_drawn_to_be_held_out(parent, tmp_path):
    run, store, rows = parent
    before = splits_of(run)
    for seed in range(3):
        out, options = tmp_path / f"{seed}", {"init": run.path}
        changes = {"xe__epochs": 0, "model__width": 8, "data__split_seed": seed}
        train_tiny(store, jsonl(tmp_path, rows), out, "att2in", options=options, **changes)
        after = splits_of(Run(out))
        assert [len(after[split]) for split in SPLITS] == [48, 6, 6]
        assert {*before["train"], "58.jpg", "59.jpg"} <= {*after["train"]}
        assert not {*before["val"]} & {*after["test"]}


def test_what_a_parent_trained_on_leaves_a_given_val_split(parent, tmp_path, caplog):
    run, store, rows = parent
    seen = next(iter(splits_of(run)["train"]))
    held_out = {seen: "val", "30.jpg": "val", "58.jpg": "val", "59.jpg": "test"}
    rows = [row._replace(split=held_out.get(row.image, "train")) for row in rows]
    child = train(store, jsonl(tmp_path, rows), tmp_path / "run", init=run.path)
    assert "2 val image(s) are left out, since the run of --init trained on them" in caplog.text
    assert [*evaluate(child.path).captions] == ["30.jpg"]
    with pytest.raises(CaptionerError, match=r"1 in training \(59\.jpg\)"):
        evaluate(child.path, "test")


def test_with_nothing_that_the_parent_has_not_trained_on_there_is_no_validation(parent, tmp_path):
    run, store, rows = parent
    seen = splits_of(run)["train"]
    captions = jsonl(tmp_path, [row for row in rows if row.image in seen])
    with pytest.raises(CaptionerError, match="--init has not trained on is left for validation"):
        train(store, captions, tmp_path / "run", init=run.path)
