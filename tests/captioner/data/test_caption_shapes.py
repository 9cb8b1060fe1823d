"""The shapes of public data sets, and the choice of columns within them."""

import json
import logging
from collections import Counter

import pytest

from captioner.data.caption_files.reader import read_captions
from extract.base.errors import CaptionerError

DOG, CAT, COW = "A big dog", "A cat, asleep", "A brown cow"
FILES = [("a1.jpg", (DOG, CAT)), ("b2.jpg", (COW,))]
STEMS = [("a1", (DOG, CAT)), ("b2", (COW,))]
URLS = [("https://x.org/get/1?w=2", (DOG, CAT)), ("https://x.org/b.jpg", (COW,))]


def lines(template, images=FILES, header=None):
    rows = [template.format(n=n, c=c) for n, captions in images for c in captions]
    return "\n".join([header, *rows] if header else rows) + "\n"


def records(make, images=FILES):
    return [make(n, c) for n, captions in images for c in captions]


def turns(caption):
    return [{"from": "Ann", "value": "<image>\nSay what it is."}, {"from": "gpt", "value": caption}]


def task(number, name, captions):
    done = [{"result": [{"value": {"text": [c]}, "type": "textarea"}]} for c in captions]
    done.append({"result": [{"value": {"text": ["Never mind"]}}], "was_cancelled": True})
    return {"id": number, "annotations": done, "drafts": [], "data": {"captioning": name}}


SHAPES = {
    "colons": (lines("{n}: {c}"), FILES),
    "dashes": (lines("{n} - {c}"), FILES),
    "file and space": (lines("{n} {c}"), FILES),
    "id and space": (lines("{n} {c}", STEMS), STEMS),
    "id and tab": (lines("{n}\t {c}", STEMS), STEMS),
    "id last": (lines("{c}\t{n}", STEMS), STEMS),
    "no-break spaces": (lines("{n} {c}", STEMS).replace(" ", "\xa0"), STEMS),
    "word and tab": ("sun\tA big dog\nmoon\tA brown cow\n", [("sun", (DOG,)), ("moon", (COW,))]),
    "id under a German header": (lines("{n};{c}", STEMS, "Bild;Was es zeigt"), STEMS),
    "address without suffix": (lines("{c}\t{n}", URLS), URLS),
    "numbered stem": (lines("{n}#0\t{c}", STEMS), STEMS),
    "numbered stem under a title": (lines("{n}#0\t{c}", STEMS, "Our captions"), STEMS),
    "language tag": (lines("{n}#enc#0 {c}"), FILES),
    "markers": (lines("{n}\t<start> {c} <end>", header="image_id\tcaptions"), FILES),
    "Keras markers": (lines("{n} startseq {c} endseq", STEMS), STEMS),
    "NumPy lists": (f"filename,captions\na1.jpg,\"['{DOG}'\n '{CAT}']\"\nb2.jpg,['{COW}']", FILES),
    "caption number": (lines("{n};1;{c}", header="Image;Caption #;Text"), FILES),
    "language in heading": (lines("{n};{c};dog", header="image;caption_en;label"), FILES),
    "title beside": (lines("{n};My pet;{c}", header="image;title;English caption"), FILES),
    "image by content": (lines("7;{c};{n};x", header="annotator;caption;Foto;note"), FILES),
    "conversations": (records(lambda n, c: {"image": n, "conversations": turns(c)}), FILES),
    "tasks": ([task(k, n, cs) for k, (n, cs) in enumerate(FILES)], FILES),
    "task numbers": (records(lambda n, c: {"captioning": n, "id": len(c), "caption": c}), FILES),
    "address beside file": (
        records(lambda n, c: {"url": "http://x.org/9.jpg", "image_id": n, "caption": c}),
        FILES,
    ),
    "folder beside file": (
        records(lambda n, c: {"filepath": "pics", "filename": n, "caption": c}),
        [(f"pics/{name}", captions) for name, captions in FILES],
    ),
    "wrapped": (
        {
            "name": "Pets",
            "description": "Of ours",
            "data": records(lambda n, c: {"image_path": [n], "caption_str": c, "refs": [COW]}),
        },
        FILES,
    ),
    "captions within COCO's images": (
        {"licenses": [{"id": 1}], "images": [{"file_name": n, "captions": cs} for n, cs in FILES]},
        FILES,
    ),
    "objects by image": ({n: {"caption": list(cs), "tags": "a, b"} for n, cs in FILES}, FILES),
    "pandas columns": (
        {"image": {"0": "a1.jpg", "1": "b2.jpg"}, "caption": {"0": [DOG, CAT], "1": COW}},
        FILES,
    ),
    "pandas with images as index": ({"caption": {"a1.jpg": [DOG, CAT], "b2.jpg": COW}}, FILES),
    "pandas split": ({"columns": ["image", "text"], "data": records(lambda *row: row)}, FILES),
    "lists by column": ({"image": ["a1.jpg", "a1.jpg", "b2.jpg"], "text": [DOG, CAT, COW]}, FILES),
    "rejected annotations": (
        {
            "images": [{"id": n, "file_name": n} for n, _ in FILES],
            "annotations": [
                {"image_id": "a1.jpg", "caption": "Too dark", "is_precanned": True},
                {"image_id": "b2.jpg", "caption": "Nice", "is_rejected": True},
                *records(lambda n, c: {"image_id": n, "caption": c, "is_rejected": False}),
            ],
        },
        FILES,
    ),
    "rejected rows": (
        lines("{n};{c};False", header="image;caption;is_rejected") + "b2.jpg;Nice;True\n",
        FILES,
    ),
}


