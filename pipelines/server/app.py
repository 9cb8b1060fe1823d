"""The routes, and the batches in which they are answered."""

import asyncio
import functools
import logging
from collections import deque
from collections.abc import Callable, Collection
from importlib.metadata import version
from itertools import groupby
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse

from extract.base.errors import SettingsError
from extract.base.paths import IMAGE_SUFFIXES
from extract.images.decoding import ImageError
from pipelines.captioning.captioner import Captioned, Captioner
from pipelines.pages import render, thumbnail
from pipelines.server.guards import Uploads, own_site_only
from pipelines.server.schema import REFUSALS, UPLOAD_BODY, CaptionReply, Extras, Info, Limits

logger = logging.getLogger(__name__)

PREVIEW_SIDE = 1024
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
    scripts = ["cards.js", "uploads.js"]
    page = render("server", for_script, scripts, job="", models=engine.models, limits=limits)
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
            reply = await batcher.submit((await uploads.read(request), extras))
        finally:
            queued -= 1
        if isinstance(reply, ImageError | SettingsError):
            raise HTTPException(422, str(reply))
        if isinstance(reply, Exception):  # It may name files, which are not the client's business.
            logger.error("an upload could not be captioned: %r", reply)
            raise HTTPException(500, "the model failed; the server's log has the cause")
        return reply

    @app.exception_handler(RequestValidationError)
    async def in_one_line(_: Request, error: RequestValidationError) -> JSONResponse:
        causes = [f"{problem['loc'][-1]}: {problem['msg']}" for problem in error.errors()]
        return JSONResponse({"detail": "; ".join(causes)}, 422)

    return app


def caption_uploads(captioner: Captioner, uploads: list[Upload]) -> list[CaptionReply | Exception]:
    """Images are decoded only now: a queue of pixels could be a hundred times one of files."""
    alike = [[*its] for _, its in groupby(uploads, lambda upload: upload[1].steering())]
    if len(alike) > 1:
        return [reply for group in alike for reply in caption_uploads(captioner, group)]
    asked = [extras for _, extras in uploads]
    preview = functools.partial(thumbnail, side=PREVIEW_SIDE)
    outcomes = captioner.outcomes(
        [("the upload", content) for content, _ in uploads],
        asked[0].steering(),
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


class Batcher:
    """Runs one batch at a time, off the event loop. What arrives meanwhile forms the next.

    So a lone request never waits for company, and batches grow with the load.
    """

    def __init__(self, work: Callable[[list[Any]], list[Any]], batch_size: int) -> None:
        self._work, self._batch_size = work, batch_size
        self._waiting: deque[tuple[Any, asyncio.Future[Any]]] = deque()
        self._worker: asyncio.Task[None] | None = None

    async def submit(self, job: Any) -> Any:
        """Its result, or the exception that it caused."""
        self._waiting.append((job, answer := asyncio.get_running_loop().create_future()))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._drain())
        return await answer

    async def _drain(self) -> None:
        while self._waiting:
            size = min(self._batch_size, len(self._waiting))
            batch = [self._waiting.popleft() for _ in range(size)]
            outcomes = await asyncio.to_thread(self._attempt, [job for job, _ in batch])
            for (_, answer), outcome in zip(batch, outcomes, strict=True):
                if not answer.cancelled():
                    answer.set_result(outcome)

    def _attempt(self, jobs: list[Any]) -> list[Any]:
        """A batch that fails is done again job by job, so that one cannot sink the others."""
        try:
            return self._work(jobs)
        except Exception as error:
            if len(jobs) == 1:
                return [error]
        return [outcome for job in jobs for outcome in self._attempt([job])]
