"""Blocks, a file each. A file in this folder adds the blocks that it defines."""

import functools

from pe_research.core import UsageError, spec
from pe_research.models.block import Block

__all__ = ["Block", "known_blocks", "parse_block"]


def known_blocks() -> dict[str, type[Block]]:
    """Every block class, by name."""
    return spec.discover(__name__, Block)


@functools.cache
def parse_block(text: str) -> Block:
    """The block that a spec such as `llama(qk_norm=True)` names."""
    block, *others = spec.build(text, "block", known_blocks())
    if others:
        raise UsageError(
            f"The block {text!r} is a sum, and a model has one block. To compare several, list "
            "them under sweep.model.block."
        )
    return block
