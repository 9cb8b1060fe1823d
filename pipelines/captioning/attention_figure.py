"""The papers' figure: the image once for each word, lit by the decoder's attention."""

import contextlib
import hashlib
import logging
import math
import os
import textwrap
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from extract.base.errors import CaptionerError, SettingsError
from extract.base.files import atomic_write
from extract.base.paths import PathLike
from extract.images.decoding import FIGURE_MARK
from pipelines.captioning.caption import Attention, Caption
from pipelines.captioning.engines.interface import ImageSource, read_source

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont
Tile = tuple[Image.Image, float]  # a small picture, and its scale

_TILE = 200  # pixels along the image's longer side
_GAP, _LINE, _FONT_SIZE = 10, 26, 17
_MOST_COLUMNS = 6
_DARKEST = 0.75  # how much light is taken from what the model ignores; as in pages/viewer.js
_INK, _FAINT_INK, _OUTLINE = "#1b1f24", "#5a6470", "#ff8a00"
_WIDER_FONTS = ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf")
_LEGEND = "Light is the decoder's attention, which need not lie on the thing that a word names."
_PNG_END = b"IEND\xaeB`\x82"

logger = logging.getLogger(__name__)


def draw_attention(
    image: ImageSource, caption: Caption, *, title: str = "", font: PathLike | None = None
) -> Image.Image:
    """The image, and then a tile for each word of a caption that was made with `attention=True`.

    `font` is a TrueType or OpenType file, for scripts that the default one lacks.
    """
    return draw_on_tile(read_source(image, make_tile), caption, title, font)


def make_tile(picture: Image.Image) -> Tile:
    """All that a figure needs of an upright picture."""
    scale = _TILE / max(picture.size)
    size = max(1, round(picture.width * scale)), max(1, round(picture.height * scale))
    return picture.resize(size, Image.Resampling.LANCZOS, reducing_gap=3), scale


def draw_on_tile(tile: Tile, caption: Caption, title: str, font: PathLike | None) -> Image.Image:
    if caption.attention is None:
        raise SettingsError("this caption holds no attention; make it with attention=True")
    small, scale = tile
    tiles = [("", small)] + [
        (word, _light(small, caption.attention, weights, scale))
        for word, weights in zip(caption.words, caption.attention.weights, strict=True)
    ]
    return _lay_out(tiles, caption.text, title, load_font(font, caption.text + title))


def figure_path(folder: Path, image: Path) -> Path:
    """Named by the image's stem and a digest of its whole path, so that namesakes never clash."""
    digest = hashlib.sha256(os.fsencode(image.absolute())).hexdigest()[:8]
    return folder / f"{image.stem[:48]}-{digest}.png"


def save_figure(figure: Image.Image, folder: Path, image: Path) -> None:
    """Its mark keeps it from being captioned, and shows whether a person has changed it."""
    (mark := PngImagePlugin.PngInfo()).add_text(FIGURE_MARK, _digest(figure))
    path = figure_path(folder, image)
    while path.exists() and not _is_replaceable(path, figure):
        logger.warning("%s is not known to be our own unchanged figure, so it is kept", path)
        path = path.with_stem(f"{path.stem}-new")
    with atomic_write(path) as file:
        figure.save(file, "PNG", pnginfo=mark)


def _is_replaceable(path: Path, figure: Image.Image) -> bool:
    with contextlib.suppress(OSError), Image.open(path) as old:
        is_ours = _digest(old) in (old.info.get(FIGURE_MARK), _digest(figure))
        return is_ours and path.read_bytes().endswith(_PNG_END)
    return False


def _digest(figure: Image.Image) -> str:
    return hashlib.sha256(figure.tobytes()).hexdigest()


def load_font(file: PathLike | None, text: str = "") -> Font:
    if file is not None:
        try:
            return ImageFont.truetype(file, _FONT_SIZE)
        except OSError as error:
            raise CaptionerError(f"{file}: not a font that can be read ({error})") from error
    # Pillow's own font looks the same everywhere, but has little beyond ASCII.
    for name in () if text.isascii() else _WIDER_FONTS:
        with contextlib.suppress(OSError):
            return ImageFont.truetype(name, _FONT_SIZE)
    return ImageFont.load_default(_FONT_SIZE)


def _light(
    picture: Image.Image, attention: Attention, weights: np.ndarray, scale: float
) -> Image.Image:
    """A pixel is as bright as the total weight of the boxes that cover it."""
    boxes = attention.boxes * scale
    if attention.shape:
        heat = weights.reshape(attention.shape)
    else:
        x, y = np.arange(picture.width) + 0.5, np.arange(picture.height) + 0.5
        across = (boxes[:, [0]] <= x) & (x < boxes[:, [2]])  # [n, width]
        down = (boxes[:, [1]] <= y) & (y < boxes[:, [3]])  # [n, height]
        heat = (down.T * weights) @ across
    shade = _DARKEST * (1 - heat / (heat.max() or 1))
    mask = Image.fromarray((255 * shade).round().astype(np.uint8))
    lit = picture.copy()
    lit.paste("black", mask=mask.resize(picture.size, Image.Resampling.BILINEAR))
    if not attention.shape:
        corner = np.tile(np.array(picture.size) - 1, 2)
        strongest = boxes[weights.argmax()].clip(0, corner).tolist()
        ImageDraw.Draw(lit).rectangle(strongest, outline=_OUTLINE, width=2)
    return lit


def _lay_out(
    tiles: list[tuple[str, Image.Image]], sentence: str, title: str, font: Font
) -> Image.Image:
    rows = math.ceil(len(tiles) / _MOST_COLUMNS)
    columns = math.ceil(len(tiles) / rows)
    tile_width, tile_height = tiles[0][1].size
    cell = max(tile_width, *(math.ceil(font.getlength(word)) for word, _ in tiles))
    width = max(columns * (cell + _GAP) + _GAP, 2 * _TILE)
    heading = [(line, _INK) for line in _wrap(sentence, font, width - 2 * _GAP)]
    for note in (title, _LEGEND):
        heading += [(line, _FAINT_INK) for line in _wrap(note, font, width - 2 * _GAP)]
    top, row_height = _GAP + len(heading) * _LINE + _GAP // 2, tile_height + _LINE + _GAP
    figure = Image.new("RGB", (width, top + rows * row_height), "white")
    pen = ImageDraw.Draw(figure)
    for number, (line, ink) in enumerate(heading):
        pen.text((_GAP, _GAP + number * _LINE), line, ink, font)
    for number, (word, tile) in enumerate(tiles):
        row, column = divmod(number, columns)
        left, upper = _GAP + column * (cell + _GAP), top + row * row_height
        figure.paste(tile, (left + (cell - tile_width) // 2, upper))
        pen.text((left + cell / 2, upper + tile_height + 4), word, _INK, font, anchor="ma")
    return figure


def _wrap(text: str, font: Font, width: int) -> list[str]:
    for letters in range(len(text), 0, -1):
        lines = textwrap.wrap(text, letters)
        if all(font.getlength(line) <= width for line in lines):
            return lines
    return []
