"""Benchmarks. Each checks outputs, then times ropewalk beside its peers in one run, and prints Markdown."""
