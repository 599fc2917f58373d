"""The manual's pages, and their code blocks."""

import re

from support.workflow import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def list_code_blocks(page, *languages):
    matches = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S)
    return [(language, code) for language, code in matches if language in languages]
