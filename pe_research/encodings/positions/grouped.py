"""Group positions for streaming: source and target each count on their own.

The prompt is the source, at 0, 1, 2... The separator and the answer are the target, which counts
from `target_start`. More source can thus arrive without moving any target token. Positions repeat,
and a visible key may lie at a negative distance.

With `wait` = k, the row that predicts answer token w, from 0, sees only the first k + w source
tokens. The authors count words where this counts tokens. By default the whole source is seen.
"""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from pe_research.core import Context, Natural, Params, Setup, Size, UsageError
from pe_research.encodings.positions.scheme import FirstScheme, prompt_slots


def group_positions(
    pos: Float[Array, "*T"], source_length: ArrayLike, target_start: int
) -> Float[Array, "*T"]:
    return jnp.where(pos < source_length, pos, pos - source_length + target_start)


def wait_mask(
    query: Int[Array, "Q"], key: Int[Array, "K"], source_length: ArrayLike, wait: int
) -> Bool[Array, "Q K"]:
    """What a query may see, causality aside, with the source laid out before the target."""
    written = (query - source_length)[:, None]
    return (written < 0) | (key >= source_length) | (key < wait + written)


@dataclasses.dataclass(frozen=True)
class Grouped(FirstScheme):
    """Numbers prompt and answer separately, and can let the prompt in a token at a time."""

    name = "grouped"
    paper = "Tong et al. 2025, arXiv 2505.16983"
    evidence = "authors' code"
    causal_only = True
    default_partner = "rope"

    target_start: Natural = 0
    wait: Size | None = None

    def check(self, setup: Setup) -> None:
        super().check(setup)
        if self.layers:
            raise UsageError("grouped applies to the whole model. Remove its option `layers`.")
        mixing = [partner.name for partner in setup.partners if partner.mixes_tokens != "never"]
        if self.wait and mixing:
            raise UsageError(
                f"{mixing[0]} reads tokens outside attention, and so would see the source that "
                "grouped's option `wait` hides. Remove one of them."
            )

    def shows(self, setup: Setup) -> Setup:
        return dataclasses.replace(setup, span=setup.span + self.target_start, rising=False)

    def positions(
        self, params: Params, pos: Float[Array, "K A"], ctx: Context
    ) -> Float[Array, "K A"]:
        return group_positions(pos, prompt_slots(ctx), self.target_start)

    def mask(self, params: Params, visible: Bool[Array, "Q K"], ctx: Context) -> Bool[Array, "Q K"]:
        if self.wait is None:
            return visible
        return visible & wait_mask(ctx.queries.index, ctx.keys.index, prompt_slots(ctx), self.wait)
