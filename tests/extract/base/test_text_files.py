import json

import pytest

from extract.base.errors import CaptionerError
from extract.base.text_files import MAX_JSON_DEPTH, parse_json, read_text


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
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
        (b"a\nb\x81\x8d", "line 2: not all UTF-8"),
        ("café\n".encode() + "café".encode("cp1252"), "line 2: not all UTF-8"),
        ("ab".encode("utf-16")[:-1], "line 1: not all UTF-8"),
        (None, "No such file"),
    ],
)
def test_unreadable_files(tmp_path, content, message):
    if content:
        (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(CaptionerError, match=rf"a\.txt.*{message}"):
        read_text(tmp_path / "a.txt")


def test_nesting_is_limited(tmp_path):
    assert parse_json("[" * MAX_JSON_DEPTH + "]" * MAX_JSON_DEPTH, tmp_path)
    for text in ("[" * (MAX_JSON_DEPTH + 1) + "]" * (MAX_JSON_DEPTH + 1), '{"a":' * 100_000):
        with pytest.raises(CaptionerError, match="nested more than 100"):
            parse_json(text, tmp_path)


def test_brackets_in_strings_are_not_nesting(tmp_path):
    value = ["\\", '"' + "[" * 500, "", "{" * 500]
    assert parse_json(json.dumps(value), tmp_path) == value


@pytest.mark.parametrize("text", ["é", "Ã©", "€€€ ~~ §§ ¶¶", "狗", "🐕🐕", "a\x01\x02é", "„Fuß“"])
def test_valid_utf8_is_never_taken_for_anything_else(tmp_path, text):
    (tmp_path / "a.txt").write_bytes(text.encode())
    assert read_text(tmp_path / "a.txt") == text


@pytest.mark.parametrize("text", ["é", "àéîõüÿ", "„Fuß“", "€€€ §§ ¶¶", "coding: utf-8 é"])
def test_short_windows_text_is_never_taken_for_anything_else(tmp_path, text):
    (tmp_path / "a.txt").write_bytes(text.encode("cp1252"))
    assert read_text(tmp_path / "a.txt") == text
