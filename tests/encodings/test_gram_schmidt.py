"""The Laplacian encodings orthonormalize without a solver, and get what QR gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from segments import graph_context

from pe_research.encodings import parse_encoding
from pe_research.encodings.graphs.nodes import orthonormalized


@pytest.mark.parametrize("imaginary", [0, 1j])
@pytest.mark.parametrize("shape", [(16, 16), (40, 8)])
def test_the_vectors_are_those_of_qr_with_a_positive_diagonal(shape, imaginary):
    real, other = np.random.default_rng(0).normal(size=(2, *shape))
    q, r = np.linalg.qr(columns := real + imaginary * other)
    found = orthonormalized(jnp.asarray(columns))
    np.testing.assert_allclose(found, q * np.sign(np.diag(r).real), 0, 1e-5)


def test_nearly_parallel_columns_and_an_empty_one_still_give_a_basis():
    columns = jnp.array([[0, 0, 0], [0, 1, 1], [0, 1, 1.001]])
    basis = np.asarray(orthonormalized(columns))
    np.testing.assert_allclose(basis.T @ basis, np.eye(3), 0, 1e-6)


@pytest.mark.parametrize("name", ["laplacian", "magnetic_laplacian"])
def test_no_qr_is_lowered_for_a_gpu(name):
    (part,) = parse_encoding(name).parts
    eigenpairs = jax.jit(jax.vmap(lambda edges: part.eigenpairs(graph_context(edges))))
    traced = eigenpairs.trace(np.zeros((4, 9, 9), np.int8))
    assert "qr[" not in str(traced.jaxpr)
    assert "geqrf" not in traced.lower(lowering_platforms=("cuda",)).as_text()
