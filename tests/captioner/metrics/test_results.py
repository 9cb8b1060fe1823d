import json
from pathlib import Path

import pytest
from pycocotools.coco import COCO

from captioner.data.caption_files import CaptionedImage, CaptionFile
from captioner.metrics import results
from captioner.metrics.results import match_results, write_results
from extract.base.errors import CaptionerError


def read_results(path):
    return {image.image_id: image.captions[0] for image in results.read_results(path, None, [])}


def test_results_load_in_pycocotools_against_images_without_references(tmp_path):
    images = tmp_path / "image_info_test.json"
    images.write_text(json.dumps({"info": {}, "images": [{"id": 7}, {"id": 9}]}))
    captions = {7: 'a "café"', 9: ""}
    write_results(tmp_path / "results.json", captions)
    loaded = COCO(str(images)).loadRes(str(tmp_path / "results.json"))
    assert {a["image_id"]: a["caption"] for a in loaded.anns.values()} == captions
    assert read_results(tmp_path / "results.json") == captions


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ([], "holds no images"),
        ({"a": 1}, "expected records with an image and a caption"),
        ([{"image_id": 1}], "entry 1: no column is clearly the caption"),
        ([{"image_id": 1, "caption": 3}], "entry 1: expected a caption as text"),
        ([{"image_id": 1, "caption": None}], "entry 1: the result for 1 has no caption"),
        ([{"image": "a.jpg", "caption": ["x", "y"]}], "duplicate captions"),
        ([{"image": "a.jpg", "reference": "A dog"}], "no column is clearly the caption"),
        ([{"image_id": None, "caption": "x"}], "entry 1: a caption without an image"),
        (
            [{"image_id": i, "caption": "x"} for i in (1, 2, "1")],
            r"duplicate .* 1 image\(s\) \(1\)",
        ),
    ],
)
def test_faulty_results(tmp_path, document, message):
    (tmp_path / "results.json").write_text(json.dumps(document))
    with pytest.raises(CaptionerError, match=message):
        read_results(tmp_path / "results.json")


@pytest.mark.parametrize(
    "text",
    [
        'image,caption,logprob\n"a.jpg","\'-5 degrees",-1.5\n"b.jpg","",-2.0\n',
        "a.jpg\t-5 degrees\nb.jpg\t\n",
        '{"image": "a.jpg", "caption": "-5 degrees", "candidates": [{"caption": "x y"}]}\n'
        '{"image": "b.jpg", "caption": "", "candidates": [{"caption": "x y"}]}\n',
        '{"a.jpg": ["<start> -5 degrees <end>"], "b.jpg": [""]}',
        "image,caption,prediction\na.jpg,A cold day,-5 degrees\nb.jpg,A dog,\n",
        '{"image_id": "a.jpg", "caption": "A cold day", "prediction": "-5 degrees"}\n'
        '{"image_id": "b.jpg", "caption": "A dog", "prediction": ""}\n',
        "image,reference,text\na.jpg,A cold day,-5 degrees\nb.jpg,A dog,\n",
        '[{"image_id": "a.jpg", "caption": "-5 degrees", "captions": ["A cold day"], "split": "?"},'
        '{"image_id": "b.jpg", "caption": ""}]',
    ],
)
def test_results_in_any_shape_with_one_caption_an_image(tmp_path, text):
    (tmp_path / "results").write_text(text)
    assert read_results(tmp_path / "results") == {"a.jpg": "-5 degrees", "b.jpg": ""}


IMAGES = [
    CaptionedImage(name, image_id, None, ())
    for name, image_id in [("val/5.jpg", 1), ("a/x.jpg", "a/x.jpg"), ("b/x.jpg", "b/x.jpg")]
] + [CaptionedImage("77.jpg", "77.jpg", None, ())]
SOURCE = CaptionFile(Path("references.csv"), "csv", IMAGES)


def test_results_may_name_their_images_but_an_id_is_never_taken_for_a_name(tmp_path):
    assert match_results({"5.jpg": "p", 77: "q"}, SOURCE, tmp_path) == {1: "p", "77.jpg": "q"}
    with pytest.raises(CaptionerError, match="1 extra image id"):
        match_results({5: "r"}, SOURCE, tmp_path)


@pytest.mark.parametrize(
    ("results", "message"), [({"x": ""}, "could be any of"), ({1: "", "5.jpg": ""}, "duplicate")]
)
def test_unclear_matches(tmp_path, results, message):
    with pytest.raises(CaptionerError, match=message):
        match_results(results, SOURCE, tmp_path)
