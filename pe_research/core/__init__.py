"""The encoding contract: all that a new method, or a model of your own, needs to import."""

from etils import epy

with epy.lazy_api_imports(globals()):  # Settings and specs are read without JAX.
    from pe_research.core.attention import attend
    from pe_research.core.composition import compose
    from pe_research.core.context import Context, Dims
    from pe_research.core.encoding import QKV, Encoding, Keys, Params, Queries, Scores, Setup
    from pe_research.core.example import Example
    from pe_research.core.extension import Extension
    from pe_research.core.options import Count, Natural, NonNegative, Positive, Size
    from pe_research.core.random import derive, make_key
    from pe_research.errors import UsageError

__all__ = [
    "QKV", "Context", "Count", "Dims", "Encoding", "Example", "Extension", "Keys", "Natural",
    "NonNegative", "Params", "Positive", "Queries", "Scores", "Setup", "Size", "UsageError",
    "attend", "compose", "derive", "make_key",
]  # fmt: skip
