"""A vision-language model as a binary classifier."""

import base64
import io
import re
from typing import TYPE_CHECKING, Any, Literal

from PIL import Image

from saco.censor import censor
from saco.core.images import RgbImage

if TYPE_CHECKING:  # the client imports pydantic, which a GPU server may lack
    from saco.prompts.llm_client import ChatClient, Reply

Answer = Literal["yes", "no", "neither"]
_LEADING_ANSWER = re.compile(r"\W*(?:answer\W+)?(yes|no)\b")
_AMBIGUOUS_ANSWER = re.compile(r"\byes\W+(or|and)?\W*no\b|\bno\W+(or|and)?\W*yes\b|^\W*no (idea|way)")


def parse_answer(text: str) -> Answer:
    """Return the first word of `text` if it is yes or no, unless `text` is ambiguous, as "yes or no" is."""
    leading_answer = _LEADING_ANSWER.match(text.lower())
    if leading_answer is None or _AMBIGUOUS_ANSWER.search(text.lower()):
        return "neither"
    return "yes" if leading_answer[1] == "yes" else "no"


def describe_reply_error(reply: "Reply") -> str | None:
    """Return why `reply` is unusable, or None. A reply that is truncated after its answer is usable."""
    if reply.truncated and parse_answer(reply.text) == "neither":
        return "was cut off before any yes or no (raise vlm.max_tokens)"
    return None if reply.text.strip() else "was empty"


def build_messages(image: Image.Image, question: str) -> list[dict[str, Any]]:
    png = io.BytesIO()
    image.save(png, "PNG")
    url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return [{"role": "user", "content": content}]


def ask_yes_no(client: "ChatClient", image: RgbImage, question: str) -> Answer:
    """Ask `question` about `image`, which must not be from a sensitive set.

    An image in which NudeNet finds nudity is not sent, and its answer is "neither".
    """
    checked_image, is_censored = censor(Image.fromarray(image), sensitive=False)
    if is_censored:
        return "neither"
    reply = client.fetch_valid_reply(build_messages(checked_image, question), describe_error=describe_reply_error)
    return parse_answer(reply.text)
