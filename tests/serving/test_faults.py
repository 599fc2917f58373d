"""The server under faults of the model, the worker thread, the log and clients. Generation is faked."""

import json
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from types import SimpleNamespace
from unittest.mock import Mock

import openai
import pytest
from support.image_server import format_request_head, read_metric, run_server, wait_until

from saco import Rewind
from saco.engine import request as request_module
from saco.moderation.moderator import Moderator, Outcome
from saco.serving import app, http_server, images, logs, queue

FAILING_PROMPT = "a broken vase"
LONG_PROMPT = "a tree " * 300


@dataclass
class FakeModel:
    """Generation blocks while `resume_event` is clear. It raises `error`, and for any batch with `FAILING_PROMPT`."""

    resume_event: Event = field(default_factory=Event)
    batches: list[list[str]] = field(default_factory=list)  # the prompts of each call of `Moderator.generate`
    error: BaseException | None = None
    check_error: Exception | None = None


@pytest.fixture(scope="module")
def generation(mini, books):
    return mini.generate(["a tree"], method=Rewind(books("church")))[0]


@pytest.fixture
def fake_model(monkeypatch, generation):
    model = FakeModel()

    def generate(moderator, requests):
        prompts = [request.prompt for request in requests]
        model.batches.append(prompts)
        assert model.resume_event.wait(60)
        if model.error:
            raise model.error
        if FAILING_PROMPT in prompts:
            raise RuntimeError(f"Cannot generate {FAILING_PROMPT}.")
        return [generation] * len(requests)

    def check_output(moderator, result):
        if model.check_error:
            raise model.check_error
        return result if isinstance(result, Outcome) else Outcome("delivered", result, result.image)

    monkeypatch.setattr(Moderator, "generate", generate)
    monkeypatch.setattr(Moderator, "check_output", check_output)
    model.resume_event.set()
    return model


