"""Tiny random float32 models, with inputs, for every transformers family that applies a rotary embedding."""

from .cases import Case, build
from .discovery import rotary_families

__all__ = ["Case", "build", "rotary_families"]
