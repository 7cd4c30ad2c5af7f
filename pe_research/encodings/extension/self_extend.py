"""SelfExtend: RoPE with exact distances nearby and grouped ones further off.

A key less than `window` away keeps its distance. Any other is put at
floor(i/group) - floor(j/group) + window - floor(window/group), the floor variant of the authors'
code, against which it is checked, with no scaling by length. Distances stay below L for up to
(L - window + floor(window/group)) * group tokens. The default window is L/4, and at least 8; the
authors' is from L/8 to 3L/8.
"""

import dataclasses

from pe_research.core import Context, Count, Dims
from pe_research.encodings.extension.remapping import NearAndFar, Positions


@dataclasses.dataclass(frozen=True)
class SelfExtend(NearAndFar):
    """Shows RoPE distant keys in groups, so that distances stay in the trained range."""

    name = "self_extend"
    paper = "Jin et al. 2024, arXiv 2401.01325"
    evidence = "authors' code"
    any_scheme = True

    group: Count = 4
    window: Count | None = None

    def near(self, dims: Dims) -> int:
        return self.window or max(dims.original_length // 4, 8)

    def remapped(self, ctx: Context) -> Positions:
        window, group = self.near(ctx.dims), self.group
        return ctx.queries.pos // group + window - window // group, ctx.keys.pos // group
