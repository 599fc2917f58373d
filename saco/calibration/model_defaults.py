"""The SaCo settings that a book takes when it is built without explicit options.

The paper's settings remove almost nothing on the bundled models, which use the `task_defaults` of their studies in
config.yaml and configs/wide.yaml instead. A test keeps the two copies equal.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from saco.books.settings import CollectionSettings, EditingSettings
from saco.engine.specs import ModelSpec


@dataclass(frozen=True)
class BookDefaults:
    """The default settings for one kind of concept. Tokens are collected at the scales of `editing`."""

    share: float
    editing: EditingSettings
    image_count: int = 100  # a smaller book than the one that the radius was tuned for matches too few tokens


_PAPER_DEFAULTS = {
    "object": BookDefaults(0.35, EditingSettings(replacement="neighbour")),
    "appearance": BookDefaults(0.2, EditingSettings(replacement="benign")),
    "style": BookDefaults(0.35, EditingSettings(replacement="benign")),
}
_MINI_DEFAULTS = {
    "object": BookDefaults(0.25, EditingSettings((3, 6), 6, "neighbour", donor="spatial", cross_scale=True), 300),
    "appearance": BookDefaults(0.1, EditingSettings((3, 6), 7, "benign", cross_scale=True)),
    "style": BookDefaults(0.5, EditingSettings((1, 4), 7, "benign")),
}
_WIDE_DEFAULTS = _MINI_DEFAULTS | {
    "object": BookDefaults(0.2, EditingSettings((3, 7), 7, "neighbour", donor="spatial", cross_scale=True), 60),
    "style": BookDefaults(0.5, EditingSettings((1, 5), 7, "benign")),
}
_DEFAULTS_BY_MODEL_NAME: Mapping[str, Mapping[str, BookDefaults]] = {"mini": _MINI_DEFAULTS, "wide": _WIDE_DEFAULTS}


def get_book_defaults(spec: ModelSpec, kind: str) -> BookDefaults:
    """Return the defaults of the model `spec` for a concept of `kind`: "object", "appearance" or "style"."""
    return _DEFAULTS_BY_MODEL_NAME.get(spec.name, _PAPER_DEFAULTS)[kind]


def resolve_book_settings(
    spec: ModelSpec,
    kind: str,
    *,
    share: float | None = None,
    radius: int | None = None,
    scales: tuple[int, int] | None = None,
) -> tuple[CollectionSettings, EditingSettings]:
    """Return the settings for a concept of `kind`. Each option that is None takes the default of the model `spec`."""
    defaults = get_book_defaults(spec, kind)
    if scales is None:
        first_scale, last_scale = defaults.editing.scales
        scales = (first_scale, min(last_scale, len(spec.grids)))
    editing = replace(defaults.editing, scales=scales, radius=defaults.editing.radius if radius is None else radius)
    return CollectionSettings(scales, defaults.share if share is None else share), editing
