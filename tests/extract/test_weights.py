"""What identifies a network's weights."""

import hashlib

from extract.networks import weights
from extract.networks.weights import Weights


def test_a_large_files_digest_is_kept_until_the_file_changes(tmp_path, monkeypatch):
    read, real, file = [], weights.sha256_of, tmp_path / "weights"
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(weights, "_LARGE_BYTES", 4)
    monkeypatch.setattr(weights, "sha256_of", lambda path: read.append(path) or real(path))

    def reads_in_a_new_process():
        weights._digest.cache_clear()
        read.clear()
        expected = hashlib.sha256(file.read_bytes()).hexdigest()
        assert Weights.named(file).digest == f"sha256:{expected}"
        return len(read)

    for content, again in [(b"one", 1), (b"three", 0), (b"eleven", 0)]:
        file.write_bytes(content)
        assert (reads_in_a_new_process(), reads_in_a_new_process()) == (1, again)
    for kept in (tmp_path / "cache").glob("*/*"):
        kept.write_bytes(kept.read_bytes()[:20])
    assert (reads_in_a_new_process(), reads_in_a_new_process()) == (1, 0)
    monkeypatch.setenv("CAPTIONER_CACHE", str(file))  # where nothing can be written
    assert (reads_in_a_new_process(), reads_in_a_new_process()) == (1, 1)