@pytest.fixture
def read(tmp_path):
    def read(content, **columns):
        path = tmp_path / "captions"
        path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
        return read_captions(path, **columns)

    return read


def contents(file):
    return [(image.name, image.captions) for image in file.images]


@pytest.mark.parametrize("name", SHAPES)
def test_shapes(read, name):
    content, expected = SHAPES[name]
    assert contents(read(content)) == expected


def test_every_shared_case(shared_data):
    cases = sorted((shared_data / "caption-files").glob("*/expected.json"))
    assert len(cases) >= 17
    for case in cases:
        expected = json.loads(case.read_text("utf-8"))
        images = read_captions(case.with_name(expected["file"])).images
        assert expected == expected | {
            "images": len(images),
            "captions": sum(len(image.captions) for image in images),
            "first": {"image": images[0].name, "caption": images[0].captions[0]},
        }
        assert Counter(i.split for i in images if i.split) == expected.get("splits", {}), case


def test_lists_by_split(read):
    rows = [{"id": f"s{n}", "report": DOG, "image_path": [f"s{n}/0.png"]} for n in range(3)]
    images = read({"train": rows[:2], "val": [], "test": rows[2:]}).images
    assert [(image.name, image.split) for image in images] == [
        ("s0/0.png", "train"),
        ("s1/0.png", "train"),
        ("s2/0.png", "test"),
    ]


@pytest.mark.parametrize(
    ("record", "name"),
    [
        ({"id": 42, "coco_url": "http://x.org/000000000042.jpg"}, "42"),
        ({"image_id": 42, "url": "http://x.org/a.jpg"}, "http://x.org/a.jpg"),
        ({"id": "abc", "source": "http://x.org/a.jpg"}, "abc"),
        ({"path": "pics/a", "file_name": "a.jpg"}, "pics/a"),
    ],
)
def test_a_sound_name_stays_the_name_since_splits_are_drawn_from_it(read, record, name):
    assert contents(read([record | {"caption": DOG}])) == [(name, (DOG,))]


COCO = {
    "images": [{"id": 1, "file_name": "a.jpg", "thumb": "t.jpg"}],
    "annotations": [{"image_id": 1, "caption": COW, "de": DOG}],
}
KARPATHY = {"images": [{"filename": "t.jpg", "sentences": [{"raw": COW, "de": DOG}]}]}
PAIR = {"image": "t.jpg", "caption": DOG}


@pytest.mark.parametrize(
    ("content", "image", "caption", "doubt"),
    [
        (f"image,caption_en,caption_de\nt.jpg,{COW},{DOG}", None, "caption_de", "'caption_en'"),
        (f"image,text,blip_caption\nt.jpg,{DOG},{COW}", None, "TEXT", "'text' .* 'blip_caption'"),
        (f"image,reference,Was\nt.jpg,R-1,{DOG}", None, "Was", f"'Was' .such as '{DOG}'"),
        (f"image,title,Was\nt.jpg,My pet,{DOG}", None, "Was", "'title' .* 'Was'"),
        (f"image,label,Was\nt.jpg,dog,{DOG}", None, "3", "no column is clearly the caption"),
        (f"image,caption,Was\nt.jpg,1,{DOG}", None, "Was", "no column is clearly the caption"),
        (f"left,right,caption\na.jpg,t.jpg,{DOG}", "right", None, "image: 'left' .* 'right'"),
        (f"7,t.jpg,x,{DOG}", "2", "4", "found no header"),
        (f"t.jpg,x,{DOG}", None, "3", "3 cells where 2"),
        ([{"image": "t.jpg", "caption": {"en": COW, "de": DOG}}], None, "caption.de", "caption.en"),
        ([{"images": ["a.jpg", "t.jpg"], "caption": DOG}], "images.1", None, "holds 2 values"),
        (
            [{"image": "t.jpg", "conversations": turns(DOG) + turns(COW)}],
            *(None, "conversations.1.value", "with 2 answers"),
        ),
        ({"old": [PAIR | {"caption": COW}], "new": [PAIR]}, None, "new.caption", "choose a list"),
        (COCO, "images.thumb", "de", None),
        (KARPATHY, None, "sentences.de", None),
    ],
)
def test_a_doubt_shows_the_candidates_and_an_option_settles_it(
    read, content, image, caption, doubt
):
    if doubt:
        with pytest.raises(CaptionerError, match=doubt):
            read(content)
    assert contents(read(content, image_column=image, caption_column=caption)) == [
        ("t.jpg", (DOG,))
    ]


