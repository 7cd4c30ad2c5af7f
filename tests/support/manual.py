"""The pages of the manual, and the examples in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("experiments/**/README.md")]


def blocks(page, language):
    return re.findall(rf"```{language}\b[^\n]*\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def example(title):
    """The block that opens as in ```python title="log_bias.py", on whichever page it stands."""
    fence = rf'```\w+ title="{re.escape(title)}"\n(.*?)```'
    (text,) = (text for page in PAGES for text in re.findall(fence, page.read_text(), re.DOTALL))
    return text
