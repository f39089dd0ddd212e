"""Tracing a jaxpr again, with the changes that a `Pass` asks for."""
