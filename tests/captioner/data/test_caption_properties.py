"""Random data sets, saved in every shape and then damaged, read as they were or not at all."""

import csv
import io
import json
import logging
import random
from pathlib import Path

import pytest

from captioner.data.caption_files.reader import read_captions
from extract.base.errors import CaptionerError
from extract.store import KeyMatcher
from tests.support.caption_sources import write_folder, write_parquet, write_tar, write_workbook

SEEDS = 25
WORDS = [
    "a",
    "dog",
    "café",
    "photo",
    "text",
    "狗在跑",
    "12",
    "it's",
    "red,",
    "so;",
    '"stop"',
    "x|y",
]
FILE_NAMES = ["{}.jpg", "pics/img_{}.png", "my photo {}.jpeg", "https://x.org/{}.jpg"]
IDS = ["{}", "scan_{}"]
IMAGE_HEADINGS = ["image", "File Name", "image_id", "id"]
CAPTION_HEADINGS = ["caption", "Text", "description", "caption_en", "English caption"]
OTHER_COLUMNS = {"Caption #": "1", "label": "dog", "width": "640", "by": "Ann", "note": ""}


def random_rows(rng, names):
    """An image's name and one caption each."""
    name = rng.choice(names)
    return [
        (name.format(number), " ".join(["The", *rng.choices(WORDS, k=rng.randint(1, 6)), "sits"]))
        for number in rng.sample(range(1, 500), rng.randint(3, 7))
        for _ in range(rng.randint(1, 3))
    ]


def grouped(rows):
    return {name: [c for n, c in rows if n == name] for name, _ in rows}


def records(rng, rows):
    """With random headings, and columns of no interest, in a random order."""
    image, caption = rng.choice(IMAGE_HEADINGS), rng.choice(CAPTION_HEADINGS)
    headings = [image, caption, *rng.sample(list(OTHER_COLUMNS), rng.randint(0, 3))]
    rng.shuffle(headings)
    cells = (OTHER_COLUMNS | {image: name, caption: text} for name, text in rows)
    return [{heading: row[heading] for heading in headings} for row in cells]


def table(rng, rows):
    found = records(rng, rows)
    return [list(found[0]), *(list(record.values()) for record in found)]


def delimited(rng, cells):
    text = io.StringIO()
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    csv.writer(text, delimiter=rng.choice("\t,;"), quoting=quoting).writerows(cells)
    return text.getvalue()


def coco(rng, rows):
    ids = {name: number for number, name in enumerate(grouped(rows))}
    return {
        "images": [{"id": number, "file_name": name} for name, number in ids.items()],
        "annotations": [{"image_id": ids[name], "caption": text} for name, text in rows],
    }


def by_column(rng, rows):
    headings, *cells = table(rng, rows)
    return {h: {n: row[at] for n, row in enumerate(cells)} for at, h in enumerate(headings)}


def numpy_lists(rng, rows):
    cells = [[n, "[" + "\n ".join(map(repr, texts)) + "]"] for n, texts in grouped(rows).items()]
    return delimited(rng, [["image", "captions"], *cells])


def each_line(template):
    return lambda rng, rows: "".join(template.format(*row) + "\n" for row in rows)


def sidecars(rows):
    files = dict.fromkeys(grouped(rows), "pixels")
    return files | {f"{name}.txt": "\n".join(texts) for name, texts in grouped(rows).items()}


ANY_NAME, ONE_WORD = FILE_NAMES + IDS, [*FILE_NAMES[:2], *IDS]
TEXTS = {
    "table": (ANY_NAME, lambda rng, rows: delimited(rng, table(rng, rows))),
    "no header": (ANY_NAME, delimited),
    "NumPy lists": (ANY_NAME, numpy_lists),
    "caption first": (FILE_NAMES, each_line("{1}\t{0}")),
    "tokens": (ANY_NAME, each_line("{}#0\t{}")),
    "tagged tokens": (ANY_NAME, each_line("{}#en#0 <start> {} <end>")),
    "spaces": (ONE_WORD, each_line("{} {}")),
    "colons": (FILE_NAMES[:3] + IDS, each_line("{}: {}")),
    "jsonl": (ANY_NAME, lambda rng, rows: "\n".join(map(json.dumps, records(rng, rows)))),
    "records": (ANY_NAME, records),
    "wrapped": (ANY_NAME, lambda rng, rows: {"version": 1, "data": records(rng, rows)}),
    "by split": (ANY_NAME, lambda rng, rows: {"train": records(rng, rows)}),
    "by column": (ANY_NAME, by_column),
    "by image": (ANY_NAME, lambda rng, rows: grouped(rows)),
    "coco": (ANY_NAME, coco),
    "karpathy": (
        ANY_NAME,
        lambda rng, rows: {
            "images": [{"filename": n, "sentences": texts} for n, texts in grouped(rows).items()]
        },
    ),
    "conversations": (
        ANY_NAME,
        lambda rng, rows: [
            {"image": name, "messages": [{"role": "assistant", "content": text}]}
            for name, text in rows
        ],
    ),
}
CONTAINERS = {
    "sidecars": lambda path, rng, rows: write_folder(path, sidecars(rows)),
    "webdataset": lambda path, rng, rows: write_tar(path, sidecars(rows)),
    "parquet": lambda path, rng, rows: write_parquet(path, records(rng, rows)),
    "workbook": lambda path, rng, rows: write_workbook(path, {"Photos": table(rng, rows)}),
    "metadata": lambda path, rng, rows: write_folder(
        path, {"metadata.csv": delimited(rng, table(rng, rows))}
    ),
}


