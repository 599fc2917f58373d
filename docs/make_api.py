"""Writes docs/api.md from the signatures and docstrings of the public names."""

import inspect
import re
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """\
# API reference

This page is generated from the docstrings by `docs/make_api.py`. Names without a module are attributes of `saco`.
In shapes, B is the number of images in a batch, and h x w the grid of a scale.
The [glossary](glossary.md) has the other terms.
"""
# Each public name, with the members that are shown.
SECTIONS = {
    "Generating images": {
        "saco:load": "",
        "saco.engine.model:Model": "generate decode device grids size",
        "saco.engine.generation:Generation": "withheld edited to_dict to_json",
        "saco.engine.generation:Verdict": "flagged to_dict to_json",
        "saco:Sampler": "",
        "saco.infinity.schedules:official_schedule": "",
        "saco.censor:censor": "",
        "saco.study.token_maps:load": "",
    },
    "Books and methods": {
        **dict.fromkeys(["saco:build_book", "saco:calibrate_book", "saco:check_pictures"], ""),
        "saco:Book": "load save merge from_tokens match concepts scales false_alarm_bound",
        **dict.fromkeys(["saco:Rewind", "saco:SaCo", "saco:NegativePrompt", "saco:WordFilter", "saco:SLVAR"], ""),
        **dict.fromkeys(["saco:ScaleErasure", "saco.methods.scale_erasure:Selection", "saco:Checkpoint"], ""),
        "saco:EVAR": "load",
        "saco:Tuned": "load",
    },
    "Reading results": {
        "saco:load_results": "",
        "saco:Results": "summary images comparisons tasks methods get_image get_comparison to_latex compare_with",
    },
    "Writing a method": {
        "saco:Method": "negative_prompt branches toward branches_end reads_queries reads_states "
        "hidden_state_blocks get_state_blocks get_book_entries rewrite prepare process_hidden_states "
        "mix edit supervise",
        "saco.engine.hooks:Step": "",
        "saco:HiddenStateKey": "",
        "saco.engine.loop:Drawing": "advance finish select restart generations",
        "saco:Recipe": "build needs check training train learn trained_values from_vanilla presets",
        "saco:Needs": "",
        "saco:Materials": "concept about the_book the_model",
    },
    "Writing a metric or detector": {"saco:Rater": "load", "saco:DetectorJudge": "load"},
    "Errors": {"saco:SacoError": "", "saco:SafetyError": ""},
}
WITHOUT_CONSTRUCTOR = (
    "Model",
    "Book",
    "Results",
    "EVAR",
    "Tuned",
    "Rater",
    "DetectorJudge",
    "Drawing",
    "Method",
    "Recipe",
    "SacoError",
    "SafetyError",
)


def strip_modules(text):
    """Remove module names from the types in `text`."""
    text = text.replace("str | os.PathLike[str]", "str | Path").replace("NoneType", "None")
    text = re.sub(r"numpy\.ndarray\[tuple\[typing\.Any, \.\.\.\], numpy\.dtype\[numpy\.(\w+)\]\]", r"NDArray[\1]", text)
    text = re.sub(r"Optional\[(Literal\[.*?\])\]", r"\1 | None", text.replace("typing.", "")).replace("bool_", "bool")
    return re.sub(r"\b(?:[A-Za-z_]\w*\.)+(?=[A-Za-z_])", "", text)


def format_annotation(annotation):
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return strip_modules(re.sub(r"Union\[.*Buffer.*_NestedSequence\[[^][]*\]\]", "ArrayLike", text))


def format_signature(name, definition):
    if isinstance(definition, property | cached_property):
        getter = definition.fget if isinstance(definition, property) else definition.func
        return f"{name}: {format_annotation(inspect.signature(getter).return_annotation)}"
    signature, parameters = inspect.signature(definition), []
    for parameter in signature.parameters.values():
        if parameter.name == "self":
            continue
        if parameter.kind == parameter.KEYWORD_ONLY and "*" not in parameters:
            parameters.append("*")
        text = f"{parameter.name}: {format_annotation(parameter.annotation)}"
        if parameter.default is not parameter.empty:
            text += f" = {parameter.default!r}".replace("<factory>", "...")
        parameters.append(text)
    return_type = "" if inspect.isclass(definition) else f" -> {format_annotation(signature.return_annotation)}"
    return f"{name}({', '.join(parameters)}){return_type}"


def render_entry(qualified_name, member_names):
    definition = resolve_name(qualified_name)
    module, name = qualified_name.split(":")
    title = name if module == "saco" or inspect.isclass(definition) else f"{module}.{name}"
    paragraphs = [f"### {title}"]
    if name not in WITHOUT_CONSTRUCTOR:
        paragraphs.append(f"`{format_signature(name, definition)}`")
    paragraphs.append(inspect.getdoc(definition))
    for member_name in member_names.split():
        member = getattr(definition, member_name)
        paragraphs += [f"**`{format_signature(member_name, member)}`**", inspect.getdoc(member)]
    return "\n\n".join(paragraphs)


def render_page():
    paragraphs = [INTRODUCTION.rstrip()]
    for title, entries in SECTIONS.items():
        paragraphs.append(f"## {title}")
        paragraphs += [render_entry(qualified_name, member_names) for qualified_name, member_names in entries.items()]
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_page())
