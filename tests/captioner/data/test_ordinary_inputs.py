"""Files that other programs write: shops, cameras' tools, chat models and downloaders."""

import csv
import json

import pytest
from click.testing import CliRunner

from captioner import read_captions, score_results
from extract.base.errors import CaptionerError
from extract.base.safe_text import spreadsheet_text
from pipelines.commands import inspect, score
from tests.support.caption_sources import write_folder, write_parquet, write_tar

DOG, CAT = "A big dog runs", "A cat, fast asleep"


def contents(path, **columns):
    return [(image.name, *image.captions) for image in read_captions(path, **columns).images]


@pytest.fixture
def table(tmp_path):
    def table(*rows, name="a.csv", delimiter=","):
        with (tmp_path / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=delimiter).writerows(rows)
        return tmp_path / name

    return table


def test_every_shared_caption_file(shared_data):
    root = shared_data / "ordinary-inputs"
    for name, case in json.loads((root / "expected.json").read_text()).items():
        arguments = [str(root / name / case["file"]), "--list", *case.get("args", [])]
        rows = [
            *map(json.loads, CliRunner().invoke(inspect.command, arguments).stdout.splitlines())
        ]
        captions = [row["caption"] for row in rows]
        assert (len({row["image"] for row in rows}), len(rows)) == (
            case["images"],
            case["captions"],
        )
        assert rows[0].items() >= case["first"].items(), name
        assert captions == case.get("all", captions)


@pytest.mark.parametrize(
    "arguments",
    [
        "url-query/results.csv --captions url-query/references.csv",
        "several-systems/table.csv --captions several-systems/table.csv "
        "--caption-column original_caption --results-column tuned_caption",
    ],
)
def test_the_shared_results_files(shared_data, monkeypatch, arguments):
    monkeypatch.chdir(shared_data / "ordinary-inputs")
    scores = json.loads(CliRunner().invoke(score.command, [*arguments.split(), "--json"]).stdout)
    assert (scores["images"], scores["Bleu_1"]) == (3, pytest.approx(1))


@pytest.mark.parametrize(
    ("heading", "separator"),
    [
        ("caption", " | "),
        ("text", "|||"),
        ("caption", " <sep> "),
        ("caption", " [SEP] "),
        ("caption", " ### "),
        ("caption", " // "),
        ("caption", "\t"),
        ("captions", "|"),
        ("captions", " / "),
        ("captions", "</s>"),
        ("references", "; "),
        ("gt_captions", "\n"),
    ],
)
def test_references_that_share_a_cell(table, heading, separator):
    both = f"{DOG}{separator}{CAT}"
    path = table(["image", heading], ["a.jpg", both], ["b.jpg", both], ["c.jpg", DOG])
    assert contents(path) == [("a.jpg", DOG, CAT), ("b.jpg", DOG, CAT), ("c.jpg", DOG)]


@pytest.mark.parametrize(
    "cell",
    [
        f"1. {DOG}\n2. {CAT}",
        f"- {DOG}\n- {CAT}",
        str((DOG, CAT)),
        f'{{"{DOG}","{CAT}"}}',
        f'c("{DOG}", "{CAT}")',
    ],
)
def test_lists_as_people_and_other_languages_print_them(table, cell):
    assert contents(table(["image", "captions"], ["a.jpg", cell])) == [("a.jpg", DOG, CAT)]


@pytest.mark.parametrize("text", [DOG, "A dog's café", 'A dog\'s "bone"'])
def test_bytes_as_python_prints_them(table, text):
    rows = ["a.jpg", str(text.encode())], ["b.jpg", str([text.encode(), CAT.encode()])]
    assert contents(table(["image", "caption"], *rows)) == [("a.jpg", text), ("b.jpg", text, CAT)]


@pytest.mark.parametrize("output", [[{"generated_text": DOG}], {"<CAPTION>": DOG}])
def test_a_pipelines_output_as_python_prints_it(table, output):
    assert contents(table(["image", "caption"], ["a.jpg", output])) == [("a.jpg", DOG)]


@pytest.mark.parametrize("column", ["caption", "Was", "2"])
def test_a_cell_can_be_kept_whole(table, column):
    path = table(["image", column if column != "2" else "text"], ["a.jpg", f"{DOG} | {CAT}"])
    assert contents(path, caption_column=column) == [("a.jpg", DOG, CAT)]
    assert contents(path, caption_column=f"{column}.whole") == [("a.jpg", f"{DOG} | {CAT}")]


def test_markdown_around_a_table(tmp_path):
    fenced, ruled = (
        f"```csv\nimage,caption\na.jpg,{DOG}\n```",
        f"|image|text|\n|---|---|\n|a.jpg|{DOG}|",
    )
    for text in (fenced, ruled):
        assert contents(write_folder(tmp_path, {"a.md": text}) / "a.md") == [("a.jpg", DOG)]