def saved(shape, rng, rows):
    content = TEXTS[shape][1](rng, rows)
    return (
        content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, indent=1)
    )


def read(path, text=None):
    if text is not None:
        path.write_bytes(text.encode())
    return {image.name: list(image.captions) for image in read_captions(path).images}


def without_quotes(data):
    """A stray quote that opens no cell is a character of the text like any other."""
    return {n.replace('"', ""): [c.replace('"', "") for c in cs] for n, cs in data.items()}


def assert_same_or_refused(path, text, rows, seed, compared=dict):
    try:
        found = read(path, text)
    except CaptionerError as error:
        assert str(error).startswith(str(path)) and "\n" not in str(error), seed
    else:
        assert compared(found) == compared(grouped(rows)), (seed, text)


def cases(names, count=None):
    for seed in range(count or SEEDS):
        rng = random.Random(seed)
        yield seed, rng, random_rows(rng, names)


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.ERROR, "captioner")


@pytest.mark.parametrize("shape", TEXTS)
def test_text_reads_back(tmp_path, shape):
    for seed, rng, rows in cases(TEXTS[shape][0]):
        text = saved(shape, rng, rows)
        assert read(tmp_path / "a", text) == grouped(rows), (seed, text)


@pytest.mark.parametrize("shape", CONTAINERS)
def test_containers_read_back_and_are_refused_when_cut(tmp_path, shape):
    for seed, rng, rows in cases(FILE_NAMES[:3], SEEDS // 5):
        path = CONTAINERS[shape](tmp_path / str(seed), rng, rows)
        assert read(path) == grouped(rows), seed
        if path.is_file():
            path.write_bytes(path.read_bytes()[: rng.randrange(600, path.stat().st_size)])
            assert_same_or_refused(path, None, rows, seed)


@pytest.mark.parametrize("shape", TEXTS)
def test_stray_quotes(tmp_path, shape):
    for seed, rng, rows in cases(TEXTS[shape][0]):
        text = saved(shape, rng, rows)
        for word, quoted in (("The ", '"The '), (" sits", ' sits"')):
            pieces = text.split(word)
            at = rng.randrange(1, len(pieces))
            text = word.join(pieces[:at]) + quoted + word.join(pieces[at:])
        assert_same_or_refused(tmp_path / "a", text, rows, seed, without_quotes)


@pytest.mark.parametrize("moved_in", ["header", "every row", "one row"])
def test_a_moved_column(tmp_path, moved_in):
    for seed, rng, rows in cases(ANY_NAME, SEEDS * 4):
        cells = table(rng, rows)
        first, second = (cells[1].index(value) for value in rows[0])
        moved = {"header": cells[:1], "every row": cells[1:], "one row": [rng.choice(cells[1:])]}
        for row in moved[moved_in]:
            row[first], row[second] = row[second], row[first]
        assert_same_or_refused(tmp_path / "a", delimited(rng, cells), rows, seed)


@pytest.mark.parametrize("shape", sorted({*TEXTS} - {"coco"}))  # There its id stands for its name.
def test_a_row_that_lost_its_image(tmp_path, shape):
    for seed, rng, rows in cases(TEXTS[shape][0]):
        at = rng.randrange(1, len(rows))
        damaged = [*rows[:at], ("", rows[at][1]), *rows[at + 1 :]]
        assert_same_or_refused(tmp_path / "a", saved(shape, rng, damaged), rows, seed)


def test_a_missing_image_is_never_matched_to_another():
    for seed in range(SEEDS * 8):
        rng = random.Random(seed)
        form = rng.choice(["{1:04}.jpg", "{1}.png", "{0}/{1}.jpg", "scan_1.{1}", "{0}_{1}.jpg"])
        images = sorted({form.format(rng.choice("ab"), rng.randrange(12)) for _ in range(16)})
        ids = rng.sample(range(len(images)), len(images))
        kept = rng.sample(images, len(images) - 2)
        if {key[0] for key in kept} != {name[0] for name in images}:
            continue  # A folder that the store has never seen may be the old name of any other.
        root = rng.choice([Path("/nowhere"), None])
        matcher = KeyMatcher({key: root and root / key for key in kept})
        for name, image_id in zip(images, ids, strict=True):
            assert matcher.match(name, image_id) == [name] * (name in kept), seed


@pytest.mark.parametrize("shape", TEXTS)
def test_any_damage_is_one_line_or_spares_the_other_rows(tmp_path, shape):
    """A changed character may change the rows that it touches, but no other in silence."""
    for seed, rng, rows in cases(TEXTS[shape][0], SEEDS * 2):
        text = saved(shape, rng, rows)
        at = rng.randrange(text.index("The"), len(text))
        noise = rng.choice(['"', "'", ",", ";", "\t", "\n", "\r", "[", "}", "\\", "#", "", " "])
        text = text[:at] + noise + text[at + rng.randint(0, 2) :]
        try:
            found = read(tmp_path / "a", text)
        except CaptionerError as error:
            assert "\n" not in str(error), seed
            continue
        lost = {name for name, caption in rows if caption not in found.get(name, [])}
        assert len(lost) <= 2, (seed, text)
