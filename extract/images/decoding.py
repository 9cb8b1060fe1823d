"""The one image loader: any file to the upright, correctly toned RGB picture."""

import functools
import io
import re
import struct
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin, UnidentifiedImageError

from extract.base.errors import ExtractError
from extract.base.memory import exhausted_memory, explaining_memory
from extract.base.threads import Budget
from extract.images.pixels import DIM, as_rgb, unused_bits

Small = TypeVar("Small")

MAX_PIXELS = 120_000_000  # above a 108-megapixel phone camera
MAX_JPEG_PIXELS = 4 * MAX_PIXELS  # one over MAX_PIXELS is decoded at an eighth of its size
MAX_ASPECT_RATIO = 50
FIGURE_MARK = "captioner figure"  # the name of a text chunk in the PNG files that we draw

_PIXELS = Budget(MAX_PIXELS)
# Pillow builds a picture of 16 MB blocks, which glibc keeps for the thread that freed them, so each
# loader thread would come to hold a whole picture. Larger blocks go back to the system.
Image.core.set_block_size(1 << 29)
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # Profiles and XMP can pass 1 MB.

# Raster formats only: some of Pillow's others, such as EPS, hand the file to an interpreter.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF", "JPEG2000", "PPM", "HEIF")
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
_JPEG_MARKER = re.compile(rb"\xff[^\0\xd0-\xd7\xff]|\Z")  # where the compressed pixels must end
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


Source = Path | bytes | BinaryIO | Image.Image | ImageError  # the last is raised


def load_image(
    source: Source, prepare: Callable[[Image.Image], Small], name: str | None = None
) -> Small:
    """What `prepare` makes of the upright RGB picture, which lives at full size only till then.

    However many threads call this, they hold no more pixels together than one largest picture.
    """
    name = name or (str(source) if isinstance(source, Path) else "image")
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


def decode_image(source: Source, name: str | None = None) -> Image.Image:
    """Read an image by its content, whatever its extension; an animation gives its first frame."""
    return load_image(source, lambda picture: picture, name)


def _decode(source: Source, name: str, held: ExitStack) -> Image.Image:
    if isinstance(source, ImageError):
        raise source
    if isinstance(source, Path):
        if source.exists() and not source.is_file():
            raise ImageError(name, "not a regular file")
        source = held.enter_context(source.open("rb"))
    source = io.BytesIO(source) if isinstance(source, bytes) else source
    image = source if isinstance(source, Image.Image) else _open(source, name)
    is_our_jpeg = image is not source and isinstance(image, JpegImagePlugin.JpegImageFile)
    _check_size(image, name, MAX_JPEG_PIXELS if is_our_jpeg else MAX_PIXELS)
    held.enter_context(_PIXELS.taking(image.width * image.height))
    is_deep_colour = bool(re.search(r"(RGB.?|LA);16", str(getattr(image, "tile", ""))))
    # Step by step, so that each frees the picture before it: there are never more than two.
    image = _loaded_jpeg(image) if is_our_jpeg else image
    image = _turned(image)
    spare_bits = unused_bits(image, is_deep_colour)
    dim = (name, image) if spare_bits else image.info.get(DIM)
    image = as_rgb(image, spare_bits)
    image = image.copy() if image is source else image
    image.info = {DIM: dim} if dim else {}
    return image


def _open(file: BinaryIO, name: str) -> Image.Image:
    try:
        image = Image.open(file, formats=_readable_formats())
    except (Image.DecompressionBombError, UnidentifiedImageError) as error:
        file.seek(0)
        head, cause = file.read(12), "not an image in a format that can be read"
        if isinstance(error, Image.DecompressionBombError):
            if head.startswith(b"\xff\xd8"):
                file.seek(0)
                return JpegImagePlugin.JpegImageFile(file)
            cause = f"too large; the limit is {MAX_PIXELS:,} pixels"
        elif head[8:] in _HEIF_BRANDS and "HEIF" not in _readable_formats():
            cause = "HEIC needs the 'heic' extra, or: pip install pillow-heif"
        raise ImageError(name, cause) from error
    if FIGURE_MARK in image.info:
        raise ImageError(name, "a figure that --attention drew, not a photograph")
    return image


def _check_size(image: Image.Image, name: str, limit: int) -> None:
    width, height = image.size
    if not 0 < width * height <= limit:
        raise ImageError(name, f"is {width}x{height}; the limit is {limit:,} pixels")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise ImageError(name, f"is {width}x{height}; the limit is {MAX_ASPECT_RATIO} to 1")


def _loaded_jpeg(image: Any, *, mend: bool = True) -> Image.Image:
    """Some phones leave out the end marker, and put their own data after the pixels."""
    file, pixels_start = image.fp, image.fp.tell()
    if image.width * image.height > MAX_PIXELS:
        image.draft(None, (1, 1))
    try:
        image.load()
    except OSError:
        if not mend or image.info.get("progressive"):  # whose lost passes would not show
            raise
        file.seek(0)
        end = next(_JPEG_MARKER.finditer(data := file.read(), pixels_start)).start()
        mended = JpegImagePlugin.JpegImageFile(io.BytesIO(data[:end] + b"\xff\xd9"))
        image = _loaded_jpeg(mended, mend=False)
        # What the decoder cannot find, it paints middle grey.
        if set(image.crop((image.width - 1, image.height - 1, *image.size)).tobytes()) < {127, 128}:
            raise
    return image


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
    with suppress(ImportError):  # A HEIC file then gets a message that names the extra.
        from pillow_heif import register_heif_opener

        register_heif_opener()
    return tuple(name for name in _FORMATS if name in Image.OPEN)
