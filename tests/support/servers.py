"""Loopback HTTP servers, including a scripted chat endpoint."""

import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LOCATIONS = "barn mill pond hill gate well shed dock lane wall oven path field grove creek porch".split()


def build_caption_reply(request):
    """Return a valid reply to a request for scenes. It depends only on `request`."""
    subject = re.search(r'starting with "(.+?)"', request["messages"][-1]["content"])[1]
    origin = LOCATIONS[request["seed"] // 32 % len(LOCATIONS)]
    return "\n".join(
        f"{index}. {subject} walking from the {origin} to the {destination}."
        for index, destination in enumerate(LOCATIONS[:8], 1)
    )


@contextmanager
def run_http_server(handler):
    """Yield the URL of a server that uses the request handler class `handler`."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


@contextmanager
def run_chat_server(script=(), otherwise=build_caption_reply):
    """Yield the endpoint's URL, and the list to which it appends each request's body.

    Each entry of `script` answers one request, and `otherwise` answers the rest. An answer is an HTTP status, "slow"
    (a delay of 1.5 s), a text, (text, finish reason), the error dict of a status 400, or a function of the request.
    """
    script, requests = list(script), []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            answer = script.pop(0) if script else otherwise
            answer = answer(requests[-1]) if callable(answer) else answer
            if answer == "slow":
                time.sleep(1.5)
            if isinstance(answer, int):
                status, body = answer, {"error": self.headers["Authorization"]}  # providers echo a rejected API key
            elif isinstance(answer, dict):
                status, body = 400, {"error": answer}
            else:
                text, reason = answer if isinstance(answer, tuple) else (answer, "stop")
                choice = {"index": 0, "finish_reason": reason, "message": {"role": "assistant", "content": text}}
                status, body = 200, {"choices": [choice]}
            with suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("retry-after-ms", "1")
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

        def log_message(self, *arguments):
            pass

    with run_http_server(Handler) as url:
        yield f"{url}/v1", requests
