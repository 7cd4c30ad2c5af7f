"""The encoder, decoder and ViT, and their blocks. No encoding is named here."""

from etils import epy

with epy.lazy_api_imports(globals()):  # Settings and blocks are read without JAX.
    from pe_research.models.answering import Model, Weights, build_model
    from pe_research.models.block import Block, Layer
    from pe_research.models.settings import ModelSettings
    from pe_research.models.vision import ViT

__all__ = ["Block", "Layer", "Model", "ModelSettings", "ViT", "Weights", "build_model"]