def test_splits_under_any_heading_or_in_a_longer_name(table, tmp_path):
    def splits(path):
        return [image.split for image in read_captions(path).images]

    for second, expected in (("Test", ["train", "test"]), ("bus", [None, None])):
        rows = ["a.jpg", DOG, "train"], ["b.jpg", CAT, second]
        assert splits(table(["image", "caption", "phase"], *rows)) == expected
    for form in ("{}set", "{}Images"):
        files = {
            f"{form.format(s)}/a.{end}": DOG for s in ("test", "train") for end in ("jpg", "txt")
        }
        assert splits(write_folder(tmp_path / form, files)) == ["test", "train"]


@pytest.mark.parametrize(
    "caption",
    [
        *(f"{DOG} | Acme", f"{DOG}; {CAT}", f"{DOG} / {CAT}", "I <3 a <unk>", "a < b > c"),
        *("R&D, an <img> tag", "1. Mai in Berlin", "A user: the shop's assistant", '("Stop") sign'),
    ],
)
def test_captions_that_stay_as_they_are(table, caption):
    assert contents(table(["image", "caption"], ["a.jpg", caption])) == [("a.jpg", caption)]


@pytest.mark.parametrize(
    "caption",
    [
        "Tom's dog runs<|im_end|>\n<|endoftext|>",
        "<pad> Tom's dog runs</s><pad><pad>",
        "[CLS] Tom's dog runs [SEP] [PAD] [PAD]",
        "<bos>Tom's dog runs<end_of_turn><eos>",
        "<|im_start|>user\nWhat is it?<|im_end|>\n<|im_start|>assistant\nTom's dog runs<|im_end|>",
        '<style>p {}</style><p class="a"><b>Tom</b>&#39;s&nbsp;dog</p><ul><li>runs</li></ul>',
        "Tom's dog<br/>runs",
        "[INST] <image>\nWhat is it? [/INST] Tom's dog runs</s>",
        "USER: <image>\nWhat is it? ASSISTANT: Tom's dog runs",
        "system\nBe brief.\nuser\nWhat is it?\nassistant\nTom's dog runs",
        "<|user|>What is it?<|end|><|assistant|>Tom's dog runs<|end|>",
        "<think>A dog?</think>Tom's dog runs<｜end▁of▁sentence｜>",
        "[BOS] Tom's dog runs<EOS_TOKEN>",
        "Tom&#39;s dog&nbsp;runs",
        "&lt;p&gt;Tom's dog runs&lt;/p&gt;",
        '<meta charset="utf-8">Tom\'s dog<!-- a > b --><script>go()</script>_x000D_\nruns',
    ],
)
def test_special_tokens_and_html_are_no_words(table, tmp_path, caption):
    coco = {"images": [{"id": 1}], "annotations": [{"image_id": 1, "caption": caption}]}
    write_folder(tmp_path, {"coco.json": json.dumps(coco)})
    for path in (table(["id", "caption"], [1, caption]), tmp_path / "coco.json"):
        assert contents(path) == [("1", "Tom's dog runs")]


@pytest.mark.parametrize(
    ("heading", "cell"), [("SourceFile", "./{}/a.jpg"), ("Wo", "{}\\a.jpg"), ("Directory", "{}")]
)
def test_folders_tell_namesakes_apart(table, heading, cell):
    rows = [["a.jpg", cell.format(folder), text] for folder, text in (("x", DOG), ("y", CAT))]
    path = table(["FileName", heading, "Description"], *rows)
    assert contents(path) == [("x/a.jpg", DOG), ("y/a.jpg", CAT)]


def test_rows_with_neither_image_nor_caption_are_counted(table, caplog):
    path = table(["size", "image", "caption"], ["S", "a.jpg", DOG], ["M", "", ""], ["L", "", ""])
    assert contents(path) == [("a.jpg", DOG)]
    assert "left out 2 row(s)" in caplog.text


def test_naming_the_image_column_settles_a_caption_without_an_image(table, caplog):
    path = table(["image", "caption"], ["a.jpg", DOG], ["", CAT])
    with pytest.raises(CaptionerError, match=r"line 3: .*with --image-column"):
        contents(path)
    assert contents(path, image_column="image") == [("a.jpg", DOG)]
    assert "left out 1 row(s) with a caption and no image" in caplog.text


def test_a_prompt_is_the_caption_only_where_there_is_no_other_text(table):
    assert contents(table(["image/key", "prompt"], ["ab", DOG])) == [("ab", DOG)]
    assert contents(table(["image", "prompt", "text"], ["a.jpg", DOG, CAT])) == [("a.jpg", CAT)]
    with pytest.raises(CaptionerError, match="choose with --caption-column"):
        contents(table(["image", "prompt", "response"], ["a.jpg", DOG, CAT]))


