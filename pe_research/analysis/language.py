"""Only until mirror/ imports this from its new place."""

from pe_research.analysis.protocols import windows_of

__all__ = ["windows_of"]
