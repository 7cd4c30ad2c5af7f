"""Only until mirror/ imports these from their new places."""

from pe_research.analysis.frames import same_proportions
from pe_research.analysis.frames import sizes_of as extents
from pe_research.analysis.protocols import growth_of

__all__ = ["extents", "growth_of", "same_proportions"]