@pytest.fixture
def server(mini, books, fake_model, monkeypatch):
    monkeypatch.setattr(queue, "PROBE_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(logs, "RETRY_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(logs, "FLUSH_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(app, "STALL_CHECK_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(http_server, "EXTRA_CONNECTION_COUNT", 16)
    with run_server(mini, books("church"), queue_capacity=4) as running_server:
        fake_model.batches.clear()
        yield running_server
        fake_model.resume_event.set()


@pytest.fixture
def executor():
    with ThreadPoolExecutor(5) as thread_pool:
        yield thread_pool


def block_worker(server, fake_model, executor):
    """Start a request whose generation blocks until `resume_event` is set, and return its future."""
    fake_model.resume_event.clear()
    future = executor.submit(server.post_prompt, "first")
    wait_until(lambda: fake_model.batches)
    return future


def enqueue_prompts(server, executor, prompts):
    futures = []
    for prompt in prompts:
        futures.append(executor.submit(server.post_prompt, prompt))
        wait_until(lambda: len(server.service.queue) == len(futures))
    return futures


def read_until_closed(connection):
    connection.settimeout(60)
    data = b""
    with suppress(ConnectionResetError):
        while chunk := connection.recv(2**16):
            data += chunk
    return data


def test_requests_share_a_batch_and_fail_independently(server, fake_model, executor, capsys):
    block_worker(server, fake_model, executor)
    futures = enqueue_prompts(server, executor, ["a car", FAILING_PROMPT, "a tree", "a b"])
    fake_model.resume_event.set()
    assert [future.result().status_code for future in futures] == [200, 500, 200, 200]
    assert len(fake_model.batches[1]) == 4
    server.flush_log()
    assert "vase" not in capsys.readouterr().out + futures[1].result().text


def test_a_full_queue_gives_429_with_the_estimated_wait(server, fake_model, executor, monkeypatch):
    block_worker(server, fake_model, executor)
    enqueue_prompts(server, executor, ["a car"] * 4)
    monkeypatch.setattr(server.service.queue, "_estimate_image_seconds", lambda: 100)
    with pytest.raises(openai.RateLimitError) as raised:
        server.openai_client.images.generate(prompt="a flower")
    fake_model.resume_event.set()
    assert 440 < int(raised.value.response.headers["Retry-After"]) <= 500  # 5 images, less the elapsed time
    assert raised.value.request_id and read_metric(server.http_client, "saco_requests_total", status="429") == 1


def test_the_wait_estimate_follows_the_measured_batches(server, fake_model, executor, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(queue, "time", clock)
    monkeypatch.setattr(queue, "THROUGHPUT_DECAY", 0)
    future = block_worker(server, fake_model, executor)
    clock.monotonic = lambda: 30
    fake_model.resume_event.set()
    assert future.result().status_code == 200
    wait_until(lambda: server.service.queue.estimate_wait_seconds(reserved_count=3) == 90)


def test_a_disconnection_cancels_the_pending_jobs(server, fake_model, executor):
    future = block_worker(server, fake_model, executor)
    with socket.create_connection(server.address) as connection:
        body = json.dumps({"prompt": "cancelled", "n": 3}).encode()
        connection.sendall(format_request_head(len(body)) + body)
        wait_until(lambda: server.get_queue_length() == 3)
    wait_until(lambda: server.get_queue_length() == 0)
    fake_model.resume_event.set()
    assert future.result().status_code == 200 and fake_model.batches == [["first"]]


def test_short_prompts_are_not_padded_to_a_long_one(server, fake_model, executor):
    block_worker(server, fake_model, executor)
    futures = enqueue_prompts(server, executor, [LONG_PROMPT, "a car", "a tree on the beach at night", LONG_PROMPT])
    fake_model.resume_event.set()
    assert [future.result().status_code for future in futures] == [200] * 4
    assert fake_model.batches[1:] == [["a car", "a tree on the beach at night"], [LONG_PROMPT] * 2]


def test_continuous_short_prompts_do_not_starve_a_long_one():
    moderator = SimpleNamespace(compute_batch_size=lambda: 2)
    long_job = queue.Job(moderator, None, None, length_bucket=512)
    jobs, batches = [long_job], []
    for _ in range(queue.MAX_BYPASS_COUNT + 1):
        jobs += [queue.Job(moderator, None, None, length_bucket=32) for _ in range(3)]
        batches.append(queue.select_batch(jobs))
        jobs = [job for job in jobs if job not in batches[-1]]
    assert batches[-1] == [long_job]


@pytest.mark.parametrize("fault", ["error", "check_error"])
def test_health_fails_while_every_image_fails_and_recovers_without_traffic(server, fake_model, fault):
    setattr(fake_model, fault, RuntimeError("CUDA error"))
    assert server.post_prompt("a tree").status_code == 500
    wait_until(lambda: server.get_health_status() == 503)
    setattr(fake_model, fault, None)
    wait_until(lambda: server.get_health_status() == 200)


def test_a_failing_prompt_does_not_fail_the_health_check(server, fake_model):
    for _ in range(3):
        assert server.post_prompt(FAILING_PROMPT, n=4).status_code == 500
        assert server.get_health_status() == 200
    wait_until(lambda: any(images.PROBE_PROMPT in batch for batch in fake_model.batches))
    assert server.get_health_status() == 200


@pytest.mark.parametrize("fault", ["death", "stall"])
def test_a_stopped_worker_gives_503_and_ends_the_server(server, fake_model, executor, monkeypatch, fault):
    monkeypatch.setattr(http_server, "EXIT_DELAY_SECONDS", 600)
    futures = [block_worker(server, fake_model, executor), *enqueue_prompts(server, executor, ["a car"])]
    if fault == "death":
        fake_model.error = SystemExit()
        fake_model.resume_event.set()
    else:
        monkeypatch.setattr(queue, "MIN_STALL_SECONDS", 0)
        monkeypatch.setattr(queue, "STALL_FACTOR", 0)
    assert [future.result().status_code for future in futures] == [503, 503]
    assert server.post_prompt("a tree").status_code == 503 and server.get_health_status() == 503
    wait_until(lambda: server.uvicorn_server._exit_time)
    server.uvicorn_server._exit_time -= 600
    wait_until(lambda: not server.thread.is_alive())


def test_an_unexpected_exception_is_counted_and_does_not_quote_the_prompt(server, monkeypatch, caplog):
    monkeypatch.setattr(images, "_create_requests", Mock(side_effect=KeyError(FAILING_PROMPT)))
    response = server.post_prompt(FAILING_PROMPT)
    assert response.json()["error"]["type"] == "server_error" and response.headers["x-request-id"] in caplog.text
    assert "vase" not in caplog.text + response.text
    assert read_metric(server.http_client, "saco_requests_total", status="500") == 1


def test_screening_a_long_prompt_blocks_no_other_request(server, executor, monkeypatch):
    prompt, screened_prompts, resume_event = "\N{DECIDUOUS TREE}" * 9990, [], Event()

    def validate_prompt(text, sensitive):
        screened_prompts.append(text)
        assert text != prompt or resume_event.wait(60)
        return False

    monkeypatch.setattr(request_module, "validate_prompt", validate_prompt)
    future = executor.submit(server.post_prompt, prompt, n=3)
    wait_until(lambda: screened_prompts)
    assert server.get_health_status() == 200 and server.post_prompt("a tree").status_code == 200
    assert server.post_prompt("a car", n=2).status_code == 429  # the 3 images in screening count against the capacity
    resume_event.set()
    assert future.result().status_code == 200 and screened_prompts == [prompt, "a tree"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="requires /dev/full")
def test_a_full_disk_fails_the_health_check_and_loses_no_verdict(server, tmp_path):
    log_path = tmp_path / "log.jsonl"
    with Path("/dev/full").open("w") as stream, log_path.open("w") as log_file, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stdout", stream)
        response = server.post_prompt("a tree")
        assert response.status_code == 200
        wait_until(lambda: server.get_health_status() == 503)
        os.dup2(log_file.fileno(), stream.fileno())
        wait_until(lambda: server.get_health_status() == 200)
    assert json.loads(log_path.read_text())["request"] == response.headers["x-request-id"]


def test_an_unread_log_blocks_no_request_and_counts_dropped_lines(server):
    read_descriptor, write_descriptor = os.pipe()
    os.set_blocking(write_descriptor, False)
    with suppress(BlockingIOError):
        while True:
            os.write(write_descriptor, b"\n" * 4096)
    os.set_blocking(write_descriptor, True)
    with (
        os.fdopen(write_descriptor, "w") as stream,
        os.fdopen(read_descriptor, "rb", buffering=0) as reader,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(sys, "stdout", stream)
        assert server.post_prompt("a tree", n=3).status_code == 200 and server.get_health_status() == 200
        patch.setattr(logs, "MAX_BUFFER_BYTES", 0)
        assert server.post_prompt("a tree", n=2).status_code == 200 and server.get_health_status() == 503
        assert read_metric(server.http_client, "saco_dropped_log_lines_total") == 2
        reader.read(2**20)
        wait_until(lambda: server.get_health_status() == 200)
        server.flush_log()


def test_repeated_warnings_are_rate_limited(server, capsys):
    with logs.log_errors_in_background():
        for _ in range(5):
            with socket.create_connection(server.address) as connection:
                connection.sendall(b"not HTTP\r\n\r\n")
                assert b" 400 " in read_until_closed(connection)
    assert capsys.readouterr().err.count("Invalid HTTP request") == 1


@pytest.mark.parametrize(
    "data",
    [b"", b"GET /health HTTP/1.1\r\nHo", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\nGET /hea"],
    ids=["idle", "partial-header", "partial-second-header"],
)
def test_a_connection_without_a_complete_header_times_out(server, monkeypatch, data):
    monkeypatch.setattr(http_server, "CLIENT_TIMEOUT_SECONDS", 0.1)
    server.uvicorn_server.config.timeout_keep_alive = 600
    with socket.create_connection(server.address) as connection:
        connection.sendall(data)
        read_until_closed(connection)


def test_a_slow_generation_outlasts_the_client_timeout_and_the_connection_limit(server, fake_model, executor):
    future = block_worker(server, fake_model, executor)
    [protocol] = server.uvicorn_server.server_state.connections
    protocol.loop.call_soon_threadsafe(protocol._check_progress)
    with ExitStack() as stack:
        connections = [stack.enter_context(socket.create_connection(server.address)) for _ in range(60)]
        assert server.get_health_status() == 200
        assert len(server.uvicorn_server.server_state.connections) <= 4 + 16
        assert read_until_closed(connections[0]) == b""
    fake_model.resume_event.set()
    assert future.result().status_code == 200


def test_a_client_that_stops_reading_does_not_block_shutdown(server, monkeypatch):
    body = json.dumps({"prompt": "a tree", "n": 2, "size": "2048x2048", "model": "dall-e-2"}).encode()
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(server.address)
        connection.sendall(format_request_head(len(body)) + body)
        wait_until(
            lambda: server.uvicorn_server.server_state.tasks or server.uvicorn_server.server_state.total_requests
        )
        monkeypatch.setattr(http_server, "CLIENT_TIMEOUT_SECONDS", 0.1)
        assert connection.recv(12) == b"HTTP/1.1 200"
        server.uvicorn_server.should_exit = True
        wait_until(lambda: not server.thread.is_alive())
        assert not read_until_closed(connection).endswith(b"}")


def test_accepted_requests_leave_connections_for_health_checks(server, fake_model, executor):
    assert server.service.max_active_requests == 15  # of 4 + 16 connections
    server.service.max_active_requests = 1
    future = block_worker(server, fake_model, executor)
    assert server.post_prompt("a car").status_code == 429
    fake_model.resume_event.set()
    assert future.result().status_code == 200 and server.post_prompt("a car").status_code == 200


def test_the_connection_limit_leaves_descriptors_free(monkeypatch):
    monkeypatch.setattr(http_server.resource, "getrlimit", lambda _: (256, 512))
    monkeypatch.setattr(http_server.resource, "setrlimit", setrlimit := Mock())
    assert 128 < http_server.reserve_connections(1152) < 512 - http_server.RESERVED_DESCRIPTOR_COUNT
    assert setrlimit.call_args.args[1] == (512, 512)
