"""saco serve: serves a moderated model over OpenAI's images API."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address
from pathlib import Path

from saco.core.errors import SacoError

API_KEY_VARIABLE = "SACO_API_KEY"
MAX_PORT = 65535


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return False


def run_server(
    book_paths: list[Path],
    host: str,
    port: int,
    queue_capacity: int,
    log_prompts: bool,
    cfg: float | None,
    tau: float | None,
    model_source: str,
    device: str | None,
) -> None:
    api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
    if host.lower() == "localhost":
        host = "127.0.0.1"
    if not (api_key or _is_loopback(host)):
        raise SacoError(
            f"--host {host!r} is not a loopback address, so it requires an API key. Set {API_KEY_VARIABLE}."
        )
    if not 0 <= port <= MAX_PORT:
        raise SacoError(f"--port must be from 0 to {MAX_PORT}, got {port}.")
    if queue_capacity < 1:
        raise SacoError(f"--queue must be at least 1, got {queue_capacity}.")
    # Imported after the checks above, so that their errors do not wait for PyTorch.
    from fastapi import FastAPI

    from saco.books.coverage import format_coverage_warning
    from saco.cli.common import load_books, load_model, print_status
    from saco.serving.app import create_app
    from saco.serving.http_server import ImageServer

    book, is_ipv6 = load_books(book_paths, require_gates=True), ":" in host

    def load_app() -> FastAPI:
        model = load_model(model_source, device, cfg, tau)
        print_status(format_coverage_warning(book, model))
        if len(model.list_aspect_ratio_variants()) > 1:
            print_status(
                "A book is calibrated at one aspect ratio, so its bounds do not cover the server's other sizes."
            )
        return create_app(model, book, api_key=api_key, queue_capacity=queue_capacity, log_prompts=log_prompts)

    with socket.socket(socket.AF_INET6 if is_ipv6 else socket.AF_INET, proto=socket.IPPROTO_TCP) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind((host, port))
        except OSError as error:
            raise SacoError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
        # Load in a temporary thread. OpenMP keeps a pool for each live thread that used it, and a second pool would
        # slow down that of the generation thread.
        with ThreadPoolExecutor(1) as executor:
            app = executor.submit(load_app).result()
        server = ImageServer(app, listener, queue_capacity)
        url_host = f"[{host}]" if is_ipv6 else host
        print_status(f"Serving at http://{url_host}:{listener.getsockname()[1]}/v1")
        server.run_until_exit()
