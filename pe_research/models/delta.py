"""Gated DeltaNet (Yang et al. 2024, arXiv 2412.06464), a recurrent mixer in place of attention.

Each head has a matrix S, and S_t = a_t (I - b_t k_t k_t^T) S_(t-1) + b_t k_t v_t^T. It returns
S_t^T q_t / sqrt(Dh). q, k and v go through a short causal convolution and SiLU, and q and k are
scaled to unit length. b is a sigmoid, and log a = -exp(A) softplus(x W + c). The output gets an RMS
norm for each head, and a SiLU gate. With `negative`, b is doubled, so that a step can reflect the
state, as parity needs (Grazzi et al. 2024, arXiv 2411.12537).

Keys and values have the model's head width. The authors' values are twice as wide as their keys.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from pe_research.core import Context, Keys, Queries
from pe_research.core.padding import with_right_padding
from pe_research.models.initializers import uniform

_CHUNK = 32

State = Float[Array, "H Dh Dh"]


class Steps(NamedTuple):
    """What the recurrence reads of each token."""

    q: Keys
    k: Keys
    v: Keys
    beta: Float[Array, "K H"]
    log_decay: Float[Array, "K H"]
    restarts: Bool[Array, "K"]  # Whether the state is emptied first.


def advanced(state: State, step: Steps) -> State:
    """The state after one token."""
    state = jnp.where(step.restarts, 0, jnp.exp(step.log_decay)[:, None, None] * state)
    error = step.v - jnp.einsum("hk,hkv->hv", step.k, state, precision="highest")
    return state + step.k[..., None] * (step.beta[:, None] * error)[:, None]


def delta_rule(steps: Steps) -> Keys:
    """S_t^T q_t for every token, by inverting one triangular matrix for each chunk."""
    count, heads, width = steps.k.shape
    size = min(_CHUNK, count)

    def chunks(a: Array) -> Array:  # (K, H, ...) to (chunks, H, size, ...)
        a = jnp.pad(a, [(0, -count % size)] + [(0, 0)] * (a.ndim - 1))
        return a.reshape(-1, size, *a.shape[1:]).swapaxes(1, 2)

    q, k, v, beta, log_decay = map(chunks, steps[:-1])
    total, document = log_decay.cumsum(-1), chunks(steps.restarts[:, None]).cumsum(-1)
    # How much of token j's write is left at token i, and of the chunk's first state.
    reaches = jnp.tri(size, dtype=bool) & (document[..., None] == document[..., None, :])
    left = jnp.exp(jnp.where(reaches, total[..., None] - total[..., None, :], -jnp.inf))
    inherited = jnp.where(document == 0, jnp.exp(total), 0)[..., None]

    def through_chunk(state: State, chunk: tuple[Array, ...]) -> tuple[State, Array]:
        q, k, values, keys, left, inherited = chunk
        written = values - keys @ state
        out = (inherited * q) @ state + (left * (q @ k.mT)) @ written
        return inherited[:, -1:] * state + (left[:, -1, :, None] * k).mT @ written, out

    with jax.default_matmul_precision("highest"):
        overlaps = jnp.tril(beta[..., None] * left * (k @ k.mT), -1)
        targets = beta[..., None] * jnp.concatenate([v, inherited * k], -1)
        solved = _inverse(overlaps) @ targets
        parts = q, k, *jnp.split(solved, 2, -1), left, inherited
        _, out = jax.lax.scan(through_chunk, jnp.zeros((heads, width, width)), parts)
    return out.swapaxes(1, 2).reshape(-1, heads, width)[:count]


def _inverse(lower: Float[Array, "*B N N"]) -> Float[Array, "*B N N"]:
    """Of I + `lower`, by joining inverted blocks in pairs. LAPACK's batched solve can deadlock."""
    index = np.arange(lower.shape[-1])
    # The size of the smallest diagonal block that holds both indices is 2 to this power.
    level = np.frexp(index[:, None] ^ index)[1]
    inverse = jnp.eye(len(index)) - lower * (level == 1)
    for joined in range(2, level.max() + 1):
        inverse -= inverse @ (lower * (level == joined)) @ inverse
    return inverse


