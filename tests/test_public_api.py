"""The names that `import saco` provides, and the modules that it must not import."""

import re
import subprocess
import sys
from importlib.metadata import version
from operator import attrgetter

import pytest
from support.workflow import ROOT

import saco


def test_every_documented_name_is_an_attribute_of_saco():
    names = re.findall(r"(?m)^### (?:saco\.)?(\S+)", (ROOT / "docs" / "api.md").read_text())
    assert {"Model", "Selection", "censor.censor"} <= set(names)
    assert [attrgetter(name)(saco).__name__ for name in names] == [name.rpartition(".")[2] for name in names]
    assert {name for name in names if "." not in name} <= set(saco.__all__) <= set(dir(saco))


def test_import_is_lazy_and_reaches_the_documented_modules():
    script = (
        "import sys, saco\n"
        "print(saco.__version__, {'Model', '__version__'} <= set(dir(saco)), 'torch' in sys.modules)\n"
        "saco.censor.censor, saco.study.token_maps.load, saco.infinity.schedules.official_schedule"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == [version("saco"), "True", "False"]


def test_an_unknown_name_raises_attribute_error():
    with pytest.raises(AttributeError, match="Modle"):
        _ = saco.Modle


def test_the_engine_imports_without_the_workflow_dependencies():
    script = (
        "import sys; sys.modules.update(dict.fromkeys('pandas pydantic snakemake open_clip nudenet PIL'.split()))\n"
        "import saco.engine.loading, saco.books.book, saco.methods.base\n"
        "assert 'rewind' in saco.methods.base.RECIPES"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
