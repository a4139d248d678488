"""The CPU backend: Numba workers on PyTorch's own threads."""
