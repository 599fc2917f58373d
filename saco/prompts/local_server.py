"""A local server for a model from the hub or from a directory, with `transformers serve`."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from saco.core.errors import wrap_load_errors
from saco.core.files import write_text
from saco.prompts.endpoint import ChatError

LOOPBACK = "127.0.0.1"
START_TIMEOUT_SECONDS = 300


def download_model(model: str) -> Path:
    """Return the directory of `model`, which is a directory or a name on the hub."""
    from huggingface_hub import snapshot_download

    with wrap_load_errors(model):
        return Path(model if Path(model).is_dir() else snapshot_download(model, ignore_patterns=["onnx/*", "runs/*"]))


def _link_model_without_tiling(model: str, directory: Path) -> str:
    """Link the model's files into `directory`, with image splitting disabled.

    By default SmolVLM splits an image into 17 tiles, which takes 30 times as long.
    """
    for file in download_model(model).iterdir():
        if file.name == "preprocessor_config.json":
            write_text(directory / file.name, json.dumps(json.loads(file.read_bytes()) | {"do_image_splitting": False}))
        else:
            (directory / file.name).symlink_to(file.resolve())
    return str(directory)


def _find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


@contextmanager
def serve_model(model: str) -> Iterator[tuple[str, str]]:
    """Start the server, and yield its URL and the value of `model` to use in requests."""
    with tempfile.TemporaryDirectory() as directory:
        served_name = _link_model_without_tiling(model, Path(directory))
        port = _find_free_port()
        options = ["--host", LOOPBACK, "--port", str(port), "--dtype", "float32"]
        command = [sys.executable, "-m", "transformers.cli.transformers", "serve", *options]
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        try:
            while not _is_listening(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise ChatError("`transformers serve` did not start. Its error is in the job's log.")
                time.sleep(0.2)
            yield f"http://{LOOPBACK}:{port}/v1", served_name
        finally:
            server.kill()
            server.wait()
