"""saco run: runs the Snakemake workflow in the current directory."""

import os
import sys
from collections.abc import Sequence

from saco import launch
from saco.core.errors import SacoError
from saco.study.config.layers import read_config_file

HELP = """\
usage: saco run [TARGET ...] [options]

Run the study in the current directory. Repeat the command to resume a run.

targets:
  (none)                  every table and figure, and results/index.html
  sweep, ablations        the config's sweep; SaCo with one setting changed
  results/tables/NAME.csv only that table and its dependencies

options:
  --tasks NAME ...        only these tasks; reports go to results/subsets/
  --methods NAME ...      only these methods, and vanilla
  --limit N               at most N prompts of each data set
  --configfile FILE ...   override the default config: configs/paper.yaml
  --config KEY=VALUE ...  set single keys, such as thresholds.accuracy=0.3
  --dry-run               count the jobs by rule, and the images
  --cores N               use at most N cores (default: all)
  --profile DIR           use a Snakemake profile, such as profiles/slurm
  --report FILE.html      write Snakemake's own report of a finished study
  --verbose               show the details of every job

--configfile and --config can be repeated. Snakemake's other options work too,
except --touch and --default-storage-provider: see snakemake --help."""


def run_study(arguments: Sequence[str]) -> int:
    """Replace this process with Snakemake. It returns an exit code only for --help or an invalid config file."""
    if {"-h", "--help"} & set(arguments):
        print(HELP)
        return 0
    try:  # before Snakemake, whose errors name neither the file nor the line
        for path in launch.find_config_files(arguments):
            if not read_config_file(path):
                raise SacoError(f"The config file {path} sets no key.")
        command = launch.build_command(arguments)
    except SacoError as error:
        print(f"saco: {error}", file=sys.stderr)
        return 1
    os.execv(sys.executable, command)
