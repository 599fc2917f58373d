"""Runs an image server in a thread, on loopback, and observes it."""

import socket
import time
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Thread

import httpx2
import openai
from prometheus_client.parser import text_string_to_metric_families

from saco.serving.app import create_app
from saco.serving.http_server import ImageServer
from saco.serving.images import ImageService

GENERATIONS_PATH = "/v1/images/generations"
API_KEY = "a-test-key"


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"The condition was still false after {timeout_seconds} seconds."
        time.sleep(0.01)


def read_metric(http_client, name, **labels):
    """Return the sum of the Prometheus samples called `name` that have `labels`."""
    families = text_string_to_metric_families(http_client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def format_request_head(content_length):
    lines = [f"POST {GENERATIONS_PATH} HTTP/1.1", "Host: localhost", f"Authorization: Bearer {API_KEY}"]
    lines += ["Content-Type: application/json", f"Content-Length: {content_length}"]
    return ("\r\n".join(lines) + "\r\n\r\n").encode()


@dataclass
class RunningServer:
    url: str
    address: tuple[str, int]
    http_client: httpx2.Client
    openai_client: openai.OpenAI
    service: ImageService
    uvicorn_server: ImageServer
    thread: Thread

    def post_prompt(self, prompt, **fields):
        return self.http_client.post(GENERATIONS_PATH, json={"prompt": prompt, **fields})

    def get_queue_length(self):
        return read_metric(self.http_client, "saco_queued_images")

    def get_health_status(self):
        return self.http_client.get("/health").status_code

    def flush_log(self):
        self.service._metrics.verdict_log.flush()


@contextmanager
def run_server(model, book, queue_capacity):
    app = create_app(model, book, api_key=API_KEY, queue_capacity=queue_capacity)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        uvicorn_server = ImageServer(app, listener, queue_capacity)
        thread = Thread(target=uvicorn_server.run, args=[[listener]], daemon=True)
        thread.start()
        url, headers = f"http://127.0.0.1:{address[1]}", {"Authorization": f"Bearer {API_KEY}"}
        try:
            with (
                httpx2.Client(base_url=url, headers=headers, timeout=60, trust_env=False, verify=False) as http_client,
                httpx2.Client(timeout=60, trust_env=False, verify=False) as openai_http_client,
            ):
                openai_client = openai.OpenAI(
                    base_url=f"{url}/v1", api_key=API_KEY, max_retries=0, http_client=openai_http_client
                )
                yield RunningServer(url, address, http_client, openai_client, app.state.service, uvicorn_server, thread)
        finally:
            uvicorn_server.should_exit = True
            thread.join(60)
            assert not thread.is_alive()
