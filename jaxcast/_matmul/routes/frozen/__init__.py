"""The routes of a product whose second factor is `Frozen`."""
