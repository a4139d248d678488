"""Applications, built on the public names of the core."""
