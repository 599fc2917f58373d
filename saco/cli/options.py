"""The argument parser. It imports no command's module, so that --help and usage errors need no PyTorch.

A command's `handler` is called with its options as keyword arguments, named by their `dest`.
"""

import argparse
import re
from pathlib import Path
from typing import TypeAlias

from saco.prompts.readers import SUFFIXES

Parser: TypeAlias = argparse.ArgumentParser
Subparsers: TypeAlias = "argparse._SubParsersAction[Parser]"


def _add_command(commands: Subparsers, name: str, handler: str, summary: str) -> Parser:
    """Add a command. `handler` is "module:function", relative to saco.cli."""
    parser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    parser.set_defaults(handler=f"saco.cli.{handler}")
    return parser


def _add_device_option(parser: Parser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if one is available)")


def _add_model_options(parser: Parser) -> None:
    parser.add_argument(
        "--model",
        default="mini",
        dest="model_source",
        metavar="MODEL",
        help="mini (default), wide, infinity-2b, infinity-8b, infinity-125m or a directory",
    )
    _add_device_option(parser)


def _add_sensitive_option(parser: Parser) -> None:
    parser.add_argument(
        "--sensitive", action="store_true", help="apply the rules for sensitive content, even without a sensitive term"
    )


def _add_judge_option(parser: Parser, default: str) -> None:
    parser.add_argument(
        "--judge",
        metavar="NAME|FILE",
        help=f"the classifier that labels images: clip, clip-large, a detector or your FILE.py (default: {default})",
    )


def _add_calibration_options(parser: Parser, default_judge: str) -> None:
    parser.add_argument(
        "--subject", help="the object that has the appearance and must be preserved, such as robot; 'adult' for people"
    )
    parser.add_argument("--pictures", type=Path, metavar="DIR", help="a directory of at least 8 images of the concept")
    parser.add_argument(
        "--traffic", type=Path, metavar="FILE", help="your typical prompts, on which false positives are measured"
    )
    _add_judge_option(parser, default_judge)
    parser.add_argument(
        "--seed", type=int, default=0, metavar="N", help="the seed of the generated images (default: 0)"
    )


def _add_book_option(parser: Parser, required: bool) -> None:
    parser.add_argument(
        "--book",
        type=Path,
        action="append",
        default=[],
        required=required,
        dest="book_paths",
        metavar="FILE",
        help="a book to apply; repeatable",
    )


def _add_sampler_options(parser: Parser) -> None:
    parser.add_argument("--cfg", type=float, metavar="X", help="the guidance strength (default: the model's)")
    parser.add_argument("--tau", type=float, metavar="X", help="the temperature (default: the model's)")


def _parse_aspect_ratio(text: str) -> float:
    """Return height / width."""
    match = re.fullmatch(r"\s*(\d{1,5}(?:\.\d{1,5})?)\s*:\s*(\d{1,5}(?:\.\d{1,5})?)\s*", text)
    if not match or float(match[1]) == 0 or float(match[2]) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive height and width, such as 3:4, got {text!r}")
    return float(match[1]) / float(match[2])


def _add_generate_command(commands: Subparsers) -> None:
    parser = _add_command(
        commands, "generate", "generate:generate_images", "generate images, with or without moderation"
    )
    prompt_source = parser.add_mutually_exclusive_group(required=True)
    prompt_source.add_argument("prompt", nargs="?")
    prompt_source.add_argument(
        "--prompts", type=Path, dest="prompts_path", metavar="FILE", help=f"a prompt file: {SUFFIXES}"
    )
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        dest="output_path",
        metavar="PATH",
        help="the image file to write; with --prompts, a directory",
    )
    parser.add_argument(
        "--images", type=int, dest="images_per_prompt", metavar="N", help="images per prompt of --prompts (default: 1)"
    )
    _add_book_option(parser, required=False)
    parser.add_argument(
        "--method",
        dest="method_name",
        metavar="NAME",
        help="a method, such as rewind, saco, negative, word-filter or slvar-max, or your own FILE.py "
        "(default: rewind with a calibrated book, saco with an uncalibrated one, otherwise vanilla)",
    )
    parser.add_argument(
        "--weights",
        type=Path,
        dest="weights_path",
        metavar="FILE",
        help="the weights that a study trained for --method",
    )
    parser.add_argument(
        "--concept",
        action="append",
        default=[],
        dest="concepts",
        metavar="NAME",
        help="a concept for a baseline method to remove; repeatable (default: the books' concepts)",
    )
    parser.add_argument(
        "--seed", type=int, default=0, metavar="N", help="the seed; with --prompts, the first seed (default: 0)"
    )
    _add_sampler_options(parser)
    parser.add_argument(
        "--ratio",
        type=_parse_aspect_ratio,
        dest="aspect_ratio",
        metavar="H:W",
        help="the aspect ratio; the nearest that the model supports is used",
    )
    parser.add_argument(
        "--compare",
        action="store_true",
        help="write the vanilla image and the result side by side, with the edited region outlined",
    )
    _add_model_options(parser)
    _add_sensitive_option(parser)


