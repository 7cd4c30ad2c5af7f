"""Mirrors a workdir in Weights & Biases. Only `sender`, a process of its own, imports wandb."""

from pe_research.mirror.supervisor import Mirror, latest_settings, upload

__all__ = ["Mirror", "latest_settings", "upload"]