@pytest.mark.parametrize(
    ("between", "column", "whole"),
    [
        ("\r\n\r\n", None, True),
        ("\r\r\n", None, False),
        ("\r\n", None, False),
        ("\n", "txt.whole", True),
        ("\n\n", "txt.lines", False),
    ],
)
def test_a_sidecar_of_paragraphs_is_one_caption(tmp_path, between, column, whole):
    write_folder(tmp_path, {"a.jpg": "", "a.txt": f"\n{DOG}{between}{CAT}\n\n"})
    expected = [f"{DOG} {CAT}"] if whole else [DOG, CAT]
    assert contents(tmp_path, caption_column=column) == [("a.jpg", *expected)]


@pytest.mark.parametrize(
    ("image", "text"),
    [
        ("images/{}/1.jpg", "text/{}/1.txt"),
        ("{}/img/1.jpg", "{}/captions/1.jpg.txt"),
        ("jpg/{}.2.jpg", "text/class_1/{}.2.txt"),
        ("{}.image.jpg", "{}.caption.txt"),
    ],
)
@pytest.mark.parametrize("write", [write_folder, write_tar])
def test_sidecars_that_are_not_beside_their_images(tmp_path, write, image, text):
    files = {image.format(key): "" for key in "xy"} | {text.format("x"): DOG, text.format("y"): CAT}
    expected = [(image.format("x"), DOG), (image.format("y"), CAT)]
    assert contents(write(tmp_path / "set", files)) == expected


def test_options_choose_among_trees_and_among_a_samples_pictures(tmp_path):
    files = {"images/a.jpg": "", "masks/a.png": "", "text/a.txt": DOG, "labels/a.txt": "0 0.5 1"}
    with pytest.raises(CaptionerError, match="--image-column takes the ending"):
        contents(write_folder(tmp_path, files))
    with pytest.raises(CaptionerError, match=r"'text\.txt' could be the caption"):
        contents(tmp_path, image_column="jpg")
    found = contents(tmp_path, image_column="jpg", caption_column="text.txt")
    assert found == [("images/a.jpg", DOG)]


def test_a_shard_whose_downloads_all_failed(tmp_path, caplog):
    write_tar(tmp_path / "tars/0.tar", {})
    write_tar(tmp_path / "tars/1.tar", {"a.jpg": "", "a.txt": DOG})
    assert contents(tmp_path / "tars") == [("1.tar/a.jpg", DOG)]
    assert "found nothing in 1 shard(s), such as 0.tar" in caplog.text

    write_parquet(tmp_path / "1.parquet", [{"url": "http://x.org/1", "caption": DOG, "jpg": b"1"}])
    arrow = pytest.importorskip("pyarrow.parquet")
    schema = arrow.read_schema(tmp_path / "1.parquet")
    failed = schema.empty_table().from_pylist([{"url": "http://x.org/0", "caption": CAT}], schema)
    arrow.write_table(failed, tmp_path / "0.parquet")
    for tar in (tmp_path / "tars").iterdir():
        tar.unlink()
    assert [caption for _, caption in contents(tmp_path)] == [DOG]
    assert "left out 1 row(s) that hold no picture" in caplog.text


@pytest.mark.parametrize("address", ["https://x.org/p/a%20b.jpg?v=1#top", "a b.jpg?w=2/3"])
def test_an_address_matches_its_download_either_way(table, address):
    named = table(["image", "caption"], ["a b.jpg", DOG], name="b.csv")
    addressed = table(["image", "caption"], [address, DOG])
    for pair in ((named, addressed), (addressed, named)):
        assert score_results(*pair, metrics=["rouge"]).scores.overall == {"ROUGE_L": 1}


def test_one_systems_column_among_several(table):
    path = table(["id", "old_caption", "new_caption", "reference"], [1, CAT, DOG, DOG])
    options = {"metrics": ["rouge"], "caption_column": "reference"}
    with pytest.raises(CaptionerError, match="choose with --results-column"):
        score_results(path, path, **options)
    assert score_results(path, path, results_column="new_caption", **options).captions == {1: DOG}
    path.write_text(json.dumps([{"image_id": 1, "caption": CAT, "new": DOG, "reference": DOG}]))
    assert score_results(path, path, results_column="new", **options).captions == {1: DOG}


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize("text", ["=1+1", "-5 degrees", "'@home", "'tis so", "''", '"=A1"'])
def test_text_comes_back_from_a_guarded_table(table, delimiter, text):
    row = [spreadsheet_text("-a.jpg"), spreadsheet_text(text)]
    path = table(["image", "caption"], row, delimiter=delimiter)
    assert contents(path) == [("-a.jpg", text)]
    assert score_results(path, path, metrics=["rouge"]).captions == {"-a.jpg": text}
