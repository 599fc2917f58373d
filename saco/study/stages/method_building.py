"""Builds a method from its `MethodSpec`, loading its books and detector."""

from dataclasses import replace
from functools import partial, reduce
from operator import add

from saco.books.book import Book
from saco.engine.method import Method, validate_method
from saco.methods.base import Materials
from saco.scorers.plugins import load_detector
from saco.study.config.sections import BackboneConfig
from saco.study.planning.jobs import MethodPart, MethodSpec
from saco.study.stages.model_cache import load_model


def build_materials(spec: MethodSpec, backbone: BackboneConfig) -> Materials:
    """Return the materials that all parts of `spec` share: the concepts, the sensitivity and the model loader."""
    names = [concept.name for concept in spec.concepts]
    return Materials(names, described=spec.concepts, sensitive=spec.sensitive, load_model=partial(load_model, backbone))


def _build_part(part: MethodPart, shared_materials: Materials) -> Method:
    materials = replace(
        shared_materials,
        book=Book.merge([Book.load(path) for path in part.books]) if part.books else None,
        weights=part.weights,
        judge=load_detector(part.judge) if part.judge else None,
        labelled_by=part.labelled_by,
    )
    return validate_method(part.config.recipe.resolve_plugin().build(materials))


def build_method(spec: MethodSpec, backbone: BackboneConfig) -> Method:
    """Return the combination of the parts of `spec`, or the vanilla method if it has none."""
    if not spec.parts:
        return Method()
    return reduce(add, [_build_part(part, build_materials(spec, backbone)) for part in spec.parts])
