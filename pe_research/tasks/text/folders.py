"""The documents of a file or a folder: which files are data, and the split of each."""

import re
from collections.abc import Iterator
from pathlib import Path

from pe_research.core.caching import digest
from pe_research.errors import UsageError
from pe_research.tasks.data import text_files
from pe_research.tasks.data.files import below, broken, stamp_of
from pe_research.tasks.data.split_names import Name, Split, how_read, read_name
from pe_research.tasks.data.text_files import format_suffix
from pe_research.tasks.task import Stream
from pe_research.tasks.text import reading
from pe_research.tasks.text.reading import Document, Format
from pe_research.tasks.text.sources import DEFAULT_FIELD

_TEXT = {".txt", ".text"}
_NO_DATA = re.compile(
    r"(readme|licen[cs]e|copying|citation)(\.(md|txt|rst|cff|bib))?"
    r"|(dataset_infos?|dataset_dict|state)\.json|.*(~|\.bak)",
    re.IGNORECASE,
)
# In source code, test_parser.py is a program like any other, and not held-out data.
_CODE = re.compile(r"\.(py|[ch](pp)?|cc|cs|[jt]sx?|java|kt|go|rs|rb|php|swift|scala|lua|jl|sh)")


class FileDocuments:
    def __init__(self, root: Path, field: str) -> None:
        self._root, self._field = root, field
        self.where = str(root)
        self.skipped: list[str] = []
        self._files = list(below(root)) if root.is_dir() else [root]
        for file in self._files:
            if not file.is_file():
                raise broken(file)
        self.stamp = digest([str(root.absolute()), stamp_of(self._files), field])

    def documents(self) -> Iterator[tuple[Stream, Document]]:
        formats = self._data_files()
        self.skipped = [str(f.relative_to(self._root)) for f in self._files if f not in formats]
        if self._field != DEFAULT_FIELD and set(formats.values()) == {"plain"}:
            raise UsageError(
                f"field is for JSON and tables, and {self.where} is plain text. Remove it, or give "
                "a table the suffix .csv or .tsv."
            )
        for file, stream in _streams(list(formats), self._root).items():
            if callable(read := formats[file]):
                texts = map(reading.with_unix_lines, read(file, self._field))
                yield from ((stream, [text]) for text in texts)
            else:
                yield stream, text_files.pieces(file)

    def _data_files(self) -> dict[Path, Format]:
        formats: dict[Path, Format] = {}
        for file in self._files:
            if file != self._root and _NO_DATA.fullmatch(file.name):
                continue
            if (found := reading.format_of(file)) != "unknown":
                formats[file] = found
            elif format_suffix(file) in {*_TEXT, ".md"}:
                formats[file] = "plain"  # Reading it then names the line at fault.
            elif file == self._root:
                raise UsageError(
                    f"{file} is in a format that is not read ({file.suffix or 'binary'}). Unpack "
                    f"or convert it to {reading.FORMATS}."
                )
        # A published data set comes with its documentation and scripts.
        with_records = [file for file, found in formats.items() if callable(found)]
        extras = {
            file
            for file, found in formats.items()
            if found == "plain" and format_suffix(file) not in {*_TEXT, ""}
        }
        if _size(with_records) > _size(list(extras)):
            return {file: found for file, found in formats.items() if file not in extras}
        return formats


def _size(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _marks(file: Path, root: Path) -> list[Name]:
    """The parts of its path that mention a split."""
    parts = file.relative_to(root).parts
    if _CODE.fullmatch(format_suffix(file)):
        parts = parts[:-1][:1]
    return [name for name in map(read_name, parts) if name.splits]


def _split_of(marks: list[Name]) -> Split | None:
    """The first that is mentioned, or None if the file could be for training or be held out."""
    clear = [mark for mark in marks if mark.splits == ("train",) or "train" not in mark.splits]
    if not clear:
        return None
    first, *later = clear
    is_held_out = any(mark.splits != ("train",) and not mark.is_title for mark in later)
    return None if first.splits == ("train",) and is_held_out else first.splits[0]


def _streams(files: list[Path], root: Path) -> dict[Path, Stream]:
    marks = {file: found for file in files if (found := _marks(file, root))}
    splits = {file: _split_of(found) for file, found in marks.items()}
    unmarked = [file for file in files if file not in marks]
    held_out = [file for file in splits if splits[file] != "train"]
    # Among many titles, a few will have such words by chance.
    is_chance = (
        all(mark.is_title for file in held_out for mark in marks[file])
        and 10 * len(held_out) < len(files)
        and len(marks) < len(unmarked)
        and _size(list(marks)) < _size(unmarked)
    )
    if not marks or is_chance:
        return dict.fromkeys(files, "train")
    if unmarked or None in splits.values() or "train" not in splits.values():
        read = {file: splits.get(file, "no split") or "both train and held out" for file in files}
        raise UsageError(
            f"The names in {root} only partly say how it is split. They were read so: "
            f"{how_read(read, root)}. Put one of train, validation and test in each file's path, "
            "with some for training. Or take those words out, to have the text split for you."
        )
    spare: Stream = "validation" if "test" in splits.values() else "test"
    return {f: spare if split == "held_out" else split for f, split in splits.items() if split}
