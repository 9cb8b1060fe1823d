"""A picture that a page can hold."""

import base64
import io

from PIL import Image


def thumbnail(picture: Image.Image, side: int) -> str:
    """A `data:` URL of a JPEG, `side` pixels at most, with none of the original's metadata."""
    scale = min(1, side / max(picture.size))
    size = max(1, round(picture.width * scale)), max(1, round(picture.height * scale))
    small = picture.resize(size, Image.Resampling.BICUBIC, reducing_gap=2)  # with no full-size copy
    small.info = {}
    encoded = io.BytesIO()
    small.save(encoded, "JPEG", quality=80, optimize=True)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
