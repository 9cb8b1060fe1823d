"""What is let in: our own site's requests, with one file within limits of size and time."""

import asyncio
import re
from collections.abc import Collection

from fastapi import HTTPException, Request
from starlette.datastructures import Headers, UploadFile
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pipelines.server.schema import Limits

_HOW = "send one image file as the body, or as the only file of a form"
# Any site can point a name of its own at this machine, but not these.
NOBODYS_NAME = re.compile(r"localhost|[\d.]+|\[?[\da-f]*:[\da-f:.]+\]?")


def own_site_only(app: ASGIApp, hosts: Collection[str]) -> ASGIApp:
    """Middleware. A `Host` or an `Origin` may also have one of the names in `hosts`."""
    allowed = {*map(_name_in, hosts)}

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        refused = None
        if scope["type"] == "http":
            host, origin = (Headers(scope=scope).get(name, "") for name in ("host", "origin"))
            name, listening = _name_in(host), (scope.get("server") or [None])[0]
            if not (NOBODYS_NAME.fullmatch(name) or name in (listening, *allowed)):
                refused = f"the Host {host!r}"
            elif origin and origin.partition("://")[2] != host and _name_in(origin) not in allowed:
                refused = f"the Origin {origin!r}"
        detail = f"{refused} is another site's; if it is yours, name it with --allow-host"
        await (JSONResponse({"detail": detail}, 403) if refused else app)(scope, receive, send)

    return guarded


def _name_in(address: str) -> str:
    return re.sub(r"^\w+://|(:\d+)?/?$", "", address.lower())


class Uploads:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._deadlines: set[asyncio.Timeout] = set()
        self._stopping = False

    async def read(self, request: Request) -> bytes:
        limited = _with_size_limit(request, self._limits.upload_bytes)
        is_form = request.headers.get("content-type", "").lower().startswith("multipart/form-data")
        seconds = self._limits.upload_seconds
        deadline = asyncio.timeout(0 if self._stopping else seconds)
        try:
            async with deadline:
                self._deadlines.add(deadline)
                content = await (_only_file(limited) if is_form else limited.body())
        except TimeoutError as error:
            if self._stopping:
                raise HTTPException(503, "the server is stopping", {"Retry-After": "1"}) from error
            raise HTTPException(408, f"the upload took over {seconds:g} s") from error
        except ClientDisconnect as error:
            raise HTTPException(400, "the upload was broken off") from error
        finally:
            self._deadlines.discard(deadline)
        if not content:
            raise HTTPException(400, f"the upload is empty; {_HOW}")
        return content

    def stop(self) -> None:
        """Refuse those still arriving, since a stalled one would hold the server up."""
        self._stopping = True
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(0)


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
    try:
        async with request.form() as form:
            files = [value for _, value in form.multi_items() if isinstance(value, UploadFile)]
            if len(files) != 1:
                raise HTTPException(400, f"the form holds {len(files)} files; {_HOW}")
            return await files[0].read()
    except ValueError as error:  # the parser's, which older Starlette lets through
        raise HTTPException(400, f"the form cannot be read; {_HOW}") from error
