"""saco prompts: prints a file's prompts as the workflow reads them. It does not import PyTorch."""

import json
import sys
from pathlib import Path

from saco.prompts.sets import read_screened_prompts


def print_prompts(prompts_path: Path, sensitive: bool) -> None:
    screened = read_screened_prompts(prompts_path, sensitive)
    for prompt in screened.prompts:
        fields = {"prompt": prompt.text, "seed": prompt.seed, "class": prompt.label}
        print(json.dumps({name: value for name, value in fields.items() if value is not None}))
    if notice := screened.format_notice(prompts_path):
        print(notice, file=sys.stderr)
