"""From a file, however it was saved, to documents."""

import contextlib
import functools
import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Literal

from pe_research.errors import UsageError

Document = Iterable[str]  # In pieces, since one may exceed memory.
Kind = Literal["plain", "json_lines", "binary"]

_PIECE = 2**20
_HEAD = 4096
_JSON = {".jsonl", ".ndjson", ".jsonlines", ".json"}
# No text has a NUL, and bytes that cannot be decoded become surrogates.
_FAULT = re.compile("[\0\ud800-\udfff]")
_BOM = "\ufeff"


def suffix_of(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def kind_of(file: Path) -> Kind:
    with _opened(file, errors="replace") as text:
        head = text.read(_HEAD).lstrip(_BOM).lstrip()
    if "\0" in head:
        return "binary"
    if suffix_of(file) in _JSON and head.startswith("["):
        raise UsageError(
            f"{file} is a JSON array, not JSON Lines. Put one object on each line, as "
            "`jq -c '.[]'` does."
        )
    return "json_lines" if suffix_of(file) in _JSON or re.match(r'\{\s*"', head) else "plain"


def plain_text(file: Path) -> Document:
    line = 1
    with _opened(file) as text:
        for piece in iter(functools.partial(text.read, _PIECE), ""):
            yield _checked(piece, file, line)
            line += piece.count("\n")


def json_lines(file: Path, field: str) -> Iterator[Document]:
    with _opened(file) as text:
        for number, line in enumerate(text, 1):
            if line := _checked(line, file, number).replace(_BOM, "").strip():
                yield [_field(line, field, f"{file}, line {number:,},")]


def tidied(document: Document) -> Iterator[bytes]:
    """As UTF-8, with no byte-order marks, no blank lines at its start and no space at its end."""
    space, started = b"", False
    for piece in document:
        data = space + piece.replace(_BOM, "").encode()
        body = data.rstrip()
        space = data[len(body) :]
        if body:
            indented = len(body) - len(body.lstrip())
            yield body if started else body[body.rfind(b"\n", 0, indented) + 1 :]
            started = True


def with_unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


@contextlib.contextmanager
def _opened(file: Path, errors: str = "surrogateescape") -> Iterator[IO[str]]:
    import pyarrow

    compression = "gzip" if file.suffix.lower() == ".gz" else None
    try:
        with io.BufferedReader(pyarrow.input_stream(file, compression)) as data:
            yield io.TextIOWrapper(data, json.detect_encoding(data.peek(4)[:4]), errors)
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(
            f"Cannot read {file} ({error}). Replace it if it is damaged, or rename it if its "
            "suffix is wrong."
        ) from None


def _checked(piece: str, file: Path, line: int) -> str:
    if not (fault := _FAULT.search(piece)):
        return piece
    line += piece.count("\n", 0, fault.start())
    if fault[0] == "\0":
        raise UsageError(
            f"{file} is not text: line {line:,} has a NUL byte. If it is compressed, give it "
            "the suffix that says so. Otherwise save it as UTF-8."
        )
    raise UsageError(
        f"{file} is not UTF-8 text: line {line:,} has the byte {ord(fault[0]) % 256:#x}. If it is "
        "Latin-1 or Windows text, convert it, as `iconv -f cp1252 -t utf-8` does."
    )


def _field(line: str, field: str, where: str) -> str:
    try:
        record = json.loads(line, strict=False)
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{where} is not JSON ({getattr(error, 'msg', 'too deep or too long')}). Each line "
            "must be one whole object, as `jq -c` writes them."
        ) from None
    if not isinstance(record, dict):
        raise UsageError(f'{where} is not an object. Write it as {{"{field}": "..."}}.')
    if field not in record:
        raise UsageError(f"{where} has no {field!r}. Set field to one of {list(record)[:20]}.")
    if not isinstance(text := record[field], str):
        raise UsageError(
            f"{where} has {json.dumps(text)[:40]} as {field!r}, which is not a string. Remove the "
            "line, or set field to another."
        )
    if re.search("[\ud800-\udfff]", text):
        raise UsageError(f"{where} has half of a surrogate pair, such as \\ud83d. Remove that.")
    return with_unix_lines(text)
