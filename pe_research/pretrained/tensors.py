"""Which of our weights each tensor of a checkpoint holds, and how they are laid out in it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pe_research.pretrained.architecture import Architecture

Place = tuple[str, ...]  # In our tree of weights.
Shape = tuple[int, ...]

POSITIONS = ("encoding", "shared", "learned.table")


class Link(NamedTuple):
    """One tensor of theirs. It holds `parts` side by side, along the axis of the outputs."""

    name: str
    parts: dict[Place, Shape]
    transposed: bool = False
    groups: int = 1  # The parts take turns this many times.

    @property
    def shape(self) -> Shape:
        shapes = list(self.parts.values())
        shape = (*shapes[0][:-1], sum(shape[-1] for shape in shapes))
        return shape[::-1] if self.transposed else shape

    def split(self, tensor: np.ndarray) -> dict[Place, np.ndarray]:
        ends = np.cumsum([shape[-1] // self.groups for shape in self.parts.values()])
        pieces = np.split(self._grouped(tensor.T if self.transposed else tensor), ends[:-1], -1)
        return {
            place: np.ascontiguousarray(piece, np.float32).reshape(shape)
            for (place, shape), piece in zip(self.parts.items(), pieces, strict=True)
        }

    def join(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        tensor = np.concatenate([self._grouped(array) for array in arrays], -1)
        tensor = tensor.reshape(*tensor.shape[:-2], -1)
        return np.ascontiguousarray(tensor.T if self.transposed else tensor, np.float32)

    def _grouped(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(*array.shape[:-1], self.groups, -1)


def links(architecture: Architecture) -> Iterator[Link]:
    family, model = architecture.family, architecture.model
    tables: dict[str, dict[Place, Shape]] = {
        "embedding": {("embedding",): (architecture.vocab, model.width)},
        "positions": {POSITIONS: (architecture.length, model.width)},
    }
    for theirs, ours in family.modules.items():
        if ours in tables:
            yield Link(f"{family.prefix}{theirs}.weight", tables[ours])
        else:
            yield from _module(architecture, family.prefix + theirs, (), [ours])
    for layer in range(model.layers):
        for theirs, ours in family.layer_modules.items():
            name = f"{family.prefix}{family.layer}.{layer}.{theirs}"
            yield from _module(architecture, name, (f"block{layer}",), ours.split())
    if not model.design.tied:
        head: dict[Place, Shape] = {("head", "kernel"): (model.width, architecture.vocab)}
        yield Link(f"{family.head[0]}.weight", head, transposed=True)


def _module(architecture: Architecture, name: str, block: Place, ours: list[str]) -> Iterator[Link]:
    family, model, design = architecture.family, architecture.model, architecture.model.design
    width, head, hidden = model.width, model.dims.head_width, model.hidden
    queries, keys = model.heads * head, (model.kv_heads or model.heads) * head
    dense = {
        "query": (width, queries, design.qkv_bias),
        "key": (width, keys, design.qkv_bias),
        "value": (width, keys, design.qkv_bias),
        "out": (queries, width, design.out_bias),
        "mlp_gate": (width, hidden, design.mlp_bias),
        "mlp_in": (width, hidden, design.mlp_bias),
        "mlp_out": (hidden, width, design.mlp_bias),
    }
    if ours[0] not in dense:
        shape = (head if ours[0] in ("q_norm", "k_norm") else width,)
        yield Link(f"{name}.weight", {(*block, ours[0], "scale"): shape})
        if design.norm == "layer":
            yield Link(f"{name}.bias", {(*block, ours[0], "bias"): shape})
        return
    groups = model.heads if family.fused_by_head and ours[1:] else 1
    kernels: dict[Place, Shape] = {(*block, part, "kernel"): dense[part][:2] for part in ours}
    yield Link(f"{name}.weight", kernels, not family.inputs_first, groups)
    if dense[ours[0]][2]:
        biases: dict[Place, Shape] = {(*block, part, "bias"): dense[part][1:2] for part in ours}
        yield Link(f"{name}.bias", biases, groups=groups)
