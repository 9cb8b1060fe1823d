"""Today's code finds, on each release's fixtures, what that release found.

`RELEASE/pins/KIND.json` holds cases: what the function KIND of `observations` was given, and what
it found. Choose some with `-k`, as in `-k updown`, `-k curves` or `-k "captions and onnx"`.
"""

import json
from fnmatch import fnmatch

import pytest

from tests.released import observations as observe

ROUNDING = 1e-4  # of float32, on any CPU
TOLERANCES = {"stores": 1e-9, "scores": 1e-9, "extractions": 1e-3}  # The last has float16.
# The quick cases have each model's captions and both of its curves, and every format.
SLOW = ("curves-*-paper", "captions-[!b]*-greedy", "captions-[!bu]*-sample", "json_keys-*")


def pins():
    for path in sorted(observe.HERE.glob("*/pins/*.json")):
        release, kind = path.parents[1].name, path.stem
        for name, pin in json.loads(path.read_text("utf-8")).items():
            is_slow = any(fnmatch(f"{kind}-{name}", pattern) for pattern in SLOW)
            marks = [pytest.mark.slow] if is_slow else []
            yield pytest.param(release, kind, pin, id=f"{release}-{kind}-{name}", marks=marks)


def without_additions(now, was):
    """`now`, less the keys that `was` lacks."""
    if isinstance(now, dict) and isinstance(was, dict):
        return {key: without_additions(now[key], was[key]) for key in now if key in was}
    if isinstance(now, list) and isinstance(was, list) and len(now) == len(was):
        return [*map(without_additions, now, was)]
    return now


@pytest.mark.parametrize(("release", "kind", "pin"), [*pins()])
def test_as_released(release, kind, pin, tmp_path, monkeypatch):
    if "onnx" in json.dumps(pin["given"]):
        pytest.importorskip("onnxruntime")
    observe.enter_copy(release, tmp_path / "release", monkeypatch.chdir)
    found = json.loads(json.dumps(getattr(observe, kind)(**pin["given"])))
    expected = observe.close_to(pin["found"], TOLERANCES.get(kind, ROUNDING))
    assert without_additions(found, pin["found"]) == expected
