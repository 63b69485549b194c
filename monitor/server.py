"""A token-authenticated HTTP server for the live page, standalone or in the Ray dashboard's Metrics tab.

The tab embeds Grafana once the health checks of Grafana and Prometheus succeed. This server responds to both checks.
"""

import asyncio
import hmac
import json
import os
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Self

from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from .history import History
from .page import build_page_data, read_plotly_script, render_live_page, render_login_page

# Ray's own login cookie. Browsers scope cookies by host, not by port, so one login authenticates both pages.
TOKEN_COOKIE = "ray-authentication-token"
HEALTH_RESPONSES = {
    "/api/health": {"database": "ok"},
    "/api/v1/query": {"status": "success", "data": {"resultType": "vector", "result": []}},
}
PAGE_ROUTES = ("/", "/d/{dashboard:.*}", "/d-solo/{panel:.*}")
LOOPBACK_HOSTS = {"127.0.0.1", "localhost"}


class CurvesServer:
    def __init__(self, run_path: Path, get_token: Callable[[], str], host: str = "127.0.0.1", port: int = 0) -> None:
        self._runs = {run_path.resolve().name: History(run_path)}
        self._get_token = get_token
        self._address = (host, port)
        self._history_lock = asyncio.Lock()
        self._stop_event = asyncio.Event()

    def __enter__(self) -> Self:
        listener = socket.create_server(self._address)
        self.url = f"http://{self._address[0]}:{listener.getsockname()[1]}"
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_until_complete, args=[self._serve_requests(listener)], name="curves", daemon=True
        )
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._stop_event.set)
        self._thread.join()
        self._loop.close()

    def get_ray_environment(self) -> dict[str, str]:
        """Return the variables that make a Ray head embed this page, or none if the user has configured Grafana."""
        if os.environ.get("RAY_GRAFANA_HOST") or os.environ.get("RAY_PROMETHEUS_HOST"):
            return {}
        return {"RAY_GRAFANA_HOST": self.url, "RAY_PROMETHEUS_HOST": self.url}

    async def _serve_requests(self, listener: socket.socket) -> None:
        app = web.Application(middlewares=[self._authenticate_request])
        app.add_routes([web.get(path, self._handle_health_check) for path in HEALTH_RESPONSES])
        app.add_routes([web.get(path, self._handle_page) for path in PAGE_ROUTES])
        app.add_routes([web.post(path, self._handle_login) for path in PAGE_ROUTES])
        app.add_routes([web.get("/data", self._handle_data), web.get("/plotly.js", self._handle_plotly_script)])
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        await web.SockSite(runner, listener).start()
        await self._stop_event.wait()
        await runner.cleanup()

    @web.middleware
    async def _authenticate_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        tokens = request.cookies.get(TOKEN_COOKIE, ""), request.headers.get("Authorization", "").removeprefix("Bearer ")
        is_public_route = request.match_info.handler in (self._handle_health_check, self._handle_login)
        if is_public_route or any(map(self._is_valid_token, tokens)):
            return await handler(request)
        # The two LOOPBACK_HOSTS have separate cookies, so redirect to the one in the dashboard's URL.
        referrer_host = URL(request.headers.get("Referer", "")).host
        if referrer_host and {referrer_host, request.url.host} == LOOPBACK_HOSTS and "moved" not in request.query:
            raise web.HTTPFound(request.url.with_host(referrer_host).update_query(moved=1))
        return _build_html_response(render_login_page(), status=401)

    def _is_valid_token(self, token: str) -> bool:
        return bool(token) and hmac.compare_digest(ascii(token), ascii(self._get_token()))

    async def _handle_login(self, request: web.Request) -> web.Response:
        token = str((await request.post()).get("token", "")).strip()
        if not self._is_valid_token(token):
            return _build_html_response(render_login_page("The token is invalid."), status=403)
        response = web.Response(status=303, headers={"Location": str(request.rel_url)})
        response.set_cookie(TOKEN_COOKIE, token, httponly=True, samesite="Strict")
        return response

    async def _handle_health_check(self, request: web.Request) -> web.Response:
        return web.json_response(HEALTH_RESPONSES[request.path])

    async def _handle_page(self, request: web.Request) -> web.Response:
        return _build_html_response(render_live_page())

    async def _handle_plotly_script(self, request: web.Request) -> web.Response:
        headers = {"Cache-Control": "private, max-age=86400"}
        return web.Response(text=read_plotly_script(), content_type="text/javascript", headers=headers)

    async def _handle_data(self, request: web.Request) -> web.Response:
        # In a thread, so that the first read of a long log does not block Ray's health checks.
        async with self._history_lock:
            data = await asyncio.to_thread(build_page_data, self._runs)
        text = json.dumps(data, separators=(",", ":"))
        response = web.json_response(text=text, headers={"Cache-Control": "no-store"})
        response.enable_compression()
        return response


def _build_html_response(text: str, status: int = 200) -> web.Response:
    return web.Response(text=text, status=status, content_type="text/html", headers={"Cache-Control": "no-store"})
