"""Discovery of named classes in a package and its subpackages."""

import pytest

from saco import SacoError
from saco.core.registry import Registry


@pytest.fixture
def create_registry(tmp_path, monkeypatch):
    """A function that writes a package with one `dict` subclass per module, given their names by module path."""

    def create(names_by_module):
        package = tmp_path / tmp_path.name
        for module, name in names_by_module.items():
            file = package / f"{module}.py"
            file.parent.mkdir(parents=True, exist_ok=True)
            (file.parent / "__init__.py").touch()
            file.write_text(f"class Named(dict):\n    name = {name!r}\n\nclass Unnamed(Named): ...\n")
        monkeypatch.syspath_prepend(tmp_path)
        return Registry(package.name, dict, "widget")

    return create


def test_names_are_alphabetical_whichever_subpackage_defines_them(create_registry):
    registry = create_registry({"a/nested": "zebra", "top": "mole", "z/nested": "ant"})
    assert list(registry) == ["ant", "mole", "zebra"]
    assert registry["zebra"].__module__.endswith(".a.nested") and registry["zebra"].__name__ == "Named"


def test_an_unknown_name_gets_a_suggestion_or_the_choices(create_registry):
    registry = create_registry({"first": "zebra", "second": "ant"})
    with pytest.raises(SacoError, match=r"There is no widget 'Zebar'\. Did you mean 'zebra'"):
        registry["Zebar"]
    with pytest.raises(SacoError, match="Choose from ant, zebra"):
        registry["x"]


def test_a_duplicate_name_is_an_error(create_registry):
    with pytest.raises(SacoError, match=r"\.nested and .*\.first both define a widget 'ant'"):
        list(create_registry({"first": "ant", "second/nested": "ant"}))
