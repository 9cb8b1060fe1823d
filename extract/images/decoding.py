"""The one image loader: any file to the upright, correctly toned RGB picture."""

import functools
import struct
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, TypeVar

from PIL import ExifTags, Image, UnidentifiedImageError

from extract.base.ahead import Budget
from extract.base.errors import ExtractError
from extract.base.memory import exhausted_memory, explaining_memory
from extract.images.tones import as_rgb

Small = TypeVar("Small")

MAX_PIXELS = 120_000_000  # above a 108-megapixel phone camera
MAX_ASPECT_RATIO = 50

_PIXELS = Budget(MAX_PIXELS)
# Pillow builds a picture of 16 MB blocks, which glibc keeps for the thread that freed them, so each
# loader thread would come to hold a whole picture. Larger blocks go back to the system.
Image.core.set_block_size(1 << 29)

# Raster formats only: some of Pillow's others, such as EPS, hand the file to an interpreter.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF", "JPEG2000", "PPM", "HEIF")
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ImageError(ExtractError):
    """One image cannot be used; the others still can."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(name, cause)
        self.name, self.cause = name, cause

    def __str__(self) -> str:
        return f"{self.name}: {self.cause}"


def load_image(
    source: Path | BinaryIO | Image.Image,
    prepare: Callable[[Image.Image], Small],
    name: str | None = None,
) -> Small:
    """What `prepare` makes of the upright RGB picture, which lives at full size only till then.

    However many threads call this, they hold no more pixels together than one largest picture.
    """
    name = name or str(source)
    advice = f"{name} is too large to decode here; shrink it, or use fewer workers"
    with explaining_memory(advice), ExitStack() as held:
        try:
            picture = _decode(source, name, held)
        except Exception as error:  # Pillow's decoders raise many kinds on damaged files.
            traceback.clear_frames(error.__traceback__)  # or the error would keep the pixels
            if isinstance(error, ImageError) or exhausted_memory(error):
                raise
            cause = getattr(error, "strerror", None) or error
            raise ImageError(name, f"cannot be read ({cause})") from error
        small = prepare(picture)
        del picture  # before the next thread is let in
        return small


def decode_image(source: Path | BinaryIO, name: str | None = None) -> Image.Image:
    """Read an image by its content, whatever its extension; an animation gives its first frame."""
    return load_image(source, lambda picture: picture, name)


def upright_rgb(image: Image.Image, name: str = "image") -> Image.Image:
    """A copy of an open picture, as `decode_image` would give it."""
    _check_size(image, name)
    upright = as_rgb(_turned(image))
    upright = image.copy() if upright is image else upright
    upright.info = {}
    return upright


def _decode(source: Path | BinaryIO | Image.Image, name: str, held: ExitStack) -> Image.Image:
    if isinstance(source, Image.Image):
        return upright_rgb(source, name)
    if isinstance(source, Path):
        if source.is_dir():
            raise ImageError(name, "a folder that cannot be read")
        if source.exists() and not source.is_file():
            raise ImageError(name, "not a regular file")
        source = held.enter_context(source.open("rb"))
    image = _open(source, name)
    _check_size(image, name)
    held.enter_context(_PIXELS.taking(image.width * image.height))
    # Step by step, so that each frees the picture before it: there are never more than two.
    image = _turned(image)
    image = as_rgb(image)
    image.info = {}
    return image


def _open(file: BinaryIO, name: str) -> Image.Image:
    try:
        return Image.open(file, formats=_readable_formats())
    except Image.DecompressionBombError as error:
        raise ImageError(name, f"too large; the limit is {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        file.seek(0)
        if file.read(12)[8:] in _HEIF_BRANDS and "HEIF" not in _readable_formats():
            raise ImageError(name, "HEIC needs the extra: pip install '.[heic]'") from error
        raise ImageError(name, "not an image in a format that can be read") from error


def _check_size(image: Image.Image, name: str) -> None:
    width, height = image.size
    if not 0 < width * height <= MAX_PIXELS:
        raise ImageError(name, f"is {width}x{height}; the limit is {MAX_PIXELS:,} pixels")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise ImageError(name, f"is {width}x{height}; the limit is {MAX_ASPECT_RATIO} to 1")


def _turned(image: Image.Image) -> Image.Image:
    image.load()
    try:
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError, struct.error):
        turn = None  # Broken EXIF gives no orientation, as in any viewer.
    # Not ImageOps.exif_transpose: it rewrites the other tags, and fails if one is mistyped.
    return image if turn is None else image.transpose(turn)


@functools.cache
def _readable_formats() -> tuple[str, ...]:
    Image.init()
    # Pillow warns of metadata that we do not use, and of sizes that we check ourselves.
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        pass  # A HEIC file then gets a message that names the extra.
    else:
        register_heif_opener()
    return tuple(name for name in _FORMATS if name in Image.OPEN)
