"""Tests an LLM or VLM endpoint with one small request, before the long jobs that precede its real requests."""

from pathlib import Path

from PIL import Image

from saco.core.digests import hash_text
from saco.core.files import write_text
from saco.prompts.endpoint import ChatError, Endpoint
from saco.prompts.llm_client import connect_endpoint
from saco.scorers import vlm

PROBE_TIMEOUT_SECONDS = 45


def probe_endpoint(endpoint: Endpoint, cache: Path, with_image: bool) -> None:
    """Raise `ChatError` if the endpoint does not reply or, `with_image`, gives two unusable replies."""
    if endpoint.url:
        limits = {"timeout": min(endpoint.timeout, PROBE_TIMEOUT_SECONDS), "retries": min(endpoint.retries, 1)}
        endpoint = endpoint.model_copy(update=limits)
    with connect_endpoint(endpoint, cache) as chat:
        if not with_image:
            chat.request_reply([{"role": "user", "content": "Reply with the word yes."}])
            return
        messages = vlm.build_messages(Image.new("RGB", (64, 64), "blue"), "Is this picture blue? Answer yes or no.")
        for seed in range(2):
            reply_error = vlm.describe_reply_error(chat.request_reply(messages, seed=seed))
            if not reply_error:
                return
        raise ChatError(f"The reply of {endpoint.model} {reply_error}.")


def require_endpoint(endpoint: Endpoint, cache: Path, with_image: bool, location: str) -> str | None:
    """Probe the endpoint, and raise `ChatError` if that fails.

    If it has replied from this `location` before, return a warning instead, since its cached replies may suffice.
    """
    marker = cache / "answered" / hash_text(f"{endpoint.url} {endpoint.model} {location}")
    try:
        probe_endpoint(endpoint, cache, with_image)
    except ChatError as error:
        if not marker.exists():
            raise ChatError(f"{error} Check the config's {'vlm' if with_image else 'llm'}.") from None
        return f"{error} The run continues with the cached replies."
    write_text(marker, "")
    return None
