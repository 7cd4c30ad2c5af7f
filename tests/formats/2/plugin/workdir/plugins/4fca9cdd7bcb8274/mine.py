import dataclasses

import jax
import jax.numpy as jnp

from pe_research.core import Encoding, Positive
from pe_research.tasks import Problem, Task


@dataclasses.dataclass(frozen=True)
class LogBias(Encoding):
    name = "log_bias"
    reads = ("distance",)

    start: Positive = 1.0

    def init_layer(self, key, dims):
        return {"slope": jnp.full((dims.heads, 1, 1), self.start)}

    def bias(self, params, q, k, ctx):
        return -params["slope"] * jnp.log1p(jnp.abs(ctx.distance[..., 0]))


@dataclasses.dataclass(frozen=True)
class Prefix(Task):
    """Copy the first token, and the next two if it is odd."""

    name = "prefix"
    input_vocab = output_vocab = 6

    def prompt_length(self, n):
        return n + 2

    def answer_length(self, n):
        return n * 0 + 3

    def problem(self, key, n, capacity):
        prompt = jax.random.randint(key, (capacity + 2,), 0, 6)
        asked = jnp.arange(3) <= 2 * (prompt[0] % 2)
        return Problem(prompt, prompt[:3], asked, asked, jnp.zeros(3, bool))
