"""Downloading and sampling COCO, from a loopback server."""

import io
import json
import zipfile
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler

import pytest
from support.servers import run_http_server

from saco import SacoError
from saco.prompts import coco


def test_coco_captions_are_fetched_and_sampled(tmp_path, pineapple_is_sensitive):
    texts = {1: ["a child flying a kite", "a kite"], 2: ["a pineapple"], 3: [" a  bus\n"]}
    annotations = [{"image_id": i, "caption": text} for i, captions in texts.items() for text in captions]
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as members:
        members.writestr(coco.CAPTIONS_MEMBER, json.dumps({"annotations": annotations}))
    (tmp_path / "whole.zip").write_bytes(archive.getvalue())
    (tmp_path / "cut.zip").write_bytes(archive.getvalue()[:-30])
    with run_http_server(partial(SimpleHTTPRequestHandler, directory=tmp_path)) as url:
        for name in ("cut.zip", "absent.zip"):
            with pytest.raises(SacoError, match=name):
                coco.fetch_captions(tmp_path / "c.json", f"{url}/{name}")
        assert not (tmp_path / "c.json").exists()
        coco.fetch_captions(tmp_path / "c.json", f"{url}/whole.zip")
    sampled = dict(coco.sample_captions(tmp_path / "c.json", 2))
    assert sampled.keys() == {1, 3} and sampled[3] == "a bus"


def test_a_failed_download_resumes_and_an_existing_file_is_skipped(tmp_path, monkeypatch):
    requests = []

    class FlakyHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append((self.path, self.headers["Range"]))
            status, body, length = [(503, b"", 0), (200, b"pho", 5), (206, b"to", 2)][len(requests) - 1]
            self.send_response(status)
            self.send_header("Content-Length", str(length))
            self.end_headers()
            self.wfile.write(body)

    monkeypatch.setattr(coco, "RETRY_SECONDS", (0, 0))
    (tmp_path / "cached.jpg").touch()
    with run_http_server(FlakyHandler) as url:
        coco.fetch_images(["cached.jpg", "missing.jpg"], tmp_path, url)
    assert (tmp_path / "missing.jpg").read_bytes() == b"photo"
    assert requests == [("/missing.jpg", None), ("/missing.jpg", None), ("/missing.jpg", "bytes=3-")]
