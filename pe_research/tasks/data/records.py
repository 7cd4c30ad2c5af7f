"""One field of each record in a file of JSON, a table or Parquet, as text."""

import contextlib
import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from pe_research.errors import UsageError
from pe_research.tasks.data import text_files
from pe_research.tasks.data.text_files import BOM, LONGEST_RECORD

Reader = Callable[[Path, str], Iterator[str]]

_LONGEST_ARRAY = 2**28  # Characters, since the whole array is parsed at once.
_HEADER_LINES = 30  # A table's header is among its first lines.
# The first occurs in no text, and so suits a table of one column.
_DELIMITERS = "\x1f,\t;|"


def json_lines(file: Path, field: str) -> Iterator[str]:
    for number, line in enumerate(text_files.lines(file), 1):
        if line := line.strip():
            where = f"{file}, line {number:,},"
            remedy = "Each line must be one whole object, as `jq -c` writes them."
            yield _json_field(_parsed(line, where, remedy), field, where)


def json_array(file: Path, field: str) -> Iterator[str]:
    with text_files.open_text(file, errors="strict") as opened:
        text = opened.read(_LONGEST_ARRAY + 1)
    if len(text) > _LONGEST_ARRAY:
        raise UsageError(
            f"{file} is a JSON array of more than the limit of {_LONGEST_ARRAY:,} characters. Put "
            "one object on each line, as `jq -c '.[]'` does."
        )
    remedy = "It must be one array, or have one object on each line."
    for number, record in enumerate(_parsed(text.replace(BOM, ""), str(file), remedy), 1):
        # An array of strings has no fields, so any but the default would be ignored.
        record = {"text": record} if isinstance(record, str) else record
        yield _json_field(record, field, f"{file}, item {number:,},")


def table(file: Path, field: str) -> Iterator[str]:
    """Rows above the header, empty rows and repeats of the header are skipped."""
    csv.field_size_limit(LONGEST_RECORD)
    lines = text_files.lines(file)
    head = list(itertools.islice(lines, _HEADER_LINES))
    above, delimiter = _find_header(head, file, field)
    rows = csv.reader(
        itertools.chain(head[above:], lines),
        delimiter=delimiter,
        skipinitialspace=head[above].count(delimiter) == head[above].count(f"{delimiter} ") > 0,
        strict=True,
    )
    line = above + 1
    try:
        header = next(rows)
        column = _column(header, field, file)
        width = max(number for number, name in enumerate(header, 1) if name.strip())
        line = above + rows.line_num + 1
        for row in rows:
            if "".join(row).strip() and row != header:
                if len(row) < width or "".join(row[len(header) :]).strip():
                    raise csv.Error(f"the header has {width} cells, and this has {len(row)}")
                yield row[column]
            line = above + rows.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"{file}, line {line:,}, is not a row of the table ({error}). Put quotes around a cell "
            "that holds the delimiter, a line break or a quote, and double the quotes inside it."
        ) from None


def parquet(file: Path, field: str) -> Iterator[str]:
    import pyarrow.parquet

    with text_files.open_bytes(file) as data:
        # Its index is at the end, so a compressed file is unpacked into memory.
        is_packed = file.suffix.lower() != text_files.format_suffix(file)
        opened = pyarrow.parquet.ParquetFile(
            pyarrow.BufferReader(data.read()) if is_packed else data
        )
        names = opened.schema_arrow.names
        batches = opened.iter_batches(256, columns=[names[_column(names, field, file)]])
        cells = (cell for batch in batches for cell in batch.column(0).to_pylist())
        for number, cell in enumerate(cells, 1):
            if cell is not None:  # An empty cell, as in a table.
                cell = cell.decode() if isinstance(cell, bytes) else cell
                yield _text(cell, field, f"{file}, row {number:,},")


JSON = {".jsonl", ".ndjson", ".jsonlines", ".json"}
TABLES = {".csv": table, ".tsv": table, ".tab": table, ".parquet": parquet, ".pq": parquet}


def _matches(names: list[str], field: str) -> list[int]:
    """Letter case and spaces around a name count only if they tell two columns apart."""
    return [n for n, name in enumerate(names) if name == field] or [
        n for n, name in enumerate(names) if name.strip(' \t"').casefold() == field.casefold()
    ]


def _column(names: list[str], field: str, file: Path) -> int:
    if not (found := _matches(names, field)):
        raise UsageError(
            f"{file} has no column {field!r}. Set field to one of {[n[:40] for n in names[:20]]}, "
            "or add a header that names the columns."
        )
    if len(found) > 1:
        raise UsageError(f"{file} has {len(found)} columns called {field!r}. Rename all but one.")
    return found[0]


def _find_header(head: list[str], file: Path, field: str) -> tuple[int, str]:
    """The number of lines above the header, and its delimiter. It names `field` if any does."""
    rows = {}
    for place in itertools.product(range(len(head)), _DELIMITERS):
        with contextlib.suppress(csv.Error):
            if any(row := next(csv.reader([head[place[0]]], delimiter=place[1]))):
                rows[place] = row
    if not rows:
        raise UsageError(f"{file} is empty. Replace or remove it.")
    # A title may be the field's name too, but it is alone in its row.
    return max(rows, key=lambda place: (bool(_matches(rows[place], field)), any(rows[place][1:])))


def _parsed(text: str, where: str, remedy: str) -> list | dict:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        why = str(error) if "\n" in text else getattr(error, "msg", "too deep or too long")
        raise UsageError(f"{where} is not JSON ({why}). {remedy}") from None


def _json_field(record: object, field: str, where: str) -> str:
    if not isinstance(record, dict):
        raise UsageError(f'{where} is not an object. Write it as {{"{field}": "..."}}.')
    if field not in record:
        raise UsageError(f"{where} has no {field!r}. Set field to one of {list(record)[:20]}.")
    if re.search("[\ud800-\udfff]", text := _text(record[field], field, where)):
        raise UsageError(f"{where} has half of a surrogate pair, such as \\ud83d. Remove that.")
    return text


def _text(value: object, field: str, where: str) -> str:
    if not isinstance(value, str):
        raise UsageError(
            f"{where} has {json.dumps(value, default=str)[:40]} as {field!r}, which is not a "
            "string. Remove it, or set field to another."
        )
    return value
