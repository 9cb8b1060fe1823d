"""The networks of every view together, run on images."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from PIL.Image import Image

from extract.base.errors import ExtractError
from extract.base.progress import activity
from extract.images.pixels import as_view_began
from extract.interface import Network
from extract.networks.inference import exact_inference
from extract.spec import ExtractorSpec
from extract.store import ViewRecord


class Prepared(NamedTuple):
    """All that a view needs of a picture, which may then be let go."""

    inputs: Any
    width: int
    height: int


class Extractor:
    """Builds each view's network when it is first needed."""

    def __init__(self, spec: ExtractorSpec, device: torch.device) -> None:
        self.spec, self.device = spec, device
        self._networks: dict[str, Network] = {}

    def load(self, view: str) -> None:
        if view in self._networks:
            return
        with activity(f"Loading the network of {view}"):
            module, settings = self.spec.extractors[view].open(view)
            expected = self.spec.extractors[view].description.identity
            for key, value in module.describe(settings).identity.items():
                if value != expected.get(key):  # Another machine, or a file replaced meanwhile.
                    raise ExtractError(f"{view}: its {key} is {value}, not {expected.get(key)}")
            self._networks[view] = module.build(settings, self.device, self.spec.settings.precision)

    def prepare(self, view: str, image: Image) -> Prepared:
        """For any thread, once the view is loaded."""
        image = as_view_began(image, self.spec.views[view])
        return Prepared(self._networks[view].prepare(image), *image.size)

    def run(self, view: str, images: Mapping[str, Prepared]) -> list[ViewRecord]:
        """One view's records of images that are given by key."""
        with exact_inference(self.spec.settings.precision):
            results = self._networks[view].run([image.inputs for image in images.values()])
        if len(results) != len(images):
            raise ExtractError(f"{view}: got {len(results)} results for {len(images)} images")
        records = [
            ViewRecord(key, **vars(result), width=image.width, height=image.height)
            for (key, image), result in zip(images.items(), results, strict=True)
        ]
        for record in records:
            if fault := self.spec.views[view].misfit(record):
                raise ExtractError(f"{record.key}: the extractor of {view} gave {fault}")
        return records

    def __call__(self, view: str, images: Mapping[str, Image]) -> list[ViewRecord]:
        """All three steps, on upright RGB images."""
        self.load(view)
        return self.run(view, {key: self.prepare(view, image) for key, image in images.items()})
