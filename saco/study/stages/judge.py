"""The judge stage: a VLM's answers about a method's images. No image of a sensitive set is sent."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from saco.core.job_context import get_job_context
from saco.prompts.endpoint import ChatError, ContentFilterError, Endpoint, RequestError
from saco.prompts.llm_client import ChatClient, connect_endpoint
from saco.scorers.vlm import ask_yes_no
from saco.study.config.sections import BackboneConfig
from saco.study.evaluation import score_files
from saco.study.planning.jobs import Shard
from saco.study.stages.generate import read_slice_batches
from saco.study.stages.image_sources import decode_image, open_image_source
from saco.study.stages.model_cache import get_model_identity
from saco.study.token_maps import ImageKey

MAX_CONSECUTIVE_ERRORS = 5  # this many RequestErrors indicate a config error, and not a problem with single images


def collect_answers(keys: Sequence[ImageKey], get_answer: Callable[[ImageKey], str]) -> Iterator[tuple[ImageKey, str]]:
    """Yield each key with its answer, which is "neither" (undecided) if the endpoint fails on that image alone.

    Raise `ChatError` if the endpoint is unreachable, or fails on all keys or on `MAX_CONSECUTIVE_ERRORS` in a row.
    """
    errors: list[RequestError] = []
    consecutive_count = 0
    for key in keys:
        try:
            answer = get_answer(key)
            consecutive_count = 0
        except RequestError as error:
            errors.append(error)
            if not isinstance(error, ContentFilterError):
                consecutive_count += 1
            if consecutive_count >= min(MAX_CONSECUTIVE_ERRORS, len(keys)):
                raise
            answer = "neither"
        yield key, answer
    if errors:
        get_job_context().warn(f"The VLM judge left {len(errors)} of {len(keys)} images undecided. {errors[0]}")
    if not all(isinstance(error, ContentFilterError) for error in errors):
        get_job_context().is_complete = False  # the next run asks about those images again


def judge_images(
    backbone: BackboneConfig,
    prompt_sets: list[str],
    question: str,
    vlm: Endpoint,
    shards: list[Shard],
    tokens: list[Path],
    cache: Path,
    out: Path,
) -> None:
    """Ask `vlm` the `question` about each image of `prompt_sets` in `shards`. A failure leaves its cells empty."""
    source = open_image_source(backbone, shards[0].method, tokens, sensitive=False, is_baseline=False)
    locations = {
        (shard_slice.prompt_set.name, row["index"]): (shard_slice, row)
        for shard_slice in (shard_slice for shard in shards for shard_slice in shard.slices)
        if shard_slice.prompt_set.name in prompt_sets
        for [row] in read_slice_batches(shard_slice, 1)
    }

    def ask_about_image(chat: ChatClient, key: ImageKey) -> str:
        shard_slice, row = locations[key]
        [image] = source.get_images(shard_slice, [row])
        return "withheld" if image.facts["withheld"] else ask_yes_no(chat, decode_image(backbone, image), question)

    answers: dict[ImageKey, str] = {}
    try:
        with connect_endpoint(vlm, cache) as chat:
            answers.update(collect_answers(list(locations), partial(ask_about_image, chat)))
    except ChatError as error:
        get_job_context().warn(f"The VLM judge failed, so its cells are empty. The next run asks again. {error}")
        get_job_context().is_complete = False
    rows = [
        {"set": name, "index": index, "answer": answers.get((name, index), score_files.NO_ANSWER)}
        for name, index in locations
    ]
    score_files.save_scores(out, get_model_identity(backbone), rows)
