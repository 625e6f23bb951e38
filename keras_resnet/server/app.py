"""The aiohttp application: the routes of TF Serving's REST API, and the limits on request bodies."""

import asyncio
import contextlib
import ipaddress
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http import HTTPStatus
from importlib import resources
from typing import Any
from urllib.parse import unquote

import jinja2
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from keras_resnet.config.preprocessing import BandRanges
from keras_resnet.server import batching, protocol
from keras_resnet.server.protocol import RequestError

UPLOAD_TIMEOUT_SECONDS = 30
_LARGE_BODY_BYTES = 2**20
# Above this total, large uploads are rejected. Small ones never are, so that they cannot be starved.
_MAX_BUFFERED_BYTES = 2**29
_LARGE_RESPONSE_VALUES = 2**14
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:; "
    "connect-src 'self'; frame-ancestors 'none'"
)
_MODEL_PATH_PATTERN = (
    r"(?i:/v1/models/(?P<name>[^/:]+)(/versions/(?P<version>[0-9]{1,19})|/labels/(?P<label>[^/:]+))?)"
)
_PATH_PATTERNS = {
    "GET": re.compile(_MODEL_PATH_PATTERN + "(/(?P<action>metadata))?"),
    "POST": re.compile(_MODEL_PATH_PATTERN + ":(?P<action>predict)"),
}


@dataclass(frozen=True)
class Route:
    """A parsed request path. `action` is "status", "metadata" or "predict"."""

    action: str
    model_name: str
    version: int | None


@dataclass(frozen=True)
class ServableInfo:
    """The exported model that is served. `signatures` maps each signature name to its `SignatureDef`.

    `band_ranges` is set if "serving_default" takes multi-band arrays, to which the server then decodes TIFFs.
    """

    name: str
    version: str
    signatures: dict[str, Any]
    class_names: list[str]
    band_ranges: BandRanges | None = None


def parse_route(method: str, raw_path: str) -> Route:
    """Returns the route of a request, or raises `RequestError` with the status that TF Serving would give.

    `raw_path` is percent-encoded and includes any query string, since TF Serving matches it that way.
    """
    pattern = _PATH_PATTERNS.get(method)
    match = pattern.fullmatch(raw_path) if pattern else None
    if not match or int(match["version"] or 0) >= 2**63:
        status = HTTPStatus.BAD_REQUEST if raw_path.lower().startswith("/v1/") else HTTPStatus.NOT_FOUND
        raise RequestError(f"Malformed request: {method} {raw_path}", status)
    # TF Serving ignores the label of a status request.
    if (label := match["label"]) and match["action"]:
        raise RequestError(f"Unrecognized servable version label: {label}. This server has no labels.")
    version = int(match["version"]) if match["version"] else None
    return Route(match["action"] or "status", unquote(match["name"]), version)


def is_server_log_record(record: logging.LogRecord) -> bool:
    """Returns False for aiohttp's traceback about a client's invalid HTTP. For use as a logging filter."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


def is_loopback(host: str) -> bool:
    """Returns whether `host` is "localhost" or a loopback IP address."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _has_loopback_host(request: web.Request) -> bool:
    try:
        return is_loopback(request.url.host or "")
    except ValueError:
        return False


def _is_cross_origin(request: web.Request) -> bool:
    """Returns whether a browser sent `request` for a page of another origin. Other clients send no Origin."""
    # A reverse proxy may rewrite Host. Scripts cannot set Sec-Fetch-Site.
    if "Origin" not in request.headers or request.headers.get("Sec-Fetch-Site") == "same-origin":
        return False
    host = request.host.lower()
    return request.headers["Origin"].lower() not in (f"http://{host}", f"https://{host}")


