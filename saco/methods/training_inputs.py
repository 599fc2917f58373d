"""Finds the options that a recipe's training reads, so that a sweep over any other option trains once."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from saco.methods.base import Recipe

TRAINING_ENTRY_POINTS = ("needs", "training", "learn")
INDIRECT_ACCESS_NAMES = ("super", "locals")


def _find_attribute_reads(function: Callable[..., Any]) -> set[str] | None:
    """Return each `name` in `self.name` within `function`, or None if it may use `self` in another way."""
    # PyTorch's decorators, such as no_grad, pass their arguments on unread.
    function = inspect.unwrap(function, stop=lambda wrapper: not wrapper.__globals__["__name__"].startswith("torch."))
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body[0]
    except (OSError, SyntaxError):
        return None
    if not isinstance(definition, ast.FunctionDef) or not function.__code__.co_argcount:
        return None
    nodes = list(ast.walk(definition))
    self_name = function.__code__.co_varnames[0]
    names = [node.id for node in nodes if isinstance(node, ast.Name)]
    reads = [
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == self_name
    ]
    is_direct = names.count(self_name) == len(reads) and not any(name in names for name in INDIRECT_ACCESS_NAMES)
    return set(reads) if is_direct else None


def find_training_inputs(recipe: Recipe) -> dict[str, Any] | None:
    """Return the instance attributes that training can read, by name, or None if the source does not determine them.

    The analysis follows `self.name` through the recipe's methods and properties.
    """
    inputs, visited = {}, set()
    pending = list(TRAINING_ENTRY_POINTS)
    while pending:
        name = pending.pop()
        if name in visited:
            continue
        visited.add(name)
        attribute = inspect.getattr_static(recipe, name, None)
        function = attribute.fget if isinstance(attribute, property) else attribute
        if name in vars(recipe) and not callable(attribute):
            inputs[name] = attribute
        elif name not in vars(recipe) and inspect.isfunction(function):
            reads = _find_attribute_reads(function)
            if reads is None:
                return None
            pending += reads
        elif not isinstance(attribute, staticmethod | classmethod | str | int | float | tuple):
            return None
    return inputs
