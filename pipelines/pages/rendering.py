"""Templates to pages that need no other file."""

import base64
import hashlib
from typing import Any

import jinja2

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("pipelines", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


def render(package: str, data: Any, **values: Any) -> bytes:
    """The `page.html` of a subpackage, with its `page.css` and `page.js` inside it.

    The template sees `values`, and the script sees `data`. The page's content security policy
    names the script by its digest, so that no other can run.
    """
    style = _source("pages/base.css") + _source(f"{package}/page.css")
    script = _source("pages/viewer.js") + _source(f"{package}/page.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = _TEMPLATES.get_template(f"{package}/page.html").render(
        style=style, script=script, script_digest=digest, data=data, **values
    )
    return page.encode(errors="replace")  # a folder's name need not be UTF-8


def _source(name: str) -> str:
    assert _TEMPLATES.loader
    return _TEMPLATES.loader.get_source(_TEMPLATES, name)[0]
