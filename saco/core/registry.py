"""Discovery of named classes in the modules of a package, so that adding one needs no edit to a list."""

import difflib
import inspect
from collections.abc import Iterator, Mapping
from functools import cached_property
from importlib import import_module
from pkgutil import walk_packages
from typing import Any, Generic, TypeVar

from saco.core.errors import SacoError

Base = TypeVar("Base")


def find_defined_subclasses(namespace: Mapping[str, Any], base: type[Base]) -> list[type[Base]]:
    """Return the subclasses of `base` that the module with this `namespace` defines, without those it imports."""
    classes = filter(inspect.isclass, namespace.values())
    return [cls for cls in classes if issubclass(cls, base) and cls.__module__ == namespace["__name__"]]


class Registry(Generic[Base]):
    """The subclasses of `base` that declare a `name`, in `package` and its subpackages, in alphabetical order.

    `noun` is the term for one such class in error messages.
    """

    def __init__(self, package: str, base: type[Base], noun: str) -> None:
        self._package, self._base, self._noun = package, base, noun

    @cached_property
    def _classes(self) -> dict[str, type[Base]]:
        classes: dict[str, type[Base]] = {}
        for module_info in walk_packages(import_module(self._package).__path__, f"{self._package}."):
            for cls in find_defined_subclasses(vars(import_module(module_info.name)), self._base):
                name = vars(cls).get("name")  # an inherited name does not register a class
                if name and classes.setdefault(name, cls) is not cls:
                    raise SacoError(
                        f"{module_info.name} and {classes[name].__module__} both define a {self._noun} {name!r}."
                    )
        return {name: classes[name] for name in sorted(classes)}

    def __iter__(self) -> Iterator[str]:
        return iter(self._classes)

    def __getitem__(self, name: str) -> type[Base]:
        if name not in self._classes:
            matches = difflib.get_close_matches(name.lower(), list(self), n=1)
            hint = f"Did you mean {matches[0]!r}?" if matches else f"Choose from {', '.join(self)}."
            raise SacoError(f"There is no {self._noun} {name!r}. {hint}")
        return self._classes[name]
