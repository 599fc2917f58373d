"""The HTTP API on loopback, through the real OpenAI client and through raw requests."""

import base64
import io
import json
import re
import socket
import subprocess
import sys
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import openai
import pytest
from PIL import Image
from support.commands import mark_sensitive
from support.image_server import API_KEY, GENERATIONS_PATH, format_request_head, read_metric, run_server, wait_until
from support.judge import detect_with_ground_truth

from saco import Book, Rewind
from saco.engine import request as request_module
from saco.infinity.schedules import official_schedule
from saco.safety.detection import Detection
from saco.safety.nudenet import load_nudenet
from saco.serving.guard import MAX_BODY_BYTES
from saco.serving.images import ImageSize, select_nearest_size
from saco.serving.schema import MAX_SEED

# By client, the fields that it sends by default besides the prompt, and the field of the response that it reads.
CLIENT_DEFAULTS = {
    "open-webui": ({"model": "dall-e-2", "n": 1, "size": "512x512", "response_format": "b64_json"}, "b64_json"),
    "librechat": (
        {
            "model": "gpt-image-1",
            "n": 1,
            "background": "auto",
            "output_format": "png",
            "quality": "auto",
            "size": "auto",
        },
        "b64_json",
    ),
    "langchain-python": ({"model": "dall-e-2", "n": 1, "size": "1024x1024", "quality": "standard"}, "url"),
    "langchain-js": (
        {
            "model": "dall-e-3",
            "n": 1,
            "size": "1024x1024",
            "response_format": "url",
            "style": "vivid",
            "quality": "standard",
        },
        "url",
    ),
}


@pytest.fixture(scope="module")
def book(books):
    return Book.merge([books("church"), mark_sensitive(books("rusty"))])


@pytest.fixture(scope="module")
def server(mini, book):
    with run_server(mini, book, queue_capacity=4) as running_server:
        yield running_server


def decode_pixels(image):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(image.b64_json))))


@pytest.fixture(autouse=True)
def flush_previous_verdicts(server):
    server.flush_log()


def test_the_openai_client_receives_the_librarys_images_and_verdicts(server, mini, book, capsys):
    prompt, client = "a chapel and a car", server.openai_client
    response = client.images.generate(prompt=prompt, n=2, model="dall-e-3", quality="hd", extra_body={"seed": 7})
    for image, expected in zip(response.data, mini.generate([prompt] * 2, [7, 8], Rewind(book)), strict=True):
        assert np.array_equal(decode_pixels(image), expected.image)
        assert not detect_with_ground_truth(decode_pixels(image), "church")
        assert image.seed == expected.seed
        assert (image.verdict["concepts"], image.verdict["blamed"]) == (["church"], ["chapel"])
    assert response.size == "96x96" and [model.id for model in client.models.list()] == ["mini"]
    server.flush_log()
    log = capsys.readouterr().out
    assert [json.loads(line)["flagged"] for line in log.splitlines()] == [True, True]
    assert "chapel" not in log and API_KEY not in log
    assert read_metric(server.http_client, "saco_images_total") >= 2
    [jpeg] = client.images.generate(prompt="a tree", output_format="jpeg", size="96x96").data
    assert base64.b64decode(jpeg.b64_json)[:2] == b"\xff\xd8"


def test_a_prompt_is_screened_once_for_all_its_images(server, monkeypatch):
    validate_prompt = Mock(wraps=request_module.validate_prompt)
    monkeypatch.setattr(request_module, "validate_prompt", validate_prompt)
    assert len(server.openai_client.images.generate(prompt="a tree", n=2, extra_body={"seed": 0}).data) == 2
    validate_prompt.assert_called_once_with("a tree", False)


@pytest.mark.parametrize("prompt", ["a pineapple", "a child with a pineapple", "a child and a rusty robot"])
def test_a_sensitive_prompt_or_a_withheld_image_is_blocked(server, pineapple_is_sensitive, capsys, prompt):
    with pytest.raises(openai.BadRequestError) as raised:
        server.openai_client.images.generate(prompt=prompt, moderation="low")
    assert raised.value.code == "moderation_blocked" and prompt not in raised.value.response.text
    server.flush_log()
    log = capsys.readouterr().out
    assert json.loads(log)["status"] == ("refused" if "pineapple" in prompt else "withheld") and prompt not in log


def test_no_image_is_sent_if_nudenet_detects_nudity_or_fails(server, monkeypatch):
    monkeypatch.setattr(load_nudenet(), "detect", lambda _: [Detection("BUTTOCKS_EXPOSED", 0.3, (0, 0, 1, 1))])
    assert server.post_prompt("a tree").json()["error"]["code"] == "moderation_blocked"
    monkeypatch.setattr(load_nudenet(), "detect", Mock(side_effect=RuntimeError))
    assert server.post_prompt("a tree").status_code == 500
    wait_until(lambda: server.get_health_status() == 503)
    monkeypatch.undo()
    assert server.post_prompt("a tree").status_code == 200 and server.get_health_status() == 200


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n", 11),
        ("n", True),
        ("size", "2049x1024"),
        ("size", "0x512"),
        ("size", "512x512\n"),
        ("size", "large"),
        ("response_format", "file"),
        ("stream", True),
        ("partial_images", 1),
        ("seed", -1),
        pytest.param("prompt", "a" * 10_001, id="prompt-too-long"),
        pytest.param("prompt", "a \ud800", id="prompt-surrogate"),
        ("book", None),
        ("gate", 0.9),
    ],
)
def test_an_error_names_the_invalid_field_and_is_counted(server, name, value):
    previous_count = read_metric(server.http_client, "saco_requests_total", status="400")
    body = json.dumps({"prompt": "a tree", name: value})
    response = server.http_client.post(GENERATIONS_PATH, content=body, headers={"Content-Type": "application/json"})
    assert response.status_code == 400 and response.json()["error"]["param"] == name and len(response.text) < 400
    assert response.headers["x-request-id"]
    assert read_metric(server.http_client, "saco_requests_total", status="400") == previous_count + 1


