"""One run's diagnostics as a page that needs no other file."""

import base64
import dataclasses
from importlib import resources

import jinja2

from pe_research.inspection.charts import Chart


@dataclasses.dataclass(frozen=True)
class Finding:
    caption: str  # What the charts show.
    charts: dict[str, Chart]  # By the end of their file names.
    summary: str = ""  # The main numbers, in words.


def render_page(
    title: str,
    notes: list[str],
    findings: dict[str, Finding],
    skipped: dict[str, str],
    images: dict[str, bytes],
) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = resources.files(__package__).joinpath("page.html.jinja").read_text("utf-8")
    encoded = {name: base64.b64encode(png).decode() for name, png in images.items()}
    return environment.from_string(template).render(
        title=title, notes=notes, findings=findings, skipped=skipped, images=encoded
    )
