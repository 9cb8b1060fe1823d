import gzip
import zipfile

import numpy as np
import pytest

from captioner.data.glove import read_glove
from extract.base.errors import CaptionerError

TEXT = "the 0.5 -1\nat name@domain.com 9 9\n. . . 9 9\nat 1 2\ncafé 3 4e0\n7 5 6\ncat 0 0\n"
EXPECTED = {"the": [0.5, -1], "at": [1, 2], "café": [3, 4], "7": [5, 6]}


def read(path, words=(*EXPECTED, "absent", ".")):
    vectors = read_glove(path, words)
    assert all(vector.dtype == np.float32 for vector in vectors.values())
    return {word: vector.tolist() for word, vector in vectors.items()}


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        b"\xff\xe9 1 1\n".join([b"a 1 1\n", TEXT.encode()]),
        TEXT.replace("\n", " \r\n\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("é", "e\u0301").encode(),
        f"7 2\n{TEXT}".encode(),
        f"new york 9 9\n{TEXT}".encode(),
        gzip.compress(TEXT.encode(), mtime=0),
    ],
    ids="plain bom utf16 stray-bytes padded cr nfd word2vec spaces-first gzip".split(),  # noqa: SIM905
)
def test_files_as_people_have_them(tmp_path, content):
    (tmp_path / "vectors").write_bytes(content)
    assert read(tmp_path / "vectors") == EXPECTED


def test_a_zip_of_several_sizes(tmp_path):
    path = tmp_path / "glove.zip"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("glove.50d.txt", "the 1\n")
        archive.writestr("glove.300d.txt", TEXT)
    assert read(path) == EXPECTED
    assert read(path / "glove.50d.txt") == {"the": [1]}
    with pytest.raises(CaptionerError, match=r"name one of glove\.50d\.txt, glove\.300d\.txt"):
        read(path / "other.txt")


def test_a_capitalised_word_stands_in_only_for_a_missing_one(tmp_path):
    (tmp_path / "v").write_text("The 1\nthe 2\nParis 3\nPARIS 4\n")
    assert read(tmp_path / "v", ["the", "paris"]) == {"the": [2], "paris": [3]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no word vectors"),
        (b"image,caption\n", "line 1: expected a word and its numbers"),
        (b"a 1 2\nthe 1\n", "line 2: expected a word and 2 numbers"),
        (b"a 1 2\nthe 1 2 3\n", "line 2: expected a word and 2 numbers"),
        (b"a 1 2\nthe 1 x\n", "line 2: expected a word and 2 numbers"),
        (b"the 1 1e99\n", "line 1: the vector of 'the' is not finite"),
        (gzip.compress(TEXT.encode(), mtime=0)[:-12], "cut short"),
        (b"PK\x03\x04cut", "cut short"),
    ],
)
def test_faults(tmp_path, content, message):
    (tmp_path / "vectors").write_bytes(content)
    with pytest.raises(CaptionerError, match=f"vectors.*{message}"):
        read(tmp_path / "vectors")


def test_real_vectors(shared_data):
    path = shared_data / "glove" / "glove.6B.300d.slice.txt"
    rows = {line.split()[0]: line.split()[1:] for line in path.read_text("utf-8").splitlines()}
    vectors = read_glove(path, rows)
    assert np.array_equal(list(vectors.values()), np.array(list(rows.values()), np.float32))
