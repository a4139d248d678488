"""Reads a model's encoding from its config."""
