import json
from collections import Counter

import pytest

from captioner.data.caption_files import CaptionedImage
from captioner.data.caption_files.cells import MAX_CAPTION_CHARACTERS
from captioner.data.caption_files.reader import read_captions
from extract.base.errors import CaptionerError

FIRST, SECOND, THIRD = 'A café, with a "stop" sign', "Two dogs", "A man's hat"
EXPECTED = [("pics/é.jpg", (FIRST, SECOND)), ("b.jpg", (THIRD,))]
ROWS = [(name, caption) for name, captions in EXPECTED for caption in captions]
QUOTED = '"A café, with a ""stop"" sign"'


def lines(template, header=None, first=FIRST):
    rows = [template.format(name=n, caption=first if c == FIRST else c) for n, c in ROWS]
    return "\n".join(([header] if header else []) + rows) + "\n"


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


CSV = lines("{name},{caption}", "image,caption", QUOTED)
FORMATS = {
    "coco": dumps(
        {
            "images": [{"id": i, "file_name": name} for i, (name, _) in enumerate(EXPECTED)],
            "annotations": [{"image_id": i // 2, "caption": c} for i, (_, c) in enumerate(ROWS)],
        }
    ),
    "karpathy": dumps(
        {"images": [{"filename": n, "sentences": [{"raw": c} for c in cs]} for n, cs in EXPECTED]}
    ),
    "json": dumps([{"image": name, "caption": caption} for name, caption in ROWS]),
    "jsonl": "\n".join(dumps({"file_name": name, "text": caption}) for name, caption in ROWS),
    "flickr": lines("{name}#0\t{caption}"),
    "csv": CSV,
    "tsv": lines("{name}\t{caption}", "image\tcaption"),
}
SAME_AS_CLEAN = {
    "semicolons": lines("{name};{caption}", "image;caption"),
    "sep line": "sep=:\n" + lines("{name}:{caption}", "image:caption"),
    "title": "My captions, v2\n,\n" + CSV,
    "empty rows": CSV.replace("\n", "\n\n,\n"),
    "empty columns": CSV.replace("\n", ",,\n"),
    "synonyms in another order": lines("{caption},{name}", " Description ,File Name", QUOTED),
    "weaker synonyms beside": lines("7,{name},x,{caption}", "id,image,title,caption", QUOTED),
    "pandas index": lines("0,{name},{caption}", ",image,caption", QUOTED),
    "spaces after commas": lines("{name}, {caption}", "image, caption", QUOTED),
    "unquoted comma": lines("{name},{caption}", "image,caption"),
    "quotes not doubled": lines('"{name}","{caption}"', "image,caption"),
    "line break in quotes": CSV.replace("Two dogs", '"Two\ndogs"'),
    "backslashes": CSV.replace("pics/", ".\\pics\\"),
    "decomposed accents": CSV.replace("é", "e\u0301"),
    "files joined": CSV.replace("b.jpg", "\ufeffimage,caption\nb.jpg"),
    "doubled returns": CSV.replace("\n", "\r\r\n"),
    "mixed line endings": CSV.replace("dogs\n", "dogs\r"),
    "no header": lines("{name},{caption}", first=QUOTED),
    "no header, caption first": lines("{caption}\t{name}"),
    "header in German": lines("{name};{caption}", "Bild;Beschreibung"),
    "kaggle flickr30k": lines("{name}| 0| {caption}", "image_name| comment_number| comment"),
    "kaggle's broken row": lines(
        "{name}| 4| {caption}", "image_name| comment_number| comment"
    ).replace("| Two", "   Two"),
    "a column for each caption": (
        f"image,caption_1,caption_2\npics/é.jpg,{QUOTED},{SECOND}\nb.jpg,{THIRD},\n"
    ),
    "lists in cells": "filename\traw\n" + "".join(f"{n}\t{list(c)}\n" for n, c in EXPECTED),
    "token file with spaces": lines("{name}#1  {caption}"),
    "token file from a spreadsheet": lines("{name}#1\t{caption}", first=QUOTED),
    "records with lists": "\n".join(dumps({"image": n, "captions": c}) for n, c in EXPECTED),
    "mapping": dumps(dict(EXPECTED)),
}


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", newline=""):
        path = tmp_path / "captions.txt"
        path.write_text(text, encoding=encoding, newline=newline)
        return read_captions(path)

    return read


def contents(file):
    return [(image.name, image.captions) for image in file.images]


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")],
)
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_told_by_content(read, name, encoding, newline):
    file = read(FORMATS[name], encoding, newline)
    assert (file.format, contents(file)) == (name, EXPECTED)


@pytest.mark.parametrize("name", SAME_AS_CLEAN)
def test_files_as_people_save_them(read, name):
    assert contents(read(SAME_AS_CLEAN[name])) == EXPECTED


@pytest.mark.parametrize("separator", "\r\v\f\x85\u2028\u2029")
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_line_break_inside_a_caption_moves_nothing(read, name, newline, separator):
    text = FORMATS[name].replace("Two dogs", f"Two{separator}dogs")
    assert contents(read(text, newline=newline)) == EXPECTED


def test_several_returns_in_the_first_caption_move_nothing(read):
    text = "a.jpg#0\tone\rtwo\rthree\rfour\nb.jpg#0\tfive\n"
    assert contents(read(text)) == [("a.jpg", ("one two three four",)), ("b.jpg", ("five",))]


def test_quotes_in_a_tsv_swallow_no_rows(read):
    text = 'image\tcaption\na.jpg\t"Stop\nb.jpg\tA 12"\nc.jpg\t"Go" sign\n'
    assert [image.captions for image in read(text).images] == [
        ('"Stop',),
        ('A 12"',),
        ('"Go" sign',),
    ]


def test_other_scripts_keep_their_letters(read):
    assert contents(read("image,caption\n狗.jpg,Собака ಓಡುತ್ತಿದೆ\n")) == [
        ("狗.jpg", ("Собака ಓಡುತ್ತಿದೆ",))
    ]


def test_karpathy_ids_folders_and_restval(read):
    image = {"filepath": "val2014", "filename": "a.jpg", "cocoid": 9, "imgid": 0}
    image |= {"split": "restval", "sentences": [{"tokens": ["a", "dog"]}]}
    assert read(dumps({"images": [image]})).images == [
        CaptionedImage("val2014/a.jpg", 9, "train", ("a dog",))
    ]


def test_ids_as_strings_are_the_same_ids(read):
    annotations = [{"image_id": key, "caption": "x"} for key in (7, "7", 7.0)]
    document = {"images": [{"id": "7"}], "annotations": annotations}
    assert read(dumps(document)).images == [CaptionedImage("7", 7, None, ("x",) * 3)]


def test_a_table_with_ids_names_and_splits(read):
    text = "image_id,file_name,Split,caption\n3,a.jpg,Validation,x\n3,a.jpg,,y\n"
    assert read(text).images == [CaptionedImage("a.jpg", 3, "val", ("x", "y"))]


def test_the_test_servers_images_have_no_captions(read):
    file = read(dumps({"info": {}, "images": [{"id": 1, "file_name": "a.jpg"}]}))
    assert file.images == [CaptionedImage("a.jpg", 1, None, ())]


def test_what_is_left_out_is_reported(read, caplog):
    annotations = [{"image_id": 1, "caption": " "}, {"image_id": 2, "caption": "x"}]
    assert contents(read(dumps({"images": [{"id": 1}], "annotations": annotations}))) == [("1", ())]
    assert "1 empty caption(s)" in caplog.text
    assert "does not list, the first for id 2" in caplog.text


def test_flickr8k_lists_beside_the_file_give_the_splits(read, tmp_path):
    (tmp_path / "Flickr_8k.devImages.txt").write_text("é.jpg\r\n\r\n", encoding="utf-16")
    assert [image.split for image in read(CSV).images] == ["val", None]
    (tmp_path / "Flickr_8k.testImages.txt").write_text("é.jpg", encoding="utf-8")
    with pytest.raises(CaptionerError, match=r"line 1: é.jpg is also in the list of val"):
        read(CSV)
    (tmp_path / "Flickr_8k.testImages.txt").write_text("a.jpg\nnan\n")
    with pytest.raises(CaptionerError, match=r"testImages\.txt, line 2: the image's name is 'nan'"):
        read(CSV)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "is empty"),
        ("image,caption\n", "holds no images"),
        ("just some words\n", "found no header"),
        ("image,split\na.jpg,train\n", "line 1: no column is clearly the caption"),
        ("a.jpg,A dog,train\n", "line 1: 3 cells where 2"),
        ("image,caption,split\na.jpg,A dog, a cat,train\n", "line 2: 4 cells where 3"),
        ("image,caption\na.jpg,x\nb.jpg\n", r"line 3: 1 cell\(s\) where 2"),
        ("image,caption\n,A dog\n", "line 2: a caption without an image"),
        ('image,caption\na.jpg,"A dog\nb.jpg,A cat"\n', "line 2: a quote opens"),
        ("image,comment,description\na.jpg,A b,C d\n", "caption: 'comment' .* 'description'"),
        ("image,caption,split\na.jpg,x,spare\n", "line 2: unknown split 'spare'"),
        ("image,caption,split\na.jpg,x,val\na.jpg,y,test\n", "line 3: a.jpg is in both"),
        ("a.jpg#0\tx\nstray words\n", "line 2: 1 cell"),
        ('{"images": [{"id": 1}', "line 1, column 22: not valid JSON .it ends too early"),
        ('{"image": "a", "text": "x"}\n{"image": "b",, }', "line 2, column 15: not valid JSON"),
        ('[{"image": "a.jpg", "caption": 3}]', "entry 1: expected a caption as text"),
        ('[{"picture": "a.jpg"}]', "entry 1: no column is clearly the caption"),
        ('{"name": "x", "version": "y"}', "found the keys"),
        ('{"images": [{"file_name": "a"}]}', "image 1: it has no 'id'"),
        ('{"images": [{"id": 1}, {"id": 1, "file_name": "b"}]}', "image 2: the id 1 is given"),
        ('{"annotations": [{"image_id": 1, "category_id": 2}]}', r"captions_\*\.json"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_faults_name_the_file_the_place_and_the_cause(read, text, message):
    with pytest.raises(CaptionerError, match=rf"captions\.txt.*{message}"):
        read(text)


@pytest.mark.parametrize("name", FORMATS)
def test_caption_length_is_limited(read, name):
    longest = "x" * MAX_CAPTION_CHARACTERS
    assert read(FORMATS[name].replace(THIRD, longest)).images[1].captions == (longest,)
    with pytest.raises(CaptionerError, match="20,001 characters; the limit is 20,000"):
        read(FORMATS[name].replace(THIRD, longest + "x"))


def test_flickr8k(shared_data):
    path = shared_data / "flickr8k" / "Flickr8k.token.txt"
    images = read_captions(path).images
    assert Counter(i.split for i in images) == {"train": 6000, "val": 1000, "test": 1000, None: 92}
    assert [caption for image in images for caption in image.captions] == [
        " ".join(line.split()[1:]) for line in path.read_text().splitlines()
    ]
