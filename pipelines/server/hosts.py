"""Refusing requests that another site's page has sent from the user's browser."""

import re
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

# Any site can point a name of its own at this machine, but not these.
NOBODYS_NAME = re.compile(r"localhost|[\d.]+|\[?[\da-f]*:[\da-f:.]+\]?")


def own_site_only(app: ASGIApp, hosts: Collection[str]) -> ASGIApp:
    """Middleware. A `Host` or an `Origin` may also have one of the names in `hosts`."""
    allowed = {*map(_name_in, hosts)}

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        refused = None
        if scope["type"] == "http":
            host, origin = (Headers(scope=scope).get(name, "") for name in ("host", "origin"))
            listening = (scope.get("server") or [None])[0]
            if not (
                NOBODYS_NAME.fullmatch(name := _name_in(host)) or name in (listening, *allowed)
            ):
                refused = f"the Host {host!r}"
            elif origin and origin.partition("://")[2] != host and _name_in(origin) not in allowed:
                refused = f"the Origin {origin!r}"
        detail = f"{refused} is another site's; if it is yours, name it with --allow-host"
        await (JSONResponse({"detail": detail}, 403) if refused else app)(scope, receive, send)

    return guarded


def _name_in(address: str) -> str:
    return re.sub(r"^\w+://|(:\d+)?/?$", "", address.lower())
