"""Stored pickles look for this class here."""

from jaxcast._passes.audit.report import Origin

__all__ = ["Origin"]
