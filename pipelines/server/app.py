"""The routes."""

import functools
import logging
from dataclasses import dataclass, replace
from importlib.metadata import version

from fastapi import FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse

from extract.base.paths import IMAGE_SUFFIXES
from extract.images import ImageError
from pipelines.captioning.captioner import Captioned, Captioner
from pipelines.pages import describe, render, thumbnail
from pipelines.server.batching import Batcher
from pipelines.server.schema import REFUSALS, UPLOAD_BODY, CaptionReply, Info, Limits
from pipelines.server.uploads import Uploads

logger = logging.getLogger(__name__)

_PREVIEW_SIDE = 1024
_MOST_CONNECTIONS = 6  # that a browser opens to one host


@dataclass(frozen=True)
class _Upload:
    content: bytes
    attention: bool
    preview: bool


def create_app(captioner: Captioner, limits: Limits | None = None) -> FastAPI:
    """An ASGI application, to serve alone or to mount in another."""
    limits = limits or Limits()
    # FastAPI's own documentation pages load their scripts from the internet.
    app = FastAPI(title="captioner", version=version("captioner"), docs_url=None, redoc_url=None)
    batcher: Batcher[_Upload, CaptionReply] = Batcher(
        functools.partial(_caption_uploads, captioner), captioner.batch_size
    )
    models = captioner.engine.about.models
    for_script = limits.model_dump() | {
        "suffixes": sorted(IMAGE_SUFFIXES),
        "at_once": min(captioner.batch_size, limits.queue, _MOST_CONNECTIONS),
        "patience_seconds": 3 * limits.upload_seconds,  # to arrive, to wait and to be computed
    }
    page = render("server", for_script, models=models, limits=limits)
    uploads = app.state.uploads = Uploads(limits)
    queued = 0

    @app.get("/", include_in_schema=False)
    async def front_page() -> HTMLResponse:
        return HTMLResponse(page)

    @app.get("/api/info", operation_id="info")
    async def info() -> Info:
        """What is loaded, and the limits. It also serves as a health check."""
        return Info(
            models=models,
            stages=captioner.engine.about.stages,
            batch_size=captioner.batch_size,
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
    async def caption(
        request: Request, attention: bool = False, preview: bool = False
    ) -> CaptionReply:
        """Caption one image. Requests that arrive together are computed as a batch."""
        nonlocal queued
        if queued >= limits.queue:  # before the body is read, so that memory is bounded too
            busy = f"the queue is full ({limits.queue} in hand); try again shortly"
            raise HTTPException(503, busy, {"Retry-After": "1"})
        queued += 1
        try:
            content = await uploads.read(request)
            return await _answer(batcher, _Upload(content, attention, preview))
        finally:
            queued -= 1

    @app.exception_handler(RequestValidationError)
    async def in_one_line(_: Request, error: RequestValidationError) -> JSONResponse:
        causes = [f"{problem['loc'][-1]}: {problem['msg']}" for problem in error.errors()]
        return JSONResponse({"detail": "; ".join(causes)}, 422)

    return app


async def _answer(batcher: Batcher[_Upload, CaptionReply], upload: _Upload) -> CaptionReply:
    try:
        return await batcher.submit(upload)
    except ImageError as error:
        raise HTTPException(422, str(error)) from error
    except Exception as error:  # Its message may name files, which are not the client's business.
        logger.error("an upload could not be captioned: %r", error)
        raise HTTPException(500, "the model failed; the server's log has the cause") from error


def _caption_uploads(
    captioner: Captioner, uploads: list[_Upload]
) -> list[CaptionReply | Exception]:
    """Images are decoded only now: a queue of pixels could be a hundred times one of files."""
    preview = functools.partial(thumbnail, side=_PREVIEW_SIDE)
    outcomes = captioner.outcomes(
        [upload.content for upload in uploads],
        attention=any(upload.attention for upload in uploads),
        keep=preview if any(upload.preview for upload in uploads) else None,
    )
    return [_reply(upload, outcome) for upload, outcome in zip(uploads, outcomes, strict=True)]


def _reply(upload: _Upload, outcome: Captioned | ImageError) -> CaptionReply | Exception:
    if isinstance(outcome, ImageError):
        return ImageError("the upload", outcome.cause)
    caption, (width, height), preview = outcome
    return CaptionReply(
        **describe(caption if upload.attention else replace(caption, attention=None)),
        width=width,
        height=height,
        preview=preview if upload.preview else None,
    )
