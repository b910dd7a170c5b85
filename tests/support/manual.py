"""The commands of the docs, so that tests run the very lines that users copy."""

import re

from tests.support.tools import ROOT


def blocks(page, heading, **placeholders):
    """The shell blocks under a heading, with each placeholder filled in."""
    text = (ROOT / "docs" / page).read_text()
    section = re.search(rf"^#+ {heading}\n(.*?)(?=^##+ |\Z)", text, re.DOTALL | re.MULTILINE)[1]
    for name, value in placeholders.items():
        section = re.sub(rf"\b{name}\b(?!:\.)", value, section)
    return re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
