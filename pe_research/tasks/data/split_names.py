"""Which split a file or folder belongs to, going by its name."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from pe_research.errors import UsageError

# `held_out` does not say whether it is for validation or for tests.
Split = Literal["train", "validation", "test", "held_out"]

SPLIT_WORDS: dict[str, Split] = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["test", "testing"], "test"),
    **dict.fromkeys(["validation", "valid", "val", "validate", "dev", "devel"], "validation"),
    "development": "validation",
    **dict.fromkeys(["eval", "evals", "evaluation", "heldout", "holdout"], "held_out"),
}
_SPLIT_WORD = "|".join(sorted(SPLIT_WORDS, key=len, reverse=True))
# Words that may stand beside a split's without making it the name of something else.
_FILLER = "sets?|data|dataset|split|files?|images|imgs|texts?|corpus|part|shard|copy|of"
_COMPOUND = re.compile(f"(?:news)?({_SPLIT_WORD})({_SPLIT_WORD})?(?:{_FILLER}|(?<=test)[ab])?")
_WORD = re.compile(r"[a-z\xc0-\u024f]+|[^\W\d_a-z]+")
_CAMEL_HUMP = re.compile("(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")


class Name(NamedTuple):
    splits: tuple[Split, ...]  # Those that it mentions, in order.
    is_bare: bool  # It has no other words, as in val2017 or test_set.
    is_title: bool  # It reads as a phrase, in which the word may mean something else.


def read_name(name: str) -> Name:
    if not re.search(f"{_SPLIT_WORD}|out", name.lower()):  # A set may have millions of names.
        return Name((), is_bare=False, is_title=False)
    compounds = filter(None, map(_COMPOUND.fullmatch, _words(name)))
    splits = [SPLIT_WORDS[word] for found in compounds for word in found.groups() if word]
    others = {
        word
        for word in _words(name.partition(".")[0])
        if not _COMPOUND.fullmatch(word) and not re.fullmatch(f"{_FILLER}|[a-z]", word)
    }
    is_phrase = " " in name or bool(others & {"the", "an", "and"})
    is_title = (bool(others) and is_phrase) or name.lower().startswith("a ")
    return Name(tuple(dict.fromkeys(splits)), bool(splits) and not others, is_title)


def _words(name: str) -> list[str]:
    return _WORD.findall(re.sub(r"(h[eo]ld)[\W_]out", r"\1out", _CAMEL_HUMP.sub(" ", name).lower()))


def refuse_joined_words(paths: Iterable[Path], root: Path) -> None:
    """A word such as contest marks nothing, but wikitest beside wikitrain was meant to."""
    by_name = {str(path.relative_to(root)).lower(): path for path in paths}
    for name, path in by_name.items():
        for word in re.finditer(_SPLIT_WORD, name):
            twin = by_name.get(f"{name[: word.start()]}train{name[word.end() :]}")
            if twin and SPLIT_WORDS[word[0]] != "train":
                raise UsageError(
                    f"{twin} and {path} look like splits, but were read as no split. Set each "
                    f"split's word apart, as in my_train and my_{word[0]}, or take it out."
                )


def how_read(splits: Mapping[Path, str], root: Path) -> str:
    """For a message: a few of the paths that were given each split."""
    paths: dict[str, list[str]] = {}
    for path, split in splits.items():
        paths.setdefault(split.replace("_", " "), []).append(str(path.relative_to(root)))
    return "; ".join(f"{some(names)} as {split}" for split, names in paths.items())


def some(names: list[str], most: int = 3) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
