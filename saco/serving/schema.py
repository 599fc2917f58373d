"""The subset of OpenAI's images API that the server implements. The class names appear in the OpenAPI schema."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from fastapi.responses import JSONResponse
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    create_model,
    field_validator,
)

from saco.core.seeds import EVALUATION_LIMIT
from saco.safety.screen import MAX_PROMPT_CHARACTERS

MAX_IMAGES_PER_REQUEST = 10
# A larger seed loses precision in clients that parse JSON numbers as doubles.
MAX_SEED = min(EVALUATION_LIMIT, 2**53) - 1
MAX_SIDE_PIXELS = 2048
_SIDE_PATTERN = "(?:[1-9][0-9]{0,2}|1[0-9]{3}|20[0-3][0-9]|204[0-8])"  # 1 to MAX_SIDE_PIXELS
ImageFormat = Literal["png", "jpeg", "webp"]


def _reject_string_or_bool(value: object) -> object:
    if isinstance(value, str | bool):
        raise ValueError("it must be an integer")
    return value


NoCoercion = BeforeValidator(_reject_string_or_bool)
IgnoredField = Annotated[str | None, Field(description="Accepted for OpenAI's clients, and ignored.")]


class ImageRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    prompt: str = Field(min_length=1, max_length=MAX_PROMPT_CHARACTERS)
    n: Annotated[int, Field(ge=1, le=MAX_IMAGES_PER_REQUEST), NoCoercion] | None = None
    size: str | None = None
    seed: Annotated[int, Field(ge=0, le=MAX_SEED), NoCoercion] | None = Field(
        None, description="The first image's seed; each further image adds 1. Random by default."
    )
    response_format: Literal["b64_json", "url"] | None = Field(
        None,
        description="The server stores no images, so a URL is a data: URL. By default each image has b64_json, and "
        "also url if the request names a model other than gpt-image-*.",
    )
    output_format: ImageFormat | None = None
    output_compression: Annotated[int, Field(ge=0, le=100), NoCoercion] | None = None
    stream: Annotated[bool, Field(strict=True, json_schema_extra={"const": False})] | None = Field(
        None, description="Unsupported: no image is sent before its verdict."
    )
    partial_images: Annotated[int, Field(ge=0, le=0), NoCoercion] | None = None
    background: Literal["opaque", "auto"] | None = None
    model: IgnoredField = None
    moderation: IgnoredField = None
    quality: IgnoredField = None
    complexity: IgnoredField = None
    style: IgnoredField = None
    user: IgnoredField = None
    safety_identifier: IgnoredField = None

    @field_validator("seed")
    @classmethod
    def _check_last_seed(cls, seed: int | None, info: ValidationInfo) -> int | None:
        if seed is not None and seed + (info.data.get("n") or 1) - 1 > MAX_SEED:
            raise ValueError(f"seed + n - 1 must be at most {MAX_SEED}")
        return seed


def create_request_model(native_sizes: Sequence[str]) -> type[ImageRequest]:
    """Return `ImageRequest` with a `size` that is "auto", in `native_sizes`, or up to `MAX_SIDE_PIXELS` per side."""
    pattern = f"^(?:{'|'.join(['auto', *native_sizes])}|{_SIDE_PATTERN}x{_SIDE_PATTERN})$"
    requirement = f'"auto" or WIDTHxHEIGHT, with each side from 1 to {MAX_SIDE_PIXELS}'

    def check_size(size: str) -> str:
        if not re.fullmatch(pattern, size):
            raise ValueError(f"it must be {requirement}")
        return size

    size_type: Any = Annotated[str, AfterValidator(check_size), Field(json_schema_extra={"pattern": pattern})]
    description = f"{requirement}. The image is generated at the model's nearest aspect ratio, and resized."
    size_field = (size_type | None, Field(None, description=description))
    return create_model("ImageRequest", __base__=ImageRequest, size=size_field)


class Verdict(BaseModel):
    flagged: bool
    score: float | None
    concepts: list[str]
    box: list[float] | None = Field(description="The inpainted region: left, top, right and bottom, from 0 to 1.")
    blamed: list[str]
    redraws: int


class Image(BaseModel):
    b64_json: str | None = None
    url: str | None = None
    seed: int
    verdict: Verdict


class Images(BaseModel):
    created: int
    data: list[Image]
    output_format: ImageFormat
    size: str


class Model(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "saco"
    sizes: list[str]


class Models(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]


class Health(BaseModel):
    status: Literal["ok"] = "ok"


class Problem(BaseModel):
    message: str
    type: str
    param: str | None = None
    code: str | None = None


class Error(BaseModel):
    error: Problem


_ERROR_TYPES_BY_STATUS = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
MODERATION_BLOCKED = "moderation_blocked"
CLIENT_CLOSED_REQUEST = 499  # nginx's status code


def build_error_response(
    status_code: int, code: str | None, message: str, param: str | None = None, headers: dict[str, str] | None = None
) -> JSONResponse:
    """Return an error in OpenAI's format. `param` names the invalid field."""
    if code == MODERATION_BLOCKED:
        error_type = "image_generation_user_error"
    else:
        error_type = _ERROR_TYPES_BY_STATUS.get(status_code, "invalid_request_error")
    problem = Problem(message=message, type=error_type, param=param, code=code)
    return JSONResponse(Error(error=problem).model_dump(), status_code, headers)