class GatedDeltaNet(nn.Module):
    """From the projections of every token to the heads' output for the queries."""

    taps: int
    negative: bool
    norm_eps: float

    @nn.compact
    def __call__(
        self,
        qkv: Float[Array, "K 3 H Dh"],
        rates: Float[Array, "K 2 H"],
        gate: Queries,
        ctx: Context,
        cache: dict[str, Array] | None,
    ) -> tuple[Queries, dict[str, Array]]:
        """Also returns a state for the cache, and the number of tokens that it has taken in."""
        heads, width = gate.shape[1:]
        limit = 1 / math.sqrt(self.taps or 1)
        taps = self.param("taps", uniform(limit), (self.taps, qkv[0].size)) if self.taps else None
        speed = jnp.exp(self.param("log_speed", _log_speed, (heads,)))
        bias = self.param("decay_bias", _decay_bias, (heads,))
        steps_of = functools.partial(self._steps, taps, speed, bias)

        def whole(qkv: Array, rates: Array, ctx: Context) -> Queries:
            return ctx.select(delta_rule(steps_of(qkv, rates, ctx)))

        if cache is not None and len(gate) == 1 and ctx.is_right_padded:
            out, memory = _decoded(steps_of(qkv, rates, ctx), ctx.queries.index[0], cache)
        else:
            out = with_right_padding(whole, ctx, [], [qkv, rates])
            memory = {"memory": jnp.zeros((heads, width, width)), "taken": jnp.zeros((), int)}
        out = nn.RMSNorm(self.norm_eps, name="norm")(out) * nn.silu(gate.astype(jnp.float32))
        return out.astype(gate.dtype), memory

    @nn.nowrap
    def _steps(
        self,
        taps: Float[Array, "taps F"] | None,
        speed: Float[Array, "H"],
        bias: Float[Array, "H"],
        qkv: Float[Array, "K 3 H Dh"],
        rates: Float[Array, "K 2 H"],
        ctx: Context,
    ) -> Steps:
        flat, index = qkv.reshape(len(qkv), -1).astype(jnp.float32), ctx.keys.index
        if taps is not None:
            flat = _convolved(flat, taps, ctx.within_documents)
        q, k, v = jnp.unstack(nn.silu(flat).reshape(qkv.shape), axis=1)
        q, k = (a * jax.lax.rsqrt(jnp.sum(a * a, -1, keepdims=True) + 1e-6) for a in (q, k))
        beta, decay = jnp.unstack(rates.astype(jnp.float32), axis=1)
        return Steps(
            q=q / math.sqrt(q.shape[-1]),
            k=k,
            v=v,
            beta=nn.sigmoid(beta) * (2 if self.negative else 1),
            log_decay=-speed * nn.softplus(decay + bias),
            restarts=~ctx.may_read(index, index - 1),
        )


def _convolved(
    x: Float[Array, "K F"], taps: Float[Array, "taps F"], within: Callable[[Array, int], Array]
) -> Float[Array, "K F"]:
    padded, last = jnp.pad(x, [(len(taps) - 1, 0), (0, 0)]), len(taps) - 1
    read = [within(padded[t : t + len(x)], t - last) for t in range(len(taps))]
    return jnp.sum(taps[:, None] * jnp.stack(read), 0)


def _decoded(
    steps: Steps, slot: Array, cache: dict[str, Array]
) -> tuple[Queries, dict[str, Array]]:
    """The first call after a whole pass takes in the prompt, and each later call one token."""

    def take(number: Array, state: State) -> State:
        return advanced(state, jax.tree.map(lambda a: a[number], steps))

    goes_on = cache["taken"] <= slot
    state = jax.lax.fori_loop(goes_on * cache["taken"], slot + 1, take, goes_on * cache["memory"])
    out = jnp.einsum("hk,hkv->hv", steps.q[slot], state, precision="highest")
    return out[None], {"memory": state, "taken": slot + 1}


def _log_speed(key: PRNGKeyArray, shape: tuple[int]) -> Array:
    return jnp.log(jax.random.uniform(key, shape, minval=1e-4, maxval=16))


def _decay_bias(key: PRNGKeyArray, shape: tuple[int]) -> Array:
    """As in Mamba 2, its softplus is log-uniform from 0.001 to 0.1."""
    step = jnp.exp(jax.random.uniform(key, shape, minval=math.log(1e-3), maxval=math.log(0.1)))
    return jnp.log(jnp.expm1(step))