@dataclass(eq=False)
class RestApi:
    """The request handlers for one servable.

    Attributes:
        servable: The model to serve.
        batcher: Runs the model. The caller starts its workers.
        max_body_bytes: The size limit of a request body.
        loopback_only: Whether the Host header must be a loopback address, which blocks DNS rebinding.
    """

    servable: ServableInfo
    batcher: batching.DynamicBatcher
    max_body_bytes: int
    loopback_only: bool

    def __post_init__(self) -> None:
        self._buffered_bytes = 0
        # One thread, since parsed JSON takes many times the memory of its text.
        self._json_executor = ThreadPoolExecutor(1, "large-json")

    def build_application(self) -> web.Application:
        """Returns an application with the REST API, and a test page at "/"."""
        app = web.Application(middlewares=[self._handle_errors])
        app.router.add_get("/", self._handle_index_page)
        app.router.add_route("*", "/{path:.*}", self._dispatch_request)
        return app

    @web.middleware
    async def _handle_errors(self, request: web.Request, handler: Callable[..., Awaitable[Any]]) -> Any:
        try:
            self._check_origin(request)
            return await handler(request)
        except RequestError as error:
            message, status = str(error), error.status
        except web.HTTPException as error:
            message, status = f"Malformed request: {request.method} {request.path}", HTTPStatus(error.status)
        headers = {"Retry-After": "1"} if status == HTTPStatus.SERVICE_UNAVAILABLE else None
        return web.json_response({"error": message}, status=status, headers=headers)

    def _check_origin(self, request: web.Request) -> None:
        if self.loopback_only and not _has_loopback_host(request):
            message = "Address this server as 127.0.0.1, or start it with --host."
            raise RequestError(message, HTTPStatus.FORBIDDEN)
        if _is_cross_origin(request):
            message = "Cross-origin requests are not allowed: the Origin header must match the Host header."
            raise RequestError(message, HTTPStatus.FORBIDDEN)

    def _check_model_spec(self, route: Route) -> None:
        name, version = self.servable.name, self.servable.version
        if route.model_name != name or route.version not in (None, int(version)):
            message = f"Servable not found. This server has version {version} of {name}."
            raise RequestError(message, HTTPStatus.NOT_FOUND)

    async def _handle_index_page(self, request: web.Request) -> web.Response:
        template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
        page = jinja2.Template(template, autoescape=True).render(servable=self.servable)
        body = page.encode(errors="replace")
        headers = {"Content-Security-Policy": _CONTENT_SECURITY_POLICY}
        return web.Response(body=body, content_type="text/html", charset="utf-8", headers=headers)

    async def _dispatch_request(self, request: web.Request) -> web.Response:
        route = parse_route(request.method, request.rel_url.raw_path_qs)
        if route.action == "predict":
            return await self._handle_predict(request, route)
        self._check_model_spec(route)
        name, version = self.servable.name, self.servable.version
        if route.action == "status":
            return web.json_response(protocol.build_status_response(version))
        return web.json_response(protocol.build_metadata_response(name, version, self.servable.signatures))

    def _check_body_size(self, byte_count: int) -> None:
        if byte_count > self.max_body_bytes:
            message = f"The body is over the limit of {self.max_body_bytes / 2**20:g} MB."
            raise RequestError(message, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)

    async def _receive_into(self, body: bytearray, request: web.Request) -> None:
        max_buffered_bytes = max(_MAX_BUFFERED_BYTES, self.max_body_bytes)
        try:
            async with asyncio.timeout(UPLOAD_TIMEOUT_SECONDS):
                async for chunk in request.content.iter_any():
                    body.extend(chunk)
                    self._buffered_bytes += len(chunk)
                    self._check_body_size(len(body))
                    if len(body) > _LARGE_BODY_BYTES and self._buffered_bytes > max_buffered_bytes:
                        raise RequestError("Too many large uploads at once.", HTTPStatus.SERVICE_UNAVAILABLE)
        except TimeoutError:
            message = f"The body took over {UPLOAD_TIMEOUT_SECONDS} seconds."
            raise RequestError(message, HTTPStatus.REQUEST_TIMEOUT) from None
        except (web.RequestPayloadError, ConnectionError):
            raise RequestError("The body is truncated or incorrectly encoded.") from None

    @contextlib.asynccontextmanager
    async def _read_body(self, request: web.Request) -> AsyncIterator[bytearray]:
        """Yields the request body, which counts toward the buffer limit until the context exits."""
        self._check_body_size(request.content_length or 0)
        body = bytearray()
        try:
            await self._receive_into(body, request)
            yield body
        finally:
            self._buffered_bytes -= len(body)

    async def _run_json_task[T](self, is_large: bool, task: Callable[..., T], *args: Any) -> T:
        """Returns `task(*args)`, running it outside the event loop if it `is_large`."""
        return await asyncio.wrap_future(self._json_executor.submit(task, *args)) if is_large else task(*args)

    def _parse_jobs(self, body: bytearray, route: Route) -> tuple[list[batching.InferenceJob], bool]:
        """Returns a job for each image in `body`, and whether the request is in the row format."""
        content = protocol.parse_request_body(body)
        self._check_model_spec(route)  # TF Serving reports an invalid body before an unknown model
        band_ranges = self.servable.band_ranges
        predict_request = protocol.parse_predict_request(content, self.servable.signatures, bool(band_ranges))
        return batching.create_inference_jobs(predict_request, band_ranges), predict_request.is_row_format

    async def _handle_predict(self, request: web.Request, route: Route) -> web.Response:
        async with self._read_body(request) as body:
            is_large = len(body) > _LARGE_BODY_BYTES
            jobs, is_row_format = await self._run_json_task(is_large, self._parse_jobs, body, route)
        self.batcher.submit_jobs(jobs)
        try:
            rows = await asyncio.gather(*(asyncio.wrap_future(job.result) for job in jobs))
        finally:
            for job in jobs:
                job.cancel()  # unfinished only if the client has disconnected or another image has failed
        if all(map(batching.get_output_error, rows)):
            raise RequestError(batching.get_output_error(rows[0]))
        is_large = protocol.count_output_values(rows) > _LARGE_RESPONSE_VALUES
        response = await self._run_json_task(is_large, protocol.encode_predict_response, rows, is_row_format)
        return web.Response(body=response, content_type="application/json")
