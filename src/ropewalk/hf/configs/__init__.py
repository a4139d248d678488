"""Reads a model's encoding from its config."""

from ropewalk.hf.configs.layers import from_config

__all__ = ["from_config"]
