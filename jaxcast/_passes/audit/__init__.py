"""`audit` and `audit_products`: what a function's casts and products lose."""
