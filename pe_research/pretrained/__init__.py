"""Checkpoints in the format of the transformers library, read and written without PyTorch."""

from pe_research.pretrained.checkpoint import Checkpoint, open_checkpoint

__all__ = ["Checkpoint", "open_checkpoint"]
