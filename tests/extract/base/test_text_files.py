import random

import pytest

from extract.base.errors import CaptionerError
from extract.base.text_files import decode_bytes, parse_json, read_text


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_encodings_and_line_endings(tmp_path, encoding, newline):
    path = tmp_path / "a.txt"
    path.write_text("a “café”\nb\n", encoding=encoding, newline=newline)
    assert read_text(path) == "a “café”\nb\n"


def test_a_guessed_encoding_is_announced(tmp_path, caplog):
    (tmp_path / "a.txt").write_bytes(b"caf\xe9")
    read_text(tmp_path / "a.txt")
    assert "read as Windows-1252" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"PK\x03\x04\x14\x00\x00\x00\xff", "not a text file"),
        (b"a\nb\x81\x8d", "save text as UTF-8"),
        ("a\nСобака отдыхает".encode("cp1251"), "line 2: not all UTF-8"),
        ("a\n一只狗在草地上".encode("gbk"), "line 2: not all UTF-8"),
        ("café\n".encode() + "café".encode("cp1252"), "line 1: not all UTF-8"),
        ("ab".encode("utf-16")[:-1], "save text as UTF-8"),
        (None, "No such file"),
    ],
)
def test_unreadable_files(tmp_path, content, message):
    if content:
        (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(CaptionerError, match=rf"a\.txt.*{message}"):
        read_text(tmp_path / "a.txt")


def test_nesting_that_cannot_be_followed(tmp_path):
    with pytest.raises(CaptionerError, match="nested too deeply"):
        parse_json('{"a":' * 100_000, tmp_path)


@pytest.mark.parametrize("text", ["é", "Ã©", "€€€ ~~ §§ ¶¶", "狗", "🐕🐕", "a\x01\x02é", "„Fuß“"])
def test_valid_utf8_is_never_taken_for_anything_else(tmp_path, text):
    (tmp_path / "a.txt").write_bytes(text.encode())
    assert read_text(tmp_path / "a.txt") == text


@pytest.mark.parametrize("text", ["é", "àéîõüÿ", "„Fuß“", "€€€ §§ ¶¶", "coding: utf-8 é"])
def test_short_windows_text_is_never_taken_for_anything_else(tmp_path, text):
    (tmp_path / "a.txt").write_bytes(text.encode("cp1252"))
    assert read_text(tmp_path / "a.txt") == text


def test_random_text_comes_back(tmp_path):
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices("aé°€狗ÃЖ ,\n#", k=rng.randrange(9))) + rng.choice(
            ["", "coding: cp1252"]
        )
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
            assert decode_bytes(text.encode(encoding), tmp_path) == text
