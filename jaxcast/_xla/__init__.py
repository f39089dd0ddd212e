"""Workarounds for the compiler. None of them changes a value."""
