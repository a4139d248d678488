"""Encodings: frequencies, their scalings, and the phases that they give."""
