"""What must hold for every extractor, ours or an outsider's."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from extract.base.errors import expect
from extract.base.paths import PathLike
from extract.extractor import Extractor
from extract.spec import ExtractorSpec
from extract.store import ViewRecord
from extract.store.records import encode

_VIEW = "checked"
_SIZES = ((96, 64), (64, 96), (96, 64))
_TOLERANCE = 1e-3  # relative; batches of other sizes round differently


def check_extractor(
    extractor: PathLike, settings: Mapping[str, Any] | None = None, *, device: str = "cpu"
) -> None:
    """Run an extractor (a file, or an installed name) on made-up pictures.

    An AssertionError or an ExtractError says which promise of `extract.interface` it breaks.
    """
    name = {f"{_VIEW}.extractor": os.fspath(extractor)}
    spec = ExtractorSpec.resolve([_VIEW], {_VIEW: settings or {}, **name}, preset=None)
    network = Extractor(spec, torch.device(device))
    blots = np.random.default_rng(0).integers(0, 256, (len(_SIZES), 6, 6, 3), np.uint8)
    pictures = {f"picture {n}": Image.fromarray(blots[n]).resize(s) for n, s in enumerate(_SIZES)}
    together = network(_VIEW, pictures)
    for record in together:
        encode(record, spec.views[_VIEW].dtype)  # raises on what a store would refuse
        _check_boxes(record, spec.views[_VIEW].kind)
        [alone] = network(_VIEW, {record.key: pictures[record.key]})
        expect(_alike(record, alone), "an image's result depends on its batch, or on chance")
    expect(not _alike(together[0], together[2]), "two different pictures get the same features")
    again = ExtractorSpec.resolve([_VIEW], name, preset=None, recorded=spec.views)
    rebuilt = Extractor(again, torch.device(device))(_VIEW, pictures)
    expect(
        not spec.views[_VIEW].differences(again.views[_VIEW])
        and all(map(_alike, together, rebuilt)),
        "built again from its description it gives other features; record every setting that "
        "matters in `identity`, and seed any random weights",
    )


def _check_boxes(record: ViewRecord, kind: str) -> None:
    expect((record.boxes is not None) == (kind == "regions"), f"its results are not {kind}")
    if record.boxes is not None:
        corners = record.boxes.reshape(-1, 2, 2)
        ordered = (corners[:, 0] <= corners[:, 1]).all()
        inside = (corners >= -1).all() and (corners - 1 <= (record.width, record.height)).all()
        expect(ordered and inside, "its boxes are not x1, y1, x2, y2 within the picture")


def _alike(first: ViewRecord, second: ViewRecord) -> bool:
    def near(ours: Any, theirs: Any) -> bool:
        if ours is None or ours.shape != theirs.shape:
            return ours is theirs
        return bool(np.linalg.norm(ours - theirs) <= _TOLERANCE * np.linalg.norm(theirs))

    return all(near(getattr(first, n), getattr(second, n)) for n in ("features", "pooled", "boxes"))
