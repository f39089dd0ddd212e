"""Stored pickles look for these classes here."""

from jaxcast._passes.audit.report import Entry, Report

__all__ = ["Entry", "Report"]
