"""Stored pickles look for these classes here."""

from jaxcast._passes.audit.product_report import ProductEntry, ProductReport

__all__ = ["ProductEntry", "ProductReport"]
