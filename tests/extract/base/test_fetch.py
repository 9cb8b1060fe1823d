import hashlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from extract.base.errors import ExtractError
from extract.base.fetch import Splice, fetch
from extract.base.paths import cache_folder
from tests.support.file_server import file_server

BLOCK = 1 << 16
DATA = random.Random(0).randbytes(4 * BLOCK + 7)


@pytest.fixture
def server():
    with file_server() as server:
        server.files["file"] = DATA
        yield server


@pytest.fixture
def interrupted(server, tmp_path):
    """A destination whose download gave up after one block."""
    server.cuts = [BLOCK, 0]
    with pytest.raises(ExtractError, match="run again to resume"):
        fetch(f"{server.url}/file", tmp_path / "file")
    assert not (tmp_path / "file").exists()
    server.requests.clear()
    return tmp_path / "file"


def test_downloads_once_and_leaves_only_the_file(server, tmp_path):
    destination = tmp_path / "new" / "file"
    digests = {name: hashlib.new(name, DATA).hexdigest() for name in ("sha256", "md5")}
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(fetch, f"{server.url}/file", destination, **digests) for _ in range(3)]
    assert [call.result().read_bytes() for call in calls] == [DATA] * 3
    assert server.requests == [("file", 0)]
    assert list(destination.parent.iterdir()) == [destination]


def test_reconnects_while_it_makes_progress(server, tmp_path):
    server.cuts = [BLOCK, 2 * BLOCK]
    assert fetch(f"{server.url}/file", tmp_path / "file").read_bytes() == DATA
    assert server.requests == [("file", 0), ("file", BLOCK), ("file", 3 * BLOCK)]


def test_the_end_of_a_file_is_fetched_behind_another_head_and_resumes(server, tmp_path):
    call = f"{server.url}/file", tmp_path / "file", Splice(b"head", BLOCK)
    server.cuts = [BLOCK, 0]
    with pytest.raises(ExtractError, match="run again to resume"):
        fetch(*call)
    assert fetch(*call).read_bytes() == b"head" + DATA[BLOCK:]
    assert [start for _, start in server.requests] == [BLOCK, 2 * BLOCK, 2 * BLOCK]
    assert list(tmp_path.iterdir()) == [tmp_path / "file"]
    server.serves_ranges = False
    with pytest.raises(ExtractError, match=f"asked for byte {BLOCK} on"):
        fetch(call[0], tmp_path / "other", call[2])


def test_a_later_call_resumes(server, interrupted):
    assert fetch(f"{server.url}/file", interrupted).read_bytes() == DATA
    assert server.requests == [("file", BLOCK)]
    assert list(interrupted.parent.iterdir()) == [interrupted]


def test_starts_again_where_the_server_cannot_resume(server, interrupted):
    server.serves_ranges = False
    assert fetch(f"{server.url}/file", interrupted).read_bytes() == DATA


@pytest.mark.parametrize("name", ["file", "another"])
def test_never_joins_two_different_files(server, interrupted, name):
    server.files[name] = DATA[::-1]
    assert fetch(f"{server.url}/{name}", interrupted).read_bytes() == DATA[::-1]


@pytest.mark.parametrize("part", [DATA, DATA + b"more"], ids=["complete", "too long"])
def test_a_part_with_nothing_left_to_ask_for(server, interrupted, part):
    interrupted.with_suffix(".part").write_bytes(part)
    assert fetch(f"{server.url}/file", interrupted).read_bytes() == DATA


@pytest.mark.parametrize("digest", ["sha256", "md5"])
def test_a_wrong_download_is_discarded(server, tmp_path, digest):
    with pytest.raises(ExtractError, match=f"its {digest} is [0-9a-f]+, not"):
        fetch(f"{server.url}/file", tmp_path / "file", **{digest: "00"})
    assert {path.name for path in tmp_path.iterdir()} <= {"file.lock"}


def test_a_wrong_existing_file_is_reported_and_kept(server, tmp_path):
    (tmp_path / "file").write_bytes(b"mine")
    with pytest.raises(ExtractError, match="delete it"):
        fetch(f"{server.url}/file", tmp_path / "file", md5=hashlib.md5(DATA).hexdigest())
    assert (tmp_path / "file").read_bytes() == b"mine"


def test_a_missing_file_names_the_address(server, tmp_path):
    with pytest.raises(ExtractError, match=f"{server.url}/gone: .*HTTP 404"):
        fetch(f"{server.url}/gone", tmp_path / "file")
    assert {path.name for path in tmp_path.iterdir()} <= {"file.lock"}


def test_cache_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("CAPTIONER_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "captioner"
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path / "mine"))
    assert cache_folder() == tmp_path / "mine"
