"""The page on which a finished job is checked. It loads no model."""

from collections.abc import Collection
from typing import Annotated

from fastapi import Body, FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse

from extract.base.errors import Error
from extract.base.paths import PathLike, printable
from extract.images.decoding import load_image
from pipelines.captioning.batch.review import Review
from pipelines.pages import render, thumbnail
from pipelines.server.app import PREVIEW_SIDE
from pipelines.server.guards import own_site_only


def create_review_app(
    results: PathLike, format: str | None = None, *, hosts: Collection[str] = ()
) -> FastAPI:
    """`results` is what `caption --out` wrote, in that `format`. `hosts` is as for `create_app`."""
    review, app = Review(results, format), FastAPI(openapi_url=None)
    app.add_middleware(own_site_only, hosts=hosts)
    job = printable(review.path.resolve())
    page = render("server", {"job": job}, ["cards.js", "review.js"], job=review.path.name)

    @app.get("/")
    def front_page() -> HTMLResponse:
        return HTMLResponse(page)

    @app.get("/api/captions")
    def captions() -> JSONResponse:
        return JSONResponse(review.cards())

    @app.get("/api/picture")
    def picture(image: str) -> tuple[str, int, int]:
        return load_image(review.picture(image), lambda it: (thumbnail(it, PREVIEW_SIDE), *it.size))

    @app.post("/api/corrections")
    def save(corrections: Annotated[dict[str, tuple[str, str]], Body()]) -> dict[str, str | None]:
        return review.save(corrections)

    @app.exception_handler(Error)
    @app.exception_handler(OSError)
    def in_one_line(_: Request, error: Exception) -> JSONResponse:
        return JSONResponse({"detail": printable(str(error))}, 409)

    return app
