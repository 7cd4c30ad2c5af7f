"""Keeps secrets and names out of text that others wrote, such as a library's error message.

No list of secrets could be complete. So a word is shown only if it has a form that is known to be
harmless, and is none of the names that this process knows.
"""

import contextlib
import getpass
import os
import re
import socket
from pathlib import Path

_HIDDEN = "<hidden>"
_WORDS_AT_EACH_END = 50
_PLATFORMS = r"(cuda|rocm|gpu|tpu|cpu)(,(cuda|rocm|gpu|tpu|cpu))*"
_HARMLESS = re.compile(
    "|".join([
        r"[A-Z]?[a-z]{0,15}('s|n't)?",
        r"[A-Z]{1,10}(_[A-Z]{1,12})*",  # Such as CUDA_ERROR_NO_DEVICE.
        r"\w*(Error|Exception)|[cC]u(DNN|BLAS)|(b|tensor)?float(16|32)",
        r"\d{1,4}(\.\d{1,3}){0,2}(e-?\d+|%|[KMGT]i?B?)?|\d{1,2}(,\d{1,2})+",
        rf"(JAX_PLATFORMS=)?{_PLATFORMS}",
        r"--[a-z_]+(=(true|false|\d{1,4}))?",
        r"storage\.(objects|buckets)\.[a-z]+",  # A permission.
        r"(model|train|engine)\.(dtype|matmul_precision|memory_gb)|application-default",
        r"pe[-_]research|nvidia-smi|multi-region|gs://BUCKET/PATH|jax\.distributed\.initialize",
    ])
)  # fmt: skip
# Text in quotes, or after a word that announces a name, may look like any other word.
_NAMED = re.compile(
    rf"""(?<!\w)(['"])(?!({_PLATFORMS}|\w*float\d\d)\1).*?\1(?!\w)"""
    r"|\b(?:Bearer|Basic) \S+|\bsuch as .*?(?=\. |$)"
    r"|(?i:\w*(?:token|key|secret|password|user|host|project|bucket))\s*[:=]\s*\S+"
    r"|(?i:(?<=\bproject )|(?<=\buser )|(?<=\bhost )|(?<=\baccount ))(?!named\b)[\w-]+"
    r"|(?i:\b(?:token|secret|password) is) \S+"
)
_PRIVATE_VARIABLES = re.compile("TOKEN|KEY|SECRET|PASS|USER|NAME|HOST|NODE|PROJECT|ACCOUNT|ENTITY")


def _private_words(workdir: str | Path | None) -> set[str]:
    """Those that would pass for ordinary words. A path shows only if it has a space in it."""
    names = {value for name, value in os.environ.items() if _PRIVATE_VARIABLES.search(name)}
    names |= {socket.gethostname(), socket.gethostname().partition(".")[0]}
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        names.add(getpass.getuser())
    location = str(workdir or "")
    if "://" in location:
        names.add(location.split("/")[2])
    for path in (location, os.environ.get("PWD", ""), os.environ.get("HOME", "")):
        names.update(word for part in path.split("/") if " " in part for word in part.split())
    return {name.lower() for name in names if not name.isdigit()} - {"", "true", "false"}


def censored(text: str, workdir: str | Path | None = None) -> str:
    private = _private_words(workdir)

    def shown(word: str) -> str:
        bare = word.strip("()[]{}`'\".,:;!?")
        is_private = bare.lower().removesuffix("'s") in private
        if _HARMLESS.fullmatch(bare) and not is_private:
            return word
        return _HIDDEN + word[len(word.rstrip(".,:;")) :]

    words = _NAMED.sub(_HIDDEN, " ".join(text.split())).split()
    if len(words) > 2 * _WORDS_AT_EACH_END:  # The cause comes first, and the remedy last.
        words[_WORDS_AT_EACH_END:-_WORDS_AT_EACH_END] = [_HIDDEN]
    return re.sub(f"({_HIDDEN} )+{_HIDDEN}", _HIDDEN, " ".join(map(shown, words)))