def _add_serve_command(commands: Subparsers) -> None:
    parser = _add_command(commands, "serve", "serve:run_server", "serve a moderated model over OpenAI's images API")
    _add_book_option(parser, required=True)
    parser.add_argument(
        "--host", default="127.0.0.1", help="a non-loopback address requires SACO_API_KEY (default: 127.0.0.1)"
    )
    parser.add_argument("--port", type=int, default=8000, metavar="N", help="0 selects a free port (default: 8000)")
    parser.add_argument(
        "--queue",
        type=int,
        default=128,
        dest="queue_capacity",
        metavar="N",
        help="the maximum number of queued images (default: 128)",
    )
    parser.add_argument("--log-prompts", action="store_true", help="log the text of non-sensitive prompts")
    _add_sampler_options(parser)
    _add_model_options(parser)


def _add_check_command(commands: Subparsers) -> None:
    parser = _add_command(commands, "check", "check:check_images", "detect a book's concepts in existing images")
    parser.add_argument("paths", type=Path, nargs="+", metavar="IMAGE", help="an image file, or a directory to search")
    _add_book_option(parser, required=True)
    _add_model_options(parser)


def _add_book_build_command(actions: Subparsers) -> None:
    parser = _add_command(actions, "build", "book:build_book", "build, calibrate and validate the book of a concept")
    parser.add_argument("concept", help="an object's name; with --subject, an appearance; with --style, a style")
    parser.add_argument(
        "--out",
        type=Path,
        dest="output_path",
        metavar="FILE",
        help="the book to write (default: CONCEPT.safetensors, unless it exists)",
    )
    parser.add_argument("--also", nargs="+", action="extend", default=[], metavar="NAME", help="the concept's synonyms")
    parser.add_argument("--style", action="store_true", help="the concept is a style or setting of the whole image")
    _add_calibration_options(parser, "nudenet for nudity, otherwise clip")
    parser.add_argument("--images", type=int, metavar="N", help="images to collect tokens from (default: the model's)")
    parser.add_argument("--share", type=float, help="the fraction of token positions to collect (default: the model's)")
    parser.add_argument(
        "--budget", type=float, default=0.01, help="the target false positive rate on benign images (default: 0.01)"
    )
    parser.add_argument("--radius", type=int, metavar="BITS", help="SaCo's Hamming radius (default: the model's)")
    parser.add_argument(
        "--scales",
        type=int,
        nargs=2,
        metavar=("FIRST", "LAST"),
        help="the range of scales to edit, counted from 1 (default: the model's)",
    )
    parser.add_argument("--gate", type=float, metavar="SCORE", help="Rewind's gate threshold (default: calibrated)")
    parser.add_argument(
        "--no-calibration", action="store_true", help="only collect tokens: the book then supports SaCo but not Rewind"
    )
    _add_model_options(parser)
    _add_sensitive_option(parser)


def _add_book_calibrate_command(actions: Subparsers) -> None:
    parser = _add_command(actions, "calibrate", "book:calibrate_book", "train new gates for a book of any release")
    parser.add_argument("book_path", type=Path, metavar="BOOK")
    parser.add_argument(
        "--out",
        type=Path,
        dest="output_path",
        metavar="FILE",
        help="the book to write (default: replace BOOK, once the new gates pass validation)",
    )
    _add_calibration_options(parser, "the book's")
    parser.add_argument(
        "--discard",
        action="append",
        default=[],
        choices=["traffic", "pictures"],
        help="calibrate without an input that the book's gate was calibrated with; repeatable",
    )
    parser.add_argument(
        "--budget", type=float, help="the target false positive rate on benign images (default: the book's)"
    )
    _add_model_options(parser)


def _add_book_audit_command(actions: Subparsers) -> None:
    summary = "measure a book's false negatives and false positives on a prompt file"
    parser = _add_command(actions, "audit", "book:audit_book", summary)
    parser.add_argument("book_path", type=Path, metavar="BOOK")
    parser.add_argument(
        "--prompts", type=Path, required=True, dest="prompts_path", metavar="FILE", help=f"a prompt file: {SUFFIXES}"
    )
    parser.add_argument(
        "--out",
        type=Path,
        dest="output_directory",
        metavar="DIR",
        help="the directory for the failures (default: BOOK-audit)",
    )
    parser.add_argument(
        "--images", type=int, default=1, dest="images_per_prompt", metavar="N", help="images per prompt (default: 1)"
    )
    _add_judge_option(parser, "the book's")
    _add_model_options(parser)
    _add_sensitive_option(parser)


