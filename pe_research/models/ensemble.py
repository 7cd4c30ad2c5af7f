"""A network that runs once for each member of an ensemble, and mixes their logits."""

import dataclasses
from typing import Any

import jax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from pe_research.core import Context, Encoding, Params
from pe_research.core.composition import parts_of
from pe_research.core.extension import Ensemble
from pe_research.models.transformer import Cache, Transformer


def ensemble_in(encoding: Encoding) -> Ensemble | None:
    return next(iter(parts_of(encoding, Ensemble)), None)


def with_shared(weights: dict[str, Any], part: Encoding, params: Params) -> dict[str, Any]:
    """`weights`, with other values for the shared parameters of one part of the encoding."""
    tree = weights["encoding"]
    shared = tree["shared"] | {f"{part.name}.{name}": array for name, array in params.items()}
    return {**weights, "encoding": tree | {"shared": shared}}


@dataclasses.dataclass(frozen=True)
class Ensembled:
    """Stands in for `network`. Each member has its own KV cache, and all read the same tokens."""

    network: Transformer
    ensemble: Ensemble

    def init(self, key: PRNGKeyArray, ctx: Context) -> Any:
        return self.network.init(key, ctx)

    def apply(
        self,
        variables: dict[str, Any],
        ctx: Context,
        cache: Cache | None = None,
        wanted: tuple[ArrayLike, int] | None = None,
    ) -> tuple[Float[Array, "Q classes"], Cache]:
        logits, caches = self.each(variables["params"], ctx, cache, wanted)
        return self.ensemble.combine(logits), caches

    def each(
        self, weights: dict[str, Any], ctx: Context, cache: Cache | None, wanted: Any
    ) -> tuple[Float[Array, "N Q _"], Cache]:
        """What the network returns for each member."""

        def member(params: Params, own_cache: Cache | None) -> Any:
            own = with_shared(weights, self.ensemble, params)
            return self.network.apply({"params": own}, ctx, own_cache, wanted)

        return jax.vmap(member)(self.ensemble.members(ctx.dims), cache)
