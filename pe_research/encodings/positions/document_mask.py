"""In a pack of documents, a query sees only its own: the keys with the same tag "document".

Unlike `anchor`, it shares no first token. Positions run on through the pack, which a relative
encoding cannot tell from restarting them. Compose it with one, as in `document_mask+rope`.
"""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from pe_research.core import Context
from pe_research.core.documents import DocumentSeparator


@dataclasses.dataclass(frozen=True)
class DocumentMask(DocumentSeparator):
    """Hides packed documents from one another."""

    name = "document_mask"
    needs_tags = ("document",)
    shift_invariant = True

    def may_read(
        self, reader: Int[Array, "*N"], source: Int[Array, "*N"], ctx: Context
    ) -> Bool[Array, "*N"]:
        document = jnp.asarray(ctx.keys.tags["document"])
        return document[source] == document[reader]
