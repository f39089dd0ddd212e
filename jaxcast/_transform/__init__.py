"""Calls that take a whole function. Each is a `Pass`, which the driver runs over its jaxpr."""
