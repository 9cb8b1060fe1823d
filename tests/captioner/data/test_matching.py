"""Joining a caption file's images to a store's keys, and to their splits."""

from pathlib import Path

import pytest

from extract.store import KeyMatcher


def files(*keys):
    return {key: Path("/nowhere", key) for key in keys}


@pytest.mark.parametrize(
    ("paths", "name", "image_id", "keys"),
    [
        (files("0004.jpg"), "0005.jpg", 4, []),
        (files("4.jpg", "5.jpg"), "0005.jpg", 4, ["5.jpg"]),
        ({"0004": None}, "0005.jpg", 4, []),
        ({"4": None}, "0005.jpg", 4, ["4"]),
        ({"4": None, "5": None}, "0005.jpg", 4, ["5", "4"]),
        ({"0004": None}, "zebra.jpg", 4, ["0004"]),
        (files("dogs/1.jpg", "cats/2.jpg"), "cats/1.jpg", None, []),
        (files("scan_1.jpg"), "scan_1.2", None, []),
        (files("a b.jpg"), "https://x.org/a%20b.jpg?w=2", None, ["a b.jpg"]),
        (files("a.jpg"), "files/a.jpg?v=1.2", None, ["a.jpg"]),
        (files("0088.jpg"), "https://x.org/get/88", None, []),
        (files("f00d.jpg"), "https://x.org/a.jpg", "f00d", ["f00d.jpg"]),
        (files("a.jpg", "f00d.jpg"), "https://x.org/a.jpg", "f00d", ["a.jpg", "f00d.jpg"]),
    ],
)
def test_one_clear_answer_or_every_candidate(paths, name, image_id, keys):
    assert KeyMatcher(paths).match(name, image_id) == keys
