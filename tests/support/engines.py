"""An engine with neither scores nor attention, which reads its caption from the picture."""

from pathlib import Path

from PIL import Image

from pipelines.captioning.caption import Caption
from pipelines.captioning.engines.interface import Engine

SAYINGS = ["a red dog", "a blue cat", 'a "green" bird, flying', "=1+1", '"=2+2"', "a\tb\x1b[2J\nc"]


class Reader(Engine):
    models = ("reader",)

    def __init__(self, run, store, settings=None, **options):
        self._opening = (settings or {}).get("opening", "")

    def fingerprint(self):
        return {"opening": self._opening}

    def load(self, device):
        pass

    def prepare(self, picture):
        return picture.getpixel((0, 0))[0]

    def captions(self, images, attention, steering):
        return [Caption(self._opening + SAYINGS[image.inputs]) for image in images]


def paint(path, saying):
    """All are of one size, in bytes too."""
    Path(path).parent.mkdir(exist_ok=True)
    Image.new("RGB", (8, 8), (saying, 0, 0)).save(path)
