"""Method plug-ins in a study."""

from support.plugin_sources import TRAINED_PLUGIN, write_failing_plugin
from support.workflow import TINY_RUST, run_snakemake

from saco.study import token_maps


def test_equal_settings_give_equal_weights_and_images_and_a_repeat_gives_other_weights(tmp_path):
    (tmp_path / "mine.py").write_text(TRAINED_PLUGIN.format(expression="self.steps"))
    method = {"type": "plugin", "file": "mine.py"}
    config = TINY_RUST | {"repeats": 2, "methods": TINY_RUST["methods"] | {"mine": method, "same": method}}
    shards = [f"results/smoke/mini/tokens/rust/{name}/0.safetensors" for name in ("mine", "same", "mine.repeat1")]
    run_snakemake(tmp_path, "smoke", *shards, **config)

    def read_random_numbers(name):
        return (tmp_path / f"results/smoke/mini/{name}.safetensors").read_text().split(",")[:3]

    def read_image_digests(shard):
        return [image.facts["digest"] for image in token_maps.load(tmp_path / shard)[1]]

    random_numbers = read_random_numbers("plugin/rust/mine")
    assert random_numbers == read_random_numbers("plugin/rust/same")
    assert set(random_numbers).isdisjoint(read_random_numbers("repeats/1/plugin/rust/mine"))
    assert read_image_digests(shards[0]) == read_image_digests(shards[1]) != []


def test_planning_names_the_line_of_a_plugins_exception(tmp_path):
    write_failing_plugin(tmp_path, in_needs="{}[-3]")
    methods = {"mine": {"type": "plugin", "file": "failing.py"}}
    output = run_snakemake(tmp_path, "smoke", "-n", fails=True, methods=methods)
    assert "failing.py, line 10 raised KeyError: -3" in output and "Traceback" not in output
