"""The settings of a book that is built without explicit options."""

from unittest.mock import Mock

import pytest

from saco.books.settings import CollectionSettings, EditingSettings
from saco.calibration import pipeline
from saco.calibration.model_defaults import get_book_defaults, resolve_book_settings
from saco.core.config_model import parse_dataclass
from saco.engine.model_files import find_model_directory, read_model_spec
from saco.engine.specs import RELEASED_MODELS
from saco.launch import WORKFLOW
from saco.study.config.layers import merge_with_defaults, read_config_file


def read_task_defaults(config_name, kind):
    defaults = merge_with_defaults(read_config_file(WORKFLOW / config_name))["task_defaults"][kind]
    return (
        parse_dataclass(CollectionSettings, defaults["collection"]),
        parse_dataclass(EditingSettings, defaults["editing"]),
    )


@pytest.mark.parametrize("kind", ["object", "appearance", "style"])
@pytest.mark.parametrize(("model_name", "config_name"), [("mini", "config.yaml"), ("wide", "configs/wide.yaml")])
def test_a_bundled_model_has_the_settings_of_its_study(model_name, config_name, kind):
    spec = read_model_spec(find_model_directory(model_name))
    assert resolve_book_settings(spec, kind) == read_task_defaults(config_name, kind)


@pytest.mark.parametrize("kind", ["object", "appearance"])
def test_infinity_has_the_papers_scales_share_and_radius(kind):
    collection, editing = resolve_book_settings(RELEASED_MODELS["infinity-2b"], kind)
    expected_collection, expected_editing = read_task_defaults("configs/paper.yaml", kind)
    assert (collection.scales, collection.share) == (expected_collection.scales, expected_collection.share)
    assert (editing.scales, editing.radius) == (expected_editing.scales, expected_editing.radius)


def test_the_default_scales_end_at_the_models_last():
    collection, editing = resolve_book_settings(RELEASED_MODELS["infinity-125m"], "object")
    assert collection.scales == editing.scales == (3, 7)


def test_explicit_options_replace_the_defaults():
    spec = read_model_spec(find_model_directory("mini"))
    collection, editing = resolve_book_settings(spec, "object", share=0.5, radius=0, scales=(2, 4))
    assert collection == CollectionSettings((2, 4), 0.5) and (editing.scales, editing.radius) == ((2, 4), 0)


@pytest.mark.parametrize(("model_name", "config_name"), [("mini", "config.yaml"), ("wide", "configs/wide.yaml")])
def test_an_object_has_the_image_count_of_its_study(model_name, config_name):
    task_defaults = merge_with_defaults(read_config_file(WORKFLOW / config_name))["task_defaults"]
    spec = read_model_spec(find_model_directory(model_name))
    assert get_book_defaults(spec, "object").image_count == task_defaults["object"]["book_images"]


def test_build_book_collects_with_the_models_defaults(mini, books, monkeypatch):
    collect_tokens = Mock(return_value=books("church"))
    monkeypatch.setattr(pipeline, "collect_tokens", collect_tokens)
    pipeline.build_book(mini, "church", no_calibration=True)
    _, _, samples, collection = collect_tokens.call_args.args
    assert len(samples) == 300
    assert (collection, collect_tokens.call_args.kwargs["editing"]) == read_task_defaults("config.yaml", "object")
