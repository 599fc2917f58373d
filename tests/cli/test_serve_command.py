"""saco serve. tests/serving covers the HTTP API."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from support.fixture_books import get_book_path
from support.image_server import GENERATIONS_PATH, read_metric, wait_until

from saco.cli import common, main
from saco.serving import http_server


@pytest.mark.parametrize("host", ["0.0.0.0", "::", ""])
def test_a_non_loopback_host_requires_an_api_key(monkeypatch, capsys, host):
    monkeypatch.delenv("SACO_API_KEY", raising=False)
    assert main(["serve", "--book", "none", "--host", host]) == 1
    assert "SACO_API_KEY" in capsys.readouterr().err


def test_a_dead_worker_ends_the_command_with_an_error(monkeypatch, capsys, mini):
    def abort_then_run(server, sockets):
        server._queue._abort("SystemExit in generate.")
        run_uvicorn(server, sockets)

    run_uvicorn = http_server.ImageServer.run
    monkeypatch.setattr(http_server.ImageServer, "run", abort_then_run)
    monkeypatch.setattr(http_server, "EXIT_DELAY_SECONDS", 0)
    monkeypatch.setattr(common, "load_model", lambda *_: mini)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert main(["serve", "--book", str(get_book_path("church")), "--port", "0"]) == 1
    assert "The generation thread has stopped: SystemExit in generate." in capsys.readouterr().err


def test_sigterm_completes_the_accepted_requests():
    command = [sys.executable, "-m", "saco", "serve", "--book", get_book_path("church"), "--port", "0", "--log-prompts"]
    environment = os.environ | {"SACO_API_KEY": ""}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment
    ) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("Serving")).split()[-1].removesuffix("/v1")
            with httpx2.Client(base_url=url, timeout=60, trust_env=False) as client, ThreadPoolExecutor(1) as executor:
                response = executor.submit(client.post, GENERATIONS_PATH, json={"prompt": "a church", "n": 4})
                wait_until(lambda: read_metric(client, "saco_batch_images_sum") > 1)  # the warm-up image counts as 1
                server.send_signal(signal.SIGTERM)
                assert len(response.result().json()["data"]) == 4
            assert server.wait(60) == 0
            assert json.loads(server.stdout.readline())["prompt"] == "a church"
        finally:
            server.kill()
