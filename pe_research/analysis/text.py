"""Only until inspection/ imports this from its new place."""

from pe_research.analysis.wording import extended

__all__ = ["extended"]
