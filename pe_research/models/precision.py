"""The precision of matrix products.

Left to itself, JAX rounds float32 operands to TensorFloat-32 on a GPU, and to bfloat16 on a TPU.
Importing this module, as every model does, makes float32 the default for the whole process. That
reaches plug-ins, diagnostics and backward rules, none of which need ask for it.
"""

from contextlib import AbstractContextManager

import jax

from pe_research.errors import UsageError
from pe_research.models.settings import ModelSettings

_OPTION = "jax_default_matmul_precision"

if getattr(jax.config, _OPTION) is None:
    jax.config.update(_OPTION, "float32")


def products(settings: ModelSettings, precision: str = "float32") -> AbstractContextManager[None]:
    """A context in which to trace a model, and its gradient.

    A bfloat16 model asks for no precision, since XLA keeps products that do from some GPU kernels.
    """
    return jax.default_matmul_precision("default" if settings.dtype == "bfloat16" else precision)


def require_float32_default() -> None:
    """Any other default would change results, and no run's id would say so."""
    if (found := getattr(jax.config, _OPTION)) not in ("float32", "highest"):
        raise UsageError(
            f"{_OPTION.upper()} is {found!r}, which no run would record. Unset it. For faster "
            "products, set train.matmul_precision or model.dtype in the config."
        )
