"""One member's optimizer. Its learning rate, weight decay and clipping norm are traced."""

import jax
import jax.numpy as jnp
import optax

from pe_research.models import Weights
from pe_research.training.recipe import Recipe
from pe_research.training.settings import Member, TrainSettings


def schedule(train: TrainSettings) -> optax.Schedule:
    """The share of the peak learning rate that each step gets."""
    decay_steps = train.steps - train.warmup_steps
    after_warmup = {
        "constant": optax.constant_schedule(1.0),
        "cosine": optax.cosine_decay_schedule(1.0, decay_steps),
        "linear": optax.linear_schedule(1.0, 0.0, decay_steps),
    }[train.schedule]
    if not train.warmup_steps:
        return after_warmup
    warmup = optax.linear_schedule(0.0, 1.0, train.warmup_steps)
    return optax.join_schedules([warmup, after_warmup], [train.warmup_steps])


def decayed(recipe: Recipe, weights: Weights) -> Weights:
    """Which parameters AdamW decays: matrices and tables, unless the encoding exempts them."""
    return jax.tree.map_with_path(
        lambda path, a: a.ndim > 1 and path[-1].key not in recipe.encoding.no_decay, weights
    )


def optimizer(recipe: Recipe, member: Member) -> optax.GradientTransformation:
    train, share = recipe.train, schedule(recipe.train)

    def learning_rate(step: optax.ScalarOrSchedule) -> jax.Array:
        return member.learning_rate * share(step)

    if train.optimizer == "adamw":
        adam = optax.adamw(
            learning_rate,
            train.beta1,
            train.beta2,
            weight_decay=member.weight_decay,
            mask=lambda weights: decayed(recipe, weights),
        )
    else:
        adam = optax.adam(learning_rate, train.beta1, train.beta2)
    norm = jnp.where(member.clip_norm > 0, member.clip_norm, jnp.inf)
    return optax.chain(optax.clip_by_global_norm(norm), adam)
