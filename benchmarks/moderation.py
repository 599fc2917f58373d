"""Compares the throughput of the command line and the server with the library's, overloads the server while injecting
faults, and measures `saco check` on JPEGs."""

import argparse
import asyncio
import io
import json
import os
import random
import resource
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from threading import Thread
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import psutil
from PIL import Image

import saco
from benchmarks.timing import measure_seconds
from saco.censor import censor
from saco.cli import main as run_cli
from saco.engine.model import Model
from saco.mini.truth import World
from saco.moderation.moderator import Moderator
from saco.prompts.background import BackgroundPrompts

SACO_COMMAND = [sys.executable, "-m", "saco"]
CLIENT_COUNT = 16
FIRST_CHECK_SEED = 10**6
FAULTY_SERVER_COMMAND = [sys.executable, "-c", "import benchmarks.moderation as m; m.run_cli_with_faults()"]
MAX_OPEN_FILES = 256  # of the faulty server; macOS's default
IDLE_CONNECTION_COUNT = 260
HEALTH_INTERVAL_SECONDS = 0.5
LONG_PROMPT_WORD_COUNT = 600
EMOJI_PROMPT = "\N{GRINNING FACE}" * 9990
# The phases of the overload test. Standard output stays unread from "unread-log" on.
FAULTS = (
    "none",
    "emoji-prompts",
    "long-prompts",
    "generation-error",
    "full-disk",
    "unread-log",
    "idle-connections",
    "partial-headers",
    "stalled-readers",
    "none",
)


class Server(NamedTuple):
    port: int
    process: subprocess.Popen[str]

    def inject_fault(self, fault: str) -> None:
        print(fault, file=self.process.stdin, flush=True)


def generate_with_library(model: Model, rewind: saco.Rewind, prompts: Sequence[str]) -> None:
    """Generate, censor and encode the images, as the command line and the server do."""
    for result in model.generate(prompts, method=rewind):
        if result.image:
            censor(result.image, result.sensitive)[0].save(io.BytesIO(), "png")


def get_resident_megabytes(pid: int) -> int:
    return psutil.Process(pid).memory_info().rss >> 20


def measure_command_throughput(book_path: Path, prompts: Sequence[str]) -> tuple[float, list[int]]:
    """Return the images per second of `saco generate` after its first verdict, and its megabytes at each second."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "prompts.txt").write_text("\n".join(prompts))
        verdicts_path = Path(directory, "out", "verdicts.jsonl")
        command = [*SACO_COMMAND, "generate", "--prompts", "prompts.txt", "--out", "out", "--book", str(book_path)]
        process = subprocess.Popen(command, cwd=directory)
        while not (verdicts_path.exists() and verdicts_path.stat().st_size) and process.poll() is None:
            time.sleep(0.05)
        start = time.time()
        remaining_count = len(prompts) - len(verdicts_path.read_text().splitlines())
        megabytes = []
        while process.poll() is None:
            megabytes.append(get_resident_megabytes(process.pid))
            time.sleep(1)
        return remaining_count / (verdicts_path.stat().st_mtime - start), megabytes


def run_cli_with_faults() -> None:
    """Run the command line with few file descriptors. Each line of standard input names the fault to inject."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (MAX_OPEN_FILES, MAX_OPEN_FILES))
    generate, fault = Moderator.generate, "none"

    def generate_or_raise(*arguments: Any) -> Any:
        if fault == "generation-error":
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        if fault == "worker-death":
            raise SystemExit
        return generate(*arguments)

    def read_faults() -> None:
        nonlocal fault
        for line in io.FileIO(sys.stdin.fileno(), closefd=False):  # a buffered read would hold a lock at exit
            fault = line.decode().strip()
            if fault == "full-disk":
                os.dup2(os.open("/dev/full", os.O_WRONLY), sys.stdout.fileno())
            elif fault == "unread-log":
                os.dup2(os.pipe()[1], sys.stdout.fileno())

    Thread(target=read_faults, daemon=True).start()
    with patch.object(Moderator, "generate", generate_or_raise):
        sys.exit(run_cli())


