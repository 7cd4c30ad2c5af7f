"""Looks inside traced programs."""

import jax.extend


def equations(jaxpr):
    """Those of loops, branches and calls too."""
    yield from jaxpr.eqns
    for inner in jax.extend.core.subjaxprs(jaxpr):
        yield from equations(inner)


def precisions(traced, dtype="float32"):
    """The names of the precisions of a program's products and convolutions of that type."""
    return {
        str(precision or "DEFAULT").removeprefix("Precision.")
        for step in equations(traced.jaxpr.jaxpr)
        if step.primitive.name in ("dot_general", "conv_general_dilated")
        and dtype in {str(operand.aval.dtype) for operand in step.invars}
        for precision in step.params["precision"] or [None]
    }
