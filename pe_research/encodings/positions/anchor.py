"""AnchorAttention: in a pack of documents, a query sees its own document and one shared anchor.

The anchor is the first token, tagged as document 0; the documents are numbered from 1. Positions
run on through the pack. Compose it with an encoding, as in `anchor+rope`.
"""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from pe_research.core import Context
from pe_research.core.documents import DocumentSeparator


@dataclasses.dataclass(frozen=True)
class Anchor(DocumentSeparator):
    """Hides packed documents from one another, but for a shared first token."""

    name = "anchor"
    paper = "Wang et al. 2024, arXiv 2411.13476"
    evidence = "authors' code"
    causal_only = True
    needs_tags = ("document",)

    def may_read(
        self, reader: Int[Array, "*N"], source: Int[Array, "*N"], ctx: Context
    ) -> Bool[Array, "*N"]:
        document = jnp.asarray(ctx.keys.tags["document"])
        return (document[source] == document[reader]) | (document[source] == 0)
