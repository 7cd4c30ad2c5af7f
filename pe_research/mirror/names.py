"""The parts of a metric's name in W&B. docs/reference/wandb.md lists the names."""

import decimal
import re

from pe_research.analysis.protocols import eval_mode_of
from pe_research.core.caching import digest
from pe_research.runs.config import DEFAULTS, Flat
from pe_research.runs.run import TRACED_KEYS


def number(value: float) -> str:
    """As in 25e-5: W&B takes a dot in a name for nesting."""
    if value == int(value):
        return str(int(value))
    _, digits, exponent = decimal.Decimal(str(value)).as_tuple()
    return f"{''.join(map(str, digits))}e{exponent}"


def label(settings: Flat) -> str:
    """Equal for members that differ only in seed, in whichever unit they are."""
    changed = [
        f"{key.removeprefix('train.')}={number(settings[key])}"
        for key in TRACED_KEYS
        if key not in ("seed", "train.learning_rate") and settings[key] != DEFAULTS[key]
    ]
    return ",".join([f"lr={number(settings['train.learning_rate'])}", *changed])


def scoring(protocol: str, extension: str) -> str:
    """The end of a label: the `eval` settings, which follow a protocol's first word."""
    settings = protocol.split()[1:] + ([f"extension={_plain(extension)}"] if extension else [])
    return "".join(f",{setting}" for setting in settings)


def section(name: str, protocol: str) -> str:
    """Each way of growing an image, and of laying windows over text, has charts of its own."""
    eval_mode = eval_mode_of(protocol)
    return f"{name}_{eval_mode}" if eval_mode else name


def sortable(name: str, extension: str) -> str:
    """Of letters, digits and `_`. W&B does not promise to sort or filter by any other name.

    Specs could differ in their signs alone, so a digest keeps extensions apart.
    """
    words = re.findall(r"[A-Za-z0-9]+", name)
    return "_".join([*words, digest(extension)[:6]] if extension else words)


def _plain(spec: str) -> str:
    """W&B gives dots, slashes and stars a meaning. A digest keeps apart specs that lose any."""
    spec = spec.replace(", ", ",")
    plain = re.sub(r"[^\w()=,+-]", "_", spec, flags=re.ASCII)
    return plain if plain == spec else f"{plain}-{digest(spec)[:6]}"
