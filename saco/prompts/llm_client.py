"""A client for OpenAI-compatible chat endpoints, with bounded retries and a cache of usable replies."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from saco.core.digests import compute_digest
from saco.core.files import write_text
from saco.prompts.endpoint import ChatError, ContentFilterError, Endpoint, RequestError
from saco.prompts.local_server import serve_model

OPTIONAL_PARAMETERS = {"max_tokens", "temperature", "seed"}
SEEDS_PER_REQUEST = 32  # one for each attempt; more than the maximum of `Endpoint.retries`
REQUEST_ERROR_STATUSES = (400, 413, 422)
# Such as InputImageRiskDetection, content_policy_violation, content_filter and data_inspection_failed.
CONTENT_FILTER_CODE = re.compile(r"risk|sensitive|content_?(filter|policy)|inspection|moderation|safety", re.IGNORECASE)


class Reply(NamedTuple):
    text: str
    truncated: bool


def _get_error_class(error: Exception) -> type[ChatError]:
    if getattr(error, "status_code", None) not in REQUEST_ERROR_STATUSES:
        return ChatError
    return ContentFilterError if CONTENT_FILTER_CODE.search(str(getattr(error, "code", ""))) else RequestError


class ChatClient:
    """Sends requests for `endpoint` to `model` at `url`.

    Those two differ between runs of a local server, so the keys in `cache_directory` depend only on `endpoint`.
    """

    def __init__(self, endpoint: Endpoint, cache_directory: Path, url: str, model: str) -> None:
        import openai

        self.endpoint = endpoint
        self._cache_directory = cache_directory
        self._served_model = model
        self._api_key = endpoint.get_api_key()
        self._unsupported_parameters: set[str] = set()
        is_local_directory = isinstance(endpoint.get_cache_key_fields()["model"], Path)
        self._model_identity = compute_digest(Path(endpoint.model)) if is_local_directory else endpoint.model
        # The OpenAI client retries HTTP 429, 5xx and timeouts, with backoff.
        self._client = openai.OpenAI(
            base_url=url, api_key=self._api_key, timeout=endpoint.timeout, max_retries=endpoint.retries
        )

    def _describe_api_error(self, error: Exception) -> str:
        """Providers quote a rejected API key, whole or in part, so only their short codes are included."""
        status = getattr(error, "status_code", None)
        details = [type(error).__name__, f"HTTP {status}" if status else str(error)]
        for name in ("code", "param"):
            value = str(getattr(error, name, None) or "")
            if re.fullmatch(r"[\w.\[\]]{1,60}", value):
                details.append(f"{name} {value}")
        return ", ".join(details).replace(self._api_key, "***")

    def request_reply(self, messages: Any, seed: int = 0, temperature: float = 0) -> Reply:
        """Request one reply, bypassing the cache."""
        import openai

        extra_body = self.endpoint.extra_body
        if self.endpoint.url is None and temperature:  # by default the local server decodes greedily
            extra_body = {"generation_config": '{"do_sample": true}'} | extra_body
        limit_name = "max_completion_tokens" if "max_tokens" in self._unsupported_parameters else "max_tokens"
        parameters: dict[str, Any] = {"seed": seed, "temperature": temperature, limit_name: self.endpoint.max_tokens}
        for name in self._unsupported_parameters:
            parameters.pop(name, None)
        try:
            response = self._client.chat.completions.create(
                model=self._served_model, messages=messages, extra_body=extra_body, **parameters
            )
        except (openai.OpenAIError, json.JSONDecodeError) as error:
            # Reasoning models require max_completion_tokens, and reject temperature.
            is_unsupported = str(getattr(error, "code", "")).startswith("unsupported")
            parameter_name = getattr(error, "param", "")
            if is_unsupported and parameter_name in parameters.keys() & OPTIONAL_PARAMETERS:
                self._unsupported_parameters.add(parameter_name)
                return self.request_reply(messages, seed, temperature)
            message = f"{self.endpoint.model} did not answer ({self._describe_api_error(error)})."
            raise _get_error_class(error)(message) from None
        if not getattr(response, "choices", None):
            return Reply("", truncated=False)
        choice = response.choices[0]
        if choice.finish_reason == "content_filter" and not choice.message.content:
            raise ContentFilterError(f"{self.endpoint.model} did not answer (finish_reason content_filter).")
        return Reply(choice.message.content or "", truncated=choice.finish_reason == "length")

    def fetch_valid_reply(
        self,
        messages: Sequence[Mapping[str, Any]],
        seed: int = 0,
        temperature: float = 0,
        describe_error: Callable[[Reply], str | None] = lambda reply: None,
    ) -> Reply:
        """Return the first reply for which `describe_error` returns None. Only that reply is cached."""
        cache_key = [self._model_identity, self.endpoint.url, self.endpoint.extra_body, messages, seed, temperature]
        path = self._cache_directory / f"{hashlib.sha256(json.dumps(cache_key).encode()).hexdigest()}.json"
        self._cache_directory.mkdir(parents=True, exist_ok=True)
        attempt_count = self.endpoint.retries + 1
        with FileLock(path.with_suffix(".lock")):  # concurrent jobs may request the same reply
            with suppress(FileNotFoundError, ValueError, TypeError):
                cached_reply = Reply(*json.loads(path.read_bytes()))
                if describe_error(cached_reply) is None:
                    return cached_reply
            for attempt in range(attempt_count):
                reply = self.request_reply(messages, seed * SEEDS_PER_REQUEST + attempt, temperature)
                problem = describe_error(reply)
                if problem is None:
                    write_text(path, json.dumps(reply))
                    return reply
        raise RequestError(f"{self.endpoint.model} gave {attempt_count} unusable replies in a row; the last {problem}.")


@contextmanager
def connect_endpoint(endpoint: Endpoint, cache_directory: Path) -> Iterator[ChatClient]:
    """Yield a client for `endpoint`. If it has no `url`, a local server runs until the context exits."""
    if endpoint.url is not None:
        yield ChatClient(endpoint, cache_directory, endpoint.url, endpoint.model)
        return
    with serve_model(endpoint.model) as (url, model):
        yield ChatClient(endpoint, cache_directory, url, model)