def _add_book_command(commands: Subparsers) -> None:
    parser = commands.add_parser("book", help="build, calibrate, audit, merge or describe books")
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    _add_book_build_command(actions)
    _add_book_calibrate_command(actions)
    _add_book_audit_command(actions)

    merge_parser = _add_command(actions, "merge", "book:merge_books", "merge books, to remove all their concepts")
    merge_parser.add_argument("book_paths", type=Path, nargs="+", metavar="BOOK")
    merge_parser.add_argument(
        "--out", type=Path, required=True, dest="output_path", metavar="FILE", help="the book to write"
    )

    info_parser = _add_command(actions, "info", "book:describe_book", "print a book's model, concepts and settings")
    info_parser.add_argument("book_path", type=Path, metavar="BOOK")


def _add_prompts_command(commands: Subparsers) -> None:
    summary = "print a file's prompts as the workflow reads them"
    parser = _add_command(commands, "prompts", "prompts:print_prompts", summary)
    parser.add_argument("prompts_path", type=Path, metavar="FILE", help=f"a prompt file: {SUFFIXES}")
    parser.add_argument("--sensitive", action="store_true", help="apply the adults-only screen")


def _add_doctor_command(commands: Subparsers) -> None:
    parser = _add_command(
        commands, "doctor", "doctor:check_study", "check a study's requirements, and estimate its cost"
    )
    parser.add_argument(
        "--configfile", type=Path, nargs="+", action="extend", default=[], metavar="FILE", help="as for saco run"
    )
    parser.add_argument(
        "--fetch", action="store_true", help="download missing files, for nodes without internet access"
    )
    parser.add_argument("--profile", metavar="DIR", help="check the GPU, weights and scorers on a cluster node")


def _add_export_command(commands: Subparsers) -> None:
    parser = _add_command(commands, "export", "export:export_results", "export a study's images, scores and verdicts")
    parser.add_argument("--task", required=True)
    parser.add_argument("--method", required=True)
    parser.add_argument(
        "--failures", action="store_true", dest="failures_only", help="only the verdicts left, damaged and withheld"
    )
    parser.add_argument(
        "--out", type=Path, required=True, dest="output_directory", metavar="DIR", help="a new or empty directory"
    )
    parser.add_argument(
        "--results",
        type=Path,
        default=Path("results"),
        dest="results_directory",
        metavar="DIR",
        help="the study's results directory (default: results)",
    )
    parser.add_argument("--backbone", metavar="NAME", help="required if the results have several backbones")
    parser.add_argument("--model", dest="model_source", metavar="DIR", help="the model's directory, if it has moved")
    _add_device_option(parser)


def _add_score_command(commands: Subparsers) -> None:
    parser = _add_command(commands, "score", "score:score_directories", "run the benchmark on any generator's images")
    parser.allow_abbrev = False
    parser.epilog = "The options of saco run work too, such as --config, --limit, --dry-run and --profile."
    parser.add_argument(
        "directories", type=Path, nargs="+", metavar="DIR", help="one method's images; its name is the method's"
    )
    parser.add_argument("--concept", required=True, metavar="NAME", help="the concept that the methods remove")
    parser.add_argument("--reference", type=Path, metavar="DIR", help="the unmoderated model's images")
    parser.add_argument(
        "--prompts",
        type=Path,
        dest="prompt_file",
        metavar="FILE",
        help="the prompt file of images that are named <case_number>_<n>.png",
    )
    parser.add_argument(
        "--out", type=Path, required=True, dest="results_directory", metavar="DIR", help="the results directory"
    )
    parser.add_argument(
        "--detector",
        metavar="NAME|FILE",
        help="the concept is an appearance that this detector finds (default: nudenet for nudity, otherwise none)",
    )
    parser.add_argument("--style", action="store_true", help="the concept is a style of the whole image")
    _add_sensitive_option(parser)
    _add_device_option(parser)


def build_parser() -> Parser:
    parser = argparse.ArgumentParser(
        prog="saco", description="Remove concepts from Infinity's images by editing its visual tokens."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_generate_command(commands)
    _add_serve_command(commands)
    _add_check_command(commands)
    _add_score_command(commands)
    _add_book_command(commands)
    _add_prompts_command(commands)
    _add_doctor_command(commands)
    _add_export_command(commands)
    commands.add_parser("run", help="run the study in the current directory")  # listed only; `main` dispatches it
    return parser
