"""Stored pickles look for classes in this package."""