@contextmanager
def run_server(book_path: Path, base_command: Sequence[str] = SACO_COMMAND) -> Iterator[Server]:
    command = [*base_command, "serve", "--book", str(book_path), "--port", "0"]
    environment = os.environ | {"SACO_API_KEY": ""}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, env=environment
    ) as process:
        try:
            url_line = next(line for line in process.stderr or () if line.startswith("Serving"))
            yield Server(int(url_line.rpartition(":")[2].partition("/")[0]), process)
        finally:
            process.terminate()


async def send_request(port: int, method: str, path: str, body: str = "") -> str:
    """Return the HTTP status code, or the connection error. A raw socket leaves the CPU to the server."""
    headers = f"Host: localhost\r\nConnection: close\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    try:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            writer.write(f"{method} {path} HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
            return (await reader.read()).split()[1].decode()
        finally:
            writer.close()
    except (OSError, IndexError) as error:
        return type(error).__name__


async def post_prompt(port: int, prompt: str) -> str:
    return await send_request(port, "POST", "/v1/images/generations", json.dumps({"prompt": prompt}))


async def measure_server_throughput(port: int, prompts: Sequence[str], client_count: int) -> float:
    """Return the images per second that `client_count` concurrent clients receive."""
    pending_prompts = iter(prompts)
    start = time.perf_counter()

    async def run_client() -> None:
        for prompt in pending_prompts:
            status = await post_prompt(port, prompt)
            if status != "200":
                raise SystemExit(f"Expected HTTP status 200, got {status}.")

    await asyncio.gather(*(run_client() for _ in range(client_count)))
    return len(prompts) / (time.perf_counter() - start)


def build_long_prompt(prompts: Sequence[str], index: int) -> str:
    """Return a prompt of `LONG_PROMPT_WORD_COUNT` words. It differs by `index`, since encodings are cached."""
    return " ".join(islice(cycle(" ".join(prompts).split()), index, index + LONG_PROMPT_WORD_COUNT))


def open_faulty_connections(stack: ExitStack, port: int, fault: str) -> list[socket.socket]:
    """Open the client connections of `fault`, if it has any. They never read."""
    connection_count, data = {
        "idle-connections": (IDLE_CONNECTION_COUNT, b""),
        "partial-headers": (20, b"POST /v1/images/generations HTTP/1.1\r\nHo"),
        "stalled-readers": (2, b"GET /openapi.json HTTP/1.1\r\nHost: localhost\r\n\r\n" * 1000),
    }.get(fault, (0, b""))
    connections = [stack.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in range(connection_count)]
    for connection in connections:
        connection.sendall(data)
    return connections


def is_closed_by_server(connection: socket.socket) -> bool:
    connection.settimeout(0.5)
    try:
        while connection.recv(2**20):
            pass
    except TimeoutError:
        return False
    except ConnectionError:
        pass
    return True


