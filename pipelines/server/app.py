"""The routes."""

import functools
import logging
from collections.abc import Collection
from importlib.metadata import version
from typing import Annotated

from fastapi import FastAPI, HTTPException, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse

from extract.base.errors import SettingsError
from extract.base.paths import IMAGE_SUFFIXES
from extract.images import ImageError
from pipelines.captioning.captioner import Captioned, Captioner
from pipelines.pages import render, thumbnail
from pipelines.server.batching import Batcher
from pipelines.server.hosts import own_site_only
from pipelines.server.schema import REFUSALS, UPLOAD_BODY, CaptionReply, Extras, Info, Limits
from pipelines.server.uploads import Uploads

logger = logging.getLogger(__name__)

_PREVIEW_SIDE = 1024
_MOST_CONNECTIONS = 6  # that a browser opens to one host

Upload = tuple[bytes, Extras]


def create_app(
    captioner: Captioner, limits: Limits | None = None, *, hosts: Collection[str] = ()
) -> FastAPI:
    """An ASGI application, to serve alone or to mount in another.

    `hosts` are the names by which it may be reached, besides `localhost` and IP addresses.
    """
    engine, limits = captioner.engine, limits or Limits()
    if engine.needs_names:
        raise SettingsError("this run reads relations from a file, and an upload has none")
    # FastAPI's own documentation pages load their scripts from the internet.
    app = FastAPI(title="captioner", version=version("captioner"), docs_url=None, redoc_url=None)
    app.add_middleware(own_site_only, hosts=hosts)
    batcher = Batcher(functools.partial(caption_uploads, captioner), engine.batch_size)
    for_script = limits.model_dump() | {
        "suffixes": sorted(IMAGE_SUFFIXES),
        "attention": engine.has_attention,
        "at_once": min(engine.batch_size, limits.queue, _MOST_CONNECTIONS),
        "patience_seconds": 3 * limits.upload_seconds,  # to arrive, to wait and to be computed
    }
    page = render("server", for_script, models=engine.models, limits=limits)
    uploads = app.state.uploads = Uploads(limits)
    queued = 0

    @app.get("/", include_in_schema=False)
    async def front_page() -> HTMLResponse:
        return HTMLResponse(page)

    @app.get("/api/info", operation_id="info")
    async def info() -> Info:
        """What is loaded, and the limits. It also serves as a health check."""
        return Info(
            models=[*engine.models],
            stages=[*engine.stages],
            batch_size=engine.batch_size,
            queued=queued,
            limits=limits,
        )

    @app.post(
        "/api/caption",
        operation_id="caption",
        responses=REFUSALS,
        response_model_exclude_none=True,
        openapi_extra={"requestBody": UPLOAD_BODY},
    )
    async def caption(request: Request, extras: Annotated[Extras, Query()]) -> CaptionReply:
        """Caption one image. Requests that arrive together are computed as a batch."""
        nonlocal queued
        if extras.attention and not engine.has_attention:
            raise HTTPException(422, f"attention: {engine.models[0]} has none")
        if queued >= limits.queue:  # before the body is read, so that memory is bounded too
            busy = f"the queue is full ({limits.queue} in hand); try again shortly"
            raise HTTPException(503, busy, {"Retry-After": "1"})
        queued += 1
        try:
            return await _answer(batcher, (await uploads.read(request), extras))
        finally:
            queued -= 1

    @app.exception_handler(RequestValidationError)
    async def in_one_line(_: Request, error: RequestValidationError) -> JSONResponse:
        causes = [f"{problem['loc'][-1]}: {problem['msg']}" for problem in error.errors()]
        return JSONResponse({"detail": "; ".join(causes)}, 422)

    return app


async def _answer(batcher: Batcher[Upload, CaptionReply], upload: Upload) -> CaptionReply:
    try:
        return await batcher.submit(upload)
    except ImageError as error:
        raise HTTPException(422, f"the upload: {error.cause}") from error
    except Exception as error:  # Its message may name files, which are not the client's business.
        logger.error("an upload could not be captioned: %r", error)
        raise HTTPException(500, "the model failed; the server's log has the cause") from error


def caption_uploads(captioner: Captioner, uploads: list[Upload]) -> list[CaptionReply | Exception]:
    """Images are decoded only now: a queue of pixels could be a hundred times one of files."""
    contents, asked = zip(*uploads, strict=True)
    preview = functools.partial(thumbnail, side=_PREVIEW_SIDE)
    outcomes = captioner.outcomes(
        [("the upload", content) for content in contents],
        attention=any(extras.attention for extras in asked),
        keep=preview if any(extras.preview for extras in asked) else None,
    )
    return [*map(_reply, outcomes, asked)]


def _reply(outcome: Captioned | ImageError, extras: Extras) -> CaptionReply | Exception:
    if isinstance(outcome, ImageError):
        return outcome
    caption, (_, _, (width, height), preview) = outcome
    described = caption.to_json(attention=extras.attention)
    shown = preview if extras.preview else None
    return CaptionReply(**described, width=width, height=height, preview=shown)
