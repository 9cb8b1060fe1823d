"""Sentences without images, in any form, and never those of a held-out image."""

import json

import pytest

from captioner.data.caption_files import CaptionedImage, Columns
from captioner.data.unpaired import read_unpaired
from extract.base.errors import CaptionerError

DOG, CAT, SECRET = "A big dog", "A cat, asleep", "A zebra hides"
HELD_OUT = [CaptionedImage("pics/z9.jpg", 9, "test", (f"{SECRET}.",))]


@pytest.fixture
def read(tmp_path):
    def read(name, content, columns=None):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return read_unpaired(tmp_path / name, HELD_OUT, columns)

    return read


@pytest.mark.parametrize("name", ["text.txt", "text.csv", "text"])
@pytest.mark.parametrize(
    "content",
    [
        f'image,caption\na.jpg,{DOG}\nb.jpg,"{CAT}"\nc.jpg,{SECRET}\n',
        f"id, caption\n1, {DOG}\n2, {CAT}\n3, {SECRET}\n",
        f"Our photos\n\nBild;Was\na.jpg;{DOG}\nb.jpg;{CAT}\nc.jpg;{SECRET}\nd.jpg;{SECRET}",
        f"Captions\nid,caption\n1,{DOG}\n2,{CAT}\n3,{SECRET}\n",
        f"text;\n{DOG};\n{CAT};\n",
        f"1\t{DOG}\n2\t{CAT}\n3\t{SECRET}\n",
        f"1 {DOG}\n2 {CAT}\n3 {SECRET}\n",
        f"{DOG}\n{CAT}\n{SECRET}\n",
        f'text\n{DOG}\n"{CAT}"\n{SECRET}\n',
        f"sentence;year\n{DOG};1999\n{CAT};2000\n",
        f"text\tsplit\n{DOG}\ttrain\n{CAT}\ttrain\nA cow\teval\n",
        "\n".join(json.dumps({"text": text}) for text in (DOG, CAT, SECRET)),
        f"```csv\ntext\n{DOG}\n{CAT}\n```\n",
        f"| id | text |\n|---|---|\n| 1 | {DOG} |\n| 2 | {CAT} |\n",
        [DOG, CAT, SECRET],
        {"sentences": [DOG, CAT, SECRET]},
        {"data": [{"text": DOG}, {"text": CAT}]},
    ],
)
def test_the_form_is_told_by_content(read, name, content):
    assert read(name, content) == [(DOG,), (CAT,)]


@pytest.mark.parametrize("item", ["{}", "- {}", "12. {}", "1) {}", '"{}",'])
def test_a_list_as_a_chat_model_writes_it(read, item):
    lines = "\n".join(map(item.format, (DOG, CAT, SECRET) * 2))
    assert read("a.md", f"```\n# Pets\n{lines}\n---\nnan\n```") == [(DOG,), (CAT,)] * 2


@pytest.mark.parametrize("between", [" | ", "\t"])
def test_a_group_on_each_line(read, between):
    assert read("a.txt", f"{DOG}{between}{CAT}\n{DOG}{between}{SECRET}") == [(DOG, CAT)]


def test_one_record_and_one_quoted_column(read):
    assert read("a.jsonl", {"text": DOG}) == [(DOG,)]
    assert read("a.csv", f"Our report\n\ntext,year\n{DOG},1999\n") == [(DOG,)]
    assert read("a.csv", f'{DOG}\n"{CAT}"\n') == [(DOG,), (CAT,)]


@pytest.mark.parametrize(
    "lines",
    [
        ["2 dogs run", "3 cats sleep", "12-inch pizzas bake"],
        ["photo, dog, grass", "1girl, red hat, text"],
        ["red,green and blue", "black,white and grey"],
    ],
)
def test_sentences_that_look_like_rows_stay_whole(read, lines):
    assert read("text.txt", "\n".join(lines)) == [(line,) for line in lines]


@pytest.mark.parametrize(
    "group",
    [
        f"a.jpg\t{SECRET}\na.jpg\tStripes\na.jpg\tGrass\n",
        "z9.jpg\tAnother caption of that picture\n",
        f"a.jpg\tIt is noon. {SECRET}!\n",
    ],
)
def test_a_group_with_anything_held_out_is_left_out_whole(read, group):
    assert read("text.txt", f"{group}b.jpg\t{DOG}\n") == [(DOG,)]


@pytest.mark.parametrize(
    "line", ["1042 {}", "Caption: {}", "z9.jpg,{},test", 'He wrote "{}" on it', "x\t{}\ty"]
)
def test_a_held_out_caption_inside_a_line(read, line):
    for secret in (SECRET, SECRET.replace(" ", ", ", 1)):
        assert read("text.txt", f"{DOG}\n{CAT}\n{line.format(secret)}\n") == [(DOG,), (CAT,)]


def test_the_caption_files_column_is_taken_where_there_is_one(read):
    table, columns = f"caption_en;caption_de\n{DOG};Ein Hund\n", Columns(caption="caption_en")
    with pytest.raises(CaptionerError, match=r"choose with .*--caption-column"):
        read("a.csv", table)
    for content in (table, f"text\n{DOG}", DOG, [DOG]):
        assert read("a.csv", content, columns) == [(DOG,)]
