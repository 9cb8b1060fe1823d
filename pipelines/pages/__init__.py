"""What the report and the server's page share: a frame, a style sheet and an attention viewer."""

import base64
import hashlib
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("pipelines", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


def render(package: str, data: Any, scripts: Sequence[str] = ("page.js",), **values: Any) -> bytes:
    """The `page.html` of a subpackage, with its `page.css` and its `scripts` inside it.

    The template sees `values`, and the script sees `data`. The page's content security policy
    names the script by its digest, so that no other can run.
    """
    here, there = Path(__file__).parent, Path(__file__).parents[1] / package
    style = (here / "base.css").read_text("utf-8") + (there / "page.css").read_text("utf-8")
    script = "".join(
        p.read_text("utf-8") for p in [here / "viewer.js", *map(there.joinpath, scripts)]
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = _TEMPLATES.get_template(f"{package}/page.html").render(
        style=style, script=script, script_digest=digest, data=data, **values
    )
    return page.encode(errors="replace")  # a folder's name need not be UTF-8


def thumbnail(picture: Image.Image, side: int) -> str:
    """A `data:` URL of a JPEG, `side` pixels at most, with none of the original's metadata."""
    scale = min(1, side / max(picture.size))
    size = max(1, round(picture.width * scale)), max(1, round(picture.height * scale))
    small = picture.resize(size, Image.Resampling.BICUBIC, reducing_gap=2)  # with no full-size copy
    small.info = {}
    encoded = io.BytesIO()
    small.save(encoded, "JPEG", quality=80, optimize=True)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
