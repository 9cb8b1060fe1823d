"""Which files are a run's or a store's own."""

import json
import os
from fnmatch import fnmatchcase
from pathlib import Path

LOCK_NAME = ".lock"

# What a run or a store keeps in its folder, or may yet; first the file that marks it as one.
# A store also has a folder for each view. Every other name there is the user's.
OWN_NAMES = {
    "run": (
        "run.json",
        "vocabulary.json",
        "subwords.json",
        "names.json",
        "names.npy",
        "frequencies.json",
        "images.json",
        "overlaps.json",
        "log.jsonl",
        "graphs.jsonl",
        "rehearsal.tensors",
        "*.safetensors",
        "tensorboard",
    ),
    "store": ("store.json", "stamps.json", "damaged"),
}


def owner_of(path: Path) -> str | None:
    """Which kind of folder holds `path` as one of its own, if any."""
    for owner, names in OWN_NAMES.items():
        if not os.path.isfile(marker := path.parent / names[0]):  # noqa: PTH113  (never raises)
            continue
        try:
            record = json.loads(marker.read_bytes())
        except (ValueError, OSError):  # A damaged one is still worth keeping.
            record = {"format": f"captioner-{owner}"}
        if isinstance(record, dict) and record.get("format") == f"captioner-{owner}":
            views = record.get("views", ()) if owner == "store" else ()
            own = (*names, *views, LOCK_NAME)
            if any(fnmatchcase(path.name.lower(), name.lower()) for name in own):
                return owner
    return None
