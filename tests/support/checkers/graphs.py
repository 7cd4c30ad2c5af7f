import jax
import numpy as np
from segments import graph_context

from checkers import checker, method


def on_graph(function, a):
    """With padding, which must change nothing."""
    return jax.device_get(jax.jit(lambda edges: function(graph_context(edges, 2)))(a["adjacency"]))


def aligned(vectors, wanted):
    """An eigenvector is free up to a sign, or a phase."""
    overlap = (vectors.conj() * wanted).sum(0)
    return vectors * overlap / abs(overlap)


@checker
def laplacian(s, a):
    encoding = method("laplacian", k=s["k"], normalized=s["normalization"] == "sym")
    values, vectors = on_graph(encoding.eigenpairs, a)
    return {
        "eigenvalues": values,
        "eigenvectors": lambda ref: aligned(vectors[:-2], ref["eigenvectors"]),
    }


@checker
def magnetic_laplacian(s, a):
    options = {"k": s["k"], "q": s["q"], "absolute": s["q_absolute"], "normalized": s["normalized"]}
    encoding = method("magnetic_laplacian", **options)
    matrix, (values, vectors) = on_graph(lambda c: (encoding.matrix(c), encoding.eigenpairs(c)), a)

    def turned(ref):
        wanted = np.array(ref["eigenvectors_re"]) + 1j * np.array(ref["eigenvectors_im"])
        return aligned(vectors[:-2], wanted)

    return {
        "laplacian_re": matrix[:-2, :-2].real,
        "laplacian_im": matrix[:-2, :-2].imag,
        "eigenvalues": values,
        "eigenvectors_re": lambda ref: turned(ref).real,
        "eigenvectors_im": lambda ref: turned(ref).imag,
    }


@checker
def rwse(s, a):
    return {"rwse": on_graph(method("rwse", **s).features, a)[:-2]}


@checker
def directional_walk(s, a):
    features = on_graph(method("directional_walk", **s).features, a)[:-2, :-2]
    return dict(zip(["forward", "reverse"], np.split(features, 2, -1), strict=True))


@checker
def lcp(s, a):
    kinds = {"ollivier_bounds": "ollivier_bounds", "forman_profile": "forman"}
    return {
        n: on_graph(method("lcp", curvature=kind).features, a)[:-2] for n, kind in kinds.items()
    }
