"""Tracing a function, and running it again with some equations replaced. It knows no pass."""