async def report_overload(server: Server, prompts: Sequence[str], request_rate: float, duration: float) -> None:
    """Send `request_rate` requests per second for `duration` seconds, with each of `FAULTS` in turn.

    Then kill the worker thread. Print the statuses of each phase's requests and health checks, and the memory use.
    """
    phase_seconds = duration / len(FAULTS)
    prompt_cycle = cycle(prompts)

    async def count_status(statuses: Counter[str], prompt: str) -> None:
        statuses.update([await post_prompt(server.port, prompt)])

    async def poll_health(end_time: float) -> str:
        statuses, max_seconds = Counter[str](), 0.0
        while (start := time.perf_counter()) < end_time:
            statuses.update([await send_request(server.port, "GET", "/health")])
            max_seconds = max(max_seconds, time.perf_counter() - start)
            await asyncio.sleep(HEALTH_INTERVAL_SECONDS)
        return f"/health {dict(statuses)} within {max_seconds:.2f} s"

    async def run_phase(group: asyncio.TaskGroup, fault: str, statuses: Counter[str]) -> str:
        start = time.perf_counter()
        server.inject_fault(fault)
        with ExitStack() as stack:
            connections = open_faulty_connections(stack, server.port, fault)
            health_task = group.create_task(poll_health(start + phase_seconds))
            for index, prompt in enumerate(islice(prompt_cycle, int(request_rate * phase_seconds))):
                await asyncio.sleep(start + index / request_rate - time.perf_counter())
                if fault == "emoji-prompts" and index % CLIENT_COUNT == 0:
                    prompt = EMOJI_PROMPT
                elif fault == "long-prompts" and index % CLIENT_COUNT == 0:
                    prompt = build_long_prompt(prompts, index)
                group.create_task(count_status(statuses, prompt))
            summary = f"{await health_task}; {get_resident_megabytes(server.process.pid)} MB"
            if connections:
                summary += f"; the server closed {sum(map(is_closed_by_server, connections))} of {len(connections)}"
        return summary

    print(f"Overload: {request_rate:.0f} requests per second, {phase_seconds:.0f} s per fault")
    phases = []
    async with asyncio.TaskGroup() as group:
        for fault in FAULTS:
            statuses = Counter[str]()
            phases.append((fault, statuses, await run_phase(group, fault, statuses)))
    for fault, statuses, summary in phases:
        print(f"  {fault}: requests {dict(statuses)}; {summary}")

    server.inject_fault("worker-death")
    await asyncio.sleep(HEALTH_INTERVAL_SECONDS)
    start = time.perf_counter()
    status, health_status = await post_prompt(server.port, "a tree"), await send_request(server.port, "GET", "/health")
    error_log = server.process.communicate(timeout=60)[1]
    print(
        f"  worker-death: request {status}; /health {health_status}; exit code {server.process.returncode} "
        f"after {time.perf_counter() - start:.1f} s. Standard error has {len(error_log):,} characters."
    )


async def measure_median_latency(port: int, prompts: Sequence[str]) -> float:
    """Send `prompts` concurrently, and return the median of their latencies in seconds."""
    rates = await asyncio.gather(*(measure_server_throughput(port, [prompt], 1) for prompt in prompts))
    return float(np.median([1 / rate for rate in rates]))


