"""Middleware that identifies, counts and authenticates each request, and limits its body before it is parsed."""

import asyncio
import logging
import secrets
from contextlib import suppress
from hmac import compare_digest

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from saco.serving.logs import describe_exception
from saco.serving.metrics import ServerMetrics
from saco.serving.schema import CLIENT_CLOSED_REQUEST, build_error_response

MAX_BODY_BYTES = 2**17  # the longest prompt, with every character escaped
BODY_TIMEOUT_SECONDS = 10
PUBLIC_PATHS = ("/health", "/docs", "/openapi.json")
IMAGES_PATH_PREFIX = "/v1/images/"
UNSUPPORTED_PATHS = ("/v1/images/edits", "/v1/images/variations")
_CLOSE_CONNECTION = {"Connection": "close"}  # since the rest of the body is never read

logger = logging.getLogger(__name__)


def _build_too_large_response() -> Response:
    message = f"The request body exceeds the limit of {MAX_BODY_BYTES:,} bytes."
    return build_error_response(413, "request_too_large", message, headers=_CLOSE_CONNECTION)


async def _reject_unsupported_request(path: str, receive: Receive) -> Response:
    """Discard the upload first, since a client whose upload is interrupted reports a connection error."""
    with suppress(TimeoutError):
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            while (await receive()).get("more_body"):
                pass
    message = f"{path} is unsupported: the server only generates images from text, at /v1/images/generations."
    return build_error_response(400, "unsupported", message)


class RequestTrackingMiddleware:
    """Sets `x-request-id` on every response, and counts every request under `IMAGES_PATH_PREFIX`."""

    def __init__(self, app: ASGIApp, metrics: ServerMetrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request_id = f"req_{secrets.token_hex(12)}"
        scope.setdefault("state", {})["request_id"] = request_id
        has_response_started = False

        async def send_with_request_id(message: Message) -> None:
            nonlocal has_response_started
            if message["type"] == "http.response.start":
                has_response_started = True
                MutableHeaders(scope=message)["x-request-id"] = request_id
                if scope["path"].startswith(IMAGES_PATH_PREFIX):
                    self._metrics.request_count.labels(message["status"]).inc()
            await send(message)

        try:
            await self._app(scope, receive, send_with_request_id)
        except Exception as error:
            logger.error("Request %s failed: %s", request_id, describe_exception(error))
            if not has_response_started:
                response = build_error_response(500, None, "The request failed. The server's log has the cause.")
                await response(scope, receive, send_with_request_id)


class RequestGuardMiddleware:
    """Requires `api_key`, unless it is empty, on every path except `PUBLIC_PATHS`."""

    def __init__(self, app: ASGIApp, api_key: str) -> None:
        self._app, self._api_key = app, api_key.encode(errors="surrogateescape")

    def _is_authorized(self, path: str, headers: Headers) -> bool:
        if not self._api_key or path in PUBLIC_PATHS:
            return True
        scheme, _, token = headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and compare_digest(token.strip().encode("latin-1"), self._api_key)

    async def _read_body(self, scope: Scope, receive: Receive) -> bytes | Response:
        """Return the whole body, or the error response that rejects the request."""
        headers = Headers(scope=scope)
        if not self._is_authorized(scope["path"], headers):
            challenge = {"WWW-Authenticate": "Bearer"}
            return build_error_response(401, "invalid_api_key", "The API key is missing or invalid.", headers=challenge)
        if scope["path"] in UNSUPPORTED_PATHS:
            return await _reject_unsupported_request(scope["path"], receive)
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return _build_too_large_response()
        body = b""
        try:
            async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
                while True:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        return Response(status_code=CLIENT_CLOSED_REQUEST)
                    body += message.get("body", b"")
                    if len(body) > MAX_BODY_BYTES:
                        return _build_too_large_response()
                    if not message.get("more_body"):
                        return body
        except TimeoutError:
            reason = f"The request body did not arrive within {BODY_TIMEOUT_SECONDS} seconds."
            return build_error_response(408, "request_timeout", reason, headers=_CLOSE_CONNECTION)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        body = await self._read_body(scope, receive)
        if isinstance(body, Response):
            return await body(scope, receive, send)
        buffered_messages: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_buffered() -> Message:
            return buffered_messages.pop() if buffered_messages else await receive()

        await self._app(scope, receive_buffered, send)
