"""Handles an image generation request: validation, queueing, and the response."""

import asyncio
import base64
import io
import math
import secrets
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from PIL import Image

from saco.books.book import Book
from saco.core.errors import SacoError, SafetyError
from saco.engine.model import Model
from saco.engine.request import GenerationRequest
from saco.methods.rewind.method import Rewind
from saco.moderation.moderator import Moderator, Outcome
from saco.serving import schema
from saco.serving.metrics import ServerMetrics
from saco.serving.queue import Job, JobQueue, JobResult
from saco.serving.schema import CLIENT_CLOSED_REQUEST, MODERATION_BLOCKED, ImageRequest, build_error_response

PROBE_PROMPT = "a landscape"
LONG_PROMPT_CHARACTERS = 1000
WORKER_STOPPED_MESSAGE = "The generation thread has stopped."


class ImageSize(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


def _get_native_size(model: Model) -> ImageSize:
    height, width = model.size
    return ImageSize(width, height)


def select_nearest_size(native_sizes: Iterable[ImageSize], size: ImageSize) -> ImageSize:
    """Return the native size whose aspect ratio is nearest to that of `size`."""
    aspect_ratio = size.width / size.height
    return min(native_sizes, key=lambda native: abs(math.log(native.width / native.height / aspect_ratio)))


def _encode_image(body: ImageRequest, size: ImageSize, outcome: Outcome) -> str | None:
    """Return a delivered image in base64, in the requested format and size, and None for any other outcome."""
    if outcome.status != "delivered" or outcome.image is None:
        return None
    # No crop: the client gets the whole image that was checked, to which the verdict's box refers.
    image = outcome.image.resize(size, Image.Resampling.LANCZOS)
    buffer = io.BytesIO()
    quality = 100 if body.output_compression is None else body.output_compression
    image.save(buffer, body.output_format or "png", quality=quality, compress_level=1)
    return base64.b64encode(buffer.getvalue()).decode()


def _build_image_fields(body: ImageRequest, encoded_image: str) -> dict[str, str]:
    """Return the `b64_json` field, the `url` field, or both.

    Without `response_format`, OpenAI returns b64_json for gpt-image models and url for the others. LangChain and
    LibreChat rely on the latter, and clients of this server on b64_json for any `model`.
    """
    fields = {}
    if body.response_format != "url":
        fields["b64_json"] = encoded_image
    defaults_to_url = body.model and not body.model.startswith("gpt-image")
    if body.response_format == "url" or (body.response_format is None and defaults_to_url):
        fields["url"] = f"data:image/{body.output_format or 'png'};base64,{encoded_image}"
    return fields


def _mark_withheld(outcome: Outcome) -> Outcome:
    """Return the outcome to log for an image of a request that gets an error response."""
    if outcome.status == "pixelated":
        return replace(outcome, status="withheld", reason="NudeNet found nudity.")
    if outcome.status == "delivered":
        return replace(outcome, status="withheld", reason="Another image of its request could not be sent.")
    return outcome


def _create_requests(body: ImageRequest) -> list[GenerationRequest]:
    """Screen the prompt once, and return one request per image. Raise `SafetyError` if the prompt is sensitive."""
    first_seed = secrets.randbelow(2**32) if body.seed is None else body.seed
    request = GenerationRequest(body.prompt, first_seed)
    if request.sensitive:
        raise SafetyError("The server refuses sensitive prompts.")
    return [request.with_seed(first_seed + offset) for offset in range(body.n or 1)]


class ImageService:
    """Serves `model` at each of its aspect ratios, under Rewind with `book`."""

    def __init__(self, model: Model, book: Book, queue_capacity: int, metrics: ServerMetrics) -> None:
        rewind = Rewind(book)
        self._moderators_by_size = {
            _get_native_size(variant): Moderator(variant, rewind, book)
            for variant in model.list_aspect_ratio_variants()
        }
        self._default_size, self._metrics = _get_native_size(model), metrics
        # Long prompts are screened in their own thread, so that short ones do not queue behind them.
        self._short_prompt_executor, self._long_prompt_executor = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self.max_active_requests: float = math.inf  # the HTTP server lowers it to fit its connection limit
        self._active_request_count = 0
        self._screening_image_count = 0  # of the admitted requests that are not yet in the queue
        self.queue = JobQueue(queue_capacity, metrics.batch_size.observe, self._create_probe_job)
        metrics.queue_length.set_function(self.queue.__len__)

    @property
    def sizes(self) -> list[str]:
        return [str(size) for size in self._moderators_by_size]

    def _create_probe_job(self) -> Job:
        return Job(self._moderators_by_size[self._default_size], GenerationRequest(PROBE_PROMPT, 0), lambda _: None)

    def warm_up(self) -> None:
        """Generate one image, so that a load error prevents startup, and the first request has no loading delay."""
        job = self._create_probe_job()
        try:
            # This loads the text encoder, whose loading time must not count in the queue's time per image.
            job.moderator.model.backbone.text.encode([PROBE_PROMPT])
            self.queue.submit_jobs([job])
            outcome = job.future.result().outcome
            if outcome.status == "failed":
                raise SacoError(f"The model failed to generate the warm-up image: {outcome.reason}")
        except Exception:
            self.close()
            raise

    def close(self) -> None:
        """Finish the accepted jobs, flush the log, and stop the threads."""
        self._short_prompt_executor.shutdown()
        self._long_prompt_executor.shutdown()
        self.queue.close()
        self._metrics.verdict_log.close()

    def get_health_error(self) -> str | None:
        """Return why the server is unhealthy, or None."""
        if self.queue.abort_reason:
            return WORKER_STOPPED_MESSAGE
        if self.queue.is_probe_failing:
            return "The model fails to generate or check images. The server's log has the cause."
        if log_error := self._metrics.verdict_log.get_error():
            return f"Verdicts cannot be written to standard output: {log_error}."
        return None

    async def handle_request(self, body: ImageRequest, http_request: Request) -> Response:
        if body.stream:
            message = "stream must be false, since no image is sent before its verdict."
            return build_error_response(400, "invalid_value", message, "stream")
        has_capacity = self.queue.has_capacity(body.n or 1, self._screening_image_count)
        if not has_capacity or self._active_request_count >= self.max_active_requests:
            seconds = max(math.ceil(self.queue.estimate_wait_seconds(self._screening_image_count)), 1)
            message = f"The queue is full. Try again in {seconds} s."
            return build_error_response(429, "rate_limit_exceeded", message, headers={"Retry-After": str(seconds)})
        self._active_request_count += 1
        try:
            return await self._generate_response(body, http_request)
        finally:
            self._active_request_count -= 1

    async def _generate_response(self, body: ImageRequest, http_request: Request) -> Response:
        request_id, start_time = http_request.state.request_id, time.monotonic()
        try:
            requests = await self._screen_prompt(body)
        except SafetyError:
            self._metrics.record_outcome(request_id, Outcome("refused", reason="The prompt is sensitive."))
            return build_error_response(400, MODERATION_BLOCKED, "The prompt was refused by moderation.", "prompt")
        size = self._default_size if body.size in (None, "auto") else ImageSize(*map(int, str(body.size).split("x")))
        moderator = self._moderators_by_size[select_nearest_size(self._moderators_by_size, size)]
        jobs = [Job(moderator, request, partial(_encode_image, body, size)) for request in requests]
        self.queue.submit_jobs(jobs)
        results = await self._wait_for_results(jobs, http_request)
        self._metrics.request_seconds.observe(time.monotonic() - start_time)
        if results is None:
            return Response(status_code=CLIENT_CLOSED_REQUEST)
        return self._log_and_respond(results, request_id, body, size)

    async def _screen_prompt(self, body: ImageRequest) -> list[GenerationRequest]:
        """Run `_create_requests` off the event loop. Meanwhile its images count against the queue's capacity."""
        is_long = len(body.prompt) > LONG_PROMPT_CHARACTERS
        executor = self._long_prompt_executor if is_long else self._short_prompt_executor
        self._screening_image_count += body.n or 1
        try:
            return await asyncio.get_running_loop().run_in_executor(executor, _create_requests, body)
        finally:
            self._screening_image_count -= body.n or 1

    async def _wait_for_results(self, jobs: list[Job], http_request: Request) -> list[JobResult] | None:
        """Return the results of `jobs`. If the client disconnects first, cancel them and return None."""
        futures = [asyncio.wrap_future(job.future) for job in jobs]
        completion = asyncio.ensure_future(asyncio.wait(futures))
        # The body has been read, so the next ASGI message is http.disconnect.
        disconnection = asyncio.ensure_future(http_request.receive())
        try:
            await asyncio.wait([completion, disconnection], return_when=asyncio.FIRST_COMPLETED)
            return [future.result() for future in futures] if completion.done() else None
        finally:
            self.queue.cancel_jobs(jobs)
            all_futures: list[asyncio.Future[Any]] = [*futures, completion, disconnection]
            for future in all_futures:
                future.cancel()

    def _log_and_respond(
        self, results: list[JobResult], request_id: str, body: ImageRequest, size: ImageSize
    ) -> Response:
        """Send all images of a request, or none of them."""
        if not all(result.encoded_image for result in results):
            for result in results:
                self._metrics.record_outcome(request_id, _mark_withheld(result.outcome))
            if any(result.outcome.status == "failed" for result in results):
                if self.queue.abort_reason:
                    return build_error_response(503, None, WORKER_STOPPED_MESSAGE)
                message = "An image could not be generated or checked. The server's log has the cause."
                return build_error_response(500, None, message)
            return build_error_response(400, MODERATION_BLOCKED, "An image was withheld by moderation.")
        images = []
        for outcome, encoded_image in results:
            assert encoded_image and outcome.generation
            self._metrics.record_outcome(request_id, outcome)
            verdict = schema.Verdict(**outcome.to_dict())
            image_fields = _build_image_fields(body, encoded_image)
            images.append(schema.Image(**image_fields, seed=outcome.generation.seed, verdict=verdict))
        response_body = schema.Images(
            created=int(time.time()), data=images, output_format=body.output_format or "png", size=str(size)
        )
        return JSONResponse(response_body.model_dump(exclude_unset=True))
