"""Where each token sits: segments, layouts, grids and sinusoidal tables."""
