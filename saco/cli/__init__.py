"""The command line. Each command has its own module, which is imported only after the options are parsed."""

import os
import sys
from collections.abc import Mapping, Sequence
from pkgutil import resolve_name
from typing import Any

from saco.books.settings import check_book_size
from saco.cli.options import build_parser
from saco.cli.run import run_study
from saco.core.errors import SacoError
from saco.core.files import check_writable
from saco.core.plugins import describe_error, locate_plugin_error
from saco.safety.screen import check_length

EXIT_INTERRUPTED = 130  # 128 + SIGINT


def _check_limits(options: Mapping[str, Any]) -> None:
    """Reject oversized inputs and an unwritable --out before PyTorch is imported, which takes time and memory."""
    for text in (options.get("prompt"), options.get("concept"), *options.get("concepts", ()), *options.get("also", ())):
        if text:
            check_length(text)
    for path in (options.get("book_path"), *options.get("book_paths", ())):
        if path:
            check_book_size(path)
    if options.get("output_path") and not options.get("prompts_path"):  # with --prompts, it is a directory
        check_writable(options["output_path"])


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments` (default: `sys.argv`), and return its exit code."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments and arguments[0] == "run":  # its options are Snakemake's, so argparse does not parse them
        return run_study(arguments[1:])
    parser = build_parser()
    if arguments and arguments[0] == "score":  # it passes the options that it does not know to the workflow
        namespace, workflow_arguments = parser.parse_known_args(arguments)
        namespace.workflow_arguments = workflow_arguments
    else:
        namespace = parser.parse_args(arguments)
    options = vars(namespace)
    try:
        _check_limits(options)
        handler = resolve_name(options.pop("handler"))
        handler(**options)
    except BrokenPipeError:  # as after `saco prompts FILE | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        is_from_plugin = locate_plugin_error(error) is not None
        if not (is_from_plugin or isinstance(error, SacoError | OSError)):
            raise
        print(f"saco: {describe_error(error) if is_from_plugin else error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    return 0
