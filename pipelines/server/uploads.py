"""Reading a request's one file, within limits of size and time."""

import asyncio

from fastapi import HTTPException, Request
from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect
from starlette.types import Message

from pipelines.server.schema import Limits

_HOW = "send one image file as the body, or as the only file of a form"


async def read_upload(request: Request, limits: Limits) -> bytes:
    limited = _with_size_limit(request, limits.upload_bytes)
    is_form = request.headers.get("content-type", "").lower().startswith("multipart/form-data")
    try:
        async with asyncio.timeout(limits.upload_seconds):
            content = await (_only_file(limited) if is_form else limited.body())
    except TimeoutError as error:
        raise HTTPException(408, f"the upload took over {limits.upload_seconds:g} s") from error
    except ClientDisconnect as error:
        raise HTTPException(400, "the upload was broken off") from error
    if not content:
        raise HTTPException(400, f"the upload is empty; {_HOW}")
    return content


def _with_size_limit(request: Request, limit: int) -> Request:
    """Bytes are counted as they come, since a chunked body declares no length."""
    too_large = HTTPException(413, f"the upload is above the limit of {limit / 1e6:g} MB")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    received = 0

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        received += len(message.get("body", b""))
        if received > limit:
            raise too_large
        return message

    return Request(request.scope, receive)


async def _only_file(request: Request) -> bytes:
    async with request.form() as form:
        files = [value for _, value in form.multi_items() if isinstance(value, UploadFile)]
        if len(files) != 1:
            raise HTTPException(400, f"the form holds {len(files)} files; {_HOW}")
        return await files[0].read()
