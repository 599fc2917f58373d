"""The FastAPI application and its routes."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, PlainTextResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from saco.books.book import Book
from saco.core.errors import SacoError
from saco.engine.model import Model
from saco.serving import schema
from saco.serving.docs_page import render_docs_page
from saco.serving.guard import RequestGuardMiddleware, RequestTrackingMiddleware
from saco.serving.images import ImageService
from saco.serving.metrics import ServerMetrics
from saco.serving.schema import build_error_response

STALL_CHECK_INTERVAL_SECONDS = 1
MAX_FIELD_NAME_LENGTH = 64  # in an error message; the name of an unknown field comes from the client
ERROR_CODES = {"missing": "missing_required_parameter", "extra_forbidden": "unknown_parameter"}  # by pydantic's type


def _declare_errors(*status_codes: int) -> dict[int | str, dict[str, Any]]:
    """Return a route's `responses` for the OpenAPI schema."""
    return {str(status_code): {"model": schema.Error} for status_code in (*status_codes, "default")}


def _handle_invalid_request(request: Request, error: Exception) -> Response:
    """Return an error that names the invalid field, and never echoes its value."""
    if isinstance(error, HTTPException):
        detail = "This path is unsupported. /docs lists the paths." if error.status_code == 404 else error.detail
        return build_error_response(error.status_code, None, detail, headers=dict(error.headers or {}))
    if not isinstance(error, RequestValidationError):
        return build_error_response(400, "invalid_value", str(error), "prompt")
    first_error = error.errors()[0]
    location, field_name = first_error["loc"], None  # ("body", field name), or ("body", offset) for invalid JSON
    if len(location) > 1 and isinstance(location[1], str):
        field_name = ascii(location[1])[1:-1][:MAX_FIELD_NAME_LENGTH]
    message = f"{field_name or 'The body must be JSON'}: {first_error['msg']}."
    return build_error_response(400, ERROR_CODES.get(first_error["type"], "invalid_value"), message, field_name)


def create_app(
    model: Model, book: Book, *, api_key: str = "", queue_capacity: int = 128, log_prompts: bool = False
) -> FastAPI:
    """Return an application that serves `model` under Rewind with `book`. `queue_capacity` counts images."""
    metrics = ServerMetrics(log_prompts)
    service = ImageService(model, book, queue_capacity, metrics)
    service.warm_up()
    model_info = schema.Model(id=model.spec.name, created=int(time.time()), sizes=service.sizes)
    request_model = schema.create_request_model(service.sizes)
    # RequestGuardMiddleware checks the key. This dependency only declares it in the OpenAPI schema.
    security = [Depends(HTTPBearer(auto_error=False))] if api_key else []

    async def monitor_worker() -> None:
        while True:
            await asyncio.sleep(STALL_CHECK_INTERVAL_SECONDS)
            service.queue.abort_if_stalled()

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        monitor_task = asyncio.create_task(monitor_worker())
        yield
        monitor_task.cancel()
        service.close()

    # FastAPI's own documentation pages load their scripts from a CDN.
    app = FastAPI(title="SaCo", version=version("saco"), lifespan=lifespan, docs_url=None, redoc_url=None)
    app.state.service = service
    app.add_middleware(RequestGuardMiddleware, api_key=api_key)
    app.add_middleware(RequestTrackingMiddleware, metrics=metrics)  # the outermost, so that it sees every response
    for error_type in (HTTPException, RequestValidationError, SacoError):
        app.add_exception_handler(error_type, _handle_invalid_request)

    @app.post(
        "/v1/images/generations",
        response_model=schema.Images,
        responses=_declare_errors(400, 413, 429, 503),
        dependencies=security,
    )
    async def generate_images(body: request_model, request: Request) -> Response:  # type: ignore[valid-type]
        """A refused prompt or a withheld image gives status 400 with the code moderation_blocked."""
        return await service.handle_request(body, request)

    @app.get("/v1/models", responses=_declare_errors(), dependencies=security)
    async def list_models() -> schema.Models:
        return schema.Models(data=[model_info])

    @app.get("/v1/models/{model}", responses=_declare_errors(404), dependencies=security, response_model=schema.Model)
    async def retrieve_model(model: str) -> schema.Model | Response:
        if model != model_info.id:
            return build_error_response(404, "model_not_found", f"The only model is {model_info.id}.", "model")
        return model_info

    # Here and below, `name` fixes the route's operationId in the OpenAPI schema.
    @app.get("/health", name="health", responses=_declare_errors(503), response_model=schema.Health)
    async def get_health() -> schema.Health | Response:
        """The status is 503 while generation fails, or verdicts cannot be logged."""
        if health_error := service.get_health_error():
            return build_error_response(503, None, health_error)
        return schema.Health()

    @app.get("/metrics", name="prometheus", response_class=PlainTextResponse, dependencies=security)
    async def get_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/docs", include_in_schema=False)
    async def get_docs_page() -> Response:
        return HTMLResponse(render_docs_page(app.openapi()))

    return app
