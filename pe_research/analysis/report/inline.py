"""A figure as part of the page, where filters can reach its lines."""

import re
from xml.etree import ElementTree

from markupsafe import Markup

_SVG, _HREF = "{http://www.w3.org/2000/svg}", "{http://www.w3.org/1999/xlink}href"
LINE = "line-"  # With its number on the page, the `gid` of all that is drawn for one line.
_FINER_THAN_A_PIXEL = re.compile(r"(?<=\.\d)\d+")
_NOT_IN_XML = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]|\xef\xbf[\xbe\xbf]")


def inline_svg(svg: bytes, name: str, description: str) -> Markup:
    """Matplotlib's SVG, made smaller, with ids that no figure of another `name` has."""
    root = ElementTree.fromstring(_NOT_IN_XML.sub(b"?", svg))
    ids: dict[str, str] = {}

    def renamed(old: str) -> str:
        return ids.setdefault(old, f"{name}.{len(ids)}")

    for element in root.iter():
        # Its style sheet would apply to the whole page.
        element[:] = [c for c in element if c.tag not in (f"{_SVG}metadata", f"{_SVG}style")]
        element.tag, element.tail = element.tag.removeprefix(_SVG), None
        if element.tag not in ("text", "tspan"):
            element.text = None
        given = element.attrib
        if (old := given.pop("id", "")).startswith(LINE):
            given["data-line"] = old.removeprefix(LINE)
        elif old and element.tag not in ("g", "image"):  # Nothing refers to those.
            given["id"] = renamed(old)
        if link := given.pop(_HREF, ""):
            given["href"] = f"#{renamed(link[1:])}" if link.startswith("#") else link
        if clip := given.get("clip-path"):
            given["clip-path"] = f"url(#{renamed(clip[len('url(#') : -1])})"
        for key in ("d", "x", "y") if element.tag != "image" and "id" not in given else ():
            if key in given:
                given[key] = " ".join(_FINER_THAN_A_PIXEL.sub("", given[key]).split())
    root.attrib.update({"role": "img", "aria-label": description})
    return Markup(ElementTree.tostring(root, encoding="unicode"))
