"""A checkpoint's files, in a folder or on the Hugging Face Hub. Only JSON and safetensors."""

import abc
import contextlib
import dataclasses
import functools
import hashlib
import importlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pe_research.core.caching import digest
from pe_research.errors import UsageError

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # The client reads it when it is imported.

CONFIG, TOKENIZER, WEIGHTS = "config.json", "tokenizer.json", "model.safetensors"
_INDEX = f"{WEIGHTS}.index.json"
_SHARD = re.compile(r"\w[\w.-]*\.safetensors", re.ASCII)
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UsageError(
            f"This needs {name}, from the extra `pretrained`. In pe_research's repository, run "
            "pip install '.[pretrained]'."
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON ({error}). Get a new copy.") from None
    if not isinstance(found, dict):
        raise UsageError(f"{path} does not hold a JSON object. Get a new copy.")
    return found


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


@contextlib.contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    safetensors = library("safetensors")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except (safetensors.SafetensorError, FileNotFoundError) as error:
        raise UsageError(f"{path} is damaged or missing ({error}). Get a new copy.") from None


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    with open_tensors(path) as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def write_tensors(path: Path, arrays: dict[str, Any]) -> None:
    tensors = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    try:
        # Old versions of the transformers library refuse a file that names no format.
        library("safetensors.numpy").save_file(tensors, path, {"format": "pt"})
    except library("safetensors").SafetensorError as error:
        raise OSError(f"Cannot write {path.name} ({error})") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # It was made for its owner's eyes only.


@dataclasses.dataclass(frozen=True)
class Files(abc.ABC):
    name: str

    @property
    @abc.abstractmethod
    def revision(self) -> str: ...

    @abc.abstractmethod
    def find(self, file: str) -> Path | None:
        """The file on this machine, or None if the checkpoint has no such file."""

    def require(self, file: str, remedy: str) -> Path:
        if not (path := self.find(file)):
            raise UsageError(f"{self.name} has no {file}. {remedy}")
        return path

    def shards(self) -> list[Path]:
        if single := self.find(WEIGHTS):
            return [single]
        if not (index := self.find(_INDEX)):
            raise UsageError(
                f"{self.name} has no {WEIGHTS}. Weights in .bin files are pickles, which can run "
                "code, and are never read. If you trust them, load them with the transformers "
                "library, call save_pretrained(FOLDER), and give that folder."
            )
        places = read_json(index).get("weight_map")
        names = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
        if not names or not all(map(_SHARD.fullmatch, names)):
            raise UsageError(f"{index} must list .safetensors files beside it. Get a new copy.")
        return [self.require(name, f"Its {_INDEX} lists it. Get a new copy.") for name in names]


@dataclasses.dataclass(frozen=True)
class Folder(Files):
    path: Path

    @property
    def revision(self) -> str:
        paths = [*filter(None, map(self.find, (CONFIG, TOKENIZER))), *self.shards()]
        stats = {path: path.stat() for path in paths}
        return digest([_hashed(path, s.st_size, s.st_ctime_ns) for path, s in stats.items()])

    def find(self, file: str) -> Path | None:
        return self.path / file if (self.path / file).is_file() else None


@dataclasses.dataclass(frozen=True)
class Repository(Files):
    commit: str

    @property
    def revision(self) -> str:
        return self.commit

    def find(self, file: str) -> Path | None:
        return _from_hub(self.name, file, self.commit)


def locate(name: str, revision: str | None) -> Files:
    """A folder wins over a repository of the same name."""
    path = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111
    if name and path.is_dir():
        folder = Folder(name, path)
        if revision and folder.revision != revision:
            raise UsageError(
                f"The files in {path} have the digest {folder.revision}, and not {revision}. "
                "Restore them, or ask for no revision."
            )
        return folder
    if path.exists() or not HUB_NAME.fullmatch(name):
        raise UsageError(
            f"{name!r} is neither a folder nor a name on the Hugging Face Hub. Give the folder "
            f"that holds {CONFIG}, or a name such as EleutherAI/pythia-70m."
        )
    return on_hub(name, CONFIG, revision)


def on_hub(name: str, file: str, revision: str | None) -> Repository:
    """A repository that has `file`, at the commit that `revision` or else `main` stands for."""
    if not (path := _from_hub(name, file, revision)):
        raise UsageError(f"{name} on the Hugging Face Hub has no {file}. Choose one that has.")
    return Repository(name, path.parent.name)  # The client's cache has a folder for each commit.


def _from_hub(name: str, file: str, revision: str | None) -> Path | None:
    hub = library("huggingface_hub")
    try:
        # The copy on disk comes first, so that a change on the Hub cannot reach a sweep halfway.
        cached = hub.try_to_load_from_cache(name, file, revision=revision)
        if cached is None:
            return Path(hub.hf_hub_download(name, file, revision=revision))
        return Path(cached) if isinstance(cached, str) else None
    except hub.errors.RemoteEntryNotFoundError:
        return None
    except hub.errors.HFValidationError:
        raise UsageError(
            f"There is no folder {name}, and it cannot be a name on the Hugging Face Hub. Those "
            "look like EleutherAI/pythia-70m, and have no -- or .. in them."
        ) from None
    except Exception as error:  # Its text could hold a token, or the password of a proxy.
        raise UsageError(
            f"There is no folder {name}, and the Hugging Face Hub did not give its {file}"
            f"{f' at {revision}' if revision else ''} ({type(error).__name__}). Check the name, "
            "the network and the free disk space. A gated model needs `hf auth login`."
        ) from None


@functools.cache
def _hashed(path: Path, *_stamp: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
