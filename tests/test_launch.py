"""The Snakemake command line that `saco run` builds."""

import pytest

from saco import SacoError, launch


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("t --configfile a -n --configfile b c", "t --configfile a b c -n --quiet rules"),
        ("-n --verbose", "-n --verbose"),
        ("--configfile=a t --configfiles b", "t --configfile a b"),
        ("--config aa=1 -C bb=2 --cores 1 --config=cc=3 -- t", "--config aa=1 bb=2 cc=3 --cores 1 -- t"),
    ],
)
def test_repeated_config_options_are_merged_in_order(arguments, expected):
    assert launch.build_command(arguments.split())[5:] == expected.split()


@pytest.mark.parametrize(
    ("entry", "expected"),
    [("aa.b.c=1", 'aa={b: {c: "1"}}'), ("aa.b=[1, 2]", "aa={b: [1, 2]}"), ("aa=b.c", "aa=b.c")],
)
def test_dotted_config_keys_are_nested(entry, expected):
    assert launch.build_command(["--config", entry])[-1] == expected


def test_subset_options_become_config_entries():
    command = launch.build_command(["t", "--tasks", "a", "--limit=3", "--config", "bb=1", "--tasks", "b"])
    assert command[5:] == ["t", "--config", "bb=1", 'subset={tasks: ["a", "b"]}', 'subset={limit: "3"}']


@pytest.mark.parametrize("arguments", ["--limit 0", "--limit", "--limit 3 target", "--methods --cores 1"])
def test_an_invalid_subset_option_is_an_error(arguments):
    with pytest.raises(SacoError, match=arguments.split()[0]):
        launch.build_command(arguments.split())
