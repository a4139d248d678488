"""The rotation op and its backends."""
