"""The plug-in loader, through each kind of plug-in."""

from pathlib import Path

import pytest
from support.plugin_sources import write_failing_plugin
from support.workflow import ROOT, load_study_config

from saco import SacoError
from saco.cli import main
from saco.core.job_context import open_job_context
from saco.core.plugins import get_or_create_cached, load_plugin
from saco.methods.plugin import PluginRecipe
from saco.scorers.plugins import PluginRater, get_detector_class
from saco.study.planning.plan import Plan

LOADERS = {
    "Recipe": lambda file, **options: PluginRecipe(file, options).resolve_plugin(),
    "Rater": lambda file, **options: PluginRater(file, options).resolve_plugin(),
    "DetectorJudge": lambda file: get_detector_class(str(file)),
}


@pytest.mark.parametrize("base", LOADERS)
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, r"mine\.py is missing"),
        ("x = 1\nraise SystemExit(3)", r"mine\.py, line 2 does not load: SystemExit: 3"),
        ("from saco import BASE", r"one subclass of saco\.BASE\. It defines 0"),
        ("from saco import BASE\nclass A(BASE): ...\nclass B(BASE): ...", r"saco\.BASE\. It defines 2"),
        ("build = score = detect = lambda: None", r"mine\.py cannot be called as .*too many positional arguments"),
    ],
)
def test_every_kind_of_plugin_reports_an_invalid_file(tmp_path, base, source, message):
    if source is not None:
        (tmp_path / "mine.py").write_text(source.replace("BASE", base))
    with pytest.raises(SacoError, match=message.replace("BASE", base)):
        LOADERS[base](tmp_path / "mine.py")


@pytest.mark.parametrize("base", ["Recipe", "Rater"])
def test_an_option_that_the_function_lacks_is_an_error(tmp_path, base):
    (tmp_path / "mine.py").write_text("build = score = lambda first, second, radius=1: None")
    assert LOADERS[base](tmp_path / "mine.py", radius=2).options == {"radius": 2}
    with pytest.raises(SacoError, match="unexpected keyword argument 'raduis'"):
        LOADERS[base](tmp_path / "mine.py", raduis=2)


def test_a_built_in_module_works_as_a_plugin_with_validated_options():
    def resolve_recipe(**options):
        method = {"type": "plugin", "file": str(ROOT / "saco/methods/saco.py"), "options": options}
        return Plan(load_study_config(methods={"mine": method})).recipes["mine"]

    assert resolve_recipe().needs().book == "collected"
    assert resolve_recipe(calibrated=True).needs().book == "calibrated"
    with pytest.raises(SacoError, match="Did you mean 'radius'"):
        resolve_recipe(raduis=3)


def test_a_cached_value_is_rebuilt_when_an_imported_module_changes_and_every_job_records_the_files(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    file, module = Path("mine.py"), Path("constants_of_mine.py")
    file.write_text("from constants_of_mine import VALUE")

    def load_in_new_job():
        with open_job_context() as context:
            plugin = get_or_create_cached(file, "test", lambda: load_plugin(file, {"table": "values.csv"}))
        assert context.files_read == {file, module, Path("values.csv")}
        return plugin

    module.write_text("VALUE = 1")
    plugin = load_in_new_job()
    assert plugin.namespace["VALUE"] == 1 and load_in_new_job() is plugin
    module.write_text("VALUE = 2")
    assert load_in_new_job().namespace["VALUE"] == 2


@pytest.mark.parametrize(
    ("expression", "location"), [("step.logits[-3]", "failing.py, line 6"), ("look_up(-3)", "lookup.py, line 2")]
)
def test_the_command_line_names_the_line_of_a_plugins_exception(tmp_path, monkeypatch, capsys, expression, location):
    monkeypatch.chdir(tmp_path)
    write_failing_plugin(tmp_path, in_edit=expression)
    assert main(["generate", "a tree", "--method", "failing.py", "--concept", "tree", "--out", "a.png"]) == 1
    assert f"saco: The plug-in code in {location} raised KeyError: -3\n" in capsys.readouterr().err
