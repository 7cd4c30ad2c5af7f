"""MP3: for the first `steps` steps the model learns where each patch belongs, and then its task.

In those steps floor(mask_ratio * N) random patches of each image are hidden as keys, in every
layer, though all N are still queries. A linear head reads each patch's output, and the loss is the
mean cross-entropy of its own index among the N. Afterwards, and in every test, mp3 does nothing:
alone it leaves a model with no encoding, and `mp3+learned_2d` fine-tunes with that one.

While pretraining, partners are shown every patch at (0, 0), so a table adds one vector to all.
Those that find a patch's position in another way, as convolutions do, are refused. A partner of
your own must take positions only from `pos` and `distance`.

`steps` count towards train.steps. The logged loss is then that of the positions, and the accuracy
that of a classifier yet to be trained. Our choices: one optimizer and one schedule run through both
phases; a class token is never hidden and has no loss; the head reads the model's own last norm.
The reference is vit-pytorch, except that its keys in every layer are the input's, and here they are
the layer's own.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from pe_research.core import Context, Count, Dims, Encoding, Params, Setup, UsageError, derive
from pe_research.core.options import Rate
from pe_research.encodings.positions.randomized import Randomized


def _leaks(partner: Encoding) -> bool:
    """Whether it would know where patches are, with all their positions at 0."""
    if partner.overrides("positions"):
        return isinstance(partner, Randomized) and partner.distances
    return not partner.reads or partner.overrides("regrid") or partner.overrides("block")


@dataclasses.dataclass(frozen=True)
class Mp3(Encoding):
    """Pretrains by predicting each patch's position, and then trains as usual."""

    name = "mp3"
    paper = "Zhai et al. 2022, arXiv 2207.07611"
    evidence = "library"
    reads = ()
    works_on = ("grids",)

    steps: Count = 1000
    mask_ratio: Rate = 0.5

    def check(self, setup: Setup) -> None:
        if self.layers:
            raise UsageError("mp3 must hide positions in every layer. Remove its option `layers`.")
        if setup.steps is not None and self.steps >= setup.steps:
            raise UsageError(
                f"mp3 pretrains for {self.steps} steps, which leaves none of train.steps "
                f"({setup.steps}) for the task. Lower mp3(steps=...), or raise train.steps."
            )
        patches = math.prod(setup.dims.train_grid or ())
        if patches < 2:
            raise UsageError("mp3 has nothing to predict with one patch. Lower model.patch.")
        if 0 < self.mask_ratio * patches < 1:
            raise UsageError(
                f"mp3(mask_ratio={self.mask_ratio}) would hide none of {patches} patches. Raise "
                "it, or write 0."
            )
        if partner := next(filter(_leaks, setup.partners), None):
            raise UsageError(
                f"{partner.spec} would tell the model the positions that mp3 has it predict. Use "
                "a partner that mp3 can hide them from, such as learned_2d or rope."
            )

    def init(self, key: PRNGKeyArray, dims: Dims) -> Params:
        patches = math.prod(dims.train_grid or ())
        head = 0.02 * jax.random.normal(key, (dims.width, patches))
        return {"head": head, "bias": jnp.zeros(patches)}

    def positions(
        self, params: Params, pos: Float[Array, "K A"], ctx: Context
    ) -> Float[Array, "K A"]:
        return jnp.where(self._is_pretraining(ctx), 0, pos) if ctx.train else pos

    def mask(self, params: Params, visible: Bool[Array, "Q K"], ctx: Context) -> Bool[Array, "Q K"]:
        if not ctx.train:
            return visible
        patches = math.prod(ctx.grid or ())
        rank = jax.random.permutation(derive(ctx.example_key, self.name), patches)
        hidden = jnp.pad(rank < int(self.mask_ratio * patches), (int(ctx.dims.class_token), 0))
        return visible & ~(hidden & self._is_pretraining(ctx))

    def objective(
        self, params: Params, loss: Float[Array, ""], final: Float[Array, "K D"], ctx: Context
    ) -> Float[Array, ""]:
        logits = final[int(ctx.dims.class_token) :] @ params["head"] + params["bias"]
        position_loss = -jnp.trace(jax.nn.log_softmax(logits)) / len(logits)
        return jnp.where(self._is_pretraining(ctx), position_loss, loss)

    def _is_pretraining(self, ctx: Context) -> Bool[Array, ""]:
        return jnp.less(ctx.step, self.steps) & ctx.train
