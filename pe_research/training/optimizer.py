"""One member's optimizer. Its learning rate, weight decay and clipping norm are traced."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from pe_research.models import Weights
from pe_research.training.recipe import Recipe
from pe_research.training.settings import Member, TrainSettings


def schedule(train: TrainSettings) -> optax.Schedule:
    """The share of the peak learning rate that each step gets."""
    decay_steps = train.decay_steps or train.steps - train.warmup_steps
    decay_from = train.steps - decay_steps
    after_warmup = {
        "constant": optax.constant_schedule(1.0),
        "cosine": optax.cosine_decay_schedule(1.0, decay_steps, train.min_lr_ratio),
        "linear": optax.linear_schedule(1.0, train.min_lr_ratio, decay_steps),
    }[train.schedule]
    if not decay_from:
        return after_warmup
    # It stays at 1 once it has risen, which is the stable phase of warm-up-stable-decay.
    start = train.warmup_start_ratio if train.warmup_steps else 1.0
    warmup = optax.linear_schedule(start, 1.0, train.warmup_steps or 1)
    return optax.join_schedules([warmup, after_warmup], [decay_from])


def decayed(recipe: Recipe, weights: Weights) -> Weights:
    """Which parameters are decayed: matrices and tables, unless the encoding exempts them."""
    return jax.tree.map_with_path(
        lambda path, a: a.ndim > 1 and path[-1].key not in recipe.encoding.no_decay, weights
    )


def _clipping(most: Float[Array, ""]) -> optax.GradientTransformation:
    """`clip_by_global_norm`, with no limit at 0, and with one factor that XLA can fuse.

    A gradient that is not finite becomes zeros. That keeps the moments finite, and unlike a return
    to the old moments it needs no copy of them.
    """

    def clip(grads: Weights, _: Weights) -> Weights:
        norm = optax.tree.norm(grads)
        factor = jnp.where((most > 0) & (norm > most), most / norm, 1)
        return jax.tree.map(lambda g: jnp.where(jnp.isfinite(norm), g * factor, 0), grads)

    return optax.stateless(clip)


def optimizer(recipe: Recipe, member: Member) -> optax.GradientTransformation:
    train, share = recipe.train, schedule(recipe.train)

    def learning_rate(step: optax.ScalarOrSchedule) -> jax.Array:
        return member.learning_rate * share(step)

    decay = optax.add_decayed_weights(member.weight_decay, lambda weights: decayed(recipe, weights))
    stages = train.rule.stages((train.beta1, train.beta2), decay)
    # The nesting names the arrays of a checkpoint.
    descent = optax.chain(*stages, optax.scale_by_learning_rate(learning_rate))
    return optax.chain(_clipping(member.clip_norm), descent)
