"""Any of Pillow's modes to 8-bit RGB as a viewer shows it, and to a network's size."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from extract.store import ViewInfo

logger = logging.getLogger(__name__)

BACKGROUND = (255, 255, 255, 255)
DIM = "dim"  # in the `info` of a picture that was brightened: its name, and what it was before
_STRIP_PIXELS = 1 << 22  # the steps between need up to 16 bytes a pixel, so they go strip by strip


def unused_bits(image: Image.Image, is_deep_colour: bool = False) -> int:
    """X-rays and machine cameras keep 8 to 14 bits in a file of 16, which looks nearly black.

    Of 16-bit colour, Pillow has kept only the upper byte.
    """
    if is_deep_colour:
        ranges: Any = image.getextrema()
        is_opaque = all(low == high for low, high in ranges[3:])  # or it is a drawing
        peak = 256 * max(high for _, high in ranges[:3]) if is_opaque else 0
    elif image.mode.startswith(("I", "F")) and _white_level(image) == 65535:
        peak = _peak(image)
    else:
        return 0
    return next((bits for bits in (8, 6, 4, 2) if 0 < peak < 1 << 16 - bits), 0)


def as_rgb(image: Image.Image, spare_bits: int = 0) -> Image.Image:
    """The image itself, if it is that already."""
    if image.mode == "RGB" and not (image.has_transparency_data or spare_bits):
        return image
    white = _white_level(image) if image.mode.startswith(("I", "F")) else None
    rgb = Image.new("RGB", image.size)
    for top, strip in _strips(image):
        if spare_bits:
            values = _values(strip) / 256 if white else _values(strip.convert("RGB"))
            strip = Image.fromarray((values * 2**spare_bits).clip(0, 255).astype(np.uint8))
        elif white:  # Pillow's own conversion clips 16-bit grey to white, and 0..1 to black
            levels = (_values(strip) * (255 / white)).round().clip(0, 255)
            strip = Image.fromarray(levels.astype(np.uint8))
        elif strip.has_transparency_data:
            backdrop = Image.new("RGBA", strip.size, BACKGROUND)
            strip = Image.alpha_composite(backdrop, strip.convert("RGBA"))
        rgb.paste(strip.convert("RGB"), (0, top))
    return rgb


def as_view_began(picture: Image.Image, view: ViewInfo) -> Image.Image:
    """The picture as a view's others were decoded, which is what its runs have learnt."""
    if view.brightens or DIM not in picture.info:
        return picture
    name, source = picture.info[DIM]
    logger.warning(
        "%s: uses few of its 16 bits, and is read nearly black, as such pictures were when this "
        "store or run was made; a new store brightens them",
        name,
    )
    return as_rgb(source)


def resized(image: Image.Image, size: tuple[int, int], resampling: str = "bilinear") -> np.ndarray:
    """The whole image at `size` (width, height): [H, W, 3] bytes."""
    return np.asarray(image.resize(size, Image.Resampling[resampling.upper()]))


def _strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    rows = max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        yield top, image.crop((0, top, image.width, min(top + rows, image.height)))


def _white_level(image: Image.Image) -> float:
    if image.mode.startswith("I;16"):
        return 65535.0
    peak = _peak(image)  # 32-bit files do not state their range.
    usual = (1.0, 255.0, 65535.0) if image.mode == "F" else (255.0, 65535.0)
    return next((level for level in usual if peak <= level), peak)


def _peak(image: Image.Image) -> float:
    return max(float(_values(strip).max()) for _, strip in _strips(image))


def _values(strip: Image.Image) -> np.ndarray:
    return np.nan_to_num(np.asarray(strip, dtype=np.float32), posinf=0, neginf=0)
