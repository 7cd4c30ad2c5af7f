"""Rewrites the products that give the gradients of weight matrices, for a CPU.

Such a product sums over the leading axes of both operands. XLA's fast library takes no transposed
left operand, so XLA would give it to a slower one, and transpose the wider operand as well.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend import core
from jaxtyping import Array, Float


def with_fast_products(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, but each such product transposes its narrower operand beforehand."""

    def rewritten(*arguments: Any) -> Any:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = _evaluate(traced.jaxpr, [*traced.consts, *jax.tree.leaves(arguments)])
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return rewritten


def _sums_leading_axes(step: Any) -> bool:
    if step.primitive.name != "dot_general":
        return False
    (left, right), (batch, _) = step.params["dimension_numbers"]
    is_leading = bool(left) and tuple(left) == tuple(right) == tuple(range(len(left)))
    return is_leading and not batch and all(n.aval.ndim == len(left) + 1 for n in step.invars)


def _stored(a: Array) -> Float[Array, "rows columns"]:
    """As a matrix in memory. XLA would fuse what makes it into each slow transpose."""
    matrix = with_layout_constraint(jax.lax.collapse(a, 0, -1), Layout(major_to_minor=(0, 1)))
    return jax.lax.optimization_barrier(matrix)


def _evaluate(jaxpr: Any, inputs: list[Any]) -> list[Any]:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))
    products = list(filter(_sums_leading_axes, jaxpr.eqns))
    uses = collections.Counter(name for step in products for name in step.invars)
    turned: dict[core.Var, Array] = {}  # The transpose of each product, which often follows it.

    def read(name: Any) -> Any:
        return name.val if isinstance(name, core.Literal) else values[name]

    @functools.cache
    def transposed(name: core.Var) -> Float[Array, "columns rows"]:
        return _stored(jax.lax.collapse(read(name), 0, -1).T)

    for step in jaxpr.eqns:
        if _sums_leading_axes(step):
            narrow, wide = sorted(step.invars, key=lambda name: name.aval.shape[-1] / uses[name])
            options = {key: step.params[key] for key in ("precision", "preferred_element_type")}
            out = jax.lax.dot(transposed(narrow), jax.lax.collapse(read(wide), 0, -1), **options)
            both = _stored(out), _stored(_stored(out).T)
            result, turned[step.outvars[0]] = both if narrow is step.invars[0] else both[::-1]
            results = [result]
        elif step.primitive.name == "transpose" and step.invars[0] in turned:
            results = [turned[step.invars[0]]]
        else:
            results = _run(step, jaxpr, read)
        for name, value in zip(step.outvars, results, strict=True):
            values[name] = _stored(value).reshape(value.shape) if name in uses else value
    return list(map(read, jaxpr.outvars))


def _run(step: core.JaxprEqn, whole: core.Jaxpr, read: Callable[[Any], Any]) -> list[Any]:
    names = list(dict.fromkeys(name for name in step.invars if isinstance(name, core.Var)))
    info = whole.debug_info.with_unknown_names()
    piece = core.Jaxpr([], names, step.outvars, [step], step.effects, info)
    return core.jaxpr_as_fun(core.ClosedJaxpr(piece, []))(*map(read, names))
