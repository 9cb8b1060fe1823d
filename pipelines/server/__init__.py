"""A loaded run behind a web page and a JSON API. It needs the `server` extra."""

from importlib.util import find_spec

from extract.base.errors import CaptionerError

if not all(map(find_spec, ("fastapi", "python_multipart", "uvicorn"))):
    raise CaptionerError(
        "serve needs the 'server' extra, or: pip install fastapi python-multipart uvicorn"
    )

from pipelines.server.app import create_app
from pipelines.server.listening import listen, serve, url_of
from pipelines.server.review import create_review_app
from pipelines.server.schema import Limits

__all__ = ["Limits", "create_app", "create_review_app", "listen", "serve", "url_of"]