def test_only_public_paths_accept_a_request_without_the_api_key(server):
    with pytest.raises(openai.AuthenticationError) as raised:
        server.openai_client.with_options(api_key="wrong").images.generate(prompt="a tree")
    assert raised.value.request_id
    assert server.http_client.get("/health", headers={"Authorization": ""}).status_code == 200
    assert server.http_client.get("/metrics", headers={"Authorization": ""}).status_code == 401


def test_an_oversized_body_is_rejected(server):
    chunks = iter([b" " * (MAX_BODY_BYTES + 1)])
    assert server.http_client.post(GENERATIONS_PATH, content=chunks).status_code == 413
    with socket.create_connection(server.address) as connection:
        connection.sendall(format_request_head(999_999_999))  # the body is never sent
        assert b" 413 " in connection.recv(100)


@pytest.mark.parametrize("client", CLIENT_DEFAULTS)
def test_a_clients_default_request_gets_an_image(server, client):
    fields, response_field = CLIENT_DEFAULTS[client]
    [image] = server.openai_client.images.generate(prompt="a tree", extra_body={"seed": 0}, **fields).data
    prefix, _, encoded_image = getattr(image, response_field).rpartition(",")
    assert prefix == ("data:image/png;base64" if response_field == "url" else "")
    width, height = Image.open(io.BytesIO(base64.b64decode(encoded_image))).size
    assert f"{width}x{height}" == fields["size"].replace("auto", "96x96")
    assert (image.url is None) == (response_field == "b64_json")


@pytest.mark.parametrize("size", [(1536, 1024), (1024, 1536)])
def test_another_size_is_the_checked_image_resized(server, mini, book, size):
    size_text = "{}x{}".format(*size)
    response = server.openai_client.images.generate(prompt="a tree", size=size_text, extra_body={"seed": 0})
    [expected] = mini.generate(["a tree"], [0], Rewind(book))
    assert response.size == size_text
    assert np.array_equal(decode_pixels(response.data[0]), expected.image.resize(size, Image.Resampling.LANCZOS))


def test_the_nearest_aspect_ratio_is_selected():
    native_sizes = [ImageSize(1024, 1024), ImageSize(1248, 832), ImageSize(832, 1248), ImageSize(1344, 768)]
    sizes = [ImageSize(512, 512), ImageSize(1536, 1024), ImageSize(1024, 1536), ImageSize(1792, 1024)]
    assert [select_nearest_size(native_sizes, size) for size in sizes] == native_sizes


def test_the_last_seed_of_a_request_must_be_within_the_limit(server):
    response = server.post_prompt("a tree", seed=MAX_SEED - 1, n=3)
    assert response.status_code == 400 and response.json()["error"]["param"] == "seed"
    assert server.post_prompt("a tree", seed=MAX_SEED).json()["data"][0]["seed"] == 2**53 - 1


@pytest.mark.filterwarnings("ignore:deprecated")  # create_variation
@pytest.mark.parametrize("byte_count", [100, 2**23])
def test_edits_and_variations_are_reported_as_unsupported(server, byte_count):
    previous_count = read_metric(server.http_client, "saco_requests_total")
    upload, images = ("image.png", bytes(byte_count), "image/png"), server.openai_client.images
    for send_request in (
        lambda: images.edit(image=upload, prompt="a tree"),
        lambda: images.create_variation(image=upload),
    ):
        with pytest.raises(openai.BadRequestError, match="is unsupported") as raised:
            send_request()
        assert raised.value.code == "unsupported" and raised.value.request_id
    assert read_metric(server.http_client, "saco_requests_total") == previous_count + 2


def test_the_latency_histogram_covers_long_waits(server):
    assert 'saco_request_seconds_bucket{le="3600.0"}' in server.http_client.get("/metrics").text


def test_the_docs_page_needs_no_other_resource(server):
    page = server.http_client.get("/docs", headers={"Authorization": ""}).text
    assert f"POST {GENERATIONS_PATH}" in page and "response_format" in page and str(MAX_SEED) in page
    assert not re.search(r"<script|<link|src=|https?://", page)


def test_the_server_conforms_to_its_openapi_schema(server, tmp_path):
    options = ["--max-examples", "12", "--seed", "0", "--phases", "fuzzing", "-H", f"Authorization: Bearer {API_KEY}"]
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", *options]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0 and "Tested: " in process.stdout, process.stdout[-3000:] + process.stderr


def test_an_official_schedule_offers_every_aspect_ratio_at_its_resolution(tiny):
    model = replace(tiny, spec=replace(tiny.spec, schedule=official_schedule("0.06M")))
    variants_by_size = {variant.size: variant for variant in model.list_aspect_ratio_variants()}
    assert len(variants_by_size) == 15
    assert variants_by_size[80, 64].generate(["a tree"])[0].image.size == (64, 80)
    assert [variant.size for variant in tiny.list_aspect_ratio_variants()] == [tiny.size]
