"""Block attention joined by log-sum-exp, and what is built on it."""
