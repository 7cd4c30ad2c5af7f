"""Masks that keep the documents of a packed sequence apart."""

import dataclasses

from jaxtyping import Array, Bool, Int

from pe_research.core.context import Context
from pe_research.core.encoding import Encoding, Params


@dataclasses.dataclass(frozen=True)
class DocumentSeparator(Encoding):
    """Its mask is applied after all others, and its partners find its rule in `ctx.may_read`."""

    reads = ()

    def may_read(
        self, reader: Int[Array, "*N"], source: Int[Array, "*N"], ctx: Context
    ) -> Bool[Array, "*N"]:
        """Whether the token in slot `reader` may depend on the one in slot `source`."""
        raise NotImplementedError

    def mask(self, params: Params, visible: Bool[Array, "Q K"], ctx: Context) -> Bool[Array, "Q K"]:
        return visible & self.may_read(ctx.queries.index[:, None], ctx.keys.index, ctx)