@pytest.mark.parametrize("option", ["image_column", "caption_column"])
@pytest.mark.parametrize(
    "content",
    [lines("{n};{c}", header="image;caption"), lines("{n}#0\t{c}"), [PAIR], COCO, KARPATHY],
)
def test_a_column_that_is_not_there_is_never_ignored(read, content, option):
    with pytest.raises(CaptionerError, match="-column 'nope' is not among"):
        read(content, **{option: "nope"})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('image_id,caption\n1,"Big dog\n2,A cat\n3,A nail of 5"\n4,A cow', "line 2: a quote opens"),
        ('caption,id\n"Big dog,1\nA nail of 5",2\n', "line 2: a quote opens"),
        ('id,caption\ndog,"Big dog\nnail,A nail of 5"\n', "line 2: a quote opens"),
        ("image,caption,note\na.jpg,A dog,\nb.jpg,A cat, asleep,\n", "line 3: 4 cells where 3"),
        (
            "image,caption\nx.jpg,A b\ny.jpg,C d\na.jpg,A dogb.jpg,A cat\n",
            "line 4: 3 cells where 2",
        ),
        (
            "image,caption\na.jpg,A dog\nc.jpg,A cow\nA cat,b.jpg\n",
            "line 4: 'A cat' is no image's name",
        ),
        ("image,caption\nA dog,a.jpg\n", "no column is clearly the caption"),
        ("id,caption\n1.00027E+09,A dog\n", r"line 2: the id 1\.00027E\+09 has lost digits"),
        ([{"id": 1.2345678901234567e19, "caption": DOG}], "has lost digits"),
        ("image,caption\n#N/A,A dog\n", "line 2: the image's name is '#N/A'"),
        ("image,caption\na.jpg,['A b' 'C d' ... 'E f']\n", "line 2: a list .* cut short"),
        (
            '{\n"a.jpg": "A dog",\n"a.jpg": "A cat"\n}',
            "key 'a.jpg' twice, with 'A dog' and 'A cat'",
        ),
        ([PAIR | {"title": COW}, {"image": "b.jpg", "title": COW}], "entry 2: .* by 'title'"),
        ({"train": [PAIR], "extra": [PAIR]}, "unknown split 'extra'"),
        ("a1 A dog\nb2 A cat\nA cow\n", "line 3: 1 cell"),
        ("A dog,x,a.jpg\nb.jpg,A cat\n", "line 1: unlike the rows below"),
        ('"A dog\nruns"\ta.jpg\n', "line 1: unlike the rows below"),
        ("2 dogs play\nA cat sleeps\nA cow eats\n", "found no header"),
    ],
)
def test_damage_is_refused(read, content, message):
    with pytest.raises(CaptionerError, match=f"captions.*{message}"):
        read(content)


def test_line_breaks_in_a_quoted_caption_are_no_rows(read):
    text = 'id,caption\n1,"A dog\nruns, fast"\n2,"Sale\nred,green"\n'
    assert contents(read(text)) == [("1", ("A dog runs, fast",)), ("2", ("Sale red,green",))]


def test_placeholders_are_no_captions(read, caplog):
    file = read("image,caption\na.jpg,#N/A\na.jpg,nan\na.jpg,NULL\na.jpg,[]\na.jpg,Nan sews\n")
    assert contents(file) == [("a.jpg", ("Nan sews",))]
    assert "3 placeholder(s) for a caption, the first '#N/A'" in caplog.text


def test_an_unquoted_comma_never_cuts_a_caption(read):
    assert contents(read("image,caption,,\na.jpg,A cat, asleep,\n")) == [("a.jpg", (CAT,))]
    assert contents(read("image,caption,,\na.jpg,A big dog,checked,\n")) == [("a.jpg", (DOG,))]
    with pytest.raises(CaptionerError, match="line 2: 4 cells where 3"):
        read("image,caption,note\na.jpg,A cat, asleep,\n")


def test_it_says_what_it_took(read, caplog):
    caplog.set_level(logging.INFO, "captioner")
    file = read(lines("{n};1;{c};val", header="Image;Caption #;Text;split"))
    assert file.columns == {"image": "Image", "caption": "Text", "split": "split"}
    assert caplog.messages[-1] == (
        f"{file.path}: read as csv, image from 'Image', caption from 'Text', split from 'split': "
        "3 captions of 2 images (2 val)"
    )


def test_cocos_quick_path_gives_what_records_give_in_the_same_order(read):
    texts = [
        DOG,
        " A dog\n",
        "A  dog",
        "A\x1fdog",
        "A cafe\u0301",
        "nan",
        "<s> A b",
        "A b </s>",
        COW,
    ]
    annotations = [{"image_id": 1, "id": n, "caption": text} for n, text in enumerate(texts)]
    [image] = read({"images": [{"id": 1}], "annotations": annotations}).images
    assert image.captions == (DOG, "A dog", "A dog", "A dog", "A café", "A b", "A b", COW)
    assert read(annotations).images == [image]
