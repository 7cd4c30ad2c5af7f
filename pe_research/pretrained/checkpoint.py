"""A pretrained model's settings, tokenizer and weights, in our terms."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import numpy as np

from pe_research.errors import UsageError
from pe_research.models import Weights
from pe_research.pretrained.architecture import Architecture, read_architecture
from pe_research.pretrained.files import (
    CONFIG,
    TOKENIZER,
    Files,
    library,
    locate,
    open_tensors,
    read_json,
)
from pe_research.pretrained.tensors import Link, links

_SETTINGS = ("kind", "block", "layers", "width", "heads", "kv_heads", "head_width", "mlp_ratio")
_FLOATS = ("F32", "F16", "BF16")
# Masks and frequencies that old versions of the library saved. It now computes them anew.
_BUFFER = re.compile(r"\.(attn|attention)\.(masked_)?bias$|rotary_emb\.inv_freq$")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Files other than config.json are fetched when they are first asked for."""

    files: Files
    architecture: Architecture

    @property
    def settings(self) -> dict[str, Any]:
        """By dotted key, those that decide the logits. Dropout and the dtype are not among them."""
        model = {f"model.{name}": getattr(self.architecture.model, name) for name in _SETTINGS}
        return model | {"encoding": self.architecture.encoding.spec}

    @property
    def trained_length(self) -> int:
        return self.architecture.length

    @property
    def original_length(self) -> int:
        """The L of the extension in its own encoding, or else `trained_length`."""
        return self.architecture.original_length

    @property
    def vocab(self) -> int:
        """The rows of the table, which may be more than the tokenizer's ids."""
        return self.architecture.vocab

    @property
    def bos(self) -> int | None:
        return self.architecture.bos

    @property
    def eos(self) -> int | None:
        return self.architecture.eos

    @property
    def revision(self) -> str:
        """The Hub's commit, or a digest of a folder's config, tokenizer and weights."""
        return self.files.revision

    @property
    def tokenizer(self) -> Path:
        remedy = "Save its tokenizer there with the transformers library's save_pretrained."
        return self.files.require(TOKENIZER, remedy)

    def weights(self) -> Weights:
        """Float32 arrays. Only one tensor at a time is held in the checkpoint's own form."""
        stored = self._stored()
        layers = [f"layer{n}" for n in range(self.architecture.model.layers)]
        tree: Weights = {"encoding": {name: {} for name in ("shared", *layers)}}
        for link in links(self.architecture):
            for (*above, leaf), array in link.split(self._take(stored, link)).items():
                branch = tree
                for name in above:
                    branch = branch.setdefault(name, {})
                branch[leaf] = array
        head = f"{self.architecture.family.head[0]}.weight"
        if head in stored:  # A tied model may hold a copy.
            copy = self._take(stored, Link(head, {(): tree["embedding"].shape}))
            if not np.array_equal(copy, tree["embedding"]):
                raise self._mismatch(f"its head is said to be tied, but {head} differs")
        if stored:
            raise self._mismatch(f"it has no use for the tensor {min(stored.values())[0]}")
        return tree

    def _stored(self) -> dict[str, tuple[str, Path]]:
        """Each tensor's own name and its file, under the name that `links` gives it."""
        family, stored = self.architecture.family, {}
        for path in self.files.shards():
            with open_tensors(path) as file:
                names = [name for name in file.keys() if not _BUFFER.search(name)]  # noqa: SIM118
            for name in names:
                module, _, leaf = name.partition(".")
                full = family.prefix + name.removeprefix(family.prefix)
                full = f"{family.head[0]}.{leaf}" if module in family.head else full
                if full in stored:
                    raise self._mismatch(f"it has the tensor {full} twice")
                stored[full] = name, path
        return stored

    def _take(self, stored: dict[str, tuple[str, Path]], link: Link) -> np.ndarray:
        if link.name not in stored:
            raise self._mismatch(f"the tensor {link.name} is missing")
        name, path = stored.pop(link.name)
        # Opened for each tensor, or all of the mapped file would count as the process's memory.
        with open_tensors(path) as file:
            header = file.get_slice(name)
            if (shape := tuple(header.get_shape())) != link.shape:
                raise self._mismatch(f"{name} has the shape {shape}, and not {link.shape}")
            if header.get_dtype() not in _FLOATS:
                raise UsageError(
                    f"In {self.files.name}, {name} has the type {header.get_dtype()}. Use a "
                    f"checkpoint with one of {', '.join(_FLOATS)}."
                )
            return file.get_tensor(name)

    def _mismatch(self, how: str) -> UsageError:
        return UsageError(
            f"The weights of {self.files.name} do not fit its {CONFIG}: {how}. Get a new copy, or "
            "choose another checkpoint."
        )


def open_checkpoint(name_or_folder: str | Path, revision: str | None = None) -> Checkpoint:
    """Reads config.json only, unless a folder must be compared with a `revision`.

    Args:
        name_or_folder: A folder, or else a name on the Hugging Face Hub.
        revision: A commit, branch or tag on the Hub, or the digest that a folder must have.

    Raises:
        UsageError: If it cannot be had, or if we would not compute the same logits from it.
    """
    library("safetensors")
    files = locate(str(name_or_folder), revision)
    config = read_json(files.require(CONFIG, "Give the folder that holds it."))
    try:
        return Checkpoint(files, read_architecture(config))
    except UsageError as error:
        raise UsageError(f"Cannot load {files.name}: {error} Choose another checkpoint.") from None