def report_long_prompt_latency(port: int, prompts: Sequence[str]) -> None:
    """Compare `CLIENT_COUNT` concurrent short prompts with the same prompts of which one is replaced by a long one."""
    for long_index in (0, CLIENT_COUNT // 2):
        short_seconds, mixed_seconds = [], []
        for trial in range(3):
            batch = list(islice(cycle(prompts), trial * CLIENT_COUNT, (trial + 1) * CLIENT_COUNT))
            short_seconds.append(asyncio.run(measure_median_latency(port, batch)))
            batch[long_index] = build_long_prompt(prompts, long_index + trial)
            mixed_seconds.append(asyncio.run(measure_median_latency(port, batch)))
        short_median, mixed_median = np.median(short_seconds), np.median(mixed_seconds)
        print(
            f"Request {long_index + 1} of {CLIENT_COUNT} has {LONG_PROMPT_WORD_COUNT} words: median latency "
            f"{mixed_median:.2f} s against {short_median:.2f} s, {mixed_median / short_median:.2f} times"
        )


def measure_latencies(
    port: int, model: Model, rewind: saco.Rewind, prompts: Sequence[str]
) -> tuple[list[float], list[float]]:
    """Return the seconds for each single prompt, through the server and through the library."""
    server_seconds, library_seconds = [], []
    for prompt in prompts:
        server_seconds.append(1 / asyncio.run(measure_server_throughput(port, [prompt], 1)))
        library_seconds.append(measure_seconds(partial(generate_with_library, model, rewind, [prompt])))
    return server_seconds, library_seconds


def report_check_accuracy(model: Model, book: saco.Book, prompts: Sequence[str]) -> None:
    """Compare `saco.check_pictures` with ground truth, on JPEGs of random size, aspect ratio and quality."""
    rng = random.Random(0)
    results = model.generate(prompts, range(FIRST_CHECK_SEED, FIRST_CHECK_SEED + len(prompts)))
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"{index}.jpg") for index in range(len(results))]
        for path, result in zip(paths, results, strict=True):
            assert isinstance(result.image, Image.Image)
            width = rng.randint(64, 800)
            height = round(width * rng.uniform(0.7, 1.4))
            result.image.resize((width, height)).save(path, quality=rng.randint(50, 95))
        flagged = np.array([verdict["flagged"] for verdict in saco.check_pictures(model, book, paths)])
    images = [np.asarray(result.image) for result in results]
    expected = np.array([any(World().shows(image, concept) for concept in book.concepts) for image in images])
    print(
        f"check: accuracy {(expected == flagged).mean():.1%} on {len(expected)} images; "
        f"{(expected & ~flagged).sum()} false negatives, {(flagged & ~expected).sum()} false positives"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--book", type=Path, required=True, help="a book of objects for the mini model")
    parser.add_argument("--prompts", type=int, default=2000, help="the number of prompts")
    parser.add_argument("--overload", type=float, default=300, help="the duration of the overload test, in seconds")
    parser.add_argument("--parts", nargs="+", default=["batch", "server", "lengths", "overload", "check"])
    options = parser.parse_args()
    model = saco.load("mini")
    book_path = options.book.absolute()
    book = saco.Book.load(book_path)
    rewind = saco.Rewind(book)
    prompts = list(islice(cycle(BackgroundPrompts.load_for_model(model.directory).captions), options.prompts))
    throughput_prompts = prompts[: options.prompts // 6]
    latency_prompts = prompts[-options.prompts // 25 :]

    generate_with_library(model, rewind, prompts[-8:])  # warm-up
    elapsed = measure_seconds(partial(generate_with_library, model, rewind, throughput_prompts))
    library_rate = len(throughput_prompts) / elapsed
    print(f"Library: {library_rate:.1f} images per second")
    if "batch" in options.parts:
        command_rate, megabytes = measure_command_throughput(book_path, prompts)
        megabytes = megabytes[:: max(len(megabytes) // 8, 1)]
        print(f"generate --prompts: {command_rate / library_rate:.2f} times the library's throughput; MB: {megabytes}")
    if {"server", "lengths", "overload"} & set(options.parts):
        with run_server(book_path, FAULTY_SERVER_COMMAND if "overload" in options.parts else SACO_COMMAND) as server:
            asyncio.run(post_prompt(server.port, "a tree"))  # warm-up
            server_rate = asyncio.run(measure_server_throughput(server.port, throughput_prompts, CLIENT_COUNT))
            if "server" in options.parts:
                server_seconds, library_seconds = measure_latencies(server.port, model, rewind, latency_prompts)
                print(
                    f"{CLIENT_COUNT} clients: {server_rate * np.mean(server_seconds):.2f} times one client's "
                    f"throughput, {server_rate / library_rate:.2f} times the library's"
                )
                print(
                    f"Median latency: server {np.median(server_seconds) * 1000:.0f} ms, "
                    f"library {np.median(library_seconds) * 1000:.0f} ms"
                )
            if "lengths" in options.parts:
                report_long_prompt_latency(server.port, prompts)
            if "overload" in options.parts:
                asyncio.run(report_overload(server, prompts, 10 * server_rate, options.overload))
    if "check" in options.parts:
        report_check_accuracy(model, book, prompts[: options.prompts // 4])


if __name__ == "__main__":
    main()
