"""The config of a chat model's endpoint, and the errors of requests to it."""

import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from saco.core.config_model import ConfigModel
from saco.core.errors import SacoError


class ChatError(SacoError):
    """The endpoint could not be reached, or gave no usable reply."""


class RequestError(ChatError):
    """The endpoint is reachable, but gave no usable reply to this request. Other requests may succeed."""


class ContentFilterError(RequestError):
    """The provider's content filter rejected this request, and will do so again."""


class Endpoint(ConfigModel):
    model: str
    url: str | None = None  # if None, a local server runs the model for the duration of a job
    key_variable: str | None = None
    timeout: float = Field(default=120, gt=0)
    retries: int = Field(default=4, ge=0, le=20)
    max_tokens: int = Field(default=2048, ge=1)
    extra_body: dict[str, Any] = {}

    @field_validator("url")
    @classmethod
    def _reject_credentials(cls, url: str | None) -> str | None:
        if url is not None and not re.fullmatch(r"https?://[^@?\s]+", url):
            raise ValueError("must be an http or https address without a password or query; use key_variable for keys")
        return url

    @property
    def is_local(self) -> bool:
        """Whether its requests stay on this machine."""
        return self.url is None or urlsplit(self.url).hostname in ("localhost", "127.0.0.1", "::1")

    def get_cache_key_fields(self) -> dict[str, Any]:
        model = Path(self.model) if self.url is None and Path(self.model).is_dir() else self.model
        return {"model": model, "url": self.url, "max_tokens": self.max_tokens, "extra_body": self.extra_body}

    def get_api_key(self) -> str:
        if self.url is None or self.key_variable is None:
            return "none"  # the client requires a non-empty key
        if not os.environ.get(self.key_variable, "").strip():
            raise SacoError(f"Set the environment variable {self.key_variable} to the API key for {self.model}.")
        return os.environ[self.key_variable].strip()
