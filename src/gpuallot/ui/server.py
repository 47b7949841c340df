"""The page's HTTP routes, and who may use them."""

import re
from importlib.resources import files
from typing import Final

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from gpuallot.kube.client import KubeError
from gpuallot.ui.feed import Feed

# Any port, since a tunnel may give the page another.
_LOOPBACK: Final = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?", re.IGNORECASE)
_HEADERS: Final = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_TYPES: Final = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
_PERIODS: Final = {"1h": 3600, "24h": 86400, "7d": 7 * 86400, "30d": 30 * 86400, "90d": 90 * 86400}
_GROUPINGS: Final = ("namespace", "queue", "model")


def application(feed: Feed) -> web.Application:
    """The page's files, and the two addresses from which it gets its figures."""

    async def overview(request: web.Request) -> web.Response:
        return _json(msgspec.json.encode(await feed.update(request.query.get("known"))))

    async def history(request: web.Request) -> web.Response:
        since, by = request.query.get("since", "24h"), request.query.get("by", "namespace")
        if since not in _PERIODS:
            raise web.HTTPBadRequest(text=f"since must be one of {', '.join(_PERIODS)}\n")
        if by not in _GROUPINGS:
            raise web.HTTPBadRequest(text=f"by must be one of {', '.join(_GROUPINGS)}\n")
        try:
            return _json(await feed.history(since_seconds=_PERIODS[since], by=by))
        except KubeError as error:
            raise web.HTTPBadGateway(text=f"{error}\n") from None

    app = web.Application(middlewares=[_guard])
    app.on_response_prepare.append(_add_headers)
    app.add_routes([web.get("/api/overview", overview), web.get("/api/history", history)])
    for file in (files("gpuallot.ui") / "page").iterdir():
        if content_type := _TYPES.get(file.name.rpartition(".")[2]):
            path = "/" if file.name == "index.html" else f"/{file.name}"
            app.router.add_get(path, _constant(file.read_bytes(), content_type))
    return app


def _json(body: bytes) -> web.Response:
    return web.Response(body=body, content_type="application/json")


def _constant(body: bytes, content_type: str) -> Handler:
    async def answer(_request: web.Request) -> web.Response:
        return web.Response(body=body, content_type=content_type, charset="utf-8")

    return answer


@web.middleware
async def _guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Keep the user's credentials from the other sites that their browser has open."""
    # A site can point its own name at 127.0.0.1, and the browser then lets it read the answers.
    host = request.headers.get("Host", "")
    if not _LOOPBACK.fullmatch(host):
        raise web.HTTPForbidden(text="gpuallot ui answers only as 127.0.0.1 or localhost\n")
    is_foreign = request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin")
    # A shared link is followed from another site, to the page itself, which holds no figures.
    if request.headers.get("Origin", f"http://{host}") != f"http://{host}" or (
        is_foreign and request.path != "/"
    ):
        raise web.HTTPForbidden(text="gpuallot ui answers only its own page\n")
    return await handler(request)


async def _add_headers(_request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
